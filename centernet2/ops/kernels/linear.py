"""A fully connected layer on oneDNN.

PyTorch sends float32 matrix products to MKL, which uses AVX-512 on Intel processors only.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from centernet2.ops import onednn

_MIN_PACKED_ROWS = 128


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear(x, weight, bias)`, with gradients; on oneDNN if `x` is a CPU matrix."""
    if x.dim() != 2 or not onednn.can_use_cpu_kernels(x):
        return F.linear(x, weight, bias)
    if torch.is_grad_enabled() or len(x) >= len(weight):
        return _Linear.apply(x, weight, bias)
    # oneDNN repacks its second operand, so that is the smaller one. A cached packed weight would
    # save little time, and double the memory of the largest layers.
    x = x.contiguous()
    packed = onednn.pack_matrix(x, len(weight)) if len(x) >= _MIN_PACKED_ROWS else x
    y = onednn.linear(weight, packed).T.contiguous()
    return y if bias is None else y.add_(bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            onednn.linear(grad, weight.T) if needs_x else None,
            onednn.linear(grad.T, x.T) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )
