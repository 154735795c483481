"""Converting any mask to one polygon, for the formats that store nothing else."""

import cv2
import numpy as np
import scipy  # It imports its slow submodules on first use.
from hotcoco import mask as mask_utils

from centernet2.schemas.geometry import Polygons, Rle, compute_mask_box, merge_masks


def convert_to_polygon(mask: Polygons | Rle, height: int, width: int) -> np.ndarray | None:
    """Return one polygon inside the image that rasterizes to the same pixels as `mask`.

    Separate regions and holes are connected by edges of zero width.

    Args:
        mask: canonical polygons or RLE.
        height, width: the size of the image.

    Returns:
        [P, 2] vertices in pixels, or None if `mask` covers no pixel.
    """
    if isinstance(mask, dict):
        return _trace_mask(mask)
    joined = _join_contours([np.reshape(polygon, (-1, 2)) for polygon in mask])
    polygon = joined.clip(0, [width, height])
    if len(mask) == 1 and np.array_equal(polygon, joined):
        return polygon
    # Overlapping parts would cancel out, and clipping a vertex moves its edges.
    rle = merge_masks([mask], height, width)
    is_equal = merge_masks([[polygon.ravel().tolist()]], height, width) == rle
    return polygon if is_equal else _trace_mask(rle)


def crop_mask(rle: Rle) -> tuple[np.ndarray, int, int]:
    """Return the uint8 pixels [h, w] of `rle` within its box, and the box's x and y."""
    x1, y1, x2, y2 = map(int, compute_mask_box(rle))
    return mask_utils.decode(rle)[y1:y2, x1:x2], x1, y1


def _trace_mask(rle: Rle) -> np.ndarray | None:
    window, x, y = crop_mask(rle)
    if not window.size:
        return None
    # OpenCV's contours pass through pixel centers, which would shrink the mask. On a grid of half
    # pixels, they pass through the midpoints of the pixels' outer edges.
    doubled = np.pad(window.repeat(2, 0).repeat(2, 1), 1)
    grid = doubled[:-1, :-1] + doubled[:-1, 1:] + doubled[1:, :-1] + doubled[1:, 1:] >= 2
    contours, _ = cv2.findContours(grid.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return np.add(_join_contours([contour[:, 0] for contour in contours]) / 2, [x, y])


def _join_contours(contours: list[np.ndarray]) -> np.ndarray:
    """Insert each of `contours` [P, 2] into the longest one, at their nearest vertices."""
    longest, *others = sorted(contours, key=len, reverse=True)
    if not others:
        return longest
    tree, detours, indices = scipy.spatial.KDTree(longest), [], []
    for contour in others:
        distances, nearest = tree.query(contour)
        start = distances.argmin()
        detours += [longest[nearest[start]], *contour[start:], *contour[: start + 1]]
        indices += [nearest[start]] * (len(contour) + 2)
    return np.insert(longest, indices, detours, axis=0)
