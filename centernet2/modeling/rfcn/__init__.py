"""R-FCN (Dai et al., 2016): a two-stage detector with no learned per-RoI layer."""

from centernet2.modeling.rfcn.meta_arch import RFCN
from centernet2.modeling.rfcn.roi_heads import PositionSensitiveROIHeads

__all__ = ["RFCN", "PositionSensitiveROIHeads"]
