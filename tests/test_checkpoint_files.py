"""The checkpoint forms that load, and the corrupt ones that do not."""

import argparse
import io

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from small_models import build_small_detector

from centernet2 import Detector
from centernet2.checkpoint import Checkpoint, find_checkpoint, read_checkpoint, write_checkpoint
from centernet2.errors import ConfigError, WeightsError

WEIGHTS = {"backbone.weight": torch.arange(1.0, 100_001.0), "head.bias": torch.ones(3)}


def add_prefix(prefix):
    return {prefix + name: tensor for name, tensor in WEIGHTS.items()}


@pytest.fixture(scope="module")
def small_checkpoint(tmp_path_factory):
    detector, path = build_small_detector("CenterNet2"), tmp_path_factory.mktemp("run") / "a.pth"
    weights = detector.model.state_dict()
    write_checkpoint(Checkpoint(path, weights, detector.cfg.dump(), detector.classes))
    return path


def test_zeroed_block_fails_the_crc_check(tmp_path):
    torch.save({"model": WEIGHTS}, buffer := io.BytesIO())
    content = bytearray(buffer.getvalue())
    content[100_000 : 100_000 + 2**16] = bytes(2**16)
    (path := tmp_path / "model.pth").write_bytes(content)
    assert (torch.load(path)["model"]["backbone.weight"] == 0).any()
    with pytest.raises(WeightsError, match=r"model\.pth is corrupt: .* CRC"):
        read_checkpoint(path)


def test_file_saved_without_crc_loads(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(WEIGHTS, tmp_path / "model.pth")
    torch.testing.assert_close(read_checkpoint(tmp_path / "model.pth").weights, WEIGHTS)


@pytest.mark.parametrize(
    "content",
    [
        {"state_dict": WEIGHTS, "args": argparse.Namespace(lr=0.1), "model": "resnet50"},
        {"model_state_dict": add_prefix("module._orig_mod.")},
        {"state_dict": add_prefix("model."), "epoch": 3},
        {
            "model": WEIGHTS,
            "optimizer": {"betas": OmegaConf.create({"betas": [0.9, 0.99], "name": "a"}).betas},
        },
    ],
)
def test_third_party_checkpoint_forms_load(tmp_path, content):
    torch.save(content, tmp_path / "model.pth")
    torch.testing.assert_close(read_checkpoint(tmp_path / "model.pth").weights, WEIGHTS)


def test_safetensors_loads_and_truncated_file_raises(tmp_path):
    save_file(WEIGHTS, path := tmp_path / "model.safetensors")
    for source in (path, tmp_path):
        torch.testing.assert_close(read_checkpoint(source).weights, WEIGHTS)
    (truncated := tmp_path / "truncated.safetensors").write_bytes(path.read_bytes()[:1000])
    with pytest.raises(WeightsError, match="truncated, or"):
        read_checkpoint(truncated)


def test_directory_with_numbered_checkpoints_gives_the_latest(tmp_path):
    for name in ("model_0009999.pth", "model_0019999.pth", "model_9.pth", "model_old.pth"):
        (tmp_path / name).touch()
    assert find_checkpoint(tmp_path).name == "model_0019999.pth"
    (tmp_path / "model_final.pth").touch()
    assert find_checkpoint(tmp_path).name == "model_final.pth"


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"class_names": ["a"]}, "1 `class_names`, but 3 `category_ids`"),
        ({"class_names": ["a"], "category_ids": [1]}, "1 `class_names`, but NUM_CLASSES is 3"),
        ({"thresholds": [0.5]}, "1 `thresholds`"),
        ({"class_names": None}, "class_names"),
    ],
)
def test_inconsistent_class_entries_raise(small_checkpoint, tmp_path, entries, message):
    torch.save(torch.load(small_checkpoint) | entries, tmp_path / "edited.pth")
    with pytest.raises(WeightsError, match=message):
        Detector.load(tmp_path / "edited.pth", device="cpu")


def test_meta_device_raises(small_checkpoint):
    with pytest.raises(ConfigError, match="--device"):
        Detector.load(small_checkpoint, device="meta")
