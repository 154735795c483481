"""Mapping dataset records to the input dicts of Detectron2's models."""

import functools
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetFromList, detection_utils
from detectron2.data import transforms as T
from detectron2.structures import BitMasks, Boxes, Instances, PolygonMasks
from torch.utils.data import get_worker_info

from centernet2.config import is_rgb
from centernet2.data.composition import Sample, compose_samples, paste_instances
from centernet2.data.dataset import IMAGE_LABEL_KEYS, Record, has_head
from centernet2.data.image_io import BgrImage, read_image
from centernet2.data.intensity import IntensityRange
from centernet2.data.tile_cache import TileCache, crop_tile
from centernet2.data.transforms import (
    LARGE_SCALE_JITTER,
    ImageShape,
    build_training_augmentations,
    compute_test_shape,
    resize,
    validate_augmentation_config,
)
from centernet2.errors import ConfigError
from centernet2.modeling.spec import has_amodal_boxes, has_head_boxes

_MIN_SIDE = 1e-5
_MIN_HEAD_VISIBILITY = 0.5


def read_record_image(record: Record, intensity_range: IntensityRange | None = None) -> BgrImage:
    """Return the uint8 BGR image of `record`, in the orientation that its annotations use.

    Args:
        record: a validated record.
        intensity_range: for a model's input, its `cfg.INPUT.INTENSITY_RANGE`. The default is the
            image's own range, which suits display.
    """
    if intensity_range is None:
        intensity_range = record.get("intensity_range", ())
    image = read_image(record["file_name"], not record.get("ignore_orientation"), intensity_range)
    return crop_tile(image, record) if "window" in record else image


def map_test_record(cfg: CfgNode, record: Record) -> dict[str, Any]:
    """Return `record` without "annotations", and with its "image" [3, H, W] at the test size."""
    image = read_record_image(record, cfg.INPUT.INTENSITY_RANGE)
    image = resize(image, compute_test_shape(image.shape[:2], cfg))
    inputs = {key: value for key, value in record.items() if key != "annotations"}
    return inputs | {"image": _convert_to_tensor(image, is_rgb(cfg))}


def _convert_to_tensor(image: BgrImage, to_rgb: bool) -> torch.Tensor:
    channels = cv2.split(image)
    return torch.from_numpy(np.stack(channels[::-1] if to_rgb else channels))


