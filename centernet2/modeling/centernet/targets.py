"""Builds the dense head's training targets, at a cost that is linear in the number of objects.

A location is identified by its index into the N*G locations of the batch. Candidate locations are
fixed-size tensors with a mask, which avoids a host-device sync on their count.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from centernet2.modeling.centernet.head import Grid
from centernet2.ops.heatmaps import Gaussians
from centernet2.ops.host_sync import make_constant

_MIN_HEATMAP_VALUE = 1e-4
_NEIGHBOR_OFFSETS = [(dx, dy) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]
CENTER_INDEX = _NEIGHBOR_OFFSETS.index((0, 0))


@dataclass(frozen=True)
class BatchObjects:
    """The ground truth of a batch.

    Attributes:
        boxes: [M, 4].
        classes: [M]; negative for padding.
        image_indices: [M], the index of each object's image.
        image_sizes: [N, 2], (width, height) before padding.
    """

    boxes: Tensor
    classes: Tensor
    image_indices: Tensor
    image_sizes: Tensor

    @property
    def centers(self) -> Tensor:
        return (self.boxes[:, :2] + self.boxes[:, 2:]) / 2

    @property
    def box_sizes(self) -> Tensor:
        return self.boxes[:, 2:] - self.boxes[:, :2]


@dataclass(frozen=True)
class DenseTargets:
    """The targets of a batch. [M, L, 9] indexes the 3x3 locations around each center, per level.

    Attributes:
        heatmap: [N*G, K], the Gaussian heatmap.
        classes: [M], each object's heatmap channel.
        centers: [M, L], the location of each object's center.
        is_positive: [M, L], whether that location is a positive.
        neighbors: [M, L, 9], the locations around the center.
        distances: [M, L, 9, 4], from these locations to the sides of the object's box.
        in_size_range: [M, L], whether the object's size is in the level's range.
        is_candidate: [M, L, 9], whether the location is in the feature map and in the closed box.
        has_box_target: [M, L, 9], whether the location regresses this object's box.
    """

    heatmap: Tensor
    classes: Tensor
    centers: Tensor
    is_positive: Tensor
    neighbors: Tensor
    distances: Tensor
    in_size_range: Tensor
    is_candidate: Tensor
    has_box_target: Tensor


def compute_size_ranges(strides: Sequence[int]) -> list[list[int]]:
    """Return `TargetAssigner.size_ranges` for `strides`; the official ones for P3 to P7."""
    size_ranges = [[4 * stride, 10 * stride] for stride in strides]
    size_ranges[0][0], size_ranges[-1][1] = 0, 10_000_000
    return size_ranges


@dataclass(frozen=True, kw_only=True)
class TargetAssigner:
    """Assigns objects to pyramid levels and locations, and draws their Gaussian heatmap.

    Attributes:
        size_ranges: per level, the closed range of box half diagonals that it detects, in pixels.
        min_overlap: determines a Gaussian's radius from its box's area; higher is narrower.
        min_radius: the minimum radius of a Gaussian, in pixels.
        clamp_centers: clamp positives that are outside the image to its border.
    """

    size_ranges: Sequence[Sequence[float]]
    min_overlap: float = 0.8
    min_radius: float = 4
    clamp_centers: bool = False

    @torch.no_grad()
    def __call__(self, objects: BatchObjects, grid: Grid, num_classes: int) -> DenseTargets:
        """Return the targets of `objects` on `grid`. A `num_classes` of 1 is class-agnostic."""
        indexer = _LocationIndexer(grid, objects)
        valid = objects.classes[:, None] >= 0
        classes = objects.classes.clamp(0, num_classes - 1)
        delta = (1 - self.min_overlap) / (1 + self.min_overlap)
        squared_radii = (2 * delta**2 * objects.box_sizes.prod(1)).clamp(min=self.min_radius**2)

        sizes = objects.box_sizes.square().sum(1, keepdim=True).sqrt() / 2
        min_sizes, max_sizes = make_constant(self.size_ranges, sizes).unbind(1)
        in_size_range = (sizes >= min_sizes) & (sizes <= max_sizes) & valid

        centers = objects.centers
        coords = indexer.find_locations(centers) + make_constant(_NEIGHBOR_OFFSETS, indexer.shapes)
        neighbors, in_map = indexer.to_indices(coords)
        points, boxes = indexer.to_pixels(coords), objects.boxes[:, None, None]
        distances = torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], dim=3)
        margin = distances.amin(3)
        center_distances = (points - centers[:, None, None]).square().sum(3)
        center_distances = center_distances / squared_radii[:, None, None]
        center_distances[:, :, CENTER_INDEX] = 0
        is_assigned = in_map & (margin > 0) & in_size_range[:, :, None]

        if self.clamp_centers:
            centers = torch.minimum(
                centers.clamp(min=0), objects.image_sizes[objects.image_indices] - 1
            )
        center_indices, center_in_map = indexer.to_indices(indexer.find_locations(centers))
        return DenseTargets(
            heatmap=_draw_gaussians(
                indexer, objects.centers, squared_radii, classes, valid, num_classes
            ),
            classes=classes,
            centers=center_indices[:, :, 0],
            is_positive=in_size_range & center_in_map[:, :, 0],
            neighbors=neighbors,
            distances=distances / indexer.strides,
            in_size_range=in_size_range,
            is_candidate=in_map & (margin >= 0) & valid[..., None],
            has_box_target=_resolve_conflicts(
                neighbors, is_assigned, center_distances, indexer.count
            ),
        )


class _LocationIndexer:
    """Converts between pixels, (column, row) coordinates [M, L, *, 2], and location indices."""

    def __init__(self, grid: Grid, objects: BatchObjects) -> None:
        image_indices = objects.image_indices
        *level_starts, per_image = accumulate(grid.level_sizes, initial=0)
        self.count = per_image * len(objects.image_sizes)
        levels = zip(grid.strides, grid.shapes, level_starts, strict=True)
        table = make_constant(
            [[[stride, *shape[::-1], start]] for stride, shape, start in levels], image_indices
        )
        self.strides, self.shapes, starts = table.split([1, 2, 1], dim=2)
        self.starts = image_indices.view(-1, 1, 1) * per_image + starts[:, 0]

    def find_locations(self, points: Tensor) -> Tensor:
        """Return the coordinates [M, L, 1, 2] of the pixel `points` [M, 2] on each level."""
        return (points[:, None, None] / self.strides).long()

    def to_pixels(self, coords: Tensor) -> Tensor:
        return coords * self.strides + self.strides // 2

    def to_indices(self, coords: Tensor) -> tuple[Tensor, Tensor]:
        """Return the location indices, 0 outside the feature map, and a mask of those inside."""
        in_map = ((coords >= 0) & (coords < self.shapes)).all(3)
        indices = self.starts + coords[..., 1] * self.shapes[..., 0] + coords[..., 0]
        return indices * in_map, in_map


def _draw_gaussians(
    indexer: _LocationIndexer,
    centers: Tensor,
    squared_radii: Tensor,
    classes: Tensor,
    valid: Tensor,
    num_classes: int,
) -> Tensor:
    """Return the per-class maximum of the Gaussians, [N*G, K]. All levels get all objects."""
    num_objects, num_levels = len(centers), len(indexer.strides)
    two_sigma_squared = squared_radii[:, None] / indexer.strides.flatten() ** 2
    # A center outside the feature map can be up to 1.5 strides from its peak location.
    radii = (two_sigma_squared * -math.log(_MIN_HEATMAP_VALUE)).sqrt() + 1.5
    radii = radii.long().where(valid, -1)
    gaussians = Gaussians(
        centers=((centers[:, None, None] - indexer.strides // 2) / indexer.strides).view(-1, 2),
        peaks=indexer.find_locations(centers).view(-1, 2),
        two_sigma_squared=two_sigma_squared.flatten(),
        radii=radii.flatten(),
        map_starts=indexer.starts.flatten(),
        map_sizes=indexer.shapes[:, 0].repeat(num_objects, 1),
        channels=classes.repeat_interleave(num_levels),
    )
    return gaussians.draw(indexer.count, num_classes, _MIN_HEATMAP_VALUE)


def _resolve_conflicts(
    locations: Tensor, is_assigned: Tensor, center_distances: Tensor, num_locations: int
) -> Tensor:
    """Update `is_assigned` so that a location keeps only its nearest object; the first in a tie."""
    object_indices = torch.arange(len(locations), device=locations.device).view(-1, 1, 1)
    for criterion in (center_distances, object_indices.expand_as(locations).float()):
        cost = criterion.masked_fill(~is_assigned, math.inf)
        min_cost = cost.new_full((num_locations,), math.inf)
        min_cost.scatter_reduce_(0, locations.flatten(), cost.flatten(), "amin")
        is_assigned = is_assigned & (cost == min_cost[locations])
    return is_assigned
