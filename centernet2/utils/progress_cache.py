"""Append-only JSON Lines files of a long job's results, from which it resumes."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from centernet2.errors import ConfigError
from centernet2.utils.file_io import atomic_write
from centernet2.utils.logging import logger

_FINGERPRINT_NAME = "fingerprint"


def read_fingerprint(directory: Path) -> str | None:
    """Return the fingerprint of the job whose progress is in `directory`, if there is one."""
    path = directory / _FINGERPRINT_NAME
    return path.read_text() if path.is_file() else None


@contextmanager
def open_progress_directory(directory: Path, fingerprint: str, resume: bool) -> Iterator[None]:
    """Provide `directory` for a job's cache files, and remove it once the job succeeds.

    Args:
        directory: the caller must hold a lock that covers it.
        fingerprint: identifies everything that the cached results depend on.
        resume: continue from cached results.

    Raises:
        ConfigError: `directory` has results, but for another `fingerprint` or without `resume`.
    """
    stored_fingerprint = read_fingerprint(directory)
    if stored_fingerprint is None and any(directory.glob("[!.]*")):
        raise ConfigError(f"{directory} is not a progress cache. Choose another output.")
    if not _has_results(directory):
        with atomic_write(directory / _FINGERPRINT_NAME) as file:
            file.write(fingerprint.encode())
    elif stored_fingerprint != fingerprint:
        raise ConfigError(
            f"{directory} has partial results for other weights, config, images or options. "
            "Resume that command, delete the directory, or choose another output."
        )
    elif not resume:
        raise ConfigError(
            f"{directory} has partial results. Pass --resume, or choose another output."
        )
    else:
        logger.info(f"Resuming from {directory}.")
    try:
        yield
    except BaseException:
        if not _has_results(directory):
            remove_progress_directory(directory)
        raise
    remove_progress_directory(directory)


def remove_progress_directory(directory: Path) -> None:
    """Remove `directory` if it is a progress cache. It stays valid if this is interrupted."""
    if read_fingerprint(directory) is not None:
        for path in directory.iterdir():
            if path.name != _FINGERPRINT_NAME and not path.is_dir():
                path.unlink()
            elif path.is_dir():
                shutil.rmtree(path)
    elif not directory.is_dir() or any(directory.iterdir()):
        return
    shutil.rmtree(directory)


def read_records(path: Path) -> Iterator[bytes]:
    """Yield the JSON records in `path`, and truncate it at the first incomplete or corrupt one."""
    with path.open("a+b") as file:
        valid_size = file.seek(0)
        for line in file:
            if not (line.endswith(b"\n") and _is_json(line)):
                break
            valid_size += len(line)
            yield line[:-1]
        file.truncate(valid_size)


def append_record(file: BinaryIO, record: bytes) -> None:
    """Append `record`, which is one line of JSON, so that it survives the end of the process."""
    file.write(record + b"\n")
    file.flush()


def resume_from_cache(
    path: Path | None, produce: Callable[[int], Iterable[bytes]]
) -> Iterator[bytes]:
    """Yield the intact records in `path`, then append and yield the remaining ones.

    Args:
        path: the cache file. None disables caching.
        produce: given the number of cached records, returns the remaining ones, as JSON.
    """
    if path is None:
        yield from produce(0)
        return
    record_count = 0
    for record in read_records(path):
        record_count += 1
        yield record
    with path.open("ab") as file:
        for record in produce(record_count):
            append_record(file, record)
            yield record


def _has_results(directory: Path) -> bool:
    return any(path.stat().st_size for path in directory.glob("*.jsonl"))


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
