"""NumPy box operations for per-image matching, with CrowdDet's rounding and epsilon."""

from dataclasses import replace

import numpy as np

from centernet2.evaluation.box_arrays import BoxArrays

_EPSILON = 1e-6
_MIN_COVERED_FRACTION = 0.5


def group_by_image(arrays: BoxArrays, num_images: int) -> list[np.ndarray]:
    """Return the ascending indices of `arrays` in each of `num_images` images."""
    order = arrays.images.argsort(kind="stable")
    return np.split(order, np.searchsorted(arrays.images[order], np.arange(1, num_images)))


def clip_boxes(arrays: BoxArrays, sizes: np.ndarray) -> BoxArrays:
    """Return a copy of `arrays` with the boxes and areas of `clip_to_xyxy`."""
    top_left, bottom_right = np.hsplit(clip_to_xyxy(arrays, sizes), 2)
    return replace(
        arrays,
        boxes=np.hstack([top_left, bottom_right - top_left]),
        areas=(bottom_right - top_left).prod(1),
    )


def clip_to_xyxy(arrays: BoxArrays, sizes: np.ndarray) -> np.ndarray:
    """Return (x1, y1, x2, y2) [D, 4] within the images of `sizes` [I, 2]; size 0 is unbounded."""
    max_coordinates = np.where(sizes > 0, sizes, np.inf)[arrays.images, ::-1]
    top_left = arrays.boxes[:, :2]
    return np.hstack(
        [
            top_left.clip(0, max_coordinates - 1),
            (top_left + arrays.boxes[:, 2:]).clip(0, max_coordinates),
        ]
    )


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _compute_intersections(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    width, height = (
        np.minimum.outer(boxes1[:, axis + 2], boxes2[:, axis + 2])
        - np.maximum.outer(boxes1[:, axis], boxes2[:, axis])
        for axis in (0, 1)
    )
    return np.maximum(width, 0) * np.maximum(height, 0)


def compute_pairwise_iou(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """Return the IoU [N, M] of `boxes1` [N, 4] and `boxes2` [M, 4], both (x1, y1, x2, y2)."""
    intersection = _compute_intersections(boxes1, boxes2)
    return intersection / (
        _compute_areas(boxes1)[:, None] + _compute_areas(boxes2) - intersection + _EPSILON
    )


def is_covered(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return which `boxes` [N, 4] have over half their area in one of `regions` [M, 4]."""
    return (
        _compute_intersections(boxes, regions)
        > _MIN_COVERED_FRACTION * (_compute_areas(boxes)[:, None] + _EPSILON)
    ).any(1)


def match_greedily(iou: np.ndarray) -> np.ndarray:
    """Match each row of `iou` [D, G], in order, to the unmatched column with the highest IoU.

    Returns:
        Column indices [D]; -1 for a row without a positive IoU to an unmatched column.
    """
    matches, matched_columns = np.full(len(iou), -1), set()
    rows, columns = iou.nonzero()
    order = np.lexsort((-iou[rows, columns], rows))
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if matches[row] < 0 and column not in matched_columns:
            matches[row] = column
            matched_columns.add(column)
    return matches
