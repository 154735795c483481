"""Image decoding for training, evaluation and prediction."""

import hashlib
import io
import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence, TiffImagePlugin
from PIL.TiffImagePlugin import BITSPERSAMPLE, IMAGELENGTH, IMAGEWIDTH
from torch import Tensor

from centernet2.data.intensity import IntensityRange, convert_to_uint8, measure_intensity_range
from centernet2.errors import DataError
from centernet2.utils.file_io import PathLike

BgrImage = NDArray[np.uint8]
"""[H, W, 3] in OpenCV's channel order: blue, green, red."""

EncodedImage = bytes | bytearray | memoryview
ImageLike = PathLike | EncodedImage | Image.Image | np.ndarray | Tensor

_HEIF_SUFFIXES = (".heic", ".heif")
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif"}
    | {".pbm", ".pgm", ".pnm", ".ppm", ".avif", ".jp2", ".j2k", *_HEIF_SUFFIXES}
)
MAX_IMAGE_PIXELS = 500_000_000

# Pillow raises each of these for some corrupt files.
_DECODE_ERRORS = (OSError, EOFError, SyntaxError, ValueError, Image.DecompressionBombError)
_GDAL_NODATA_TAG = 42113
# By Pillow's mode, bits and sample format, the types whose sign Pillow misreads.
_TIFF_DTYPES = {("L", 8, 2): "int8", ("I", 32, 1): "uint32"}
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
# For each EXIF orientation, the transform from the displayed image to the stored one.
_INVERSE_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


class ImageSize(NamedTuple):
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


class ImageInfo(NamedTuple):
    """The properties of an image file.

    Attributes:
        stored_size: the size before the EXIF orientation is applied.
        orientation: the EXIF orientation, from 1 (identity) to 8.
        content_hash: a digest of the pixels.
        intensity_range: that of an image with more than 8 bits, without outliers.
    """

    stored_size: ImageSize
    orientation: int = 1
    content_hash: str = ""
    intensity_range: tuple[float, ...] = ()

    @property
    def oriented_size(self) -> ImageSize:
        """The size after the EXIF orientation is applied."""
        if self.orientation in _TRANSPOSING_ORIENTATIONS:
            return ImageSize(*self.stored_size[::-1])
        return self.stored_size


def read_image(
    source: ImageLike, apply_orientation: bool = True, intensity_range: IntensityRange = ()
) -> BgrImage:
    """Decode or convert an image to 8-bit BGR.

    Args:
        source: a path, a file's bytes, a PIL image, an OpenCV array (gray, BGR or BGRA), or a
            tensor: RGB [C, H, W] as in torchvision, or else laid out as an OpenCV array.
        apply_orientation: apply the EXIF orientation.
        intensity_range: for more than 8 bits, the values that become 0 and 255. A model's is its
            `cfg.INPUT.INTENSITY_RANGE`.

    Returns:
        uint8 [H, W, 3]. The array may be read-only.

    Raises:
        DataError: if `source` cannot be decoded.
    """
    pixels = convert_to_uint8(read_pixels(source, apply_orientation), intensity_range)
    return np.repeat(pixels, 3, axis=2) if pixels.shape[2] == 1 else pixels


def read_pixels(source: ImageLike, apply_orientation: bool = True) -> np.ndarray:
    """Like `read_image`, but return gray [H, W, 1] or BGR [H, W, 3] in the source's data type."""
    if isinstance(source, Tensor):
        source = _convert_tensor(source)
    if isinstance(source, np.ndarray | Image.Image):
        try:
            if isinstance(source, np.ndarray):
                return _convert_array(source)
            return _convert_pil_image(source, apply_orientation)
        except ValueError as error:
            raise DataError(f"Invalid image: {error}.") from None
    try:
        return _decode_file(source, apply_orientation)
    except _DECODE_ERRORS as error:
        name = f"{len(source)} bytes" if isinstance(source, EncodedImage) else source
        raise DataError(f"{name}: {_describe_error(source, error)}") from error


def inspect_image(path: PathLike) -> ImageInfo | str:
    """Decode the image at `path`, and return its properties or the reason why it is unusable."""
    try:
        try:
            image = open_image(path)
        except Image.UnidentifiedImageError:
            if not _is_opencv_tiff(path):
                raise
            _validate_page_count(cv2.imcount(str(path)))
            return _inspect_pixels(_decode_file(path, False), _get_tiff_orientation(path))
        with image:
            _validate_page_count(_count_pages(image))
            if _has_wide_gray(image) or has_wide_color(image):
                return _inspect_pixels(_decode_file(path, False), _get_orientation(image))
            size, orientation = ImageSize(image.height, image.width), _get_orientation(image)
            if image.format == "TIFF":  # Pillow reports the oriented size for this format alone.
                size = ImageInfo(size, orientation).oriented_size
            image.draft(None, (1, 1))  # JPEG then decodes at an eighth of the size.
            digest = hashlib.sha1(image.tobytes(), usedforsecurity=False)
            digest.update(repr((size, image.getpalette())).encode())
            return ImageInfo(size, orientation, digest.hexdigest())
    except _MultiPageError as error:
        return str(error)
    except _DECODE_ERRORS as error:
        return _describe_error(path, error)


