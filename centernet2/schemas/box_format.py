"""Detecting boxes that were read as (x, y, width, height), but follow another convention."""

import math
from collections.abc import Callable, Iterable, Sequence

from centernet2.schemas.geometry import convert_cxcywh_to_xyxy, convert_xyxy_to_xywh

# A box that exceeds an image's edge by at most this many pixels still fits it.
EDGE_TOLERANCE = 3

# A description, the conversion to XYXY, and the number of boxes that must overflow their images to
# rule out a coincidence.
_OTHER_BOX_FORMATS = (
    ("corners (x1, y1, x2, y2)", list, 2),
    ("(center x, center y, width, height)", convert_cxcywh_to_xyxy, 5),
)
_MIN_OVERFLOW_FRACTION = 0.1


def describe_wrong_box_format(
    iterate_boxes: Callable[[], Iterable[tuple[Sequence[float], object, float, float]]],
) -> str | None:
    """Return the predicate of an error message about the boxes, or None if they are plausible.

    Args:
        iterate_boxes: yields each XYXY box, its declared area or None, and its image's width and
            height.
    """
    for description, convert_to_xyxy, min_overflow_count in _OTHER_BOX_FORMATS:
        box_count = overflow_count = area_match_count = 0
        for box_count, (box, area, width, height) in enumerate(iterate_boxes(), 1):  # noqa: B007
            max_x, max_y = width + EDGE_TOLERANCE, height + EDGE_TOLERANCE
            x1, y1, x2, y2 = other_box = convert_to_xyxy(convert_xyxy_to_xywh(box))
            if not (-EDGE_TOLERANCE <= x1 <= x2 <= max_x and -EDGE_TOLERANCE <= y1 <= y2 <= max_y):
                break
            overflow_count += box[2] > max_x or box[3] > max_y
            area_match_count += _has_area(other_box, area) and not _has_area(box, area)
        else:
            message = f"appear to be {description}, but `bbox` must be (x, y, width, height)"
            if overflow_count >= max(min_overflow_count, _MIN_OVERFLOW_FRACTION * box_count):
                return (
                    f"{message}: {overflow_count} of {box_count} would extend beyond their images"
                )
            if area_match_count > box_count / 2:
                return f"{message}: their `area` values match that convention"
    return None


def _has_area(box: Sequence[float], area: object) -> bool:
    x1, y1, x2, y2 = box
    return isinstance(area, int | float) and math.isclose(area, (x2 - x1) * (y2 - y1), rel_tol=1e-3)
