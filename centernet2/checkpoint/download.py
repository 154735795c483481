"""Downloads published checkpoints into the cache directory."""

import difflib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from centernet2.checkpoint.published import PUBLISHED_MODELS
from centernet2.errors import WeightsError
from centernet2.utils.file_io import get_cache_directory
from centernet2.utils.logging import logger, progress_bar

_TIMEOUT_SECONDS = 60
_RETRY_COUNT = 2


def get_checkpoint_url(name: str) -> str:
    """Return the source of the zoo model `name`: its authors' URL, or one in `$CENTERNET2_MIRROR`.

    Raises:
        WeightsError: no checkpoint of that name was published.
    """
    if name not in PUBLISHED_MODELS:
        raise WeightsError(f"'{name}' has no published checkpoint.{describe_zoo_names(name)}")
    mirror = os.environ.get("CENTERNET2_MIRROR")
    return f"{mirror.rstrip('/')}/{name}.pth" if mirror else PUBLISHED_MODELS[name].url


def describe_zoo_names(name: str) -> str:
    """Return sentences to append to an error about `name`, which is not a pretrained model."""
    matches = difflib.get_close_matches(name, PUBLISHED_MODELS, n=1)
    suggestion = f" Did you mean {matches[0]}?" if matches else ""
    return f"{suggestion} `centernet2 models` lists the pretrained models."


def get_cache_path(name: str) -> Path:
    """Return the file in which the zoo model `name` is cached. It may not exist."""
    return get_cache_directory() / "models" / f"{name}.pth"


def download_checkpoint(name: str, validate: Callable[[Path], object]) -> Path:
    """Return the cached file of the zoo model `name`, after downloading it if necessary.

    Concurrent processes share one download, and an interrupted one is resumed by the next call.

    Args:
        validate: raises `WeightsError` unless a file is a complete checkpoint. Only a valid file
            is renamed to the cache path.

    Raises:
        WeightsError: the download failed, or its content is invalid.
    """
    url, path = get_checkpoint_url(name), get_cache_path(name)
    if path.is_file():
        return path
    temporary_path = path.with_suffix(".download")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.is_file():
                logger.info(f"Downloading {url} to {path}.")
                try:
                    _transfer_file(url, temporary_path)
                    validate(temporary_path)
                    temporary_path.replace(path)
                finally:
                    temporary_path.unlink(missing_ok=True)
    except (OSError, WeightsError) as error:
        cause = " ".join(str(error).replace(str(temporary_path), "the file").split())
        raise WeightsError(
            f"Cannot download {url}: {cause}\nRun the command again, or download the file "
            f"manually and save it as {path}, or set CENTERNET2_MIRROR to a URL or a directory "
            f"that contains {path.name}."
        ) from error
    return path


def _transfer_file(url: str, path: Path, may_restart: bool = True) -> None:
    """Copy `url`, which may be a local file, to `path`. Raises `OSError` if that fails."""
    if "://" not in url:
        shutil.copyfile(Path(url).expanduser(), path)
        return
    import gdown  # Deferred: it imports an HTTP client and an HTML parser.

    with progress_bar(None, "Downloading", unit="B", unit_scale=True) as bar:

        def update_progress(byte_count: int, total_bytes: int | None) -> None:
            bar.total = total_bytes
            bar.update(byte_count - bar.n)

        try:
            gdown.download(
                url,
                str(path),
                quiet=True,
                use_cookies=False,  # It would otherwise read and write a file of Google cookies.
                resume=True,
                progress=update_progress,
                timeout=_TIMEOUT_SECONDS,
                retries=_RETRY_COUNT,
            )
        except gdown.exceptions.DownloadError as error:
            if "byte range" not in str(error):
                raise OSError(str(error)) from error
            # A server that cannot resume, such as Python's, would fail like this on every call.
            for partial_path in path.parent.glob(f"{path.name}*.part"):
                partial_path.unlink()
            if not may_restart:
                raise OSError("the server does not support resuming") from error
            _transfer_file(url, path, may_restart=False)
