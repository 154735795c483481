"""Training and inference of every meta-architecture on a custom dataset."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from config_opts import ONE_STAGE, TINY_BACKBONE
from detectron2.structures import Boxes, Instances, pairwise_iou
from detectron2.utils.events import EventStorage
from PIL import Image
from processes import run_in_subprocess

import centernet2
from centernet2 import Detector, model_zoo
from centernet2.checkpoint import load_for_training, read_checkpoint
from centernet2.classes import Classes
from centernet2.config import get_default_config
from centernet2.data.image_io import read_image
from centernet2.data.synthetic.crowds import write_crowds_dataset
from centernet2.engine import Trainer
from centernet2.engine.train_step import TrainStep
from centernet2.errors import DataError, TrainingError
from centernet2.modeling import build_detector

TINY = [
    *TINY_BACKBONE,
    *("MODEL.FPN.OUT_CHANNELS", 32, "MODEL.ROI_BOX_HEAD.FC_DIM", 16, "MODEL.RFCN.CONV_DIM", 16),
    *("INPUT.TRAIN_SIZE", 96, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 16, "MODEL.RFCN.BINS", 3),
]
MODELS = {
    "CenterNet2": ("CenterNet2_R18_small", TINY),
    "CenterNetDetector": ("CenterNet2_R18_small", TINY + ONE_STAGE),
    "RFCN": ("RFCN_R18_small", TINY),
    "KeypointTriplets": ("Triplets_R18_small", TINY),
    "DoubleAnchorRCNN": ("DoubleAnchor_R18_small", TINY),
}
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(scope="module")
def crowds(tmp_path_factory):
    write_crowds_dataset(root := tmp_path_factory.mktemp("data"), train=5, val=1)
    return root


def train(name, data, output, *opts, **kwargs):
    config, model_opts = MODELS[name]
    return centernet2.train(data, config, output=output, opts=[*model_opts, *opts], **kwargs)


def build_model(name, classes=3, *opts):
    config, model_opts = MODELS[name]
    counts = [
        token
        for node in ("ROI_HEADS", "CENTERNET", "TRIPLETS")
        for token in (f"MODEL.{node}.NUM_CLASSES", classes)
    ]
    return build_detector(model_zoo.get_config(config, [*model_opts, *counts, *opts]))


def make_sample(count, side=256):
    starts = torch.rand(count, 2) * (side - 20)
    boxes = Boxes(torch.cat([starts, starts + 12], 1))
    gt_instances = Instances((side, side), gt_boxes=boxes, gt_head_boxes=boxes)
    gt_instances.gt_classes = torch.randint(3, (count,))
    gt_instances.gt_has_head = torch.ones(count, dtype=torch.bool)
    return {"image": torch.rand(3, side, side) * 255, "instances": gt_instances}


@each_model
def test_resumed_run_equals_uninterrupted_run(name, crowds, tmp_path, monkeypatch):
    opts = ["SEED", 3, "SOLVER.MAX_ITER", 6, "TEST.EVALUATIONS", 2]
    uninterrupted = train(name, crowds, tmp_path / "a", *opts)
    run_step = Trainer.run_step

    def run_step_and_interrupt(trainer):
        run_step(trainer)
        if trainer.iter in (0, 3):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Trainer, "run_step", run_step_and_interrupt)
    for resume in (False, True):
        with pytest.raises(TrainingError, match="Interrupted"):
            train(name, crowds, tmp_path / "b", *opts, resume=resume)
    resumed = train(name, crowds, tmp_path / "b", *opts, resume=True)
    weights = (
        read_checkpoint(run.folder / "model_final.pth").weights for run in (uninterrupted, resumed)
    )
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert resumed.scores == uninterrupted.scores and (resumed.folder / "report.html").is_file()

    detector, image = Detector.load(resumed, tile=True), np.zeros((300, 500, 3), np.uint8)
    assert detector(image, 0).image_size == (300, 500)
    untiled = Detector.load(resumed)
    for shape in ((1, 1), (8, 4000)):
        instances = untiled(np.zeros(shape, np.uint8), 0)
        is_inside = (instances.pred_boxes.tensor <= torch.tensor(shape[::-1] * 2)).all()
        # The strip is resized to one row of pixels, in which corners may not form any box.
        assert len(instances) > 0 or (name, shape) == ("KeypointTriplets", (8, 4000))
        assert instances.image_size == shape and (is_inside or name == "DoubleAnchorRCNN")
    path = crowds / "Images/val,00000.jpg"
    forms = [detector(form, 0).scores for form in (path, Image.open(path), read_image(path))]
    assert len(forms[0]) > 0
    assert torch.equal(forms[0], forms[1]) and torch.equal(forms[0], forms[2])


KILLED_WHILE_SAVING = """
import os, signal, torch
from centernet2.cli import main

save, saved = torch.save, []
def save_half(content, file):
    saved.append(save(content, file))
    if len(saved) == 3:
        file.truncate(1000)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = save_half
