"""Reconciling the files on disk with those that a dataset was read from."""

import os
from pathlib import Path

from centernet2.data.dataset import Dataset, ValidationIssue
from centernet2.data.formats.search import ANNOTATION_SUFFIXES, get_suffix, resolve_paths
from centernet2.data.formats.yolo import is_label_file
from centernet2.data.image_io import IMAGE_SUFFIXES

_SIBLING_SUFFIXES = IMAGE_SUFFIXES | {".txt"}


def find_unused_files(dataset: Dataset) -> list[ValidationIssue]:
    """Return a warning for each image or annotation file that is neither used nor reported yet.

    The scope is the dataset's directory; for a single annotation file, it is the directories of
    its images and YOLO labels. A registered dataset has no scope.
    """
    if not dataset.format_name:
        return []
    images = [record["file_name"] for split in dataset.splits.values() for record in split.records]
    candidates = dataset.discovered_files or _list_sibling_files(dataset, images)
    if not candidates:
        return []
    reported = [issue.file for issue in dataset.issues]
    known = set(resolve_paths([*images, *map(str, dataset.annotation_files), *reported]))
    warnings = []
    for file, real_path in zip(candidates, resolve_paths(candidates), strict=True):
        if real_path in known:
            continue
        known.add(real_path)
        suffix = get_suffix(file)
        if suffix in IMAGE_SUFFIXES:
            reason = f"unused image: it is in no split of the {dataset.format_name} dataset"
        elif is_label_file(Path(file)) if suffix == ".txt" else suffix in ANNOTATION_SUFFIXES:
            reason = f"unused file: it is not part of the {dataset.format_name} dataset"
        else:
            continue
        warnings.append(ValidationIssue(file, reason, fatal=False))
    return warnings


def _list_sibling_files(dataset: Dataset, images: list[str]) -> list[str]:
    label_files = [str(file) for file in dataset.annotation_files if file.suffix == ".txt"]
    return [
        os.path.join(directory, name)
        for directory in sorted({os.path.dirname(file) for file in images + label_files})
        if os.path.isdir(directory or os.curdir)
        for name in sorted(os.listdir(directory or os.curdir))
        if get_suffix(name) in _SIBLING_SUFFIXES and not name.startswith(".")
    ]