class _MultiPageError(Exception):
    pass


def _validate_page_count(count: int) -> None:
    if count > 1:
        raise _MultiPageError(f"the image has {count} pages; save each annotated page as a file")


def _inspect_pixels(pixels: np.ndarray, orientation: int) -> ImageInfo:
    digest = hashlib.sha1(pixels.tobytes(), usedforsecurity=False)
    digest.update(repr(pixels.shape).encode())
    intensity_range = () if pixels.dtype == np.uint8 else measure_intensity_range(pixels)
    return ImageInfo(ImageSize(*pixels.shape[:2]), orientation, digest.hexdigest(), intensity_range)


def count_pixels(path: PathLike | EncodedImage) -> int:
    """Return the pixel count in the header of the image at `path`, or 0 if it is unreadable."""
    try:
        with open_image(path) as image:
            return image.width * image.height
    except _DECODE_ERRORS:
        return 0


def open_image(path: PathLike | EncodedImage) -> ImageFile.ImageFile:
    """Open the image at `path` lazily. Raises ValueError if it exceeds the pixel limit."""
    if isinstance(path, EncodedImage):
        is_heif = bytes(path[4:8]) == b"ftyp"
    else:
        is_heif = str(path).lower().endswith(_HEIF_SUFFIXES)
    if is_heif:
        _register_heif_plugin()
    image = Image.open(io.BytesIO(path) if isinstance(path, EncodedImage) else path)
    if image.width * image.height > MAX_IMAGE_PIXELS:
        image.close()
        raise ValueError(f"it has more than {MAX_IMAGE_PIXELS:,} pixels")
    if isinstance(image, TiffImagePlugin.TiffImageFile) and not _has_supported_bands(image.tag_v2):
        image.close()
        raise Image.UnidentifiedImageError
    if image.format == "TIFF" and _get_orientation(image) in _TRANSPOSING_ORIENTATIONS:
        image.filename = ""  # Pillow would memory-map the pixels with width and height swapped.
    return image


def _open_binary(source: PathLike | EncodedImage) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, EncodedImage) else open(source, "rb")


def _register_heif_plugin() -> None:
    if "HEIF" not in Image.OPEN:
        try:
            import pi_heif
        except ImportError:
            raise ValueError("HEIC requires a Pillow plugin: pip install pi-heif") from None
        pi_heif.register_heif_opener()


def _get_orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in _INVERSE_TRANSPOSES else 1


def _count_pages(image: Image.Image) -> int:
    """Count the pages of a TIFF file, excluding thumbnails, overviews and transparency masks."""
    if image.format != "TIFF" or not getattr(image, "is_animated", False):
        return 1
    size = image.size
    count = sum(
        page.size == size and not page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 0b101
        for page in ImageSequence.Iterator(image)
    )
    image.seek(0)
    return count


def _describe_error(path: PathLike | EncodedImage, error: Exception) -> str:
    if not isinstance(path, EncodedImage) and not Path(path).exists():
        return "the image is missing"
    if isinstance(error, Image.DecompressionBombError):
        return f"the image exceeds PIL.Image.MAX_IMAGE_PIXELS ({error})"
    if not isinstance(error, Image.UnidentifiedImageError):
        return f"the image cannot be read ({error})"
    if tags := _read_tiff_tags(path):
        bands, bits = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1), tags[BITSPERSAMPLE][0]
        return (
            f"the TIFF has {bands} bands of {bits} bits in an unsupported layout; convert it to "
            "one band or to interleaved RGB"
        )
    return "the file is empty or is not an image in a format that Pillow supports"


def _read_tiff_tags(path: PathLike | EncodedImage) -> Mapping[int, Any]:
    """Return the first directory of a TIFF file, or nothing for another type of file."""
    with _open_binary(path) as file, suppress(KeyError, SyntaxError, struct.error, *_DECODE_ERRORS):
        header = file.read(16)
        is_bigtiff = header[2:3] == b"+"
        tags = TiffImagePlugin.ImageFileDirectory_v2(header if is_bigtiff else header[:8])
        file.seek(tags.next)
        tags.load(file)
        return dict(tags) if BITSPERSAMPLE in tags else {}
    return {}


def _get_tiff_orientation(path: PathLike | EncodedImage) -> int:
    orientation = _read_tiff_tags(path).get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in _INVERSE_TRANSPOSES else 1


def _get_sample_type(tags: Mapping[int, Any]) -> tuple[int, int]:
    """Return a TIFF's bits per sample, and its format: 1 for unsigned, 2 signed and 3 float."""
    return tags.get(BITSPERSAMPLE, (1,))[0], tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0]


