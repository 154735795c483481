"""Detic: the CenterNet2 cascade with a classifier of text embeddings, and image-level labels."""

from centernet2.modeling.detic.meta_arch import CustomRCNN
from centernet2.modeling.detic.roi_heads import DeticCascadeROIHeads

__all__ = ["CustomRCNN", "DeticCascadeROIHeads"]
