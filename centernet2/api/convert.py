"""The `convert` job: writing a validated dataset in another annotation format."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from centernet2.data.formats import FORMATS
from centernet2.data.load import load_dataset
from centernet2.data.options import DatasetOptions
from centernet2.data.unused_files import find_unused_files
from centernet2.errors import ConfigError
from centernet2.utils.file_io import PathLike
from centernet2.utils.logging import logger
from centernet2.utils.output_directory import claim_directory


def convert(
    data: PathLike,
    *,
    output: PathLike,
    format: str = "coco",
    rename: Mapping[str, str] | None = None,
    drop: Sequence[str] = (),
    exif: str = "auto",
) -> Path:
    """Write a dataset as training would read it, with copies of its images.

    Args:
        data: a directory, an annotation file, or a name in Detectron2's `DatasetCatalog`.
        output: a new or empty directory. If the conversion fails, it receives no files.
        format: "coco", "yolo", "voc", "cvat" or "label-studio".
        rename: old class name to new name. Classes with the same new name are merged.
        drop: names of the classes to omit.
        exif: "apply" or "ignore" the images' EXIF orientation, or "auto" to infer which.

    Returns:
        The output directory.

    Raises:
        ConfigError: if `format` has no writer, or `output` is not empty.
        DataError: if the dataset has a fatal issue.
    """
    writers = {key: entry.write for key, entry in FORMATS.items() if entry.write}
    if format not in writers:
        raise ConfigError(f"`--format` must be one of: {', '.join(writers)}. Got '{format}'.")
    output_directory = Path(output).expanduser()
    # Readers skip the hidden staging directory, so a killed conversion is not taken for a dataset.
    with (
        claim_directory(output_directory, "convert") as claim,
        claim.stage_contents() as staging_directory,
    ):
        dataset = load_dataset(data, DatasetOptions(rename or {}, drop, exif=exif))
        dataset.issues += find_unused_files(dataset)
        dataset.raise_on_errors()
        writers[format](dataset, staging_directory)
    image_count = sum(len(split.records) for split in dataset.splits.values())
    logger.info(f"Wrote {image_count} images and their annotations to {output_directory}.")
    return output_directory
