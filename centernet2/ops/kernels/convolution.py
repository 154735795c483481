"""Fused convolution, residual sum and ReLU, dispatched to the fastest applicable kernel."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from centernet2.ops import onednn
from centernet2.ops.kernels import cudnn, winograd
from centernet2.ops.onednn import ConvParams

WeightAndBias = tuple[Tensor, Tensor | None]


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_params: ConvParams,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """`onednn.conv2d` for any device, with gradients. `residual` is not modified."""
    # Compilers and export runtimes choose their own memory format.
    if not torch.compiler.is_compiling():
        x = x.contiguous(memory_format=torch.channels_last)
    if onednn.can_use_cpu_kernels(x) and winograd.is_faster(
        x.shape, weight.shape, conv_params, is_cached=False
    ):
        y = winograd.conv2d(x, weight, bias)
    elif relu and cudnn.can_use_fused_conv(x, weight, conv_params):
        return cudnn.conv2d_relu(x, weight, bias, conv_params, residual)
    else:
        y = F.conv2d(x, weight, bias, *conv_params)
    return add_and_activate(y, residual, relu)


def cast_for_inference(weight: Tensor, bias: Tensor | None) -> WeightAndBias:
    """Return detached `weight` and `bias` in the dtype and memory format that `conv2d` uses."""
    device = weight.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    layout = torch.contiguous_format if device == "cpu" else torch.channels_last
    weight = weight.detach().to(dtype).contiguous(memory_format=layout)
    return weight, None if bias is None else bias.detach().to(dtype)


def add_and_activate(y: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """Add `residual`, if any, to `y` and apply ReLU if `relu`, both in place. Return `y`."""
    if residual is not None:
        y += residual
    return y.relu_() if relu else y


class PrepackedConv2d:
    """`conv2d` with constant weights and no gradients, for `onednn.can_use_cpu_kernels` inputs.

    The weights are packed lazily, so a layer stores them only for the kernels that it uses.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, conv_params: ConvParams) -> None:
        self._weight_shape, self._conv_params = weight.shape, conv_params
        self._bias = None if bias is None else bias.detach()
        self._direct = onednn.PackedWeightCache(weight.shape, conv_params)
        self._winograd: winograd.PrepackedKernel | None = None

    def __call__(
        self, x: Tensor, make_weight: Callable[[], Tensor], residual: Tensor | None, relu: bool
    ) -> Tensor:
        """As `onednn.conv2d`. `make_weight` returns the unpacked weight on a cache miss."""
        x = x.contiguous(memory_format=torch.channels_last)
        if not winograd.is_faster(x.shape, self._weight_shape, self._conv_params, is_cached=True):
            packed = self._direct.get_packed_weight(x, make_weight)
            return onednn.conv2d(x, packed, self._bias, self._conv_params, residual, relu)
        self._winograd = self._winograd or winograd.PrepackedKernel(self._weight_shape, self._bias)
        if residual is None:
            return self._winograd(x, make_weight, relu)
        return add_and_activate(self._winograd(x, make_weight), residual, relu)
