"""CornerNet's stacked hourglass network (Law and Deng, 2018), with outputs at stride 4."""

from collections.abc import Sequence
from functools import partial

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from detectron2.modeling.backbone.resnet import BasicBlock
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.errors import ConfigError
from centernet2.modeling.layers import build_conv_norm
from centernet2.modeling.prepare import prepare_module

_WIDTHS = (256, 256, 384, 384, 384, 512)
_STACKS_BY_DEPTH = {52: 1, 104: 2}
_STRIDE = 4


class HourglassLevel(nn.Module):
    """One recursion level: a full-resolution skip branch plus a half-resolution branch."""

    def __init__(self, widths: Sequence[int], norm: str) -> None:
        super().__init__()
        block = partial(_build_residual_block, norm=norm)
        outer, inner, *deeper = widths
        self.skip = nn.Sequential(block(outer, outer), block(outer, outer))
        self.down = nn.Sequential(block(outer, inner, stride=2), block(inner, inner))
        self.inner = (
            HourglassLevel(widths[1:], norm)
            if deeper
            else nn.Sequential(*(block(inner, inner) for _ in range(4)))
        )
        self.up = nn.Sequential(block(inner, inner), block(inner, outer))

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + F.interpolate(self.up(self.inner(self.down(x))), scale_factor=2.0)


class StackConnector(nn.Module):
    """Combines one stack's input and output into the next stack's input."""

    def __init__(self, width: int, norm: str) -> None:
        super().__init__()
        self.from_input = build_conv_norm(width, width, 1, norm, relu=False)
        self.from_output = build_conv_norm(width, width, 1, norm, relu=False)
        self.block = _build_residual_block(width, width, norm)

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        return self.block(self.from_output(output, self.from_input(x), relu=True))


class Hourglass(Backbone):
    """Outputs `stack1`, `stack2` and so on, so that each stack can be supervised.

    Attributes:
        size_offset: added to a multiple of `size_divisibility` to give the padded input size. The
            official models were trained on sizes such as 511.
    """

    size_offset = -1

    def __init__(self, *, depth: int = 52, norm: str = "BN", in_channels: int = 3) -> None:
        """
        Args:
            depth: 52 for one stack, or 104 for two.
            norm: a name for Detectron2's `get_norm`.
            in_channels: channels of the input image.
        """
        super().__init__()
        if depth not in _STACKS_BY_DEPTH:
            raise ConfigError(f"MODEL.HOURGLASS.DEPTH must be 52 or 104, not {depth}.")
        width, num_stacks = _WIDTHS[0], _STACKS_BY_DEPTH[depth]
        self.stem = nn.Sequential(
            build_conv_norm(in_channels, width // 2, 7, norm, stride=2),
            _build_residual_block(width // 2, width, norm, stride=2),
        )
        self.stacks = nn.ModuleList(HourglassLevel(_WIDTHS, norm) for _ in range(num_stacks))
        self.outputs = nn.ModuleList(
            build_conv_norm(width, width, 3, norm) for _ in range(num_stacks)
        )
        self.bridges = nn.ModuleList(StackConnector(width, norm) for _ in range(num_stacks - 1))
        self._out_features = [f"stack{number}" for number in range(1, num_stacks + 1)]
        self._out_feature_strides = dict.fromkeys(self._out_features, _STRIDE)
        self._out_feature_channels = dict.fromkeys(self._out_features, width)
        prepare_module(self)

    @property
    def size_divisibility(self) -> int:
        return _STRIDE << (len(_WIDTHS) - 1)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        x, features = self.stem(x), {}
        for index, name in enumerate(self._out_features):
            features[name] = self.outputs[index](self.stacks[index](x))
            if index < len(self.bridges):
                x = self.bridges[index](x, features[name])
        return features


def _build_residual_block(
    in_channels: int, out_channels: int, norm: str, stride: int = 1
) -> BasicBlock:
    block = BasicBlock(in_channels, out_channels, stride=stride, norm=norm)
    if stride > 1:
        # Detectron2's block has a shortcut only if the number of channels changes.
        block.shortcut = build_conv_norm(in_channels, out_channels, 1, norm, stride, relu=False)
    for conv in block.children():
        conv.reset_parameters()  # The official models use PyTorch's default initialization.
    return block


@BACKBONE_REGISTRY.register()
def build_hourglass_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Hourglass:
    depth, norm = cfg.MODEL.HOURGLASS.DEPTH, cfg.MODEL.HOURGLASS.NORM
    return Hourglass(depth=depth, norm=norm, in_channels=input_shape.channels)
