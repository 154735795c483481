"""The bidirectional feature pyramid network (Tan et al., 2020), in the two official variants.

Both run the same graph. They differ in the pooling kernel, in which nodes share a lateral
projection, and in their tensor names.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec, get_norm
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, build_resnet_backbone
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.errors import ConfigError
from centernet2.modeling.backbone.dla import DLA
from centernet2.modeling.backbone.res2net import build_res2net_backbone
from centernet2.modeling.layers import FusedSequential
from centernet2.modeling.layers.conv import OptimizedConv2d
from centernet2.modeling.prepare import prepare_module

_INPUT_STRIDES = [8, 16, 32]
_EPSILON = 1e-4


class Node(NamedTuple):
    """A fusion node.

    Attributes:
        level: the pyramid level of its output, 0 for the finest.
        sources: indices of its input features. The cell's inputs come first, then the nodes.
    """

    level: int
    sources: tuple[int, ...]


def build_graph(num_levels: int) -> list[Node]:
    """Return the nodes of one cell: the top-down path, then the bottom-up path."""
    nodes: list[Node] = []
    level_features = [[level] for level in range(num_levels)]
    top_down = [(level, level + 1) for level in range(num_levels - 2, -1, -1)]
    bottom_up = [(level, level - 1) for level in range(1, num_levels)]
    for level, neighbor in top_down + bottom_up:
        nodes.append(Node(level, (*level_features[level], level_features[neighbor][-1])))
        level_features[level].append(num_levels + len(nodes) - 1)
    return nodes


@dataclass(frozen=True)
class BiFPNVariant:
    """The layers of a variant, and their module paths in its official checkpoints.

    Attributes:
        bottom_up, extra_level, cells: paths within the `BiFPN`.
        weights, projection, output: path templates within a cell. Projections with the same path
            are one layer.
        pool_size: kernel size of the max pooling that downsamples by 2.
        nests_norms: whether a norm is a submodule of its convolution. Lateral projections then
            also have a bias, and convolutions are never separable.
    """

    bottom_up: str
    extra_level: str
    cells: str
    weights: str
    projection: str
    output: str
    pool_size: int
    nests_norms: bool

    def downsample(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, self.pool_size, stride=2, padding=(self.pool_size - 1) // 2)

    def build_conv(
        self,
        in_channels: int,
        kernel_size: int,
        is_lateral: bool = False,
        *,
        out_channels: int,
        norm: str,
        separable: bool,
    ) -> nn.Module:
        """Return a convolution that preserves the spatial size, followed by `norm`."""
        norm_layer = get_norm(norm, out_channels)
        bias = norm_layer is None or (is_lateral and self.nests_norms)
        args = in_channels, out_channels, kernel_size, 1, kernel_size // 2
        if self.nests_norms:
            return OptimizedConv2d(*args, bias=bias, norm=norm_layer)
        if separable and kernel_size > 1:
            layers = {
                "conv_dw": nn.Conv2d(*args, groups=in_channels, bias=False),
                "conv_pw": nn.Conv2d(out_channels, out_channels, 1, bias=bias),
            }
        else:
            layers = {"conv": nn.Conv2d(*args, bias=bias)}
        return FusedSequential.from_named_layers(
            **layers, **({} if norm_layer is None else {"bn": norm_layer})
        )


EFFICIENTDET = BiFPNVariant(
    bottom_up="bottom_up",
    extra_level="resample.3.conv",
    cells="cell",
    weights="fnode.{index}.combine.edge_weights",
    projection="fnode.{index}.combine.resample.{source}.conv",
    output="fnode.{index}.after_combine.conv",
    pool_size=2,
    nests_norms=False,
)
FCOS = BiFPNVariant(
    bottom_up="bottom_up.backbone",
    extra_level="bottom_up.{prefix}6.reduction",
    cells="repeated_bifpn",
    weights="weights_f{level}_{sources}",
    projection="lateral_{source}_f{level}",
    output="outputs_f{level}_{sources}",
    pool_size=3,
    nests_norms=True,
)


class _NodePaths(NamedTuple):
    """Paths within a cell. A source that already has `out_channels` has no projection."""

    weights: str
    projections: list[str | None]
    output: str


class BiFPNCell(nn.Module):
    """One top-down and one bottom-up pass. Maps a list of feature maps, finest first, to a list."""

    def __init__(
        self,
        variant: BiFPNVariant,
        in_channels: Sequence[int],
        out_channels: int,
        build_conv: Callable[..., nn.Module],
    ) -> None:
        super().__init__()
        self.variant, self.nodes, self.paths = variant, build_graph(len(in_channels)), []
        self.levels = [*range(len(in_channels)), *(node.level for node in self.nodes)]
        for index, (level, sources) in enumerate(self.nodes):
            names = {"index": index, "level": level, "sources": "_".join(map(str, sources))}
            paths = _NodePaths(variant.weights.format(**names), [], variant.output.format(**names))
            _set_by_path(self, paths.weights, nn.Parameter(torch.ones(len(sources))))
            for source in sources:
                path = None
                if source < len(in_channels) and in_channels[source] != out_channels:
                    path = variant.projection.format(source=source, **names)
                    _set_by_path(self, path, build_conv(in_channels[source], 1, is_lateral=True))
                paths.projections.append(path)
            _set_by_path(self, paths.output, build_conv(out_channels, 3))
            self.paths.append(paths)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        features, projected = list(inputs), {}
        for node, paths in zip(self.nodes, self.paths, strict=True):
            sources = []
            for source, path in zip(node.sources, paths.projections, strict=True):
                if path is not None and path not in projected:
                    projected[path] = self.get_submodule(path)(features[source])
                x = features[source] if path is None else projected[path]
                sources.append(self._resample(x, self.levels[source], node.level))
            fused = _fuse_features(sources, self.get_parameter(paths.weights))
            features.append(self.get_submodule(paths.output)(fused))
        return list(dict(zip(self.levels, features, strict=True)).values())

    def _resample(self, x: Tensor, source_level: int, target_level: int) -> Tensor:
        if source_level > target_level:
            return F.interpolate(x, scale_factor=2.0)
        return self.variant.downsample(x) if source_level < target_level else x


def _fuse_features(features: Sequence[Tensor], weights: Tensor) -> Tensor:
    """Fast normalized fusion followed by SiLU, with one allocation for the result."""
    weights = weights.relu()
    weights = weights / (weights.sum() + _EPSILON)
    total = features[0] * weights[0]
    for x, weight in zip(features[1:], weights[1:], strict=True):
        total.addcmul_(x, weight)
    return F.silu(total, inplace=True)


def _set_by_path(root: nn.Module, path: str, value: Any) -> None:
    """Set the attribute at the dotted `path`, creating missing parents as empty modules."""
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(root, parent):
            root.add_module(parent, nn.Module())
        root = root.get_submodule(parent)
    setattr(root, name, value)


class BiFPN(Backbone):
    """Outputs `p3` to `p5`, or to `p7`."""

    def __init__(
        self,
        bottom_up: Backbone,
        in_features: Sequence[str],
        *,
        variant: BiFPNVariant = EFFICIENTDET,
        num_levels: int = 5,
        num_cells: int = 6,
        out_channels: int = 160,
        norm: str = "GN",
        separable_conv: bool = False,
    ) -> None:
        """
        Args:
            bottom_up: the network that the pyramid is built on.
            in_features: the names of its outputs at strides 8, 16 and 32.
            variant: `EFFICIENTDET` or `FCOS`.
            num_levels: 5, or for `FCOS` also 3.
            num_cells: number of repeated cells.
            out_channels: channels of every level.
            norm: a name for Detectron2's `get_norm`; empty for none.
            separable_conv: use depthwise separable 3x3 convolutions. `FCOS` ignores it.
        """
        super().__init__()
        shapes = bottom_up.output_shape()
        self.variant, self.in_features = variant, in_features
        if [name in shapes and shapes[name].stride for name in in_features] != _INPUT_STRIDES:
            raise ConfigError(
                f"A BiFPN requires MODEL.FPN.IN_FEATURES at strides {_INPUT_STRIDES}, not "
                f"{list(in_features)}. Available features: {list(shapes)}."
            )
        if num_cells < 1 or num_levels not in ((3, 5) if variant is FCOS else (5,)):
            raise ConfigError(
                "MODEL.BIFPN requires a positive NUM_BIFPN and NUM_LEVELS 5 (3 or 5 in the FCOS "
                f"variant), not {num_cells} and {num_levels}."
            )
        _set_by_path(self, variant.bottom_up, bottom_up)
        build_conv = partial(
            variant.build_conv, out_channels=out_channels, norm=norm, separable=separable_conv
        )
        in_channels = [shapes[name].channels for name in in_features]
        self.extra_level = None
        if num_levels > len(in_features):
            self.extra_level = variant.extra_level.format(prefix=in_features[-1][:-1])
            _set_by_path(self, self.extra_level, build_conv(in_channels[-1], 1))
        uniform = [out_channels] * num_levels
        cell_channels = [in_channels + uniform[len(in_channels) :]] + [uniform] * (num_cells - 1)
        cells = (BiFPNCell(variant, inputs, out_channels, build_conv) for inputs in cell_channels)
        _set_by_path(self, variant.cells, nn.Sequential(*cells))
        self._out_feature_strides = {f"p{3 + level}": 8 << level for level in range(num_levels)}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, out_channels)
        prepare_module(self)

    @property
    def size_divisibility(self) -> int:
        """128 with three levels too, as in the official models: padding affects GroupNorm."""
        return 128

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        bottom_up_features = self.get_submodule(self.variant.bottom_up)(x)
        features = [bottom_up_features[name] for name in self.in_features]
        if self.extra_level is not None:
            p6 = self.variant.downsample(self.get_submodule(self.extra_level)(features[-1]))
            features += [p6, self.variant.downsample(p6)]
        outputs = self.get_submodule(self.variant.cells)(features)
        return dict(zip(self._out_features, outputs, strict=True))


def _build_bifpn(cfg: CfgNode, bottom_up: Backbone, fcos_levels: int | None = None) -> BiFPN:
    """Build the FCOS variant with `fcos_levels` levels or, for None, the EfficientDet variant."""
    bifpn_cfg = cfg.MODEL.BIFPN
    return BiFPN(
        bottom_up,
        cfg.MODEL.FPN.IN_FEATURES,
        variant=FCOS if fcos_levels else EFFICIENTDET,
        num_levels=fcos_levels or bifpn_cfg.NUM_LEVELS,
        num_cells=bifpn_cfg.NUM_BIFPN,
        out_channels=bifpn_cfg.OUT_CHANNELS,
        norm=bifpn_cfg.NORM,
        separable_conv=bifpn_cfg.SEPARABLE_CONV,
    )


@BACKBONE_REGISTRY.register()
def build_resnet_bifpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> BiFPN:
    return _build_bifpn(cfg, build_resnet_backbone(cfg, input_shape))


@BACKBONE_REGISTRY.register()
def build_res2net_bifpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> BiFPN:
    return _build_bifpn(cfg, build_res2net_backbone(cfg, input_shape))


@BACKBONE_REGISTRY.register()
def build_p37_dla_bifpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> BiFPN:
    return _build_bifpn(cfg, DLA(cfg))


@BACKBONE_REGISTRY.register()
def build_fcos_resnet_bifpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> BiFPN:
    return _build_bifpn(cfg, build_resnet_backbone(cfg, input_shape), fcos_levels=5)


@BACKBONE_REGISTRY.register()
def build_p35_fcos_resnet_bifpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> BiFPN:
    return _build_bifpn(cfg, build_resnet_backbone(cfg, input_shape), fcos_levels=3)


@BACKBONE_REGISTRY.register()
def build_p37_fcos_dla_bifpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> BiFPN:
    return _build_bifpn(cfg, DLA(cfg), fcos_levels=5)


@BACKBONE_REGISTRY.register()
def build_p35_fcos_dla_bifpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> BiFPN:
    return _build_bifpn(cfg, DLA(cfg), fcos_levels=3)
