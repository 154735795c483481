"""Keypoint triplets, against official outputs and brute-force implementations."""

import json
import math

import cv2
import numpy as np
import pytest
import torch
from config_opts import TINY_BACKBONE
from detectron2.structures import Boxes, Instances
from module_comparison import assert_same_modules
from official import REFERENCE_DIRECTORY, load_reference, make_seeded_weights
from torch.nn import functional as F

from centernet2 import Detector, model_zoo
from centernet2.checkpoint import load_for_training, read_checkpoint, triplet_names
from centernet2.classes import Classes
from centernet2.errors import ConfigError
from centernet2.modeling import KeypointTriplets, build_detector
from centernet2.modeling.backbone import Hourglass
from centernet2.modeling.triplets import decode, losses
from centernet2.modeling.triplets.branch import build_center_pools, build_corner_pools
from centernet2.modeling.triplets.targets import assign_keypoints, compute_gaussian_radii
from centernet2.ops.keypoint_pooling import compute_cumulative_max
from centernet2.ops.onednn import plain_kernels
from centernet2.ops.soft_nms import soft_nms

RECORDED = load_reference("CenterNet-52")
EXPECTED = RECORDED["expected"]
SCENE = json.loads((REFERENCE_DIRECTORY / "scene.json").read_text())
KEYPOINT_TYPES = {"top_left": "top_left", "bottom_right": "bottom_right", "centre": "center"}
PREFIX = "MODEL.TRIPLETS."
SMALL_OPTS = [*TINY_BACKBONE, "MODEL.FPN.OUT_CHANNELS", 16, PREFIX + "NUM_CLASSES", 3]


def build_small_model(*opts):
    torch.manual_seed(0)
    return build_detector(model_zoo.get_config("Triplets_R18_small", [*SMALL_OPTS, *opts]))


@pytest.fixture(scope="module")
def official_checkpoint(tmp_path_factory):
    """In the format of PyTorch 0.4, which the authors used."""
    path = tmp_path_factory.mktemp("official") / "CenterNet-52_480000.pkl"
    torch.save(make_seeded_weights("CenterNet-52"), path, _use_new_zipfile_serialization=False)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def detector(official_checkpoint):
    return Detector.load(official_checkpoint, config="Triplets_HG52", device="cpu")


@pytest.fixture(scope="module")
def scene():
    return torch.tensor(cv2.imread(str(REFERENCE_DIRECTORY / "scene.png"))).permute(2, 0, 1)


def assert_same_boxes(expected, boxes, scores, classes):
    assert classes.tolist() == expected["classes"]
    assert scores.tolist() == pytest.approx(expected["scores"], abs=1e-4)
    assert boxes.numpy() == pytest.approx(np.array(expected["boxes"]), abs=0.02)


@torch.no_grad()
def test_keypoints_match_official(detector, scene):
    model = detector.model
    images = model.pad_images([scene])
    assert images.origins.tolist() == [EXPECTED["input"]["image_offset_xy"]]
    (x,) = model.extract_features(images.tensor)
    for keypoint_type, name in KEYPOINT_TYPES.items():
        actual = model.keypoint_heads[0].predict_keypoints(keypoint_type, x, 20)
        expected = EXPECTED["keypoints"][name]
        assert actual.classes[0].tolist() == expected["classes"]
        assert actual.scores[0].tolist() == pytest.approx(expected["scores"], abs=1e-4)
        assert actual.points[0].numpy() == pytest.approx(np.array(expected["points"]), abs=2e-3)
        if keypoint_type != "centre":
            assert actual.embeddings[0].tolist() == pytest.approx(expected["tags"], abs=1e-3)


def test_boxes_match_official(detector, scene):
    boxes, _, classes, scores = detector.model.predict_candidates(scene)
    assert len(boxes) == EXPECTED["counts"]["small_kept"] + EXPECTED["counts"]["large_kept"]
    order = scores.argsort(descending=True)[:100]
    assert_same_boxes(EXPECTED["before_nms"], boxes[order], scores[order], classes[order])
    actual = detector(REFERENCE_DIRECTORY / "scene.png")
    assert_same_boxes(
        EXPECTED["detections_without_leftovers"],
        actual.pred_boxes.tensor,
        actual.scores,
        actual.pred_classes,
    )
    assert detector.class_names[0] == "person"


