"""The in-memory representation of a dataset: splits of Detectron2 dataset dicts."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from centernet2.classes import Classes
from centernet2.errors import DataError, format_truncated_list
from centernet2.utils.logging import logger

Record = dict[str, Any]
"""One image as a Detectron2 dataset dict. Validation adds "content_hash", a digest of its pixels;
"ignore_orientation", whether its annotations refer to the pixels before EXIF rotation; and for an
image with more than 8 bits, "intensity_range", the range of its values without outliers."""

Annotation = dict[str, Any]
"""An entry of a record's "annotations". "bbox" is XYXY in pixels, and lies within the image after
validation. "category_id" is the contiguous label. The optional keys beyond Detectron2's are
"amodal_box" (before clipping), "visible_box", "head_box", "head_ignored" and "difficult"."""

IMAGE_LABEL_KEYS = ("neg_category_ids", "not_exhaustive_category_ids")
"""The record keys of the classes that are verified to be absent from the image, and of those that
are not exhaustively annotated in it. Values are label + 1, as in Detectron2's LVIS records."""

ALL_CLASSES = -1
"""The label of an ignore region without a class, until validation copies it for each class."""

VALIDATION_SPLIT_NAMES = ("val", "valid", "validation", "dev")


@dataclass(frozen=True)
class ValidationIssue:
    """An error or a warning about a file.

    Attributes:
        file: the path of the image or annotation file.
        message: the cause and, for a warning, how it was handled.
        fatal: whether the issue is an error.
        split: the only split that the issue affects, or None for the whole dataset.
    """

    file: str
    message: str
    fatal: bool = True
    split: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"


@dataclass
class Split:
    """The images and annotations of one split.

    Attributes:
        name: such as "train", or the name of a registered dataset.
        records: one per image.
        classes: the names and category ids of the labels in `records`.
        frequencies: each class's LVIS frequency group ("r", "c", "f" or None), if there are any.
        benchmark: the annotation file of a standard benchmark. Evaluation reads it instead of
            `records`, which validation may have repaired.
        is_voc: whether the format is Pascal VOC, which adds VOC's metrics.
        is_crowdhuman: whether the format is CrowdHuman, which selects CrowdHuman's metrics.
        is_published: whether it is a standard dataset. Its users cannot correct invalid boxes, so
            those are skipped with a warning.
        has_visible_bodies: whether each "bbox" is the "visible_box", where there is one.
        has_xywh_source: whether the annotation file's boxes were read as (x, y, width, height).
    """

    name: str
    records: list[Record]
    classes: Classes
    frequencies: tuple[str | None, ...] | None = None
    benchmark: Path | None = None
    is_voc: bool = False
    is_crowdhuman: bool = False
    is_published: bool = False
    has_visible_bodies: bool = False
    has_xywh_source: bool = False

    def use_visible_boxes(self) -> None:
        """Replace each "bbox" by the annotation's "visible_box", where there is one."""
        self.has_visible_bodies = True
        for record in self.records:
            for annotation in record["annotations"]:
                annotation["bbox"] = annotation.get("visible_box", annotation["bbox"])

    def count_objects_per_class(self) -> dict[str, int]:
        """Return the number of objects for each class name, excluding ignore regions."""
        counts = Counter(
            annotation["category_id"]
            for record in self.records
            for annotation in record["annotations"]
            if not annotation["iscrowd"]
        )
        return {name: counts[label] for label, name in enumerate(self.classes.names)}

    def count_ignore_regions(self) -> int:
        """Return the number of ignore regions. One that applies to several classes counts once."""
        return sum(
            len({tuple(entry["bbox"]) for entry in record["annotations"] if entry["iscrowd"]})
            for record in self.records
        )

    def count_max_objects_per_image(self) -> int:
        """Return the largest number of objects in one image, excluding ignore regions."""
        counts = (
            sum(not annotation["iscrowd"] for annotation in record["annotations"])
            for record in self.records
        )
        return max(counts, default=0)


@dataclass
class Dataset:
    """Splits that share their class names and labels.

    Attributes:
        source: the path or the registered name.
        splits: by name.
        issues: the errors and warnings of parsing and validation.
        notes: sentences on how the files were interpreted.
        format_name: the name of the annotation format; empty for a registered dataset.
        annotation_files: the files that the reader parsed.
        unannotated_images: the images that are negatives because they have no annotation file.
        discovered_files: all files below `source`, if it is a directory.
        is_model_labeled: whether the annotation files mark their objects as a model's detections.
    """

    source: str
    splits: dict[str, Split]
    issues: list[ValidationIssue] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    format_name: str = ""
    annotation_files: set[Path] = field(default_factory=set)
    unannotated_images: set[str] = field(default_factory=set)
    discovered_files: list[str] = field(default_factory=list)
    is_model_labeled: bool = False

    def raise_on_errors(self, split_names: Collection[str] | None = None) -> None:
        """Raise DataError if there are fatal issues, and otherwise log the warnings and notes.

        Args:
            split_names: the splits in use; by default all. Issues of other splits are skipped.
        """
        scopes = {None, *(self.splits if split_names is None else split_names)}
        issues = dict.fromkeys(issue for issue in self.issues if issue.split in scopes)
        if errors := [str(issue) for issue in issues if issue.fatal]:
            listing = format_truncated_list(errors, 10, "\n  ")
            raise DataError(f"Dataset {self.source} has errors:\n  {listing}")
        if issues:
            logger.warning(format_truncated_list(list(map(str, issues)), 5, "\n"))
        for note in self.notes:
            logger.info(note)

    def get_evaluation_split_name(self, requested_name: str | None = None) -> str:
        """Return the name of the split to evaluate on.

        Args:
            requested_name: a split name, where "val", "valid", "validation" and "dev" are synonyms.
                The default is the validation split, else the test split, else the only split.
        """
        candidates = [requested_name]
        if requested_name is None or requested_name in VALIDATION_SPLIT_NAMES:
            candidates += VALIDATION_SPLIT_NAMES
        if requested_name is None:
            candidates += ["test", *(self.splits if len(self.splits) == 1 else ())]
        for name in candidates:
            if name in self.splits:
                return name
        raise self._build_missing_split_error(requested_name or "val")

    def get_training_split_names(self) -> list[str]:
        """Return the name of the training split, then that of the validation split if any."""
        validation = [name for name in VALIDATION_SPLIT_NAMES if name in self.splits]
        others = [name for name in self.splits if name not in (*validation, "test")]
        if "train" in others:
            return ["train", *validation[:1]]
        if len(others) == 1:
            # VOC's trainval contains its val.
            return others if others == ["trainval"] else [*others, *validation[:1]]
        if len(self.splits) == 1:
            return list(self.splits)
        raise self._build_missing_split_error("train")

    def _build_missing_split_error(self, name: str) -> DataError:
        return DataError(
            f"Dataset {self.source} has no '{name}' split. "
            f"Available splits: {', '.join(self.splits)}."
        )


def has_head(annotation: Annotation) -> bool:
    """Return whether `annotation` has a head box to train on."""
    return "head_box" in annotation and not annotation.get("head_ignored")
