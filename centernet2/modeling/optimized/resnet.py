"""Detectron2's ResNet modules, using the fused operations of `OptimizedConv2d`."""

from typing import Any

from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling.backbone.resnet import (
    BasicBlock,
    BasicStem,
    BottleneckBlock,
    DeformBottleneckBlock,
    ResNet,
    ResNetBlockBase,
)
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.modeling.layers.deformable import apply_deform_conv


class OptimizedStem(BasicStem):
    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(self.conv1(x, relu=True), kernel_size=3, stride=2, padding=1)


class OptimizedBasicBlock(BasicBlock):
    def forward(self, x: Tensor, reuse_input: bool = False) -> Tensor:
        return self.conv2(self.conv1(x, relu=True), _get_residual(self, x, reuse_input), relu=True)


class OptimizedBottleneckBlock(BottleneckBlock):
    def forward(self, x: Tensor, reuse_input: bool = False) -> Tensor:
        out = self.conv2(self.conv1(x, relu=True), relu=True)
        return self.conv3(out, _get_residual(self, x, reuse_input), relu=True)

    def forward_subsampled_output(self, x: Tensor) -> Tensor:
        """Return `self(x)[..., ::2, ::2]`, for a block of stride 1."""
        out = self.conv2(self.conv1(x, relu=True), relu=True, stride=2)
        return self.conv3(out, x[..., ::2, ::2].clone(), relu=True)

    def forward_subsampled_input(self, x: Tensor) -> Tensor:
        """Return `self(y)` given `x = y[..., ::2, ::2]`, for a block with stride 2 in `conv1`."""
        out = self.conv2(self.conv1(x, relu=True, stride=1), relu=True)
        return self.conv3(out, self.shortcut(x, stride=1), relu=True)


class OptimizedDeformBlock(DeformBottleneckBlock):
    def forward(self, x: Tensor, reuse_input: bool = False) -> Tensor:
        out = self.conv1(x, relu=True)
        out = apply_deform_conv(self.conv2, out, self.conv2_offset(out), relu=True)
        return self.conv3(out, _get_residual(self, x, reuse_input), relu=True)


class OptimizedStage(nn.Sequential):
    """Lets each block overwrite the previous block's output, unless a hook may reference it."""

    def forward(
        self, x: Tensor, is_subsampled: bool = False, subsample_output: bool = False
    ) -> Tensor:
        """The flags mean that `x`, and the output, contain only the even rows and columns."""
        has_hooks = _has_hooks(*self)
        blocks: list[Any] = list(self)
        for index, block in enumerate(blocks):
            if is_subsampled and index == 0:
                x = block.forward_subsampled_input(x)
            elif subsample_output and index == len(self) - 1:
                x = block.forward_subsampled_output(x)
            else:
                x = block(x, reuse_input=index > 0 and not has_hooks)
        return x


class OptimizedResNet(ResNet):
    """Skips a stage's odd output rows and columns if the next stage does not read them."""

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        x, subsample_output = self.stem(x), False
        outputs = {"stem": x} if "stem" in self._out_features else {}
        stages = zip(self.stage_names, self.stages, [*self.stages[1:], None], strict=False)
        for name, stage, next_stage in stages:
            is_subsampled = subsample_output
            subsample_output = name not in self._out_features and _can_subsample(stage, next_stage)
            flags = is_subsampled, subsample_output
            x = stage(x, *flags) if is_subsampled or subsample_output else stage(x)
            if name in self._out_features:
                outputs[name] = x
        return outputs


def _can_subsample(stage: Any, next_stage: Any) -> bool:
    if not (type(stage) is type(next_stage) is OptimizedStage and len(stage) > 1):
        return False
    last, first = stage[-1], next_stage[0]
    return (
        type(last) is type(first) is OptimizedBottleneckBlock
        and first.conv1.stride == (2, 2)
        and first.shortcut is not None
        and last.shortcut is None
        and last.stride == 1
        # Other norms would take their statistics from fewer locations.
        and isinstance(last.conv2.norm, FrozenBatchNorm2d)
        and not _has_hooks(stage, next_stage, *last.modules(), *first.modules())
    )


def _has_hooks(*modules: nn.Module) -> bool:
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def _get_residual(block: ResNetBlockBase, x: Tensor, reuse_input: bool) -> Tensor:
    """Return the block's shortcut, as a tensor that its last convolution may overwrite."""
    if block.shortcut is not None:
        return block.shortcut(x)
    return x if reuse_input else x.clone()
