"""Folding frozen batch norm into convolutions, and caching the result."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from detectron2.layers import FrozenBatchNorm2d
from torch import Tensor, nn

from centernet2.ops.checksum import compute_checksum, get_version
from centernet2.ops.host_sync import should_avoid_host_sync
from centernet2.ops.kernels.convolution import WeightAndBias, cast_for_inference
from centernet2.ops.modes import get_mode, override_mode

_NORM_TENSOR_NAMES = ("weight", "bias", "running_mean", "running_var")


def fold_batch_norm(weight: Tensor, bias: Tensor | None, norm: Any) -> WeightAndBias:
    """Return the weight and bias of a convolution that is equivalent to one followed by `norm`.

    Args:
        weight: [C', C, kH, kW].
        bias: [C'] or None.
        norm: a batch norm that uses its running statistics, or None.
    """
    if norm is None:
        return weight, bias
    precomputed = (get_mode("frozen_norms") or {}).get(id(norm))
    scale, shift = precomputed or _compute_affine(
        norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps
    )
    return weight * scale, shift if bias is None else shift + bias * scale.flatten()


def _compute_affine(
    weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return a batch norm's scale [C, 1, 1, 1] and shift [C]."""
    scale = weight * (variance + eps).rsqrt()
    return scale.view(-1, 1, 1, 1), bias - mean * scale


def get_folded_parameters(conv: Any, norm: Any) -> WeightAndBias:
    """Return `fold_batch_norm` of `conv` and `norm`; cached inside `FoldedWeights.activate`."""
    cache = get_mode("folded_weights")
    if cache is None:
        return fold_batch_norm(conv.weight, conv.bias, norm)
    if id(conv) not in cache:
        cache[id(conv)] = cast_for_inference(*fold_batch_norm(conv.weight, conv.bias, norm))
    return cache[id(conv)]


def _get_checked_view(tensor: Tensor) -> Tensor:
    """Return all of a CPU `tensor`; on a GPU 8 elements, to avoid a kernel launch per layer."""
    count = min(tensor.numel(), 8)
    stride = tensor.numel() // max(count, 1)
    return tensor if tensor.is_cpu else tensor.as_strided((count,), (stride,))


class FoldedWeights:
    """A cache of the folded convolution parameters of a whole `model`."""

    def __init__(self, model: nn.Module) -> None:
        tables = ((module._parameters, module._buffers) for module in model.modules())
        self._tables: list[Any] = [table for pair in tables for table in pair if table]
        self._cache: dict[int, WeightAndBias] = {}
        self._versions: list[tuple[int, int]] = []
        self._checked_views: list[Tensor] = []
        self._checksum = b""

    def invalidate_if_stale(self) -> bool:
        """Clear the cache if a parameter or buffer has changed, and return whether one has."""
        tensors = [item for table in self._tables for item in table.values() if item is not None]
        versions = list(map(get_version, tensors))
        if has_changed := versions != self._versions:
            self._versions = versions
            self._checked_views = [
                _get_checked_view(item.detach()) for item in tensors if item.is_floating_point()
            ]
        checksum = compute_checksum(self._checked_views)
        if has_changed := has_changed or checksum != self._checksum:
            self._checksum = checksum
            self._cache.clear()
        return has_changed

    def activate(self) -> AbstractContextManager[None]:
        """Return a context in which this thread uses the cache. It does not support gradients."""
        return override_mode("folded_weights", self._cache)


class FrozenNorms:
    """Computes the scale and shift of all of a `model`'s frozen norms in a few GPU kernels."""

    def __init__(self, model: nn.Module) -> None:
        norms: list[Any] = [
            module for module in model.modules() if type(module) is FrozenBatchNorm2d
        ]
        self._norms = [
            norm
            for norm in norms
            if norm.eps == norms[0].eps and should_avoid_host_sync(norm.weight)
        ]
        self._channels = [len(norm.weight) for norm in self._norms]

    def activate(self) -> AbstractContextManager[None]:
        """Return a context in which this thread uses them. The norms must not change inside it."""
        if not self._norms:
            return nullcontext()
        weight, bias, mean, variance = (
            torch.cat([norm._buffers[name] for norm in self._norms]) for name in _NORM_TENSOR_NAMES
        )
        scales, shifts = _compute_affine(weight, bias, mean, variance, self._norms[0].eps)
        affines = zip(scales.split(self._channels), shifts.split(self._channels), strict=True)
        return override_mode("frozen_norms", dict(zip(map(id, self._norms), affines, strict=True)))
