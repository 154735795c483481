"""Keypoint triplets end to end: training, prediction, augmentation, and the heatmap plot."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from config_opts import NO_AUGMENTATION, TINY_BACKBONE
from detectron2.data import transforms as T
from processes import run_in_subprocess
from project_scripts import load_project_script

import centernet2
from centernet2 import Detector, model_zoo
from centernet2.checkpoint import read_checkpoint
from centernet2.data.color_jitter import ColorJitter
from centernet2.data.transforms import build_training_augmentations
from centernet2.errors import ConfigError, TrainingError

TINY_OPTS = [
    *TINY_BACKBONE,
    *("SEED", 0, "TEST.EVALUATIONS", 1, "INPUT.TRAIN_SIZE", 128),
    *("MODEL.FPN.OUT_CHANNELS", 32, "SOLVER.BACKBONE_LR_FACTOR", 0.3),
]
# Corners pair regardless of their embeddings, so that only centers reject wrong boxes.
PAIR_ALL_CORNERS = ["MODEL.TRIPLETS.EMBEDDING_THRESH", 100.0]


@pytest.fixture(scope="module")
def trained_run(scenes, tmp_path_factory):
    opts = [*TINY_OPTS, *NO_AUGMENTATION, "SOLVER.MAX_ITER", 140, "SOLVER.BASE_LR", 0.006]
    output = tmp_path_factory.mktemp("t")
    return centernet2.train(scenes, "Triplets_R18_small", output=output, opts=opts)


def test_triplets_learn_the_training_set(trained_run, scenes):
    single_scale, multi_scale = (
        centernet2.evaluate(trained_run, scenes, split="train", false_discovery=True, tta=tta)
        for tta in (False, True)
    )
    metrics = single_scale["bbox"]
    assert metrics["AP50"] > 50 and metrics["FD50"] == pytest.approx(100 - metrics["AP50"])
    assert multi_scale["bbox"]["AP50"] > 40 and multi_scale != single_scale


def test_gt_centers_raise_ap_and_lower_false_discovery(trained_run, scenes):
    # The model has memorized the training set's centers, so this needs unseen images.
    detector = Detector.load(trained_run, opts=PAIR_ALL_CORNERS)
    kwargs = {"split": "valid", "false_discovery": True}
    predicted = centernet2.evaluate(detector, scenes, **kwargs)["bbox"]
    with_gt = centernet2.evaluate(detector, scenes, true_centres=True, **kwargs)["bbox"]
    assert with_gt["AP"] > predicted["AP"] + 5
    assert with_gt["AP50"] > predicted["AP50"] + 10
    assert with_gt["FD"] < predicted["FD"] - 10


def test_gt_centers_require_a_triplet_model(trained, scenes):
    with pytest.raises(ConfigError, match="true-centres"):
        centernet2.evaluate(trained, scenes, true_centres=True)


@pytest.mark.parametrize("shape", [(1, 1), (8, 4000)])
def test_boxes_stay_inside_images_of_extreme_shapes(trained_run, shape):
    detector = Detector.load(trained_run, opts=PAIR_ALL_CORNERS)
    # The center branch would reject every box in a narrow image of noise.
    del detector.model.keypoint_heads[-1]["centre"]
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    boxes = detector(image, 0).pred_boxes.tensor
    assert len(boxes) > 0 and (boxes <= torch.tensor(shape[::-1] * 2)).all()


def test_input_centers_replace_predicted_centers(trained_run, scenes):
    detector = Detector.load(trained_run)
    image = centernet2.data.image_io.read_image(scenes / "train" / "0000.png")
    best = detector.detect(image)[0]
    center = torch.column_stack([best.pred_boxes.get_centers(), best.pred_classes])
    detections = detector.detect(image, centers=center)
    assert set(detections.pred_classes.tolist()) == {best.pred_classes.item()}
    assert detections.scores[0] > best.scores[0]
    assert len(detector.detect(image, centers=center[:0])) == 0


def test_predictions_and_heatmap_plot(trained_run, scenes, tmp_path):
    script = load_project_script("KeypointTriplets/draw_heatmaps.py")
    image, detector = scenes / "train" / "0000.png", Detector.load(trained_run)
    output_directory = centernet2.predict(trained_run, image, output=tmp_path, threshold=0.2)
    trace = script.trace_keypoints(detector, image, 0.2)
    predictions = json.loads((output_directory / "predictions.json").read_text())
    assert len(predictions) == len(trace.boxes) > 0
    assert list(trace.heatmaps) == ["top_left", "bottom_right", "centre"]
    assert trace.regions[:, 2] - trace.regions[:, 0] == pytest.approx(
        (trace.boxes[:, 2] - trace.boxes[:, 0]) / 3, abs=1e-3
    )
    script.draw_heatmaps(trace).savefig(tmp_path / "heatmaps.png")


def test_torchrun_trains_triplets_on_two_processes(scenes, tmp_path):
    # Forked ranks skip the imports.
    launcher = [
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "--start-method=fork",
        "--run-path",
    ]
    script = Path(centernet2.__file__).with_name("__main__.py")
    command = [script, "train", scenes, "--config", "Triplets_R18_small", "--output", tmp_path]
    args = [*launcher, *command, *TINY_OPTS, "SOLVER.MAX_ITER", 4]
    assert run_in_subprocess(*args, program="from torch.distributed.run import main; main()") == 0
    assert read_checkpoint(tmp_path).iteration == 3


def test_divergence_raises_training_error(scenes, tmp_path):
    opts = [*TINY_OPTS, "SOLVER.MAX_ITER", 30, "SOLVER.BASE_LR", 1e12]
    with pytest.raises(TrainingError, match="too high a learning rate"):
        centernet2.train(scenes, "Triplets_R18_small", output=tmp_path, opts=opts)


@pytest.mark.parametrize("shape", [(480, 640), (90, 1500), (2, 2)])
def test_square_crop_transforms_boxes_with_their_pixels(shape):
    np.random.seed(0)
    opts = ["INPUT.COLOUR_JITTER", 0, "INPUT.LIGHTING", 0]
    augment = build_training_augmentations(model_zoo.get_config("Triplets_HG52", opts))
    for _ in range(10):
        sample = T.AugInput(np.full((*shape, 3), 255, np.uint8))
        box = augment(sample).apply_box(np.array([[0, 0, *shape[::-1]]]))[0].clip(0, 511)
        rows, columns = np.nonzero(sample.image[:, :, 0] > 100)
        assert sample.image.shape == (511, 511, 3)
        expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert expected == pytest.approx(box, abs=1.5)


def test_color_jitter_matches_sequential_blending():
    image = np.random.default_rng(0).integers(0, 256, (6, 7, 3), dtype=np.uint8)
    np.random.seed(1)
    actual = ColorJitter(0.4, 0.1, clip=False).get_transform(image).apply_image(image)
    np.random.seed(1)
    gray, result = (image @ [0.114, 0.587, 0.299])[..., None], image
    for index in np.random.permutation(3):
        factor = np.random.uniform(0.6, 1.4)
        result = factor * result + (1 - factor) * [0, gray.mean(), gray][index]
    shift = actual - result
    assert shift.std((0, 1)).max() < 1e-3 and 0 < np.abs(shift).max() < 15
    np.random.seed(1)
    clipped = ColorJitter(0.4, 0.1, clip=True).get_transform(image).apply_image(image)
    assert clipped.dtype == np.uint8 and clipped == pytest.approx(actual.clip(0, 255), abs=1)
