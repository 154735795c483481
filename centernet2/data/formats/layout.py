"""Inferring splits and dataset boundaries from the names of files and directories."""

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from centernet2.errors import DataError, format_truncated_list

DEFAULT_SPLIT_NAME = "all"
IMAGE_DIRECTORY_NAMES = ("JPEGImages", "images", "Images", "PNGImages", "imgs", "img")

_SPLIT_PATTERN = re.compile(
    r"(?<![a-z])(trainval|train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?)(?![a-z])"
)
_LAYOUT_DIRECTORY_NAMES = {
    *("annotations", "annotation", "annots", "labels", DEFAULT_SPLIT_NAME),
    *map(str.lower, IMAGE_DIRECTORY_NAMES),
}


def infer_split_name(*names: str) -> str | None:
    """Return the split in the first of `names` that contains one: "train" for "train2017"."""
    for name in names:
        if match := _SPLIT_PATTERN.search(name.lower()):
            return match[1].removesuffix("ing")
    return None


def is_split_name(name: str) -> bool:
    """Return whether `name` is a split name and nothing else, in any case."""
    return _SPLIT_PATTERN.fullmatch(name.lower()) is not None


@functools.lru_cache(maxsize=1024)
def infer_directory_split(directory: Path, root: Path) -> str | None:
    """Return the split that the path from `root` to `directory` names.

    A plain split name, as in `test_project/train`, takes precedence over other directory names.
    """
    names = directory.relative_to(root).parts
    return infer_split_name(*filter(is_split_name, names), *reversed(names))


def infer_file_split(file: Path, root: Path) -> str:
    """Return the split of `file`, an annotation file for many images, which is below `root`."""
    return (
        infer_split_name(file.stem)
        or infer_directory_split(file.parent, root)
        or infer_split_name(file.parent.name)
        or DEFAULT_SPLIT_NAME
    )


def assign_splits(files: Sequence[Path], root: Path) -> dict[str, Path]:
    """Map split names to the `files` of the dataset at or below `root`, one file per split.

    Raises:
        DataError: if the files form several datasets, or two of them belong to one split.
    """
    splits: dict[str, Path] = {}
    for file in select_dataset_files(files, root):
        name = infer_file_split(file, root)
        if splits.setdefault(name, file) != file:
            raise DataError(
                f"{splits[name]} and {file} are both annotation files for the split '{name}'. "
                "Pass one of them as the dataset."
            )
    return splits


def select_dataset_files(files: Sequence[Path], root: Path, per_image: bool = False) -> list[Path]:
    """Select the annotation files of the outermost dataset at or below `root`.

    A dataset's directory ends where a name such as `train` or `Annotations` begins its layout.

    Args:
        files: annotation files of one format, below `root`.
        root: the directory that the user passed.
        per_image: whether there is a file per image. Such files may be spread over subdirectories
            with any names, whereas any other annotation file defines a dataset in its directory.

    Returns:
        The `files` that are not part of a nested dataset, such as a backup.

    Raises:
        DataError: if there are several datasets side by side.
    """
    dataset_roots = {
        directory: _find_dataset_root(directory, root) or (None if per_image else directory)
        for directory in {file.parent for file in files}
    }
    candidates = set(filter(None, dataset_roots.values()))
    outermost = [path for path in candidates if candidates.isdisjoint(path.parents)]
    if len(outermost) > 1:
        raise build_multiple_datasets_error(root, map(str, sorted(outermost)))
    return [file for file in files if dataset_roots[file.parent] in (None, *outermost)]


def build_multiple_datasets_error(root: Path, descriptions: Iterable[str]) -> DataError:
    """Return the error for a directory `root` that contains the datasets in `descriptions`."""
    listing = format_truncated_list(list(descriptions), 10)
    return DataError(f"{root} contains several datasets: {listing}. Pass one, or move the others.")


def _find_dataset_root(directory: Path, root: Path) -> Path | None:
    names = directory.relative_to(root).parts
    for index, name in enumerate(names):
        if name.lower() in _LAYOUT_DIRECTORY_NAMES or infer_split_name(name):
            return root.joinpath(*names[:index])
    return None
