"""Files written by earlier releases still load, give their recorded detections, and resume."""

import json
import shutil

import pytest
import torch

import centernet2
from centernet2 import Detector


@pytest.fixture(scope="module")
def reference_directory(sample_data):
    """A run directory, its ONNX export, its dataset and its detections, all from release 0.4.0."""
    return sample_data.parent / "reference/format-1"


@pytest.mark.parametrize("model_name", ["run", "run/model_last.pth", "model.onnx"])
def test_format_1_model_gives_recorded_detections(reference_directory, model_name):
    expected = json.loads((reference_directory / "expected.json").read_text())
    detector = Detector.load(reference_directory / model_name, device="cpu")
    instances = detector(reference_directory / expected["image"])[: len(expected["scores"])]

    assert list(detector.class_names) == expected["class_names"]
    assert instances.pred_classes.tolist() == expected["classes"]
    assert instances.scores.tolist() == pytest.approx(expected["scores"], abs=1e-3)
    torch.testing.assert_close(
        instances.pred_boxes.tensor, torch.tensor(expected["boxes"]), atol=0.1, rtol=0
    )
    mask_areas = instances.pred_masks.sum(dim=(1, 2)).tolist()
    assert mask_areas == pytest.approx(expected["mask_areas"], rel=0.01)


def test_format_1_run_resumes_with_its_weights_and_optimizer_state(reference_directory, tmp_path):
    # Copying contents alone leaves the copies writable, even if the reference is read-only.
    for path in (reference_directory / "run").iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    before = torch.load(tmp_path / "model_last.pth", weights_only=True)
    max_iter = before["iteration"] + 3

    centernet2.train(
        reference_directory / "scenes",
        output=tmp_path,
        resume=True,
        device="cpu",
        opts=["SOLVER.MAX_ITER", max_iter],
    )

    after = torch.load(tmp_path / "model_last.pth", weights_only=True)
    assert after["iteration"] == max_iter - 1
    # AdamW's step counter would restart from 0 if its state had not been restored.
    assert get_optimizer_step_counts(after) == {get_optimizer_step_counts(before).pop() + 2}
    weights_before, weights_after = (flatten_weights(checkpoint) for checkpoint in (before, after))
    assert 0 < (weights_after - weights_before).norm() < 0.01 * weights_before.norm()


def get_optimizer_step_counts(checkpoint):
    parameter_states = checkpoint["training_state"]["step"]["optimizer"]["state"].values()
    return {int(state["step"]) for state in parameter_states}


def flatten_weights(checkpoint):
    state_dict = checkpoint["model"]
    return torch.cat([state_dict[key].flatten() for key in sorted(state_dict) if "weight" in key])
