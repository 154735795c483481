"""Fully connected layers on oneDNN."""

from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from torch import Tensor, nn

from centernet2.ops.kernels.linear import linear
from centernet2.ops.static_shapes import map_valid_rows


class OptimizedLinear(nn.Linear):
    """An `nn.Linear` that runs on oneDNN on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class OptimizedBoxHead(FastRCNNConvFCHead):
    """Skips the padding rows of static shapes."""

    def forward(self, x: Tensor) -> Tensor:
        return map_valid_rows(super().forward, x)
