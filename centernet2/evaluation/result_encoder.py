"""Converts `Instances` to COCO results with the dataset's category ids."""

from typing import Any

from detectron2.structures import BoxMode, Instances

from centernet2.classes import Classes
from centernet2.errors import DataError, format_truncated_list
from centernet2.ops.lazy_masks import iterate_mask_windows
from centernet2.ops.masks import encode_rle
from centernet2.utils.logging import logger


def encode_instance_masks(detections: Instances) -> list[dict[str, Any]]:
    """Return a JSON-serializable COCO RLE for each of the `box_masks` or `pred_masks`."""
    windows = iterate_mask_windows(detections) or ()
    return [encode_rle(window, pixels, detections.image_size) for window, pixels in windows]


class ResultEncoder:
    """Maps a model's classes to a dataset's by name, and drops those that the dataset lacks.

    Args:
        model_classes, data_classes: must have a name in common, or `DataError` is raised.
        omit_mask_boxes: omit the `bbox` of a mask, from which other evaluators would take its area.

    Attributes:
        model_labels: maps a dataset label to the model's label, for the shared classes.
    """

    def __init__(
        self, model_classes: Classes, data_classes: Classes, omit_mask_boxes: bool = False
    ) -> None:
        self._omit_mask_boxes = omit_mask_boxes
        # A model without class names is assumed to have the dataset's classes.
        may_be_same = model_classes.has_numeric_names and len(model_classes) == len(data_classes)
        if may_be_same and set(model_classes.names).isdisjoint(data_classes.names):
            model_classes = data_classes
        ids = dict(zip(data_classes.names, data_classes.ids, strict=True))
        self._category_ids = [ids.get(name) for name in model_classes.names]
        if model_classes.names == data_classes.names:
            self._category_ids = list(data_classes.ids)
        self.model_labels = {
            label: self._category_ids.index(category_id)
            for label, category_id in enumerate(data_classes.ids)
            if category_id in self._category_ids
        }
        unknown = sorted(ids.keys() - set(model_classes.names))
        if len(unknown) == len(ids):
            raise DataError(
                f"The model detects {format_truncated_list(model_classes.names)}, but the dataset "
                f"has none of these. Its classes are {format_truncated_list(data_classes.names)}."
            )
        if unknown:
            logger.warning(
                "The model does not predict these classes of the dataset: "
                f"{format_truncated_list(unknown)}."
            )

    def __call__(self, detections: Instances, image_id: int | str) -> list[dict[str, Any]]:
        """Return a COCO result for each of one image's `detections`, which are on the CPU."""
        columns = {
            "category_id": [
                self._category_ids[label] for label in detections.pred_classes.tolist()
            ],
            "bbox": convert_xyxy_to_xywh(detections.pred_boxes.tensor),
            "score": detections.scores.tolist(),
        }
        if detections.has("pred_head_boxes"):
            columns["head_bbox"] = convert_xyxy_to_xywh(detections.pred_head_boxes.tensor)
        if detections.has("box_masks") or detections.has("pred_masks"):
            columns["segmentation"] = encode_instance_masks(detections)
            if self._omit_mask_boxes:
                del columns["bbox"]
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        return [{"image_id": image_id, **row} for row in rows if row["category_id"] is not None]


def convert_xyxy_to_xywh(boxes: Any) -> list[Any]:
    """Convert a tensor or array [N, 4] of (x1, y1, x2, y2) to N lists of (x, y, width, height)."""
    return BoxMode.convert(boxes, BoxMode.XYXY_ABS, BoxMode.XYWH_ABS).tolist()
