"""Double Anchor R-CNN (Zhang et al., 2019), which detects a person as a head box and a body box.

Detectron2's box fields hold the body. The head is in `gt_head_boxes`, `proposal_head_boxes` and
`pred_head_boxes`. The boolean `gt_has_head` marks the people with a valid head annotation.
"""

from centernet2.modeling.double_anchor.meta_arch import DoubleAnchorRCNN
from centernet2.modeling.double_anchor.roi_heads import PairROIHeads
from centernet2.modeling.double_anchor.rpn import DoubleAnchorRPN, PairRPN

__all__ = ["DoubleAnchorRCNN", "DoubleAnchorRPN", "PairROIHeads", "PairRPN"]
