"""Training the official zoo: pretrained weights, built-in datasets, samplers and self-training."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import timm
import torch
from processes import run_on_two_ranks

import centernet2
from centernet2 import Detector, model_zoo
from centernet2.checkpoint import read_checkpoint
from centernet2.data.samplers import ClassAwareSampler
from centernet2.engine import Trainer
from centernet2.engine.splits import TrainingData
from centernet2.errors import DataError, WeightsError

DLA = "CenterNet2_DLA-BiFPN-P3_4x"
TINY = [
    *("SEED", 0, "MODEL.DEVICE", "cpu", "SOLVER.MAX_ITER", 2, "SOLVER.IMS_PER_BATCH", 2),
    *("INPUT.MIN_SIZE_TRAIN", (128,), "INPUT.MIN_SIZE_TEST", 128, "INPUT.TRAIN_SIZE", 128),
    *("INPUT.SCALE_RANGE", (1.0, 1.0), "TEST.EVALUATIONS", 1, "MODEL.ROI_BOX_HEAD.FC_DIM", 16),
    *("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 16, "MODEL.CENTERNET.POST_NMS_TOPK_TEST", 5),
    *("SOLVER.BASE_LR", 0.001),
]


@pytest.fixture
def imagenet_dla(monkeypatch):
    """timm's DLA-34 with random weights, in place of the download."""
    model = timm.create_model("dla34").eval()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: model)
    return model


def build_trainer(name, scenes, output, *opts):
    classes = ["MODEL.ROI_HEADS.NUM_CLASSES", 6, "MODEL.CENTERNET.NUM_CLASSES", 6]
    cfg = model_zoo.get_config(name, [*TINY, *classes, "OUTPUT_DIR", output, *opts])
    return Trainer(cfg, TrainingData.from_source(scenes, cfg))


@pytest.mark.parametrize("source", ["", "detectron2://ImageNetPretrained/MSRA/R-50.pkl", "file"])
def test_dla_starts_from_imagenet_weights(source, imagenet_dla, scenes, tmp_path):
    if source == "file":
        torch.save(imagenet_dla.state_dict(), source := tmp_path / "dla34.pth")
    trainer = build_trainer(DLA, scenes, tmp_path, "MODEL.WEIGHTS", source)
    trainer.resume_or_load()
    bottom_up, x = (
        trainer.detection_model.backbone.bottom_up.backbone.eval(),
        torch.randn(1, 3, 64, 64),
    )
    with torch.no_grad():
        actual, expected = bottom_up(x)["dla5"], imagenet_dla.forward_features(x)
    assert (
        actual - expected
    ).norm() < 1e-3 * expected.norm() and not bottom_up.needs_pretrained_weights


def test_missing_imagenet_weights_raise_only_in_training(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: open(tmp_path / "offline"))  # noqa: SIM115
    trainer, x = build_trainer(DLA, scenes, tmp_path), torch.zeros(2, 3, 128, 128)
    trainer.detection_model.backbone.eval()(x)
    for start in (trainer.resume_or_load, lambda: trainer.detection_model.backbone.train()(x)):
        with pytest.raises(WeightsError, match=r"dla34-ba72cf86\.pth"):
            start()
    with pytest.raises(WeightsError, match="Res2Net-detectron2"):
        read_checkpoint(tmp_path / "r2_101.pkl")


@pytest.mark.parametrize("name", [DLA, "CenterNet2_DLA-BiFPN-P5_640_16x", "CenterNet-S4_DLA_8x"])
def test_training_on_two_ranks(name, scenes, tmp_path):
    command = ["train", scenes, "--config", name, "--output", tmp_path]
    run_on_two_ranks(*command, *TINY, "MODEL.DLA.PRETRAINED", False, "INPUT.TRAIN_SIZE", 256)
    assert Detector.load(tmp_path).class_names[0] == "disc"


def test_builtin_datasets_load_from_detectron2_datasets(scenes, tmp_path):
    (tmp_path / "objects365/annotations").mkdir(parents=True)
    for split, directory in (("train", "train"), ("val", "valid")):
        shutil.copytree(scenes / directory, tmp_path / "objects365" / split)
        labels = tmp_path / f"objects365/annotations/objects365_{split}.json"
        shutil.copy(scenes / directory / "_annotations.coco.json", labels)
    arguments = ["--config-file", "O365_CenterNet2_R50_1x", *TINY, "OUTPUT_DIR", tmp_path / "run"]
    arguments += ["MODEL.WEIGHTS", "", "MODEL.RESNETS.NORM", "GN"]
    script = model_zoo.CONFIG_DIR.parent / "train_net.py"
    environment = os.environ | {"DETECTRON2_DATASETS": str(tmp_path)}
    subprocess.run([sys.executable, script, *map(str, arguments)], check=True, env=environment)
    assert "AP-disc" in (tmp_path / "run/inference/objects365_val/scores.json").read_text()


def test_class_aware_sampler_balances_classes():
    labels = [[0, 0], [0], [0], [0, 1], [2]]
    records = [
        {"annotations": [{"category_id": label} for label in image_labels]}
        for image_labels in labels
    ]
    counts = Counter(itertools.islice(ClassAwareSampler(records, seed=0), 12_000))
    frequencies = [counts[index] / 4000 for index in range(5)]
    assert frequencies == pytest.approx([0.25, 0.25, 0.25, 1.25, 1], abs=0.05)


def test_pseudo_labeled_images_are_added_to_the_training_split(trained, scenes, tmp_path):
    unlabeled = shutil.copytree(scenes / "train", tmp_path / "unlabeled")
    sources = [unlabeled, scenes / "valid"]
    directory = centernet2.predict(trained, sources, output=tmp_path / "predictions", labels=True)
    content = json.loads((path := directory / "model_labelled.json").read_text())
    assert len(content["annotations"]) == len(
        json.loads((directory / "predictions.json").read_text())
    )
    copy_ids = {item["id"] for item in content["images"] if "unlabeled" in item["file_name"]}
    # Classes are matched by name, whatever their ids.
    for item in (*content["categories"], *content["annotations"]):
        key = "id" if "name" in item else "category_id"
        item[key] = 100 - item[key]
    path.write_text(json.dumps(content))
    cfg = model_zoo.get_config("CenterNet2_demo", ["DATASETS.EXTRA", [str(path)]])
    data = TrainingData.from_source(scenes, cfg)
    assert len(data.train.records) == 12 + len(copy_ids) > 12
    names = {item["id"]: item["name"] for item in content["categories"]}
    added = [item for record in data.train.records[12:] for item in record["annotations"]]
    assert [data.train.classes.names[item["category_id"]] for item in added] == [
        names[item["category_id"]]
        for item in content["annotations"]
        if item["image_id"] in copy_ids
    ]
    opts = ["SOLVER.MAX_ITER", 2]
    run = centernet2.train(scenes, weights=trained, extra=[path], output=tmp_path / "r", opts=opts)
    assert f"Training on {12 + len(copy_ids)} images" in (run.folder / "log.txt").read_text()

    for category in content["categories"]:
        category["name"] += "s"
    path.write_text(json.dumps(content))
    with pytest.raises(DataError, match="which is not in the dataset"):
        TrainingData.from_source(scenes, cfg)