@torch.no_grad()
def test_targets_and_losses_match_official(detector, scene):
    expected = RECORDED["targets_and_loss"]
    boxes, classes = torch.tensor(SCENE["boxes"]), torch.tensor(SCENE["classes"])
    feature_boxes = boxes * 128 / 511
    assert compute_gaussian_radii(feature_boxes).tolist() == expected["radii"]
    for keypoint_type, name in KEYPOINT_TYPES.items():
        targets = assign_keypoints(
            keypoint_type, feature_boxes, classes, 0 * classes, (1, 80, 128, 128)
        )
        assert targets.locations.tolist() == expected[name]["cells"]
        assert targets.offsets.numpy() == pytest.approx(
            np.array(expected[name]["offsets"]), abs=1e-4
        )
        assert targets.heatmap.sum().item() == pytest.approx(
            expected[name]["heatmap_sum"], rel=1e-5
        )

    image = F.pad(scene, (0, 511 - scene.shape[2], 0, 511 - scene.shape[1]))
    gt_instances = Instances((511, 511), gt_boxes=Boxes(boxes), gt_classes=classes)
    actual = detector.model.losses([{"image": image, "instances": gt_instances}])
    recorded = expected["losses"]
    # The recorded embedding losses are sums over two images; the default weights assume six.
    expected = [recorded["focal"], recorded["offset"], 3 * recorded["pull"], 3 * recorded["push"]]
    names = ["loss_heat", "loss_offset", "loss_pull", "loss_push"]
    assert [actual[name].item() for name in names] == pytest.approx(expected, rel=3e-4)


def test_fine_tuning_on_other_classes_reinitializes_only_the_classifiers(official_checkpoint):
    cfg = model_zoo.get_config("Triplets_HG52", ["MODEL.DEVICE", "cpu", PREFIX + "NUM_CLASSES", 2])
    model, checkpoint = build_detector(cfg), read_checkpoint(official_checkpoint)
    load_for_training(model, checkpoint, Classes.from_count(2))
    model_state = model.state_dict()
    reinitialized = [
        name
        for name, value in checkpoint.weights.items()
        if not torch.equal(model_state[name], value)
    ]
    assert len(reinitialized) == 6 and all("cls_logits" in name for name in reinitialized)


def test_hourglass_104_state_dict_matches_official_shapes():
    shapes = {name.removeprefix("module."): item[0] for name, item in RECORDED["weights"].items()}
    for name, shape in list(shapes.items()):
        group, _, suffix = name.split(".", 2)
        if group != "pre":
            shapes[f"{group}.1.{suffix}"] = shape
        if name.startswith("kps.0.up1.0."):
            shapes[name.replace("kps.0.up1", "inters")] = shape
    for group in ("inters_", "cnvs_"):
        shapes[f"{group}.0.0.weight"] = [256, 256, 1, 1]
        for tensor_name in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{group}.0.1.{tensor_name}"] = [256]
    with torch.device("meta"):
        model = build_detector(model_zoo.get_config("Triplets_HG104", ["MODEL.DEVICE", "meta"]))
    actual = {k: list(v.shape) for k, v in model.state_dict().items() if "num_batches" not in k}
    assert len(shapes) == 1062 and actual == {
        triplet_names.convert_official_name(k): v for k, v in shapes.items()
    }
    assert sum(weight.numel() for weight in model.parameters()) == 210_062_960


@pytest.mark.parametrize("depth", [52, 104])
def test_default_arguments_match_the_paper_config(depth):
    with torch.device("meta"):
        actual = KeypointTriplets(backbone=Hourglass(depth=depth))
        expected = build_detector(
            model_zoo.get_config(f"Triplets_HG{depth}", ["MODEL.DEVICE", "meta"])
        )
    assert_same_modules(actual, expected)


def test_default_normalization_matches_the_paper_config():
    model, cfg = (
        KeypointTriplets(backbone=build_small_model().backbone),
        model_zoo.get_config("Triplets_HG52"),
    )
    assert model.pixel_mean.flatten().tolist() == pytest.approx(cfg.MODEL.PIXEL_MEAN)
    assert model.pixel_std.flatten().tolist() == pytest.approx(cfg.MODEL.PIXEL_STD)


def compute_cumulative_max_by_loop(x, dim, reverse):
    length = x.shape[dim]
    spans = [(start, length - start) if reverse else (0, start + 1) for start in range(length)]
    return torch.stack([x.narrow(dim, *span).amax(dim) for span in spans], dim)


def assert_same_with_gradients(actual, expected, x):
    weights = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad((y * weights).sum(), x) for y in (actual, expected))
    )


