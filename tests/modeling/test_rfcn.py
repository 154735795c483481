"""R-FCN's pooling and hard example mining, against brute-force implementations."""

import copy
import itertools
import math

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_model
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, ImageList, Instances, pairwise_iou
from detectron2.utils.events import EventStorage
from module_comparison import assert_same_modules
from torch import nn
from torch.nn import functional as F

from centernet2 import model_zoo
from centernet2.errors import ConfigError
from centernet2.modeling import RFCN, PositionSensitiveROIHeads, build_detector
from centernet2.modeling.optimized.replace import replace_with_optimized_modules
from centernet2.modeling.prepare import prepare_module
from centernet2.modeling.rfcn.pooling import PositionSensitivePooler

SMALL_OPTS = [
    "MODEL.TIMM.PRETRAINED",
    False,
    "MODEL.DEVICE",
    "cpu",
    "MODEL.ROI_HEADS.NUM_CLASSES",
    3,
]
EDGE_CASE_BOXES = [
    [7.3, 9.1, 70.2, 55.9],
    [0, 0, 112, 80],
    [96, 64, 112, 80],
    [111, 79, 112, 80],
    [30, 30, 30, 30],
    [112, 10, 112, 70],
    [-60, -45, 50, 40],
    [90, 60, 400, 300],
    [-300, -200, 420, 380],
]


def sample_bilinear(plane, y, x):
    height, width = plane.shape
    if not (-1 <= y <= height and -1 <= x <= width):
        return 0 * plane[0, 0]
    y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
    neighbors = itertools.product({math.floor(y), math.ceil(y)}, {math.floor(x), math.ceil(x)})
    return sum((1 - abs(y - i)) * (1 - abs(x - j)) * plane[i, j] for i, j in neighbors)


def compute_votes_by_loop(score_maps, box, k, scale):
    """Output c is the mean over the bins (i, j) of map (c, i, j), sampled 2 x 2 in that bin."""
    x1, y1, x2, y2 = (side * scale - 0.5 for side in box)
    samples = list(itertools.product(range(k), range(k), (0.25, 0.75), (0.25, 0.75)))
    votes = [
        sum(
            sample_bilinear(
                score_maps[c * k * k + i * k + j],
                y1 + (i + dy) * (y2 - y1) / k,
                x1 + (j + dx) * (x2 - x1) / k,
            )
            for i, j, dy, dx in samples
        )
        for c in range(len(score_maps) // k**2)
    ]
    return torch.stack(votes) / len(samples)


def pool_score_maps_first(pooler, features, boxes, layer):
    return pooler.pool_score_maps(list(map(layer, features)), boxes).mean((2, 3))


def pool_features_first(pooler, features, boxes, layer):
    return pooler.pool_features_first(features, boxes, [layer])[0]


@pytest.mark.parametrize("pool", [pool_score_maps_first, pool_features_first])
@pytest.mark.parametrize(("k", "strides"), [(1, [16]), (3, [16]), (7, [16]), (2, [8, 16])])
def test_pooling_matches_brute_force(pool, k, strides):
    torch.manual_seed(0)
    features = [torch.randn(3, 4, 80 // s, 112 // s, requires_grad=True) for s in strides]
    layer = nn.Conv2d(4, 2 * k * k, 1)
    per_image = [EDGE_CASE_BOXES[4:], [], EDGE_CASE_BOXES[:4]]
    expected = []
    for image, boxes in enumerate(per_image):
        for box in boxes:
            level = -1 if (box[2] - box[0]) * (box[3] - box[1]) >= 224**2 else 0
            expected.append(
                compute_votes_by_loop(layer(features[level])[image], box, k, 1 / strides[level])
            )
    expected = torch.stack(expected)

    pooler = replace_with_optimized_modules(
        PositionSensitivePooler(k, [1 / stride for stride in strides])
    )
    boxes = [Boxes(torch.tensor(rows).view(-1, 4)) for rows in per_image]
    votes, grad_output = pool(pooler, features, boxes, layer), torch.randn_like(expected)
    torch.testing.assert_close(votes, expected)
    inputs = [*features, *layer.parameters()]
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, grad_output) for y in (votes, expected))
    )
    assert pool(pooler, features, [boxes[1]] * 3, layer).shape == (0, 2)


