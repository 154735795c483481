"""Group normalization and ReLU on channels-last features, with gradients.

PyTorch's CUDA kernel takes NCHW only, which costs two transposes per layer, and gives each group a
single thread block. Here each pass has three kernels: per-channel sums over chunks of locations,
their reduction per group, and an elementwise step.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

_CHUNK_SIZE = 256
_BLOCK_LOCATIONS, _BLOCK_CHANNELS = 32, 64


def group_norm(
    x: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float, relu: bool
) -> Tensor:
    """`F.group_norm` of `x` [N, C, H, W], then ReLU if `relu`. Channels-last, in `x`'s dtype."""
    x = x.contiguous(memory_format=torch.channels_last)
    return _GroupNorm.apply(x, weight, bias, num_groups, eps, relu)


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float, relu: bool
    ) -> Tensor:
        moments = x.new_empty(len(x), 2, x.shape[1], dtype=torch.float32)
        ctx.save_for_backward(x, weight, bias, moments)
        ctx.options = num_groups, eps, relu
        return _run_pass(x, weight, bias, moments, None, *ctx.options)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, moments = ctx.saved_tensors
        grad = grad.contiguous(memory_format=torch.channels_last)
        grad_x, grad_sums = _run_pass(x, weight, bias, moments, grad, *ctx.options)
        grad_bias, grad_weight = grad_sums[:, :2].sum(0).to(weight.dtype)
        return grad_x, grad_weight, grad_bias, None, None, None


