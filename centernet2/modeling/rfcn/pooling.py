"""Position-sensitive RoI pooling and voting: R RoIs of k x k bins, on D feature channels.

A 1x1 convolution computes k x k score maps for each of its C outputs, in the channel order (output,
bin row, bin column). Each bin averages only its own map, and an RoI's vote is the mean of its bins.
These steps are linear, so pooling the features first and then applying each bin's weights gives the
same result without materializing the maps, of which LVIS would have 59,000.
"""

from collections.abc import Sequence

import torch
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor, nn
from torchvision.ops import ps_roi_align

from centernet2.modeling.optimized.pooler import convert_boxes_to_rois
from centernet2.ops.host_sync import should_avoid_host_sync
from centernet2.ops.kernels.linear import linear

# Bilinear samples per bin and axis. Adaptive sampling would divide by zero on an empty box.
_SAMPLING_RATIO = 2
# Pooling one feature value takes about as long as this many multiply-adds of a matrix product.
_POOLING_COST = 100


class PositionSensitivePooler(nn.Module):
    """Pools each RoI from one feature level, assigned as in Detectron2's `ROIPooler`."""

    def __init__(self, grid_size: int, scales: Sequence[float]) -> None:
        """
        Args:
            grid_size: k, the bins per side.
            scales: per level, 1 / stride.
        """
        super().__init__()
        self.grid_size, self.scales = grid_size, scales
        self.roi_pooler = ROIPooler(grid_size, scales, _SAMPLING_RATIO, "ROIAlignV2")

    def forward(
        self, features: list[Tensor], boxes: list[Boxes], layers: Sequence[nn.Conv2d]
    ) -> list[Tensor]:
        """Apply `layers` and pool, in whichever order takes fewer operations.

        Args:
            features: per level, [N, D, H, W].
            boxes: per image, in pixels.
            layers: 1x1 convolutions from D to C * k * k channels.

        Returns:
            Per layer, the votes [R, C].
        """
        # ONNX has no position-sensitive RoIAlign.
        if torch.compiler.is_compiling() or self._should_pool_features_first(
            features, boxes, layers
        ):
            return self.pool_features_first(features, boxes, layers)
        return [
            self.pool_score_maps([layer(level) for level in features], boxes).mean((2, 3))
            for layer in layers
        ]

    def _should_pool_features_first(
        self, features: list[Tensor], boxes: list[Boxes], layers: Sequence[nn.Conv2d]
    ) -> bool:
        num_locations = sum(level[:, 0].numel() for level in features)
        num_outputs = sum(layer.out_channels for layer in layers) // self.grid_size**2
        # Both costs are per bin and feature channel.
        return sum(map(len, boxes)) * (num_outputs + _POOLING_COST) < num_locations * num_outputs

    def assign_levels(self, boxes: list[Boxes]) -> Tensor:
        """Return the index [R] of each box's feature level."""
        pooler = self.roi_pooler
        canonical = pooler.canonical_box_size, pooler.canonical_level
        return assign_boxes_to_levels(boxes, pooler.min_level, pooler.max_level, *canonical)

    def pool_score_maps(self, score_maps: list[Tensor], boxes: list[Boxes]) -> Tensor:
        """Pool each level's `score_maps` [N, C * k * k, H, W] into bins [R, C, k, k]."""
        rois, levels = convert_boxes_to_rois(boxes), self.assign_levels(boxes)

        def pool_level(index: int, level_rois: Tensor) -> Tensor:
            # torchvision has no bfloat16 kernel.
            with torch.autocast(rois.device.type, enabled=False):
                level, scale = score_maps[index].float(), self.scales[index]
                return ps_roi_align(level, level_rois, self.grid_size, scale, _SAMPLING_RATIO)

        if should_avoid_host_sync(rois):
            pooled = pool_level(0, rois)
            for index in range(1, len(score_maps)):
                pooled = pool_level(index, rois).where(levels.view(-1, 1, 1, 1) == index, pooled)
            return pooled
        per_level = [pool_level(index, rois[levels == index]) for index in range(len(score_maps))]
        return torch.cat(per_level)[levels.argsort(stable=True).argsort()]

    def pool_features_first(
        self, features: list[Tensor], boxes: list[Boxes], layers: Sequence[nn.Conv2d]
    ) -> list[Tensor]:
        """As `forward`, but without computing the score maps."""
        num_bins = self.grid_size**2
        pooled = self.roi_pooler(features, boxes).permute(0, 2, 3, 1).flatten(1)
        # Samples outside the feature map are zero, so the bias is scaled by the fraction inside.
        ones = [torch.ones_like(level[:, :1]) for level in features]
        coverage = self.roi_pooler(ones, boxes).flatten(1)
        votes = []
        for layer in layers:
            assert layer.bias is not None
            num_outputs = layer.out_channels // num_bins
            total = linear(pooled, layer.weight.reshape(num_outputs, -1), None).float()
            votes.append((total + coverage @ layer.bias.view(num_outputs, num_bins).T) / num_bins)
        return votes
