"""Reading tiles in any order while decoding each large image only once."""

import os
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from centernet2.data.dataset import Record
from centernet2.data.image_io import BgrImage
from centernet2.data.transforms import resize

_GEOMETRY_KEYS = ("window", "width", "height")
_PREFIX, _LOCK_NAME = "centernet2-tiles-", "lock"


def crop_tile(image: BgrImage, record: Record) -> BgrImage:
    """Return a copy of the "window" of the whole `image`, at the size of the tile's `record`."""
    x1, y1, x2, y2 = record["window"]
    return resize(image[y1:y2, x1:x2].copy(), (record["height"], record["width"]))


class TileCache:
    """Saves all tiles of an image to a temporary directory when the first of them is read.

    Data loader workers share the directory. It is removed with the cache that created it, or after
    a kill by the next one. It takes at most half of the free disk space; further tiles are decoded
    on every read.

    Args:
        records: the training set. Records without a "window" are not cached.
        read_image: returns the pixels of a record without a cache.
    """

    def __init__(self, records: Iterable[Record], read_image: Callable[[Record], BgrImage]) -> None:
        self._read_image = read_image
        self._tiles: dict[str, list[Record]] = defaultdict(list)
        for record in records:
            if "window" in record:
                self._tiles[record["file_name"]].append(
                    {key: record[key] for key in _GEOMETRY_KEYS}
                )
        self._image_indices = {name: index for index, name in enumerate(self._tiles)}
        if self._tiles:
            _remove_stale_directories()
            self._directory = Path(tempfile.mkdtemp(prefix=_PREFIX))
            (lock := FileLock(self._directory / _LOCK_NAME, thread_local=False)).acquire()
            self._min_free_bytes = shutil.disk_usage(self._directory).free // 2
            weakref.finalize(self, _remove_directory, self._directory, os.getpid(), lock)

    def read(self, record: Record) -> BgrImage:
        """Return the uint8 BGR pixels of `record`: a tile or a whole image."""
        if "window" not in record or record["file_name"] not in self._tiles:
            return self._read_image(record)
        with suppress(FileNotFoundError):
            return np.load(self._get_path(record["file_name"], record))
        image = self._read_image({key: record[key] for key in record if key != "window"})
        # A full disk or a removed directory only makes reading slower.
        with suppress(OSError):
            for tile in self._tiles[record["file_name"]]:
                if shutil.disk_usage(self._directory).free < self._min_free_bytes:
                    break
                path = self._get_path(record["file_name"], tile)
                partial_path = path.with_suffix(f".{os.getpid()}.npy")
                np.save(partial_path, crop_tile(image, tile))
                partial_path.replace(path)
        return crop_tile(image, record)

    def _get_path(self, file_name: str, tile: Record) -> Path:
        numbers = self._image_indices[file_name], *tile["window"]
        return self._directory / f"{'-'.join(map(str, numbers))}.npy"


def _remove_stale_directories() -> None:
    """Remove the caches of killed processes, whose locks the operating system has released."""
    for lock_path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK_NAME}"):
        # A held lock raises `filelock.Timeout`, which is an `OSError`, as another user's does.
        with suppress(OSError), FileLock(lock_path, blocking=False):
            shutil.rmtree(lock_path.parent)


def _remove_directory(directory: Path, owner_pid: int, lock: FileLock) -> None:
    if os.getpid() == owner_pid:  # A forked worker inherits the finalizer.
        lock.release()
        shutil.rmtree(directory, ignore_errors=True)
