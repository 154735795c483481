"""Batched inference returns what one image at a time does, in input order."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from small_models import MODELS, build_small_detector, compute_matched_fraction, make_image

import centernet2
from centernet2.errors import ConfigError, DataError
from centernet2.inference.backends.torch import TorchBackend

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The first and third are resized to 128x160 and 128x149, and so share a padded shape.
SIZES = [(96, 120), (130, 90), (96, 112), (96, 120), (130, 90), (96, 120)]
IMAGES = [make_image(*size, seed=seed) for seed, size in enumerate(SIZES)]


@pytest.fixture(autouse=True)
def disable_tf32(monkeypatch):
    """TF32 rounding on a GPU depends on the batch size."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def record_batch_sizes(monkeypatch):
    sizes, launch = [], TorchBackend.launch
    monkeypatch.setattr(
        TorchBackend,
        "launch",
        lambda self, batch: sizes.append(len(batch)) or launch(self, batch),
    )
    return sizes


def assert_same_detections(expected, actual):
    for single, batched in zip(expected, actual, strict=True):
        assert (len(batched), batched.image_size) == (len(single), single.image_size)
        assert compute_matched_fraction(single, batched, box_atol=0.01, score_atol=1e-4) == 1


@pytest.mark.parametrize("static_shapes", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_batched_detections_equal_unbatched_detections(name, static_shapes, monkeypatch):
    detector = build_small_detector(name, DEVICE)
    expected = list(map(detector.detect, IMAGES))
    batch_sizes = record_batch_sizes(monkeypatch)
    monkeypatch.setattr(TorchBackend, "_uses_static_shapes", lambda *_: static_shapes)
    assert_same_detections(expected, detector.detect_all(IMAGES, batch_size=2))
    # Triplets center each image on its canvas, so only equal sizes share a batch.
    assert sorted(batch_sizes) == ([1, 1, 2, 2] if name == "KeypointTriplets" else [2, 2, 2])


@pytest.mark.parametrize("key", ["TEST.TILE.ENABLED", "TEST.AUG.ENABLED"])
def test_tiles_and_augmented_views_are_batched(key, monkeypatch):
    detector = build_small_detector("CenterNet2", DEVICE, {key: True, "TEST.TILE.SIZE": 96})
    expected = list(detector.detect_all(IMAGES[:2], batch_size=1))
    batch_sizes = record_batch_sizes(monkeypatch)
    assert_same_detections(expected, detector.detect_all(IMAGES[:2], batch_size=2))
    assert set(batch_sizes) == {2}


def test_predict_is_safe_with_a_reused_frame_buffer():
    detector, frames = (
        build_small_detector("CenterNet2", DEVICE),
        [IMAGES[index] for index in (0, 3, 5)],
    )
    buffer = np.empty_like(frames[0])

    def read_frames():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    assert_same_detections(map(detector, frames), detector.predict(read_frames(), batch_size=3))


@pytest.mark.parametrize("bad_image", ["missing.jpg", np.zeros((4, 4, 7), np.uint8)])
def test_results_before_a_bad_image_are_yielded(bad_image):
    detector = build_small_detector("RFCN", DEVICE)
    results = detector.predict([*IMAGES[:3], bad_image, IMAGES[0]], batch_size=2)
    assert_same_detections(map(detector, IMAGES[:3]), [next(results) for _ in range(3)])
    with pytest.raises(DataError):
        next(results)


def test_out_of_memory_batch_falls_back_to_single_images(monkeypatch):
    detector, launch = build_small_detector("RFCN", DEVICE), TorchBackend._launch

    def launch_one(self, batch):
        if len(batch) > 1:
            raise torch.OutOfMemoryError
        return launch(self, batch)

    monkeypatch.setattr(TorchBackend, "_launch", launch_one)
    assert_same_detections(map(detector, IMAGES), detector.predict(IMAGES, batch_size=2))


def test_batch_size_must_be_positive():
    with pytest.raises(ConfigError, match="must be positive, not 0"):
        build_small_detector("RFCN").predict(IMAGES, batch_size=0)


def test_predict_command_batches_files(tmp_path, monkeypatch):
    detector = build_small_detector("RFCN", DEVICE)
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    paths, batch_sizes, results = sorted(tmp_path.iterdir()), record_batch_sizes(monkeypatch), []
    for batch_size in (1, 2):
        output = tmp_path / f"batch-{batch_size}"
        centernet2.predict(detector, paths, output=output, threshold=0, batch_size=batch_size)
        results.append(json.loads((output / "predictions.json").read_text()))
    assert batch_sizes == [1] * 6 + [2] * 3
    assert len(results[0]) > 6
    for single, batched in zip(*results, strict=True):
        assert (batched["file"], batched["score"]) == (
            single["file"],
            pytest.approx(single["score"], abs=1e-4),
        )


@pytest.mark.parametrize("fixed", [False, True])
def test_evaluation_does_not_depend_on_the_batch_size(trained, scenes, fixed, monkeypatch):
    expected = centernet2.evaluate(trained, scenes, fixed=fixed, batch_size=1)
    batch_sizes = record_batch_sizes(monkeypatch)
    actual = centernet2.evaluate(trained, scenes, fixed=fixed, batch_size=2)
    assert sorted(batch_sizes) == [1, 2, 2]
    for task in ("bbox", "segm"):
        assert actual[task]["AP"] == pytest.approx(expected[task]["AP"], abs=0.1)
        assert expected[task]["AP"] > 1
