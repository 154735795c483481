"""Atomic file writes, and the location of the cache directory."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: Path, *, is_shared: bool = False) -> Iterator[BinaryIO]:
    """Write a temporary file, and atomically rename it to `path` once it is flushed to disk.

    Args:
        path: the destination. Its parent directories are created.
        is_shared: other processes may write `path` at the same time, as in a cache. Otherwise the
            temporary name is fixed, so that the next write reuses a killed process's file.

    Yields:
        The temporary file, open for binary writing.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    unique_suffix = f".{uuid.uuid4().hex}" if is_shared else ""
    temporary_path = path.with_name(f".{path.name}{unique_suffix}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_cache_directory() -> Path:
    """Return `$CENTERNET2_CACHE`, or by default `centernet2` in the user's cache directory."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "centernet2")
    return Path(os.environ.get("CENTERNET2_CACHE") or default).expanduser()
