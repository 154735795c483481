"""The convolutional towers and output layers of CenterNet, shared by all pyramid levels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from detectron2.layers import get_norm
from torch import Tensor, nn

from centernet2.modeling.layers import DeformableConv2d, FusedSequential

_INITIAL_DISTANCE = 8.0


@dataclass(frozen=True)
class Grid:
    """The (height, width) and the stride of each level."""

    shapes: Sequence[tuple[int, int]]
    strides: Sequence[int]

    @property
    def level_sizes(self) -> list[int]:
        """The number of locations of each level."""
        return [height * width for height, width in self.shapes]


@dataclass(frozen=True)
class DenseOutputs:
    """The head's float32 predictions.

    Attributes:
        class_logits: [N, G, K], if the head has a class branch.
        agnostic_logits: [N, G, 1], if it has a class-agnostic heatmap.
        distances: [N, G, 4].
    """

    class_logits: Tensor | None
    agnostic_logits: Tensor | None
    distances: Tensor
    grid: Grid

    @property
    def main_logits(self) -> Tensor:
        """The logits that boxes are decoded from: per class if available, else class-agnostic."""
        logits = self.agnostic_logits if self.class_logits is None else self.class_logits
        assert logits is not None
        return logits


class CenterNetHead(nn.Module):
    """A shared tower that feeds a class tower and a box tower, with their output layers."""

    def __init__(
        self,
        *,
        in_channels: int,
        strides: Sequence[int],
        num_classes: int | None,
        agnostic_heatmap: bool = False,
        num_shared_convs: int = 0,
        num_cls_convs: int = 4,
        num_box_convs: int = 4,
        norm: str = "GN",
        deformable: bool = False,
        prior_prob: float = 0.01,
    ) -> None:
        """
        Args:
            in_channels: of every level, and of the towers.
            strides: of the levels, in pixels.
            num_classes: K, or None for no class branch.
            agnostic_heatmap: also predict a class-agnostic heatmap from the box tower.
            num_shared_convs, num_cls_convs, num_box_convs: the depth of each tower.
            norm: a name for Detectron2's `get_norm`, or "" for no normalization.
            deformable: make the last convolution of each tower deformable.
            prior_prob: the initial value of the heatmaps.
        """
        super().__init__()
        self.strides = tuple(strides)

        # The attribute names are those of the official checkpoints.
        tower_args = in_channels, norm, deformable
        self.share_tower = _build_tower(num_shared_convs, *tower_args)
        self.cls_tower = _build_tower(num_cls_convs if num_classes else 0, *tower_args)
        self.bbox_tower = _build_tower(num_box_convs, *tower_args)
        self.bbox_pred = _build_conv3x3(in_channels, 4, _INITIAL_DISTANCE)
        self.scales = nn.ModuleList(_Scale() for _ in strides)
        prior_logit = math.log(prior_prob / (1 - prior_prob))
        self.agn_hm = _build_conv3x3(in_channels, 1, prior_logit) if agnostic_heatmap else None
        self.cls_logits = (
            _build_conv3x3(in_channels, num_classes, prior_logit) if num_classes else None
        )

    def forward(self, features: Sequence[Tensor]) -> DenseOutputs:
        """Return the predictions for `features`, one [N, C, H, W] tensor per level."""
        class_logits, agnostic_logits, distances = [], [], []
        for level, scale in zip(features, self.scales, strict=True):
            shared = self.share_tower(level)
            box_features = self.bbox_tower(shared)
            distances.append(scale(self.bbox_pred(box_features)).relu())
            if self.agn_hm is not None:
                agnostic_logits.append(self.agn_hm(box_features))
            if self.cls_logits is not None:
                class_logits.append(self.cls_logits(self.cls_tower(shared)))
        return DenseOutputs(
            class_logits=concat_levels(class_logits) if class_logits else None,
            agnostic_logits=concat_levels(agnostic_logits) if agnostic_logits else None,
            distances=concat_levels(distances),
            grid=Grid([(level.shape[2], level.shape[3]) for level in features], self.strides),
        )


def concat_levels(levels: Sequence[Tensor]) -> Tensor:
    """Concatenate one [N, C, H, W] tensor per level into float32 [N, G, C]."""
    return torch.cat([level.flatten(2).transpose(1, 2) for level in levels], dim=1).float()


class _Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale


def _build_tower(num_convs: int, in_channels: int, norm: str, deformable: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for index in range(num_convs):
        if deformable and index == num_convs - 1:
            layers.append(layer := DeformableConv2d(in_channels, in_channels))
            _initialize_conv(layer.offset, 0.0)
        else:
            layers.append(_build_conv3x3(in_channels, in_channels, 0.0))
        if norm == "GN" and in_channels % 32:
            layers.append(nn.GroupNorm(25, in_channels))
        elif norm:
            layers.append(get_norm(norm, in_channels))
        layers.append(nn.ReLU(inplace=True))
    return FusedSequential(*layers)


def _build_conv3x3(in_channels: int, out_channels: int, bias: float) -> nn.Conv2d:
    return _initialize_conv(nn.Conv2d(in_channels, out_channels, 3, padding=1), bias)


def _initialize_conv(conv: nn.Conv2d, bias: float) -> nn.Conv2d:
    assert conv.bias is not None
    nn.init.normal_(conv.weight, std=0.01)
    nn.init.constant_(conv.bias, bias)
    return conv
