"""Exclusive ownership of a command's output directory or output file.

The operating system releases a lock when its process dies, so a stale lock file blocks nobody.
A directory's manifest lists the files that each command wrote, and a command replaces no others.
"""

import hashlib
import itertools
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import msgspec

from centernet2.errors import ConfigError, format_truncated_list
from centernet2.utils.file_io import atomic_write

MANIFEST_NAME = ".centernet2.json"
_LOCK_NAME = ".centernet2.lock"


class OutputInUseError(ConfigError):
    """Another running command holds the lock of an output."""


class ManifestEntry(msgspec.Struct, omit_defaults=True):
    """What one command wrote to a directory.

    Attributes:
        files: SHA-256 digests by name. None for a directory, or a file that is being written.
        result: the command's summary of its last completed job.
    """

    files: dict[str, str | None] = {}
    result: Any = None


def read_manifest(directory: Path) -> dict[str, ManifestEntry]:
    """Return the entries of `directory` by command. A missing or corrupt manifest has none."""
    try:
        content = (directory / MANIFEST_NAME).read_bytes()
        return msgspec.json.decode(content, type=dict[str, ManifestEntry])
    except (OSError, msgspec.DecodeError):
        return {}


@dataclass
class OutputDirectory:
    """A directory whose lock `command` holds, as yielded by `claim_directory`."""

    path: Path
    command: str
    entry: ManifestEntry
    reserved_names: Sequence[str] = ()

    @property
    def progress_directory(self) -> Path:
        """The location of the command's progress cache."""
        return self.path / f"{self.command}.progress"

    def reserve(self, names: Collection[str], adopted: Collection[str] = ()) -> None:
        """Record that the command may write the files or directories `names`.

        Args:
            names: direct children of the directory.
            adopted: those of `names` that are the command's own even if the manifest disagrees.

        Raises:
            ConfigError: one of `names` exists, and the command did not write its current content.
        """
        conflicts = [name for name in names if name not in adopted and self._is_foreign(name)]
        if conflicts:
            raise ConfigError(
                f"{self.path} contains {format_truncated_list(conflicts)}, which `{self.command}` "
                "would overwrite, but which was written or modified by something else. Move it, or "
                f"choose another output directory, such as {self.path / self.command}."
            )
        self.reserved_names = [*self.reserved_names, *names]
        self.entry.files |= dict.fromkeys(names)
        self.save_manifest()

    def save_manifest(self) -> None:
        """Store `entry`. A directory without any recorded file gets no manifest."""
        entries = read_manifest(self.path) | {self.command: self.entry}
        if entries := {command: entry for command, entry in entries.items() if entry.files}:
            with atomic_write(self.path / MANIFEST_NAME) as file:
                file.write(msgspec.json.encode(entries, order="sorted"))
        else:
            (self.path / MANIFEST_NAME).unlink(missing_ok=True)

    def record_digests(self) -> None:
        """Replace the reservations with the digests of the files that now exist."""
        for name in self.reserved_names:
            if (path := self.path / name).exists():
                self.entry.files[name] = None if path.is_dir() else _compute_digest(path)
            else:
                self.entry.files.pop(name, None)
        self.save_manifest()

    @contextmanager
    def stage_contents(self) -> Iterator[Path]:
        """Yield a hidden directory, whose contents become the only contents of this directory.

        Nothing is replaced. The command may be repeated, and then adds only what is missing.

        Raises:
            ConfigError: the directory has other contents.
        """
        staging_directory = self.path / f".{self.command}.partial"
        error = ConfigError(f"`--output` must be a new or empty directory: {self.path}.")
        existing_names = _list_contents(self.path) - {staging_directory.name}
        if existing_names - self.entry.files.keys():
            raise error
        with _create_staging_directory(staging_directory):
            yield staging_directory
            names = _list_contents(staging_directory)
            for name in existing_names:
                if _compute_digest(self.path / name) != _compute_digest(staging_directory / name):
                    raise error
            self.reserve(sorted(names), adopted=existing_names)
            for name in names - existing_names:
                (staging_directory / name).rename(self.path / name)

    def _is_foreign(self, name: str) -> bool:
        if not os.path.lexists(path := self.path / name):
            return False
        if name not in self.entry.files:
            return True
        return self.entry.files[name] not in (None, path.is_file() and _compute_digest(path))


