"""Loading configs and weights: accepted formats, errors, and that neither executes code."""

import fnmatch
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from detectron2.checkpoint import DetectionCheckpointer

from centernet2 import Detector, model_zoo
from centernet2.checkpoint import load_for_training, read_checkpoint, write_checkpoint
from centernet2.classes import Classes
from centernet2.config import (
    flatten_config,
    get_default_config,
    get_value,
    merge_overrides,
    policies,
    restore_config,
)
from centernet2.errors import ConfigError, WeightsError
from centernet2.modeling import build_detector


class FileCreatingPayload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("name", ["weights.pkl", "weights.pth"])
def test_weights_never_run_code(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        (pickle.dump if name.endswith("pkl") else torch.save)(
            {"model": FileCreatingPayload(tmp_path / "ran")}, file
        )
    with pytest.raises(WeightsError, match="would run code"):
        read_checkpoint(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SEED: !!python/object/apply:os.getpid []", "not plain YAML"),
        ("SOLVER: {BASE_RL: 1}", "Did you mean SOLVER.BASE_LR"),
        ("SOLVER: {MAX_ITER: many}", "needs a value like"),
        ("_BASE_: custom.yaml", "inherits from itself"),
        ("", "contains no keys"),
    ],
)
def test_invalid_config_raises(tmp_path, text, message):
    (tmp_path / "custom.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        model_zoo.get_config(tmp_path / "custom.yaml")


def test_config_inherits_from_zoo_name(tmp_path):
    (tmp_path / "custom.yaml").write_text(
        "_BASE_: CenterNet2_R18_small\r\nSOLVER:\r\n  BASE_LR: 1e-4\r\n  STEPS: (3, 4)", "utf-8-sig"
    )
    cfg = model_zoo.get_config(tmp_path / "custom.yaml")
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.STEPS, cfg.SOLVER.OPTIMIZER) == (1e-4, (3, 4), "AdamW")
    assert cfg.OUTPUT_DIR.endswith("/custom")
    assert model_zoo.get_override_keys(tmp_path / "custom.yaml", []) == {
        "SOLVER.BASE_LR",
        "SOLVER.STEPS",
    }


def test_copied_zoo_config_overrides_only_edited_keys(tmp_path):
    text = model_zoo.get_config_file("CenterNet2_R18_small").read_text() + "# A comment.\n"
    (path := tmp_path / "CenterNet2_R18_small.yaml").write_text(text)
    assert model_zoo.get_override_keys(path) == set()
    path.write_text(text.replace("IMS_PER_BATCH: 2", "IMS_PER_BATCH: 3") + "SEED: -1\n")
    actual = model_zoo.get_override_keys(path, ["MODEL.MASK_ON", True])
    assert actual == {"SOLVER.IMS_PER_BATCH", "SEED", "MODEL.MASK_ON"}


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("OUTPUT_DIR", "2024", "2024"),
        ("OUTPUT_DIR", "None", "None"),
        ("MODEL.MASK_ON", "false", False),
        ("SOLVER.BASE_LR", "1", 1.0),
        ("SOLVER.STEPS", "[1, 2]", (1, 2)),
        ("TEST.CUDA_GRAPHS", "True", True),
    ],
)
def test_overrides_are_converted_to_the_type_of_the_key(key, value, expected):
    merge_overrides(cfg := get_default_config(), {key: value})
    assert repr(get_value(cfg, key)) == repr(expected)


def test_every_policy_pattern_matches_a_config_key():
    keys = list(flatten_config(get_default_config()))
    patterns = policies._POLICIES_BY_PATTERN
    assert [pattern for pattern in patterns if not fnmatch.filter(keys, pattern)] == []


def test_caffe2_imagenet_weights_load_for_training_but_not_inference(tmp_path):
    model = build_detector(model_zoo.get_config("CenterNet-FPN_R50_1x", ["MODEL.DEVICE", "cpu"]))
    blobs = {"fc1000_w": np.zeros((1000, 2048), np.float32)}
    for key, tensor in model.backbone.bottom_up.state_dict().items():
        key = (
            key.replace("stem.conv1.norm", "res_conv1.norm")
            .replace("stem.", "")
            .replace(".shortcut", ".branch1")
        )
        key = re.sub(r"\.conv(\d)", lambda match: ".branch2" + "abc"[int(match[1]) - 1], key)
        key = key.replace("norm.weight", "bn_s").replace("norm.bias", "bn_b").replace("weight", "w")
        if "running" not in key:
            blobs[key.replace(".", "_")] = np.full(tensor.shape, 0.5, np.float32)
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs, protocol=2))
    load_for_training(model, read_checkpoint(tmp_path / "R-50.pkl"), Classes.from_count(80))
    assert all((weight == 0.5).all() for weight in model.backbone.bottom_up.parameters())
    with pytest.raises(WeightsError, match="missing keys"):
        Detector.load(tmp_path / "R-50.pkl", "CenterNet-FPN_R50_1x")


