"""DLA-34 (Yu et al., 2018). The attribute names are those of the official checkpoints."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import get_norm
from detectron2.modeling import Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.errors import ConfigError, WeightsError
from centernet2.modeling.layers import FusedSequential
from centernet2.modeling.layers.conv import OptimizedConv2d
from centernet2.modeling.prepare import prepare_module
from centernet2.patches import import_timm
from centernet2.utils.logging import logger

LEVEL_CHANNELS = (16, 32, 64, 128, 256, 512)
_TIMM_NAME = "dla34.in1k"


class DLA(Backbone):
    """Outputs `dla0` to `dla5`, at strides 1 to 32.

    Attributes:
        needs_pretrained_weights: whether to download the ImageNet weights when training starts.
            Loading any weights clears it.
    """

    @configurable
    def __init__(self, *, norm: str = "BN", pretrained: bool = True) -> None:
        """
        Args:
            norm: a name for Detectron2's `get_norm`.
            pretrained: start training from the ImageNet weights, unless others are loaded first.
        """
        super().__init__()
        self.base_layer = _build_conv_block(3, 16, 7, 1, norm)
        self.level0 = _build_conv_block(16, 16, 3, 1, norm)
        self.level1 = _build_conv_block(16, 32, 3, 2, norm)
        self.level2 = Tree(32, 64, 2, norm)
        self.level3 = DoubleTree(64, 128, norm)
        self.level4 = DoubleTree(128, 256, norm)
        self.level5 = Tree(256, 512, 2, norm, concatenates_input=True)
        self._out_features = [f"dla{level}" for level in range(len(LEVEL_CHANNELS))]
        self._out_feature_strides = {name: 1 << i for i, name in enumerate(self._out_features)}
        self._out_feature_channels = dict(zip(self._out_features, LEVEL_CHANNELS, strict=True))
        self.needs_pretrained_weights = pretrained
        prepare_module(self)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        dla_cfg = cfg.MODEL.DLA
        if dla_cfg.NUM_LAYERS != 34 or not dla_cfg.NORM:
            raise ConfigError(
                "MODEL.DLA requires NUM_LAYERS 34 and a non-empty NORM, not "
                f"{dla_cfg.NUM_LAYERS} and '{dla_cfg.NORM}'."
            )
        return {"norm": dla_cfg.NORM, "pretrained": dla_cfg.PRETRAINED}

    @property
    def size_divisibility(self) -> int:
        return 32

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        if self.training:
            self.fetch_weights()
        x, features = self.base_layer(x), {}
        for level, name in enumerate(self._out_features):
            x = features[name] = self.get_submodule(f"level{level}")(x)
        return features

    def fetch_weights(self) -> None:
        """Download and load the ImageNet weights if `needs_pretrained_weights` is set."""
        if not self.needs_pretrained_weights:
            return
        timm = import_timm()  # Deferred: importing timm takes a second.

        logger.info("Downloading DLA-34's ImageNet weights.")
        try:
            weights = timm.create_model(_TIMM_NAME, pretrained=True).state_dict()
        except Exception as error:  # The hub client and timm raise many unrelated types.
            raise WeightsError(
                f"Cannot get DLA-34's ImageNet weights, timm/{_TIMM_NAME}: {error}\nConnect to "
                "huggingface.co once; or set MODEL.WEIGHTS to dla34-ba72cf86.pth, which "
                "github.com/ucbdrive/dla links to; or train from scratch with MODEL.DLA.PRETRAINED "
                "False."
            ) from error
        self.load_state_dict(weights, strict=False)

    def _load_from_state_dict(self, weights: dict[str, Tensor], prefix: str, *args: Any) -> None:
        self.needs_pretrained_weights &= f"{prefix}base_layer.0.weight" not in weights
        super()._load_from_state_dict(weights, prefix, *args)


class BasicBlock(nn.Module):
    """A residual block whose shortcut is computed by the caller."""

    def __init__(self, in_channels: int, channels: int, stride: int, norm: str) -> None:
        super().__init__()
        self.conv1, self.bn1 = (
            _build_conv(in_channels, channels, 3, stride),
            get_norm(norm, channels),
        )
        self.conv2, self.bn2 = _build_conv(channels, channels, 3), get_norm(norm, channels)

    def forward(self, x: Tensor, shortcut: Tensor) -> Tensor:
        """The result may overwrite `shortcut` in place."""
        y = self.conv1(x, relu=True, norm=self.bn1)
        return self.conv2(y, shortcut, relu=True, norm=self.bn2)


class Tree(nn.Module):
    """Two blocks, and a root that aggregates their outputs.

    The root also concatenates the pooled input if `concatenates_input`, or else the
    `extra_features` given to `forward`, which have `extra_channels` channels in total.
    """

    def __init__(
        self,
        in_channels: int,
        channels: int,
        stride: int,
        norm: str,
        concatenates_input: bool = False,
        extra_channels: int = 0,
    ) -> None:
        super().__init__()
        self.stride, self.concatenates_input = stride, concatenates_input
        self.tree1 = BasicBlock(in_channels, channels, stride, norm)
        self.tree2 = BasicBlock(channels, channels, 1, norm)
        root_channels = 2 * channels + extra_channels + in_channels * concatenates_input
        self.root = FusedSequential.from_named_layers(
            conv=_build_conv(root_channels, channels, 1),
            bn=get_norm(norm, channels),
            relu=nn.ReLU(inplace=True),
        )
        self.project = (
            _build_projection(in_channels, channels, norm) if in_channels != channels else None
        )

    def forward(self, x: Tensor, extra_features: Sequence[Tensor] = ()) -> Tensor:
        pooled = F.max_pool2d(x, self.stride) if self.stride > 1 else x
        first = self.tree1(x, pooled.clone() if self.project is None else self.project(pooled))
        second = self.tree2(first, first.clone())
        earlier = [pooled] if self.concatenates_input else extra_features
        return self.root(torch.cat([second, first, *earlier], 1))


class DoubleTree(nn.Module):
    """A tree of depth 2, with stride 2."""

    def __init__(self, in_channels: int, channels: int, norm: str) -> None:
        super().__init__()
        self.tree1 = Tree(in_channels, channels, 2, norm)
        self.tree2 = Tree(channels, channels, 1, norm, extra_channels=in_channels + channels)
        # The official checkpoints contain this layer, which does not affect the output.
        self.project = _build_projection(in_channels, channels, norm).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        first = self.tree1(x)
        return self.tree2(first, (F.max_pool2d(x, 2), first))


def _build_conv(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> OptimizedConv2d:
    return OptimizedConv2d(
        in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False
    )


def _build_conv_block(
    in_channels: int, channels: int, kernel_size: int, stride: int, norm: str
) -> FusedSequential:
    conv = _build_conv(in_channels, channels, kernel_size, stride)
    return FusedSequential(conv, get_norm(norm, channels), nn.ReLU(inplace=True))


def _build_projection(in_channels: int, channels: int, norm: str) -> FusedSequential:
    return FusedSequential(_build_conv(in_channels, channels, 1), get_norm(norm, channels))
