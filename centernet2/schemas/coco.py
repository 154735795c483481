"""The schema of COCO and LVIS annotation files. Boxes are (x, y, width, height) in pixels."""

import math
from pathlib import Path
from typing import Any

import msgspec

from centernet2.errors import DataError
from centernet2.schemas.geometry import (
    compute_mask_box,
    convert_xywh_to_xyxy,
    convert_xyxy_to_xywh,
    parse_segmentation,
    rotate_box,
)
from centernet2.utils.parsing import decode_json, read_bytes

Id = int | float | str

NO_SEGMENTATION = msgspec.Raw(b"null")
_PLACEHOLDER_BOX = (0, 0, 0, 0)
_IGNORE_FLAGS = ("ignore", "iscrowd", "is_crowd")
# The placeholder that Datumaro, and therefore CVAT, writes in every COCO file.
_DATUMARO_LICENSES = [{"name": "", "id": 0, "url": ""}]


class Image(msgspec.Struct, omit_defaults=True):
    """An entry of `images`. The lists of category ids are LVIS's image-level labels."""

    id: Id
    height: float | None = None
    width: float | None = None
    neg_category_ids: list[Id] | None = None
    not_exhaustive_category_ids: list[Id] | None = None
    coco_url: Any = None
    file_name: Any = None


class Annotation(msgspec.Struct, gc=False, omit_defaults=True):
    """An entry of `annotations`. After `normalize_annotations`, `bbox` has four values."""

    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None
    area: float | list[float] | None = None
    iscrowd: int | bool | None = None
    # Polygons are most of a file, and box evaluation does not need to parse them.
    segmentation: msgspec.Raw = NO_SEGMENTATION
    head_bbox: tuple[float, ...] | None = None
    head_ignore: int | bool | None = None
    ignore: int | bool | None = None
    attributes: Any = None
    id: Any = None
    score: Any = None

    @property
    def is_difficult(self) -> bool:
        """Pascal VOC's flag: the object is trained on, and ignored in evaluation."""
        return isinstance(self.attributes, dict) and parse_flag(self.attributes.get("difficult"))


class Category(msgspec.Struct, omit_defaults=True):
    """An entry of `categories`. `frequency`, `synset` and `synonyms` are LVIS's."""

    id: int
    name: str | int | float = ""
    frequency: Any = None
    synset: Any = None
    synonyms: Any = None
    supercategory: Any = None


class AnnotationFile(msgspec.Struct):
    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation] = []
    info: Any = {}
    licenses: Any = []


class _RequiredKeys(msgspec.Struct):
    images: msgspec.Raw
    categories: msgspec.Raw


def parse_flag(value: object) -> bool:
    """Parse a boolean that a labeling tool wrote as a bool, a number or a string."""
    return str(value).strip().lower() in ("1", "1.0", "true")


def has_ignore_flag(attributes: object) -> bool:
    """Return whether the dict `attributes` marks its shape as an ignore region."""
    if not attributes or not isinstance(attributes, dict):
        return False
    return any(parse_flag(attributes.get(key)) for key in _IGNORE_FLAGS)


def load_coco_file(path: Path) -> AnnotationFile:
    """Decode and normalize the COCO or LVIS file at `path`.

    Raises:
        DataError: if the file is invalid, or is JSON of another type.
    """
    content = decode_coco_file(path)
    if content is None:
        raise DataError(
            f"{path} is not a COCO or LVIS annotation file: expected `images`, `categories`, "
            "and `annotations` with a `bbox` or a `segmentation`."
        )
    normalize_annotations(content, path)
    if errors := rename_repeated_image_ids(content):
        raise DataError(f"{path}: {errors[0]}.")
    for index, entry in enumerate(content.annotations):
        if not math.isfinite(sum(entry.bbox or ())):
            raise DataError(f"{path}: annotations[{index}]: `bbox` is not finite: {entry.bbox}.")
    return content


