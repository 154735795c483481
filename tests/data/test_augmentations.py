"""Augmented labels against augmented pixels, on images in which each class has one color."""

import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks, BoxMode
from pycocotools import mask as mask_utils

from centernet2 import model_zoo
from centernet2.data.color_jitter import ColorJitter
from centernet2.data.dataset_mapper import TrainingMapper
from centernet2.errors import ConfigError

SIZE = 128
GEOMETRIC_OVERRIDES = {
    "INPUT.TRAIN_SIZE": SIZE,
    "INPUT.MOSAIC_PROB": 0.5,
    "INPUT.VERTICAL_FLIP_PROB": 0.5,
    "INPUT.ROTATION_PROB": 0.5,
    "INPUT.MIN_VISIBILITY": 0.0,
    "INPUT.COLOUR_JITTER": 0.0,
    "INPUT.HUE_JITTER": 0.0,
}


def create_records(directory, use_rle=False):
    """Class 0 is a blue triangle, class 1 a green one, and the crowd a red rectangle."""
    records = []
    for index, (height, width) in enumerate([(90, 150), (160, 110)]):
        image = np.zeros((height, width, 3), np.uint8)
        image[50:80, 65:100, 2] = 255
        annotations = [{"bbox": [65, 50, 100, 80], "category_id": 0, "iscrowd": 1}]
        for label, (x1, y1, x2, y2) in enumerate([(5, 8, 55, 70), (62, 4, 104, 44)]):
            polygon = [[x1, y1, x2, y1, x1, y2]]
            rle = mask_utils.frPyObjects(polygon, height, width)[0]
            image[..., label] = 255 * mask_utils.decode(rle)
            annotations.append(
                {
                    "bbox": [x1, y1, x2, y2],
                    "bbox_mode": BoxMode.XYXY_ABS,
                    "category_id": label,
                    "iscrowd": 0,
                    "segmentation": rle if use_rle else polygon,
                }
            )
        cv2.imwrite(file_name := str(directory / f"{index}.png"), image)
        records.append(
            {"file_name": file_name, "height": height, "width": width, "annotations": annotations}
        )
    return records


def build_mapper(records, mask_format=None, overrides=()):
    opts = [item for pair in (GEOMETRIC_OVERRIDES | dict(overrides)).items() for item in pair]
    return TrainingMapper(model_zoo.get_config("CenterNet2_DINOv2_S", opts), mask_format, records)


def rasterize_boxes(boxes):
    centers = torch.arange(SIZE) + 0.5
    x1, y1, x2, y2 = boxes.T[:, :, None, None]
    return (centers >= x1) & (centers <= x2) & (centers[:, None] >= y1) & (centers[:, None] <= y2)


def assert_no_error_region(errors):
    """Resampling may shift an edge by a pixel or two, so only a 3x3 block counts as an error."""
    assert not cv2.erode(errors.byte().numpy(), np.ones((3, 3)), borderValue=0).any()


@pytest.mark.parametrize(
    ("mask_format", "use_rle", "copy_paste_prob"),
    [("polygon", False, 0.0), ("bitmask", True, 0.0), ("polygon", False, 1.0)],
)
def test_boxes_masks_and_ignore_regions_match_the_pixels(
    mask_format, use_rle, copy_paste_prob, tmp_path
):
    records = create_records(tmp_path, use_rle)
    mapper = build_mapper(records, mask_format, {"INPUT.COPY_PASTE_PROB": copy_paste_prob})
    instance_counts = []
    for seed in range(40):
        np.random.seed(seed)
        sample = mapper(records[seed % 2])
        instances, is_colored = sample["instances"], sample["image"] > 127
        assert sample["image"].shape == (3, SIZE, SIZE) and sample["image"].dtype == torch.uint8
        assert instances.image_size == (SIZE, SIZE)
        assert instances.gt_boxes.inside_box((SIZE + 1, SIZE + 1)).all()
        masks = instances.gt_masks
        if not isinstance(masks, BitMasks):
            masks = BitMasks.from_polygon_masks(masks, SIZE, SIZE)
        for label in (0, 1):
            union = masks.tensor[instances.gt_classes == label].any(0)
            assert_no_error_region(union != is_colored[label])
        assert_no_error_region((masks.tensor & ~rasterize_boxes(instances.gt_boxes.tensor)).any(0))
        is_ignored = rasterize_boxes(sample["ignore_regions"]).any(0)
        assert_no_error_region((is_ignored != is_colored[2]) & ~masks.tensor.any(0))
        instance_counts.append(len(instances))
    assert max(instance_counts) > 4


def test_boxes_stay_tight_without_cropping(tmp_path):
    records = create_records(tmp_path)
    mapper = build_mapper(records, None, {"INPUT.SCALE_RANGE": (0.5, 0.9), "INPUT.MOSAIC_PROB": 0})
    for seed in range(20):
        np.random.seed(seed)
        sample = mapper(records[seed % 2])
        expected = BitMasks(sample["image"][:2] > 127).get_bounding_boxes().tensor
        torch.testing.assert_close(sample["instances"].gt_boxes.tensor, expected, atol=2, rtol=0)


def test_seed_determines_the_sample(tmp_path):
    records = create_records(tmp_path)
    mapper = build_mapper(records, "polygon", {"INPUT.COPY_PASTE_PROB": 1, "INPUT.MOSAIC_PROB": 1})
    images = []
    for seed in (0, 1, 0):
        np.random.seed(seed)
        images.append(mapper(records[0])["image"])
    assert images[0].equal(images[2]) and not images[0].equal(images[1])


def test_mosaic_merges_federated_labels_and_accepts_empty_images(tmp_path):
    first, second = create_records(tmp_path)
    first |= {"neg_category_ids": [3, 4], "not_exhaustive_category_ids": [1]}
    second |= {"neg_category_ids": [4, 5], "not_exhaustive_category_ids": [2], "annotations": []}
    mapper = build_mapper([second], "polygon", {"INPUT.MOSAIC_PROB": 1})
    sample = mapper(first)
    assert (sample["neg_category_ids"], sample["not_exhaustive_category_ids"]) == ([4], [1, 2])
    assert len(mapper(second)["instances"]) == 0


def test_hue_jitter_changes_colors_but_not_gray():
    np.random.seed(0)
    image = np.array([[[90, 90, 90], [60, 120, 180]]], np.uint8)
    actual = ColorJitter(0, 0, clip=True, hue=0.5).get_transform(image).apply_image(image)
    assert actual[0, 0].tolist() == [90, 90, 90] and actual[0, 1].tolist() != [60, 120, 180]
    assert actual[0, 1].mean() == pytest.approx(120, abs=1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"INPUT.MOSAIC_PROB": 1.5}, r"MOSAIC_PROB must be in \[0, 1\]"),
        ({"INPUT.ASPECT_RATIO_JITTER": 0.5}, "at least 1"),
        ({"INPUT.CUSTOM_AUG": "ScaleJitter"}, "requires INPUT.CUSTOM_AUG"),
        ({"INPUT.COPY_PASTE_PROB": 0.5}, "MASK_ON"),
        ({}, "records"),
    ],
)
def test_invalid_config_raises_config_error(overrides, message):
    with pytest.raises(ConfigError, match=message):
        build_mapper([], None, overrides)
