"""The bilinear sampling of deformable convolution, for P output locations and T kernel taps.

The remaining step is a regular convolution along the taps, which oneDNN supports with any groups.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from centernet2.ops.kernels.sparse import flatten_nhwc, unflatten_nchw
from centernet2.ops.onednn import ConvParams

# The samples are nine times the size of the input, so they are processed in cache-sized chunks.
_CHUNK_SIZE = 2**20


def sample_deformed_inputs(
    x: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    kernel_size: Sequence[int],
    conv_params: ConvParams,
) -> Iterator[Tensor]:
    """Sample the input of each kernel tap at its offset position.

    Args:
        x: [N, C, H, W].
        offsets: [N, 2T, H', W'], (y, x) per tap.
        mask: [N, T, H', W'], the modulation mask, or None.
        kernel_size: (height, width), whose product is T.
        conv_params: stride, padding and dilation.

    Yields:
        [1, C, T, locations], for consecutive chunks of the P = N * H' * W' locations. The
        convolution is four times as fast with the locations on the last axis as with the taps.
    """
    indices, weights = _compute_bilinear_corners(x.shape, offsets, mask, kernel_size, conv_params)
    table, (tap_count, location_count, _) = flatten_nhwc(x).contiguous(), indices.shape
    # Each chunk would allocate a gradient the size of the whole input.
    requires_grad = table.requires_grad or weights.requires_grad
    step = location_count if requires_grad else max(_CHUNK_SIZE // (tap_count * x.shape[1]), 1)
    for chunk_indices, chunk_weights in zip(
        indices.split(step, 1), weights.split(step, 1), strict=True
    ):
        samples = F.embedding_bag(
            chunk_indices.reshape(-1, 4),
            table,
            mode="sum",
            per_sample_weights=chunk_weights.reshape(-1, 4),
        )
        yield unflatten_nchw(samples, 1, tap_count, chunk_indices.shape[1])


def _compute_bilinear_corners(
    shape: torch.Size,
    offsets: Tensor,
    mask: Tensor | None,
    kernel_size: Sequence[int],
    conv_params: ConvParams,
) -> tuple[Tensor, Tensor]:
    """Return the flat indices [T, P, 4] of the locations around each sample, and their weights."""
    batch_size, _, height, width = shape
    locations = torch.meshgrid(*map(torch.arange, offsets.shape[2:]), indexing="ij")
    taps = torch.meshgrid(*map(torch.arange, kernel_size), indexing="ij")
    shifts = offsets.transpose(0, 1).contiguous()
    y_neighbors, x_neighbors = (
        _find_neighbors(
            (locations[axis] * conv_params.stride[axis] - conv_params.padding[axis]).float()
            + (taps[axis].reshape(-1, 1, 1, 1) * conv_params.dilation[axis]).float()
            + shifts[axis::2],
            length,
        )
        for axis, length in enumerate((height, width))
    )
    image_offsets = torch.arange(batch_size, dtype=torch.int32).view(-1, 1, 1) * height
    scale = 1 if mask is None else mask.transpose(0, 1).contiguous()
    y_neighbors = [((row + image_offsets) * width, weight * scale) for row, weight in y_neighbors]
    indices = torch.stack(
        [row + column for row, _ in y_neighbors for column, _ in x_neighbors], dim=4
    )
    weights = torch.stack(
        [y_weight * x_weight for _, y_weight in y_neighbors for _, x_weight in x_neighbors], dim=4
    )
    return indices.flatten(1, 3), weights.flatten(1, 3)


def _find_neighbors(positions: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
    """Return (index, weight) of each position's two neighbors; weight 0 if out of bounds."""
    floor = positions.detach().floor()
    upper_weight, lower = positions - floor, floor.clamp_(-2, length).int()
    pairs = []
    for location, weight in ((lower, 1 - upper_weight), (lower + 1, upper_weight)):
        clamped = location.clamp(0, length - 1)
        pairs.append((clamped, weight * (clamped == location)))
    return pairs
