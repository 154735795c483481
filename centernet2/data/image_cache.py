"""Parallel inspection of a split's images, cached on disk by file size and modification time."""

import hashlib
import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
from detectron2.utils import comm

from centernet2.data.image_io import ImageInfo, inspect_image
from centernet2.utils.distributed import get_local_shard, merge_shards
from centernet2.utils.file_io import atomic_write, get_cache_directory
from centernet2.utils.logging import progress_bar

# Increment when `inspect_image` changes its result for some file.
_CACHE_VERSION = 2
_CHUNK_SIZE = 16

_CacheEntry = tuple[int, int, ImageInfo]
"""File size in bytes, modification time in nanoseconds, and the result of `inspect_image`."""


def inspect_images(paths: Sequence[str], source: str, split_name: str) -> list[ImageInfo | str]:
    """Run `inspect_image` on the files that changed since the previous call for the same split.

    In distributed runs every process must call this function; each inspects one shard.

    Args:
        paths: the image files.
        source: the dataset's path or registered name.
        split_name: the split. Together with `source`, it identifies the cache file.

    Returns:
        For each path, the image's properties or the reason why it is unusable.
    """
    key = hashlib.sha256(os.fsencode(f"{os.path.abspath(source)}\n{split_name}")).hexdigest()
    cache_path = get_cache_directory() / f"images-v{_CACHE_VERSION}" / f"{key[:32]}.msgpack"
    cache: dict[bytes, _CacheEntry] = {}
    with suppress(OSError, msgspec.DecodeError):
        cache = msgspec.msgpack.decode(cache_path.read_bytes(), type=dict[bytes, _CacheEntry])
    working_directory = os.getcwd()

    def get_key(path: str) -> bytes:
        return os.fsencode(os.path.join(working_directory, path))

    def inspect_if_changed(path: str) -> tuple[int, int, ImageInfo | str]:
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return 0, 0, inspect_image(path)
        entry = cache.get(get_key(path))
        if entry is not None and entry[:2] == (status.st_size, status.st_mtime_ns):
            return entry
        return status.st_size, status.st_mtime_ns, inspect_image(path)

    shard = get_local_shard(paths)
    with ThreadPoolExecutor() as pool:
        chunks = pool.map(
            lambda chunk: list(map(inspect_if_changed, chunk)),
            itertools.batched(shard, _CHUNK_SIZE),
        )
        results = itertools.chain.from_iterable(chunks)
        local_entries = list(progress_bar(results, f"Checking {split_name}", total=len(shard)))
    entries = merge_shards(comm.all_gather(local_entries))
    updated_cache = {
        get_key(path): entry
        for path, entry in zip(paths, entries, strict=True)
        if isinstance(entry[2], ImageInfo)
    }
    if updated_cache != cache and comm.is_main_process():
        # A read-only or full cache directory only makes the next start slower.
        with suppress(OSError), atomic_write(cache_path, is_shared=True) as file:
            file.write(msgspec.msgpack.encode(updated_cache))
    return [info for _, _, info in entries]
