"""Compares the optimized mask heads with Detectron2's."""

import copy

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import StandardROIHeads
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage

from centernet2 import model_zoo
from centernet2.modeling.optimized.replace import replace_with_optimized_modules
from centernet2.modeling.two_stage.box_predictor import disable_builtin_loss_flags

SMALL = [
    *("MODEL.ROI_HEADS.NUM_CLASSES", 5, "MODEL.POINT_HEAD.NUM_CLASSES", 5),
    *("MODEL.ROI_HEADS.IN_FEATURES", ["p2"], "MODEL.ROI_MASK_HEAD.CONV_DIM", 8),
]


@pytest.mark.parametrize(
    ("name", "opts"),
    [
        ("LVIS_1_Mask", []),
        ("LVIS_1_Mask", ["MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK", True]),
        ("LVIS_6_PointRend", []),
        ("LVIS_6_PointRend", ["MODEL.POINT_HEAD.CLS_AGNOSTIC_MASK", True]),
        ("LVIS_6_PointRend", ["MODEL.POINT_HEAD.COARSE_PRED_EACH_LAYER", False]),
    ],
)
def test_optimized_mask_heads_match_builtin_masks_losses_and_gradients(name, opts):
    torch.manual_seed(0)
    cfg = model_zoo.get_config(name, SMALL + opts)
    builtin = StandardROIHeads(
        disable_builtin_loss_flags(cfg), {"p2": ShapeSpec(channels=8, stride=4)}
    )
    for weight in builtin.mask_head.parameters():
        weight.data += 0.03 * torch.randn_like(weight)
    optimized = replace_with_optimized_modules(copy.deepcopy(builtin))
    assert type(optimized.mask_head) is not type(builtin.mask_head)
    features = {"p2": torch.randn(1, 8, 16, 16)}
    boxes = Boxes(torch.tensor([[3.0, 5, 40, 50], [20, 10, 64, 30], [0, 0, 9, 9]]))
    classes, gt_masks = torch.tensor([4, 0, 2]), BitMasks(torch.rand(3, 64, 64) > 0.5)

    results = []
    for heads in (builtin, optimized):
        torch.manual_seed(1)
        rois = Instances((64, 64), proposal_boxes=boxes, gt_classes=classes, gt_masks=gt_masks)
        with EventStorage():
            losses = heads._forward_mask(features, [rois])
        gradients = torch.autograd.grad(sum(losses.values()), list(heads.mask_head.parameters()))
        detections = Instances((64, 64), pred_boxes=boxes, pred_classes=classes)
        with torch.no_grad():
            assert len(heads.eval()._forward_mask(features, [detections[:0]])[0].pred_masks) == 0
            masks = heads._forward_mask(features, [detections])[0].pred_masks
        results.append((losses, gradients, masks))
    torch.testing.assert_close(results[1][:2], results[0][:2], atol=1e-5, rtol=1e-3)
    # Rounding can swap which of two equally uncertain points is refined.
    assert ((results[1][2] - results[0][2]).abs() > 1e-4).float().mean() < 1e-3
