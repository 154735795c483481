"""R-FCN end to end: joint and alternating training, prediction, and the score map plot."""

import json
from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import pytest
import torch
from config_opts import NO_AUGMENTATION, TINY_BACKBONE
from processes import run_on_two_ranks
from project_scripts import load_project_script

import centernet2
from centernet2 import Detector
from centernet2.checkpoint import read_checkpoint
from centernet2.engine import Trainer
from centernet2.errors import ConfigError, TrainingError

TINY_OPTS = [
    *TINY_BACKBONE,
    *("SEED", 0, "TEST.EVALUATIONS", 1, "INPUT.TRAIN_SIZE", 160, "MODEL.MASK_ON", False),
    *("MODEL.RFCN.BINS", 3, "MODEL.RFCN.CONV_DIM", 64, "MODEL.RPN.CONV_DIMS", [64]),
    *("SOLVER.BACKBONE_LR_FACTOR", 0.3),
]
ALTERNATING_OPTS = [
    *TINY_OPTS,
    *("SOLVER.ALTERNATING", True, "SOLVER.ALTERNATING_SHARES", (1, 1, 1, 1)),
]
COMPONENTS = {
    "backbone.trunk.layer4": "res5",
    "backbone": "shared",
    "proposal_generator": "rpn",
    "roi_heads": "head",
}


def clone_state_dict(weights):
    return {name: tensor.clone() for name, tensor in weights.items()}


def get_changed_components(before, after):
    names = [name for name in before if not torch.equal(before[name], after[name])]
    return {
        next(component for prefix, component in COMPONENTS.items() if name.startswith(prefix))
        for name in names
    }


@pytest.mark.parametrize("stops", [(), (2, 3, 5, 8, 11)], ids=["uninterrupted", "resumed"])
def test_each_alternating_phase_updates_only_its_layers(stops, scenes, tmp_path, monkeypatch):
    phase_weights, learning_rates, run_step = {}, [], Trainer.run_step

    def run_and_record_step(trainer):
        phase_weights.setdefault(
            trainer.alternation.phase, clone_state_dict(trainer.detection_model.state_dict())
        )
        learning_rates.append(trainer.optimizer.param_groups[0]["lr"])
        run_step(trainer)

    monkeypatch.setattr(Trainer, "run_step", run_and_record_step)
    for stop in (*stops, -1):
        opts = [*ALTERNATING_OPTS, "SOLVER.MAX_ITER", 12, "SOLVER.TRAIN_ITER", stop]
        with pytest.raises(TrainingError, match="ended in") if 0 < stop <= 9 else nullcontext():
            resume = bool(learning_rates)
            centernet2.train(scenes, "RFCN_R18_small", output=tmp_path, resume=resume, opts=opts)
        assert (tmp_path / "model_final.pth").exists() != (0 < stop <= 9)
    final = read_checkpoint(tmp_path).weights
    weights = [*(phase_weights[phase] for phase in (1, 2, 3, 4)), final]
    changed = [get_changed_components(*pair) for pair in pairwise(weights)]
    # Phase 1 trains a copy of the model, whose RPN the detector loads when phase 3 starts.
    assert changed == [set(), {"shared", "res5", "head", "rpn"}, {"rpn"}, {"res5", "head"}]
    assert learning_rates == pytest.approx(learning_rates[:3] * 4)
    assert learning_rates[0] > learning_rates[2]
    centernet2.train(scenes, output=tmp_path, resume=True, opts=["SOLVER.MAX_ITER", 20])
    assert learning_rates[12] == pytest.approx(learning_rates[0])
    assert np.diff(learning_rates[12:]).max() < 0
    with pytest.raises(ConfigError, match="cannot change"):
        centernet2.train(scenes, output=tmp_path, resume=True, opts=["SOLVER.ALTERNATING", False])


@pytest.mark.parametrize("config", ["RFCN_R18_small", "CenterNet2_demo"])
def test_alternating_training_runs_on_two_processes(config, scenes, tmp_path):
    command = ["train", scenes, "--config", config, "--output", tmp_path]
    run_on_two_ranks(*command, *ALTERNATING_OPTS, "SOLVER.MAX_ITER", 8)
    assert "Alternating phase 4" in (tmp_path / "log.txt").read_text()
    assert read_checkpoint(tmp_path).iteration == 7


def test_divergence_raises_training_error(scenes, tmp_path):
    opts = [*TINY_OPTS, "SOLVER.MAX_ITER", 40, "SOLVER.BASE_LR", 1e12]
    with pytest.raises(TrainingError, match="too high a learning rate"):
        centernet2.train(scenes, "RFCN_R18_small", output=tmp_path, opts=opts)


@pytest.fixture(scope="module")
def trained_run(scenes, tmp_path_factory):
    opts = [*TINY_OPTS, *NO_AUGMENTATION, "SOLVER.MAX_ITER", 360, "SOLVER.BASE_LR", 0.01]
    return centernet2.train(
        scenes, "RFCN_R18_small", output=tmp_path_factory.mktemp("r"), opts=opts
    )


def test_rfcn_learns_and_predicts(trained_run, scenes, tmp_path):
    for tta in (False, True):
        assert centernet2.evaluate(trained_run, scenes, split="train", tta=tta)["bbox"]["AP50"] > 50
    output_directory = centernet2.predict(
        trained_run, scenes / "train" / "0000.png", output=tmp_path
    )
    assert json.loads((output_directory / "predictions.json").read_text())
    for shape in ((1, 1), (8, 4000)):
        boxes = Detector.load(trained_run)(np.zeros(shape, np.uint8), 0).pred_boxes.tensor
        assert len(boxes) > 0 and (boxes <= torch.tensor(shape[::-1] * 2)).all()


def test_aligned_box_gets_a_higher_vote_than_a_shifted_box(trained_run, scenes, tmp_path):
    script = load_project_script("RFCN/draw_score_maps.py")
    detector, image = Detector.load(trained_run), scenes / "train" / "0000.png"
    name = detector.class_names[detector(image).pred_classes[0]]
    vote = script.compute_vote(detector, image, name)
    x1, y1, x2, y2 = vote.box
    half = script.compute_vote(detector, image, name, [(x1 + x2) / 2, (y1 + y2) / 2, x2, y2])
    assert vote.score_maps.shape == (3, 3, 8, 10) and vote.extent == (160, 128)
    assert vote.bins.mean() > half.bins.mean() and vote.probability > 0.5 > half.probability
    vote.class_name = "$\\frac$"
    script.draw_score_maps(vote).savefig(tmp_path / "vote.png")
    with pytest.raises(ConfigError, match="Unknown class 'cat'"):
        script.compute_vote(detector, image, "cat")
