"""The `check` job: statistics and validation issues of a dataset."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from centernet2.data import Dataset
from centernet2.data.load import load_dataset, pause_garbage_collection
from centernet2.data.options import DatasetOptions
from centernet2.data.partition import exclude_copies
from centernet2.data.statistics import (
    compute_intensity_range,
    compute_size_percentiles,
    describe_intensity_range,
    describe_missing_masks,
    describe_rare_classes,
)
from centernet2.data.unused_files import find_unused_files
from centernet2.errors import DataError
from centernet2.utils.file_io import PathLike
from centernet2.utils.logging import logger
from centernet2.visualization.sample_grid import write_sample_grid


@pause_garbage_collection()
def check(
    data: PathLike,
    *,
    rename: Mapping[str, str] | None = None,
    drop: Sequence[str] = (),
    exif: str = "auto",
    sheet: PathLike | None = None,
) -> dict[str, Any]:
    """Count a dataset's images and usable boxes, and list its issues and unused files.

    Args:
        data: a directory, an annotation file, or a name in Detectron2's `DatasetCatalog`.
        rename: old class name to new name. Classes with the same new name are merged.
        drop: names of the classes whose objects become background.
        exif: "apply" or "ignore" the images' EXIF orientation, or "auto" to infer which.
        sheet: an image file to write, with a grid of annotated samples.

    Returns:
        {"splits": {split: {"images": n, "boxes": n, "classes": {class: n}}},
         "ignore_regions": {split: n},
         "problems": [{"file": ..., "message": ..., "fatal": ...}],
         "sizes": {class: [5th, 50th and 95th percentile in the first split, in pixels]},
         "notes": [sentences on rare classes, negatives, EXIF rotation, ...]}
    """
    dataset = load_dataset(data, DatasetOptions(rename or {}, drop, exif=exif))
    splits = {}
    for name, split in dataset.splits.items():
        counts = split.count_objects_per_class()
        splits[name] = {
            "images": len(split.records),
            "boxes": sum(counts.values()),
            "classes": counts,
        }
    if sheet:
        _draw_samples(dataset, Path(sheet).expanduser())
    # An image that is in several splits has the same issue in each.
    issues = dict.fromkeys(dataset.issues + find_unused_files(dataset))
    return {
        "splits": splits,
        "ignore_regions": {name: dataset.splits[name].count_ignore_regions() for name in splits},
        "problems": [
            {"file": issue.file, "message": issue.message, "fatal": issue.fatal} for issue in issues
        ],
        "sizes": compute_size_percentiles(next(iter(dataset.splits.values()))),
        "notes": _describe_training_split(dataset) + dataset.notes,
    }


def _describe_training_split(dataset: Dataset) -> list[str]:
    with suppress(DataError):  # There is no training split.
        train, *validation = (dataset.splits[name] for name in dataset.get_training_split_names())
        notes = describe_rare_classes(train) + describe_missing_masks(train)
        notes += describe_intensity_range(train, compute_intensity_range(train))
        if count := len(train.records) - len(exclude_copies(train.records, validation)):
            notes.append(
                f"Images of '{train.name}' that are also in '{validation[0].name}': {count}."
            )
        return notes
    return []


def _draw_samples(dataset: Dataset, path: Path) -> None:
    split = next(iter(dataset.splits.values()))
    invalid_files = {issue.file for issue in dataset.issues if issue.fatal}
    records = [
        record
        for record in split.records
        if record["annotations"] and record["file_name"] not in invalid_files
    ]
    if records:
        write_sample_grid(split, records, path)
        logger.info(f"Wrote annotated samples of '{split.name}' to {path}.")