main()
"""


def test_kill_during_save_keeps_previous_checkpoint(crowds, tmp_path):
    opts = ["SOLVER.MAX_ITER", 5, "SOLVER.CHECKPOINT_PERIOD", 1, "TEST.EVALUATIONS", 1]
    command = ["train", crowds, "--config", "CenterNet2_R18_small", "--output", tmp_path]
    assert run_in_subprocess(*command, *TINY, *opts, program=KILLED_WHILE_SAVING) == -signal.SIGKILL
    assert read_checkpoint(tmp_path).iteration == 1
    assert read_checkpoint(centernet2.train(crowds, output=tmp_path, resume=True)).iteration == 4


def test_missing_image_raises_after_saving_a_checkpoint(tmp_path, monkeypatch):
    write_crowds_dataset(data := tmp_path / "data", train=2, val=1)
    run_step = Trainer.run_step

    def remove_image(trainer):
        run_step(trainer)
        os.remove(data / "Images/train,00000.jpg")

    monkeypatch.setattr(Trainer, "run_step", remove_image)
    with pytest.raises(DataError, match=r"00000\.jpg: the image is missing"):
        train("CenterNet2", data, tmp_path / "run", "SOLVER.MAX_ITER", 9)
    assert read_checkpoint(tmp_path / "run").iteration == 0


@each_model
def test_every_object_of_a_dense_image_affects_the_loss(name):
    torch.manual_seed(0)
    model, item = build_model(name), make_sample(1000)
    # Only the last object is elsewhere, so that anchor sampling cannot miss it.
    item["instances"].gt_boxes.tensor[:] = torch.tensor([10.0, 10, 50, 50])
    item["instances"].gt_boxes.tensor[-1] += 150
    with EventStorage():
        torch.manual_seed(0)
        losses = model([item])
        item["instances"] = item["instances"][:-1]
        torch.manual_seed(0)
        losses_without_last = model([item])
    assert all(loss.isfinite() for loss in losses.values())
    assert sum(losses.values()) != sum(losses_without_last.values())


@each_model
def test_non_finite_step_leaves_the_model_unchanged(name):
    model, item = build_model(name), make_sample(2, 96)
    item["image"][0, 0, 0] = torch.nan
    before = {key: value.clone() for key, value in model.state_dict().items()}
    step = TrainStep(get_default_config(), model, [[item]], torch.optim.SGD(model.parameters(), 1))
    with EventStorage():
        step.run_step()
    assert not step.was_applied
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_gradient_accumulation_equals_full_batch():
    class Regression(torch.nn.Linear):
        def forward(self, batch):
            return {"loss": super().forward(torch.stack(batch)).square().mean()}

    batch, results = list(torch.randn(8, 3)), []
    for accumulation_steps in (1, 4):
        torch.manual_seed(0)
        model = Regression(3, 1)
        cfg = model_zoo.get_config("CenterNet2_demo", ["SOLVER.ACCUMULATION", accumulation_steps])
        step = TrainStep(cfg, model, [batch], torch.optim.SGD(model.parameters(), 0.1))
        with EventStorage():
            step.run_step()
        results.append([model.weight, step.metrics["total_loss"]])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


def test_early_stopping_ends_a_run_without_improvement(crowds, tmp_path):
    opts = ["SOLVER.BASE_LR", 0, "SOLVER.MAX_ITER", 100, "TEST.EVAL_PERIOD", 1]
    train("CenterNet2", crowds, tmp_path, *opts, "SOLVER.ACCUMULATION", 2, patience=2)
    assert read_checkpoint(tmp_path / "model_final.pth").iteration < 9
    assert "Stopping early" in (tmp_path / "log.txt").read_text()
    assert list(tmp_path.glob("events.*"))
    opts = ["SOLVER.MAX_ITER", 11, "TEST.EVAL_PERIOD", 99]
    centernet2.train(crowds, output=tmp_path, resume=True, patience=0, opts=opts)
    assert read_checkpoint(tmp_path / "model_final.pth").iteration == 10


@each_model
def test_fine_tuning_keeps_the_rows_of_classes_with_the_same_name(name, trained):
    old, new = build_model(name, 3), build_model(name, 2)
    checkpoint = read_checkpoint(trained)
    checkpoint.weights, checkpoint.classes = old.state_dict(), Classes(("a", "b", "c"), (1, 2, 3))
    load_for_training(new, checkpoint, Classes(("c", "new"), (1, 2)))
    rows = 9 if name == "RFCN" else 1
    layers = [
        key for key in new.state_dict() if key.endswith(("cls_score.weight", "cls_logits.weight"))
    ]
    for key in layers:
        actual, expected = (model.state_dict()[key].split(rows) for model in (new, old))
        assert torch.equal(actual[0], expected[2]) and not any(
            torch.equal(actual[1], row) for row in expected
        )
        torch.testing.assert_close(actual[2:], expected[3:], rtol=0, atol=0)
    assert layers


def test_evaluation_uses_the_stored_class_mapping_and_masks(scenes, tmp_path):
    changes = {"rename": {"star": "spiky", "gear": "spiky"}, "drop": ["pill"]}
    run = train("CenterNet2", scenes, tmp_path, "SOLVER.MAX_ITER", 1, **changes)
    scores = centernet2.evaluate(run, scenes)
    assert list(scores) == ["bbox", "segm"] and scores == run.scores
    assert [key for key in scores["bbox"] if "-" in key][2:] == ["AP-triangle", "AP-spiky"]


def test_predict_uses_stored_thresholds_and_evaluate_does_not(trained, scenes, tmp_path):
    detector, image = Detector.load(trained), scenes / "train" / "0001.png"
    assert detector.thresholds.tolist() != [0.5] * 6
    all_detections = detector(image, 0)
    expected = all_detections.scores[
        all_detections.scores > detector.thresholds[all_detections.pred_classes]
    ]
    directory = centernet2.predict(detector, image, output=tmp_path)
    written = [entry["score"] for entry in json.loads((directory / "predictions.json").read_text())]
    assert written == pytest.approx(expected.tolist(), abs=1e-4) and 0 < len(expected) < len(
        all_detections
    )
    detector.thresholds.fill_(1)
    assert centernet2.evaluate(detector, scenes)["bbox"] == trained.scores["bbox"]


def test_edited_annotation_changes_ap(trained, scenes, tmp_path):
    content = json.loads((scenes / "train/_annotations.coco.json").read_text())
    for image in content["images"]:
        image["file_name"] = str(scenes / "train" / image["file_name"])
    scores, path = [], tmp_path / "train.json"
    for _ in range(2):
        path.write_text(json.dumps(content))
        scores.append(centernet2.evaluate(trained, path, split="train", output=tmp_path / "out"))
        content["annotations"][0]["bbox"] = [0, 0, 5, 5]
    assert scores[0]["bbox"]["AP"] > scores[1]["bbox"]["AP"]


def test_tiled_inference_on_a_mosaic_matches_its_images(trained, scenes):
    images = [read_image(scenes / "train" / f"{index:04d}.png") for index in range(12)]
    mosaic = np.vstack([np.hstack(images[row : row + 4]) for row in (0, 4, 8)])
    untiled, tiled = (Detector.load(trained, tile=tile) for tile in (False, True))
    expected = Boxes.cat(
        [
            Boxes(
                untiled(image, 0.6).pred_boxes.tensor
                + torch.tensor([160 * (index % 4), 128 * (index // 4)] * 2)
            )
            for index, image in enumerate(images)
        ]
    )

    downscaled, instances = untiled(mosaic, 0.3), tiled(mosaic, 0.3)
    recalls = [
        (pairwise_iou(expected, result.pred_boxes) > 0.5).any(1).float().mean()
        for result in (downscaled, instances)
    ]
    assert (
        recalls[0] < 0.3 < 0.7 < recalls[1] and instances.pred_masks.shape[1:] == mosaic.shape[:2]
    )


@pytest.mark.parametrize(("orientation", "angle"), [(3, 180), (6, 90)])
def test_exif_rotated_image_gives_equal_boxes(orientation, angle, trained, scenes, tmp_path):
    image, exif = Image.open(scenes / "train/0000.png"), Image.Exif()
    exif[0x112] = orientation
    image.save(tmp_path / "a.png")
    image.rotate(angle, expand=True).save(tmp_path / "b.png", exif=exif)
    directory = centernet2.predict(trained, tmp_path, output=tmp_path / "out")
    entries = json.loads((directory / "predictions.json").read_text())
    a, b = ([e["box"] for e in entries if e["file"].endswith(f"{stem}.png")] for stem in "ab")
    assert a == b != []


def test_gpu_checkpoint_runs_on_cpu(trained, scenes, tmp_path, monkeypatch):
    content = torch.load(trained.folder / "model_best.pth")
    content["config"] = content["config"].replace("DEVICE: cpu", "DEVICE: cuda")
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    torch.save(content, tmp_path / "gpu.pth")
    assert b"cuda:0" in (tmp_path / "gpu.pth").read_bytes()
    assert len(Detector.load(tmp_path / "gpu.pth")(scenes / "train/0000.png", 0.5)) > 0


def test_incompatible_detectron2_build_names_the_installer(tmp_path):
    (tmp_path / "detectron2.py").write_text("raise ImportError('_C.so: undefined symbol')")
    command = [sys.executable, "-m", "centernet2", "check", "data"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "undefined symbol" in result.stderr and "centernet2-install-detectron2" in result.stderr
    assert result.returncode == 1 and "Traceback" not in result.stderr


def test_finite_loss_explosion_raises(crowds, tmp_path, monkeypatch):
    run_step = Trainer.run_step

    def run_step_with_rising_loss(trainer):
        run_step(trainer)
        trainer.step.metrics["total_loss"] = 5.0 if trainer.iter < 12 else 20.0

    monkeypatch.setattr(Trainer, "run_step", run_step_with_rising_loss)
    with pytest.raises(TrainingError, match=r"rose from 5 to 20, up to iteration 23.*too high"):
        train("CenterNet2", crowds, tmp_path, "SOLVER.MAX_ITER", 60, "TEST.EVALUATIONS", 1)
