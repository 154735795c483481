"""Deformable convolution on any device.

Importing this module makes Detectron2's ResNet blocks build `DeformConv`, with the same tensor
names as Detectron2's layers, which require its CUDA extension.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

from centernet2 import patches
from centernet2.modeling.layers.conv import OptimizedConv2d
from centernet2.modeling.layers.folding import get_folded_parameters
from centernet2.ops.kernels.convolution import add_and_activate
from centernet2.ops.kernels.deform_conv import sample_deformed_inputs
from centernet2.ops.kernels.sparse import flatten_nhwc, unflatten_nchw
from centernet2.ops.onednn import ConvParams, can_use_cpu_kernels


class DeformConv(OptimizedConv2d):
    """Deformable convolution v1 or v2. Takes `Conv2d`'s arguments and `deformable_groups` (G)."""

    def __init__(self, *args: Any, deformable_groups: int = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.deformable_groups = deformable_groups
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        offsets: Tensor,
        mask: Tensor | None = None,
        relu: bool = False,
        norm: nn.Module | None = None,
    ) -> Tensor:
        """Convolve `x` [N, C, H, W] with T displaced kernel taps, and return [N, C', H', W'].

        Args:
            offsets: [N, 2GT, H', W'], as for torchvision's `deform_conv2d`.
            mask: [N, GT, H', W'], the modulation mask, or None.
            relu, norm: as for `OptimizedConv2d.forward`.
        """

        def convolve(frozen_norm: nn.Module | None, residual: Tensor | None, relu: bool) -> Tensor:
            conv_params = ConvParams(self.stride, self.padding, self.dilation, self.groups)
            if self.deformable_groups == 1 and can_use_cpu_kernels(x):
                args = ConvParams(groups=self.groups), frozen_norm, None, relu
                samples = sample_deformed_inputs(x, offsets, mask, self.kernel_size, conv_params)
                chunks = [
                    flatten_nhwc(self._convolve(taps, *args, flatten_kernel=True))
                    for taps in samples
                ]
                return unflatten_nchw(torch.cat(chunks), len(x), *offsets.shape[2:])
            # torchvision has no bfloat16 kernel.
            with torch.autocast(x.device.type, enabled=False):
                weight, bias, modulation_mask = (
                    None if tensor is None else tensor.float()
                    for tensor in (*get_folded_parameters(self, frozen_norm), mask)
                )
                y = deform_conv2d(
                    x.float(), offsets.float(), weight, bias, *conv_params[:3], modulation_mask
                )
            return add_and_activate(y, None, relu)

        return self._apply_fused(convolve, norm, None, relu)


def apply_deform_conv(
    conv: DeformConv, x: Tensor, offset_and_mask: Tensor, **kwargs: Any
) -> Tensor:
    """Apply a 3x3 `conv` with G deformable groups to `x` [N, C, H, W]; return [N, C', H', W'].

    Args:
        offset_and_mask: [N, 18G, H', W'] offsets, followed by 9G mask logits if modulated.
        kwargs: `relu` and `norm`, passed to `conv`.
    """
    offsets, logits = offset_and_mask.tensor_split([18 * conv.deformable_groups], dim=1)
    return conv(x, offsets, logits.sigmoid() if logits.shape[1] else None, **kwargs)


class DeformableConv2d(nn.Module):
    """A 3x3 modulated deformable convolution that predicts its offsets and mask from its input."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.offset = nn.Conv2d(in_channels, 27, 3, padding=1)
        self.conv = DeformConv(in_channels, out_channels, 3, padding=1)

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        return apply_deform_conv(self.conv, x, self.offset(x), **kwargs)


patches.replace_deform_conv(DeformConv)
