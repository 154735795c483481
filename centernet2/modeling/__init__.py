"""Meta-architectures and their components. Importing this package registers them."""

from centernet2.modeling import backbone
from centernet2.modeling.build import build_detector
from centernet2.modeling.centernet import CenterNet, CenterNetDetector
from centernet2.modeling.detic import CustomRCNN, DeticCascadeROIHeads
from centernet2.modeling.double_anchor import DoubleAnchorRCNN, DoubleAnchorRPN, PairROIHeads
from centernet2.modeling.rfcn import RFCN, PositionSensitiveROIHeads
from centernet2.modeling.spec import DetectorSpec, get_detector_spec
from centernet2.modeling.triplets import KeypointTriplets
from centernet2.modeling.two_stage import builtin_heads
from centernet2.modeling.two_stage.box_predictor import BoxPredictor
from centernet2.modeling.two_stage.meta_arch import CenterNet2
from centernet2.modeling.two_stage.roi_heads import CustomCascadeROIHeads, CustomROIHeads

__all__ = [
    "RFCN",
    "BoxPredictor",
    "CenterNet",
    "CenterNet2",
    "CenterNetDetector",
    "CustomCascadeROIHeads",
    "CustomRCNN",
    "CustomROIHeads",
    "DetectorSpec",
    "DeticCascadeROIHeads",
    "DoubleAnchorRCNN",
    "DoubleAnchorRPN",
    "KeypointTriplets",
    "PairROIHeads",
    "PositionSensitiveROIHeads",
    "backbone",
    "build_detector",
    "builtin_heads",
    "get_detector_spec",
]
