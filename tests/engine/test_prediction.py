"""`Detector`, `evaluate` and `predict` on a trained model."""

import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from config_opts import TRAINED_MODEL
from detectron2.modeling import GeneralizedRCNNWithTTA
from PIL import Image

import centernet2
from centernet2 import Detector
from centernet2.cli import main


@pytest.fixture(scope="module")
def detector(trained):
    return Detector.load(trained, device="cpu")


def test_trained_model_exceeds_minimum_box_and_mask_ap(trained, scenes, capsys):
    main(["eval", str(trained.folder), str(scenes), "--json", "--split", "train"])
    scores = json.loads(capsys.readouterr().out)
    assert scores["bbox"]["AP50"] > 80
    assert scores["segm"]["AP50"] > 70


def test_evaluate_matches_run_metrics_with_and_without_config(trained, scenes):
    for config, opts in ((None, []), ("CenterNet2_demo", TRAINED_MODEL)):
        metrics = centernet2.evaluate(trained, scenes, config=config, device="cpu", opts=opts)
        assert metrics["bbox"] == pytest.approx(trained.scores["bbox"])


def test_all_input_types_give_equal_boxes(detector, scenes):
    path = scenes / "train" / "0000.png"
    array = cv2.imread(str(path))
    images = [
        path,
        Image.open(path),
        Image.open(path).convert("RGBA"),
        array,
        cv2.cvtColor(array, cv2.COLOR_BGR2BGRA),
    ]
    first, *others = (instances.pred_boxes.tensor for instances in detector.predict(images))
    assert len(first) > 0
    assert all(torch.equal(first, other) for other in others)


def test_boxes_are_in_original_image_coordinates(detector, scenes):
    image = Image.open(scenes / "train" / "0000.png")
    small, large = detector(image, 0.6), detector(image.resize((480, 384)), 0.5)
    assert (large.pred_boxes.tensor - 3 * small.pred_boxes.tensor[0]).abs().amax(1).min() < 6
    assert large.pred_masks.shape[1:] == (384, 480)


@pytest.mark.parametrize("shape", [(1, 1), (8, 4000), (4000, 8)])
def test_boxes_stay_inside_images_of_extreme_aspect_ratios(detector, shape):
    boxes = detector(np.zeros(shape, np.uint8), 0).pred_boxes
    assert len(boxes) > 0
    assert (boxes.tensor <= torch.tensor(shape[::-1] * 2)).all()


def test_threshold_equals_filtering_by_score(detector, scenes):
    path = scenes / "valid" / "0000.png"
    all_scores = detector(path, 0).scores
    for threshold in (0.3, 0.6, 1):
        torch.testing.assert_close(
            detector(path, threshold).scores, all_scores[all_scores > threshold], atol=1e-4, rtol=0
        )


def test_predict_processes_valid_files_and_reports_corrupt_file(trained, scenes, tmp_path, capsys):
    source, output = tmp_path / "in", tmp_path / "out"
    source.mkdir()
    scene = scenes / "train" / "0000.png"
    for name in ("a.jpg", "a.png", "B.JPG", "notes.txt"):
        shutil.copy(scene, source / name)
    (source / "broken.jpg").touch()
    video = cv2.VideoWriter(
        str(source / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (160, 128)
    )
    for _ in range(3):
        video.write(cv2.imread(str(scene)))
    video.release()

    with pytest.raises(SystemExit, match="1"):
        main(
            [
                "predict",
                str(trained.folder),
                str(source),
                "--output",
                str(output),
                "TEST.DETECTIONS_PER_IMAGE",
                "1",
            ]
        )
    assert "broken.jpg: the file is empty" in capsys.readouterr().err
    assert {path.name for path in (output / "pictures").iterdir()} == {
        "a.jpg",
        "a.png.jpg",
        "B.JPG.jpg",
        "clip.avi.mp4",
    }
    assert cv2.VideoCapture(str(output / "pictures/clip.avi.mp4")).get(cv2.CAP_PROP_FPS) == 10
    entries = json.loads((output / "predictions.json").read_text())
    assert [entry.get("time") for entry in entries] == [None, None, None, 0, 0.1, 0.2]
    assert set(entries[0]) == {"file", "class_name", "category_id", "score", "box", "mask"}


def test_tta_matches_detectron2(trained, scenes):
    opts = ["TEST.AUG.MIN_SIZES", (112, 128, 160), "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.3]
    detector = Detector.load(trained, opts=opts, device="cpu", tta=True)
    image = cv2.imread(str(scenes / "train" / "0001.png"))
    with torch.no_grad():
        builtin_tta = GeneralizedRCNNWithTTA(detector.cfg, detector.model, batch_size=1)
        inputs = {"image": torch.tensor(image).permute(2, 0, 1), "height": 128, "width": 160}
        expected = builtin_tta([inputs])[0]["instances"]
    actual = detector(image)
    assert len(actual) == len(expected) > 1
    torch.testing.assert_close(actual.scores, expected.scores)
    torch.testing.assert_close(
        actual.pred_boxes.tensor, expected.pred_boxes.tensor.float(), atol=1e-2, rtol=0
    )
    assert (actual.pred_masks != expected.pred_masks).sum() < 1e-3 * expected.pred_masks.sum()


def test_tta_works_at_small_input_size_and_does_not_modify_detector(detector, scenes):
    scores = centernet2.evaluate(detector, scenes, split="train", tta=True, boundary=True)
    assert scores["bbox"]["AP50"] > 60
    assert 0 < scores["boundary"]["AP"] < scores["segm"]["AP"]
    assert not detector.cfg.TEST.AUG.ENABLED
    tta_detector = Detector.load(detector.cfg.MODEL.WEIGHTS, device="cpu", tta=True)
    assert tta_detector(np.zeros((9, 9), np.uint8), 1).pred_masks.shape == (0, 9, 9)