@pytest.mark.parametrize(
    ("outputs", "rois", "computes_score_maps"), [(1204, 300, False), (4, 1000, True)]
)
def test_pooler_selects_the_cheaper_order(outputs, rois, computes_score_maps):
    layer, calls = nn.Conv2d(2, outputs * 9, 1), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    boxes = [Boxes(torch.tensor([EDGE_CASE_BOXES[0]] * rois))]
    PositionSensitivePooler(3, [1 / 16])([torch.randn(1, 2, 38, 63)], boxes, [layer])
    assert bool(calls) == computes_score_maps


@pytest.mark.parametrize("agnostic", [True, False])
def test_ohem_sends_gradient_to_exactly_the_hardest_rois_of_each_image(agnostic):
    torch.manual_seed(0)
    opts = [
        *SMALL_OPTS,
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE",
        8,
        "MODEL.ROI_HEADS.PROPOSAL_APPEND_GT",
    ]
    opts += [False, "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", agnostic]
    cfg = model_zoo.get_config("RFCN_R50_VOC", opts)
    heads = PositionSensitiveROIHeads(cfg, {"res5": ShapeSpec(channels=4, stride=16)})
    gt_boxes = torch.tensor([[10.0, 10, 60, 60], [50, 20, 110, 75]])
    gt_instances = Instances((80, 112), gt_boxes=Boxes(gt_boxes), gt_classes=torch.tensor([2, 0]))
    targets, sizes = [gt_instances, gt_instances[:0], gt_instances], [30, 30, 6]
    boxes = [gt_boxes.repeat(size // 2, 1) + 7 * torch.randn(size, 4) for size in sizes]
    boxes[0][0] = torch.tensor([0, 70, 9, 79])
    logits = torch.randn(sum(sizes), 4, requires_grad=True)
    deltas = (0.3 * torch.randn(sum(sizes), 4 if agnostic else 12)).requires_grad_()
    heads.box_pooler.forward = lambda *_: [logits, deltas]
    proposals = [Instances((80, 112), proposal_boxes=Boxes(rows)) for rows in boxes]
    with EventStorage():
        _, losses = heads(None, {"res5": torch.randn(3, 4, 5, 7)}, proposals, targets)
    sum(losses.values()).backward()

    hardest, row_counter = [], itertools.count()
    for rois, target in zip(boxes, targets, strict=True):
        terms = []
        for box, index in zip(rois[:, None], row_counter, strict=False):
            iou, match = F.pad(pairwise_iou(Boxes(box), target.gt_boxes)[0], (0, 1)).max(0)
            label, box_term = 3, 0.0
            if iou >= 0.5:
                label = int(target.gt_classes[match])
                gt_deltas = heads.box_predictor.box2box_transform.get_deltas(
                    box, gt_boxes[match, None]
                )
                pred_deltas = deltas[index].view(-1, 4)[0 if agnostic else label]
                box_term = F.smooth_l1_loss(pred_deltas, gt_deltas[0], reduction="sum").item()
            terms.append((-logits[index].log_softmax(0)[label].item(), box_term, index))
        hardest += sorted(terms, key=lambda term: -term[0] - term[1])[:8]
    assert logits.grad.any(1).nonzero().flatten().tolist() == sorted(index for *_, index in hardest)
    foreground = sorted(index for _, box_term, index in hardest if box_term)
    assert deltas.grad.any(1).nonzero().flatten().tolist() == foreground != []
    assert losses["loss_cls"].item() == pytest.approx(sum(term[0] for term in hardest) / 22)
    assert losses["loss_box_reg"].item() == pytest.approx(sum(term[1] for term in hardest) / 24)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("levels", [["p3"], ["p3", "p4"]])
def test_optimized_rpn_proposals_match_detectron2(levels, training):
    torch.manual_seed(0)
    cfg = model_zoo.get_config("RFCN_R50_COCO", ["MODEL.RPN.IN_FEATURES", levels])
    shapes = {name: ShapeSpec(channels=4, stride=2 ** int(name[1])) for name in levels}
    builtin = RPN(cfg, shapes).train(training)
    optimized = prepare_module(copy.deepcopy(builtin))
    anchors = builtin.anchor_generator([torch.empty(2, 4, 40, 50)] * len(levels))
    logits = list(torch.randperm(48000 * len(levels)).float().view(len(levels), 2, -1))
    args = anchors, logits, list(torch.randn(len(levels), 2, 24000, 4)), [(320, 400), (90, 70)]
    pairs = zip(*(rpn.predict_proposals(*args) for rpn in (optimized, builtin)), strict=True)
    for actual, expected in pairs:
        torch.testing.assert_close(actual.proposal_boxes.tensor, expected.proposal_boxes.tensor)
        assert torch.equal(actual.objectness_logits, expected.objectness_logits)


@pytest.mark.parametrize("loss", ["sigmoid", "equalization", "federated", "seesaw"])
@pytest.mark.parametrize("ohem", [True, False])
def test_every_class_loss_trains_the_score_maps_through_build_model(loss, ohem):
    torch.manual_seed(0)
    opts = ["MODEL.ROI_BOX_HEAD.CLASS_LOSS", loss, "MODEL.RFCN.OHEM", ohem, "MODEL.RFCN.BINS", 3]
    opts += ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.0]
    opts += ["MODEL.ROI_BOX_HEAD.FED_LOSS_IMAGE_LABELS", loss == "federated"]
    model = build_model(model_zoo.get_config("RFCN_R18_small", SMALL_OPTS + opts))
    predictor = model.roi_heads.box_predictor
    predictor.frequencies.records = [{"annotations": [{"category_id": 1}]}]
    boxes = Boxes(torch.tensor([EDGE_CASE_BOXES[0]]))
    gt_instances = Instances((80, 112), gt_boxes=boxes, gt_classes=torch.tensor([1]))
    batch = [{"image": 255 * torch.rand(3, 80, 112), "instances": gt_instances}]
    with EventStorage():
        model(batch)["loss_cls"].backward()
    assert predictor.cls_score.weight.grad[9:18].flatten(1).any(1).all()
    with torch.no_grad():
        scores = model.eval()(batch)[0]["instances"].scores
    assert len(scores) > 0 and (scores.max() < 0.05) == bool(predictor.class_loss.prior)


def test_default_arguments_match_the_paper_config():
    expected = build_detector(model_zoo.get_config("RFCN_R50_COCO", SMALL_OPTS))
    actual = RFCN(backbone=expected.backbone, num_classes=3, input_format="BGR")
    assert_same_modules(actual, expected)


@pytest.mark.parametrize("name", ["RFCN_R18_small", "RFCN_R50_VOC"])
def test_res5_is_dilated(name):
    backbone = build_detector(model_zoo.get_config(name, SMALL_OPTS)).backbone
    features = backbone(ImageList.from_tensors([torch.randn(3, 64, 96)]).tensor)
    assert features["res5"].shape[1:] == (2 * features["res4"].shape[1], 4, 6)
    assert backbone.output_shape()["res5"].stride == 16


@pytest.mark.parametrize(
    ("opts", "message"),
    [
        (["MODEL.RFCN.BINS", 0], "must be positive"),
        (["MODEL.ROI_HEADS.NAME", "CustomROIHeads"], "RFCN requires"),
        (["MODEL.ROI_HEADS.IN_FEATURES", ["res4", "res5"]], "equal channels"),
        (["MODEL.TIMM.NAME", "vit_tiny_patch16_224"], "OUTPUT_STRIDE"),
    ],
)
def test_invalid_config_raises_config_error(opts, message):
    with pytest.raises(ConfigError, match=message):
        build_detector(model_zoo.get_config("RFCN_R18_small", SMALL_OPTS + opts))