def decode_coco_file(path: Path) -> AnnotationFile | None:
    """Decode the file at `path` without interpreting its annotations.

    Returns:
        None for valid JSON that is not a COCO or LVIS detection file.

    Raises:
        DataError: if the file is not JSON, or a field has the wrong type.
    """
    data = read_bytes(path)
    try:
        content = decode_json(data, AnnotationFile)
    except msgspec.ValidationError as error:
        try:
            decode_json(data, _RequiredKeys)
        except msgspec.ValidationError:
            return None
        except ValueError:
            pass
        raise DataError(f"{path} is not a COCO or LVIS annotation file: {error}.") from None
    except ValueError as error:
        raise DataError(f"{path} is not valid JSON: {error}.") from None
    is_classification = content.annotations and not any(
        entry.bbox or entry.segmentation != NO_SEGMENTATION for entry in content.annotations
    )
    return None if is_classification else content


def normalize_id(value: Id) -> str:
    """Ids are compared as strings, because one file may contain 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def rename_repeated_image_ids(content: AnnotationFile) -> list[str]:
    """Give the second image with an id N the id "N#2", and so on.

    Returns:
        An error message for each repetition that is ambiguous, because an annotation uses the id.
    """
    groups: dict[str, list[Image]] = {}
    for image in content.images:
        groups.setdefault(normalize_id(image.id), []).append(image)
    if len(groups) == len(content.images):
        return []
    errors, used_ids = [], {normalize_id(entry.image_id) for entry in content.annotations}
    for image_id, (first, *others) in groups.items():
        for number, image in enumerate(others, 2):
            image.id = f"{image_id}#{number}"
            if image_id in used_ids:
                names = (str(entry.file_name or "an image") for entry in (first, image))
                errors.append(f"{' and '.join(names)} both have image id {image_id}")
    return errors


def normalize_annotations(content: AnnotationFile, path: Path) -> None:
    """Rewrite the conventions of labeling tools as standard COCO fields, in place.

    Afterwards, `bbox` is the axis-aligned box, `area` is a number or None, and `iscrowd` is set
    for ignore regions only.

    Args:
        content: the result of `decode_coco_file`.
        path: the file, for error messages.
    """
    is_datumaro = content.licenses == _DATUMARO_LICENSES
    if is_datumaro:
        _remove_skeleton_categories(content)
    for index, entry in enumerate(content.annotations):
        if isinstance(entry.area, list):
            entry.area = sum(entry.area)
        if entry.area is not None and not 0 < entry.area < math.inf:
            entry.area = None
        try:
            if not entry.bbox or entry.bbox == _PLACEHOLDER_BOX:
                if mask := parse_segmentation(msgspec.json.decode(entry.segmentation)):
                    entry.bbox = convert_xyxy_to_xywh(compute_mask_box(mask))
                elif not entry.bbox:
                    raise ValueError("it has neither a `bbox` nor a `segmentation`")
            if len(entry.bbox) != 4 or (entry.head_bbox and len(entry.head_bbox) != 4):
                raise ValueError("`bbox` and `head_bbox` must have 4 values")
            if entry.attributes or entry.iscrowd or entry.ignore:
                _apply_attributes(entry, is_datumaro)
        except (TypeError, ValueError) as error:
            raise DataError(f"{path}: annotations[{index}]: {error}.") from None


def _remove_skeleton_categories(content: AnnotationFile) -> None:
    """CVAT declares each point of a skeleton as a category, with the skeleton as its parent."""
    names = {str(category.name) for category in content.categories}
    skeletons = names & {str(category.supercategory) for category in content.categories}
    used_ids = {normalize_id(entry.category_id) for entry in content.annotations}
    content.categories = [
        category
        for category in content.categories
        if str(category.id) in used_ids
        or str(category.supercategory) not in skeletons - {str(category.name)}
    ]


def _apply_attributes(entry: Annotation, is_datumaro: bool) -> None:
    attributes = entry.attributes if isinstance(entry.attributes, dict) else {}
    # CVAT uses `iscrowd` to mean that the mask is RLE, as that of every brush or SAM shape is.
    if (is_datumaro or "occluded" in attributes) and bytes(entry.segmentation).startswith(b"{"):
        entry.iscrowd = 0
    if entry.ignore or has_ignore_flag(attributes):
        entry.iscrowd = 1
    # CVAT writes a rotated rectangle's unrotated box, but a rotated mask's final pixels.
    degrees = float(attributes.get("rotation") or 0)
    if degrees and entry.bbox and not msgspec.json.decode(entry.segmentation):
        entry.bbox = convert_xyxy_to_xywh(rotate_box(convert_xywh_to_xyxy(entry.bbox), degrees))
        entry.area = None
