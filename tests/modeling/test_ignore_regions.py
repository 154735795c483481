"""No stage of any model learns that an ignore region is background."""

import pytest
import torch
from config_opts import ONE_STAGE, TINY_BACKBONE
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from centernet2 import model_zoo
from centernet2.modeling import build_detector
from centernet2.ops.ignore_regions import find_boxes_in_regions, find_locations_in_regions

SMALL = [*TINY_BACKBONE, "MODEL.FPN.OUT_CHANNELS", 32, "MODEL.ROI_BOX_HEAD.FC_DIM", 16]
BUILTIN_RCNN = [
    *("MODEL.META_ARCHITECTURE", "GeneralizedRCNN", "MODEL.PROPOSAL_GENERATOR.NAME", "RPN"),
    *("MODEL.ROI_HEADS.NAME",),
]
MODELS = {
    "CenterNet2": ("CenterNet2_R18_small", []),
    "CenterNet": ("CenterNet2_R18_small", ONE_STAGE),
    "R-FCN": ("RFCN_R18_small", []),
    "R-FCN without OHEM": ("RFCN_R18_small", ["MODEL.RFCN.OHEM", False]),
    "Triplets": ("Triplets_R18_small", []),
    "Double Anchor": ("DoubleAnchor_R18_small", []),
    "Faster R-CNN": ("DoubleAnchor_R18_small", [*BUILTIN_RCNN, "StandardROIHeads"]),
    "Cascade R-CNN": (
        "DoubleAnchor_R18_small",
        [*BUILTIN_RCNN, "CascadeROIHeads", "MODEL.ROI_HEADS.IOU_THRESHOLDS", [0.6]],
    ),
}
WHOLE_IMAGE = [[0.0, 0, 128, 96]]


def compute_losses(model, boxes, regions):
    boxes = torch.tensor(boxes).view(-1, 4)
    gt_instances = Instances(
        (96, 128),
        gt_boxes=Boxes(boxes),
        gt_classes=torch.zeros(len(boxes), dtype=torch.int64),
        gt_head_boxes=Boxes(boxes / 2),
        gt_has_head=torch.ones(len(boxes), dtype=torch.bool),
    )
    item = {"image": torch.rand(3, 96, 128) * 255, "instances": gt_instances}
    with EventStorage():
        return model([item | ({"ignore_regions": torch.tensor(regions)} if regions else {})])


@pytest.mark.parametrize("name", MODELS)
def test_ignore_region_has_loss_only_for_annotated_objects(name):
    torch.manual_seed(0)
    config, opts = MODELS[name]
    model = build_detector(model_zoo.get_config(config, SMALL + opts))
    region_losses = compute_losses(model, [], WHOLE_IMAGE)
    sum(region_losses.values()).backward()
    assert {key: loss.item() for key, loss in region_losses.items() if loss != 0} == {}
    assert not any(w.grad is None or w.grad.any() for w in model.parameters() if w.requires_grad)
    background_keys = {key for key, loss in compute_losses(model, [], None).items() if loss > 0}
    object_losses = compute_losses(model, [[30.0, 20, 90, 80]], WHOLE_IMAGE)
    assert background_keys and all(
        object_losses[key.replace("_neg", "_pos")] > 0 for key in background_keys
    )


def test_later_cascade_stages_drop_background_in_ignore_region():
    model = build_detector(model_zoo.get_config("CenterNet2_R18_small", SMALL))
    # Their IoUs with the object are 0.3, 0.65 and 0.75; the thresholds are 0.6, 0.7 and 0.8.
    boxes = Boxes(torch.tensor([[0.0, 0, width, 90] for width in (30, 65, 75)]))
    rois = Instances((96, 128), proposal_boxes=boxes, objectness_logits=torch.ones(3))
    model.proposal_generator.register_forward_hook(lambda *_: ([rois], {}))
    counts = []
    for predictor in model.roi_heads.box_predictor:
        predictor.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    for regions in (None, WHOLE_IMAGE):
        compute_losses(model, [[0.0, 0, 100, 90]], regions)
    assert counts == [4, 4, 4, 3, 2, 1]


def test_ignore_regions_do_not_outlive_their_batch():
    torch.manual_seed(0)
    model = build_detector(model_zoo.get_config("CenterNet2_R18_small", SMALL))
    assert compute_losses(model, [], WHOLE_IMAGE)["loss_centernet_agn_neg"] == 0
    images = model.preprocess_image([{"image": torch.rand(3, 96, 128)}])
    gt_instances = Instances(
        (96, 128), gt_boxes=Boxes(torch.zeros(0, 4)), gt_classes=torch.zeros(0).long()
    )
    _, losses = model.proposal_generator(images, model.backbone(images.tensor), [gt_instances])
    assert losses["loss_centernet_agn_neg"] > 0


def test_locations_and_boxes_in_regions():
    regions = torch.tensor([[2.5, 1, 4.2, 1.9], [0, 3, 0.5, 9]])
    mask = find_locations_in_regions(torch.stack([regions, 0 * regions]), 4, 6)
    assert mask.nonzero().tolist() == [[0, 1, 2], [0, 1, 3], [0, 1, 4], [0, 3, 0]]
    boxes = torch.tensor([[0, 4, 1, 5], [0, 4, 1.1, 5], [0, 0, 9, 9], [-50, 4, 1, 5]])
    assert find_boxes_in_regions(boxes, regions, (9, 9)).tolist() == [True, False, False, True]
