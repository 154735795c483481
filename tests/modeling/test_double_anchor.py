"""Double Anchor R-CNN's components, against brute-force implementations."""

import pytest
import torch
from config_opts import TINY_BACKBONE
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from module_comparison import assert_same_modules
from torchvision.ops import box_iou

from centernet2 import model_zoo
from centernet2.errors import ConfigError
from centernet2.modeling import DoubleAnchorRCNN, build_detector
from centernet2.ops.joint_nms import apply_crossover, joint_nms

PREFIX = "MODEL.DOUBLE_ANCHOR."
SMALL_OPTS = [
    *TINY_BACKBONE,
    *("MODEL.FPN.OUT_CHANNELS", 16, "MODEL.ROI_BOX_HEAD.FC_DIM", 16),
    *("MODEL.ROI_HEADS.NUM_CLASSES", 1),
]
BODIES = torch.tensor([[10.0, 10, 50, 110], [14, 10, 54, 110], [80, 20, 120, 140]])
HEADS = torch.tensor([[12.0, 10, 28, 28], [36, 10, 52, 28], [92, 20, 108, 40]])


def build_small_model(*opts):
    torch.manual_seed(0)
    return build_detector(model_zoo.get_config("DoubleAnchor_R18_small", [*SMALL_OPTS, *opts]))


def make_gt_instances(has_head=(True, True, True)):
    return Instances(
        (128, 128),
        gt_boxes=Boxes(BODIES),
        gt_head_boxes=Boxes(HEADS),
        gt_has_head=torch.tensor(has_head),
        gt_classes=torch.zeros(3, dtype=torch.int64),
    )


def make_random_boxes(count, side, extent):
    starts = extent * torch.rand(count, 2) - 20
    return torch.cat([starts, starts + side * (0.7 + 0.6 * torch.rand(count, 2))], 1)


@pytest.mark.parametrize("count", [0, 1, 128, 129, 1200])
@pytest.mark.parametrize("extent", [40, 300])
def test_joint_nms_matches_brute_force(count, extent):
    torch.manual_seed(count)
    bodies, heads = make_random_boxes(count, 60, extent), make_random_boxes(count, 25, extent)
    scores, classes = torch.rand(count).round(decimals=2), torch.randint(2, (count,))
    body_ious, head_ious = box_iou(bodies, bodies).tolist(), box_iou(heads, heads).tolist()
    keep, labels = [], classes.tolist()
    for pair in sorted(range(count), key=lambda index: -scores[index]):
        same_class_indices = [other for other in keep if labels[other] == labels[pair]]
        if all(
            body_ious[pair][other] <= 0.6 and head_ious[pair][other] <= 0.4
            for other in same_class_indices
        ):
            keep.append(pair)
    assert joint_nms([bodies, heads], scores, classes, [0.6, 0.4]).tolist() == keep
    assert joint_nms([bodies, heads], scores, classes, [0.6, 0.4], 50).tolist() == keep[:50]


@pytest.mark.parametrize(("count", "candidate_count"), [(0, 5), (5, 0), (300, 200)])
def test_crossover_matches_brute_force(count, candidate_count):
    torch.manual_seed(0)
    bodies, candidates = (
        make_random_boxes(count, 40, 300),
        make_random_boxes(candidate_count, 40, 300),
    )
    expected = bodies.clone()
    for index, ious in enumerate(box_iou(bodies, candidates).tolist()):
        if max(ious, default=0) > 0.5:
            expected[index] = candidates[ious.index(max(ious))]
    assert torch.equal(apply_crossover(bodies, candidates, 0.5), expected)
    assert not (count and candidate_count) or 0 < (expected != bodies).any(1).sum() < count


