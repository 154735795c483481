"""The table of annotation formats, and the detection of a dataset's format."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from detectron2.data import DatasetCatalog

from centernet2.data.dataset import Dataset, ValidationIssue
from centernet2.data.formats import (
    box_csv,
    coco,
    crowdhuman,
    cvat,
    label_studio,
    labelme,
    png_masks,
    voc,
    writers,
    yolo,
)
from centernet2.data.formats.layout import build_multiple_datasets_error
from centernet2.data.formats.registered import read_registered_dataset
from centernet2.data.formats.search import FileIndex, resolve_paths
from centernet2.data.formats.unsupported import describe_missing_annotations
from centernet2.errors import DataError, format_truncated_list
from centernet2.utils.file_io import PathLike

# Converters drop a few objects. If more images differ, the formats are competing sets of labels.
_MAX_CONFLICT_FRACTION = 0.1


@dataclass(frozen=True)
class Format:
    """An annotation format.

    Attributes:
        name: the name in messages.
        read: parses the indexed files, or returns None if none has this format.
        write: writes a validated dataset to an empty directory.
        is_fallback: whether to try `read` only if there is no dataset in another format.
    """

    name: str
    read: Callable[[FileIndex], Dataset | None]
    write: Callable[[Dataset, Path], None] | None = None
    is_fallback: bool = False


# The keys are the values of `--format`. Of two equally complete formats, the first is read.
FORMATS = {
    "coco": Format("COCO", coco.read_coco, writers.write_coco),
    "crowdhuman": Format("CrowdHuman", crowdhuman.read_crowdhuman),
    "voc": Format("VOC", voc.read_voc, writers.write_voc),
    "cvat": Format("CVAT", cvat.read_cvat, writers.write_cvat),
    "labelme": Format("LabelMe", labelme.read_labelme),
    "yolo": Format("YOLO", yolo.read_yolo, writers.write_yolo),
    "label-studio": Format(
        "Label Studio", label_studio.read_label_studio, writers.write_label_studio
    ),
    "csv": Format("CSV", box_csv.read_box_csv),
    "png-masks": Format("PNG mask", png_masks.read_png_masks, is_fallback=True),
}


def parse_dataset(source: PathLike, image_root: Path | None = None) -> Dataset:
    """Detect the format of a dataset and parse it, without validating it.

    Args:
        source: a directory, an annotation file, or a name in Detectron2's `DatasetCatalog`.
        image_root: the directory of a COCO or LVIS file's images; by default it is searched for.

    Raises:
        DataError: if `source` contains no dataset, or several.
    """
    path = Path(source).expanduser()
    if not path.exists():
        if str(source) in DatasetCatalog:
            return read_registered_dataset(str(source), image_root)
        if str(source) not in crowdhuman.BUILTIN_FILES:
            raise DataError(f"'{source}' is neither a path nor a dataset registered in Detectron2.")
        path = crowdhuman.get_builtin_file(str(source))
    index = FileIndex(path, image_root)
    if index.is_directory:
        index.excluded = set(filter(coco.is_secondary_file, index.find_files(".json")))
    datasets = _run_readers(index, (entry for entry in FORMATS.values() if not entry.is_fallback))
    if not datasets:
        index.excluded = set()
        datasets = _run_readers(index, FORMATS.values())
    if not datasets and index.outputs:
        index = FileIndex(path, image_root, skip_outputs=False)
        datasets = _run_readers(index, FORMATS.values())
    if not datasets:
        raise DataError(describe_missing_annotations(index))
    datasets = [dataset for dataset in datasets if not dataset.is_model_labeled] or datasets
    dataset = datasets[0] if len(datasets) == 1 else _select_dataset(datasets, path)
    if index.outputs:
        listing = format_truncated_list(index.outputs)
        dataset.notes.append(f"Skipped the outputs of centernet2 commands: {listing}.")
    dataset.discovered_files = index.files if index.is_directory else []
    return dataset


def _run_readers(index: FileIndex, formats: Iterable[Format]) -> list[Dataset]:
    datasets: list[Dataset] = []
    warnings = []
    for entry in formats:
        try:
            dataset = entry.read(index)
        except DataError as error:
            if not datasets:
                raise
            message = f"skipped the {entry.name} files: {error}"
            warnings.append(ValidationIssue(str(index.source), message, fatal=False))
            continue
        if dataset is not None:
            dataset.format_name = entry.name
            datasets.append(dataset)
            index.excluded |= dataset.annotation_files
    for dataset in datasets:
        dataset.issues += warnings
    return datasets


def _select_dataset(datasets: list[Dataset], path: Path) -> Dataset:
    """Select the format with the most boxes, if all formats are versions of one dataset."""
    box_counts = {
        dataset.format_name: sum(
            sum(split.count_objects_per_class().values()) for split in dataset.splits.values()
        )
        for dataset in datasets
    }
    selected = max(datasets, key=lambda dataset: box_counts[dataset.format_name])
    others = [
        dataset
        for dataset in datasets
        if dataset is not selected and box_counts[dataset.format_name]
    ]
    selected_counts = _count_objects_per_image(selected)
    directories = {directory for directory, _ in selected_counts}
    annotated_elsewhere: set[tuple[str, str]] = set()
    for other in others:
        counts = _count_objects_per_image(other)
        differs = [counts[key] != selected_counts[key] for key in counts.keys() & selected_counts]
        is_conflicting = sum(differs) > _MAX_CONFLICT_FRACTION * len(differs)
        if is_conflicting or directories.isdisjoint(directory for directory, _ in counts):
            raise build_multiple_datasets_error(path, map(_describe_dataset, (selected, *others)))
        annotated_elsewhere.update(counts)
        message = (
            f"read as {selected.format_name}; skipped {box_counts[other.format_name]} boxes in "
            f"{other.format_name} files"
        )
        selected.issues.append(ValidationIssue(str(path), message, fatal=False))
    _remove_false_negatives(selected, annotated_elsewhere)
    return selected


def _count_objects_per_image(dataset: Dataset) -> dict[tuple[str, str], int]:
    """Return the counts of the annotated images, by their real directory and name."""
    splits = dataset.splits.values()
    records = [record for split in splits for record in split.records if record["annotations"]]
    counts = (
        len(
            {
                (entry.get("group", index), entry["category_id"])
                for index, entry in enumerate(record["annotations"])
                if not entry["iscrowd"]
            }
        )
        for record in records
    )
    return dict(zip(resolve_paths(record["file_name"] for record in records), counts, strict=True))


def _describe_dataset(dataset: Dataset) -> str:
    location = os.path.commonpath([file.absolute() for file in dataset.annotation_files])
    return f"{location} ({dataset.format_name})"


def _remove_false_negatives(dataset: Dataset, annotated_images: set[tuple[str, str]]) -> None:
    """Remove the images without an annotation file that have objects in another format."""
    images = sorted(dataset.unannotated_images)
    pairs = zip(images, resolve_paths(images), strict=True)
    removed = {image for image, real_path in pairs if real_path in annotated_images}
    for split in dataset.splits.values():
        split.records = [record for record in split.records if record["file_name"] not in removed]
    message = f"skipped: the image is annotated, but not in {dataset.format_name} format"
    dataset.issues += [ValidationIssue(image, message, fatal=False) for image in sorted(removed)]
