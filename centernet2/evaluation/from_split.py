"""Builds the ground truth of a loaded dataset split."""

from typing import Any

import msgspec
import numpy as np

from centernet2.data.dataset import IMAGE_LABEL_KEYS, Record, Split
from centernet2.evaluation.crowdhuman_io import load_odgt_ground_truth
from centernet2.evaluation.ground_truth import GroundTruth, load_ground_truth
from centernet2.evaluation.result_encoder import convert_xyxy_to_xywh
from centernet2.schemas.coco import Annotation, AnnotationFile, Category, Image


def build_ground_truth(split: Split, amodal_boxes: bool = False) -> GroundTruth:
    """Return the ground truth of `split`. A standard benchmark is read from its original file.

    Args:
        split: a validated split.
        amodal_boxes: use unclipped boxes, for a model whose boxes may extend beyond the image.
    """
    if split.benchmark and split.is_crowdhuman:
        return load_odgt_ground_truth(split.benchmark, split.has_visible_bodies)
    if split.benchmark:
        return load_ground_truth(split.benchmark, is_benchmark=True)
    ids = split.classes.ids
    frequencies: Any = split.frequencies or [None] * len(ids)
    content = AnnotationFile(
        [_build_image(record, ids) for record in split.records],
        list(map(Category, ids, split.classes.names, frequencies)),
        _build_annotations(split, amodal_boxes),
    )
    return GroundTruth(content, f"'{split.name}'", split.is_voc, split.is_crowdhuman)


def _build_image(record: Record, ids: tuple[int, ...]) -> Image:
    image_labels: dict[str, Any] = {
        key: [ids[number - 1] for number in record[key]]
        for key in IMAGE_LABEL_KEYS
        if key in record
    }
    return Image(record["image_id"], record["height"], record["width"], **image_labels)


def _build_annotations(split: Split, amodal_boxes: bool) -> list[Annotation]:
    image_ids = [record["image_id"] for record in split.records for _ in record["annotations"]]
    objects = [annotation for record in split.records for annotation in record["annotations"]]

    def convert_boxes(key: str) -> list[Any]:
        boxes = [annotation.get(key, annotation["bbox"]) for annotation in objects]
        return convert_xyxy_to_xywh(np.array(boxes, float).reshape(-1, 4))

    boxes = convert_boxes("amodal_box" if amodal_boxes else "bbox")
    has_heads = any("head_box" in annotation for annotation in objects)
    head_boxes = convert_boxes("head_box") if has_heads else boxes
    return [
        Annotation(
            image_id,
            split.classes.ids[annotation["category_id"]],
            tuple(box),
            annotation.get("area"),
            # VOC's difficult objects, like crowds, are neither true positives nor misses.
            annotation["iscrowd"] or annotation.get("difficult", False),
            _serialize_mask(annotation.get("segmentation")),
            tuple(head_box) if "head_box" in annotation else None,
            annotation.get("head_ignored"),
        )
        for image_id, annotation, box, head_box in zip(
            image_ids, objects, boxes, head_boxes, strict=True
        )
    ]


def _serialize_mask(mask: Any) -> msgspec.Raw:
    if isinstance(mask, dict) and isinstance(mask["counts"], bytes):
        mask = {**mask, "counts": mask["counts"].decode()}
    return msgspec.Raw(msgspec.json.encode(mask, enc_hook=lambda array: array.tolist()))
