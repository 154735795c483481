"""Layers shared by all architectures."""

from centernet2.modeling.layers.conv import FusedSequential, build_conv_norm
from centernet2.modeling.layers.deformable import DeformableConv2d

__all__ = ["DeformableConv2d", "FusedSequential", "build_conv_norm"]
