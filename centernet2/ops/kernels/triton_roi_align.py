"""RoIAlign over a channels-last feature pyramid in any floating-point dtype, with gradients.

A location's weight in a bin is a row weight times a column weight, so each touched location is read
once per bin, as one contiguous vector of channels. Sums are accumulated in float32.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable


def pyramid_roi_align(
    features: Sequence[Tensor],
    scales: Sequence[float],
    rois: Tensor,
    levels: Tensor,
    output_size: tuple[int, int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """As `ops.roi_align.pyramid_roi_align`. The output has the dtype of `features[0]`."""
    channels = features[0].shape[1]
    block_size = min(triton.next_power_of_2(channels), 256)
    grid = len(rois) * output_size[0] * output_size[1], triton.cdiv(channels, block_size)
    rois, levels = rois.detach().float().contiguous(), levels.contiguous()

    def launch(feature_maps: Sequence[Tensor], pooled: Tensor, is_backward: bool) -> None:
        with torch.cuda.device_of(pooled):
            for level, (feature_map, scale) in enumerate(zip(feature_maps, scales, strict=True)):
                _roi_align_kernel[grid](
                    *(feature_map, pooled, rois, levels, level, float(scale)),
                    *(*feature_map.shape[2:], channels, *output_size, sampling_ratio, aligned),
                    IS_BACKWARD=is_backward,
                    BLOCK=block_size,
                    num_warps=1,
                )

    return _RoIAlign.apply(launch, (len(rois), channels, *output_size), *features)


class _RoIAlign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Any, shape: tuple[int, ...], *features: Tensor) -> Tensor:
        ctx.launch, ctx.inputs = launch, [(level.shape, level.dtype) for level in features]
        pooled = _allocate(shape, features[0].dtype, features[0].device)
        launch([_to_channels_last(level) for level in features], pooled, False)
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sums = [_allocate(shape, torch.float32, grad.device).zero_() for shape, _ in ctx.inputs]
        ctx.launch(sums, _to_channels_last(grad), True)
        return (
            None,
            None,
            *(total.to(dtype) for total, (_, dtype) in zip(sums, ctx.inputs, strict=True)),
        )


def _allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last)


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


@triton.jit
def _locate_bin(
    roi_start: tl.tensor,
    roi_end: tl.tensor,
    index: tl.tensor,
    length: tl.tensor,
    NUM_BINS: tl.constexpr,
    SAMPLING_RATIO: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Along one axis: the first sample, step, sample count, and first and last location."""
    bin_size = tl.maximum(roi_end - roi_start, 0.0 if ALIGNED else 1.0) / NUM_BINS
    if SAMPLING_RATIO > 0:
        num_samples = tl.full((), SAMPLING_RATIO, tl.int32)
    else:
        # The bound keeps a diverging model's infinite box from hanging the GPU.
        num_samples = tl.minimum(tl.ceil(bin_size), 1024.0).to(tl.int32)
    step = bin_size / tl.maximum(num_samples, 1)
    start = roi_start - (0.5 if ALIGNED else 0.0) + index * bin_size + 0.5 * step
    end = start + (num_samples - 1) * step
    first = tl.maximum(tl.minimum(tl.floor(start).to(tl.int32), length - 1), 0)
    last = tl.maximum(tl.minimum(tl.ceil(end).to(tl.int32), length - 1), 0)
    return start, step, num_samples, first, last


@triton.jit
def _compute_location_weight(
    location: tl.tensor,
    start: tl.tensor,
    step: tl.tensor,
    num_samples: tl.tensor,
    length: tl.tensor,
) -> tl.tensor:
    """The mean over one axis's samples of their linear interpolation weight for `location`."""
    total = tl.zeros((), tl.float32)
    for index in range(num_samples):
        position = start + index * step
        distance = tl.abs(tl.minimum(tl.maximum(position, 0.0), length - 1.0) - location)
        is_used = (position >= -1.0) & (position <= length) & (distance < 1.0)
        total += tl.where(is_used, 1.0 - distance, 0.0)
    return total / tl.maximum(num_samples, 1)


@triton.jit(do_not_specialize=["level", "height", "width"])
def _roi_align_kernel(
    feature_map: tl.tensor,
    pooled: tl.tensor,
    rois: tl.tensor,
    levels: tl.tensor,
    level: tl.tensor,
    scale: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    BINS_Y: tl.constexpr,
    BINS_X: tl.constexpr,
    SAMPLING_RATIO: tl.constexpr,
    ALIGNED: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One bin. In the backward pass, `pooled` is the input and `feature_map` the output."""
    bin_index = tl.program_id(0)
    roi = bin_index // (BINS_Y * BINS_X)
    if tl.load(levels + roi) == level:
        image = tl.load(rois + 5 * roi).to(tl.int64)
        x1, y1 = tl.load(rois + 5 * roi + 1) * scale, tl.load(rois + 5 * roi + 2) * scale
        x2, y2 = tl.load(rois + 5 * roi + 3) * scale, tl.load(rois + 5 * roi + 4) * scale
        y_start, y_step, y_samples, top, bottom = _locate_bin(
            y1, y2, bin_index // BINS_X % BINS_Y, height, BINS_Y, SAMPLING_RATIO, ALIGNED
        )
        x_start, x_step, x_samples, left, right = _locate_bin(
            x1, x2, bin_index % BINS_X, width, BINS_X, SAMPLING_RATIO, ALIGNED
        )
        channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        mask = channels < CHANNELS
        bin_pointers = pooled + bin_index.to(tl.int64) * CHANNELS + channels
        if IS_BACKWARD:
            values = tl.load(bin_pointers, mask=mask).to(tl.float32)
        else:
            values = tl.zeros((BLOCK,), tl.float32)
        for y in range(top, bottom + 1):
            y_weight = _compute_location_weight(y, y_start, y_step, y_samples, height)
            for x in range(left, right + 1):
                weight = y_weight * _compute_location_weight(x, x_start, x_step, x_samples, width)
                pointers = feature_map + ((image * height + y) * width + x) * CHANNELS + channels
                if IS_BACKWARD:
                    tl.atomic_add(pointers, weight * values, mask=mask, sem="relaxed")
                else:
                    values += weight * tl.load(pointers, mask=mask).to(tl.float32)
        if not IS_BACKWARD:
            tl.store(bin_pointers, values, mask=mask)
