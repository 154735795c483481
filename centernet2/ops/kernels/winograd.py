"""3x3 convolution by Winograd's F(4x4, 3x3), with a quarter of the multiplications.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (arXiv 1509.09308).

Each 6x6 input tile becomes 36 "frequencies", each frequency has its channels mixed by a
separate matrix, and the 36 results become a 4x4 output tile. The first and last steps are
sparse matrices over locations, which also do the padding and cropping. The middle step is one 1x1
convolution of 36 groups. Large inputs are processed in cache-sized chunks.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from centernet2.ops import onednn
from centernet2.ops.kernels.sparse import SparseMatrix, flatten_nhwc, unflatten_nchw

OUTPUT_TILE = 4
INPUT_TILE = OUTPUT_TILE + 2
_FREQUENCIES = INPUT_TILE**2
_TILES_PER_CHUNK = 512
_GROUPED_CONV = onednn.ConvParams(groups=_FREQUENCIES)


def _make_2d_transform(rows: list[list[float]]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64)
    return torch.kron(matrix, matrix).float()


INPUT_TRANSFORM = _make_2d_transform(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
WEIGHT_TRANSFORM = _make_2d_transform(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
OUTPUT_TRANSFORM = _make_2d_transform(
    [
        [1, 1, 1, 1, 1, 0],
        [0, 1, -1, 2, -2, 0],
        [0, 1, 1, 4, 4, 0],
        [0, 1, -1, 8, -8, 1],
    ]
)
# This frequency contributes to all 16 outputs with weight 1, so it can carry the bias.
_BIAS_FREQUENCY = INPUT_TILE + 1


def is_faster(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    conv_params: onednn.ConvParams,
    is_cached: bool,
) -> bool:
    """Return whether Winograd supports this convolution and is faster than the direct method.

    With few channels, the transforms cost more than they save. Small inputs do not amortize reading
    four times the weights, or transforming them.

    Args:
        input_shape: (N, C, H, W).
        weight_shape: (C', C, kH, kW).
        conv_params: only stride 1, padding 1, dilation 1 and one group are supported.
        is_cached: whether the transformed weights are reused across calls.
    """
    out_channels, in_channels, *kernel = weight_shape
    if kernel != [3, 3] or conv_params != onednn.ConvParams(padding=(1, 1)):
        return False
    batch_size, _, height, width = input_shape
    full_tiles = batch_size * height * width // OUTPUT_TILE**2
    min_channels = min(in_channels, out_channels)
    return min_channels >= 64 and full_tiles >= min_channels // (24 if is_cached else 2)


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.conv2d(x, weight, bias, padding=1)` for a 3x3 `weight`, with gradients."""
    return _Convolution.apply(x, weight, bias)


class PrepackedKernel:
    """One layer's Winograd convolution, without gradients. It caches the transformed weights."""

    def __init__(self, weight_shape: Sequence[int], bias: Tensor | None) -> None:
        self._channels, in_channels = weight_shape[:2]
        self._weight_cache = onednn.PackedWeightCache(
            (_FREQUENCIES * self._channels, in_channels, 1, 1), _GROUPED_CONV
        )
        self._bias = torch.zeros(_FREQUENCIES * self._channels)
        if bias is not None:
            self._bias.view(_FREQUENCIES, -1)[_BIAS_FREQUENCY] = bias

    def __call__(self, x: Tensor, make_weight: Callable[[], Tensor], relu: bool = False) -> Tensor:
        """Map `x` [N, C, H, W] to [N, C', H, W]. `make_weight` is called on a cache miss."""
        batch_size, in_channels, height, width = x.shape
        inputs = flatten_nhwc(x)

        def transform_weight() -> Tensor:
            return (WEIGHT_TRANSFORM @ make_weight().reshape(-1, 9).T).view(-1, in_channels, 1, 1)

        def convolve_chunk(chunk: _Chunk) -> Tensor:
            frequencies = chunk.to_frequencies @ inputs[chunk.inputs]
            tile_count = len(frequencies) // _FREQUENCIES
            features = unflatten_nchw(frequencies.view(tile_count, -1), 1, tile_count, 1)
            packed_weight = self._weight_cache.get_packed_weight(features, transform_weight)
            products = onednn.conv2d(features, packed_weight, self._bias, _GROUPED_CONV)
            return chunk.to_locations @ flatten_nhwc(products).reshape(-1, self._channels)

        first, *others = _split_batch(batch_size, height, width)
        if not others:
            # Detached, since a view could not be changed in place after it leaves `_Convolution`.
            y = unflatten_nchw(convolve_chunk(first), batch_size, height, width).detach()
            return y.relu_() if relu else y
        y = torch.empty(
            batch_size, self._channels, height, width, memory_format=torch.channels_last
        )
        outputs, min_value = flatten_nhwc(y), 0 if relu else -math.inf
        for chunk in (first, *others):
            torch.clamp(convolve_chunk(chunk), min=min_value, out=outputs[chunk.outputs])
        return y


def _convolve_uncached(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return PrepackedKernel(weight.shape, bias)(x, lambda: weight)


class _Convolution(torch.autograd.Function):
    """Saves only the input for the backward pass: its frequencies are 2.25 times as large."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve_uncached(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad = grad.contiguous(memory_format=torch.channels_last)
        return (
            _convolve_uncached(grad, weight.transpose(0, 1).flip(2, 3), None) if needs_x else None,
            _compute_weight_gradient(x, grad) if needs_weight else None,
            flatten_nhwc(grad).sum(0) if needs_bias else None,
        )


def _compute_weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    batch_size, in_channels, height, width = x.shape
    out_channels = grad.shape[1]
    inputs, outputs = flatten_nhwc(x), flatten_nhwc(grad)
    total = x.new_zeros(_FREQUENCIES, out_channels, in_channels)
    for chunk in _split_batch(batch_size, height, width):
        input_frequencies = chunk.to_frequencies @ inputs[chunk.inputs]
        grad_frequencies = chunk.to_locations.transposed @ outputs[chunk.outputs]
        total.baddbmm_(
            grad_frequencies.view(-1, _FREQUENCIES, out_channels).permute(1, 2, 0),
            input_frequencies.view(-1, _FREQUENCIES, in_channels).transpose(0, 1),
        )
    return (total.flatten(1).T @ WEIGHT_TRANSFORM).view(out_channels, in_channels, 3, 3)


class _Chunk(NamedTuple):
    """The locations that a chunk reads and writes, and its two transforms."""

    inputs: slice
    outputs: slice
    to_frequencies: SparseMatrix
    to_locations: SparseMatrix


def _split_batch(batch_size: int, height: int, width: int) -> Iterator[_Chunk]:
    """Split a batch into groups of small feature maps, or horizontal bands of large ones."""
    tile_count = _count_tiles(height) * _count_tiles(width)
    images_per_chunk = max(_TILES_PER_CHUNK // tile_count, 1)
    band_count = max(round(tile_count / _TILES_PER_CHUNK), 1)
    band_height = -(-_count_tiles(height) // band_count) * OUTPUT_TILE
    for first in range(0, batch_size, images_per_chunk):
        image_count = min(images_per_chunk, batch_size - first)
        for top in range(0, height, band_height):
            row_count = min(band_height, height - top)
            top_halo, bottom_halo = int(top > 0), int(top + row_count < height)
            start = (first * height + top) * width
            end = start + image_count * row_count * width
            yield _Chunk(
                slice(start - top_halo * width, end + bottom_halo * width),
                slice(start, end),
                _build_input_matrix(image_count, row_count, width, top_halo, bottom_halo),
                _build_output_matrix(image_count, row_count, width),
            )


def _count_tiles(length: int) -> int:
    return -(-length // OUTPUT_TILE)


@functools.lru_cache(maxsize=24)
def _build_input_matrix(
    batch_size: int, height: int, width: int, top_halo: int, bottom_halo: int
) -> SparseMatrix:
    """Map locations to frequencies. A halo is 1 where an adjacent band's row replaces padding."""
    locations = torch.arange(
        batch_size * (top_halo + height + bottom_halo) * width, dtype=torch.int32
    )
    padding = (1, 1 + -width % OUTPUT_TILE, 1 - top_halo, 1 - bottom_halo + -height % OUTPUT_TILE)
    padded = F.pad(locations.view(batch_size, -1, width), padding, value=-1)
    windows = padded.unfold(1, INPUT_TILE, OUTPUT_TILE).unfold(2, INPUT_TILE, OUTPUT_TILE)
    tiles = windows.reshape(-1, _FREQUENCIES)
    frequency, position = INPUT_TRANSFORM.nonzero(as_tuple=True)
    columns = tiles.gather(1, position.expand(len(tiles), -1))
    # Padding reads a location from inside its own tile, with weight zero.
    inner_location = tiles[:, INPUT_TILE + 1, None]
    return SparseMatrix(
        counts=torch.bincount(frequency).repeat(len(tiles)),
        columns=torch.where(columns < 0, inner_location, columns).flatten(),
        values=torch.where(columns < 0, 0.0, INPUT_TRANSFORM[frequency, position]).flatten(),
        width=len(locations),
    )


@functools.lru_cache(maxsize=24)
def _build_output_matrix(batch_size: int, height: int, width: int) -> SparseMatrix:
    """Map frequencies to output locations."""
    # One row of tiles, cropped to the map's width, is the pattern that all the others repeat.
    rows, columns = torch.meshgrid(torch.arange(OUTPUT_TILE), torch.arange(width), indexing="ij")
    weights = OUTPUT_TRANSFORM[(rows * OUTPUT_TILE + columns % OUTPUT_TILE).flatten()]
    location, frequency = weights.nonzero(as_tuple=True)
    counts, values = torch.bincount(location), weights[location, frequency]
    pattern = (location % width // OUTPUT_TILE * _FREQUENCIES + frequency).int()

    bands, band_size = _count_tiles(height), _count_tiles(width) * _FREQUENCIES
    image_counts = counts.repeat(bands)[: height * width]
    entries = int(image_counts.sum())
    band_starts = (
        torch.arange(batch_size * bands, dtype=torch.int32).view(batch_size, bands, 1) * band_size
    )
    return SparseMatrix(
        counts=image_counts.repeat(batch_size),
        columns=(band_starts + pattern).view(batch_size, -1)[:, :entries].flatten(),
        values=values.repeat(bands)[:entries].repeat(batch_size),
        width=batch_size * bands * band_size,
    )
