"""Training, evaluation and challenge submissions on LVIS files."""

import json
import shutil
from collections import Counter

import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances, register_lvis_instances
from processes import run_on_two_ranks

import centernet2
from centernet2 import Detector
from centernet2.cli import main
from centernet2.data import load_dataset
from centernet2.engine.splits import load_evaluation_split
from centernet2.errors import ConfigError, DataError
from centernet2.evaluation import load_ground_truth, submission
from centernet2.evaluation.from_split import build_ground_truth
from centernet2.evaluation.limits import DetectionLimits


@pytest.fixture(scope="module")
def challenge(scenes, tmp_path_factory):
    """The training scenes in the directory layout and format of LVIS v1."""
    root = tmp_path_factory.mktemp("datasets")
    content = json.loads((scenes / "train" / "_annotations.coco.json").read_text())
    for image in content["images"]:
        name = f"{('train2017', 'val2017')[image['id'] % 2]}/{image['file_name']}"
        (root / "coco" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(scenes / "train" / image.pop("file_name"), root / "coco" / name)
        present = {a["category_id"] for a in content["annotations"] if a["image_id"] == image["id"]}
        image["coco_url"] = f"http://images.cocodataset.org/{name}"
        image["neg_category_ids"] = sorted({1, 3, 5} - present)
        image["not_exhaustive_category_ids"] = sorted({2} & present)
    for category in content["categories"]:
        category["frequency"] = "ffccrr"[category["id"] - 1]
    (root / "lvis").mkdir()
    (root / "lvis" / "lvis_v1_val.json").write_text(json.dumps(content))
    del content["annotations"]
    for name in ("dev", "challenge"):
        (root / "lvis" / f"lvis_v1_image_info_test_{name}.json").write_text(json.dumps(content))
    return root / "lvis"


@pytest.fixture(scope="module")
def detector(trained):
    return Detector.load(trained, device="cpu")


@pytest.fixture
def small_per_class_limit(monkeypatch):
    monkeypatch.setitem(submission.LIMITS_BY_YEAR, 2021, DetectionLimits(per_class=20))


def get_image_info_path(challenge):
    return challenge / "lvis_v1_image_info_test_dev.json"


def test_directory_and_registered_name_give_equal_splits(challenge):
    files = str(challenge / "lvis_v1_val.json"), f"{challenge.parent}/coco/"
    register_lvis_instances("lvis_v1_scenes", {}, *files)
    try:
        by_name, by_path = load_evaluation_split("lvis_v1_scenes"), load_evaluation_split(challenge)
    finally:
        DatasetCatalog.remove("lvis_v1_scenes"), MetadataCatalog.remove("lvis_v1_scenes")
    assert by_name.records == by_path.records
    assert by_name.frequencies == tuple("ffccrr")


def test_registered_coco_file_keeps_federated_labels(challenge, tmp_path):
    content = json.loads((challenge / "lvis_v1_val.json").read_text())
    for image in content["images"]:
        image["file_name"] = image["coco_url"].split("/", 3)[3]
    (tmp_path / "val.json").write_text(json.dumps(content))
    register_coco_instances("partly", {}, str(tmp_path / "val.json"), str(challenge / "../coco"))
    try:
        by_name, by_path = (
            build_ground_truth(load_evaluation_split("partly")),
            build_ground_truth(load_evaluation_split(challenge)),
        )
    finally:
        DatasetCatalog.remove("partly"), MetadataCatalog.remove("partly")
    assert by_name.is_lvis and by_name.not_exhaustive.any()
    assert (by_name.is_evaluated == by_path.is_evaluated).all()
    assert (by_name.not_exhaustive == by_path.not_exhaustive).all()


def test_v0_5_images_are_located_by_coco_url(sample_data, tmp_path):
    content = json.loads((sample_data / "lvis_eval" / "lvis_val_100.json").read_text())
    (tmp_path / "lvis_v0.5_val.json").write_text(json.dumps(content))
    (tmp_path / "val2017").mkdir()
    first = tmp_path / "val2017" / "000000266409.jpg"
    first.touch()
    split = load_dataset(tmp_path).splits["val"]
    assert (split.records[0]["file_name"], len(split.classes)) == (str(first), 1230)
    assert split.records[0]["neg_category_ids"] == content["images"][0]["neg_category_ids"]


def test_class_names_match_official_checkpoints(sample_data, tmp_path):
    categories = json.loads((sample_data / "lvis_v1" / "lvis_v1_train_cat_info.json").read_text())
    path = tmp_path / "val.json"
    path.write_text(json.dumps({"images": [], "categories": categories}))
    expected = tuple(MetadataCatalog.get("lvis_v1_val").thing_classes)
    assert load_dataset(path).splits["val"].classes.names == expected
    assert load_ground_truth(path).classes.names == expected


def test_checkpoint_restores_seesaw_roi_counts(long_tail, tmp_path):
    opts = ["SOLVER.MAX_ITER", 3, "TEST.EVALUATIONS", 1, "MODEL.ROI_BOX_HEAD.CLASS_LOSS", "seesaw"]
    run = centernet2.train(long_tail, "LongTail_demo", output=tmp_path, device="cpu", opts=opts)
    saved = tmp_path / "inference" / "val" / "lvis_instances_results.json"
    assert centernet2.score(long_tail / "lvis_val.json", saved) == run.scores
    assert {"APr", "APc", "APf", "AR@300"} < run.scores["bbox"].keys()
    detector = Detector.load(run, config="LongTail_demo")
    assert detector.model.roi_heads.box_predictor[0].class_loss.roi_counts.sum() > 20


@pytest.mark.parametrize("rules", [2020, 2021])
def test_lvis_api_metrics_of_a_submission_equal_eval(
    rules, trained, detector, challenge, tmp_path, compute_lvis_metrics
):
    submission_path = tmp_path / "entry.json"
    arguments = [str(trained.folder), str(get_image_info_path(challenge)), "--rules", str(rules)]
    main(["submit", *arguments, "--output", str(submission_path), "TEST.DETECTIONS_PER_IMAGE", "1"])
    assert [path.name for path in tmp_path.iterdir()] == ["entry.json"]
    first = json.loads(submission_path.read_text())[0]
    assert set(first) == {"image_id", "category_id", "score", "segmentation"}
    ground_truth = challenge / "lvis_v1_val.json"
    expected = compute_lvis_metrics(
        ground_truth, submission_path, "segm", per_image=300 if rules == 2020 else -1
    )
    unlimited_detector = Detector.load(
        trained, opts=["TEST.DETECTIONS_PER_IMAGE", 300], device="cpu"
    )
    actual = centernet2.evaluate(unlimited_detector, challenge, split="val", fixed=rules == 2021)
    assert expected["AP50"] > 70
    for key in ("AP", "APs", "APr", "APc", "APf"):
        assert actual["segm"][key] == pytest.approx(expected[key])


def test_2021_rules_keep_top_k_per_class(detector, challenge, tmp_path, small_per_class_limit):
    submission_path = centernet2.submit(
        detector, get_image_info_path(challenge), output=tmp_path / "entry.json", rules=2021
    )
    detections = [
        detector.detect(
            centernet2.data.image_io.read_image(record["file_name"]), 0, max_detections=-1
        )
        for record in load_evaluation_split(challenge).records
    ]
    scores = torch.cat([instances.scores for instances in detections])
    classes = torch.cat([instances.pred_classes for instances in detections])
    entries = json.loads(submission_path.read_text())
    for label in range(6):
        actual_scores = sorted(
            item["score"] for item in entries if item["category_id"] == label + 1
        )
        assert actual_scores == pytest.approx(
            sorted(scores[classes == label].tolist())[-20:], abs=1e-5
        )


@pytest.mark.parametrize(
    ("rules", "method_name"), [(2020, "detect_all"), (2021, "detect_all"), (2021, "segment")]
)
def test_interrupted_submission_resumes(
    rules, method_name, trained, detector, challenge, tmp_path, monkeypatch, small_per_class_limit
):
    def submit(name, model=detector):
        return centernet2.submit(
            model, get_image_info_path(challenge), output=tmp_path / name, rules=rules, batch_size=1
        )

    calls, original = Counter(), getattr(Detector, method_name)

    def count_image(image):
        calls[method_name] += 1
        if calls[method_name] == calls["stop"]:
            raise KeyboardInterrupt
        return image

    def count_and_interrupt(self, images, *args, **kwargs):
        images = count_image(images) if method_name == "segment" else map(count_image, images)
        return original(self, images, *args, **kwargs)

    monkeypatch.setattr(Detector, method_name, count_and_interrupt)
    uninterrupted_path = submit("uninterrupted.json")
    expected_calls, calls[method_name], calls["stop"] = calls[method_name], 0, 8
    with pytest.raises(KeyboardInterrupt):
        submit("entry.json")
    assert not (tmp_path / "entry.json").exists()
    cache_name = "candidates" if (rules, method_name) == (2021, "detect_all") else "results"
    cache_path = tmp_path / "entry.json.progress" / f"{cache_name}.jsonl"
    cache_path.write_bytes(cache_path.read_bytes()[:-5] + bytes(64))

    with pytest.raises(ConfigError, match="other weights, config"):
        submit("entry.json", Detector.load(trained, opts=["INPUT.MIN_SIZE_TEST", 96]))
    assert submit("entry.json").read_bytes() == uninterrupted_path.read_bytes()
    # The interrupted image and the one whose record is corrupt are processed again.
    assert calls[method_name] == expected_calls + 2
    with pytest.raises(ConfigError, match="already exists"):
        submit("entry.json")


def test_two_ranks_write_the_submission_of_one(trained, detector, challenge, tmp_path):
    command = ["submit", trained.folder, get_image_info_path(challenge), "--rules", "2021"]
    run_on_two_ranks(*command, "--output", tmp_path / "two.json")
    centernet2.submit(
        detector, get_image_info_path(challenge), output=tmp_path / "one.json", rules=2021
    )
    one, two = (
        centernet2.score(challenge / "lvis_v1_val.json", tmp_path / name, fixed=True)["segm"]
        for name in ("one.json", "two.json")
    )
    assert two == pytest.approx(one, abs=0.1)


@pytest.mark.parametrize(
    ("change", "copies", "message"),
    [
        ({"category_id": 0}, 1, "category id 0"),
        ({"image_id": 500}, 1, "image id 500"),
        ({"segmentation": {"size": [160, 128], "counts": "PPd0"}}, 1, "mask's size"),
        ({"segmentation": {"size": [128, 160], "counts": [20480]}}, 1, "not compressed"),
        ({}, 301, "301 detections; the limit is 300"),
        ({}, 0, "no detections"),
    ],
)
def test_submission_validation_rejects_invalid_results(
    change, copies, message, challenge, tmp_path
):
    mask = {"size": [128, 160], "counts": "PPd0"}
    valid_result, path = (
        {"image_id": 0, "category_id": 1, "score": 0.5, "segmentation": mask},
        tmp_path / "a",
    )
    ground_truth, limits = (
        load_ground_truth(get_image_info_path(challenge)),
        submission.LIMITS_BY_YEAR[2020],
    )
    path.write_text(json.dumps([valid_result] * 300))
    assert submission.validate_submission(path, ground_truth, limits) == 300
    path.write_text(json.dumps([valid_result | change] * copies))
    with pytest.raises(DataError, match=message):
        submission.validate_submission(path, ground_truth, limits)
