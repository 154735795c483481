"""Inferring whether a dataset's annotations were drawn before or after EXIF rotation."""

from collections.abc import Iterable

from centernet2.data.dataset import Record
from centernet2.data.image_io import ImageInfo, ImageSize
from centernet2.schemas.box_format import EDGE_TOLERANCE

EXIF_OPTION_HELP = "`--exif {mode}` (check, convert) or `DATASETS.EXIF {mode}` (train, eval)"


def get_declared_size(record: Record) -> ImageSize | None:
    """Return the image size in `record`, or None if the annotation file does not declare both."""
    if "height" in record and "width" in record:
        return ImageSize(record["height"], record["width"])
    return None


def should_ignore_orientation(images: Iterable[tuple[Record, ImageInfo]]) -> bool:
    """Decide for a whole dataset whether its annotations refer to the stored pixels.

    Only images whose rotation swaps their width and height are evidence. Boxes that fit only one
    of the two sizes outweigh a declared stored size, which scripts often copy from the header.

    Args:
        images: each record, before validation, with the properties of its image.

    Returns:
        True for the stored pixels; False for the rotated images, or without evidence.

    Raises:
        ValueError: if two images contradict each other.
    """
    evidence: dict[str, str] = {}
    for record, info in images:
        # Normalized coordinates fit both sizes.
        if info.oriented_size == info.stored_size or record.get("is_normalized"):
            continue
        declared_size = get_declared_size(record)
        fits_stored = _do_boxes_fit(record, info.stored_size)
        if declared_size == info.oriented_size:
            evidence.setdefault("oriented_size", record["file_name"])
        elif fits_stored != _do_boxes_fit(record, info.oriented_size):
            key = "stored_boxes" if fits_stored else "oriented_boxes"
            evidence.setdefault(key, record["file_name"])
        elif declared_size == info.stored_size:
            evidence.setdefault("stored_size", record["file_name"])
    if "oriented_boxes" in evidence:
        evidence.pop("stored_size", None)
    oriented = evidence.get("oriented_boxes") or evidence.get("oriented_size")
    stored = evidence.get("stored_boxes") or evidence.get("stored_size")
    if oriented and stored:
        raise ValueError(
            f"the EXIF orientation is ambiguous: {oriented} is annotated after its rotation, and "
            f"{stored} before it. Correct the annotations, or pass "
            + EXIF_OPTION_HELP.format(mode="apply|ignore")
        )
    return bool(stored)


def _do_boxes_fit(record: Record, size: ImageSize) -> bool:
    max_x, max_y = size.width + EDGE_TOLERANCE, size.height + EDGE_TOLERANCE
    boxes = (annotation["bbox"] for annotation in record["annotations"])
    return all(box[2] <= max_x and box[3] <= max_y for box in boxes)
