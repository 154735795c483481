"""Metrics are computed on images that the model was not trained on, unless the user asks."""

import hashlib
import json
import shutil

import pytest
import torch
from dataset_files import IMAGE, build_noise_image, build_voc, build_voc_object, write_files
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances

import centernet2
from centernet2 import Detector, model_zoo
from centernet2.api import export as exporting
from centernet2.checkpoint import read_checkpoint
from centernet2.cli import main
from centernet2.data.partition import encode_image_set, exclude_image_set
from centernet2.data.synthetic.shapes import write_shapes_dataset
from centernet2.engine import Trainer
from centernet2.engine.evaluation import evaluate_split
from centernet2.engine.splits import TrainingData, load_evaluation_split, load_unseen_split
from centernet2.errors import DataError

ANNOTATIONS = "_annotations.coco.json"
OPTS = ["SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 0, "SOLVER.IMS_PER_BATCH", 1, "SEED", 0]


@pytest.fixture(scope="module")
def release_directory(sample_data):
    """A trained run of release 0.4.0, its export, and its dataset."""
    return sample_data.parent / "reference/format-1"


@pytest.fixture(scope="module")
def one_split(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_shapes_dataset(root, train=20, valid=0, seed=7)
    return (root / "train").rename(root / "cells")


@pytest.fixture(scope="module")
def run(release_directory, one_split, tmp_path_factory):
    return fine_tune(one_split, release_directory / "run", tmp_path_factory.mktemp("run"))


def fine_tune(data, weights, output, **kwargs):
    return centernet2.train(data, weights=weights, output=output, device="cpu", opts=OPTS, **kwargs)


def load_default_split(model, data, split=None):
    detector = Detector.load(model, device="cpu")
    return load_unseen_split(data, split, detector.cfg, detector.training_images)


def get_image_ids(split):
    return sorted(record["image_id"] for record in split.records)


def write_subset(source, image_ids, directory):
    content = json.loads((source / ANNOTATIONS).read_text())
    content["images"] = [item for item in content["images"] if item["id"] in image_ids]
    content["annotations"] = [
        item for item in content["annotations"] if item["image_id"] in image_ids
    ]
    shutil.rmtree(directory, ignore_errors=True)
    write_files(directory, {ANNOTATIONS: content})
    for image in content["images"]:
        shutil.copy(source / image["file_name"], directory)
    return directory


def test_eval_reproduces_the_metrics_of_a_run_with_one_split(run, one_split, capsys, tmp_path):
    moved = shutil.copytree(one_split, tmp_path / "moved")
    main(["eval", str(run.folder), str(moved), "--json", "--device", "cpu"])
    assert json.loads(capsys.readouterr().out) == run.scores and run.scores["bbox"]["AP"] > 1
    held_out = load_default_split(run, one_split, "held-out")
    assert (held_out.name, len(held_out.records)) == ("held-out", 3)
    assert len(load_default_split(run, one_split, "all").records) == 20


def test_training_images_are_skipped_in_any_dataset(run, one_split, tmp_path):
    held_out_ids = get_image_ids(load_default_split(run, one_split))
    training_ids = sorted(set(range(20)) - set(held_out_ids))
    mixed = write_subset(one_split, [*held_out_ids[:2], *training_ids[:5]], tmp_path / "test")
    assert get_image_ids(load_default_split(run, mixed)) == held_out_ids[:2]
    with pytest.raises(DataError, match=r"none is unseen.* --split all"):
        centernet2.evaluate(run, write_subset(one_split, training_ids, tmp_path / "seen"))


def test_fine_tuning_inherits_training_images_and_does_not_validate_on_them(
    run, one_split, tmp_path
):
    held_out_ids = get_image_ids(load_default_split(run, one_split))
    first, second = sorted(set(range(20)) - set(held_out_ids))[:2]
    write_subset(one_split, [held_out_ids[0], first], tmp_path / "data/train")
    write_subset(one_split, [*held_out_ids[1:], second], tmp_path / "data/valid")
    child = fine_tune(tmp_path / "data", run, tmp_path / "child")
    assert "the 2 images of “valid”" in (child.folder / "report.html").read_text("utf-8")
    assert get_image_ids(load_default_split(child, one_split)) == held_out_ids[1:]
    assert centernet2.evaluate(child, tmp_path / "data", device="cpu") == child.scores


def test_earlier_releases_get_the_held_out_split_by_its_rule(
    run, release_directory, one_split, tmp_path
):
    content = torch.load(run.folder / "model_best.pth")
    del content["training_images"], content["validation_hash"]
    torch.save(content, path := tmp_path / "model_best.pth")
    by_hash = sorted(range(20), key=lambda key: hashlib.sha1(b"%04d.png" % key).digest())
    for model in (path, release_directory / "model.onnx"):
        assert get_image_ids(load_default_split(model, one_split)) == sorted(by_hash[:3])
        assert len(load_default_split(model, release_directory / "scenes").records) == 3
    # This run had a validation split, so it held nothing out.
    assert len(load_default_split(release_directory / "run", one_split).records) == 20


def test_int8_evaluates_the_held_out_images_and_calibrates_on_others(run, one_split):
    calibration, evaluation = exporting._load_int8_splits(one_split, Detector.load(run))
    assert get_image_ids(evaluation) == get_image_ids(load_default_split(run, one_split))
    assert sorted(get_image_ids(calibration) + get_image_ids(evaluation)) == list(range(20))


def test_int8_sample_of_a_benchmark_has_only_its_own_ground_truth(
    release_directory, one_split, tmp_path, monkeypatch
):
    detector = Detector.load(release_directory / "run", device="cpu")
    monkeypatch.setattr(exporting, "_NUM_EVALUATION_IMAGES", 4)
    register_coco_instances(name := "coco_2099_val", {}, str(one_split / ANNOTATIONS), one_split)
    try:
        assert load_evaluation_split(name).benchmark
        _, sample = exporting._load_int8_splits(name, detector)
    finally:
        DatasetCatalog.remove(name), MetadataCatalog.remove(name)
    subset = write_subset(one_split, get_image_ids(sample), tmp_path / "val")
    expected = centernet2.evaluate(detector, subset)["bbox"]["AP"]
    assert evaluate_split(detector, sample, None).metrics["bbox"]["AP"] == expected > 1


def test_resume_reevaluates_the_best_checkpoint_only_if_validation_changed(
    run, one_split, tmp_path, monkeypatch
):
    output = shutil.copytree(run.folder, tmp_path / "run")
    validate, calls = Trainer.validate, []
    monkeypatch.setattr(Trainer, "validate", lambda trainer: calls.append(1) or validate(trainer))
    assert centernet2.train(one_split, output=output, resume=True).scores == run.scores
    assert len(calls) == 1

    # The best weights differ from the latest, and have an AP that no evaluation could exceed.
    best = torch.load(output / "model_best.pth")
    best["scores"]["held-out"]["bbox"]["AP"] = 101.0
    torch.save(best, output / "model_best.pth")
    last = torch.load(output / "model_last.pth")
    last["model"]["proposal_generator.centernet_head.agn_hm.bias"].fill_(-100)
    torch.save(last, output / "model_last.pth")
    write_shapes_dataset(data := tmp_path / "data", train=2, valid=3, seed=8)
    expected = centernet2.evaluate(run, data, device="cpu")
    assert centernet2.train(data, output=output, resume=True).scores == expected
    assert read_checkpoint(output).scores == {"valid": expected} and len(calls) == 3
    assert read_checkpoint(output / "model_final.pth").scores != {"valid": expected}
    assert "“valid”" in (output / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("class_names", "expected"), [("aab", [["a"]]), ("ab", []), ("a", [])], ids=str
)
def test_tiny_dataset_holds_out_one_image_if_no_class_is_lost(class_names, expected, tmp_path):
    for index, name in enumerate(class_names):
        write_files(
            tmp_path, {f"{index}.png": IMAGE, f"{index}.xml": build_voc(build_voc_object(name))}
        )
    data = TrainingData.from_source(tmp_path, model_zoo.get_config("CenterNet2_demo"))
    actual = [
        [class_names[int(record["image_id"])] for record in split.records] for split in data.tests
    ]
    assert actual == expected and len(data.train.records) == len(class_names) - len(expected)


def test_shared_checkpoints_have_no_local_paths(release_directory, run, one_split, tmp_path):
    extra = write_subset(one_split, [0], tmp_path / "extra")
    child = fine_tune(release_directory / "scenes", run, tmp_path / "run", extra=[extra])
    for name in ("model_best.pth", "model_final.pth"):
        assert str(tmp_path.parent).encode() not in (child.folder / name).read_bytes()
    assert str(extra) in read_checkpoint(child.folder / "model_last.pth").config


def test_record_of_100000_images_is_small_and_exact():
    records = [{"content_hash": hashlib.sha1(b"%d" % key).hexdigest()} for key in range(110_000)]
    image_set = encode_image_set(records[:100_000])
    assert len(image_set) == 800_000
    assert exclude_image_set(records, image_set) == records[100_000:]


def test_stored_image_hashes_are_stable(tmp_path):
    """Model files store these hashes, so a new definition would make their images look unseen."""
    write_files(tmp_path, {"a.png": build_noise_image(), "a.xml": build_voc()})
    assert encode_image_set(load_evaluation_split(tmp_path).records) == "k23NNx7h"
