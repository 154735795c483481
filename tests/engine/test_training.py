"""Training runs: resuming, checkpoints, divergence, auto-configuration and several ranks."""

import json
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from config_opts import NO_AUGMENTATION, TRAINED_MODEL
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer
from interruption import interrupt_after_iteration
from processes import SCRIPT_PROGRAM, run_in_subprocess, run_on_two_ranks

import centernet2
from centernet2 import model_zoo
from centernet2.api.train import build_auto_config
from centernet2.checkpoint import read_checkpoint
from centernet2.config import KeyPolicy, get_default_config, merge_overrides, select_values
from centernet2.engine import Trainer
from centernet2.engine.auto_config import TrainingDuration
from centernet2.engine.checkpointer import TrainerCheckpointer
from centernet2.engine.schedule import Schedule
from centernet2.errors import ConfigError, TrainingError

TRAIN_NET = Path(__file__).parents[2] / "train_net.py"
TINY = [*TRAINED_MODEL, "SEED", 0, "INPUT.TRAIN_SIZE", 96]


def train(data, output, *opts, **kwargs):
    opts = [*TINY, *opts]
    return centernet2.train(data, "CenterNet2_demo", output=output, opts=opts, **kwargs)


def count_completed_iters(run):
    return read_checkpoint(run / "model_last.pth").iteration + 1


def test_interrupted_run_resumes_with_its_optimizer_and_learning_rate(
    scenes, tmp_path, monkeypatch
):
    interrupt_after_iteration(monkeypatch, 2)
    with pytest.raises(TrainingError, match="--resume continues"):
        train(scenes, tmp_path, "TEST.EVALUATIONS", 1, epochs=2)
    assert count_completed_iters(tmp_path) == 3
    with pytest.raises(ConfigError, match="contains an earlier run"):
        train(scenes, tmp_path)

    train(scenes, tmp_path, resume=True)
    optimizer = read_checkpoint(tmp_path / "model_last.pth").training_state["step"]["optimizer"]
    assert count_completed_iters(tmp_path) == optimizer["state"][0]["step"] == 6
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(0.002 * (1 - 3**0.5 / 2) / 2)

    train(scenes, tmp_path, resume=True, epochs=3)
    assert count_completed_iters(tmp_path) == 9


def test_final_iteration_writes_each_checkpoint_once(scenes, tmp_path, monkeypatch):
    saved, write = [], TrainerCheckpointer.write

    def record_and_write(checkpointer, filename, **fields):
        saved.append(filename)
        write(checkpointer, filename, **fields)

    monkeypatch.setattr(TrainerCheckpointer, "write", record_and_write)
    run = train(scenes, tmp_path, "SOLVER.MAX_ITER", 1)
    assert saved == ["model_last.pth", "model_final.pth", "model_best.pth"]
    assert read_checkpoint(tmp_path / "model_final.pth").scores == {"valid": run.scores}


def test_failed_final_evaluation_still_saves_weights(scenes, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "validate", lambda trainer: 1 / 0)
        train(scenes, tmp_path, "SOLVER.MAX_ITER", 1)
    assert read_checkpoint(tmp_path / "model_final.pth").iteration == 0
    assert train(scenes, tmp_path, resume=True).scores and count_completed_iters(tmp_path) == 1


@pytest.mark.parametrize("trainer_class", [Trainer, DefaultTrainer])
def test_trainer_api_on_a_registered_dataset(trainer_class, scenes, tmp_path):
    name = trainer_class.__name__
    register_coco_instances(name, {}, scenes / "train/_annotations.coco.json", scenes / "train")
    opts = [
        *("DATASETS.TRAIN", [name], "DATASETS.TEST", [], "MODEL.ROI_HEADS.NUM_CLASSES", 6),
        *("SOLVER.MAX_ITER", 2, "SOLVER.WARMUP_ITERS", 0, "DATALOADER.NUM_WORKERS", 0),
        *("SOLVER.CLIP_GRADIENTS.CLIP_TYPE", "value", "INPUT.MASK_FORMAT", "bitmask"),
        *("INPUT.MIN_SIZE_TRAIN", [128], "INPUT.MIN_SIZE_TEST", 128, "OUTPUT_DIR", tmp_path),
    ]
    cfg = model_zoo.get_config("CenterNet2_demo", TINY + opts)
    if trainer_class is DefaultTrainer:
        unsupported = KeyPolicy.CUSTOM_OPTIMIZER | KeyPolicy.CUSTOM_LOADER | KeyPolicy.CUSTOM_LOOP
        merge_overrides(cfg, select_values(get_default_config(), unsupported))
    trainer = trainer_class(cfg)
    trainer.resume_or_load(resume=False)
    trainer.train()
    assert (tmp_path / "model_final.pth").is_file()
    cfg.DATASETS.TEST = (name,)
    assert Trainer.test(cfg, trainer.model)["bbox"]["AP-disc"] >= 0


