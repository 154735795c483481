"""Reads and writes ground truth and results in CrowdHuman's `.odgt` format."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from centernet2.errors import DataError
from centernet2.evaluation.box_arrays import BoxArrays
from centernet2.evaluation.ground_truth import GroundTruth
from centernet2.evaluation.results import DetectionResults
from centernet2.schemas import odgt
from centernet2.schemas.coco import Annotation, AnnotationFile, Category, Image


def load_odgt_ground_truth(path: Path, visible: bool) -> GroundTruth:
    """Load `path`, with the visible body boxes if `visible` and else the full ones.

    The format has no image sizes, so `load_odgt_results` sets them.
    """
    lines = odgt.read_lines(path, odgt.GroundTruthLine)
    annotations = [
        Annotation(
            line.ID,
            odgt.PERSON_ID,
            entry.get_body_box(visible),
            iscrowd=entry.is_ignored,
            head_bbox=entry.hbox,
            head_ignore=entry.head_is_ignored,
        )
        for line in lines
        for entry in line.gtboxes
    ]
    images, categories = [Image(line.ID) for line in lines], [Category(odgt.PERSON_ID, odgt.PERSON)]
    return GroundTruth(AnnotationFile(images, categories, annotations), str(path), is_crowd=True)


def load_odgt_results(path: Path, ground_truth: GroundTruth) -> DetectionResults:
    """Load the detections in `path`, and copy its image sizes into `ground_truth`."""
    if len(ground_truth.classes) != 1:
        raise DataError(
            f"{path} has one class, but {ground_truth.name} has {len(ground_truth.classes)}."
        )
    lines = odgt.read_lines(path, odgt.ResultLine)
    try:
        image_indices = ground_truth.image_index.get_indices([line.ID for line in lines])
    except ValueError as error:
        raise DataError(f"{path} does not match {ground_truth.name}: {error}.") from None
    if len(set(image_indices.tolist())) < len(lines):
        raise DataError(f"{path} has more than one line for an image.")
    ground_truth.sizes[image_indices] = np.reshape(
        [(line.height, line.width) for line in lines], (-1, 2)
    )
    entries = [entry for line in lines for entry in line.dtboxes]
    head_boxes = [entry.hbox for entry in entries if entry.hbox]
    if 0 < len(head_boxes) < len(entries):
        raise DataError(f"{path} has an `hbox` in only some of its detections.")
    boxes = np.array([entry.box for entry in entries], float).reshape(-1, 4)
    scores = np.array([entry.score for entry in entries], float)
    if not np.isfinite(np.column_stack([boxes, scores])).all():
        raise DataError(f"{path} has a box or a score that is not finite.")
    detections = BoxArrays(
        image_indices.repeat([len(line.dtboxes) for line in lines]),
        np.zeros(len(entries), np.int32),
        boxes,
        boxes[:, 2] * boxes[:, 3],
        scores=scores,
        head_boxes=np.array(head_boxes, float) if head_boxes else None,
    )
    return DetectionResults(path, detections, has_boxes=True, has_masks=False)


def write_odgt_results(
    file: BinaryIO, records: Iterable[dict[str, Any]], json_lists: Iterable[bytes]
) -> None:
    """Write a line to `file` for each of `records`, from its COCO results in `json_lists`."""
    for record, entries in zip(records, json_lists, strict=True):
        detections = [
            odgt.Detection(entry["bbox"], entry["score"], entry.get("head_bbox"))
            for entry in msgspec.json.decode(entries)
        ]
        line = odgt.ResultLine(record["image_id"], record["width"], record["height"], detections)
        file.write(msgspec.json.encode(line) + b"\n")
