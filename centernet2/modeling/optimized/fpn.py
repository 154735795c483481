"""Detectron2's FPN, with each top-down sum fused into the lateral convolution."""

from detectron2.modeling import FPN
from torch import Tensor
from torch.nn import functional as F


class OptimizedFPN(FPN):
    """For the fuse type "sum" and `OptimizedConv2d` laterals."""

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        bottom_up_features, merged = self.bottom_up(x), None
        levels: list[Tensor] = []
        stages = zip(self.in_features[::-1], self.lateral_convs, self.output_convs, strict=True)
        for name, lateral_conv, output_conv in stages:
            top_down = None if merged is None else F.interpolate(merged, scale_factor=2.0)
            merged = lateral_conv(bottom_up_features[name], top_down)
            levels.insert(0, output_conv(merged))
        if self.top_block is not None:
            sources = dict(zip(self._out_features, levels, strict=False)) | bottom_up_features
            levels += self.top_block(sources[self.top_block.in_feature])
        return dict(zip(self._out_features, levels, strict=True))
