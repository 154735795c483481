"""Loading a dataset: parsing, class mapping and validation."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from centernet2.data.dataset import Dataset, Split
from centernet2.data.formats import parse_dataset
from centernet2.data.options import DEFAULT_DATASET_OPTIONS, DatasetOptions
from centernet2.data.validation import validate_splits
from centernet2.errors import DataError
from centernet2.utils.file_io import PathLike


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic collector, which would repeatedly traverse millions of acyclic dicts."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@pause_garbage_collection()
def load_dataset(source: PathLike, options: DatasetOptions = DEFAULT_DATASET_OPTIONS) -> Dataset:
    """Load and validate all splits of a dataset.

    Args:
        source: a directory, an annotation file, or a name in Detectron2's `DatasetCatalog`.
        options: the class mapping and the interpretation of boxes.

    Returns:
        The dataset. Validation errors are listed in its `issues`, and are not raised.
    """
    dataset = parse_dataset(source)
    options.class_mapping.validate_names(dataset)
    _prepare_splits(dataset, list(dataset.splits), options)
    return dataset


@pause_garbage_collection()
def load_splits(
    source: PathLike,
    select_splits: Callable[[Dataset], Sequence[str]],
    options: DatasetOptions = DEFAULT_DATASET_OPTIONS,
    image_root: Path | None = None,
) -> list[Split]:
    """Load and validate some splits of a dataset.

    Args:
        source: a directory, an annotation file, or a name in Detectron2's `DatasetCatalog`.
        select_splits: returns the names of the splits to load, given the parsed dataset.
        options: the class mapping and the interpretation of boxes.
        image_root: the directory of the images; by default it is searched for.

    Returns:
        The splits, in the order of their names.

    Raises:
        DataError: if one of these splits has a fatal issue.
    """
    dataset = parse_dataset(source, image_root)
    names = select_splits(dataset)
    _prepare_splits(dataset, names, options)
    dataset.raise_on_errors(names)
    return [dataset.splits[name] for name in names]


def load_image_list(source: PathLike, image_root: PathLike | None) -> Split:
    """Load the images of a test set, which needs no annotations.

    Args:
        source: a COCO or LVIS file, or a name in Detectron2's `DatasetCatalog`.
        image_root: the directory of the images; if None, it is searched for.

    Returns:
        The only split.
    """
    root = Path(image_root).expanduser() if image_root else None
    if root and not root.is_dir():
        raise DataError(f"{root} is not a directory.")
    path = Path(source).expanduser()
    if path.exists() and path.suffix.lower() != ".json":
        raise DataError(f"{source} is not a JSON file that lists `images` and `categories`.")
    return load_splits(source, lambda dataset: list(dataset.splits), image_root=root)[0]


def _prepare_splits(dataset: Dataset, names: Sequence[str], options: DatasetOptions) -> None:
    for split in dataset.splits.values():
        if options.visible_bodies:
            split.use_visible_boxes()
        options.class_mapping.apply(split)
    validate_splits(dataset, names, options.exif)
