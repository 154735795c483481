"""Decoding: heatmap peaks, corner pairing, and verification by center keypoints."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from centernet2.ops.heatmaps import keep_peaks, select_topk_entries
from centernet2.ops.kernels.sparse import flatten_nhwc

_LARGE_AREA = 150**2
_MAX_OVERHANG = 5
_CHUNK_SIZE = 2**22


class Keypoints(NamedTuple):
    """Keypoints of one type, by descending score.

    Attributes:
        scores, classes: [N, T]. A score of 0 marks padding.
        points: [N, T, 2].
        embeddings: [N, T]; None for centers.
    """

    scores: Tensor
    classes: Tensor
    points: Tensor
    embeddings: Tensor | None = None


class CornerPairs(NamedTuple):
    """Boxes [..., 4], their two corners' scores [..., 2], classes [...] and a validity mask."""

    boxes: Tensor
    corner_scores: Tensor
    classes: Tensor
    valid: Tensor

    @classmethod
    def cat(cls, batches: Sequence["CornerPairs"]) -> "CornerPairs":
        """Concatenate all views of all `batches` along one dimension."""
        flattened = [[field.flatten(0, 1) for field in batch] for batch in batches]
        return cls(*map(torch.cat, zip(*flattened, strict=True)))


def find_topk_peaks(heatmap: Tensor, topk: int) -> Keypoints:
    """Return the `topk` highest local maxima of `heatmap` [N, K, H, W], at integer locations."""
    num_views, num_classes, _, width = heatmap.shape
    peaks = flatten_nhwc(keep_peaks(heatmap)).reshape(num_views, -1, num_classes)
    scores, indices, classes = select_topk_entries(peaks, topk)
    points = torch.stack([indices % width, indices // width], dim=2)
    return Keypoints(scores.clamp(min=0), classes, points)


def pair_corners(
    top_left: Keypoints, bottom_right: Keypoints, max_distance: float, topk: int
) -> CornerPairs:
    """Group corners into boxes by associative embedding.

    Args:
        top_left, bottom_right: the corners. A pair must have one class and a non-negative size.
        max_distance: the maximum difference between a pair's embeddings.
        topk: the number of pairs to keep per view.

    Returns:
        [N, topk, ...], by descending sum of the corners' scores.
    """
    start, end = top_left, bottom_right
    assert start.embeddings is not None and end.embeddings is not None
    valid = start.classes[:, :, None] == end.classes[:, None]
    valid &= (start.embeddings[:, :, None] - end.embeddings[:, None]).abs() <= max_distance
    valid &= (start.points[:, :, None] <= end.points[:, None]).all(3)
    valid &= (start.scores[:, :, None] > 0) & (end.scores[:, None] > 0)
    scores = torch.where(valid, start.scores[:, :, None] + end.scores[:, None], -1).flatten(1)
    scores, indices = scores.topk(min(topk, scores.shape[1]), dim=1)
    views = torch.arange(len(indices), device=indices.device)[:, None]
    first, second = (views, indices // valid.shape[2]), (views, indices % valid.shape[2])
    return CornerPairs(
        boxes=torch.cat([start.points[first], end.points[second]], dim=2),
        corner_scores=torch.stack([start.scores[first], end.scores[second]], dim=2),
        classes=start.classes[first],
        valid=scores > 0,
    )


def clip_to_image(pairs: CornerPairs, size: Tensor) -> CornerPairs:
    """Clip boxes to `size` (width, height), and invalidate those that exceed it by 5 pixels."""
    start, end = pairs.boxes.split(2, dim=-1)
    inside = ((start > -_MAX_OVERHANG) & (end < size + _MAX_OVERHANG)).all(-1)
    boxes = torch.minimum(pairs.boxes.clamp(min=0), size.repeat(2))
    return pairs._replace(boxes=boxes, valid=pairs.valid & inside)


def compute_central_regions(boxes: Tensor) -> Tensor:
    """Return the middle third [B, 4] of `boxes` in pixels; above 150x150, the middle fifth."""
    start, end = boxes[:, :2], boxes[:, 2:]
    divisor = torch.where((end - start).prod(1, keepdim=True) > _LARGE_AREA, 5, 3)
    margin = (end - start) * (divisor - 1) / (2 * divisor)
    return torch.cat([start + margin, end - margin], dim=1)


def compute_center_scores(boxes: Tensor, classes: Tensor, centers: Keypoints) -> Tensor:
    """Match each box with a center of its class inside its central region.

    As in the official code, the first match in view order is used, even if a later view has a
    higher score.

    Args:
        boxes, classes: [B, 4] in pixels, and [B].
        centers: with points in pixels.

    Returns:
        [B], the score of the matched center, or 0 if there is none.
    """
    scores, center_classes = centers.scores.flatten(), centers.classes.flatten()
    if not len(scores):
        return boxes.new_zeros(len(boxes))
    x, y = centers.points.flatten(0, 1).unbind(1)
    chunk_size, results = max(_CHUNK_SIZE // len(scores), 1), []
    chunks = compute_central_regions(boxes).split(chunk_size), classes.split(chunk_size)
    for regions, box_classes in zip(*chunks, strict=True):
        left, top, right, bottom = regions[:, :, None].unbind(1)
        matches = (box_classes[:, None] == center_classes) & (scores > 0)
        matches &= (left < x) & (x < right) & (top < y) & (y < bottom)
        has_match, first_match = matches.float().max(1)
        results.append(scores[first_match] * has_match)
    return torch.cat(results)
