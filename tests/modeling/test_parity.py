"""The 17 official models against the official code's outputs."""

import json

import cv2
import pytest
import torch
import yaml
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from official import (
    OFFICIAL_MODEL_NAMES,
    REFERENCE_DIRECTORY,
    assert_matches,
    clear_weight_caches,
    load_reference,
    make_seeded_weights,
)

from centernet2 import Detector, add_centernet_config, model_zoo
from centernet2.config import flatten_config, get_default_config, merge_overrides

# The name of the first class, and the id of the last.
CLASSES = {"LVIS": ("aerosol_can", 1203), "O365": ("1", 365), "nuImages": ("car", 9)}


@pytest.fixture(scope="module", params=OFFICIAL_MODEL_NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module", autouse=True)
def skip_random_initialization():
    """Every weight is loaded afterward, and drawing it takes longer than a forward pass."""
    with pytest.MonkeyPatch.context() as patch:
        for function_name in ("kaiming_normal_", "kaiming_uniform_", "normal_"):
            patch.setattr(torch.nn.init, function_name, lambda tensor, *args, **kwargs: tensor)
        yield
    clear_weight_caches()


def test_build_model_matches_official_outputs(name):
    recorded = load_reference(name)
    expected = recorded["expected"]
    cfg = get_cfg()
    add_centernet_config(cfg)
    cfg.merge_from_list(
        [item for pair in recorded["settings"].items() for item in pair] + ["MODEL.DEVICE", "cpu"]
    )
    model = build_model(cfg).eval()
    model.load_state_dict(make_seeded_weights(name))
    inputs = [
        {
            "image": torch.tensor(cv2.imread(str(REFERENCE_DIRECTORY / "scene.png")))
            .permute(2, 0, 1)
            .float()
        }
    ]
    with torch.no_grad():
        features = {}
        model.backbone.register_forward_hook(lambda module, args, output: features.update(output))
        instances = model(inputs)[0]["instances"]
        images = model.preprocess_image(inputs)
        (proposals,), _ = model.proposal_generator(images, features)
    assert_matches(
        expected["detections"],
        instances.pred_boxes.tensor,
        instances.scores,
        instances.pred_classes,
    )
    if "top_proposals" in expected:
        assert_matches(
            expected["top_proposals"], proposals.proposal_boxes.tensor, proposals.objectness_logits
        )

    scene = json.loads((REFERENCE_DIRECTORY / "scene.json").read_text())
    gt_instances = Instances(
        images.image_sizes[0],
        gt_boxes=Boxes(torch.tensor(scene["boxes"])),
        gt_classes=torch.tensor(scene["classes"]),
    )
    _, losses = model.proposal_generator.train()(images, features, [gt_instances])
    assert {key: loss.item() for key, loss in losses.items()} == pytest.approx(
        expected["dense_losses"], rel=1e-4
    )


def test_detector_matches_official_detections(name, tmp_path):
    torch.save({"model": make_seeded_weights(name), "iteration": 89999}, tmp_path / "official.pth")
    # The reference's input was neither resized nor converted to RGB.
    opts = ["INPUT.MIN_SIZE_TEST", 0, "INPUT.FORMAT", "BGR"]
    detector = Detector.load(tmp_path / "official.pth", name, opts, "cpu")
    (tmp_path / "official.pth").unlink()
    instances = detector(REFERENCE_DIRECTORY / "scene.png")
    assert_matches(
        load_reference(name)["expected"]["detections"],
        instances.pred_boxes.tensor,
        instances.scores,
        instances.pred_classes,
    )
    assert (detector.class_names[0], detector.category_ids[-1]) == (
        CLASSES.get(name.split("_")[0], ("person", 90))
    )


def test_zoo_config_matches_official_config(name):
    official = get_default_config()
    merge_overrides(official, load_reference(name)["settings"], "the reference")
    actual, expected = (
        flatten_config(yaml.safe_load(cfg.dump())) for cfg in (model_zoo.get_config(name), official)
    )
    differing = {key for key in actual if actual[key] != expected[key]}
    intended = {"MODEL.META_ARCHITECTURE", "SOLVER.CHECKPOINT_PERIOD", "OUTPUT_DIR"}
    assert differing <= intended | ({"MODEL.WEIGHTS"} if "DLA-BiFPN-P3" in name else set())


def test_lazy_config_matches_official_detections():
    pytest.importorskip(
        "detectron2.model_zoo", reason="a bare Detectron2 checkout has no model zoo"
    )
    name = "CenterNet2_R50_1x"
    cfg = LazyConfig.load(str(model_zoo.CONFIG_DIR / "lazy" / f"{name}.py"))
    model = instantiate(cfg.model).eval()
    model.load_state_dict(make_seeded_weights(name))
    image = torch.tensor(cv2.imread(str(REFERENCE_DIRECTORY / "scene.png"))).permute(2, 0, 1)
    with torch.no_grad():
        instances = model([{"image": image}])[0]["instances"]
    expected = load_reference(name)["expected"]["detections"]
    assert_matches(expected, instances.pred_boxes.tensor, instances.scores, instances.pred_classes)


def test_every_official_model_has_a_reference():
    assert len(OFFICIAL_MODEL_NAMES) == 17


def test_every_official_key_has_its_official_default():
    actual = flatten_config(yaml.safe_load(get_default_config().dump()))
    official = json.loads((REFERENCE_DIRECTORY / "config_keys.json").read_text())
    assert {key: actual[key] for key in official} == official
