"""`DetectionEvaluator` under Detectron2's own evaluation loop."""

import json
import math

import numpy as np
import pycocotools.mask as mask_utils
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.structures import Boxes, Instances
from processes import run_on_two_ranks

from centernet2 import model_zoo
from centernet2.errors import DataError
from centernet2.evaluation import DetectionEvaluator

NAME = "evaluator_scenes"
RANK_PROGRAM = """
import json, pathlib, sys, torch
from detectron2.evaluation import inference_on_dataset
from centernet2.evaluation import DetectionEvaluator

annotations, directory = sys.argv[1], pathlib.Path(sys.argv[2])
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
batches = torch.load(directory / "batches.pth", weights_only=False)[rank::2]
metrics = inference_on_dataset(lambda batch: batch, batches, DetectionEvaluator(annotations))
(directory / f"{rank}.json").write_text(json.dumps(metrics))
"""


@pytest.fixture
def records(scenes):
    images = scenes / "valid"
    json_file = str(images / "_annotations.coco.json")
    register_coco_instances(NAME, {}, json_file, str(images))
    yield DatasetCatalog.get(NAME)
    DatasetCatalog.remove(NAME), MetadataCatalog.remove(NAME)


def predict_noisy_ground_truth(record):
    """Return shifted boxes and masks with random scores, seeded by the image id."""
    rng, size = np.random.default_rng(record["image_id"]), (record["height"], record["width"])
    objects = record["annotations"] * 2
    boxes = np.array([item["bbox"] for item in objects]) + rng.normal(0, 2, (len(objects), 4))
    boxes[:, 2:] += boxes[:, :2]
    masks = [np.roll(decode_mask(item["segmentation"], size), rng.integers(4)) for item in objects]
    return Instances(
        size,
        pred_boxes=Boxes(torch.tensor(boxes)),
        scores=torch.tensor(rng.random(len(objects))),
        pred_classes=torch.tensor([item["category_id"] for item in objects]),
        pred_masks=torch.tensor(np.array(masks)),
    )


def decode_mask(mask, size):
    rle = mask if isinstance(mask, dict) else mask_utils.merge(mask_utils.frPyObjects(mask, *size))
    return mask_utils.decode(rle) > 0


def run_model(batch):
    """The test loader drops the annotations, so they are looked up."""
    records = {record["image_id"]: record for record in DatasetCatalog.get(NAME)}
    return [{"instances": predict_noisy_ground_truth(records[item["image_id"]])} for item in batch]


def test_metrics_under_default_trainer_equal_coco_evaluator(records, tmp_path):
    cfg = model_zoo.get_config(
        "CenterNet2_demo", ["DATASETS.TEST", (NAME,), "DATALOADER.NUM_WORKERS", 0]
    )
    reference = COCOEvaluator(NAME, use_fast_impl=False)
    expected = DefaultTrainer.test(cfg, run_model, reference)
    actual = DefaultTrainer.test(cfg, run_model, DetectionEvaluator(NAME, tmp_path))
    assert list(actual) == ["bbox", "segm"]
    for task, metrics in expected.items():
        assert 10 < metrics["AP"] < 95 and math.isnan(metrics["APl"])
        shared = {name: actual[task][name] for name in metrics}
        assert shared == pytest.approx(metrics, nan_ok=True)
    assert json.loads((tmp_path / "scores.json").read_text())["bbox"]["APl"] is None
    assert (tmp_path / "coco_instances_results.json").is_file()


def test_two_ranks_give_the_metrics_of_one(records, scenes, tmp_path):
    batches = [[record | run_model([record])[0]] for record in records]
    torch.save(batches, tmp_path / "batches.pth")
    run_on_two_ranks(scenes / "valid/_annotations.coco.json", tmp_path, program=RANK_PROGRAM)
    expected = inference_on_dataset(lambda batch: batch, batches, DetectionEvaluator(NAME))
    assert (tmp_path / "0.json").read_text() == json.dumps(expected)
    assert (tmp_path / "1.json").read_text() == "{}"


def test_reset_file_names_and_unknown_images(records):
    evaluator, outputs = DetectionEvaluator(NAME), run_model(records)
    evaluator.process([{"file_name": record["file_name"]} for record in records], outputs)
    assert evaluator.evaluate()["bbox"]["AP"] > 10
    evaluator.reset()
    evaluator.process(records[:1], [{"instances": outputs[0]["instances"][:0]}])
    assert [metrics["AP"] for metrics in evaluator.evaluate().values()] == [0, 0]
    with pytest.raises(DataError, match="no image with image_id 999"):
        evaluator.process([{"image_id": 999}], outputs[:1])
