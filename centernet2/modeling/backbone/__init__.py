"""Backbones. Importing this package registers their builders with Detectron2."""

from centernet2.modeling.backbone.bifpn import BiFPN
from centernet2.modeling.backbone.dla import DLA
from centernet2.modeling.backbone.dla_up import DLAUp, DLAUpPyramid
from centernet2.modeling.backbone.fpn import build_fpn
from centernet2.modeling.backbone.hourglass import Hourglass
from centernet2.modeling.backbone.res2net import build_res2net
from centernet2.modeling.backbone.timm_features import TimmBackbone
from centernet2.modeling.backbone.vit import ViTBackbone, ViTEncoder, create_vit

__all__ = [
    "DLA",
    "BiFPN",
    "DLAUp",
    "DLAUpPyramid",
    "Hourglass",
    "TimmBackbone",
    "ViTBackbone",
    "ViTEncoder",
    "build_fpn",
    "build_res2net",
    "create_vit",
]
