"""The validation loss, and what the log and the report say about a run."""

import re

import numpy as np
import pytest
import torch
from config_opts import TINY_RUN
from hotcoco import mask as mask_utils

import centernet2
from centernet2 import Detector
from centernet2.checkpoint import read_checkpoint
from centernet2.engine.summary import find_undertraining_signs
from centernet2.engine.validation_loss import ValidationLossHook
from centernet2.visualization.report import _trace_mask, read_metric_series


def test_validation_loss_separates_from_the_loss_of_memorized_images(trained):
    series = read_metric_series(trained.folder / "metrics.json")
    (first, last), training_losses = series["validation_loss"].values(), series["total_loss"]
    assert list(series["validation_loss"]) == [63, 127]
    assert first == pytest.approx(training_losses[59], rel=0.3)
    assert last > 1.3 * training_losses[max(training_losses)]


def test_validation_loss_does_not_change_training(scenes, tmp_path, monkeypatch):
    opts = [*TINY_RUN, "SOLVER.MAX_ITER", 3, "MODEL.ROI_BOX_HEAD.CLASS_LOSS", "seesaw"]
    weights = []
    monkeypatch.setattr(ValidationLossHook, "MIN_IMAGES", 1)
    for period in (1, 100):
        monkeypatch.setattr(ValidationLossHook, "ITERS_PER_BATCH", period)
        run = centernet2.train(scenes, "CenterNet2_demo", output=tmp_path / str(period), opts=opts)
        assert bool(read_metric_series(run.folder / "metrics.json")["validation_loss"]) == (
            period == 1
        )
        weights.append(read_checkpoint(run.folder / "model_final.pth").weights)
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    for name in ("log.txt", "report.html"):
        assert "too short: it trained for only 0.5 epochs" in (run.folder / name).read_text()


@pytest.mark.parametrize(
    ("epochs", "ap_by_iter", "expected"),
    [
        (40, {20: 10, 80: 30, 100: 30.5}, []),
        (40, {20: 35, 80: 20, 100: 30}, []),
        (40, {100: 30}, []),
        (40, {80: 25, 98: 29.9, 100: 30}, ["box AP was still rising, from 25.0 to 30.0"]),
        (2.5, {}, ["it trained for only 2.5 epochs"]),
    ],
)
def test_undertraining_signs(epochs, ap_by_iter, expected):
    assert find_undertraining_signs(epochs, ap_by_iter) == expected


def test_log_and_report_show_parameters_latency_and_masks(trained):
    count = sum(parameter.numel() for parameter in Detector.load(trained).model.parameters())
    for name in ("log.txt", "report.html"):
        text = (trained.folder / name).read_text(encoding="utf-8")
        assert f"{count / 1e6:.3g} million" in text and "boxes and masks" in text
        assert re.search(r"[1-9]\d* ms per 160x128 image \(cpu", text) and "42.7 epochs" in text
    assert '<path d="M' in text and "before the end" not in text


@pytest.mark.parametrize("step", [1, 2])
def test_mask_outline_follows_the_mask_and_its_hole(step):
    mask = np.zeros((60, 90), np.uint8, order="F")
    mask[10:50, 30:80], mask[20:30, 40:60] = 1, 0
    rle = mask_utils.encode(mask)
    path = _trace_mask(rle | {"counts": rle["counts"].decode()}, step)
    polygons = (
        np.array(re.findall(r"([\d.]+),([\d.]+)", text), float) for text in path.split("Z")[:-1]
    )
    boxes = sorted([*polygon.min(0), *polygon.max(0)] for polygon in polygons)
    np.testing.assert_allclose(boxes, [[30, 10, 80, 50], [40, 20, 60, 30]], atol=step)