@pytest.mark.parametrize("shape", [(2, 3, 7, 9), (1, 2, 1, 5), (1, 1, 4, 1)])
@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("reverse", [False, True])
def test_cumulative_max_matches_brute_force(shape, dim, reverse):
    torch.manual_seed(0)
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()
    with plain_kernels():
        reference_result = compute_cumulative_max(x, dim, reverse)
    for actual in (compute_cumulative_max(x, dim, reverse), reference_result):
        assert_same_with_gradients(actual, compute_cumulative_max_by_loop(x, dim, reverse), x)
    ties = torch.ones(shape, requires_grad=True)
    compute_cumulative_max(ties, dim, reverse).sum().backward()
    assert ties.grad.sum() == ties.numel()


@pytest.mark.parametrize("keypoint_type", ["top_left", "bottom_right"])
def test_cascade_and_center_pooling_match_brute_force(keypoint_type):
    torch.manual_seed(0)
    x, reverse = torch.randn(2, 8, 5, 6, requires_grad=True), keypoint_type == "top_left"
    for pool, dim in zip(
        build_corner_pools(keypoint_type, 8, "", cascade=True), (2, 3), strict=True
    ):
        inside = compute_cumulative_max_by_loop(pool.inwards.conv(x), 5 - dim, reverse)
        expected = compute_cumulative_max_by_loop(pool.mix(pool.conv(x) + inside), dim, reverse)
        assert_same_with_gradients(pool(x), expected, x)
    for pool, dim in zip(build_center_pools(8, "", pooling=True), (2, 3), strict=True):
        expected = compute_cumulative_max_by_loop(
            compute_cumulative_max_by_loop(pool.conv(x), dim, True), dim, False
        )
        assert_same_with_gradients(pool(x).expand_as(expected), expected, x)


def test_sparse_offsets_match_dense_convolution():
    branch = build_small_model().keypoint_heads[0]["top_left"]
    x = torch.randn(2, 16, 4, 5, requires_grad=True)
    images, rows, columns = torch.ones(2, 4, 5).nonzero(as_tuple=True)
    offsets, _ = branch.predict_at_locations(x, images, torch.stack([columns, rows], 1))
    dense_offsets = branch.offset(F.pad(x, (1, 1, 1, 1)))
    assert_same_with_gradients(offsets, dense_offsets[images, :, rows, columns], x)


@pytest.mark.parametrize("count", [0, 1, 2, 150])
def test_embedding_losses_equal_their_formulas(count):
    torch.manual_seed(0)
    start, end = torch.randn(2, count)
    means = ((start + end) / 2).tolist()
    pull = sum((t - m) ** 2 + (b - m) ** 2 for t, b, m in zip(start, end, means, strict=True))
    push = sum(
        max(0, 1 - abs(a - b)) for j, a in enumerate(means) for k, b in enumerate(means) if j != k
    )
    expected = [float(pull) / max(count, 1), push / max(count * (count - 1), 1)]
    assert losses.compute_embedding_losses(start, end).tolist() == pytest.approx(expected, rel=1e-4)


def test_target_heatmaps_decode_to_gt_boxes():
    """300 overlapping objects, in feature coordinates."""
    torch.manual_seed(0)
    starts = 6 * torch.cartesian_prod(torch.arange(20.0), torch.arange(15.0)) + torch.rand(300, 2)
    boxes = torch.cat([starts, starts + 5 + 4 * torch.rand(300, 2)], 1)
    classes, keypoints = torch.randint(3, (300,)), []
    for keypoint_type in KEYPOINT_TYPES:
        targets = assign_keypoints(keypoint_type, boxes, classes, 0 * classes, (1, 3, 100, 130))
        peaks = decode.find_topk_peaks(targets.heatmap, 900)
        matches = (peaks.points[0, :, None] == targets.locations).all(2)
        object_indices = matches.byte().argmax(1)
        points = peaks.points + targets.offsets[object_indices]
        keypoints.append(peaks._replace(points=points, embeddings=object_indices[None].float()))
    pairs = decode.CornerPairs.cat([decode.pair_corners(*keypoints[:2], 0.5, 15_000)])
    pairs = decode.CornerPairs(*(field[pairs.valid] for field in pairs))
    assert (
        decode.compute_center_scores(pairs.boxes, pairs.classes, keypoints[2]).tolist() == [1] * 300
    )
    nearest = torch.cdist(boxes, pairs.boxes).argmin(1)
    torch.testing.assert_close(pairs.boxes[nearest], boxes)
    assert pairs.classes[nearest].tolist() == classes.tolist()


