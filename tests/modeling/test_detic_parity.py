"""One Detic model per backbone against the outputs of Detic's own code.

`benchmarks/compare_detic.py --parity` checks every backbone, config file and entry point.
"""

import cv2
import pytest
import torch
import yaml
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from official import REFERENCE_DIRECTORY, assert_matches, load_reference, make_seeded_weights

from centernet2 import Detector, add_centernet_config, model_zoo
from centernet2.config import KeyPolicy, get_default_config, merge_overrides, select_values

NAMES = sorted(path.stem for path in REFERENCE_DIRECTORY.glob("Detic_*.json"))
IMAGE_PATH = REFERENCE_DIRECTORY / "scene.png"


@pytest.fixture(autouse=True)
def skip_weight_initialization(monkeypatch):
    """Every weight is loaded, and drawing Swin-B's takes seconds."""
    monkeypatch.setattr(torch.Tensor, "erfinv_", lambda tensor: tensor)


def assert_matches_reference(name, instances, masks):
    expected = load_reference(name)["expected"]["detections"]
    boxes = instances.pred_boxes.tensor
    assert_matches(expected, boxes, instances.scores, instances.pred_classes)
    # The mean of a mask takes the place of the score, which has the same tolerance.
    expected_masks = expected | {"scores": expected["mask_means"]}
    assert_matches(expected_masks, boxes, masks.flatten(1).mean(1), instances.pred_classes)


@pytest.mark.parametrize("name", [name for name in NAMES if "R5021k" in name or "SwinB" in name])
def test_build_model_with_detic_settings_matches_detic(name):
    recorded, cfg = load_reference(name), get_cfg()
    add_centernet_config(cfg)
    cfg.merge_from_list([item for pair in recorded["settings"].items() for item in pair])
    cfg.MODEL.DEVICE = "cpu"
    model = build_model(cfg).eval()
    model.load_state_dict(make_seeded_weights(name))
    image = torch.tensor(cv2.imread(str(IMAGE_PATH))).permute(2, 0, 1).float()
    with torch.no_grad():
        (instances,) = model.inference([{"image": image}], do_postprocess=False)
    assert_matches_reference(name, instances, instances.pred_masks)


@pytest.mark.parametrize("name", NAMES)
def test_zoo_config_matches_detic_settings(name):
    official = get_default_config()
    merge_overrides(official, load_reference(name)["settings"], "the reference")
    actual, expected = (
        yaml.safe_load(yaml.safe_dump(select_values(cfg, KeyPolicy.INFERENCE)))
        for cfg in (model_zoo.get_config(name), official)
    )
    assert {key for key in actual if actual[key] != expected[key]} <= {
        *("MODEL.WEIGHTS", "MODEL.AUTO_MASKS", "MODEL.ROI_BOX_HEAD.ZEROSHOT_WEIGHT_PATH"),
        *("MODEL.RESET_CLS_TESTS", "MODEL.TEST_CLASSIFIERS", "MODEL.TEST_NUM_CLASSES"),
        # Unused by these models, or only in training.
        *("MODEL.RESNETS.OUT_FEATURES", "INPUT.MIN_SIZE_TRAIN", "INPUT.TRAIN_SIZE"),
    }


def test_detector_matches_detic(tmp_path):
    name = "Detic_LCOCOI21k_CLIP_CXT21k_640b32_4x_ft4x_max-size"
    torch.save({"model": make_seeded_weights(name)}, tmp_path / f"{name}.pth")
    # The reference's input was neither resized nor converted to RGB.
    opts = ["INPUT.MIN_SIZE_TEST", 0, "INPUT.FORMAT", "BGR"]
    detector = Detector.load(tmp_path / f"{name}.pth", opts=opts, device="cpu")
    (tmp_path / f"{name}.pth").unlink()
    assert (len(detector.class_names), detector.class_names[792]) == (1203, "person")
    detector.set_vocabulary("all")
    assert detector.class_names[1202:1204] == ["zucchini", "1204"]
    instances = detector.detect(cv2.imread(str(IMAGE_PATH)))
    assert_matches_reference(name, instances, instances.box_masks)