def test_divergence_raises_and_saves_no_checkpoint(scenes, tmp_path):
    with pytest.raises(TrainingError, match="too high a learning rate"):
        train(
            scenes, tmp_path, "SOLVER.BASE_LR", 1e12, "SOLVER.MAX_ITER", 60, "TEST.EVALUATIONS", 1
        )
    assert not list(tmp_path.glob("*.pth"))


def test_heatmap_collapse_raises(scenes, tmp_path):
    opts = ["MODEL.CENTERNET.PRIOR_PROB", 1e-9, "SOLVER.MAX_ITER", 3, "TEST.EVALUATIONS", 1]
    with pytest.raises(TrainingError, match="heatmap collapsed"):
        train(scenes, tmp_path, *opts)


def test_mixed_precision_and_the_federated_loss_train(scenes, tmp_path, monkeypatch):
    dtypes = set()
    conv2d = torch.nn.functional.conv2d
    monkeypatch.setattr(
        torch.nn.functional, "conv2d", lambda *args: (dtypes.add((y := conv2d(*args)).dtype), y)[1]
    )
    opts = ["MODEL.CENTERNET.USE_DEFORMABLE", True, "MODEL.ROI_BOX_HEAD.USE_FED_LOSS", True]
    opts += ["SOLVER.AMP.ENABLED", True, "SOLVER.MAX_ITER", 2, "TEST.EVALUATIONS", 1]
    train(scenes, tmp_path, *opts)
    assert torch.bfloat16 in dtypes
    annotations = json.loads((scenes / "train/_annotations.coco.json").read_text())["annotations"]
    counts = [
        len({item["image_id"] for item in annotations if item["category_id"] == key})
        for key in range(1, 7)
    ]
    saved = read_checkpoint(tmp_path).weights["roi_heads.box_predictor.0.freq_weight"]
    assert saved.square().tolist() == pytest.approx(counts)


def test_fine_tuning_keeps_weights_and_resets_classes_and_iteration(trained, scenes, tmp_path):
    content = json.loads((scenes / "train/_annotations.coco.json").read_text())
    for image in content["images"]:
        image["file_name"] = str(scenes / "train" / image["file_name"])
    content["categories"] = [{"id": key, "name": f"group {key % 2}"} for key in range(1, 7)]
    (tmp_path / "labels.json").write_text(json.dumps(content))
    opts = ["MODEL.DEVICE", "cpu", "SOLVER.BASE_LR", 0]
    run = centernet2.train(
        tmp_path / "labels.json", weights=trained, output=tmp_path / "run", epochs=0.1, opts=opts
    )
    before, after = read_checkpoint(trained), read_checkpoint(run)
    assert (after.iteration, len(after.classes)) == (0, 2)
    assert torch.equal(
        *(item.weights["roi_heads.box_head.0.fc1.weight"] for item in (before, after))
    )


@pytest.mark.parametrize(
    "key", ["SOLVER.LR_SCHEDULER_NAME", "SOLVER.OPTIMIZER", "INPUT.RANDOM_FLIP", "INPUT.CUSTOM_AUG"]
)
def test_unknown_names_in_the_config_raise_config_error(key, scenes, tmp_path):
    with pytest.raises(ConfigError):
        train(scenes, tmp_path, key, "unknown")


def auto_configure(name, data, *opts, **duration):
    base = model_zoo.get_config(name, ["MODEL.DEVICE", "cpu"])
    return build_auto_config(base, opts, data, TrainingDuration(**duration))[0]


def test_auto_configuration_scales_the_official_schedule(scenes):
    cfg = auto_configure(
        "CenterNet2_R50_1x", scenes, "SOLVER.IMS_PER_BATCH", 2, "SOLVER.MAX_ITER", 90
    )
    solver = cfg.SOLVER
    assert (cfg.MODEL.ROI_HEADS.NUM_CLASSES, solver.BASE_LR, solver.STEPS, solver.WARMUP_ITERS) == (
        6,
        0.0025,
        (60, 80),
        4,
    )
    with pytest.raises(ConfigError, match="NUM_CLASSES is set to 80"):
        auto_configure("CenterNet2_R50_1x", scenes, "MODEL.ROI_HEADS.NUM_CLASSES", 80)


