"""Fits a model's `PrototypeClassifier` to the ground-truth boxes of training batches."""

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from detectron2.utils import comm

from centernet2.data.batches import Batch
from centernet2.engine.feature_cache import FEATURES_KEY, PADDED_SHAPE_KEY
from centernet2.modeling.two_stage.prototypes import PrototypeClassifier, average_in_boxes

_MAX_BOXES_PER_IMAGE = 32


@torch.no_grad()
def fit_prototypes(classifier: PrototypeClassifier, batches: Iterable[Batch]) -> None:
    """Fit `classifier` to the `batches` of all ranks, which must have their frozen features."""
    channels = len(classifier.mean)
    columns: list[tuple[Any, ...]] = []
    for item in (item for batch in batches for item in batch):
        instances, tokens = item["instances"], item[FEATURES_KEY]["tokens"][-channels:]
        step = len(instances) // _MAX_BOXES_PER_IMAGE + 1
        boxes, labels = instances.gt_boxes.tensor[::step], instances.gt_classes[::step]
        features = average_in_boxes(tokens, boxes.to(tokens.device), item[PADDED_SHAPE_KEY])
        image_hash = zlib.crc32(str(item.get("image_id", len(columns))).encode())
        columns.append((features.cpu(), labels, torch.full_like(labels, image_hash)))
    gathered = [row for rows in comm.all_gather(columns) for row in rows]
    device = classifier.mean.device
    classifier.fit(*(torch.cat(column).to(device) for column in zip(*gathered, strict=True)))
