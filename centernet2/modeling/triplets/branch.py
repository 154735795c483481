"""The prediction branch of one keypoint type, with corner pooling or center pooling."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from centernet2.modeling.layers import build_conv_norm
from centernet2.ops.kernels.sparse import flatten_nhwc
from centernet2.ops.keypoint_pooling import compute_cumulative_max

# The keypoint types. These strings are part of the tensor names in checkpoints.
TOP_LEFT, BOTTOM_RIGHT, CENTER = "top_left", "bottom_right", "centre"
CORNERS = (TOP_LEFT, BOTTOM_RIGHT)
_SPATIAL_DIMS = (2, 3)
_PRIOR_LOGIT = -2.19

PoolFn = Callable[[Tensor], Tensor]


class DirectionalPool(nn.Module):
    """A convolution that halves the channels, followed by pooling along one axis."""

    def __init__(self, channels: int, norm: str, pool: PoolFn) -> None:
        super().__init__()
        self.conv = build_conv_norm(channels, channels // 2, 3, norm)
        self.pool = pool

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.conv(x))


class CascadePool(DirectionalPool):
    """Cascade corner pooling: adds features pooled from the box's interior along the other axis."""

    def __init__(self, channels: int, norm: str, pool: PoolFn, interior_pool: PoolFn) -> None:
        super().__init__(channels, norm, pool)
        self.inwards = DirectionalPool(channels, norm, interior_pool)
        self.mix = nn.Conv2d(channels // 2, channels // 2, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.mix(self.conv(x) + self.inwards(x)))


def build_corner_pools(
    keypoint_type: str, channels: int, norm: str, cascade: bool
) -> list[DirectionalPool]:
    """Return the vertical and the horizontal corner pooling module.

    Args:
        keypoint_type: `TOP_LEFT` takes the maximum below and to the right of each location, and
            `BOTTOM_RIGHT` above and to the left.
        channels, norm: the input channels, and a name for Detectron2's `get_norm`.
        cascade: use cascade corner pooling.
    """
    pools = [
        partial(compute_cumulative_max, dim=dim, reverse=keypoint_type == TOP_LEFT)
        for dim in _SPATIAL_DIMS
    ]
    if cascade:
        return [CascadePool(channels, norm, *order) for order in (pools, pools[::-1])]
    return [DirectionalPool(channels, norm, pool) for pool in pools]


def build_center_pools(channels: int, norm: str, pooling: bool) -> list[DirectionalPool]:
    """Return modules for the maximum of each column and row; without `pooling`, convolutions."""
    pools = [partial(torch.amax, dim=dim, keepdim=True) for dim in _SPATIAL_DIMS]
    return [DirectionalPool(channels, norm, pool if pooling else nn.Identity()) for pool in pools]


class KeypointBranch(nn.Module):
    """Predicts a dense heatmap, and offsets and embeddings only at the requested locations."""

    def __init__(
        self,
        pools: list[DirectionalPool],
        channels: int,
        norm: str,
        num_classes: int,
        has_embedding: bool,
    ) -> None:
        super().__init__()
        self.vertical, self.horizontal = pools
        self.pooled = build_conv_norm(channels // 2, channels, 3, norm, relu=False)
        self.shortcut = build_conv_norm(channels, channels, 1, norm, relu=False)
        self.output = build_conv_norm(channels, channels, 3, norm)
        self.heat = build_conv_norm(channels, channels, 3, norm="")
        self.cls_logits = nn.Conv2d(channels, num_classes, 1)
        assert self.cls_logits.bias is not None
        nn.init.constant_(self.cls_logits.bias, _PRIOR_LOGIT)
        self.offset = _build_patch_head(channels, 2)
        self.embedding = _build_patch_head(channels, 1) if has_embedding else None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Map `x` [N, C, H, W] to float32 heatmap logits [N, K, H, W] and features [N, C, H, W]."""
        pooled = self.vertical(x) + self.horizontal(x)
        features = self.output(self.pooled(pooled, self.shortcut(x), relu=True))
        return self.cls_logits(self.heat(features)).float(), features

    def predict_at_locations(
        self, features: Tensor, image_indices: Tensor, locations: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Run the offset and embedding heads at P locations.

        Args:
            features: [N, C, H, W], from `forward`.
            image_indices, locations: integers [P] and [P, 2].

        Returns:
            Offsets [P, 2] in feature coordinates, and embeddings [P] or, for centers, None.
        """
        _, _, height, width = features.shape
        shifts = torch.arange(-1, 2, device=locations.device)
        x, y = locations[:, 0, None, None] + shifts, locations[:, 1, None, None] + shifts[:, None]
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        index = ((image_indices[:, None, None] * height + y) * width + x) * inside
        # Unlike advanced indexing, index_select accumulates its gradient in a fixed order.
        values = flatten_nhwc(features).index_select(0, index.flatten()).unflatten(0, index.shape)
        patches = (values * inside[..., None]).permute(0, 3, 1, 2)
        embeddings = None if self.embedding is None else self.embedding(patches).flatten().float()
        return self.offset(patches).flatten(1).float(), embeddings


def _build_patch_head(channels: int, outputs: int) -> nn.Sequential:
    """Return a head that maps the 3x3 patch around a location to that location's outputs."""
    return nn.Sequential(
        nn.Conv2d(channels, channels, 3), nn.ReLU(), nn.Conv2d(channels, outputs, 1)
    )
