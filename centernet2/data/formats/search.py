"""Finding a dataset's files on disk, and the image that each annotation refers to."""

import functools
import os
import unicodedata
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from centernet2.data.formats.layout import IMAGE_DIRECTORY_NAMES, infer_split_name
from centernet2.data.image_io import IMAGE_SUFFIXES
from centernet2.errors import DataError
from centernet2.utils.logging import logger
from centernet2.utils.output_directory import MANIFEST_NAME, ManifestEntry, read_manifest

ANNOTATION_SUFFIXES = frozenset({".csv", ".json", ".jsonl", ".odgt", ".tsv", ".txt", ".xml"})
_SAMPLE_SIZE = 20


def get_suffix(path: str) -> str:
    """Return the lowercase extension of `path`, with its dot."""
    return os.path.splitext(path)[1].lower()


def normalize_separators(path: str) -> str:
    """Return a `path` from an annotation file, possibly written on Windows, with `/` separators."""
    return path.strip().replace("\\", "/")


def resolve_paths(paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the real directory and the name of each file, which together identify it."""
    resolve_directory = functools.cache(os.path.realpath)
    for path in paths:
        directory, name = os.path.split(path)
        yield resolve_directory(directory), name


def walk_files(root: Path, outputs: list[str] | None = None) -> list[str]:
    """Return the sorted paths of the files at any depth below `root`, except for hidden ones.

    Symbolic links to directories are followed, unless they lead to a directory that was already
    visited or that contains `root`.

    Args:
        root: the directory.
        outputs: if given, what this package's commands wrote, such as pseudo-labels and drawn
            images, is skipped and appended to it. A converted dataset is not skipped.
    """
    visited = {str(parent) for parent in root.resolve().parents}
    pending, files = deque([str(root)]), []
    while pending:
        directory = pending.popleft()
        if (real_directory := os.path.realpath(directory)) in visited:
            continue
        visited.add(real_directory)
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except PermissionError:
            logger.warning(f"Skipped the directory {directory}: permission denied.")
            continue
        output_names: set[str] = set()
        if outputs is not None and any(entry.name == MANIFEST_NAME for entry in entries):
            output_names = _get_output_names(Path(directory))
            outputs += [entry.path for entry in entries if entry.name in output_names]
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__MACOSX" or entry.name in output_names:
                continue
            path = entry.name if directory == os.curdir else entry.path
            if entry.is_dir(follow_symlinks=False):
                pending.appendleft(path)
            elif entry.is_symlink() and os.path.isdir(path):
                pending.append(path)  # Last, so that a directory's own path takes precedence.
            else:
                files.append(path)
    return sorted(files, key=lambda path: path.split(os.sep))


def _get_output_names(directory: Path) -> set[str]:
    entries = read_manifest(directory)
    converted = entries.pop("convert", ManifestEntry()).files
    # A conversion publishes its top-level files one by one, so some splits may be missing.
    if any(
        (directory / ".convert.partial" / name).exists() and not (directory / name).exists()
        for name in converted
    ):
        raise DataError(f"The conversion into {directory} was interrupted. Repeat that command.")
    names = {name for entry in entries.values() for name in entry.files}
    return names | {f"{command}.progress" for command in entries}


def list_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the files of `walk_files(directory)` that have one of the lowercase `suffixes`."""
    return [Path(path) for path in walk_files(directory) if get_suffix(path) in suffixes]


class FileIndex:
    """The files of a dataset source. Each directory is listed at most once.

    Attributes:
        source: a directory or a single annotation file.
        is_directory: whether `source` is a directory.
        root: `source`, or its parent if it is a file.
        image_root: the only directory to search for the images of a list, if it is known.
        excluded: files that `find_files` omits.
        outputs: the skipped outputs of this package's commands, or None if they are not skipped.
    """

    def __init__(
        self, source: Path, image_root: Path | None = None, skip_outputs: bool = True
    ) -> None:
        self.source, self.image_root = source, image_root
        self.is_directory = source.is_dir()
        self.root = source if self.is_directory else source.parent
        self.excluded: set[Path] = set()
        self.outputs: list[str] | None = [] if skip_outputs else None
        self._hidden_images: set[str] = set()
        self._matches: dict[tuple[str, ...], list[Path]] = {}
        self._listings: dict[str, dict[str, str]] = {}

    @functools.cached_property
    def files(self) -> list[str]:
        """All files below `root`."""
        return walk_files(self.root, self.outputs)

    @functools.cached_property
    def images(self) -> list[str]:
        """All images below `root`."""
        return [path for path in self.files if get_suffix(path) in IMAGE_SUFFIXES]

    def find_files(self, *suffixes: str) -> list[Path]:
        """Return the files of `source` that have one of the lowercase `suffixes`."""
        if suffixes not in self._matches:
            files = self.files if self.is_directory else [str(self.source)]
            self._matches[suffixes] = [Path(f) for f in files if f.lower().endswith(suffixes)]
        return [path for path in self._matches[suffixes] if path not in self.excluded]

    def hide_images(self, paths: set[str]) -> None:
        """Stop treating `paths`, which are among `images`, as images, because they are masks."""
        self.images = [path for path in self.images if path not in paths]
        self._hidden_images |= paths
        self._listings.clear()
        vars(self).pop("_images_by_name", None)

    def find_image(self, directory: str | Path, name: str) -> str | None:
        """Return the path of an image, or None if it does not exist.

        Args:
            directory: the directory that `name` is relative to.
            name: a path with `/` separators. If there is no exact match, its last component may
                differ in case or Unicode normalization, or omit the extension.
        """
        parent, base_name = os.path.split(os.path.join(directory, name))
        if (listing := self._listings.get(parent)) is None:
            listing = self._listings[parent] = _list_images(parent, self._hidden_images)
        return listing.get(base_name) or listing.get(_fold_name(base_name))

    def locate_listed_images(
        self, annotation_file: Path, subdirectories: Sequence[str], *name_lists: Sequence[str]
    ) -> list[str]:
        """Locate the images of a file that lists their names, but not their directory.

        All images are resolved against the one conventional directory that contains most of a
        sample, so that a missing image is never replaced by another split's image of that name.

        Args:
            annotation_file: the file with the list.
            subdirectories: names that the image directory may have, such as the split's name.
            name_lists: alternative lists of N paths, in order of preference.

        Returns:
            N paths. That of a missing image is where it was expected.
        """
        best_count, best_directory, best_names = 0, None, name_lists[0]
        for names in _generate_name_variants(name_lists):
            sample = names[:: max(len(names) // _SAMPLE_SIZE, 1)]
            for directory in self._generate_image_directories(annotation_file, subdirectories):
                count = sum(self.find_image(directory, name) is not None for name in sample)
                if count > best_count:
                    best_count, best_directory, best_names = count, directory, names
                if best_count == len(sample):
                    break
            if best_count == len(sample):
                break
        if best_directory is None:
            best_directory = str(self.image_root or annotation_file.parent)
            names = list(map(normalize_separators, best_names))
            split_name = infer_split_name(*subdirectories)
            paths = [None if self.image_root else self._search(name, split_name) for name in names]
        else:
            names = list(best_names)
            paths = [self.find_image(best_directory, name) for name in names]
        pairs = zip(paths, names, strict=True)
        return [path or os.path.join(best_directory, name) for path, name in pairs]

    def locate_paired_images(self, files: Sequence[tuple[Path, str]]) -> list[str | None]:
        """Locate the images of a format with one annotation file per image.

        Renaming a pair of files does not update the declared name, so an image with the annotation
        file's stem takes precedence.

        Args:
            files: N pairs of an annotation file and the image name that it declares, or "".

        Returns:
            N paths, with None for a missing image.
        """
        get_directories = functools.cache(_get_paired_directories)
        paths = []
        for file, declared_name in files:
            name = normalize_separators(declared_name).rpartition("/")[2]
            matches = (
                self.find_image(directory, key)
                for key in (file.stem + os.path.splitext(name)[1], file.stem, name)
                for directory in get_directories(file.parent)
            )
            paths.append(next(filter(None, matches), None))
        if any(paths):
            return paths
        return [self._search(file.stem, infer_split_name(file.parent.name)) for file, _ in files]

    def _generate_image_directories(
        self, annotation_file: Path, subdirectories: Sequence[str]
    ) -> Iterator[str]:
        parent = annotation_file.parent
        roots = [self.image_root] if self.image_root else [parent, _get_parent(parent)]
        yield str(roots[0])
        for root in roots:
            for subdirectory in dict.fromkeys([*subdirectories, ""]):
                for name in ("", *IMAGE_DIRECTORY_NAMES, "data", "coco"):
                    yield str(root / name / subdirectory)
                    yield str(root / subdirectory / name)

    @functools.cached_property
    def _images_by_name(self) -> dict[str, list[str]]:
        images: dict[str, list[str]] = {}
        for path in self.images if self.is_directory else ():
            name = os.path.basename(path)
            for key in (name, os.path.splitext(name)[0]):
                images.setdefault(key, []).append(path)
        return images

    def _search(self, name: str, split_name: str | None) -> str | None:
        """Return the only image called `name` at any depth, apart from other splits' images."""
        matches = [
            path
            for path in self._images_by_name.get(name.rpartition("/")[2], ())
            if infer_split_name(*Path(path).relative_to(self.root).parts[:-1]) in (None, split_name)
        ]
        return matches[0] if len(matches) == 1 else None


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


def _list_images(directory: str, hidden_paths: set[str]) -> dict[str, str]:
    """Map the exact name, the folded name and the stem of each possible image to its path."""
    try:
        entries = os.scandir(directory or os.curdir)
        names = sorted(entry.name for entry in entries if not entry.is_dir(follow_symlinks=False))
    except (OSError, ValueError):
        return {}
    prefix = os.path.join(os.path.normpath(directory), "").removeprefix(os.curdir + os.sep)
    # Collapsing `..` is wrong after a symbolic link.
    if (real_directory := os.path.realpath(directory)) != os.path.realpath(prefix):
        prefix = os.path.join(real_directory, "")
    exact, inexact = {}, {}
    for name in names:
        if prefix + name in hidden_paths:
            continue
        stem, suffix = os.path.splitext(name)
        if suffix.lower() not in ANNOTATION_SUFFIXES:
            exact[name] = inexact[_fold_name(name)] = prefix + name
        if suffix.lower() in IMAGE_SUFFIXES:
            inexact[stem] = exact[name]
    return inexact | exact


def _generate_name_variants(name_lists: Sequence[Sequence[str]]) -> Iterator[list[str]]:
    """Yield each list as written, then without leading directories, which may be another host's."""
    for name_list in name_lists:
        names = list(map(normalize_separators, name_list))
        yield names
        for depth in (3, 2, 1):
            tails = ["/".join(name.split("/")[-depth:]) for name in names]
            if tails != names and len(set(tails)) == len(set(names)):
                yield tails


def _get_parent(directory: Path) -> Path:
    """Like `Path.parent`, but also for `.` and `..`."""
    return directory.parent if directory.name not in ("", os.pardir) else directory / os.pardir


def _get_paired_directories(directory: Path) -> list[str]:
    """Return `directory`, its counterparts such as `JPEGImages/x` for `Annotations/x`, and `..`."""
    candidates, ancestor, tail = [directory], directory, Path()
    for _ in range(max(len(directory.parts), 1)):
        candidates += [_get_parent(ancestor) / name / tail for name in IMAGE_DIRECTORY_NAMES]
        ancestor, tail = _get_parent(ancestor), ancestor.name / tail
    return [str(path) for path in (*candidates, _get_parent(directory)) if path.is_dir()]
