"""Head-body datasets end to end: reading, augmentation, training, evaluation and prediction."""

import json

import numpy as np
import pytest
import torch
from config_opts import TINY_BACKBONE
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from PIL import Image
from processes import run_on_two_ranks
from project_scripts import load_project_script
from torchvision.ops import box_iou

import centernet2
from centernet2 import Detector, model_zoo
from centernet2.data.dataset_mapper import TrainingMapper
from centernet2.data.options import DatasetOptions
from centernet2.data.synthetic.crowds import write_crowds_dataset
from centernet2.engine.splits import load_evaluation_split
from centernet2.errors import ConfigError, DataError

CONFIG = "DoubleAnchor_R18_small"
TINY_OPTS = [
    *TINY_BACKBONE,
    *("SEED", 0, "TEST.EVALUATIONS", 1, "INPUT.TRAIN_SIZE", 192),
    *("MODEL.FPN.OUT_CHANNELS", 32, "MODEL.ROI_BOX_HEAD.FC_DIM", 64),
]


@pytest.fixture(scope="module")
def crowds(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "crowdhuman"
    write_crowds_dataset(root, train=4, val=8)
    return root


@pytest.fixture(scope="module")
def coco_path(crowds):
    lines = map(json.loads, (crowds / "annotation_train.odgt").read_text().splitlines())
    content = {"images": [], "annotations": [], "categories": [{"id": 5, "name": "person"}]}
    for key, line in enumerate(lines):
        name = str(crowds / "Images" / f"{line['ID']}.jpg")
        content["images"].append({"id": key, "file_name": name, "width": 224, "height": 160})
        for item in line["gtboxes"]:
            ids = {"id": len(content["annotations"]), "image_id": key, "category_id": 5}
            boxes = {"bbox": item["fbox"], "head_bbox": item["hbox"]}
            content["annotations"].append(ids | boxes | {"iscrowd": int(item["tag"] == "mask")})
    path = crowds.parent / "paired.json"
    path.write_text(json.dumps(content))
    return path


@pytest.fixture(scope="module")
def trained_run(crowds, tmp_path_factory):
    opts = [*TINY_OPTS, "SOLVER.MAX_ITER", 280, "SOLVER.BASE_LR", 0.003]
    opts += ["INPUT.SCALE_RANGE", (1.0, 1.0)]
    return centernet2.train(crowds, CONFIG, output=tmp_path_factory.mktemp("p"), opts=opts)


def test_crowdhuman_annotations_are_read(sample_data):
    report = centernet2.check(sample_data / "crowdhuman")
    assert report["splits"] == {"train": {"images": 3, "boxes": 57, "classes": {"person": 57}}}
    assert len(report["problems"]) == 3 and all(".jpg" in p["file"] for p in report["problems"])


def test_synthetic_crowds_are_too_dense_for_standard_nms(crowds, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(crowds.parent))
    is_overlapped = []
    for record in load_evaluation_split("crowdhuman_val").records:
        boxes = torch.tensor([item["bbox"] for item in record["annotations"]])
        is_overlapped += (box_iou(boxes, boxes).triu(1) > 0.5).any(0).tolist()
    assert np.mean(is_overlapped) > 0.15


@pytest.mark.parametrize("visible", [False, True])
def test_pairs_stay_together_through_augmentation(visible, tmp_path):
    """The head is a red patch, within a green body that extends beyond the image."""
    pixels = np.zeros((100, 150, 3), np.uint8)
    pixels[20:, 100:140, 1], pixels[20:40, 105:120], pixels[10:50, :30, 2] = 255, (255, 0, 0), 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    boxes = {"fbox": [100, 20, 40, 120], "vbox": [100, 20, 40, 80], "hbox": [105, 20, 15, 20]}
    entries = [{"tag": "mask", "fbox": [0, 10, 30, 40]}, {"tag": "person", **boxes}]
    (tmp_path / "a.odgt").write_text(json.dumps({"ID": "a", "gtboxes": entries}))
    (record,) = load_evaluation_split(
        tmp_path, options=DatasetOptions(visible_bodies=visible)
    ).records
    opts = ["INPUT.VISIBLE_BODIES", visible, "INPUT.COLOUR_JITTER", 0, "INPUT.TRAIN_SIZE", 200]
    mapper = TrainingMapper(model_zoo.get_config(CONFIG, opts), None)
    np.random.seed(0)
    for _ in range(12):
        item = mapper(record)
        gt_instances, limits = item["instances"], torch.tensor(item["image"].shape[:0:-1] * 2)
        all_boxes = (
            item["ignore_regions"],
            gt_instances.gt_boxes.tensor,
            gt_instances.gt_head_boxes.tensor,
        )
        for plane, (box,) in zip(item["image"], all_boxes, strict=True):
            rows, columns = (plane > 127).nonzero().T
            expected = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            assert (torch.minimum(box.clamp(min=0), limits) - expected).abs().max() <= 1.5
        assert (gt_instances.gt_boxes.tensor[0, 3] > limits[3] + 1) != visible
        assert gt_instances.gt_has_head.tolist() == [True]


def test_pairs_are_learned_and_metrics_match_across_formats(
    trained_run, crowds, coco_path, tmp_path
):
    metrics = centernet2.evaluate(trained_run, crowds, split="train", output=tmp_path)
    assert metrics["bbox"]["AP"] > 50 and metrics["head"]["AP"] > 50
    assert (
        centernet2.score(crowds / "annotation_train.odgt", tmp_path / "detections.odgt") == metrics
    )
    assert (tmp_path / "miss_rate.png").is_file()
    register_coco_instances("paired", {}, str(coco_path), "")
    try:
        assert centernet2.evaluate(trained_run, "paired", split="paired") == metrics
    finally:
        DatasetCatalog.remove("paired"), MetadataCatalog.remove("paired")
    assert centernet2.evaluate(trained_run, coco_path, split="all", output=tmp_path) == metrics
    assert centernet2.score(coco_path, tmp_path / "coco_instances_results.json") == metrics
    augmented = centernet2.evaluate(trained_run, crowds, split="train", tta=True)
    assert augmented["head"]["AP"] > 40 and augmented != metrics


def test_predictions_keep_each_head_with_its_body(trained_run, crowds, tmp_path):
    image = crowds / "Images" / "train,00000.jpg"
    output_directory = centernet2.predict(trained_run, image, output=tmp_path, threshold=0.3)
    entries = json.loads((output_directory / "predictions.json").read_text())
    bodies, heads = (np.array([entry[key] for entry in entries]) for key in ("box", "head_box"))
    head_centers = (heads[:, :2] + heads[:, 2:]) / 2
    assert len(entries) > 2
    assert ((bodies[:, :2] < head_centers) & (head_centers < bodies[:, 2:])).all()
    detector = Detector.load(trained_run)
    doubled = detector(Image.open(image).resize((448, 320)), 0.3).pred_head_boxes.tensor
    assert box_iou(torch.tensor(heads[:2]), doubled / 2).amax(1).min() > 0.7
    for shape in ((1, 1), (8, 4000)):
        assert detector(np.zeros(shape, np.uint8), 0).image_size == shape


@pytest.mark.parametrize(
    ("config", "tasks"), [(CONFIG, ["bbox", "head"]), ("CenterNet2_R18_small", ["bbox"])]
)
def test_any_model_gets_crowd_metrics_on_two_processes(config, tasks, crowds, tmp_path):
    command = ["train", crowds, "--config", config, "--output", tmp_path]
    run_on_two_ranks(*command, *TINY_OPTS, "SOLVER.MAX_ITER", 3)
    metrics = json.loads((tmp_path / "inference/val/scores.json").read_text())
    assert list(metrics) == tasks and "MR" in metrics["bbox"]


def test_ablation_evaluates_each_nms_variant(trained_run, crowds):
    metrics = load_project_script("DoubleAnchor/ablate.py").evaluate_nms_variants(
        trained_run, crowds
    )
    assert metrics["AP, joint"] == centernet2.evaluate(trained_run, crowds)["bbox"]["AP"]
    assert metrics["AP, soft"] != metrics["AP, plain"] and "head MR, joint" in metrics


def test_dataset_without_head_boxes_raises_data_error(scenes, tmp_path):
    with pytest.raises(DataError, match="no head boxes"):
        centernet2.train(scenes, CONFIG, output=tmp_path, opts=TINY_OPTS)


def test_class_without_head_boxes_raises_data_error(coco_path, tmp_path):
    content = json.loads(coco_path.read_text())
    content["categories"].append({"id": 6, "name": "car"})
    content["annotations"].append({"image_id": 0, "category_id": 6, "bbox": [1, 1, 50, 20]})
    (tmp_path / "mixed.json").write_text(json.dumps(content))
    with pytest.raises(DataError, match="no head boxes for car"):
        centernet2.train(tmp_path / "mixed.json", CONFIG, output=tmp_path, opts=TINY_OPTS)


def test_coco_evaluation_does_not_clip_amodal_boxes(trained_run, coco_path, tmp_path):
    content = json.loads(coco_path.read_text())
    for item in content["annotations"]:
        del item["head_bbox"]
    (path := tmp_path / "train.json").write_text(json.dumps(content))
    evaluated_ap = centernet2.evaluate(trained_run, path, split="train", output=tmp_path)["bbox"][
        "AP"
    ]
    rescored_ap = centernet2.score(path, tmp_path / "coco_instances_results.json")["bbox"]["AP"]
    assert evaluated_ap == pytest.approx(rescored_ap) and evaluated_ap > 10
    assert list(centernet2.evaluate(trained_run, path, split="train", crowd=True)) == ["bbox"]


def test_crowd_evaluation_ignores_max_detections_and_rejects_ap_fixed(
    trained_run, crowds, tmp_path
):
    limited = centernet2.evaluate(trained_run, crowds, opts=["TEST.DETECTIONS_PER_IMAGE", 1])
    assert limited == centernet2.evaluate(trained_run, crowds)
    with pytest.raises(ConfigError, match="AP-fixed"):
        centernet2.train(crowds, CONFIG, output=tmp_path, opts=[*TINY_OPTS, "TEST.AP_FIXED", True])
    assert not list(tmp_path.glob("*.pth"))


def test_tta_applies_soft_nms_once_to_all_views(trained, scenes):
    image, opts = scenes / "train" / "0000.png", ["MODEL.ROI_HEADS.SOFT_NMS", True]
    hard, soft = (
        Detector.load(trained, opts=overrides, tta=True)(image, 0.01) for overrides in ([], opts)
    )
    ious = box_iou(soft.pred_boxes.tensor, soft.pred_boxes.tensor).triu(1)
    assert (ious * (soft.pred_classes[:, None] == soft.pred_classes)).max() > 0.8
    assert soft.scores[0] == hard.scores[0] and (soft.scores > 0.01).all()
