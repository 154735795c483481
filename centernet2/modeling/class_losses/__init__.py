"""The classification losses of the second stage, selected by `MODEL.ROI_BOX_HEAD.CLASS_LOSS`."""

from centernet2.modeling.class_losses.base import (
    CLASS_LOSS_REGISTRY,
    ClassLoss,
    ClassTargets,
    build_class_loss,
    register_class_loss,
)
from centernet2.modeling.class_losses.frequencies import ClassFrequencies
from centernet2.modeling.class_losses.sigmoid import EqualizationLoss, FederatedLoss, SigmoidLoss
from centernet2.modeling.class_losses.softmax import SeesawLoss, SoftmaxLoss

__all__ = [
    "CLASS_LOSS_REGISTRY",
    "ClassFrequencies",
    "ClassLoss",
    "ClassTargets",
    "EqualizationLoss",
    "FederatedLoss",
    "SeesawLoss",
    "SigmoidLoss",
    "SoftmaxLoss",
    "build_class_loss",
    "register_class_loss",
]
