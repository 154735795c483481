"""The rules that all formats share, class mapping, and the report of `check`."""

import json

import numpy as np
import pytest
import torch
from dataset_files import (
    BOX,
    IMAGE,
    YOLO_LINE,
    build_coco,
    build_voc,
    build_voc_object,
    get_issues,
    get_objects,
    load_split,
    write_files,
)
from detectron2.structures import Boxes, Instances
from PIL import Image

import centernet2
from centernet2 import model_zoo
from centernet2.classes import Classes
from centernet2.cli import main
from centernet2.data import annotation_rules
from centernet2.data.dataset_mapper import TrainingMapper
from centernet2.engine.splits import TrainingData
from centernet2.errors import ConfigError, DataError
from centernet2.evaluation import evaluate_results, load_results
from centernet2.evaluation.from_split import build_ground_truth
from centernet2.evaluation.result_encoder import ResultEncoder

NAN = float("nan")
TWO_CLASSES = [{"id": 3, "name": "café"}, {"id": 90, "name": "dog"}]


def write_coco(root, *annotations, **fields):
    return write_files(root, {"a.png": IMAGE, "c.json": build_coco(*annotations, **fields)})


def write_two_classes(root):
    annotations = {"category_id": 90}, {"category_id": 3, "bbox": [0, 10, 20, 20]}
    return write_coco(root, *annotations, categories=TWO_CLASSES)


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ([{"bbox": [9, 2, -3, 4]}], r"a\.png: .* negative or non-finite size"),
        ([{"bbox": [NAN, 2, 3, 4]}], "negative or non-finite size"),
        ([{"bbox": [0.1, 0.2, 0.3, 0.4]}], "fractions"),
        ([{"bbox": [70, 2, 3, 4]}], "outside the 64x48 image"),
        ([{"segmentation": [[8, 8, 28, NAN, 28, 28]]}], r"\(8, 8\) to \(28, 28\) has a coordinate"),
        ([{"segmentation": [[8, 8, 1e9, 8, 28, 28]]}], "far outside the image"),
        ([{"segmentation": [[8, 8, None, 8, 28, 28]]}], "must be a list of numbers"),
        ([{"segmentation": {"size": [48, 64], "counts": [5, 5]}}], "sum to 10, not 3072"),
        ([{"segmentation": {"size": [48, 64], "counts": "0a"}}], "invalid RLE"),
        ([{"segmentation": {"size": [2, 2], "counts": [1, 3]}}], "is 2x2, but the image is 64x48"),
        ([{"bbox": [36, 24, 56, 44]}, {"bbox": [40, 4, 60, 20]}], "appear to be corners.* 2 of 2"),
        ([{"bbox": BOX, "area": 400}], "appear to be corners.*`area`"),
        ([{"bbox": [50, 10 + y, 24, 8]} for y in range(5)], r"appear to be \(center x"),
    ],
)
def test_invalid_annotation_is_rejected_with_its_cause(annotations, message, root):
    with pytest.raises(DataError, match=message):
        load_split(write_coco(root, *annotations))


@pytest.mark.parametrize(
    ("image_fields", "message"),
    [
        ({"id": 1}, "a.png and b.png both have image id 1"),
        ({"file_name": "absent.png"}, "absent.png: the image is missing"),
        ({"file_name": "a.png"}, "a.png: the image is listed twice with different annotations"),
        ({"width": 41}, "b.png: the annotations declare a size of 41x48"),
    ],
)
def test_invalid_image_entry_is_rejected_with_its_cause(image_fields, message, root):
    content = build_coco(images=["a.png", "b.png"])
    content["images"][1] |= image_fields
    with pytest.raises(DataError, match=message):
        load_split(write_files(root, {"a.png": IMAGE, "b.png": IMAGE, "c.json": content}))


def test_too_many_boxes_are_rejected(root, monkeypatch):
    monkeypatch.setattr(annotation_rules, "_MAX_BOXES_PER_IMAGE", 1)
    with pytest.raises(DataError, match="2 boxes, and the limit is 1"):
        load_split(write_two_classes(root))


def test_boxes_are_clipped_and_empty_ones_are_skipped(root):
    objects = (build_voc_object(box=box) for box in ([0, 1.5, 66, 9], [4, 4, 4, 4]))
    write_files(root, {"a.PNG": IMAGE, "a.xml": build_voc(*objects)})
    assert get_objects(load_split(root)) == [[("cell", [0, 1.5, 64, 9])]]
    assert get_issues(root) == ["a.PNG: skipped the box from (4, 4) to (4, 4), which has zero area"]


def test_large_out_of_bounds_box_is_not_read_as_xyxy(root):
    split = load_split(write_coco(root, {"bbox": [10, 4, 60, 40]}, {"area": 400}))
    assert get_objects(split) == [[("cell", [10, 4, 64, 44]), ("cell", BOX)]]


def test_duplicates_are_removed_and_listed(root):
    lines = [YOLO_LINE, f"1{YOLO_LINE[1:]}"] * 2
    write_files(root, {"a.png": IMAGE, "a.txt": "\n".join(lines), "classes.txt": "cell\ndust"})
    assert get_objects(load_split(root)) == [[("cell", BOX), ("dust", BOX)]]
    assert get_issues(root) == ["a.png: skipped a duplicate of the box from (8, 8) to (28, 28)"]