@contextmanager
def claim_directory(path: Path, command: str) -> Iterator[OutputDirectory]:
    """Create and lock the directory `path`. If it was new and stays empty, it is removed again.

    Raises:
        OutputInUseError: another command holds its lock.
        ConfigError: `path` or one of its parents is a file.
    """
    with _hold_lock(path / _LOCK_NAME, path):
        output = OutputDirectory(path, command, read_manifest(path).get(command, ManifestEntry()))
        try:
            yield output
        finally:
            # On a full disk, the reservations remain and the original error is raised.
            with suppress(OSError):
                output.record_digests()


@contextmanager
def claim_new_directory(preferred: Path, command: str) -> Iterator[OutputDirectory]:
    """Claim the first of `preferred`, `preferred-2`, ... that is new or empty, and not locked."""
    numbered = (Path(f"{preferred}-{number}") for number in itertools.count(2))
    for path in itertools.chain([preferred], numbered):
        if not _is_unused(path):
            continue
        with ExitStack() as stack:
            try:
                output = stack.enter_context(claim_directory(path, command))
            except OutputInUseError:
                continue
            if _is_unused(path):  # Another command may have finished since the first check.
                yield output
                return


def find_numbered_directories(preferred: Path) -> list[Path]:
    """Return the existing directories that `claim_new_directory(preferred)` may have created."""
    prefix = f"{preferred.name}-"
    return [
        path
        for path in preferred.parent.glob("*/")
        if path == preferred
        or (path.name.startswith(prefix) and path.name[len(prefix) :].isdigit())
    ]


@contextmanager
def claim_file(path: Path) -> Iterator[None]:
    """Lock the output `path`, whether or not it exists. Raises as `claim_directory` does."""
    with _hold_lock(path.with_name(f".{path.name}.lock"), path):
        yield


@contextmanager
def stage_files(path: Path, suffixes: Sequence[str]) -> Iterator[Path]:
    """Lock `path`, and yield a temporary path whose files replace those of `path` together.

    Args:
        path: the main file.
        suffixes: those of all files that share its stem, its own first.
    """
    staging_directory = path.with_name(f".{path.name}.partial")
    complete_directory = path.with_name(f".{path.name}.complete")

    def publish_files() -> None:
        if complete_directory.is_dir():
            for destination in map(path.with_suffix, reversed(suffixes)):
                with suppress(FileNotFoundError):
                    (complete_directory / destination.name).replace(destination)
            shutil.rmtree(complete_directory)

    with claim_file(path), _create_staging_directory(staging_directory):
        publish_files()  # A process may have been killed between two of the renames.
        yield staging_directory / path.name
        staging_directory.rename(complete_directory)
        publish_files()


@contextmanager
def _create_staging_directory(path: Path) -> Iterator[None]:
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    try:
        yield
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _hold_lock(lock_path: Path, output: Path) -> Iterator[None]:
    """Hold `lock_path`, then remove it and any empty directories that were created for it."""
    if file := next((parent for parent in lock_path.parents if parent.is_file()), None):
        raise ConfigError(f"{file} is a file, not a directory. Choose another output.")
    new_parents = [parent for parent in lock_path.parents if not parent.exists()]
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_path, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise OutputInUseError(
            f"{output} is in use by another running command. Wait for it, or choose another output."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            lock_path.unlink()
        lock.release()
        with suppress(OSError):
            for parent in new_parents:
                parent.rmdir()


def _list_contents(directory: Path) -> set[str]:
    return set(os.listdir(directory)) - {MANIFEST_NAME, f".{MANIFEST_NAME}.partial", _LOCK_NAME}


def _is_unused(path: Path) -> bool:
    try:
        return not _list_contents(path)
    except FileNotFoundError:
        return not path.is_symlink()
    except NotADirectoryError:
        return not path.exists()  # If a parent is a file, `claim_directory` reports it.


def _compute_digest(path: Path) -> str | None:
    """Hash a file, or the names and files of a directory tree. None if `path` does not exist."""
    if path.is_dir():
        children = [(child.name, _compute_digest(child)) for child in sorted(path.iterdir())]
        return hashlib.sha256(ascii(children).encode()).hexdigest()
    if not path.exists():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
