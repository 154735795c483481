"""Tiled inference: overlapping windows, and merging their detections.

Boxes are compared only within the cells of a grid, so the time is linear in the number of tiles.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances, pairwise_ioa
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou

from centernet2.data.transforms import ImageShape
from centernet2.data.windows import (
    MIN_TILE_SIZE,
    compute_level_sides,
    compute_min_object_side,
    compute_windows,
)
from centernet2.errors import ConfigError
from centernet2.ops.masks import dequantize_masks, quantize_masks
from centernet2.utils.logging import progress_bar

# A box this near a seam, as a fraction of the tile size, may be truncated by it.
_SEAM_MARGIN = 0.015
_MIN_COVERAGE, _MIN_MATCH_IOU = 0.7, 0.5
_CHUNK_SIZE = 512


def compute_tiles(shape: ImageShape, cfg: CfgNode) -> list[list[int]]:
    """Return the windows (x1, y1, x2, y2) of `cfg.TEST.TILE` in an image, smallest level first."""
    side = cfg.TEST.TILE.SIZE or cfg.INPUT.MIN_SIZE_TEST or cfg.INPUT.TRAIN_SIZE
    if side < MIN_TILE_SIZE:
        raise ConfigError(f"TEST.TILE.SIZE must be at least {MIN_TILE_SIZE}.")
    sides = compute_level_sides(shape, side, cfg.TEST.TILE.LEVELS)
    return [window for level_side in sides for window in compute_windows(shape, level_side)]


def merge_tile_detections(
    per_tile: list[Instances],
    windows: list[list[int]],
    shape: ImageShape,
    apply_nms: Callable[[Instances], Instances],
    min_nms_iou: float = 0.0,
) -> Instances:
    """Merge `per_tile` detections, each in its window's pixels, into those of the whole image.

    Args:
        per_tile: any `box_masks` may be quantized, and then are in the result too.
        windows: as `compute_tiles` returns them.
        shape: the image's (height, width).
        apply_nms: the per-class NMS to apply last. It is called on independent subsets.
        min_nms_iou: `apply_nms` suppresses no box with an IoU of at most this.

    Returns:
        The detections by descending score.
    """
    instances = _concatenate_tiles(per_tile, windows, shape)
    sides = (instances.windows[:, 2:] - instances.windows[:, :2]).amax(1)
    boxes = instances.pred_boxes.tensor
    gaps = (boxes - instances.windows) * torch.tensor([1, 1, -1, -1])
    is_seam = instances.windows != torch.tensor([0, 0, shape[1], shape[0]])
    instances.is_truncated = ((gaps < _SEAM_MARGIN * sides[:, None]) & is_seam).any(1)
    cell_size = max(windows[0][2:])
    is_resolved = (boxes[:, 2:] - boxes[:, :2]).amax(1) >= compute_min_object_side(sides)
    instances = instances[is_resolved | (sides == cell_size)]

    instances = instances[~_is_covered(instances, cell_size)]
    matches = _match_across_tiles(instances, cell_size)
    is_fragment_pair = instances.is_truncated[matches[0]]
    groups = _label_components(matches[:, is_fragment_pair], len(instances))
    instances.groups = groups
    merged = _merge_groups(instances, matches[:, ~is_fragment_pair])
    merged = _apply_local_nms(merged, cell_size, apply_nms, min_nms_iou)
    if per_tile[0].has("box_masks"):
        merged.box_masks = _merge_masks(per_tile, instances, merged)
    for name in ("windows", "tile_indices", "rows", "is_truncated", "groups"):
        merged.remove(name)
    return merged


def _concatenate_tiles(
    per_tile: list[Instances], windows: list[list[int]], shape: ImageShape
) -> Instances:
    """Add `windows`, `tile_indices` and `rows` within the tile, which replace the large masks."""
    counts = torch.tensor(list(map(len, per_tile)))
    tile_indices = torch.repeat_interleave(counts)
    instances = Instances(
        shape,
        tile_indices=tile_indices,
        rows=torch.arange(len(tile_indices)) - (counts.cumsum(0) - counts)[tile_indices],
        windows=torch.tensor(windows, dtype=torch.float32)[tile_indices],
    )
    for name in filter("box_masks".__ne__, per_tile[0].get_fields()):
        columns = [tile_instances.get(name) for tile_instances in per_tile]
        if isinstance(columns[0], Boxes):
            offsets = instances.windows[:, :2].repeat(1, 2)
            instances.set(name, Boxes(Boxes.cat(columns).tensor + offsets))
        else:
            instances.set(name, torch.cat(columns))
    return instances


def _iterate_cells(boxes: Tensor, shape: ImageShape, cell_size: int) -> Iterator[Tensor]:
    """Yield the indices of the `boxes` [D, 4] that touch each grid cell, if there are several."""
    last_cell = torch.tensor(shape[::-1]) // cell_size
    cells = (boxes / cell_size).clamp(torch.zeros(4), last_cell.repeat(2)).long()
    extents = cells[:, 2:] - cells[:, :2] + 1
    counts = extents.prod(1)
    indices = torch.repeat_interleave(counts)
    offsets = torch.arange(len(indices)) - (counts.cumsum(0) - counts)[indices]
    columns = cells[indices, 0] + offsets % extents[indices, 0]
    rows = cells[indices, 1] + offsets // extents[indices, 0]
    cell_ids, order = (rows * (last_cell[0] + 1) + columns).sort(stable=True)
    per_cell = indices[order].split(cell_ids.unique_consecutive(return_counts=True)[1].tolist())
    return (cell for cell in progress_bar(per_cell, "Merging tiles") if len(cell) > 1)


def _find_pairs(
    instances: Instances,
    boxes: Tensor,
    cell_size: int,
    is_pair: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return the distinct index pairs [2, P] of one class for which `is_pair` holds.

    Args:
        instances: with `pred_classes`.
        boxes: [D, 4]. Those of a pair must overlap.
        cell_size: the side of a grid cell in pixels.
        is_pair: maps the indices [N] in a cell to a boolean matrix [N, N].
    """
    count, keys = len(instances), [torch.zeros(0, dtype=torch.int64)]
    for indices in _iterate_cells(boxes, instances.image_size, cell_size):
        classes = instances.pred_classes[indices]
        first, second = indices[(is_pair(indices) & (classes[:, None] == classes)).nonzero().T]
        keys.append(first * count + second)
    unique_keys = torch.cat(keys).unique()
    return torch.stack([unique_keys // max(count, 1), unique_keys % max(count, 1)])


def _is_covered(instances: Instances, cell_size: int) -> Tensor:
    """Boolean: which fragments lie in a complete box of another tile, with a comparable score."""
    boxes = instances.pred_boxes.tensor

    def covers(indices: Tensor) -> Tensor:
        cell_boxes, is_truncated = Boxes(boxes[indices]), instances.is_truncated[indices]
        scores, tiles = instances.scores[indices], instances.tile_indices[indices]
        return (
            (pairwise_ioa(cell_boxes, cell_boxes) >= _MIN_COVERAGE)
            & (~is_truncated[:, None] & is_truncated)
            & (tiles[:, None] != tiles)
            & (2 * scores[:, None] >= scores)
        )

    is_covered = torch.zeros_like(instances.is_truncated)
    is_covered[_find_pairs(instances, boxes, cell_size, covers)[1]] = True
    return is_covered


def _match_across_tiles(instances: Instances, cell_size: int) -> Tensor:
    """Return the index pairs [2, P] that are one object in two tiles, both truncated or neither.

    Each is the other's best match in its tile, by score and by the IoU within both tiles.
    """
    boxes, windows, tiles = instances.pred_boxes.tensor, instances.windows, instances.tile_indices

    def is_candidate(indices: Tensor) -> Tensor:
        is_truncated, cell_tiles = instances.is_truncated[indices], tiles[indices]
        is_pair = (is_truncated[:, None] == is_truncated) & (cell_tiles[:, None] < cell_tiles)
        is_pair &= box_iou(boxes[indices], boxes[indices]) > 0
        pairs = indices[is_pair.nonzero().T]
        return is_pair.masked_scatter(is_pair, _compute_shared_iou(boxes, windows, pairs) > 0)

    pairs = _find_pairs(instances, boxes, cell_size, is_candidate)
    weights = _compute_shared_iou(boxes, windows, pairs) * instances.scores[pairs].prod(0)
    is_best = torch.ones(len(weights), dtype=torch.bool)
    for indices, other_indices in (pairs, pairs.flip(0)):
        keys = (tiles[other_indices] * len(boxes) + indices).unique(return_inverse=True)[1]
        best = torch.zeros_like(weights).scatter_reduce(0, keys, weights, "amax")
        is_best &= weights == best[keys]
    return pairs[:, is_best]


def _compute_shared_iou(boxes: Tensor, windows: Tensor, pairs: Tensor) -> Tensor:
    """Return the IoU [P] of `pairs` [2, P] within both windows, or 0 if it is too low to match."""
    start, end = windows[pairs, :2].amax(0), windows[pairs, 2:].amin(0)
    starts, ends = boxes[pairs, :2].clamp(start, end), boxes[pairs, 2:].clamp(start, end)
    intersection = (ends.amin(0) - starts.amax(0)).clamp(min=0).prod(1)
    iou = intersection / ((ends - starts).prod(2).sum(0) - intersection)
    return iou.where(iou >= _MIN_MATCH_IOU, 0)


def _label_components(edges: Tensor, count: int) -> Tensor:
    """Return the connected component [count] of each node of the graph with `edges` [2, E]."""
    from scipy.sparse import coo_matrix, csgraph  # Slow to load, and needed only here.

    graph = coo_matrix((np.ones(edges.shape[1]), tuple(edges.numpy())), shape=(count, count))
    return torch.from_numpy(csgraph.connected_components(graph, directed=False)[1]).long()


def _merge_groups(instances: Instances, duplicates: Tensor) -> Instances:
    """Return the best detection of each of the `groups`, with the union of the group's boxes.

    Of each pair of `duplicates` [2, P], only the better one is kept. Two tiles' boxes for a small
    object often differ too much for NMS to do that.
    """
    order = instances.scores.argsort(descending=True, stable=True)
    ranks, groups, boxes = order.argsort(), instances.groups, instances.pred_boxes.tensor
    keep = ranks == ranks.scatter_reduce(0, groups, ranks, "amin", include_self=False)[groups]
    keep[order[ranks[duplicates].amax(0)]] = False
    index = groups[:, None].expand(-1, 4)
    starts = boxes.scatter_reduce(0, index, boxes, "amin", include_self=False)[:, :2]
    ends = boxes.scatter_reduce(0, index, boxes, "amax", include_self=False)[:, 2:]
    merged = instances[keep]
    merged.pred_boxes = Boxes(torch.cat([starts, ends], 1)[merged.groups])
    return merged


def _apply_local_nms(
    instances: Instances,
    cell_size: int,
    apply_nms: Callable[[Instances], Instances],
    min_iou: float,
) -> Instances:
    """Return what `apply_nms` would, by running it on chunks between which no box overlaps."""

    def find_overlaps(boxes: Tensor) -> Tensor:
        def overlaps(indices: Tensor) -> Tensor:
            return (box_iou(boxes[indices], boxes[indices]) > min_iou).triu(1)

        return _find_pairs(instances, boxes, cell_size, overlaps)

    fields = instances.get_fields().values()
    edges = torch.cat([find_overlaps(item.tensor) for item in fields if isinstance(item, Boxes)], 1)
    components = _label_components(edges, len(instances))
    chunk_ids, order = (components.bincount().cumsum(0) // _CHUNK_SIZE)[components].sort(
        stable=True
    )
    chunks = order.split(chunk_ids.unique_consecutive(return_counts=True)[1].tolist() or [0])
    result = Instances.cat([apply_nms(instances[chunk]) for chunk in chunks])
    return result[result.scores.argsort(descending=True, stable=True)]


def _merge_masks(per_tile: list[Instances], members: Instances, merged: Instances) -> Tensor:
    """Return the `box_masks` of `merged`: each the maximum of the `members` of its group."""
    masks = per_tile[0].box_masks.new_zeros(len(merged), *per_tile[0].box_masks.shape[1:])
    targets = torch.full((len(members),), -1).index_put((merged.groups,), torch.arange(len(merged)))
    members = members[targets[members.groups] >= 0]
    tile_indices, counts = members.tile_indices.unique_consecutive(return_counts=True)
    chunks = torch.arange(len(members)).split(counts.tolist())
    for tile_index, chunk in zip(tile_indices.tolist(), chunks, strict=True):
        rows = targets[members.groups[chunk]]
        boxes, unions = members.pred_boxes.tensor[chunk], merged.pred_boxes.tensor[rows]
        tile_masks = per_tile[tile_index].box_masks[members.rows[chunk]]
        if (is_fragment := (boxes != unions).any(1)).any():
            tile_masks[is_fragment] = _resample_masks(
                tile_masks[is_fragment], boxes[is_fragment], unions[is_fragment]
            )
        masks.scatter_reduce_(0, rows[:, None, None].expand_as(tile_masks), tile_masks, "amax")
    return masks


def _resample_masks(masks: Tensor, boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """Return `masks` [D, M, M], which span `boxes` [D, 4], as masks that span `target_boxes`."""
    # From the target box's coordinates, -1 to 1, to those of the box.
    start, end, sides = target_boxes[:, :2], target_boxes[:, 2:], boxes[:, 2:] - boxes[:, :2]
    shift = (start + end - boxes[:, :2] - boxes[:, 2:]) / sides
    mapping = torch.cat([torch.diag_embed((end - start) / sides), shift[..., None]], dim=2)
    probabilities = dequantize_masks(masks)[:, None]
    grid = F.affine_grid(mapping, list(probabilities.shape), align_corners=False)
    resampled = F.grid_sample(probabilities, grid, align_corners=False)[:, 0]
    return resampled if masks.is_floating_point() else quantize_masks(resampled)