@pytest.mark.parametrize("training", [True, False])
def test_crossover_changes_only_bodies_and_only_when_enabled(training):
    def get_proposals(*opts):
        model = build_small_model(PREFIX + "CROSSOVER_IOU", 0.1, *opts).train(training)
        images = model.preprocess_image([{"image": torch.rand(3, 128, 128) * 255}])
        return model.proposal_generator(
            images, model.backbone(images.tensor), [make_gt_instances()]
        )[0][0]

    uncrossed = get_proposals(PREFIX + "CROSSOVER", False)
    assert (
        torch.equal(get_proposals().proposal_boxes.tensor, uncrossed.proposal_boxes.tensor)
        != training
    )
    crossed = get_proposals(PREFIX + "CROSSOVER_TEST", True)
    assert torch.equal(crossed.proposal_head_boxes.tensor, uncrossed.proposal_head_boxes.tensor)
    assert not torch.equal(crossed.proposal_boxes.tensor, uncrossed.proposal_boxes.tensor)
    assert (
        len(get_proposals(PREFIX + "CROSSOVER_KEEPS_ORIGINALS", True)) > len(uncrossed)
    ) == training


def test_default_arguments_match_the_crowdhuman_config():
    opts = ["MODEL.DEVICE", "cpu", "MODEL.FPN.OUT_CHANNELS", 16]
    expected = build_detector(model_zoo.get_config("DoubleAnchor_R50_CrowdHuman", opts))
    assert_same_modules(DoubleAnchorRCNN(backbone=expected.backbone, input_format="BGR"), expected)


def test_pair_is_foreground_only_if_both_boxes_match_the_same_person():
    heads = build_small_model("MODEL.ROI_HEADS.PROPOSAL_APPEND_GT", False).roi_heads
    rois = Instances(
        (128, 128),
        proposal_boxes=Boxes(BODIES[[0, 0, 0, 2]]),
        proposal_head_boxes=Boxes(HEADS[[0, 1, 2, 2]]),
        objectness_logits=torch.arange(4.0),
    )
    with EventStorage():
        (sampled,) = heads.label_and_sample_proposals(
            [rois], [make_gt_instances((True, True, False))]
        )
    sampled = sampled[sampled.objectness_logits.argsort()]
    # The second body matches two people, so its head decides. The last pair is ignored.
    assert sampled.gt_classes.tolist() == [0, 0, 1]
    assert torch.equal(sampled.gt_boxes.tensor[:2], BODIES[:2])
    assert torch.equal(sampled.gt_head_boxes.tensor[:2], HEADS[:2])


def test_unlabeled_head_is_not_regressed():
    model = build_small_model()
    with EventStorage():
        losses = model(
            [{"image": torch.rand(3, 128, 128), "instances": make_gt_instances((False,) * 3)}]
        )
    sum(losses.values()).backward()
    deltas = model.proposal_generator.body_head.rpn_head.anchor_deltas.bias.grad.view(-1, 2, 4)
    assert deltas[:, 0].any() and not deltas[:, 1].any()
    assert losses["loss_rpn_loc_head_body"] == losses["loss_box_reg_head"] == 0


@pytest.mark.parametrize("aggregate", [True, False])
def test_aggregation_affects_only_the_classifiers(aggregate):
    model = build_small_model(PREFIX + "AGGREGATE", aggregate)
    with EventStorage():
        losses = model([{"image": torch.rand(3, 128, 128) * 255, "instances": make_gt_instances()}])
    weight = model.roi_heads.head_box_head.fc1.weight
    for name, uses_head_features in (("loss_cls", aggregate), ("loss_box_reg", False)):
        (grad,) = torch.autograd.grad(losses[name], weight, retain_graph=True, allow_unused=True)
        assert (grad is not None) == uses_head_features


@pytest.mark.parametrize(
    ("opts", "message"),
    [
        (["MODEL.PROPOSAL_GENERATOR.NAME", "RPN"], "requires MODEL.PROPOSAL_GENERATOR"),
        (["MODEL.META_ARCHITECTURE", "CenterNet2"], "PairROIHeads require"),
        (["MODEL.MASK_ON", True], "does not support MASK_ON"),
        (["MODEL.ROI_HEADS.SOFT_NMS", True], "JOINT_NMS False"),
        ([PREFIX + "HEAD_ANCHOR_SIZES", [[1], [2]]], "valid model"),
    ],
)
def test_invalid_config_raises_config_error(opts, message):
    with pytest.raises(ConfigError, match=message):
        build_small_model(*opts)
