"""RoIAlign over a whole feature pyramid, as one sparse matrix product.

A bin's value is the mean of bilinear samples on a regular grid, so the weight of a location in it
is a row weight times a column weight. Summing the samples' weights per axis first leaves one entry
per sampled location, shared by all channels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from centernet2.ops.kernels.sparse import (
    SparseMatrix,
    enumerate_window_locations,
    flatten_nhwc,
    unflatten_nchw,
)


def pyramid_roi_align(
    features: Sequence[Tensor],
    scales: Sequence[float],
    rois: Tensor,
    levels: Tensor,
    output_size: tuple[int, int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """torchvision's `roi_align`, with each RoI pooled from its assigned feature level.

    Args:
        features: per level, [N, C, H, W].
        scales: per level, the inverse of the stride.
        rois: [R, 5], finite (image index, x1, y1, x2, y2) in pixels; R > 0.
        levels: [R], indices into `features`.
        output_size, sampling_ratio, aligned: as for torchvision's `roi_align`.

    Returns:
        [R, C, *output_size], channels-last.
    """
    shapes = torch.tensor([level.shape[2:] for level in features], dtype=torch.int32)
    level_sizes = shapes.prod(1) * len(features[0])
    heights, widths = shapes[levels].unbind(1)
    level_starts = level_sizes.cumsum(0) - level_sizes
    image_start = level_starts[levels] + rois[:, 0].int() * heights * widths

    boxes = rois[:, 1:] * rois.new_tensor(scales)[levels, None] - (0.5 if aligned else 0.0)
    extents = (boxes[:, 2:] - boxes[:, :2]).clamp(min=0.0 if aligned else 1.0)
    top, row_counts, row_weights = _compute_axis_weights(
        boxes[:, 1], extents[:, 1], heights, output_size[0], sampling_ratio
    )
    left, column_counts, column_weights = _compute_axis_weights(
        boxes[:, 0], extents[:, 0], widths, output_size[1], sampling_ratio
    )

    def to_bins(values: Tensor) -> Tensor:
        return values.expand(len(rois), *output_size).flatten().int()

    bin_heights, bin_widths = (to_bins(row_counts[:, :, None]), to_bins(column_counts[:, None]))
    bin_index, row, column = enumerate_window_locations(bin_heights, bin_widths)

    def to_entries(values: Tensor) -> Tensor:
        return to_bins(values).index_select(0, bin_index)

    row_stride = widths[:, None, None]
    corner = image_start[:, None, None] + top[:, :, None] * row_stride + left[:, None]
    row_weight = _gather(row_weights, to_entries(_get_offsets(row_weights)[:, :, None]) + row)
    column_weight = _gather(
        column_weights, to_entries(_get_offsets(column_weights)[:, None]) + column
    )
    matrix = SparseMatrix(
        counts=bin_heights * bin_widths,
        columns=to_entries(corner) + row * to_entries(row_stride) + column,
        values=row_weight * column_weight,
        width=int(level_sizes.sum()),
    )
    table = torch.cat([flatten_nhwc(level) for level in features])
    return unflatten_nchw(matrix @ table, len(rois), *output_size)


def _compute_axis_weights(
    starts: Tensor, extents: Tensor, lengths: Tensor, bin_count: int, sampling_ratio: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the span of locations that each bin samples along one axis.

    Args:
        starts, extents: [R], the RoIs along this axis, in feature map coordinates.
        lengths: [R], the size of each RoI's map along this axis.

    Returns:
        Each span's first location [R, bins], length [R, bins] and weights [R, bins, max length].
    """
    bin_size = (extents / bin_count)[:, None, None]
    grid_size = torch.full_like(bin_size, sampling_ratio) if sampling_ratio > 0 else bin_size.ceil()
    sample_index = torch.arange(max(int(grid_size.max()), 1))
    divisor = grid_size.clamp(min=1)
    bin_starts = starts[:, None, None] + torch.arange(bin_count)[:, None] * bin_size
    position = bin_starts + (sample_index + 0.5) * bin_size / divisor

    last_location = (lengths - 1)[:, None, None]
    valid = (sample_index < grid_size) & (position >= -1) & (position <= last_location + 1)
    position = torch.minimum(position.clamp(min=0), last_location)
    lower, upper = position.long(), position.ceil().long()
    first = lower[:, :, :1]
    span_lengths = torch.where(valid, upper - first + 1, 0).amax(2)

    sample_weight = valid / divisor
    upper_weight = (position - lower) * sample_weight
    weights = position.new_zeros(len(starts), bin_count, max(int(span_lengths.max()), 1))
    weights.scatter_add_(2, (lower - first) * valid, sample_weight - upper_weight)
    weights.scatter_add_(2, (upper - first) * valid, upper_weight)
    return first[:, :, 0], span_lengths, weights


def _get_offsets(weights: Tensor) -> Tensor:
    """Return the offset [R, bins] of each span in the flattened `weights`."""
    return torch.arange(0, weights.numel(), weights.shape[2]).view(weights.shape[:2])


def _gather(values: Tensor, indices: Tensor) -> Tensor:
    return values.flatten().index_select(0, indices)
