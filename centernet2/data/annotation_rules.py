"""The rules that apply to the annotations of every format, after parsing.

Besides the final keys of an annotation, a reader may set:
    "group": annotations of one image with the same group and class are parts of one object.
    "mask_offset": (x, y) of the top left pixel of an RLE mask that covers only part of the image.
A record with "is_normalized" has coordinates in [0, 1] instead of pixels.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from hotcoco import mask as mask_utils

from centernet2.data.dataset import ALL_CLASSES, Annotation, Record, Split
from centernet2.data.image_io import ImageSize
from centernet2.schemas.geometry import (
    Rle,
    compute_enclosing_box,
    encode_rle,
    merge_masks,
    parse_segmentation,
    select_valid_polygons,
)

_MAX_BOXES_PER_IMAGE = 50_000

_Issue = tuple[str, bool]
"""A message, and whether it is fatal."""


def apply_annotation_rules(record: Record, split: Split) -> list[_Issue]:
    """Clip boxes, canonicalize masks, merge groups and remove duplicates, in place.

    Args:
        record: a parsed record with its actual "height" and "width".
        split: the split of `record`.

    Returns:
        The message of each issue, and whether it is fatal.
    """
    annotations = record["annotations"]
    height, width = size = ImageSize(record["height"], record["width"])
    if len(annotations) > _MAX_BOXES_PER_IMAGE:
        message = f"it has {len(annotations):,} boxes, and the limit is {_MAX_BOXES_PER_IMAGE:,}"
        return [(message, True)]
    if record.pop("is_normalized", False):
        _denormalize_coordinates(annotations, size)
    elif min(size) > 8 and _appear_normalized(annotations):
        return [("its boxes are fractions of the image size, but the format requires pixels", True)]

    issues: list[_Issue] = []
    valid, has_groups = [], False
    is_strict = not split.is_published
    for annotation in annotations:
        x1, y1, x2, y2 = annotation["bbox"]
        is_inside = 0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height
        if not is_inside and (issue := _clip_box(annotation, size, is_strict)):
            issues.append(issue)
            continue
        if "segmentation" in annotation:
            issues += _validate_mask(annotation, size, is_strict)
        if "head_box" in annotation and not _has_positive_size(annotation["head_box"]):
            del annotation["head_box"]
            issues.append((f"skipped the invalid head box of {_describe(annotation)}", False))
        has_groups = has_groups or "group" in annotation
        valid.append(annotation)
    if has_groups:
        valid = _merge_groups(valid, size)
    # A benchmark is trained on as it was published, so that results remain comparable.
    if not (split.is_published or split.benchmark):
        valid = _remove_duplicates(valid, issues)
    if any(annotation["category_id"] == ALL_CLASSES for annotation in valid):
        valid = list(_expand_ignore_regions(valid, len(split.classes)))
    record["annotations"] = valid
    return issues


def _get_amodal_box(annotation: Annotation) -> list[float]:
    return annotation.get("amodal_box") or annotation["bbox"]


def _describe(annotation: Annotation) -> str:
    return "the box from ({:g}, {:g}) to ({:g}, {:g})".format(*_get_amodal_box(annotation))


def _denormalize_coordinates(annotations: list[Annotation], size: ImageSize) -> None:
    def scale_coordinates(values: list[float]) -> list[float]:
        return [value * side for value, side in zip(values, itertools.cycle(size[::-1]))]

    for annotation in annotations:
        annotation["bbox"] = scale_coordinates(annotation["bbox"])
        if "segmentation" in annotation:
            annotation["segmentation"] = list(map(scale_coordinates, annotation["segmentation"]))


def _appear_normalized(annotations: list[Annotation]) -> bool:
    has_boxes = False
    for annotation in annotations:
        x1, y1, x2, y2 = annotation["bbox"]
        if x2 > x1 and y2 > y1:
            if max(x1, y1, x2 - x1, y2 - y1) > 1 or "mask_offset" in annotation:
                return False
            # A box of one whole pixel is no evidence, except that this one also is the whole image.
            has_boxes |= bool(x1 % 1 or y1 % 1 or x2 % 1 or y2 % 1) or x2 == y2 == 1
    return has_boxes


def _has_positive_size(box: list[float]) -> bool:
    return all(map(math.isfinite, box)) and box[2] > box[0] and box[3] > box[1]


def _clip_box(annotation: Annotation, size: ImageSize, is_strict: bool) -> _Issue | None:
    """Clip the box to the image, or return why the annotation must be removed."""
    x1, y1, x2, y2 = box = annotation["bbox"]
    if not all(map(math.isfinite, box)) or x2 < x1 or y2 < y1:
        return f"{_describe(annotation)} has a negative or non-finite size", is_strict
    x1, y1 = max(x1, 0.0), max(y1, 0.0)
    x2, y2 = min(x2, float(size.width)), min(y2, float(size.height))
    if x2 < x1 or y2 < y1:
        return f"{_describe(annotation)} lies outside the {size} image", is_strict
    if x2 == x1 or y2 == y1:
        return f"skipped {_describe(annotation)}, which has zero area", False
    annotation.update(bbox=[x1, y1, x2, y2], amodal_box=box)
    return None


def _validate_mask(annotation: Annotation, size: ImageSize, is_strict: bool) -> list[_Issue]:
    """Replace "segmentation" by valid polygons or compressed RLE, or remove it."""
    mask: Any = annotation.pop("segmentation")
    if isinstance(mask, np.ndarray) and mask.shape == size:  # Detectron2 also accepts bitmasks.
        mask = encode_rle(mask)
    try:
        mask = parse_segmentation(mask)
    except ValueError as error:
        return [(f"the mask of {_describe(annotation)} is invalid: {error}", is_strict)]
    if mask is None:
        return []
    if isinstance(mask, dict):
        if "mask_offset" in annotation:
            mask = _paste_mask(mask, annotation.pop("mask_offset"), size)
        elif (mask_size := ImageSize(*mask["size"])) != size:
            message = f"the mask of {_describe(annotation)} is {mask_size}, but the image is {size}"
            return [(message, is_strict)]
    else:
        try:
            mask = select_valid_polygons(mask, size)
        except ValueError as error:
            return [(f"the polygon of {_describe(annotation)} {error}", is_strict)]
        if not mask:
            message = "it has no polygon of three or more (x, y) points"
            return [(f"skipped the mask of {_describe(annotation)}: {message}", False)]
    annotation["segmentation"] = mask
    return []


def _paste_mask(mask: Rle, offset: tuple[int, int], size: ImageSize) -> Rle:
    x, y = offset
    window = mask_utils.decode(mask)[max(-y, 0) : size.height - y, max(-x, 0) : size.width - x]
    x, y = max(x, 0), max(y, 0)
    bitmask = np.zeros(size, np.uint8, order="F")
    bitmask[y : y + window.shape[0], x : x + window.shape[1]] = window
    return encode_rle(bitmask)


def _merge_groups(annotations: list[Annotation], size: ImageSize) -> list[Annotation]:
    groups: dict[object, list[Annotation]] = {}
    for index, annotation in enumerate(annotations):
        group = annotation.pop("group", None)
        key = index if group is None else (group, annotation["category_id"], annotation["iscrowd"])
        groups.setdefault(key, []).append(annotation)
    for first, *others in groups.values():
        if not others:
            continue
        members = [first, *others]
        amodal_boxes = [_get_amodal_box(member) for member in members]
        if any("amodal_box" in member for member in members):
            first["amodal_box"] = compute_enclosing_box(np.reshape(amodal_boxes, (-1, 2)))
        boxes = [member["bbox"] for member in members]
        first["bbox"] = compute_enclosing_box(np.reshape(boxes, (-1, 2)))
        masks = [member["segmentation"] for member in members if "segmentation" in member]
        if any(isinstance(mask, dict) for mask in masks):
            first["segmentation"] = merge_masks(masks, *size)
        elif masks:
            first["segmentation"] = list(itertools.chain.from_iterable(masks))
    return [members[0] for members in groups.values()]


def _remove_duplicates(annotations: list[Annotation], issues: list[_Issue]) -> list[Annotation]:
    """Keep one of the annotations with equal class and box, unless their masks or heads differ."""
    if len({tuple(annotation["bbox"]) for annotation in annotations}) == len(annotations):
        return annotations
    unique = []
    by_key: dict[tuple[Any, ...], list[Annotation]] = {}
    for annotation in annotations:
        box = _get_amodal_box(annotation)
        key = (annotation["category_id"], annotation["iscrowd"], *box)
        candidates = by_key.setdefault((*key, *annotation.get("head_box", ())), [])
        mask = annotation.get("segmentation")
        for candidate in candidates:
            if mask is None or candidate.setdefault("segmentation", mask) == mask:
                issues.append((f"skipped a duplicate of {_describe(annotation)}", False))
                break
        else:
            candidates.append(annotation)
            unique.append(annotation)
    return unique


def _expand_ignore_regions(annotations: list[Annotation], num_classes: int) -> Iterator[Annotation]:
    """Copy each region without a class for every class, since COCO's crowds apply to one only."""
    for annotation in annotations:
        if annotation["category_id"] != ALL_CLASSES:
            yield annotation
            continue
        yield from (annotation | {"category_id": label} for label in range(num_classes))