def _has_supported_bands(tags: Mapping[int, Any]) -> bool:
    """The decoders silently drop the bands of a multispectral TIFF, and scramble 16-bit planes."""
    if (bands := tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)) == 1:
        return True
    if tags.get(TiffImagePlugin.PLANAR_CONFIGURATION, 1) != 1 and _get_sample_type(tags)[0] > 8:
        return False
    has_alpha = tags.get(TiffImagePlugin.EXTRASAMPLES, (0,))[-1] != 0
    is_gray = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION, 1) in (0, 1)
    return bands <= (1 if is_gray else 4) + has_alpha


def _is_opencv_tiff(path: PathLike | EncodedImage) -> bool:
    """Return whether a TIFF that Pillow cannot open, such as float color, suits OpenCV."""
    tags = _read_tiff_tags(path)
    bands, (bits, sample_format) = (
        tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1),
        _get_sample_type(tags),
    )
    width, height = (tags.get(key, 0) for key in (IMAGEWIDTH, IMAGELENGTH))
    return (
        0 < width * height <= MAX_IMAGE_PIXELS
        and bits >= (32 if sample_format == 3 else 16)
        and bands in (1, 3, 4)
        and _has_supported_bands(tags)
    )


def _has_wide_gray(image: Image.Image) -> bool:
    is_int8 = _get_sample_type(getattr(image, "tag_v2", {})) == (8, 2)
    return image.mode.startswith(("I", "F")) or (image.mode == "L" and is_int8)


def has_wide_color(image: ImageFile.ImageFile) -> bool:
    """Pillow keeps only the high byte of 16-bit color, which is black for 12-bit data."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    return any(
        ";16" in str(tile.args) or (tile.codec_name == "ppm" and "65535" in str(tile.args))
        for tile in image.tile
    )


def _decode_file(path: PathLike | EncodedImage, apply_orientation: bool) -> np.ndarray:
    try:
        image = open_image(path)
    except Image.UnidentifiedImageError:
        if not _is_opencv_tiff(path):
            raise
        return _decode_with_opencv(path, 1 if apply_orientation else _get_tiff_orientation(path))
    with image:
        if has_wide_color(image):
            return _decode_with_opencv(path, 1 if apply_orientation else _get_orientation(image))
        return _convert_pil_image(image, apply_orientation)


def _decode_with_opencv(path: PathLike | EncodedImage, reverted_orientation: int) -> np.ndarray:
    """OpenCV applies a TIFF's orientation regardless of IMREAD_IGNORE_ORIENTATION."""
    with _open_binary(path) as file:
        encoded = np.frombuffer(file.read(), np.uint8)
    if (pixels := cv2.imdecode(encoded, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH)) is None:
        raise ValueError("it is truncated, or its encoding is unsupported")
    if reverted_orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if reverted_orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if reverted_orientation in _TRANSPOSING_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    nodata = _read_tiff_tags(path).get(_GDAL_NODATA_TAG)
    return _mask_missing_data(_convert_array(np.ascontiguousarray(pixels)), nodata)


def _mask_missing_data(pixels: np.ndarray, nodata: str | None) -> np.ndarray:
    """Replace a GeoTIFF's `nodata` value by NaN."""
    if pixels.dtype == np.uint8 or not nodata:
        return pixels
    return np.where(pixels == float(nodata), np.float32("nan"), pixels)


def _convert_pil_image(image: Image.Image, apply_orientation: bool) -> np.ndarray:
    tags = getattr(image, "tag_v2", {})
    nodata, sample_type = tags.get(_GDAL_NODATA_TAG), _get_sample_type(tags)
    if (orientation := _get_orientation(image)) != 1:
        if apply_orientation:
            image = ImageOps.exif_transpose(image)
        elif image.format == "TIFF":  # Pillow applies a TIFF's orientation as it decodes.
            image = image.transpose(_INVERSE_TRANSPOSES[orientation])
    if (dtype := _TIFF_DTYPES.get((image.mode, *sample_type))) or _has_wide_gray(image):
        array = np.asarray(image)
        return _mask_missing_data(_convert_array(array.view(dtype or array.dtype)), nodata)
    if image.mode != "RGB":
        image = image.convert("RGBA" if image.mode == "P" else "RGB")
    # Pillow swaps the channels as it copies. A reversed view would slow down every later step.
    pixels = np.frombuffer(image.tobytes("raw", "BGR"), np.uint8)
    return _convert_array(pixels.reshape(image.height, image.width, 3))


def _convert_tensor(tensor: Tensor) -> np.ndarray:
    """Return `tensor` in the layout of an OpenCV array."""
    array = tensor.numpy(force=True)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4):
        return np.ascontiguousarray(array[:3][::-1].transpose(1, 2, 0))
    return array


def _convert_array(array: np.ndarray) -> np.ndarray:
    if array.ndim == 2:
        array = array[:, :, None]
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or array.size == 0:
        raise ValueError(f"an array must be [H, W], or [H, W, 1, 3 or 4], not {array.shape}")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"an array must have real numbers, not {array.dtype}")
    return array[:, :, :3].astype(array.dtype.newbyteorder("="), copy=False)
