"""Writes detections as annotations: pseudo-labels for self-training, or a dataset to review."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hotcoco import mask as mask_utils

from centernet2.classes import Classes
from centernet2.data.dataset import Dataset, Record, Split
from centernet2.data.formats import FORMATS
from centernet2.data.intensity import IntensityRange
from centernet2.inference.frame_records import FrameRecord
from centernet2.inference.result_tables import write_csv
from centernet2.utils.file_io import atomic_write

PSEUDO_LABELS_NAME, DATASET_NAME, REVIEW_NAME = "model_labelled.json", "dataset", "review.csv"


def write_pseudo_labels(
    directory: Path, records: Iterable[FrameRecord], classes: Classes, frames: Path, threshold: str
) -> None:
    """Write a COCO file. Images without detections are skipped, as they may not be empty.

    Args:
        directory: the output directory.
        records: the job's results.
        classes: the categories.
        frames: the directory of the records' `label_image`.
        threshold: a description of the confidence threshold.
    """
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for record in filter(lambda record: record.detections, records):
        image_id, (height, width) = len(images) + 1, record.size
        name = _get_image_path(record, frames)
        images.append({"id": image_id, "file_name": name, "width": width, "height": height})
        for entry in record.detections or ():
            bbox = _convert_to_xywh(entry["box"])
            annotation = {"id": len(annotations) + 1, "image_id": image_id, "bbox": bbox}
            annotation |= {key: entry[key] for key in ("category_id", "score")}
            annotation |= {"area": round(bbox[2] * bbox[3], 2), "iscrowd": 0}
            if "head_box" in entry:
                annotation["head_bbox"] = _convert_to_xywh(entry["head_box"])
            if mask := entry.get("mask"):
                annotation |= {"segmentation": mask, "area": int(mask_utils.area(mask))}
            annotations.append(annotation)
    pairs = zip(classes.ids, classes.names, strict=True)
    content = {
        "info": {"description": f"Model-labelled: detections above {threshold}."},
        "categories": [{"id": key, "name": name} for key, name in pairs],
        "images": images,
        "annotations": annotations,
    }
    with atomic_write(directory / PSEUDO_LABELS_NAME) as file:
        file.write(json.dumps(content).encode())


def write_review_dataset(
    directory: Path,
    records: Iterable[FrameRecord],
    classes: Classes,
    frames: Path,
    format: str,
    intensity_range: IntensityRange,
) -> None:
    """Write every image and its detections in an annotation `format`, the least certain first.

    An image's certainty is its lowest score, or 0 without detections. `intensity_range` is the
    model's, and the other arguments are as for `write_pseudo_labels`. The parent of `frames` holds
    the dataset until it is complete.
    """
    ordered = [record for record in records if record.detections is not None]
    ordered.sort(key=_get_lowest_score)
    labels = {category_id: label for label, category_id in enumerate(classes.ids)}
    dataset_records = [
        _build_dataset_record(record, image_id, labels, frames)
        | ({"intensity_range": tuple(intensity_range)} if intensity_range else {})
        for image_id, record in enumerate(ordered, 1)
    ]
    staging_directory = frames.with_name(DATASET_NAME)
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    write = FORMATS[format].write
    assert write is not None
    write(
        Dataset(str(directory), {"train": Split("train", dataset_records, classes)}),
        staging_directory,
    )
    shutil.rmtree(directory / DATASET_NAME, ignore_errors=True)
    staging_directory.rename(directory / DATASET_NAME)
    rows = [(record.file, record.frame, _get_lowest_score(record)) for record in ordered]
    write_csv(directory / REVIEW_NAME, [("file", "frame", "lowest_score"), *rows])


def _build_dataset_record(
    record: FrameRecord, image_id: int, labels: dict[int, int], frames: Path
) -> Record:
    (height, width), annotations = record.size, []
    for entry in record.detections or ():
        box = [
            min(max(value, 0), side)
            for value, side in zip(entry["box"], (width, height) * 2, strict=True)
        ]
        annotation = {"bbox": box, "category_id": labels[entry["category_id"]], "iscrowd": 0}
        annotation["score"] = entry["score"]
        if "head_box" in entry:
            annotation |= {"head_box": entry["head_box"], "amodal_box": entry["box"]}
        if "mask" in entry and mask_utils.area(entry["mask"]):
            annotation["segmentation"] = entry["mask"]
        if box[0] < box[2] and box[1] < box[3]:
            annotations.append(annotation)
    return {
        "file_name": _get_image_path(record, frames),
        "image_id": image_id,
        "height": height,
        "width": width,
        "ignore_orientation": False,
        "annotations": annotations,
    }


def _get_lowest_score(record: FrameRecord) -> float:
    return min((entry["score"] for entry in record.detections or ()), default=0.0)


def _get_image_path(record: FrameRecord, frames: Path) -> str:
    return os.fspath(
        (frames / record.label_image if record.label_image else Path(record.file)).absolute()
    )


def _convert_to_xywh(box: list[float]) -> list[float]:
    return [*box[:2], round(box[2] - box[0], 2), round(box[3] - box[1], 2)]
