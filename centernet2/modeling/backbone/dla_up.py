"""DLA's upsampling networks, built from iterative deep aggregation (IDA) of its levels."""

from collections.abc import Callable, Sequence

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec, get_norm
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn

from centernet2.errors import ConfigError
from centernet2.modeling.backbone.dla import DLA, LEVEL_CHANNELS
from centernet2.modeling.layers import DeformableConv2d, FusedSequential
from centernet2.modeling.parameter_usage import freeze_unused_parameters
from centernet2.modeling.prepare import prepare_module

NodeBuilder = Callable[[int, int, str], nn.Module]
_IMAGENET_CLASSES = 1000


class DeformableNode(DeformableConv2d):
    """A 3x3 modulated deformable convolution, a norm and a ReLU."""

    def __init__(self, in_channels: int, out_channels: int, norm: str) -> None:
        super().__init__(in_channels, out_channels)
        self.actf = nn.ModuleList([get_norm(norm, out_channels)])
        for parameter in self.offset.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x, norm=self.actf[0], relu=True)


def _build_pointwise_node(in_channels: int, out_channels: int, norm: str) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, 1, bias=False)
    layers = FusedSequential(conv, get_norm(norm, out_channels), nn.ReLU(inplace=True))
    return FusedSequential.from_named_layers(conv=layers)


_NODE_BUILDERS: dict[str, NodeBuilder] = {"conv": _build_pointwise_node, "dcn": DeformableNode}


class IDAUp(nn.Module):
    """Projects and upsamples each level to the first one, and adds it to the running result."""

    def __init__(
        self, channels: Sequence[int], factors: Sequence[int], build_node: NodeBuilder, norm: str
    ) -> None:
        """
        Args:
            channels: of each input level, finest first. Every output has `channels[0]`.
            factors: the stride of each later level, relative to the first.
            build_node: builds a layer from (input channels, output channels, `norm`).
        """
        super().__init__()
        out_channels = channels[0]
        for step, (in_channels, factor) in enumerate(zip(channels[1:], factors, strict=True), 1):
            self.add_module(f"proj_{step}", build_node(in_channels, out_channels, norm))
            self.add_module(f"up_{step}", _build_bilinear_upsampler(out_channels, factor))
            self.add_module(f"node_{step}", build_node(out_channels, out_channels, norm))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        outputs = [features[0]]
        for step, coarse in enumerate(features[1:], 1):
            project, up, node = (self.get_submodule(f"{n}_{step}") for n in ("proj", "up", "node"))
            outputs.append(node(up(project(coarse)).add_(outputs[-1])))
        return outputs


def _build_bilinear_upsampler(channels: int, factor: int) -> nn.Module:
    layer = nn.ConvTranspose2d(
        channels, channels, 2 * factor, factor, padding=factor // 2, groups=channels, bias=False
    )
    kernel_1d = 1 - (torch.arange(2 * factor) + 0.5 - factor).abs() / factor
    with torch.no_grad():
        layer.weight.copy_(kernel_1d.outer(kernel_1d))
    return layer


class IDAStack(nn.Module):
    """Aggregates the last two levels, then the last three, and so on. Preserves their shapes."""

    def add_stages(self, channels: Sequence[int], build_node: NodeBuilder, norm: str) -> None:
        for index, level in enumerate(reversed(range(len(channels) - 1))):
            coarser = [channels[level + 1]] * (index + 1)
            stage = IDAUp([channels[level], *coarser], [2] * len(coarser), build_node, norm)
            self.add_module(f"ida_{index}", stage)

    def aggregate_levels(self, features: Sequence[Tensor]) -> list[Tensor]:
        stage_outputs, outputs = [features[-1]], [features[-1]]
        for index, finer in enumerate(reversed(features[:-1])):
            stage_outputs = self.get_submodule(f"ida_{index}")([finer, *stage_outputs])
            outputs.append(stage_outputs[-1])
        return outputs[::-1]


