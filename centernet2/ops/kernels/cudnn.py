"""cuDNN's convolution with the bias, the residual sum and ReLU in one kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from centernet2.ops.modes import uses_gpu_kernels
from centernet2.ops.onednn import ConvParams


def can_use_fused_conv(x: Tensor, weight: Tensor, params: ConvParams) -> bool:
    """Whether `conv2d_relu` supports these operands. A compiler does its own fusing."""
    if not x.is_cuda or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return (
        _get_compute_dtype(x) in (torch.float32, torch.float16)
        and params.groups == 1
        and not (weight.shape[0] % 8 or weight.shape[1] % 8)
        and x.numel() > 0
        and torch.backends.cudnn.enabled
        and uses_gpu_kernels()
    )


def conv2d_relu(
    x: Tensor, weight: Tensor, bias: Tensor | None, params: ConvParams, residual: Tensor | None
) -> Tensor:
    """`relu(conv2d(x, weight, bias) + residual)`, with gradients and in autocast's dtype."""
    dtype = _get_compute_dtype(x)
    if bias is not None and bias.data_ptr() % 16:
        bias = bias.clone()  # cuDNN's fast engines need the alignment, and a slice may lack it.
    operands = (None if item is None else item.to(dtype) for item in (x, weight, bias, residual))
    return _ConvReLU.apply(*operands, params)


def _get_compute_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else x.dtype


class _ConvReLU(torch.autograd.Function):
    """PyTorch defines no gradients for the fused operators."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        params: ConvParams,
    ) -> Tensor:
        if residual is None:
            y = torch.cudnn_convolution_relu(x, weight, bias, *params)
        else:
            y = torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *params)
        ctx.save_for_backward(x, weight, y)
        ctx.params = params
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        grad = torch.ops.aten.threshold_backward(grad, y, 0)
        *window, groups = ctx.params
        grads = torch.ops.aten.convolution_backward(
            grad, x, weight, [len(weight)], *window, False, [0, 0], groups, ctx.needs_input_grad[:3]
        )
        is_needed = ctx.needs_input_grad
        return *(item if is_needed[i] else None for i, item in enumerate((*grads, grad))), None
