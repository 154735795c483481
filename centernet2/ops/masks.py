"""Pasting and run-length encoding of predicted masks, within each box's window only."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from hotcoco.mask import rle_to_string
from torch import Tensor

Window = tuple[slice, slice]

_CHUNK_SIZE = 1024


def quantize_masks(probabilities: Tensor) -> Tensor:
    """Return `probabilities` as uint8 from 0 to 255, in a quarter of the memory."""
    return (probabilities * 255).round().to(torch.uint8)


def dequantize_masks(masks: Tensor) -> Tensor:
    """Return the float32 probabilities of `masks`, which may be from `quantize_masks`."""
    return masks.float() if masks.is_floating_point() else masks / 255


def paste_windows(
    probabilities: Tensor, boxes: Tensor, image_size: tuple[int, int]
) -> Iterator[tuple[Window, np.ndarray]]:
    """Resample each mask to its box, with the result of Detectron2's `paste_masks_in_image`.

    Bilinear sampling on a regular grid is separable, so it reduces to two small matrix products.

    Args:
        probabilities: [D, M, M], each spanning its box. They may be quantized.
        boxes: [D, 4], (x1, y1, x2, y2), non-empty and inside the image.
        image_size: (height, width).

    Yields:
        Per mask, the (rows, columns) slices of its window and a boolean array of that shape.
    """
    chunks = (dequantize_masks(chunk).numpy() for chunk in probabilities.split(_CHUNK_SIZE))
    masks = itertools.chain.from_iterable(chunks)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes.tolist(), strict=True):
        rows, row_weights = _compute_weights(y1, y2, image_size[0], mask.shape[0])
        columns, column_weights = _compute_weights(x1, x2, image_size[1], mask.shape[1])
        # Column-major, like COCO's RLE.
        yield (rows, columns), (column_weights @ mask.T @ row_weights.T >= 0.5).T


def _compute_weights(
    start: float, end: float, length: int, mask_size: int
) -> tuple[slice, np.ndarray]:
    """Return a box's pixel range on one axis, and the bilinear weights [pixels, mask_size]."""
    pixels = slice(max(math.floor(start), 0), min(math.ceil(end), length))
    centers = np.arange(pixels.start, pixels.stop, dtype=np.float32) + 0.5
    positions = (centers - start) * (mask_size / (end - start)) - 0.5
    distances = abs(positions[:, None] - np.arange(mask_size, dtype=np.float32))
    return pixels, np.maximum(1 - distances, 0)


def encode_rle(window: Window, pixels: np.ndarray, image_size: tuple[int, int]) -> dict[str, Any]:
    """Return the JSON-serializable COCO RLE of a mask that is `pixels` in `window` and else 0."""
    height, width = image_size
    padded = np.zeros((pixels.shape[1], pixels.shape[0] + 2), bool)
    padded[:, 1:-1] = pixels.T
    column, row = np.divmod(np.flatnonzero(padded[:, 1:] != padded[:, :-1]), len(pixels) + 1)
    transitions = (window[1].start + column) * height + window[0].start + row
    # Merge a run that ends in a column's last row with one that starts in the next one's first.
    duplicates = np.flatnonzero(transitions[1:] == transitions[:-1])
    transitions = np.delete(transitions, np.concatenate([duplicates, duplicates + 1]))
    counts = np.diff(transitions[transitions < height * width], prepend=0, append=height * width)
    return {
        "size": [*image_size],
        "counts": rle_to_string({"size": image_size, "counts": counts.tolist()}),
    }


def decode_run_lengths(counts: str) -> np.ndarray:
    """Return the run lengths in the `counts` of a compressed COCO RLE, without decoding pixels."""
    # Each number is little-endian, in characters of 5 value bits and a continuation bit.
    codes = np.frombuffer(counts.encode(), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 32 == 0) + 1
    lengths = np.diff(ends, prepend=0)
    shifts = 5 * (np.arange(len(codes)) - np.repeat(ends - lengths, lengths))
    runs = np.add.reduceat((codes & 31) << shifts, ends - lengths)
    runs -= (codes[ends - 1] >> 4 & 1) << 5 * lengths
    # From the fourth on, a run is stored as its difference from the one two before it.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs
