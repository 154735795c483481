"""Compares each class loss with its formula, and tests it in complete models."""

import json
import math

import pytest
import torch
from config_opts import TINY_BACKBONE
from detectron2.data import DatasetCatalog
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads, build_model
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage
from small_models import build_small_config, build_small_model, make_training_batch
from torch.nn import functional as F

from centernet2 import ClassLoss, model_zoo, register_class_loss
from centernet2.errors import ConfigError
from centernet2.modeling import BoxPredictor, build_detector
from centernet2.modeling.class_losses import CLASS_LOSS_REGISTRY, ClassTargets, build_class_loss
from centernet2.modeling.class_losses.frequencies import ClassFrequencies
from centernet2.modeling.two_stage.image_labels import build_image_labels

K = 7
LABELS = [0, 0, 0, 0, 1, 3, 3, K, K, K]
IMAGE_COUNTS = [900.0, 3, 500, 150, 0, 40, 250]
IMAGE_LABEL_OVERRIDES = {"USE_FED_LOSS": True, "FED_LOSS_IMAGE_LABELS": True}
LOSSES = ["softmax", "sigmoid", "equalization", "federated", "seesaw"]


def build_config(*opts, **box_head_overrides):
    box_head_opts = [
        item
        for key, value in box_head_overrides.items()
        for item in (f"MODEL.ROI_BOX_HEAD.{key}", value)
    ]
    base_opts = [*TINY_BACKBONE, "MODEL.ROI_HEADS.NUM_CLASSES", K, "MODEL.ROI_BOX_HEAD.FC_DIM", 16]
    return model_zoo.get_config("CenterNet2_demo", [*base_opts, *opts, *box_head_opts])


def assert_equals_formula(loss, formula, *image_labels):
    torch.manual_seed(0)
    logits = (3 * torch.randn(len(LABELS), K + loss.extra_logits)).requires_grad_()
    weights = loss.frequency_weights(torch.tensor(IMAGE_COUNTS))
    actual = loss(logits, ClassTargets(torch.tensor(LABELS), weights, *image_labels))
    rows = enumerate(zip(logits.double(), LABELS, strict=True))
    expected = sum(formula(roi, z, label) for roi, (z, label) in rows) / len(LABELS)
    torch.testing.assert_close(actual, expected.float())
    torch.testing.assert_close(
        *(torch.autograd.grad(value, logits) for value in (actual, expected))
    )


def make_weighted_bce(weight):
    def formula(roi, z, label):
        terms = [-(p if c == label else 1 - p).log() for c, p in enumerate(z[:K].sigmoid())]
        return sum(weight(roi, c, label) * term for c, term in enumerate(terms))

    return formula


def test_softmax_loss_matches_formula():
    loss = build_class_loss(build_config())
    assert_equals_formula(loss, lambda _, z, label: -(z[label].exp() / z.exp().sum()).log())


def test_sigmoid_loss_matches_formula():
    loss = build_class_loss(build_config(USE_SIGMOID_CE=True))
    assert_equals_formula(loss, make_weighted_bce(lambda *_: 1))


def test_equalization_loss_matches_formula():
    def weight(_, c, label):
        return 0 if label != K and c != label and IMAGE_COUNTS[c] < 200 else 1

    assert_equals_formula(
        build_class_loss(build_config(USE_EQL_LOSS=True)), make_weighted_bce(weight)
    )


@pytest.mark.parametrize(("num_slots", "subset"), [(4, {0, 1, 3}), (50, {0, 1, 2, 3, 5, 6})])
def test_federated_loss_matches_formula(num_slots, subset):
    loss = build_class_loss(build_config(USE_FED_LOSS=True, FED_LOSS_NUM_CAT=num_slots))
    assert_equals_formula(loss, make_weighted_bce(lambda _, c, label: c in subset))


def test_federated_loss_samples_by_square_root_of_image_count():
    torch.manual_seed(0)
    loss = build_class_loss(build_config(USE_FED_LOSS=True, FED_LOSS_NUM_CAT=2))
    weights, background = loss.frequency_weights(torch.tensor([1.0, 9, 36])), torch.zeros(1, 3) > 0
    frequencies = sum(loss.sample_classes(background, weights).float() for _ in range(2000)) / 2000
    assert frequencies.tolist() == pytest.approx([0.1, 0.3, 0.6], abs=0.04)


def test_federated_loss_with_image_labels_matches_formula():
    images = [
        {"neg_category_ids": [5, 7], "not_exhaustive_category_ids": [1]},
        {"neg_category_ids": []},
        {"not_exhaustive_category_ids": [4]},
    ]
    negatives = [{1, 3, 4, 6}, {0, 1, 3}, {0, 1, 2, 4, 5, 6}]
    masks = build_image_labels(images, K)[torch.arange(len(LABELS)) % 3]
    loss = build_class_loss(build_config(USE_FED_LOSS=True, FED_LOSS_NUM_CAT=4))
    formula = make_weighted_bce(lambda roi, c, label: c == label or c in negatives[roi % 3])
    assert_equals_formula(loss, formula, *masks.unbind(1))


def test_seesaw_loss_matches_formula():
    loss = build_class_loss(build_config(CLASS_LOSS="seesaw"))
    initial_counts = [50, 0, 200, 3, 0, 1, 9]
    loss.roi_counts += torch.tensor(initial_counts)
    counts = [max(count + LABELS.count(c), 1) for c, count in enumerate(initial_counts)]

    def formula(_, z, t):
        objectness = -z[K:].softmax(0)[int(t == K)].log()
        if t == K:
            return objectness
        sigma = z[:K].softmax(0).tolist()
        negative_sum = sum(
            min(1, counts[j] / counts[t]) ** 0.8
            * max(1, sigma[j] / max(sigma[t], 0.01)) ** 2
            * z[j].exp()
            for j in range(K)
            if j != t
        )
        return objectness - (z[t].exp() / (z[t].exp() + negative_sum)).log()

    assert_equals_formula(loss, formula)
    layer, x = loss.build_classifier(5), torch.randn(4, 5)
    z = 20 * F.cosine_similarity(x[:, None], layer.weight, dim=2) + layer.bias
    torch.testing.assert_close(layer(x), z, atol=1e-3, rtol=0)
    is_object = (z[:, K] - z[:, K + 1]).sigmoid()
    torch.testing.assert_close(loss.probabilities(z), z[:, :K].softmax(1) * is_object[:, None])


@pytest.fixture
def dataset_opts():
    records = [{"annotations": [{"category_id": c} for c in cs]} for cs in ([0, 0, 2], [0], [])]
    DatasetCatalog.register("three_images", lambda: records)
    yield ["DATASETS.TRAIN", ["three_images"]]
    DatasetCatalog.remove("three_images")


def train_and_predict(model, **category_lists):
    torch.manual_seed(0)
    gt_instances = Instances(
        (64, 64),
        gt_boxes=Boxes(torch.tensor([[8.0, 8, 50, 40]])),
        gt_classes=torch.tensor([2]),
        gt_masks=BitMasks(torch.ones(1, 64, 64)),
    )
    batch = [{"image": 255 * torch.rand(3, 64, 64), "instances": gt_instances, **category_lists}]
    with EventStorage():
        sum(model.train()(batch).values()).backward()
    with torch.no_grad():
        assert model.eval()(batch)[0]["instances"].has("scores")


@ROI_HEADS_REGISTRY.register()
class ThirdPartyHeads(StandardROIHeads):
    pass


@ROI_HEADS_REGISTRY.register()
class ThirdPartyCascade(CascadeROIHeads):
    pass


BUILTIN_RCNN = [
    *("MODEL.META_ARCHITECTURE", "GeneralizedRCNN", "MODEL.PROPOSAL_GENERATOR.NAME", "RPN"),
    *("MODEL.RPN.IN_FEATURES", ["p4"], "MODEL.ROI_BOX_HEAD.MULT_PROPOSAL_SCORE", False),
]


@pytest.mark.parametrize("heads", ["StandardROIHeads", "CascadeROIHeads", "ThirdPartyHeads"])
@pytest.mark.parametrize("name", LOSSES[1:])
def test_builtin_roi_heads_use_configured_loss(heads, name, dataset_opts):
    cfg = build_config(*BUILTIN_RCNN, *dataset_opts, "MODEL.ROI_HEADS.NAME", heads, CLASS_LOSS=name)
    model, called = build_model(cfg), []
    for loss in (module for module in model.modules() if isinstance(module, ClassLoss)):
        loss.register_forward_hook(lambda loss, *_: called.append(type(loss).__name__.lower()))
    train_and_predict(model)
    assert called == [f"{name}loss"] * (3 if "Cascade" in heads else 1)


def test_builtin_roi_heads_are_unmodified_by_default_and_custom_cascade_raises():
    model = build_model(build_config(*BUILTIN_RCNN, "MODEL.ROI_HEADS.NAME", "StandardROIHeads"))
    assert type(model.roi_heads) is StandardROIHeads
    with pytest.raises(ConfigError, match="federated loss cannot be applied to ThirdPartyCascade"):
        build_model(
            build_config(
                *BUILTIN_RCNN, "MODEL.ROI_HEADS.NAME", "ThirdPartyCascade", USE_FED_LOSS=True
            )
        )


@pytest.mark.parametrize(
    "model_opts", [[], BUILTIN_RCNN, [*BUILTIN_RCNN, "MODEL.ROI_HEADS.NAME", "ThirdPartyHeads"]]
)
def test_image_labels_are_passed_to_every_stage(model_opts, dataset_opts):
    cfg = build_config(*model_opts, *dataset_opts, **IMAGE_LABEL_OVERRIDES)
    model = build_detector(cfg)
    train_and_predict(model, neg_category_ids=[6], not_exhaustive_category_ids=[1])
    predictors = [module for module in model.modules() if isinstance(module, BoxPredictor)]
    assert predictors
    for predictor in predictors:
        assert predictor.cls_score.bias.grad.nonzero().flatten().tolist() == [2, 5]
        assert predictor.freq_weight.tolist() == pytest.approx([math.sqrt(2), 0, 1, 0, 0, 0, 0])


@pytest.mark.parametrize("name", ["RFCN", "DoubleAnchorRCNN"])
def test_image_labels_are_passed_in_other_two_stage_detectors(name):
    overrides = {f"MODEL.ROI_BOX_HEAD.{key}": value for key, value in IMAGE_LABEL_OVERRIDES.items()}
    model = build_small_model(build_small_config(name, overrides=overrides))
    masks = []
    for loss in (module for module in model.modules() if isinstance(module, ClassLoss)):
        loss.register_forward_pre_hook(lambda _, args: masks.append(args[1].incomplete))
    with EventStorage():
        model([make_training_batch()[0] | {"not_exhaustive_category_ids": [2]}])
    assert masks
    assert all(mask.unique(dim=0).tolist() == [[False, True, False]] for mask in masks)


def test_image_labels_raise_if_meta_architecture_does_not_pass_them(dataset_opts):
    model = build_model(build_config(*BUILTIN_RCNN, *dataset_opts, **IMAGE_LABEL_OVERRIDES))
    with pytest.raises(ConfigError, match="image labels requires"):
        train_and_predict(model)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_defaults_equal_config_defaults(name):
    actual = CLASS_LOSS_REGISTRY.get(name)(num_classes=K)
    expected = build_class_loss(build_config(CLASS_LOSS=name))
    assert get_public_attributes(actual) == get_public_attributes(expected)


def get_public_attributes(module):
    return {name: value for name, value in vars(module).items() if not name.startswith("_")}


def test_registered_loss_is_built_from_config():
    @register_class_loss("smoothed")
    class Smoothed(ClassLoss):
        def __init__(self, cfg):
            super().__init__(cfg)
            self.smoothing = 1 / self.num_classes

        def forward(self, logits, targets):
            return F.cross_entropy(logits, targets.labels, label_smoothing=self.smoothing)

        def probabilities(self, logits):
            return logits.softmax(dim=1)[:, :-1]

    model = build_detector(build_config(CLASS_LOSS="smoothed"))
    train_and_predict(model)
    assert model.roi_heads.box_predictor[0].class_loss.smoothing == 1 / K


def test_frequency_file_is_sorted_by_id_and_validated(tmp_path):
    path = tmp_path / "counts.json"
    entries = [{"id": c + 1, "image_count": count} for c, count in enumerate(IMAGE_COUNTS)]
    path.write_text(json.dumps(entries[::-1]), encoding="utf-8-sig")
    assert ClassFrequencies(build_config(CAT_FREQ_PATH=path)).image_counts.tolist() == IMAGE_COUNTS
    path.write_text('{"categories": []}')
    with pytest.raises(ConfigError, match=r"counts\.json must list"):
        _ = ClassFrequencies(build_config(CAT_FREQ_PATH=path)).image_counts
