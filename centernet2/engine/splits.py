"""Loading the splits that a run is trained and evaluated on."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from os.path import realpath
from pathlib import Path

from detectron2.config import CfgNode

from centernet2.data import Dataset, Split
from centernet2.data.class_mapping import remap_labels
from centernet2.data.dataset import VALIDATION_SPLIT_NAMES, Record
from centernet2.data.formats.registered import register_split
from centernet2.data.labeled_images import load_labeled_images
from centernet2.data.load import load_splits
from centernet2.data.options import DEFAULT_DATASET_OPTIONS, DatasetOptions
from centernet2.data.partition import (
    HELD_OUT_SPLIT_NAME,
    encode_image_set,
    exclude_copies,
    exclude_image_set,
    hold_out,
    select_held_out,
    select_held_out_by_name,
    select_records,
    separate_splits,
)
from centernet2.data.unused_files import find_unused_files
from centernet2.errors import ConfigError, DataError
from centernet2.utils.file_io import PathLike
from centernet2.utils.logging import logger


@dataclass
class TrainingData:
    """The training split of a run, and the splits that it is evaluated on.

    Attributes:
        is_explicit: whether the user listed `tests`, which are then evaluated whole.
        labeled_images: the training images that have only image-level labels.
    """

    train: Split
    tests: list[Split]
    is_explicit: bool = True
    labeled_images: list[Record] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not any(self.train.count_objects_per_class().values()):
            raise DataError(f"The split '{self.train.name}' has no boxes to learn from.")

    def exclude_training_images(self, training_images: str) -> None:
        """Remove from `tests` the images that the model has seen, also in an earlier run.

        Args:
            training_images: as in `Checkpoint`.
        """
        for split in list(self.tests):
            records = exclude_image_set(split.records, training_images)
            if self.is_explicit or len(records) == len(split.records):
                _warn_of_training_images(split, len(records))
                continue
            logger.warning(
                f"The initial weights were trained on {len(split.records) - len(records)} of the "
                f"{len(split.records)} images of '{split.name}', which validation skips."
            )
            if records:  # In place, since `DatasetCatalog` refers to this object.
                split.records, split.benchmark = records, None
            else:
                self.tests.remove(split)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "TrainingData":
        """Load the registered datasets in `cfg.DATASETS`, concatenating those in `TRAIN`."""
        splits = load_registered_splits(cfg.DATASETS.TRAIN, cfg)
        if not splits:
            raise ConfigError("There is nothing to train on: pass --data, or set DATASETS.TRAIN.")
        if len({split.classes.names for split in splits}) > 1:
            raise DataError(f"The datasets {cfg.DATASETS.TRAIN} have different classes.")
        records = [record for split in splits for record in split.records]
        train = Split("+".join(cfg.DATASETS.TRAIN), records, splits[0].classes)
        tests = load_registered_splits(cfg.DATASETS.TEST, cfg)
        train = _add_extra_datasets(train, tests, cfg)
        return cls(train, tests, labeled_images=load_labeled_images(cfg, train, tests))

    @classmethod
    def from_source(cls, source: PathLike, cfg: CfgNode) -> "TrainingData":
        """Load a custom dataset, holding out validation images if it has no validation split.

        Args:
            source: a directory, an annotation file, or a name in Detectron2's `DatasetCatalog`.
            cfg: the run's config. `DATASETS.TRAIN` and `DATASETS.TEST` are set to the names under
                which the two splits are registered.
        """
        options = DatasetOptions.from_config(cfg)

        def select_splits(dataset: Dataset) -> list[str]:
            options.class_mapping.validate_names(dataset)
            dataset.issues += find_unused_files(dataset)
            names = dataset.get_training_split_names()
            if unused := sorted(dataset.splits.keys() - {*names, "test", "trainval"}):
                logger.warning(f"Using the splits {names}, and skipping {unused}.")
            return names

        splits = load_splits(source, select_splits, options)
        train, validation = separate_splits(*splits) if len(splits) == 2 else hold_out(splits[0])
        tests = [validation] if validation else []
        train = _add_extra_datasets(train, tests, cfg)
        labeled_images = load_labeled_images(cfg, train, tests)
        for key, split in (("TRAIN", train), ("TEST", validation)):
            name = f"{get_dataset_name(source)}/{key.lower()}"
            cfg.DATASETS[key] = (name,) if split else ()
            if split:
                register_split(name, split)
        return cls(train, tests, is_explicit=False, labeled_images=labeled_images)


def _add_extra_datasets(train: Split, tests: list[Split], cfg: CfgNode) -> Split:
    """Add the images of DATASETS.EXTRA, except for files in `train` and copies of test images."""
    if not cfg.DATASETS.EXTRA:
        return train
    records = list(train.records)
    known_paths = {realpath(record["file_name"]) for record in records}
    for source in cfg.DATASETS.EXTRA:
        (extra,) = load_splits(
            source,
            lambda dataset: dataset.get_training_split_names()[:1],
            DatasetOptions.from_config(cfg),
        )
        new_records = [
            record
            for record in exclude_copies(extra.records, tests)
            if realpath(record["file_name"]) not in known_paths
        ]
        known_paths |= {realpath(record["file_name"]) for record in new_records}
        remap_labels(new_records, extra.classes, train.classes, source)
        records += new_records
        skipped_count = len(extra.records) - len(new_records)
        logger.info(
            f"{source} adds {len(new_records)} images; {skipped_count} are already in the dataset."
        )
    return replace(train, records=records)


def load_evaluation_split(
    source: PathLike, split: str | None = None, options: DatasetOptions = DEFAULT_DATASET_OPTIONS
) -> Split:
    """Load one split of a dataset for evaluation.

    Args:
        source: a directory, an annotation file, or a name in Detectron2's `DatasetCatalog`.
        split: its name. The default is the validation split, else the test or the only split.
        options: the class mapping and the interpretation of boxes.
    """
    splits = load_splits(
        source, lambda dataset: [dataset.get_evaluation_split_name(split)], options
    )
    return splits[0]


def load_unseen_split(
    source: PathLike, split: str | None, cfg: CfgNode, training_images: str | None
) -> Split:
    """Load the images to evaluate a model on, which by default exclude its training images.

    Args:
        source: as for `load_evaluation_split`. A name in `cfg.DATASETS.TEST` is loaded whole.
        split: a split to load whole; "held-out" for the unseen images of the training split; or
            None for those of the default split.
        cfg: the model's config.
        training_images: as in `Checkpoint`. If None, they are inferred by the hold-out rule.

    Raises:
        DataError: the model was trained on all the images that were selected by default.
    """
    inferred_paths: set[str] = set()

    def select_split(dataset: Dataset) -> list[str]:
        if training_images is None:
            inferred_paths.update(_infer_training_paths(dataset, cfg))
        if split == HELD_OUT_SPLIT_NAME and split not in dataset.splits:
            return dataset.get_training_split_names()[:1]
        return [dataset.get_evaluation_split_name(split)]

    (whole,) = load_splits(source, select_split, DatasetOptions.from_config(cfg))
    if training_images is None:
        records = [item for item in whole.records if item["file_name"] not in inferred_paths]
    else:
        records = exclude_image_set(whole.records, training_images)
    is_explicit = split != HELD_OUT_SPLIT_NAME if split else str(source) in cfg.DATASETS.TEST
    if is_explicit or len(records) == len(whole.records):
        _warn_of_training_images(whole, len(records))
        return whole
    cause = (
        "The model does not list its training images, but by the hold-out rule they are"
        if training_images is None
        else "The model was trained on"
    )
    description = (
        f"{cause} {len(whole.records) - len(records):,} of the {len(whole.records):,} images of "
        f"'{whole.name}'"
    )
    if not records:
        raise DataError(
            f"{description} in {source}, so none is unseen. Use other images, or to evaluate on "
            f"these: centernet2 eval --split {whole.name}."
        )
    logger.warning(f"{description}, which are skipped. `eval --split {whole.name}` includes them.")
    # Copies of held-out images are unseen too, but the run's validation counted each image once.
    unseen_ids = set(map(id, records))
    held_out = [item for item in select_held_out(whole.records) if id(item) in unseen_ids]
    if encode_image_set(held_out) == encode_image_set(records):
        return replace(select_records(whole, held_out), name=HELD_OUT_SPLIT_NAME)
    return select_records(whole, records)


def _infer_training_paths(dataset: Dataset, cfg: CfgNode) -> set[str]:
    """Return the files that a release before 0.6.0 trained on, if it was given `dataset`."""
    try:
        train, *validation = (dataset.splits[name] for name in dataset.get_training_split_names())
    except DataError:
        return set()
    # A directory may have been renamed, so any custom dataset but a test set may be the model's.
    is_custom = dataset.format_name and not train.is_published
    is_candidate = is_custom and train.name not in (*VALIDATION_SPLIT_NAMES, "test")
    if not (is_candidate or f"{get_dataset_name(dataset.source)}/train" in cfg.DATASETS.TRAIN):
        return set()
    paths = {record["file_name"] for record in train.records}
    if validation and (others := paths - {item["file_name"] for item in validation[0].records}):
        return others
    return paths - {record["file_name"] for record in select_held_out_by_name(train.records)}


def _warn_of_training_images(split: Split, unseen_count: int) -> None:
    if seen_count := len(split.records) - unseen_count:
        logger.warning(
            f"{seen_count:,} of the {len(split.records):,} images of '{split.name}' are training "
            "images, so its metrics overstate the accuracy on new images."
        )


def load_registered_splits(names: Iterable[str], cfg: CfgNode) -> list[Split]:
    """Load the registered datasets `names`, with the dataset options in `cfg`."""
    return [load_evaluation_split(name, options=DatasetOptions.from_config(cfg)) for name in names]


def get_dataset_name(source: PathLike) -> str:
    """Return a short name for a dataset's directory, annotation file or registered name."""
    path = Path(source).resolve()
    return (path.parent if path.is_file() else path).name
