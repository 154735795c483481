"""A convolution layer that fuses normalization, a residual sum and ReLU."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d, get_norm
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.modeling.layers.folding import fold_batch_norm, get_folded_parameters
from centernet2.modeling.layers.group_norm import OptimizedGroupNorm
from centernet2.ops.checksum import compute_fingerprint
from centernet2.ops.kernels.convolution import PrepackedConv2d, add_and_activate, conv2d
from centernet2.ops.onednn import ConvParams, can_use_cpu_kernels

_FUSED_NORMS = (FrozenBatchNorm2d, nn.BatchNorm2d, nn.SyncBatchNorm, OptimizedGroupNorm)


class OptimizedConv2d(Conv2d):
    """Detectron2's `Conv2d`, with frozen batch norm folded in and packed CPU weights cached.

    The parameters are never modified, so checkpoints and optimizers see a regular layer.
    """

    _weight_cache: tuple[object, PrepackedConv2d] | None = None

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        relu: bool = False,
        norm: nn.Module | None = None,
        stride: int | None = None,
    ) -> Tensor:
        """Apply the convolution, norm and activation, then add `residual`, then apply ReLU.

        Args:
            x: [N, C, H, W].
            residual: [N, C', H', W']. Without gradients, it may be overwritten with the result.
            relu: whether to apply the final ReLU.
            norm: used instead of `self.norm`, where checkpoints store the norm as a sibling.
            stride: used instead of `self.stride`.

        Returns:
            [N, C', H', W'].
        """
        strides = self.stride if stride is None else (stride, stride)
        conv_params = ConvParams(
            tuple(strides), tuple(self.padding), tuple(self.dilation), self.groups
        )
        return self._apply_fused(
            lambda *fused_args: self._convolve(x, conv_params, *fused_args), norm, residual, relu
        )

    def train(self, mode: bool = True) -> "OptimizedConv2d":
        if mode != self.training:
            self._weight_cache = None
        return super().train(mode)

    def _apply_fused(
        self,
        convolve: Callable[[nn.Module | None, Tensor | None, bool], Tensor],
        norm: nn.Module | None,
        residual: Tensor | None,
        relu: bool,
    ) -> Tensor:
        """Call `convolve(norm, residual, relu)` with the fusable steps, then apply the others."""
        norm = self.norm if norm is None else norm
        frozen_norm = norm if _is_frozen(norm) else None
        if norm is frozen_norm and self.activation is None:
            return convolve(norm, residual, relu)
        if norm is frozen_norm and self.activation is F.relu and residual is None:
            return convolve(norm, None, True)
        y = convolve(frozen_norm, None, False)
        is_relu = self.activation is F.relu or (relu and self.activation is None)
        if type(norm) is OptimizedGroupNorm and is_relu and residual is None:
            return norm(y, relu=True)
        if norm is not None and frozen_norm is None:
            y = norm(y)
        if self.activation is not None:
            y = self.activation(y)
        return add_and_activate(y, residual, relu)

    def _convolve(
        self,
        x: Tensor,
        conv_params: ConvParams,
        norm: Any,
        residual: Tensor | None,
        relu: bool,
        flatten_kernel: bool = False,
    ) -> Tensor:
        if not can_use_cpu_kernels(x):
            return conv2d(x, *get_folded_parameters(self, norm), conv_params, residual, relu)
        kernel = self.weight.flatten(2)[..., None] if flatten_kernel else self.weight
        sources = [tensor for tensor in (self.weight, self.bias) if tensor is not None]
        if norm is not None:
            sources += [norm.weight, norm.bias, norm.running_mean, norm.running_var]
        needs_gradient = torch.is_grad_enabled() and any(
            tensor is not None and tensor.requires_grad for tensor in (x, residual, *sources)
        )
        if needs_gradient:
            return conv2d(x, *fold_batch_norm(kernel, self.bias, norm), conv_params, residual, relu)
        cache_key = conv_params, compute_fingerprint(*sources)
        with torch.no_grad():
            if self._weight_cache is None or self._weight_cache[0] != cache_key:
                prepacked = PrepackedConv2d(*fold_batch_norm(kernel, self.bias, norm), conv_params)
                self._weight_cache = cache_key, prepacked
            return self._weight_cache[1](
                x, lambda: fold_batch_norm(kernel, self.bias, norm)[0], residual, relu
            )


def _is_frozen(norm: nn.Module | None) -> bool:
    if isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm):
        return not norm.training and norm.affine and norm.track_running_stats
    return isinstance(norm, FrozenBatchNorm2d)


class FusedSequential(nn.Sequential):
    """An `nn.Sequential` that fuses each `OptimizedConv2d` with a following norm and ReLU."""

    @classmethod
    def from_named_layers(cls, **layers: nn.Module) -> "FusedSequential":
        """Return a sequence of `layers`, whose keywords become the submodule names."""
        return cls(OrderedDict(layers))

    def forward(self, x: Tensor) -> Tensor:
        pending = list(self)[::-1]

        def pop_if(layer_types: Any) -> nn.Module | None:
            return pending.pop() if pending and isinstance(pending[-1], layer_types) else None

        while pending:
            layer = pending.pop()
            if type(layer) is OptimizedConv2d:
                x = layer(x, norm=pop_if(_FUSED_NORMS), relu=pop_if(nn.ReLU) is not None)
            else:
                x = layer(x)
        return x


def build_conv_norm(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    norm: str,
    stride: int = 1,
    relu: bool = True,
) -> OptimizedConv2d:
    """Build a convolution with a padding of `kernel_size // 2`.

    Args:
        in_channels, out_channels, kernel_size, stride: as for `nn.Conv2d`.
        norm: a name for Detectron2's `get_norm`. If empty, the layer has a bias instead.
        relu: whether the layer ends with ReLU.
    """
    return OptimizedConv2d(
        in_channels,
        out_channels,
        kernel_size,
        stride=stride,
        padding=kernel_size // 2,
        bias=not norm,
        norm=get_norm(norm, out_channels),
        activation=F.relu if relu else None,
    )
