"""Res2Net (Gao et al., 2019) with a deep stem. The attribute names are the official ones."""

from collections.abc import Sequence

import torch
from detectron2.config import CfgNode
from detectron2.layers import CNNBlockBase, ShapeSpec, get_norm
from detectron2.modeling import BACKBONE_REGISTRY, ResNet
from fvcore.nn.weight_init import c2_msra_fill
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.errors import ConfigError
from centernet2.modeling.layers import FusedSequential, build_conv_norm
from centernet2.modeling.layers.conv import OptimizedConv2d
from centernet2.modeling.layers.deformable import DeformConv, apply_deform_conv
from centernet2.modeling.prepare import prepare_module

_BLOCKS_BY_DEPTH = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
_NUM_SPLITS = 4
_STEM_WIDTH = 32


class DeepStem(CNNBlockBase):
    """Three 3x3 convolutions and max pooling, with a total stride of 4."""

    def __init__(self, in_channels: int, out_channels: int, norm: str) -> None:
        super().__init__(in_channels, out_channels, stride=4)
        self.conv1 = FusedSequential(
            _build_conv3x3(in_channels, _STEM_WIDTH, stride=2),
            get_norm(norm, _STEM_WIDTH),
            nn.ReLU(inplace=True),
            _build_conv3x3(_STEM_WIDTH, _STEM_WIDTH),
            get_norm(norm, _STEM_WIDTH),
            nn.ReLU(inplace=True),
            _build_conv3x3(_STEM_WIDTH, out_channels),
        )
        self.bn1 = get_norm(norm, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1[-1](self.conv1[:-1](x), relu=True, norm=self.bn1)
        return F.max_pool2d(x, kernel_size=3, stride=2, padding=1)


class Res2NetBlock(CNNBlockBase):
    """A bottleneck with four channel splits, three of which pass through chained 3x3 convs."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        split_width: int,
        stride: int,
        stride_in_1x1: bool,
        norm: str,
        offset_channels: int,
    ) -> None:
        """
        Args:
            split_width: channels of each split.
            stride_in_1x1: apply `stride` in the first 1x1 convolution, not in the 3x3 ones.
            offset_channels: 27 for modulated deformable convolutions, 18 for unmodulated ones,
                and 0 for regular convolutions.
        """
        super().__init__(in_channels, out_channels, stride)
        self.shortcut = None
        if in_channels != out_channels:
            self.shortcut = nn.Sequential(
                nn.AvgPool2d(stride, ceil_mode=True, count_include_pad=False),
                build_conv_norm(in_channels, out_channels, 1, norm, relu=False),
            )
        stride_1x1, stride_3x3 = (stride, 1) if stride_in_1x1 else (1, stride)
        self.conv1 = build_conv_norm(in_channels, _NUM_SPLITS * split_width, 1, norm, stride_1x1)
        chain, conv_class = (
            range(_NUM_SPLITS - 1),
            DeformConv if offset_channels else OptimizedConv2d,
        )
        self.convs = nn.ModuleList(
            _build_conv3x3(split_width, split_width, stride_3x3, conv_class) for _ in chain
        )
        self.bns = nn.ModuleList(get_norm(norm, split_width) for _ in chain)
        self.conv3 = build_conv_norm(_NUM_SPLITS * split_width, out_channels, 1, norm, relu=False)
        has_pool = self.shortcut is not None and not stride_in_1x1
        self.pool = nn.AvgPool2d(3, stride_3x3, padding=1) if has_pool else nn.Identity()
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                c2_msra_fill(layer)
        self.conv2_offsets = nn.ModuleList(
            _build_conv3x3(split_width, offset_channels, stride_3x3)
            for _ in chain
            if offset_channels
        )
        for weight in self.conv2_offsets.parameters():
            nn.init.zeros_(weight)

    def forward(self, x: Tensor) -> Tensor:
        *splits, last = self.conv1(x).chunk(_NUM_SPLITS, dim=1)
        outputs: list[Tensor] = []
        for index, split in enumerate(splits):
            # A stage's first block does not chain, since its splits may change size.
            y = split + outputs[-1] if index and self.shortcut is None else split
            y = y.contiguous(memory_format=torch.channels_last)
            conv, kwargs = self.convs[index], {"relu": True, "norm": self.bns[index]}
            if isinstance(conv, DeformConv):
                outputs.append(apply_deform_conv(conv, y, self.conv2_offsets[index](y), **kwargs))
            else:
                outputs.append(conv(y, **kwargs))
        shortcut = x.clone() if self.shortcut is None else self.shortcut(x)
        return self.conv3(torch.cat([*outputs, self.pool(last)], dim=1), shortcut, relu=True)


def _build_conv3x3(
    in_channels: int,
    out_channels: int,
    stride: int = 1,
    conv_class: type[OptimizedConv2d] = OptimizedConv2d,
) -> OptimizedConv2d:
    conv = conv_class(in_channels, out_channels, 3, stride, padding=1, bias=False)
    c2_msra_fill(conv)
    return conv


def build_res2net(
    *,
    depth: int = 101,
    split_width: int = 26,
    out_features: Sequence[str] = ("res3", "res4", "res5"),
    deform_on_per_stage: Sequence[bool] = (False, False, False, False),
    deform_modulated: bool = True,
    stride_in_1x1: bool = True,
    norm: str = "FrozenBN",
    freeze_at: int = 2,
    in_channels: int = 3,
    stem_out_channels: int = 64,
    res2_out_channels: int = 256,
) -> ResNet:
    """Build Res2Net as a Detectron2 `ResNet`; by default the official Res2Net-101 without DCN.

    Args:
        depth: 50, 101 or 152.
        split_width: channels of each split in res2; doubled in each later stage.
        out_features: the names of the outputs, from "res2" to "res5".
        deform_on_per_stage: for res2 to res5, whether the 3x3 convolutions are deformable.
        deform_modulated: whether deformable convolutions also predict a modulation mask.
        stride_in_1x1: downsample in a block's first 1x1 convolution, not in its 3x3 ones.
        norm: a name for Detectron2's `get_norm`.
        freeze_at: 1 freezes the stem, 2 also res2, and so on.
        in_channels, stem_out_channels, res2_out_channels: of the image, the stem and res2.
    """
    if depth not in _BLOCKS_BY_DEPTH:
        raise ConfigError(f"MODEL.RESNETS.DEPTH must be 50, 101 or 152 for Res2Net, not {depth}.")
    stages: list[list[CNNBlockBase]] = []
    for index, num_blocks in enumerate(_BLOCKS_BY_DEPTH[depth]):
        stage = ResNet.make_stage(
            Res2NetBlock,
            num_blocks,
            in_channels=stages[-1][-1].out_channels if stages else stem_out_channels,
            out_channels=res2_out_channels << index,
            split_width=split_width << index,
            stride_per_block=[2 if index else 1] + [1] * (num_blocks - 1),
            stride_in_1x1=stride_in_1x1,
            norm=norm,
            offset_channels=(27 if deform_modulated else 18) if deform_on_per_stage[index] else 0,
        )
        stages.append(stage)
    stem = DeepStem(in_channels, stem_out_channels, norm)
    return prepare_module(ResNet(stem, stages, out_features=out_features, freeze_at=freeze_at))


@BACKBONE_REGISTRY.register()
def build_res2net_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ResNet:
    resnet_cfg = cfg.MODEL.RESNETS
    for key in ("NUM_GROUPS", "DEFORM_NUM_GROUPS", "RES5_DILATION"):
        if resnet_cfg[key] != 1:
            raise ConfigError(f"MODEL.RESNETS.{key} must be 1 for Res2Net, not {resnet_cfg[key]}.")
    return build_res2net(
        depth=resnet_cfg.DEPTH,
        split_width=resnet_cfg.WIDTH_PER_GROUP,
        out_features=resnet_cfg.OUT_FEATURES,
        deform_on_per_stage=resnet_cfg.DEFORM_ON_PER_STAGE,
        deform_modulated=resnet_cfg.DEFORM_MODULATED,
        stride_in_1x1=resnet_cfg.STRIDE_IN_1X1,
        norm=resnet_cfg.NORM,
        freeze_at=cfg.MODEL.BACKBONE.FREEZE_AT,
        in_channels=input_shape.channels,
        stem_out_channels=resnet_cfg.STEM_OUT_CHANNELS,
        res2_out_channels=resnet_cfg.RES2_OUT_CHANNELS,
    )
