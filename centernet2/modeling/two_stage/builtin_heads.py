"""Adds class losses, score fusion and soft-NMS to Detectron2's built-in RoI heads.

Those heads would ignore the config keys, so importing this module makes `GeneralizedRCNN` call
`build_roi_heads` below. A config that sets none of the keys gets the unmodified heads.
"""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling import build_roi_heads as build_builtin_roi_heads
from detectron2.modeling.meta_arch import rcnn
from detectron2.modeling.roi_heads.fast_rcnn import FastRCNNOutputLayers
from torch import nn

from centernet2.config import get_unsupported_feature
from centernet2.errors import ConfigError
from centernet2.modeling.two_stage.box_predictor import BoxPredictor, disable_builtin_loss_flags
from centernet2.modeling.two_stage.roi_heads import CustomCascadeROIHeads, CustomROIHeads

ROI_HEADS_REPLACEMENTS = {
    "StandardROIHeads": CustomROIHeads,
    "CascadeROIHeads": CustomCascadeROIHeads,
}


def build_roi_heads(cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> nn.Module:
    """Call Detectron2's `build_roi_heads`, with a `BoxPredictor` if `cfg` requires one."""
    if "CENTERNET" not in cfg.MODEL or not (feature := get_unsupported_feature(cfg)):
        return build_builtin_roi_heads(cfg, input_shape)
    name = cfg.MODEL.ROI_HEADS.NAME
    heads_class = ROI_HEADS_REPLACEMENTS.get(name) or ROI_HEADS_REGISTRY.get(name)
    if isinstance(heads_class, type) and issubclass(
        heads_class, CustomROIHeads | CustomCascadeROIHeads
    ):
        return heads_class(cfg, input_shape)
    heads = heads_class(disable_builtin_loss_flags(cfg), input_shape)
    if type(getattr(heads, "box_predictor", None)) is not FastRCNNOutputLayers:
        raise ConfigError(
            f"{feature} cannot be applied to {name}, which has a custom box predictor. Derive "
            "it from CustomROIHeads or CustomCascadeROIHeads."
        )
    (heads.box_predictor,) = BoxPredictor.build_replacements([heads.box_predictor], cfg)
    return heads


rcnn.build_roi_heads = build_roi_heads
