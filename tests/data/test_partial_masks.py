"""Datasets in which only some objects have a mask."""

import numpy as np
import pytest
import torch
from config_opts import NO_AUGMENTATION, TINY_RUN
from dataset_files import IMAGE, build_coco, load_split, write_files
from detectron2.utils.events import EventStorage
from small_models import build_small_config, build_small_model, make_training_batch

import centernet2
from centernet2 import model_zoo
from centernet2.data.dataset_mapper import TrainingMapper
from centernet2.data.statistics import has_instance_masks

POLYGON = {"segmentation": [[8, 28, 28, 28, 18, 8]]}


def write_mixed_dataset(root, box_count=1):
    boxes = [{"bbox": [36, 8 + index, 20, 20], "category_id": 2} for index in range(box_count)]
    categories = [{"id": 1, "name": "masked"}, {"id": 2, "name": "boxed"}]
    content = build_coco(POLYGON, *boxes, categories=categories)
    return write_files(root, {"a.png": IMAGE, "c.json": content})


@pytest.mark.parametrize(("box_count", "expected"), [(1, True), (12, False)])
def test_masks_are_trained_unless_they_are_strays(box_count, expected, root):
    assert has_instance_masks(load_split(write_mixed_dataset(root, box_count))) == expected
    note = "on the others" if expected else "only with MODEL.MASK_ON"
    assert f"Masks are trained {note}" in " ".join(centernet2.check(root)["notes"])


@pytest.mark.parametrize("key", ["INPUT.MOSAIC_PROB", "INPUT.COPY_PASTE_PROB"])
def test_mapper_marks_the_objects_without_a_mask_and_pastes_none(key, root):
    records = load_split(write_mixed_dataset(root)).records
    opts = [*TINY_RUN, *NO_AUGMENTATION, "INPUT.CUSTOM_AUG", "LargeScaleJitter", key, 1.0]
    mapper = TrainingMapper(model_zoo.get_config("CenterNet2_demo", opts), "polygon", records)
    np.random.seed(0)
    for sample in (mapper(records[0]) for _ in range(5)):
        instances = sample["instances"]
        has_mask = instances.get_fields().get("gt_has_mask", torch.ones(len(instances)).bool())
        assert torch.equal(has_mask, instances.gt_classes == 0)


@pytest.mark.parametrize("has_mask", [[True, False, False], [False] * 3])
def test_mask_loss_is_independent_of_the_placeholder_masks(has_mask):
    model = build_small_model(build_small_config("CenterNet2", overrides={"MODEL.MASK_ON": True}))
    torch.nn.init.constant_(model.roi_heads.mask_head.predictor.bias, 2)

    def compute_mask_loss(erased):
        batch = make_training_batch()
        batch[0]["instances"].gt_has_mask = torch.tensor(has_mask)
        batch[0]["instances"].gt_masks.tensor[erased] = False
        torch.manual_seed(0)
        with EventStorage():
            return model(batch)["loss_mask"].item()

    expected = compute_mask_loss([])
    assert compute_mask_loss([1, 2]) == expected
    assert (compute_mask_loss([0]) > expected + 1) == has_mask[0]
