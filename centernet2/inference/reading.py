"""Decoding the images given to a `Detector`, at no higher a resolution than its model needs."""

import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from detectron2.config import CfgNode

from centernet2.data.image_io import (
    BgrImage,
    EncodedImage,
    ImageLike,
    count_pixels,
    open_image,
    read_image,
)
from centernet2.data.transforms import ImageShape, compute_test_shape
from centernet2.inference.prefetch import DECODER_THREADS, map_with_prefetch

_JPEG_REDUCTIONS = (8, 4, 2)
# The antialiased resize that follows shrinks by at least this, which hides the decoder's aliasing.
_MIN_REMAINING_REDUCTION = 1.5


class DecodedImage(NamedTuple):
    """The uint8 BGR `pixels` of an image, which has `reduction` times their height and width."""

    pixels: BgrImage
    reduction: int = 1

    @property
    def shape(self) -> ImageShape:
        """The (height, width) of the image itself."""
        height, width = self.pixels.shape[:2]
        return height * self.reduction, width * self.reduction


def decode_for_model(image: ImageLike, cfg: CfgNode) -> DecodedImage:
    """Return `decode_reduced`'s result if there is one, and else `read_image`'s."""
    return decode_reduced(image, cfg) or DecodedImage(
        read_image(image, intensity_range=cfg.INPUT.INTENSITY_RANGE)
    )


def decode_reduced(image: ImageLike, cfg: CfgNode) -> DecodedImage | None:
    """Decode a JPEG file at a fraction of its size, if `cfg` would downscale it further anyway.

    That applies only to auto-configured models, so the official ones keep the official results.
    """
    is_downscaled = not (cfg.TEST.TILE.ENABLED or cfg.TEST.AUG.ENABLED)
    if cfg.INPUT.FIT_SIZE_RANGE and is_downscaled and _may_be_jpeg(image):
        # The caller's `read_image` then reports the cause of an error, with the file's name.
        with suppress(Exception):
            return _decode_reduced_jpeg(image, cfg)
    return None


def _may_be_jpeg(image: ImageLike) -> bool:
    if isinstance(image, str | os.PathLike):
        return os.fspath(image).lower().endswith((".jpg", ".jpeg"))
    return isinstance(image, EncodedImage)


def _decode_reduced_jpeg(source: Any, cfg: CfgNode) -> DecodedImage | None:
    with open_image(source) as image:
        width, height = image.size
        max_reduction = height / compute_test_shape((height, width), cfg)[0]
        for reduction in _JPEG_REDUCTIONS if image.format in ("JPEG", "MPO") else ():
            # A partial last pixel would shift the boxes.
            is_exact = width % reduction == height % reduction == 0
            if is_exact and reduction * _MIN_REMAINING_REDUCTION <= max_reduction:
                image.draft(None, (width // reduction, height // reduction))
                return DecodedImage(read_image(image), width // image.width)
    return None


def decode_ahead(
    images: Iterable[ImageLike], cfg: CfgNode, prefetch_count: int
) -> Iterator[DecodedImage]:
    """`decode_for_model` for each of `images`, with files decoded by a pool of threads."""

    def detach(image: ImageLike) -> Any:
        # The caller may reuse a buffer, or seek in a PIL image, once the next item is requested.
        if isinstance(image, EncodedImage):
            return bytes(image)
        if isinstance(image, str | os.PathLike):
            return image
        return decode_for_model(image, cfg).pixels.copy()

    def get_pixel_count(image: Any) -> int:
        return image.size // 3 if isinstance(image, np.ndarray) else count_pixels(image)

    decode = functools.partial(decode_for_model, cfg=cfg)
    return map_with_prefetch(
        decode, map(detach, images), prefetch_count, DECODER_THREADS, get_pixel_count
    )