def test_schedule_fills_its_time_limit_when_iterations_slow_down(scenes, monkeypatch):
    clock = [10.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    schedule = Schedule(auto_configure("CenterNet2_demo", scenes, minutes=1), start_time=0)
    schedule.reserved_seconds = 5
    while not schedule.is_finished:
        schedule.start_step()
        clock[0] += 0.25 if clock[0] < 30 else 1
        schedule.finish_step()
        assert schedule.progress == pytest.approx((clock[0] - 10) / 45, abs=0.03)
    assert 54 <= clock[0] <= 55


RECORD_WEIGHTS = """
import os, torch
from centernet2.config import KeyPolicy, get_default_config, merge_overrides, select_values
from centernet2.engine import Trainer
from centernet2.api.train_net import main

train = Trainer.train
def train_and_record(self):
    train(self)
    torch.save(dict(self.detection_model.named_parameters()), f"rank{os.environ['RANK']}.pt")
Trainer.train = train_and_record
main()
"""


def test_two_ranks_have_equal_weights_and_the_metrics_of_one(
    trained, scenes, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    common = ["--config-file", "CenterNet2_demo", "--data", scenes]
    overrides = [*map(str, TRAINED_MODEL), "OUTPUT_DIR", "run"]
    start = ["MODEL.WEIGHTS", trained.folder, "SOLVER.BASE_LR", 1e-4]
    length = ["SOLVER.MAX_ITER", 3, "TEST.EVALUATIONS", 1]
    run_on_two_ranks(*common, *overrides, *start, *length, program=RECORD_WEIGHTS)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    name = "roi_heads.box_head.0.fc1.weight"
    assert not torch.equal(first[name], read_checkpoint(trained).weights[name])

    evaluation = [*common, "--eval-only", "--num-gpus", "2", *overrides, "MODEL.WEIGHTS", "run"]
    assert run_in_subprocess(TRAIN_NET, *evaluation, program=SCRIPT_PROGRAM) == 0
    expected = centernet2.evaluate(tmp_path / "run", scenes, device="cpu")["bbox"]
    assert expected["AP"] > 0
    for directory in ("valid", "scenes"):
        assert json.loads((tmp_path / "run/inference" / directory / "scores.json").read_text())[
            "bbox"
        ] == pytest.approx(expected)


POINT_REND = {
    "MODEL.ROI_MASK_HEAD.NAME": "PointRendMaskHead",
    "MODEL.ROI_MASK_HEAD.POOLER_TYPE": "",
    "MODEL.ROI_MASK_HEAD.POINT_HEAD_ON": True,
    "MODEL.ROI_MASK_HEAD.IN_FEATURES": ["p3"],
    "MODEL.ROI_MASK_HEAD.FC_DIM": 128,
    "MODEL.POINT_HEAD.IN_FEATURES": ["p3"],
    "MODEL.POINT_HEAD.FC_DIM": 64,
}


@pytest.mark.parametrize("head", [{}, POINT_REND], ids=["Mask R-CNN", "PointRend"])
def test_mask_heads_overfit_four_images(head, sample_data, tmp_path):
    directory = sample_data / "coco_sample"
    content = json.loads((directory / "instances.json").read_text())
    counts = Counter(item["image_id"] for item in content["annotations"])
    image_ids = sorted(key for key, count in counts.items() if 2 <= count <= 5)[:4]
    content["annotations"] = [
        item for item in content["annotations"] if item["image_id"] in image_ids
    ]
    content["images"] = [
        image | {"file_name": str(directory / "images" / image["file_name"])}
        for image in content["images"]
        if image["id"] in image_ids
    ]
    (tmp_path / "train.json").write_text(json.dumps(content))
    opts = [
        *NO_AUGMENTATION,
        *("SOLVER.MAX_ITER", 200, "SOLVER.IMS_PER_BATCH", 2, "SOLVER.BASE_LR", 0.003),
        *("TEST.EVALUATIONS", 1, "INPUT.TRAIN_SIZE", 192, "INPUT.COLOUR_JITTER", 0.0),
        *("MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK", False),
        *(token for pair in head.items() for token in pair),
    ]
    run = train(tmp_path / "train.json", tmp_path / "run", *opts)
    assert centernet2.evaluate(run, tmp_path / "train.json", split="train")["segm"]["AP50"] >= 80
