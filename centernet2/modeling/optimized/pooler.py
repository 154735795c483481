"""A multi-level RoIAlign pooler on the optimized kernels."""

import functools
from collections.abc import Callable

import torch
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor
from torch.nn import functional as F

from centernet2.ops.kernels import can_use_triton
from centernet2.ops.kernels.roi_align import pyramid_roi_align
from centernet2.ops.modes import is_static_shape_mode
from centernet2.ops.onednn import can_use_cpu_kernels
from centernet2.ops.static_shapes import compact_rows, get_valid_rows, make_vector

# (image, x1, y1, x2, y2) of an RoI outside any feature map, which pools zeros at negligible cost.
_OUT_OF_BOUNDS_ROI = (0, -1001, -1001, -1000, -1000)


def convert_boxes_to_rois(box_lists: list[Boxes]) -> Tensor:
    """Return the per-image `box_lists` as RoIs [R, 5], (image index, x1, y1, x2, y2)."""
    return torch.cat(
        [F.pad(boxes.tensor, (1, 0), value=image) for image, boxes in enumerate(box_lists)]
    )


class OptimizedROIPooler(ROIPooler):
    """Detectron2's RoIAlign pooler, with no host-device sync for per-level RoI counts."""

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        has_boxes = any(map(len, box_lists))
        if has_boxes and can_use_triton(x[0]):
            from centernet2.ops.kernels import triton_roi_align

            return self._pool_with(triton_roi_align.pyramid_roi_align, x, box_lists)
        # torchvision has no half-precision RoIAlign on the CPU, and no exact one on a GPU.
        with torch.autocast(x[0].device.type, enabled=False):
            x = [level.float() for level in x]
            if has_boxes and can_use_cpu_kernels(x[0]):
                return self._pool_with(pyramid_roi_align, x, box_lists)
            if not (has_boxes and is_static_shape_mode()):
                return super().forward(x, box_lists)
            return self._pool_static(x, *self._assign_levels(box_lists))

    def _pool_static(self, x: list[Tensor], rois: Tensor, levels: Tensor) -> Tensor:
        masks = levels == torch.arange(len(x), device=levels.device)[:, None]
        rois_by_level = rois.where(masks[..., None], make_vector(_OUT_OF_BOUNDS_ROI, rois))
        inputs = zip(self.level_poolers, x, rois_by_level, strict=True)
        if (valid := get_valid_rows(len(rois))) is None:
            return functools.reduce(torch.add, (pooler(*args) for pooler, *args in inputs))
        indices_by_level, positions = compact_rows(masks & valid)
        pooled = [
            pooler(level, level_rois.index_select(0, indices))
            for (pooler, level, level_rois), indices in zip(inputs, indices_by_level, strict=True)
        ]
        return torch.cat(pooled).index_select(0, positions.gather(0, levels[None])[0])

    def _pool_with(
        self, kernel: Callable[..., Tensor], x: list[Tensor], box_lists: list[Boxes]
    ) -> Tensor:
        first_pooler = self.level_poolers[0]
        scales = [pooler.spatial_scale for pooler in self.level_poolers]
        options = self.output_size, first_pooler.sampling_ratio, first_pooler.aligned
        return kernel(x, scales, *self._assign_levels(box_lists), *options)

    def _assign_levels(self, box_lists: list[Boxes]) -> tuple[Tensor, Tensor]:
        """Return the RoIs [R, 5], and the index [R] of the feature level of each."""
        rois = convert_boxes_to_rois(box_lists)
        canonical = self.canonical_box_size, self.canonical_level
        levels = assign_boxes_to_levels(
            [Boxes(rois[:, 1:])], self.min_level, self.max_level, *canonical
        )
        # Boxes that are not finite get an arbitrary level.
        return rois, levels.clamp(0, len(self.level_poolers) - 1)