def test_official_files_with_numpy_values_load(tmp_path):
    torch.save(
        {"model": {"w": np.ones(2)}, "scheduler": {"rate": np.float64(0.1)}}, tmp_path / "a.pth"
    )
    assert read_checkpoint(tmp_path / "a.pth").weights["w"].tolist() == [1, 1]


def test_unusable_weights_raise_with_the_cause(trained, tmp_path):
    best = trained.folder / "model_best.pth"
    content = torch.load(best, weights_only=True)
    (tmp_path / "page.pth").write_text("<!DOCTYPE html>")
    (tmp_path / "cut.pth").write_bytes(best.read_bytes()[:100_000])
    torch.save(content | {"format_version": 2}, tmp_path / "newer.pth")
    torch.save(
        content | {"model": dict(list(content["model"].items())[1:])}, tmp_path / "partial.pth"
    )
    message_by_name = {
        "": "not a run directory",
        "absent": "no weights",
        "page.pth": "web page",
        "cut.pth": "truncated",
        "newer.pth": "Upgrade",
        "partial.pth": "missing keys",
    }
    for name, message in message_by_name.items():
        with pytest.raises(WeightsError, match=message):
            Detector.load(tmp_path / name)
    with pytest.raises(WeightsError, match="shapes differ"):
        Detector.load(trained, opts=["MODEL.ROI_HEADS.NUM_CLASSES", 80])
    with pytest.raises(WeightsError, match="unexpected keys"):
        Detector.load(trained, opts=["MODEL.CENTERNET.NUM_BOX_CONVS", 1])


def test_format_1_has_its_documented_entries_and_detectron2_reads_it(trained):
    content = torch.load(trained.folder / "model_best.pth", weights_only=True)
    assert set(content) == {
        "format_version",
        "model",
        "config",
        "class_names",
        "category_ids",
        "iteration",
        "training_state",
        "scores",
        "thresholds",
        "validation_hash",
        "training_images",
    }
    assert (content["format_version"], content["class_names"][0], content["category_ids"][0]) == (
        1,
        "disc",
        1,
    )
    model = build_detector(restore_config(content["config"]))
    DetectionCheckpointer(model).load(str(trained.folder / "model_best.pth"))
    torch.testing.assert_close(model.state_dict(), content["model"], check_device=False)


def test_failed_save_keeps_previous_checkpoint(trained, tmp_path, monkeypatch):
    checkpoint = read_checkpoint(trained)
    checkpoint.path = tmp_path / "model.pth"
    checkpoint.path.write_bytes(b"previous")

    def fail_with_full_disk(content, file):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", fail_with_full_disk)
    with pytest.raises(OSError, match="No space"):
        write_checkpoint(checkpoint)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"previous"]


def test_import_without_detectron2_names_the_installer():
    program = "import sys; sys.modules['detectron2'] = None; import centernet2"
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "centernet2-install-detectron2" in errors
    assert errors.count("Traceback") == 1


def test_none_is_rejected_unless_the_key_is_nullable(tmp_path):
    (path := tmp_path / "custom.yaml").write_text(
        "MODEL:\n  WEIGHTS:\nSOLVER:\n  WEIGHT_DECAY_BIAS:"
    )
    cfg = model_zoo.get_config(path)
    assert (cfg.MODEL.WEIGHTS, cfg.SOLVER.WEIGHT_DECAY_BIAS) == ("", None)
    path.write_text(cfg.dump())
    assert yaml.safe_load(model_zoo.get_config(path).dump()) == yaml.safe_load(cfg.dump())
    with pytest.raises(ConfigError, match="BASE_LR"):
        model_zoo.get_config(path, ["SOLVER.BASE_LR", None])
