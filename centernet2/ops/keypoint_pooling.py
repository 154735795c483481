"""Cumulative maxima, the basis of corner pooling and center pooling."""

from typing import Any

import torch
from torch import Tensor

from centernet2.ops.onednn import can_use_cpu_kernels


def compute_cumulative_max(features: Tensor, dim: int, reverse: bool) -> Tensor:
    """Compute the cumulative maximum along one axis.

    Args:
        features: [N, C, H, W].
        dim: the axis to scan.
        reverse: scan from the last index to the first.

    Returns:
        A tensor of the same shape.
    """
    if can_use_cpu_kernels(features):
        return _CumulativeMax.apply(features, dim, reverse)
    if reverse:
        return features.flip(dim).cummax(dim).values.flip(dim)
    return features.cummax(dim).values


class _CumulativeMax(torch.autograd.Function):
    """Vectorized over a whole row or column; the CPU's `cummax` processes one element at a time."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, dim: int, reverse: bool) -> Tensor:
        pooled = features.clone()
        lines = _unbind(pooled, dim, reverse)
        for index in range(1, len(lines)):
            torch.maximum(lines[index], lines[index - 1], out=lines[index])
        ctx.save_for_backward(features, pooled)
        ctx.direction = dim, reverse
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        """Where a maximum was propagated from the previous line, pass its gradient to that line."""
        features, pooled = ctx.saved_tensors
        propagated = (pooled - features).sign_()
        grad_input = torch.empty_like(features).copy_(grad)
        lines, masks = (_unbind(tensor, *ctx.direction) for tensor in (grad_input, propagated))
        for index in range(len(lines) - 1, 0, -1):
            lines[index - 1].addcmul_(lines[index], masks[index])
        return grad_input.addcmul_(grad_input, propagated, value=-1), None, None


def _unbind(features: Tensor, dim: int, reverse: bool) -> tuple[Tensor, ...]:
    return features.unbind(dim)[:: -1 if reverse else 1]
