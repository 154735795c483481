"""Conversions between the box, polygon and RLE representations of annotation files."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from hotcoco import mask as mask_utils

Rle = dict[str, Any]
"""COCO's compressed run-length encoding: {"size": [height, width], "counts": str}."""

Polygons = list[list[float]]
"""The polygons of one object, each as [x0, y0, x1, y1, ...]."""

# The gap between the midpoints of a quadrilateral's diagonals, relative to their length.
_PARALLELOGRAM_TOLERANCE = 0.02
# Rasterizing a polygon takes memory in proportion to its perimeter, even outside the image.
_MAX_POLYGON_EXTENT = 10  # In multiples of the image's longer side.


def convert_xywh_to_xyxy(box: Iterable[float]) -> list[float]:
    """Convert (x, y, width, height) to [x1, y1, x2, y2]."""
    x, y, width, height = box
    return [x, y, x + width, y + height]


def convert_xyxy_to_xywh(box: Iterable[float]) -> tuple[float, float, float, float]:
    """Convert (x1, y1, x2, y2) to (x, y, width, height)."""
    x1, y1, x2, y2 = box
    return x1, y1, x2 - x1, y2 - y1


def convert_cxcywh_to_xyxy(box: Iterable[float]) -> list[float]:
    """Convert (center x, center y, width, height) to [x1, y1, x2, y2]."""
    x, y, width, height = box
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def compute_enclosing_box(points: np.ndarray) -> list[float]:
    """Return the XYXY box around `points` [P, 2]."""
    return [*points.min(0).tolist(), *points.max(0).tolist()]


def rotate_points(points: np.ndarray, degrees: float) -> np.ndarray:
    """Rotate `points` [P, 2] clockwise on the image about their mean, and return [P, 2]."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    center = points.mean(0)
    # Rounding keeps the result exact for multiples of 90 degrees.
    return (center + (points - center) @ np.array([[cos, sin], [-sin, cos]])).round(9)


def rotate_box(box: Sequence[float], degrees: float) -> list[float]:
    """Return the XYXY box that encloses the XYXY `box` after a rotation about its center."""
    x1, y1, x2, y2 = box
    if not degrees or x2 < x1 or y2 < y1:  # An invalid box stays invalid, to be reported.
        return list(box)
    corners = np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]], float)
    return compute_enclosing_box(rotate_points(corners, degrees))


def encode_rle(bitmask: np.ndarray) -> Rle:
    """Encode a boolean `bitmask` [H, W]."""
    rle = mask_utils.encode(np.asfortranarray(bitmask, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def parse_segmentation(segmentation: Any) -> Polygons | Rle | None:
    """Convert a COCO `segmentation` to its canonical form.

    Args:
        segmentation: compressed or uncompressed RLE, a list of polygons, or a single polygon.
            A polygon is a flat list of coordinates or a list of [x, y] pairs.

    Returns:
        Flat polygons or compressed RLE; None if `segmentation` is empty.

    Raises:
        ValueError: if `segmentation` has none of these forms, or its RLE is corrupt.
    """
    if isinstance(segmentation, dict) and segmentation:
        return _parse_rle(segmentation)
    try:
        if segmentation is None or len(segmentation) == 0:
            return None
        first = segmentation[0]
        if not hasattr(first, "__len__") or all(map(_is_point, segmentation)):
            segmentation = [segmentation]
        return [_flatten_polygon(polygon) for polygon in segmentation if len(polygon)] or None
    except (TypeError, ValueError):
        raise ValueError("a polygon must be a list of numbers or of [x, y] pairs") from None


def select_valid_polygons(polygons: Polygons, size: Sequence[int]) -> Polygons:
    """Return the `polygons` with three or more (x, y) points, for an image of `size` pixels.

    Raises:
        ValueError: if a coordinate is not finite, or is far outside the image.
    """
    max_extent = _MAX_POLYGON_EXTENT * max(size)
    for polygon in polygons:
        # The root mean square reveals NaN, infinity and huge values in one pass.
        if not math.hypot(*polygon) <= max_extent * math.sqrt(len(polygon)):
            raise ValueError("has a coordinate that is not finite, or is far outside the image")
    return [polygon for polygon in polygons if len(polygon) >= 6 and len(polygon) % 2 == 0]


def _is_point(value: Any) -> bool:
    return len(value) == 2 and not hasattr(value[0], "__len__")


def _flatten_polygon(polygon: Any) -> list[float]:
    if hasattr(polygon[0], "__len__"):
        return np.asarray(polygon, float).ravel().tolist()
    return list(map(float, polygon))


def _parse_rle(rle: dict[str, Any]) -> Rle:
    try:
        height, width = map(int, rle["size"])
        counts = rle["counts"]
        if isinstance(counts, list):
            if sum(counts) != height * width:
                raise ValueError(f"the run lengths sum to {sum(counts)}, not {height * width}")
            counts = mask_utils.rle_to_string({"size": [height, width], "counts": counts})
        counts = counts.decode() if isinstance(counts, bytes) else counts
        mask_utils.rle_from_string(counts, height, width)  # Raises if the string is corrupt.
    except (KeyError, OverflowError, TypeError) as error:
        raise ValueError(f"invalid RLE: {error!r}") from None
    return {"size": [height, width], "counts": counts}


def compute_mask_box(mask: Polygons | Rle) -> list[float]:
    """Return the XYXY box around a canonical `mask`."""
    if isinstance(mask, dict):
        return convert_xywh_to_xyxy(mask_utils.to_bbox(mask).tolist())
    return compute_enclosing_box(np.concatenate([np.reshape(points, (-1, 2)) for points in mask]))


def merge_masks(masks: Sequence[Polygons | Rle], height: int, width: int) -> Rle:
    """Return the union of canonical `masks` on an image of `height` x `width` pixels."""
    rles: list[Any] = []
    for mask in masks:
        if isinstance(mask, dict):
            rles.append(mask)
        else:
            rles += [mask_utils.fr_poly(polygon, height, width) for polygon in mask]
    return {"size": [height, width], "counts": mask_utils.merge(rles)["counts"].decode()}


def is_box_polygon(mask: object) -> bool:
    """Return whether `mask` is a single polygon that outlines an axis-aligned or rotated box.

    The test is for a parallelogram, so that it also holds in normalized coordinates.
    """
    if not isinstance(mask, list) or len(mask) != 1:
        return False
    polygon = mask[0]
    if len(polygon) != 8 and not (len(polygon) == 10 and polygon[:2] == polygon[8:]):
        return False
    a, b, c, d = (complex(*polygon[index : index + 2]) for index in range(0, 8, 2))
    return abs(a + c - b - d) / 2 <= _PARALLELOGRAM_TOLERANCE * max(abs(a - c), abs(b - d))
