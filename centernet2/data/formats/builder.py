"""Constructors that all readers use to build annotations, records and a `Dataset`."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.structures import BoxMode
from numpy.typing import ArrayLike

from centernet2.classes import Classes
from centernet2.data.dataset import (
    ALL_CLASSES,
    IMAGE_LABEL_KEYS,
    Annotation,
    Dataset,
    Record,
    Split,
    ValidationIssue,
)
from centernet2.data.formats.layout import (
    DEFAULT_SPLIT_NAME,
    infer_directory_split,
    infer_split_name,
)
from centernet2.data.formats.search import FileIndex, resolve_paths
from centernet2.errors import DataError
from centernet2.schemas.coco import Id
from centernet2.schemas.geometry import compute_enclosing_box, encode_rle

# LabelMe's name for an ignore region, which converters carry into other formats.
IGNORE_CLASS_NAME = "__ignore__"
# What interpreting JSON of an unexpected structure raises.
PARSE_ERRORS = (AttributeError, KeyError, OSError, OverflowError, TypeError, ValueError)
_ELLIPSE_VERTEX_COUNT = 32


def build_box(class_name: str, box: Sequence[float], is_ignored: bool = False) -> Annotation:
    """Build an annotation. Its "category_id" is a name until `DatasetBuilder.build` is called.

    Args:
        class_name: the object's class.
        box: XYXY.
        is_ignored: whether the annotation is an ignore region.
    """
    return {
        "bbox": list(box),
        "bbox_mode": BoxMode.XYXY_ABS,
        "category_id": class_name,
        "iscrowd": int(is_ignored),
    }


def build_polygon(class_name: str, points: np.ndarray) -> Annotation:
    """Build an annotation from the vertices `points` [P, 2] and their enclosing box."""
    annotation = build_box(class_name, compute_enclosing_box(points))
    return annotation | {"segmentation": [points.ravel().tolist()]}


def build_bitmask(class_name: str, bitmask: np.ndarray, x: int, y: int) -> Annotation:
    """Build an annotation from a mask and its enclosing box.

    Args:
        class_name: the object's class.
        bitmask: boolean [h, w], a window of the image.
        x: the image column of the window's first pixel.
        y: the image row of the window's first pixel.
    """
    columns, rows = np.flatnonzero(bitmask.any(0)), np.flatnonzero(bitmask.any(1))
    if not len(rows):
        return build_box(class_name, [x, y, x, y])
    box = np.add([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1], [x, y, x, y], dtype=float)
    mask_fields = {"segmentation": encode_rle(bitmask), "mask_offset": (x, y)}
    return build_box(class_name, box.tolist()) | mask_fields


def compute_ellipse_points(center: ArrayLike, radii: ArrayLike) -> np.ndarray:
    """Return [P, 2] vertices on the ellipse with `center` (x, y) and `radii` (x, y)."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    return np.add(center, np.column_stack([np.cos(angles), np.sin(angles)]) * radii)


def parse_image_size(width: Any, height: Any) -> Record:
    """Return the record fields for a declared size. An empty or zero value means undeclared."""
    sizes = {"width": width, "height": height}
    try:
        return {key: size for key, value in sizes.items() if (size := int(float(value or 0)))}
    except (OverflowError, TypeError, ValueError):
        raise ValueError(f"invalid image size {width!r} x {height!r}") from None