def test_equal_boxes_with_different_masks_are_not_duplicates(root):
    masks = [[[8, 8, 28, 8, 28, 28]], [[8, 8, 8, 28, 28, 28]]]
    write_coco(root, {}, *({"segmentation": mask} for mask in masks * 2))
    assert [entry["segmentation"] for entry in load_split(root).records[0]["annotations"]] == masks


def test_classes_are_matched_across_splits_by_name(root):
    write_coco(root / "train", {"category_id": 90}, categories=TWO_CLASSES)
    write_coco(root / "valid", {"category_id": 90}, categories=[{"id": 90, "name": "café"}])
    actual = [split["classes"] for split in centernet2.check(root)["splits"].values()]
    assert actual == [{"café": 0, "dog": 1}, {"café": 1, "dog": 0}]


def test_classes_are_merged_and_dropped(root):
    write_two_classes(root)
    merged = load_split(root, rename={"café": "dog"})
    assert merged.classes == Classes(("dog",), (90,)) and merged.count_objects_per_class() == {
        "dog": 2
    }
    assert get_objects(load_split(root, drop=["café"])) == [[("dog", BOX)]]
    cfg = model_zoo.get_config("CenterNet2_demo", ["DATASETS.DROP", ["cat"]])
    with pytest.raises(ConfigError, match=r"unknown class 'cat' .* Available classes: café, dog"):
        TrainingData.from_source(root, cfg)
    cfg.DATASETS.DROP = ["café", "dog"]
    with pytest.raises(DataError, match="no boxes to learn"):
        TrainingData.from_source(root, cfg)


def test_check_prints_statistics_and_draws_samples(root, capsys, monkeypatch):
    monkeypatch.chdir(write_two_classes(root).parent)
    main(["check", root.name, "--rename", "dog=hound"])
    output = capsys.readouterr().out
    assert "20 / 20 / 20" in output and "No problems." in output
    assert "Fewer than 10 training boxes: café (1), hound (1)" in output
    assert np.asarray(Image.open("runs/dataset-samples.jpg")).std() > 10


@pytest.mark.parametrize("augmentation", ["", "ScaleJitter", "EfficientDetResizeCrop"])
def test_boxes_follow_the_pixels_through_augmentation(root, augmentation):
    image = Image.new("RGB", (40, 30))
    image.paste("white", (2, 3, 12, 15))
    write_files(root, {"a.png": image, "a.xml": build_voc(build_voc_object(box=[2, 3, 12, 15]))})
    (record,) = load_split(root).records
    opts = ["INPUT.CUSTOM_AUG", augmentation, "INPUT.COLOUR_JITTER", 0]
    opts += ["INPUT.MIN_SIZE_TRAIN", [90], "INPUT.TRAIN_SIZE", 128]
    mapper = TrainingMapper(model_zoo.get_config("CenterNet2_demo", opts), None)
    np.random.seed(0)
    for sample in (mapper(record) for _ in range(10)):
        expected = Image.fromarray((sample["image"][0] > 127).numpy()).getbbox()
        assert sample["instances"].gt_boxes.tensor[0].tolist() == pytest.approx(expected, abs=1)


def test_dense_image_scores_100_with_exact_boxes_and_0_without_detections(root):
    boxes = [[2 * (index % 15), 3 * (index // 15), 2, 3] for index in range(150)]
    annotations = [{"category_id": 90, "bbox": box} for box in boxes]
    split = load_split(write_coco(root, *annotations, categories=TWO_CLASSES))
    gt_boxes = torch.tensor([entry["bbox"] for entry in split.records[0]["annotations"]])
    instances = Instances(
        (48, 64),
        pred_boxes=Boxes(gt_boxes),
        scores=torch.rand(150),
        pred_classes=torch.zeros(150).long(),
    )
    results = ResultEncoder(Classes(("dog",), (1,)), split.classes)(instances, 1)
    ground_truth, path = build_ground_truth(split), root / "results.txt"
    for entries, expected in ((results, 100), ([], 0)):
        path.write_text(json.dumps(entries))
        metrics = evaluate_results(load_results(path, ground_truth), ground_truth)["bbox"]
        assert (metrics["AP"], metrics["AP-café"]) == (pytest.approx(expected), None)


@pytest.mark.parametrize(
    ("name", "expected_counts"),
    [
        ("bccd", {"train": (205, 2804), "val": (87, 1137)}),
        # One of the file's 2,108 training boxes is a duplicate.
        ("chess", {"train": (202, 2107), "valid": (58, 386)}),
        # Three of the file's 225 annotations are crowds.
        ("coco_sample", {"all": (36, 222)}),
    ],
)
def test_public_datasets_have_their_known_counts(sample_data, name, expected_counts):
    report = centernet2.check(sample_data / name)
    counts = {key: (split["images"], split["boxes"]) for key, split in report["splits"].items()}
    assert counts == expected_counts
    assert not any(issue["fatal"] for issue in report["problems"])


def test_classes_that_differ_only_in_case_are_named(root):
    write_coco(root, categories=[{"id": 1, "name": "cell"}, {"id": 2, "name": "Cell"}])
    assert centernet2.check(root)["notes"][-1].endswith("`--rename` can merge: cell, Cell.")
