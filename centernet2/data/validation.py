"""Validation of parsed splits against their images, independent of the annotation format."""

import os
from collections.abc import Iterator, Sequence

from centernet2.data.annotation_rules import apply_annotation_rules
from centernet2.data.dataset import Dataset, Record, Split, ValidationIssue
from centernet2.data.image_cache import inspect_images
from centernet2.data.image_io import ImageInfo, ImageSize
from centernet2.data.orientation import (
    EXIF_OPTION_HELP,
    get_declared_size,
    should_ignore_orientation,
)
from centernet2.schemas.box_format import describe_wrong_box_format

_InspectedImages = list[tuple[Record, ImageInfo]]


def validate_splits(dataset: Dataset, names: Sequence[str], exif: str) -> None:
    """Verify the images of some splits and repair their records, in place.

    Args:
        dataset: a parsed dataset. Its `issues` and `notes` are extended.
        names: the splits to validate.
        exif: "auto", "apply" or "ignore": whether the annotations follow the EXIF orientation.
    """
    images = {name: _inspect_split(dataset, dataset.splits[name]) for name in names}
    _resolve_orientation(dataset, images, exif)
    for name, inspected in images.items():
        split = dataset.splits[name]
        records = _set_image_sizes(dataset, inspected, name)
        has_errors = any(issue.fatal and issue.split == name for issue in dataset.issues)
        if not split.records and not has_errors:
            dataset.issues.append(ValidationIssue(name, "the split has no images", split=name))
        if split.has_xywh_source and not split.is_published:
            dataset.issues += _check_box_format(records, dataset.source, name)
        if dataset.format_name and not split.is_published:
            dataset.issues += _check_repeated_images(records, name)
        for record in records:
            dataset.issues += [
                ValidationIssue(record["file_name"], message, fatal, name)
                for message, fatal in apply_annotation_rules(record, split)
            ]
        if count := sum(record["file_name"] in dataset.unannotated_images for record in records):
            dataset.notes.append(
                f"Images without annotations in '{name}', used as negative examples: {count}."
            )


def _inspect_records(dataset: Dataset, split: Split) -> Iterator[tuple[Record, ImageInfo | str]]:
    paths = [os.fspath(record["file_name"]) for record in split.records]
    return zip(split.records, inspect_images(paths, dataset.source, split.name), strict=True)


def _inspect_split(dataset: Dataset, split: Split) -> _InspectedImages:
    """Return the records whose images are usable, and report the others."""
    inspected = []
    for record, info in _inspect_records(dataset, split):
        if isinstance(info, str):
            dataset.issues.append(ValidationIssue(str(record["file_name"]), info, split=split.name))
        else:
            inspected.append((record, info))
    return inspected


def _resolve_orientation(dataset: Dataset, images: dict[str, _InspectedImages], exif: str) -> None:
    """Set "ignore_orientation" in every record, from one decision for the dataset."""
    rotated = []
    for inspected in images.values():
        for record, info in inspected:
            record["ignore_orientation"] = False
            if info.orientation != 1:
                rotated.append((record, info))
    if not rotated:
        return
    if exif == "auto" and any(split.is_published for split in dataset.splits.values()):
        # Their annotations have several origins, and each declared size is reliable.
        for record, info in rotated:
            declared_size = get_declared_size(record)
            record["ignore_orientation"] = declared_size not in (None, info.oriented_size)
        return
    is_ignored = exif == "ignore"
    if exif == "auto":
        # The other splits count too, so that all commands reach the same decision.
        others = [
            (record, info)
            for name, split in dataset.splits.items()
            if name not in images
            for record, info in _inspect_records(dataset, split)
            if isinstance(info, ImageInfo)
        ]
        try:
            is_ignored = should_ignore_orientation(rotated + others)
        except ValueError as error:
            dataset.issues.append(ValidationIssue(dataset.source, str(error)))
    for record, _ in rotated:
        record["ignore_orientation"] = is_ignored
    dataset.notes.append(
        f"Images with an EXIF rotation, which is {'ignored' if is_ignored else 'applied'}: "
        f"{len(rotated)}. If their boxes are misplaced, pass "
        f"{EXIF_OPTION_HELP.format(mode='apply' if is_ignored else 'ignore')}."
    )


def _set_image_sizes(dataset: Dataset, images: _InspectedImages, split_name: str) -> list[Record]:
    """Set the actual size in each record. Return those whose declared size agrees with it."""
    records = []
    for record, info in images:
        size = info.stored_size if record["ignore_orientation"] else info.oriented_size
        declared = ImageSize(record.get("height", size.height), record.get("width", size.width))
        record.update(height=size.height, width=size.width, content_hash=info.content_hash)
        if info.intensity_range:
            record["intensity_range"] = info.intensity_range
        if declared in (info.stored_size, info.oriented_size):
            records.append(record)
        else:
            message = f"the annotations declare a size of {declared}, but the image is {size}"
            dataset.issues.append(ValidationIssue(record["file_name"], message, split=split_name))
    return records


def _check_box_format(records: list[Record], source: str, split_name: str) -> list[ValidationIssue]:
    description = describe_wrong_box_format(
        lambda: (
            (annotation["bbox"], annotation.get("area"), record["width"], record["height"])
            for record in records
            for annotation in record["annotations"]
        )
    )
    message = f"the boxes of '{split_name}' {description}"
    return [ValidationIssue(source, message, split=split_name)] if description else []


def _check_repeated_images(records: list[Record], split_name: str) -> list[ValidationIssue]:
    """Report images with several records, where each one's objects are the others' background."""
    first_records: dict[str, Record] = {}
    issues = []
    for record in records:
        first = first_records.setdefault(record["file_name"], record)
        if first is not record and first["annotations"] != record["annotations"]:
            message = (
                "the image is listed twice with different annotations, as "
                f"{first['image_id']!r} and {record['image_id']!r}"
            )
            issues.append(ValidationIssue(record["file_name"], message, split=split_name))
    return issues
