"""Finding the files and streams that the arguments of `predict` name."""

import functools
import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from centernet2.data.formats.search import ANNOTATION_SUFFIXES, get_suffix, walk_files
from centernet2.data.image_io import IMAGE_SUFFIXES
from centernet2.errors import ConfigError, DataError
from centernet2.utils.file_io import PathLike
from centernet2.utils.output_directory import read_manifest

SourceLike = PathLike | int

RAW_SUFFIXES = frozenset({".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"})
# Pillow decodes some of these. The others are reported, instead of being skipped as non-media.
_IMAGE_SUFFIXES = frozenset(
    {".apng", ".dcm", ".dds", ".exr", ".hif", ".jpf", ".jpx", ".jxl", ".pcx", ".psd", ".qoi"}
    | {".svg", ".tga", *IMAGE_SUFFIXES, *RAW_SUFFIXES}
)
_VIDEO_SUFFIXES = frozenset(
    {".264", ".265", ".3g2", ".3gp", ".asf", ".avi", ".dav", ".dv", ".flv", ".h264", ".h265"}
    | {".hevc", ".m2ts", ".m2v", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg"}
    | {".mpg", ".mxf", ".ogv", ".vob", ".webm", ".wmv", ".y4m"}
)
_TEXT_OR_VIDEO_SUFFIXES = frozenset({".mod", ".mts", ".ts"})
_PROBED_IMAGE_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "TIFF", "WEBP")
_URL_PATTERN = re.compile(r"(https?|rtsps?|rtmps?|srt|tcp|udp)://", re.IGNORECASE)
_CAMERA_PATTERN = re.compile(r"[0-9]+|/dev/(video[0-9]+|v4l/.+)")
_USER_INFO_PATTERN = re.compile(r"(?<=://)[^/]*@")
_SECRET_PARAMETER_PATTERN = re.compile(r"(?i)((?:pass|pwd|token|key|secret|sig|auth)\w*=)[^&;]*")


@dataclass(frozen=True)
class Source:
    """An image file, a video file or a stream.

    Attributes:
        label: its `file` in the results: the path, the camera, or the URL without credentials.
        name: a unique relative path for its outputs: for a file, from the common directory.
        is_video: whether FFmpeg decodes it.
        address: the camera or the complete URL of a stream; None for a file.
    """

    label: str
    name: Path
    is_video: bool = False
    address: str | None = None

    @property
    def path(self) -> Path:
        return Path(self.label)

    def get_version(self) -> list[int] | None:
        """Return the size and modification time of the file, or None if there is no file."""
        with suppress(OSError):
            if self.address is None:
                status = os.stat(self.label)
                return [status.st_size, status.st_mtime_ns]
        return None


def find_sources(arguments: Iterable[SourceLike]) -> list[Source]:
    """Expand files, directories and glob patterns, or else one camera or stream URL.

    Raises:
        DataError: an argument matches no image or video.
        ConfigError: a stream is not the only argument.
    """
    texts = [os.path.expanduser(str(item) if isinstance(item, int) else item) for item in arguments]
    files: dict[str, tuple[Path, bool]] = {}
    for text in texts:
        if stream := _parse_stream(text):
            if len(texts) > 1:
                raise ConfigError(f"The stream {stream.label} must be the only source.")
            return [stream]
        for path, is_video in _find_media(text):
            files.setdefault(os.path.abspath(path), (path, is_video))
    if not files:
        raise DataError("No images or videos were given.")
    common_directory = os.path.commonpath(list(map(os.path.dirname, files)))
    return [
        Source(str(path), Path(absolute).relative_to(common_directory), is_video)
        for absolute, (path, is_video) in files.items()
    ]


def _parse_stream(text: str) -> Source | None:
    if _URL_PATTERN.match(text):
        label = _SECRET_PARAMETER_PATTERN.sub(r"\1***", _USER_INFO_PATTERN.sub("", text))
        return Source(label, Path("stream"), is_video=True, address=text)
    if _CAMERA_PATTERN.fullmatch(text) and not (os.path.isfile(text) or os.path.isdir(text)):
        return Source(text, Path("camera"), is_video=True, address=text)
    return None


def _find_media(text: str) -> list[tuple[Path, bool]]:
    """Return the files that one argument names, and whether each is a video."""
    if os.path.isdir(text):
        root, candidates = Path(text), walk_files(Path(text))
    elif os.path.lexists(text):
        # FFmpeg gets a named file of unknown type, and its error is reported.
        return [(Path(text), _classify_file(text) != "image")]
    elif glob.has_magic(text):
        root = next(parent for parent in Path(text).parents if not glob.has_magic(str(parent)))
        if "**" in Path(text).parts and root.is_dir():
            # `glob.glob` would follow a cycle of symbolic links until the path is too long.
            pattern = re.compile(glob.translate(str(Path(text)), recursive=True))
            matches = list(filter(pattern.match, walk_files(root)))
        else:
            matches = sorted(glob.glob(text))
        candidates = [
            path
            for match in matches
            for path in (walk_files(Path(match)) if os.path.isdir(match) else [match])
        ]
    else:
        raise DataError(f"{text} does not exist.")

    @functools.cache
    def is_output_directory(directory: Path) -> bool:
        if directory in (root, directory.parent):
            return False
        return _is_prediction_output(directory) or is_output_directory(directory.parent)

    media = [
        (path, media_type == "video")
        for path in map(Path, candidates)
        if not is_output_directory(path.parent) and (media_type := _classify_file(str(path)))
    ]
    if not media:
        raise DataError(f"{text} holds no images or videos.")
    return media


def _is_prediction_output(directory: Path) -> bool:
    """Return whether `predict` wrote `directory`. Releases before 0.6 left no manifest."""
    if entry := read_manifest(directory.parent).get("predict"):
        return directory.name in (*entry.files, "predict.progress")
    return directory.name == "pictures" and (directory.parent / "predictions.json").is_file()


def _classify_file(path: str) -> str | None:
    """Return "image", "video" or None, by the suffix of `path` or else by its content."""
    if (suffix := get_suffix(path)) in _IMAGE_SUFFIXES:
        return "image"
    if suffix in _VIDEO_SUFFIXES:
        return "video"
    if suffix in ANNOTATION_SUFFIXES or not _is_binary_file(path):
        return None
    if suffix in _TEXT_OR_VIDEO_SUFFIXES:
        return "video"
    with suppress(OSError, ValueError), Image.open(path, formats=_PROBED_IMAGE_FORMATS):
        return "image"
    from centernet2.inference.video import is_video_file

    return "video" if is_video_file(Path(path)) else None


def _is_binary_file(path: str) -> bool:
    if os.path.isfile(path):  # Opening a named pipe would block.
        with suppress(OSError), open(path, "rb") as file:
            return b"\0" in file.read(4096)
    return False
