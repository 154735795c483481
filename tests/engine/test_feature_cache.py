"""The default recipe: training from cached features, with prototypes, on a tiny frozen ViT."""

import pytest
import torch
from detectron2.utils.events import EventStorage
from interruption import interrupt_after_iteration
from small_models import compute_matched_fraction, make_training_batch
from tiny_vit import TINY_FROZEN_VIT, shrink_transformers

import centernet2
from centernet2 import model_zoo
from centernet2.checkpoint import read_checkpoint
from centernet2.data.synthetic.shapes import write_shapes_dataset
from centernet2.engine.feature_cache import FeatureCache, attach_features, use_cached_features
from centernet2.engine.schedule import Schedule
from centernet2.engine.validation import ValidationHook
from centernet2.errors import TrainingError
from centernet2.modeling import build_detector

TINY_RUN = [
    *TINY_FROZEN_VIT,
    *("SEED", 0, "INPUT.TRAIN_SIZE", 64, "TEST.EVALUATIONS", 1, "MODEL.MASK_ON", False),
]


@pytest.fixture(autouse=True)
def tiny_transformers(monkeypatch):
    shrink_transformers(monkeypatch)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    write_shapes_dataset(directory := tmp_path_factory.mktemp("shapes"), 12, 2)
    return directory


def test_cached_features_give_the_losses_of_the_backbone():
    model = build_detector(model_zoo.get_config("CenterNet2_S", TINY_RUN))
    (cached,) = attach_features(model, [make_training_batch()], 1)
    losses = []
    for batch in (make_training_batch(), cached):
        torch.manual_seed(0)
        with EventStorage(), use_cached_features(model.backbone, batch):
            losses.append(model(batch))
        model.backbone.extract_features = None
    torch.testing.assert_close(*losses, rtol=0.02, atol=1e-3)


def iterate_indices(max_iter, max_batches, num_images=40):
    """Return the index in the loader of the batch of each iteration, and the largest pool size."""
    model = build_detector(model_zoo.get_config("CenterNet2_S", TINY_RUN))
    (batch,) = attach_features(model, [make_training_batch()], 1)
    byte_count = 2 * sum(
        t.nbytes for t in (batch[0]["image"], *batch[0]["frozen_features"].values())
    )
    # The masks of the objects count too.
    byte_count += batch[0]["instances"].gt_masks.tensor.nbytes
    limit = ["DATALOADER.FEATURE_CACHE.MAX_GIGABYTES", (max_batches + 0.5) * byte_count / 1e9]
    cfg = model_zoo.get_config("CenterNet2_S", [*TINY_RUN, *limit, "SOLVER.MAX_ITER", max_iter])
    cache = FeatureCache(cfg, model, Schedule(cfg, 0), num_images)
    cache.fill([item | {"index": index} for item in batch] for index in range(1000))
    batches = cache.iterate(seed=0)
    return [next(batches)[0]["index"] for _ in range(max_iter)], len(cache.pool)


@pytest.mark.parametrize(
    ("max_iter", "max_batches", "expected_size", "expected_distinct"),
    [(200, 100, 25, 25), (20, 100, 20, 20), (200, 5, 5, 25), (20, 5, 5, 20), (60, 5, 5, 20)],
)
def test_pool_respects_memory_and_every_epoch_run_sees_every_image(
    max_iter, max_batches, expected_size, expected_distinct
):
    indices, size = iterate_indices(max_iter, max_batches)
    assert size == expected_size
    assert set(indices) == set(range(expected_distinct))


@pytest.mark.parametrize("gigabytes", [3.0, 0.0002])
def test_resumed_run_ends_with_the_weights_of_an_unbroken_one(
    shapes, tmp_path, monkeypatch, gigabytes
):
    opts = [*TINY_RUN, "DATALOADER.FEATURE_CACHE.MAX_GIGABYTES", gigabytes]
    centernet2.train(shapes, output=tmp_path / "unbroken", epochs=2, opts=opts)
    interrupt_after_iteration(monkeypatch, 6)
    with pytest.raises(TrainingError, match="Interrupted"):
        centernet2.train(shapes, output=tmp_path / "resumed", epochs=2, opts=opts)
    centernet2.train(shapes, output=tmp_path / "resumed", resume=True)
    expected, actual = (
        read_checkpoint(tmp_path / name / "model_final.pth").weights
        for name in ("unbroken", "resumed")
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not torch.equal(expected["roi_heads.prototypes.whitening"], torch.eye(32))


def test_model_with_masks_exports_and_fine_tunes_on_other_classes(shapes, tmp_path):
    opts = [*TINY_RUN, "MODEL.MASK_ON", True, "DATALOADER.FEATURE_CACHE.REPEATS", 1]
    run = centernet2.train(shapes, output=tmp_path / "run", epochs=1, opts=opts)
    centernet2.export(run, output=tmp_path / "model.onnx")
    image = next(shapes.rglob("*.png"))
    expected, actual = (
        centernet2.Detector.load(model)(image, threshold=0.02)
        for model in (run, tmp_path / "model.onnx")
    )
    assert compute_matched_fraction(expected[:10], actual, 0.1, 0.01) >= 0.9

    names = read_checkpoint(run).classes.names
    tuned = centernet2.train(
        shapes, weights=run, drop=names[:1], output=tmp_path / "tuned", epochs=0.3
    )
    prototypes = read_checkpoint(tuned).weights["roi_heads.prototypes.class_prototypes"]
    assert prototypes.shape == (len(names) - 1, 32)


def test_slow_validation_is_sampled_instead_of_taking_the_training_time(tmp_path, monkeypatch):
    write_shapes_dataset(tmp_path / "data", 4, 10)
    monkeypatch.setattr(ValidationHook, "MIN_SAMPLE_SIZE", 2)
    monkeypatch.setattr(ValidationHook, "_estimate_eval_seconds", lambda hook: 4000.0)
    opts = [*TINY_RUN, "SOLVER.MAX_ITER", 5]
    run = centernet2.train(tmp_path / "data", output=tmp_path / "run", minutes=60, opts=opts)
    assert read_checkpoint(run).iteration == 4
    assert "validation uses 2 of the 10 images" in (run.folder / "log.txt").read_text()
