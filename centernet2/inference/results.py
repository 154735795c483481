"""The forms in which `Detector` returns results: `Instances` and JSON-serializable records."""

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

from detectron2.structures import Instances

from centernet2.classes import Classes
from centernet2.evaluation.result_encoder import encode_instance_masks
from centernet2.modeling.postprocessing import rescale_detections
from centernet2.ops.lazy_masks import LazyMasks


class Detections(Instances):
    """`Instances` that `multiprocessing` sends by value.

    PyTorch would send each tensor in shared memory, which keeps a file descriptor open. The results
    of a few hundred images then exceed the usual limit of 1,024.
    """


ForkingPickler.register(Detections, lambda instances: (pickle.loads, (pickle.dumps(instances),)))


def build_detections(instances: Instances, image_size: tuple[int, int]) -> Detections:
    """Return `instances` scaled to `image_size` (H, W), with `pred_masks` for any `box_masks`."""
    if instances.image_size != image_size:
        instances = rescale_detections(instances, *image_size)
    detections = Detections(instances.image_size, **instances.get_fields())
    if instances.has("box_masks"):
        boxes = instances.pred_boxes.tensor
        detections.pred_masks = LazyMasks(instances.box_masks, boxes, image_size)
        detections.remove("box_masks")
    return detections


def build_records(instances: Instances, classes: Classes) -> list[dict[str, Any]]:
    """Return a dict per detection in `instances`, as described in `Detector.to_records`."""
    labels = instances.pred_classes.tolist()
    columns: dict[str, list[Any]] = {
        "class_name": [classes.names[label] for label in labels],
        "category_id": [classes.ids[label] for label in labels],
        "score": [round(score, 5) for score in instances.scores.tolist()],
    }
    for key, field in (("box", "pred_boxes"), ("head_box", "pred_head_boxes")):
        if instances.has(field):
            boxes = instances.get(field).tensor.tolist()
            columns[key] = [[round(value, 2) for value in box] for box in boxes]
    if instances.has("box_masks") or instances.has("pred_masks"):
        columns["mask"] = encode_instance_masks(instances)
    if instances.has("track_ids"):
        track_ids = instances.track_ids.tolist()
        columns["track_id"] = [None if track_id < 0 else track_id for track_id in track_ids]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