class DLAUp(Backbone):
    """DLA with deformable upsampling, as in "Objects as Points"."""

    def __init__(
        self,
        base: DLA,
        *,
        norm: str = "BN",
        use_dla_up: bool = True,
        multi_scale: bool = False,
        out_features: Sequence[str] = ("dla2",),
    ) -> None:
        """
        Args:
            base: the bottom-up network.
            norm: a name for Detectron2's `get_norm`.
            use_dla_up: aggregate the coarser levels into each of `dla2` to `dla4`.
            multi_scale: keep `dla2` to `dla5` separate, instead of merging them into `dla2`.
            out_features: the names of the outputs.
        """
        super().__init__()
        self.base, channels = base, LEVEL_CHANNELS[2:]
        # The official checkpoints contain the ImageNet classifier.
        self.base.fc = nn.Conv2d(channels[-1], _IMAGENET_CLASSES, 1).requires_grad_(False)
        self.dla_up = IDAStack() if use_dla_up else None
        if self.dla_up is not None:
            self.dla_up.add_stages(channels, DeformableNode, norm)
        self.ida_up = None if multi_scale else IDAUp(channels[:3], (2, 4), DeformableNode, norm)
        self._levels = [f"dla{level}" for level in range(2, 6)]
        available = self._levels if multi_scale else self._levels[:1]
        if not set(out_features) <= set(available):
            raise ConfigError(f"MODEL.DLA.OUT_FEATURES must be in {available}, not {out_features}.")
        self._out_features = list(out_features)
        self._out_feature_strides = base._out_feature_strides
        self._out_feature_channels = base._out_feature_channels
        if multi_scale or not use_dla_up:
            freeze_unused_parameters(self, out_features)
        prepare_module(self)

    @property
    def size_divisibility(self) -> int:
        return self.base.size_divisibility

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        base_features = self.base(x)
        features = [base_features[name] for name in self._levels]
        if self.dla_up is not None:
            features = self.dla_up.aggregate_levels(features)
        if self.ida_up is not None:
            features[0] = self.ida_up(features[:3])[-1]
        return {name: features[self._levels.index(name)] for name in self._out_features}


class DLAUpPyramid(Backbone, IDAStack):
    """Outputs `dlaup3` for `dla3`, and so on, with the same shapes."""

    def __init__(
        self,
        bottom_up: DLA,
        *,
        in_features: Sequence[str] = ("dla3", "dla4", "dla5"),
        node_type: str = "conv",
        norm: str = "BN",
    ) -> None:
        """
        Args:
            bottom_up: the network that the pyramid is built on.
            in_features: the names of consecutive outputs of `bottom_up`, finest first.
            node_type: "conv" for 1x1 convolutions, or "dcn" for 3x3 deformable ones.
            norm: a name for Detectron2's `get_norm`.
        """
        super().__init__()
        if node_type not in _NODE_BUILDERS:
            raise ConfigError(f"MODEL.DLA.DLAUP_NODE must be 'conv' or 'dcn', not '{node_type}'.")
        self.bottom_up, self.in_features = bottom_up, in_features
        shapes = {n.replace("dla", "dlaup"): bottom_up.output_shape()[n] for n in in_features}
        self._out_features = list(shapes)
        self._out_feature_strides = {name: shape.stride for name, shape in shapes.items()}
        self._out_feature_channels = {name: shape.channels for name, shape in shapes.items()}
        self.add_stages([*self._out_feature_channels.values()], _NODE_BUILDERS[node_type], norm)
        prepare_module(self)

    @property
    def size_divisibility(self) -> int:
        return self.bottom_up.size_divisibility

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        features = self.bottom_up(x)
        outputs = self.aggregate_levels([features[name] for name in self.in_features])
        return dict(zip(self._out_features, outputs, strict=True))


@BACKBONE_REGISTRY.register()
def build_dla_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> DLAUp:
    dla_cfg = cfg.MODEL.DLA
    return DLAUp(
        DLA(cfg),
        norm=dla_cfg.NORM,
        use_dla_up=dla_cfg.USE_DLA_UP,
        multi_scale=dla_cfg.MS_OUTPUT,
        out_features=dla_cfg.OUT_FEATURES,
    )


@BACKBONE_REGISTRY.register()
def build_dlaup_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> DLAUpPyramid:
    dla_cfg = cfg.MODEL.DLA
    in_features, node_type = dla_cfg.DLAUP_IN_FEATURES, dla_cfg.DLAUP_NODE
    return DLAUpPyramid(DLA(cfg), in_features=in_features, node_type=node_type, norm=dla_cfg.NORM)