def _run_pass(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    moments: Tensor,
    grad: Tensor | None,
    num_groups: int,
    eps: float,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    """The forward pass, or the backward pass if `grad` is given.

    Args:
        moments: [N, 2, C], the mean and inverse standard deviation of each channel's group. The
            forward pass writes them.

    Returns:
        The output or the gradient of `x`. For the backward pass, also [N, 4, C]: the gradients of
        the bias and the weight, and the group means of their products with the weight.
    """
    num_images, channels, height, width = x.shape
    num_locations, group_size = height * width, channels // num_groups
    num_chunks = triton.cdiv(num_locations, _CHUNK_SIZE)
    output, chunk_sums = torch.empty_like(x), moments.new_empty(num_images, num_chunks, 2, channels)
    grad_sums = moments.new_empty(num_images, 4, channels)
    inputs = x, x if grad is None else grad, weight, bias, moments
    options = {"CHANNELS": channels, "IS_BACKWARD": grad is not None}
    tiling = {"BLOCK_LOCATIONS": _BLOCK_LOCATIONS, "BLOCK_CHANNELS": _BLOCK_CHANNELS, "RELU": relu}
    grid = triton.cdiv(channels, _BLOCK_CHANNELS), num_images
    with torch.cuda.device_of(x):
        _sum_chunk_kernel[(num_chunks, *grid)](
            *inputs, chunk_sums, num_locations, CHUNK_SIZE=_CHUNK_SIZE, **options, **tiling
        )
        _reduce_group_kernel[(num_groups, num_images)](
            *(x, weight, moments, chunk_sums, grad_sums, num_locations, num_chunks, eps),
            GROUP_SIZE=group_size,
            BLOCK_CHANNELS=triton.next_power_of_2(group_size),
            BLOCK_CHUNKS=32,
            **options,
        )
        _elementwise_kernel[(triton.cdiv(num_locations, _BLOCK_LOCATIONS), *grid)](
            *inputs, grad_sums, output, num_locations, **options, **tiling
        )
    return output, grad_sums


@triton.jit
def _load_channels(pointer: tl.tensor, channels: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + channels, mask=channels < CHANNELS, other=0.0).to(tl.float32)


@triton.jit
def _load_affine(
    weight: tl.tensor,
    bias: tl.tensor,
    moments: tl.tensor,
    image: tl.tensor,
    channels: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Per channel: the mean, the inverse standard deviation, the weight and the bias."""
    return (
        _load_channels(moments + image * 2 * CHANNELS, channels, CHANNELS),
        _load_channels(moments + (image * 2 + 1) * CHANNELS, channels, CHANNELS),
        _load_channels(weight, channels, CHANNELS),
        _load_channels(bias, channels, CHANNELS),
    )


@triton.jit(do_not_specialize=["num_locations"])
def _sum_chunk_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    moments: tl.tensor,
    chunk_sums: tl.tensor,
    num_locations: tl.tensor,
    CHUNK_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
    BLOCK_LOCATIONS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    chunk, image = tl.program_id(0), tl.program_id(2).to(tl.int64)
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    if IS_BACKWARD:
        mean, inverse_std, scale, shift = _load_affine(
            weight, bias, moments, image, channels, CHANNELS
        )
    else:
        # Sums about the first location's value avoid cancellation when the mean is large.
        origin = _load_channels(x + image * num_locations * CHANNELS, channels, CHANNELS)
    first_sums = tl.zeros((BLOCK_LOCATIONS, BLOCK_CHANNELS), tl.float32)
    second_sums = tl.zeros((BLOCK_LOCATIONS, BLOCK_CHANNELS), tl.float32)
    for start in tl.static_range(0, CHUNK_SIZE, BLOCK_LOCATIONS):
        locations = chunk * CHUNK_SIZE + start + tl.arange(0, BLOCK_LOCATIONS)[:, None]
        offsets = (image * num_locations + locations) * CHANNELS + channels
        mask = (locations < num_locations) & (channels < CHANNELS)
        values = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
        if IS_BACKWARD:
            factors = (values - mean) * inverse_std
            terms = tl.load(grad + offsets, mask=mask, other=0.0).to(tl.float32)
            if RELU:
                terms = tl.where(factors * scale + shift <= 0, 0.0, terms)
        else:
            terms = tl.where(mask, values - origin, 0.0)
            factors = terms
        first_sums += terms
        second_sums += terms * factors
    pointers = chunk_sums + (image * tl.num_programs(0) + chunk) * 2 * CHANNELS + channels
    tl.store(pointers, tl.sum(first_sums, 0, keep_dims=True), mask=channels < CHANNELS)
    tl.store(pointers + CHANNELS, tl.sum(second_sums, 0, keep_dims=True), mask=channels < CHANNELS)


@triton.jit(do_not_specialize=["num_locations", "num_chunks"])
def _reduce_group_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    moments: tl.tensor,
    chunk_sums: tl.tensor,
    grad_sums: tl.tensor,
    num_locations: tl.tensor,
    num_chunks: tl.tensor,
    eps: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    CHANNELS: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
) -> None:
    image = tl.program_id(1).to(tl.int64)
    in_group = tl.arange(0, BLOCK_CHANNELS) < GROUP_SIZE
    channels = tl.program_id(0) * GROUP_SIZE + tl.arange(0, BLOCK_CHANNELS)
    first_sums = tl.zeros((BLOCK_CHANNELS,), tl.float32)
    second_sums = tl.zeros((BLOCK_CHANNELS,), tl.float32)
    for start in range(0, num_chunks, BLOCK_CHUNKS):
        chunks = start + tl.arange(0, BLOCK_CHUNKS)[:, None]
        pointers = chunk_sums + (image * num_chunks + chunks) * 2 * CHANNELS + channels[None, :]
        mask = (chunks < num_chunks) & in_group[None, :]
        first_sums += tl.sum(tl.load(pointers, mask=mask, other=0.0), 0)
        second_sums += tl.sum(tl.load(pointers + CHANNELS, mask=mask, other=0.0), 0)
    if IS_BACKWARD:
        scale = tl.load(weight + channels, mask=in_group, other=0.0) / (num_locations * GROUP_SIZE)
        outputs = grad_sums + image * 4 * CHANNELS + channels
        tl.store(outputs, first_sums, mask=in_group)
        tl.store(outputs + CHANNELS, second_sums, mask=in_group)
        tl.store(outputs + 2 * CHANNELS, tl.sum(scale * first_sums), mask=in_group)
        tl.store(outputs + 3 * CHANNELS, tl.sum(scale * second_sums), mask=in_group)
    else:
        origin = tl.load(x + image * num_locations * CHANNELS + channels, mask=in_group, other=0.0)
        offsets = first_sums / num_locations
        mean = tl.sum(origin + offsets) / GROUP_SIZE
        deviations = tl.where(in_group, origin + offsets - mean, 0.0)
        variances = second_sums / num_locations - offsets * offsets + deviations * deviations
        inverse_std = tl.rsqrt(tl.maximum(tl.sum(variances) / GROUP_SIZE, 0.0) + eps)
        outputs = moments + image * 2 * CHANNELS + channels
        tl.store(outputs, mean, mask=in_group)
        tl.store(outputs + CHANNELS, inverse_std, mask=in_group)


@triton.jit(do_not_specialize=["num_locations"])
def _elementwise_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    moments: tl.tensor,
    grad_sums: tl.tensor,
    output: tl.tensor,
    num_locations: tl.tensor,
    CHANNELS: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
    BLOCK_LOCATIONS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    image = tl.program_id(2).to(tl.int64)
    locations = tl.program_id(0) * BLOCK_LOCATIONS + tl.arange(0, BLOCK_LOCATIONS)[:, None]
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    offsets = (image * num_locations + locations) * CHANNELS + channels
    mask = (locations < num_locations) & (channels < CHANNELS)
    mean, inverse_std, scale, shift = _load_affine(weight, bias, moments, image, channels, CHANNELS)
    normalized = (tl.load(x + offsets, mask=mask).to(tl.float32) - mean) * inverse_std
    activations = normalized * scale + shift
    values = tl.load(grad + offsets, mask=mask).to(tl.float32) if IS_BACKWARD else activations
    if RELU:
        # Unlike `tl.maximum`, this passes NaN on, which the trainer must see to skip the step.
        values = tl.where(activations <= 0, 0.0, values)
    if IS_BACKWARD:
        first_mean = _load_channels(grad_sums + (image * 4 + 2) * CHANNELS, channels, CHANNELS)
        second_mean = _load_channels(grad_sums + (image * 4 + 3) * CHANNELS, channels, CHANNELS)
        values = (values * scale - first_mean - normalized * second_mean) * inverse_std
    tl.store(output + offsets, values, mask=mask)
