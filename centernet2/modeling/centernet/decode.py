"""Decodes the dense head's heatmaps and distances into scored boxes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from centernet2.modeling.centernet.head import DenseOutputs, Grid, concat_levels
from centernet2.ops.heatmaps import keep_peaks, select_topk_entries
from centernet2.ops.nms_ops import apply_nms_per_image

_MIN_BOX_SIZE = 0.01
# In pixels. RoIAlign on the larger boxes of a diverging model would run out of memory.
_MAX_DISTANCE = 2.0**15


class Candidates(NamedTuple):
    """Boxes [N, B, 4], scores [N, B] and classes [N, B]. `valid` [N, B] is False for padding."""

    boxes: Tensor
    scores: Tensor
    classes: Tensor
    valid: Tensor


@dataclass(kw_only=True)
class Decoder:
    """Thresholds the heatmap, takes the top locations of each level, and applies NMS.

    Attributes:
        score_thresh: the heatmap value that a candidate must exceed.
        peaks_only: keep only the maxima of 3x3 windows.
        pre_nms_topk: the maximum number of candidates per level.
        nms_thresh: the IoU threshold of NMS; zero or less skips NMS.
        post_nms_topk: the maximum number of boxes per image, apart from ties for the last.
    """

    score_thresh: float | Tensor = 0.05
    peaks_only: bool = False
    pre_nms_topk: int = 1000
    nms_thresh: float = 0.6
    post_nms_topk: int = 100

    @torch.no_grad()
    def __call__(self, outputs: DenseOutputs) -> list[tuple[Tensor, ...]]:
        """Return each image's unclipped boxes [B, 4], descending scores [B] and classes [B]."""
        candidates = self.select_candidates(outputs)
        return apply_nms_per_image(*candidates, self.nms_thresh, self.post_nms_topk)

    def select_candidates(self, outputs: DenseOutputs) -> Candidates:
        """Return the input of NMS. Its shapes do not depend on the image content."""
        grid = outputs.grid
        heatmap = outputs.main_logits.sigmoid()
        if self.peaks_only:
            heatmap = _keep_peaks(heatmap, grid)
        above_threshold = heatmap > self.score_thresh
        if outputs.class_logits is not None and outputs.agnostic_logits is not None:
            heatmap = heatmap * outputs.agnostic_logits.sigmoid()
        heatmap = torch.where(above_threshold, heatmap, -1.0)

        levels = zip(
            heatmap.split(grid.level_sizes, dim=1),
            outputs.distances.split(grid.level_sizes, dim=1),
            grid.shapes,
            grid.strides,
            strict=True,
        )
        per_level = [self._decode_level(*level) for level in levels]
        boxes, values, classes = (torch.cat(field, dim=1) for field in zip(*per_level, strict=True))
        scores = values if outputs.agnostic_logits is None else values.clamp(min=0).sqrt()
        return Candidates(boxes, scores, classes, (values >= 0) & boxes.isfinite().all(2))

    def _decode_level(
        self, heatmap: Tensor, distances: Tensor, shape: tuple[int, int], stride: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        values, indices, classes = select_topk_entries(heatmap, self.pre_nms_topk)
        width = shape[1]
        points = torch.stack([indices % width, indices // width], dim=2) * stride + stride // 2
        offsets = distances.gather(1, indices[..., None].expand(-1, -1, 4)) * stride
        offsets = offsets.clamp(max=_MAX_DISTANCE)
        top_left = points - offsets[..., :2]
        bottom_right = torch.maximum(points + offsets[..., 2:], top_left + _MIN_BOX_SIZE)
        return torch.cat([top_left, bottom_right], dim=2), values, classes


def _keep_peaks(heatmap: Tensor, grid: Grid) -> Tensor:
    levels = zip(heatmap.split(grid.level_sizes, dim=1), grid.shapes, strict=True)
    heatmaps = [level.transpose(1, 2).unflatten(2, shape) for level, shape in levels]
    return concat_levels([keep_peaks(level) for level in heatmaps])
