"""Images that have a class but no boxes, in a directory with one subdirectory per class."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetFromList

from centernet2.classes import Classes, fold_class_name, parse_class_name
from centernet2.data.dataset import Dataset, Record, Split
from centernet2.data.dataset_mapper import TrainingMapper
from centernet2.data.formats.search import list_files
from centernet2.data.image_io import IMAGE_SUFFIXES
from centernet2.data.options import DatasetOptions
from centernet2.data.partition import exclude_copies
from centernet2.data.validation import validate_splits
from centernet2.errors import ConfigError, DataError, format_truncated_list
from centernet2.utils.logging import logger

_SPLIT_NAME = "image labels"


def load_labeled_images(cfg: CfgNode, train: Split, tests: Sequence[Split]) -> list[Record]:
    """Load `DATASETS.IMAGE_LABELS`, and append their new classes to `train` and `tests` in place.

    Returns:
        One record per distinct image, with its labels as "pos_category_ids". An image that is in
        several subdirectories has several labels. Copies of images in `tests` are skipped.

    Raises:
        DataError: a directory has another layout, or an image is unreadable.
    """
    if not cfg.DATASETS.IMAGE_LABELS:
        return []
    options = DatasetOptions.from_config(cfg)
    records = [
        record
        for source in cfg.DATASETS.IMAGE_LABELS
        for record in _read_directory(Path(source).expanduser(), options)
    ]
    image_count, records = len(records), exclude_copies(records, tests)
    if not records:
        raise DataError("All images with image-level labels are also validation images.")
    names = list(train.classes.names)
    labels = {fold_class_name(name): label for label, name in enumerate(names)}
    records_by_content: dict[Any, Record] = {}
    for record in records:
        name = record.pop("class_name")
        if labels.setdefault(fold_class_name(name), len(names)) == len(names):
            names.append(name)
        label = names.index(name) if name in names else labels[fold_class_name(name)]
        first = records_by_content.setdefault(record.get("content_hash") or id(record), record)
        first["pos_category_ids"] = sorted({*first.get("pos_category_ids", ()), label})
    message = f"{len(records_by_content)} more images have only image-level labels."
    if skipped_count := image_count - len(records):
        message += f" {skipped_count} copies of validation images are skipped."
    if new_names := names[len(train.classes) :]:
        message += f" They add the classes {format_truncated_list(new_names, 20)}."
        for split in (train, *tests):
            _append_classes(split, new_names)
    logger.info(message)
    return list(records_by_content.values())


def _read_directory(root: Path, options: DatasetOptions) -> list[Record]:
    """Return validated records, each with its renamed "class_name"."""
    requirement = "It must contain one subdirectory of images per class, named after the class."
    if not root.is_dir():
        raise DataError(f"--image-labels: {root} is not a directory. {requirement}")
    records: list[Record] = []
    for path in list_files(root, IMAGE_SUFFIXES):
        directory, *rest = path.relative_to(root).parts
        if not rest or directory.lower() in ("train", "val", "valid", "test"):
            raise DataError(f"--image-labels: {root} contains {directory}. {requirement}")
        if (name := parse_class_name(directory)) not in options.class_mapping.drop:
            record = {"file_name": os.fspath(path), "image_id": len(records), "annotations": []}
            records.append(record | {"class_name": options.class_mapping.rename.get(name, name)})
    if not records:
        raise DataError(f"--image-labels: {root} has no images. {requirement}")
    split = Split(_SPLIT_NAME, records, Classes((), ()))
    dataset = Dataset(str(root), {_SPLIT_NAME: split})
    validate_splits(dataset, [_SPLIT_NAME], "apply")
    dataset.raise_on_errors()
    return split.records


def _append_classes(split: Split, names: list[str]) -> None:
    classes = split.classes
    names = [name for name in names if name not in classes.names]
    first_id = max(classes.ids) + 1
    ids = range(first_id, first_id + len(names))
    split.classes = Classes((*classes.names, *names), (*classes.ids, *ids))
    split.frequencies = split.frequencies and (*split.frequencies, *[None] * len(names))


class LabeledImageMapper:
    """Wraps a mapper, and adds random "labeled_images" to each of its results.

    They are nested so that batching, gradient accumulation and resuming are unaffected by them.
    """

    def __init__(
        self, cfg: CfgNode, mapper: Callable[[Record], Any], records: Sequence[Record]
    ) -> None:
        """
        Args:
            cfg: `DATALOADER.DATASET_*` set the number and the size of the images.
            mapper: for the records that have boxes.
            records: those of `load_labeled_images`.
        """
        loader_cfg = cfg.DATALOADER
        self._count, remainder = divmod(loader_cfg.DATASET_RATIO[1], loader_cfg.DATASET_RATIO[0])
        if remainder:
            raise ConfigError(
                f"DATALOADER.DATASET_RATIO is {loader_cfg.DATASET_RATIO}, but its second entry "
                "must be a multiple of the first."
            )
        input_cfg = (cfg := cfg.clone()).INPUT
        box_size = input_cfg.TRAIN_SIZE if input_cfg.CUSTOM_AUG else max(input_cfg.MIN_SIZE_TRAIN)
        size = box_size * loader_cfg.DATASET_INPUT_SIZE[1] / loader_cfg.DATASET_INPUT_SIZE[0]
        input_cfg.update(
            CUSTOM_AUG="EfficientDetResizeCrop",
            TRAIN_SIZE=round(size),
            SCALE_RANGE=loader_cfg.DATASET_INPUT_SCALE[1],
            ASPECT_RATIO_JITTER=1.0,
            MOSAIC_PROB=0.0,
            COPY_PASTE_PROB=0.0,
        )
        self._box_mapper, self._image_mapper = mapper, TrainingMapper(cfg, None)
        self._records = DatasetFromList(list(records), copy=False)

    def __call__(self, record: Record) -> dict[str, Any]:
        model_input = self._box_mapper(record)
        indices = np.random.randint(len(self._records), size=self._count)
        samples = (self._image_mapper(self._records[index]) for index in indices)
        keys = ("image", "pos_category_ids")
        return model_input | {"labeled_images": [{k: item[k] for k in keys} for item in samples]}
