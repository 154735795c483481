"""Builders of Detectron2's FPN on each bottom-up network: `p35` ends at P5, `p67` adds P6, P7."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelP6P7

from centernet2.modeling.backbone.dla import DLA
from centernet2.modeling.backbone.dla_up import build_dla_backbone
from centernet2.modeling.backbone.res2net import build_res2net_backbone
from centernet2.modeling.backbone.swin import build_swintransformer_backbone
from centernet2.modeling.backbone.timm_features import build_timm_backbone
from centernet2.modeling.backbone.vit import build_vit_backbone
from centernet2.modeling.prepare import prepare_module


def build_fpn(cfg: CfgNode, bottom_up: Backbone, p6_input: str | None) -> FPN:
    """Build the pyramid that `MODEL.FPN` describes on `bottom_up`.

    Args:
        p6_input: the input of P6, "p5" or an output of `bottom_up`; None omits P6 and P7.
    """
    fpn_cfg, shapes = cfg.MODEL.FPN, bottom_up.output_shape()
    out_channels = fpn_cfg.OUT_CHANNELS
    top_channels = shapes[p6_input].channels if p6_input in shapes else out_channels
    pyramid = FPN(
        bottom_up=bottom_up,
        in_features=fpn_cfg.IN_FEATURES,
        out_channels=out_channels,
        norm=fpn_cfg.NORM,
        top_block=LastLevelP6P7(top_channels, out_channels, p6_input) if p6_input else None,
        fuse_type=fpn_cfg.FUSE_TYPE,
    )
    return prepare_module(pyramid)


@BACKBONE_REGISTRY.register()
def build_p67_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_fpn(cfg, build_resnet_backbone(cfg, input_shape), p6_input="p5")


@BACKBONE_REGISTRY.register()
def build_p35_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_fpn(cfg, build_resnet_backbone(cfg, input_shape), p6_input=None)


@BACKBONE_REGISTRY.register()
def build_p67_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_fpn(cfg, build_timm_backbone(cfg, input_shape), p6_input="p5")


@BACKBONE_REGISTRY.register()
def build_p35_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_fpn(cfg, build_timm_backbone(cfg, input_shape), p6_input=None)


@BACKBONE_REGISTRY.register()
def build_p67_vit_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_fpn(cfg, build_vit_backbone(cfg, input_shape), p6_input="p5")


@BACKBONE_REGISTRY.register()
def build_p35_vit_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_fpn(cfg, build_vit_backbone(cfg, input_shape), p6_input=None)


@BACKBONE_REGISTRY.register()
def build_swintransformer_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_fpn(cfg, build_swintransformer_backbone(cfg, input_shape), p6_input="p5")


@BACKBONE_REGISTRY.register()
def build_p67_res2net_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_fpn(cfg, build_res2net_backbone(cfg, input_shape), p6_input="p5")


@BACKBONE_REGISTRY.register()
def build_dla_fpn3_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_fpn(cfg, DLA(cfg), p6_input=None)


@BACKBONE_REGISTRY.register()
def build_dla_fpn5_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_fpn(cfg, DLA(cfg), p6_input="dla5")


@BACKBONE_REGISTRY.register()
def build_retinanet_dla_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_fpn(cfg, build_dla_backbone(cfg, input_shape), p6_input="dla5")