class TrainingMapper:
    """Reads and augments one validated record. Crowds become its "ignore_regions".

    All randomness comes from NumPy's global generator, so its seed determines the sample.
    """

    def __init__(
        self, cfg: CfgNode, mask_format: str | None, records: Sequence[Record] = ()
    ) -> None:
        """
        Args:
            cfg: the config.
            mask_format: "polygon", "bitmask", or None for no masks.
            records: the training set, for caching its tiles, and for mosaic and copy-paste.
        """
        validate_augmentation_config(cfg.INPUT)
        self.cfg = cfg
        self.augmentations = build_training_augmentations(cfg)
        self.tile_cache = TileCache(
            records, functools.partial(read_record_image, intensity_range=cfg.INPUT.INTENSITY_RANGE)
        )
        self.is_rgb = is_rgb(cfg)
        self.min_visibility = cfg.INPUT.MIN_VISIBILITY
        self.mask_format = mask_format
        self.has_head_boxes = has_head_boxes(cfg)
        self.has_amodal_boxes = has_amodal_boxes(cfg)
        self.is_fixed_size = cfg.INPUT.CUSTOM_AUG == LARGE_SCALE_JITTER
        # The mean normalizes to 0, which is what the model pads with at inference.
        self.pad_color = cfg.MODEL.PIXEL_MEAN[:: -1 if self.is_rgb else 1]
        self.mosaic_prob, self.copy_paste_prob = cfg.INPUT.MOSAIC_PROB, cfg.INPUT.COPY_PASTE_PROB
        if self.copy_paste_prob:
            if mask_format is None or self.has_head_boxes:
                raise ConfigError("INPUT.COPY_PASTE_PROB requires MODEL.MASK_ON and no head boxes.")
            self.mask_format = "bitmask"  # Occlusion is computed on pixels.
        if self.mosaic_prob or self.copy_paste_prob:
            if not records:
                raise ConfigError("INPUT.MOSAIC_PROB and COPY_PASTE_PROB require `records`.")
            # Serialized, so that data loader workers share the memory.
            self.records = DatasetFromList(list(records), copy=False)

    def __call__(self, record: Record) -> dict[str, Any]:
        """Return `record` without "annotations", and with these keys.

        "image": [3, H, W] in `INPUT.FORMAT`. "instances": the ground truth. "ignore_regions":
        [R, 4] XYXY boxes. If some objects lack a mask, "instances" has `gt_has_mask`.
        """
        if get_worker_info() is not None:
            cv2.setNumThreads(0)  # A thread pool in each worker would oversubscribe the cores.
        if self.mosaic_prob and np.random.uniform() < self.mosaic_prob:
            sample = self._load_mosaic(record)
        else:
            sample = self._load_sample(record)
        if self.copy_paste_prob and np.random.uniform() < self.copy_paste_prob:
            source = self._load_sample(self._sample_record())
            sample = paste_instances(sample, source, self.min_visibility)
        if sample.instances.has("gt_has_mask") and sample.instances.gt_has_mask.all():
            sample.instances.remove("gt_has_mask")
        return {
            **{
                key: value
                for key, value in record.items()
                if key not in ("annotations", *IMAGE_LABEL_KEYS)
            },
            **sample.image_labels,
            "image": _convert_to_tensor(sample.image, self.is_rgb),
            "instances": sample.instances,
            "ignore_regions": sample.ignore_regions,
        }

    def _sample_record(self) -> Record:
        return self.records[np.random.randint(len(self.records))]

    def _load_sample(self, record: Record) -> Sample:
        sample = self._augment_record(record, self.augmentations)
        if not self.is_fixed_size:
            return sample
        return compose_samples([sample], [(0, 0)], self.cfg.INPUT.TRAIN_SIZE, self.pad_color)

    def _load_mosaic(self, record: Record) -> Sample:
        """Four images meet at a random point in the central half of the canvas."""
        size = self.cfg.INPUT.TRAIN_SIZE
        center_x, center_y = np.random.randint(size // 4, size - size // 4, 2).tolist()
        records = [record, *(self._sample_record() for _ in range(3))]
        tiles, offsets = [], []
        for tile_record, quadrant in zip(records, np.random.permutation(4), strict=True):
            is_bottom, is_right = divmod(quadrant, 2)
            tile_shape = (
                size - center_y if is_bottom else center_y,
                size - center_x if is_right else center_x,
            )
            augmentations = build_training_augmentations(self.cfg, tile_shape)
            tiles.append(self._augment_record(tile_record, augmentations))
            height, width = tiles[-1].image.shape[:2]
            offsets.append(
                (
                    center_x if is_right else center_x - width,
                    center_y if is_bottom else center_y - height,
                )
            )
        return compose_samples(tiles, offsets, size, self.pad_color)

    def _augment_record(self, record: Record, augmentations: T.Augmentation) -> Sample:
        aug_input = T.AugInput(self.tile_cache.read(record))
        transforms = augmentations(aug_input)
        shape = aug_input.image.shape[:2]
        objects = [item for item in record["annotations"] if not item["iscrowd"]]
        crowds = [item["bbox"] for item in record["annotations"] if item["iscrowd"]]

        boxes, visibility = _clip_boxes(
            _transform_boxes([item["bbox"] for item in objects], transforms), shape
        )
        labels = torch.tensor([item["category_id"] for item in objects], dtype=torch.int64)
        instances = Instances(shape, gt_boxes=boxes, gt_classes=labels)
        if self.mask_format and objects:
            instances.gt_masks = self._transform_masks(objects, transforms, shape)
            instances.gt_has_mask = torch.tensor(["segmentation" in item for item in objects])
        if self.has_head_boxes:
            instances.gt_head_boxes, instances.gt_has_head = _transform_head_boxes(
                objects, transforms, shape
            )
        if self.has_amodal_boxes:
            amodal_boxes = [item.get("amodal_box", item["bbox"]) for item in objects]
            instances.gt_boxes = _transform_boxes(amodal_boxes, transforms)
        instances = instances[(visibility >= self.min_visibility) & boxes.nonempty(_MIN_SIDE)]
        regions, _ = _clip_boxes(_transform_boxes(crowds, transforms), shape)
        return Sample(
            image=aug_input.image,
            instances=detection_utils.filter_empty_instances(instances),
            ignore_regions=regions.tensor[regions.nonempty()],
            image_labels={key: record[key] for key in IMAGE_LABEL_KEYS if key in record},
        )

    def _transform_masks(
        self, objects: list[dict[str, Any]], transforms: T.Transform, shape: ImageShape
    ) -> BitMasks | PolygonMasks:
        annotations = [
            detection_utils.transform_instance_annotations(_copy_with_mask(item), transforms, shape)
            for item in objects
        ]
        for item in annotations:
            if isinstance(item["segmentation"], np.ndarray):
                # Resizing leaves it read-only, which PyTorch warns of.
                item["segmentation"] = item["segmentation"].copy()
        return detection_utils.annotations_to_instances(
            annotations, shape, self.mask_format
        ).gt_masks


def _copy_with_mask(annotation: dict[str, Any]) -> dict[str, Any]:
    """An object without a mask gets its box as a placeholder, which the mask loss excludes."""
    x1, y1, x2, y2 = annotation["bbox"]
    return {"segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]], **annotation}


def _transform_boxes(boxes: list[list[float]], transforms: T.Transform) -> Boxes:
    return Boxes(torch.as_tensor(transforms.apply_box(np.array(boxes, float).reshape(-1, 4))))


def _clip_boxes(boxes: Boxes, shape: ImageShape) -> tuple[Boxes, torch.Tensor]:
    """Return `boxes` clipped to `shape`, and the fraction of each area that remains."""
    clipped = boxes.clone()
    clipped.clip(shape)
    return clipped, clipped.area() / boxes.area()


def _transform_head_boxes(
    objects: list[dict[str, Any]], transforms: T.Transform, shape: ImageShape
) -> tuple[Boxes, torch.Tensor]:
    """Return each head box, and whether it is a target. An unlabeled head gets the body's box."""
    boxes = _transform_boxes([item.get("head_box", item["bbox"]) for item in objects], transforms)
    is_labeled = torch.tensor(list(map(has_head, objects)), dtype=torch.bool)
    return boxes, is_labeled & (_clip_boxes(boxes, shape)[1] >= _MIN_HEAD_VISIBILITY)