class DatasetBuilder:
    """Collects the records and issues of one reader.

    Attributes:
        index: the files of the source.
        records: by split name. Annotations and image-level labels refer to classes by name.
        issues, notes, annotation_files, unannotated_images: as in `Dataset`.
    """

    def __init__(self, index: FileIndex) -> None:
        self.index = index
        self.records: dict[str, list[Record]] = defaultdict(list)
        self.issues: list[ValidationIssue] = []
        self.notes: list[str] = []
        self.annotation_files: set[Path] = set()
        self.unannotated_images: set[str] = set()

    def add_error(self, file: object, message: str, split: str | None = None) -> None:
        """Report a fatal issue in `file`, which affects `split` or else the whole dataset."""
        self.issues.append(ValidationIssue(str(file), message, True, split))

    def add_warning(self, file: object, message: str, split: str | None = None) -> None:
        """Report a non-fatal issue in `file`, which affects `split` or else the whole dataset."""
        self.issues.append(ValidationIssue(str(file), message, False, split))

    def infer_split(self, file: Path) -> str:
        """Return the split of `file`, the annotation file of one image, from its directories."""
        root = self.index.root
        name = infer_directory_split(file.parent, root) or infer_split_name(root.name)
        return name or DEFAULT_SPLIT_NAME

    def add_record(self, split: str, image: str, image_id: Id, fields: Record) -> None:
        """Add an image to `split`. `fields` has its "annotations" and any other record keys."""
        self.records[split].append({"file_name": image, "image_id": image_id, **fields})

    def add_negative(self, split: str, image: str, image_id: Id) -> None:
        """Add an image without an annotation file to `split`."""
        self.add_record(split, image, image_id, {"annotations": []})
        self.unannotated_images.add(image)

    def add_unannotated_images(self, images: Iterable[str]) -> None:
        """Add as negatives the `images` that are in a directory of one split's annotated images.

        An image with the stem of an annotated one is a copy or a derived file, and is skipped.
        """
        splits: dict[str, set[str]] = defaultdict(set)
        stems = set()
        for split, records in self.records.items():
            for directory, name in resolve_paths(record["file_name"] for record in records):
                splits[directory].add(split)
                stems.add((directory, os.path.splitext(name)[0]))
        images = list(images)
        for image, (directory, name) in zip(images, resolve_paths(images), strict=True):
            if len(splits[directory]) == 1 and (directory, os.path.splitext(name)[0]) not in stems:
                (split,) = splits[directory]
                self.add_negative(split, image, os.path.relpath(image, self.index.root))

    def check_split_has_annotations(self, split: str) -> None:
        """Report `split` if none of its images has an annotation file. A test split may not."""
        images = [record["file_name"] for record in self.records[split]]
        if images and self.unannotated_images.issuperset(images):
            report = self.add_warning if split == "test" else self.add_error
            report(images[0], f"no image of the split '{split}' has an annotation file", split)

    def get_class_names(self) -> list[str]:
        """Return the class names of all annotations, in order of first appearance."""
        records = (record for records in self.records.values() for record in records)
        names = (entry["category_id"] for record in records for entry in record["annotations"])
        return [name for name in dict.fromkeys(names) if name != IGNORE_CLASS_NAME]

    def build(self, class_names: Collection[str] | None = None) -> Dataset:
        """Build the dataset of a format without category ids, numbering the classes from 0.

        Args:
            class_names: all classes, in order. The default is those in use, alphabetically.
        """
        used_names = self.get_class_names()
        ids = {name: index for index, name in enumerate(class_names or sorted(used_names))}
        if unknown := sorted(set(used_names) - ids.keys()):
            raise DataError(f"{self.index.source} has objects of undeclared classes: {unknown}.")
        return self.build_with_ids(dict.fromkeys(self.records, ids))

    def build_with_ids(self, category_ids: Mapping[str, Mapping[str, int]]) -> Dataset:
        """Build the dataset. Each class name gets one label, ordered by the training split's ids.

        Args:
            category_ids: for each split, the category id of each class name that it declares.
        """
        split_names = sorted(category_ids, key=lambda name: name != "train")
        class_names = dict.fromkeys(
            name
            for split in split_names
            for name in sorted(category_ids[split], key=category_ids[split].__getitem__)
            if name != IGNORE_CLASS_NAME
        )
        labels = {name: label for label, name in enumerate(class_names)}
        splits = {}
        for split in split_names:
            _assign_labels(self.records[split], labels)
            ids = category_ids[split]
            # A class that only other splits declare gets an id that is unused in this one.
            free_id = max(ids.values(), default=0) + 1
            split_ids = tuple(ids.get(name, free_id + label) for name, label in labels.items())
            splits[split] = Split(split, self.records[split], Classes(tuple(labels), split_ids))
        return Dataset(
            str(self.index.source),
            splits,
            self.issues,
            self.notes,
            annotation_files=self.annotation_files,
            unannotated_images=self.unannotated_images,
        )


def _assign_labels(records: list[Record], labels: Mapping[str, int]) -> None:
    for record in records:
        for annotation in record["annotations"]:
            if (name := annotation["category_id"]) == IGNORE_CLASS_NAME:
                annotation.update(category_id=ALL_CLASSES, iscrowd=1)
            else:
                annotation["category_id"] = labels[name]
        for key in record.keys() & IMAGE_LABEL_KEYS:
            record[key] = [labels[name] + 1 for name in record[key] if name in labels]
