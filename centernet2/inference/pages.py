"""Decoding the pages of a TIFF file, and the frames of an animated image."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from centernet2.data.image_io import BgrImage, has_wide_color, open_image, read_image, read_pixels
from centernet2.data.intensity import IntensityRange
from centernet2.errors import DataError

# The further images of other formats, such as MPO and HEIF, are previews and depth maps.
_SEQUENCE_FORMATS = ("AVIF", "GIF", "PNG", "TIFF", "WEBP")
_OVERVIEW_OR_MASK_BITS = 0b101
# Pillow raises each of these for some corrupt page.
_PAGE_ERRORS = (
    OSError,
    EOFError,
    SyntaxError,
    TypeError,
    ValueError,
    KeyError,
    Image.DecompressionBombError,
)


def has_pages(path: Path) -> bool:
    """Return whether `path` has a second page, even a corrupt one."""
    try:
        image = open_image(path)
    except Image.UnidentifiedImageError:
        with suppress(DataError):  # OpenCV would print errors for a file that it cannot decode.
            return read_pixels(path).size > 0 and cv2.imcount(str(path)) > 1
        return False
    except _PAGE_ERRORS:
        return False
    with image, suppress(*_PAGE_ERRORS):
        if image.format not in _SEQUENCE_FORMATS or not getattr(image, "is_animated", False):
            return False
        return len(list(itertools.islice(_seek_pages(image), 2))) == 2
    return True


def read_pages(path: Path, intensity_range: IntensityRange) -> Generator[BgrImage, None, None]:
    """Yield each page of `path`. Raises `DataError` at the first one that cannot be decoded."""
    page_count = 0
    try:
        for page in _iterate_pages(path):
            yield read_image(page, intensity_range=intensity_range)
            page_count += 1
    except (*_PAGE_ERRORS, DataError) as error:
        raise DataError(f"page {page_count + 1} cannot be read ({error})") from None


def _iterate_pages(path: Path) -> Iterator[Image.Image | np.ndarray]:
    """Pillow cannot open float color, and keeps only the high byte of 16-bit color."""
    try:
        image = open_image(path)
    except Image.UnidentifiedImageError:
        yield from (_decode_with_opencv(path, index) for index in range(cv2.imcount(str(path))))
        return
    with image:
        for index in _seek_pages(image):
            yield _decode_with_opencv(path, index) if has_wide_color(image) else image


def _decode_with_opencv(path: Path, index: int) -> np.ndarray:
    flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
    if not (pages := cv2.imreadmulti(str(path), index, 1, flags=flags)[1]):
        raise ValueError("it is truncated, or its encoding is unsupported")
    return pages[0]


def _seek_pages(image: Image.Image) -> Iterator[int]:
    """Seek to each frame of `image` that is not an overview or a mask, and yield its index."""
    for index in itertools.count():
        try:
            image.seek(index)
        except EOFError:
            return
        if not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & _OVERVIEW_OR_MASK_BITS:
            yield index