def apply_soft_nms_by_loop(boxes, scores, classes, weights):
    def compute_iou(a, b):
        intersection = math.prod(
            max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]) + 1, 0) for i in (0, 1)
        )
        return intersection / (
            sum((c[2] - c[0] + 1) * (c[3] - c[1] + 1) for c in (a, b)) - intersection
        )

    remaining_scores, selections = dict(enumerate(scores)), []
    while remaining_scores:
        best = max(remaining_scores, key=remaining_scores.get)
        score, total, total_weight = (
            remaining_scores.pop(best),
            weights[best] * boxes[best],
            weights[best],
        )
        for other in [index for index in remaining_scores if classes[index] == classes[best]]:
            decay = math.exp(-(compute_iou(boxes[best], boxes[other]) ** 2) / 0.5)
            weight = weights[other] * (1 - decay) ** 10
            total, total_weight = total + weight * boxes[other], total_weight + weight
            remaining_scores[other] *= decay
            if remaining_scores[other] < 0.001:
                del remaining_scores[other]
        selections.append((best, score, total / total_weight))
    return selections


@pytest.mark.parametrize(
    ("threshold", "max_detections"), [(0.001, -1), (0.3, -1), (0.001, 7), (1, -1)]
)
def test_soft_nms_with_merging_matches_brute_force(threshold, max_detections):
    torch.manual_seed(0)
    boxes = torch.rand(120, 4) * 12 + torch.tensor([0, 0, 40, 40])
    inputs = boxes, 0.1 + 0.9 * torch.rand(120), torch.randint(2, (120,)), 0.1 + torch.rand(120, 4)
    selections = [
        selection
        for selection in apply_soft_nms_by_loop(*(p.numpy() for p in inputs))
        if selection[1] > threshold
    ]
    selections = selections if max_detections < 0 else selections[:max_detections]
    keep, scores, merged = soft_nms(*inputs[:3], threshold, max_detections, inputs[3])
    assert keep.tolist() == [selection[0] for selection in selections]
    assert scores.tolist() == pytest.approx([selection[1] for selection in selections], rel=1e-4)
    assert merged.numpy() == pytest.approx(
        np.reshape([selection[2] for selection in selections], (-1, 4)), abs=1e-3
    )
    assert torch.equal(soft_nms(*inputs[:3], threshold, max_detections)[2], boxes[keep])


@pytest.mark.parametrize("name", [name for name in model_zoo.get_config_names() if "HG52" in name])
def test_each_variant_trains_every_weight_and_predicts_independently_of_the_batch(name):
    cfg = model_zoo.get_config(name)
    keys = ["CASCADE_POOLING", "CENTRE_POOLING", "CENTRAL_REGION"]
    opts = [item for key in keys for item in (PREFIX + key, cfg.MODEL.TRIPLETS[key])]
    model = build_small_model(*opts, "TEST.AUG.ENABLED", cfg.TEST.AUG.ENABLED)
    boxes = Boxes(torch.tensor([[0.0, 0, 90, 60], [10, 20, 40, 30]]))
    gt_instances = Instances((60, 90), gt_boxes=boxes, gt_classes=torch.tensor([0, 2]))
    images = [torch.rand(3, 60, 90) * 255, torch.rand(3, 33, 20) * 255]
    sum(model([{"image": images[0], "instances": gt_instances}]).values()).backward()
    assert all(
        weight.grad.any() for weight in model.keypoint_heads.parameters() if weight.dim() > 1
    )
    with torch.no_grad():
        batched = model.eval()([{"image": image} for image in images])[1]["instances"]
        single = model([{"image": images[1]}])[0]["instances"]
    assert len(single) > 0
    assert torch.equal(batched.pred_boxes.tensor, single.pred_boxes.tensor)


@pytest.mark.parametrize(
    ("opts", "message"),
    [
        ([PREFIX + "IN_FEATURES", ["stack1"]], "IN_FEATURES must be in"),
        ([PREFIX + "AUG_SCALES", ()], "positive"),
        ([PREFIX + "TOP_K", 0], "positive"),
        (["MODEL.MASK_ON", True], "two-stage"),
        (["MODEL.ROI_BOX_HEAD.CLASS_LOSS", "federated"], "needs a box head"),
        (["MODEL.BACKBONE.NAME", "build_hourglass_backbone", "MODEL.HOURGLASS.DEPTH", 50], "52"),
    ],
)
def test_invalid_config_raises_config_error(opts, message):
    with pytest.raises(ConfigError, match=message):
        build_small_model(*opts)
