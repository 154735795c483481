"""Datasets in Detectron2's `DatasetCatalog`."""

import itertools
from collections import defaultdict, deque
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from centernet2.classes import Classes
from centernet2.data.builtin import build_missing_file_error
from centernet2.data.dataset import IMAGE_LABEL_KEYS, Annotation, Dataset, Record, Split
from centernet2.data.formats.coco import convert_annotation, get_frequency_groups, read_coco
from centernet2.data.formats.search import FileIndex
from centernet2.data.formats.voc import read_voc_split
from centernet2.errors import DataError
from centernet2.schemas.coco import decode_coco_file, normalize_annotations
from centernet2.schemas.geometry import convert_xywh_to_xyxy


def read_registered_dataset(name: str, image_root: Path | None = None) -> Dataset:
    """Load a registered dataset, without validating it.

    Args:
        name: a key of `DatasetCatalog`.
        image_root: replaces the registered image directory of an LVIS dataset.

    Returns:
        A dataset with one split, called `name`.
    """
    metadata = MetadataCatalog.get(name)
    try:
        if metadata.get("evaluator_type") == "lvis" and metadata.get("json_file"):
            image_root = image_root or Path(metadata.image_root)
            return _read_lvis(name, Path(metadata.json_file), image_root)
        if metadata.get("dirname") and metadata.get("year"):
            # Detectron2's loader drops `difficult`, and in version 0.6 it fails on NumPy 2.
            root = Path(metadata.dirname)
            return read_voc_split(name, root, metadata.split, metadata.thing_classes)
        records = list(itertools.starmap(_convert_record, enumerate(DatasetCatalog.get(name))))
    except FileNotFoundError as error:
        raise build_missing_file_error(name, error.filename) from None
    except (AssertionError, KeyError, ValueError) as error:
        raise DataError(f"Detectron2 cannot load the dataset '{name}': {error!r}") from error
    labels = {entry["category_id"] for record in records for entry in record["annotations"]}
    classes = Classes.from_metadata(metadata) or Classes.from_count(max(labels, default=0) + 1)
    for record, key in itertools.product(records, IMAGE_LABEL_KEYS):
        labels.update(value - 1 for value in record.get(key, ()))
    if unknown_labels := labels - set(range(len(classes))):
        raise DataError(
            f"Dataset '{name}' has {len(classes)} classes, but uses the labels "
            f"{sorted(unknown_labels)}."
        )
    split = Split(name, records, classes)
    json_file = Path(metadata.get("json_file") or "")
    is_coco = metadata.get("evaluator_type") == "coco" and name.startswith("coco_20")
    if is_coco or metadata.get("is_benchmark"):
        split.benchmark, split.is_published = json_file, True
    elif json_file.is_file():
        _restore_coco_fields(split, json_file)
    return Dataset(name, {name: split})


def register_split(name: str, split: Split) -> None:
    """Register `split` in Detectron2's catalogs, replacing any dataset called `name`."""
    for catalog in (DatasetCatalog, MetadataCatalog):
        catalog.pop(name, None)
    DatasetCatalog.register(name, lambda: split.records)
    MetadataCatalog.get(name).set(
        thing_classes=list(split.classes.names),
        thing_dataset_id_to_contiguous_id={
            category_id: label for label, category_id in enumerate(split.classes.ids)
        },
    )


def _restore_coco_fields(split: Split, file: Path) -> None:
    """Restore what Detectron2's COCO loader drops: areas, attributes, head boxes, LVIS fields."""
    if (content := decode_coco_file(file)) is None:
        return
    split.has_xywh_source = True
    split.frequencies = get_frequency_groups(content, split)
    image_label_values = {key: label + 1 for label, key in enumerate(split.classes.ids)}
    images = {image.id: image for image in content.images}
    for record, key in itertools.product(split.records, IMAGE_LABEL_KEYS):
        if (ids := getattr(images.get(record["image_id"]), key, None)) is not None:
            if unknown_ids := set(ids) - image_label_values.keys():
                raise DataError(f"{file}: {key} has undeclared categories: {unknown_ids}.")
            record.setdefault(key, [image_label_values[category_id] for category_id in ids])
    entries: defaultdict[tuple[Any, ...], deque[Any]] = defaultdict(deque)
    for entry in content.annotations:
        if entry.bbox and len(entry.bbox) == 4:
            box = convert_xywh_to_xyxy(entry.bbox)
            entries[entry.image_id, entry.category_id, *box].append(entry)
    normalize_annotations(content, file)
    for record in split.records:
        for annotation in record["annotations"]:
            label = annotation["category_id"]
            # Annotations with equal boxes are in file order on both sides.
            if matches := entries[
                record["image_id"], split.classes.ids[label], *annotation["bbox"]
            ]:
                entry = matches.popleft()
                if entry.attributes or entry.head_bbox or entry.iscrowd:
                    annotation |= convert_annotation(entry, "") | {"category_id": label}
                elif entry.area is not None:
                    annotation.setdefault("area", entry.area)


def _read_lvis(name: str, file: Path, image_root: Path) -> Dataset:
    """Detectron2's loader requires the lvis package, and drops the frequency groups."""
    if (dataset := read_coco(FileIndex(file, image_root))) is None:
        raise DataError(f"{file} is not an LVIS annotation file.")
    (split,) = dataset.splits.values()
    issues = [replace(issue, split=name) for issue in dataset.issues]
    return Dataset(name, {name: replace(split, name=name)}, issues)


def _convert_record(index: int, record: Record) -> Record:
    image_id = np.asarray(record.get("image_id", index)).item()  # JSON has no NumPy scalars.
    annotations = list(map(_convert_annotation, record.get("annotations", [])))
    return {**record, "image_id": image_id, "annotations": annotations}


def _convert_annotation(annotation: Annotation) -> Annotation:
    box, mode = list(map(float, annotation["bbox"])), BoxMode(annotation["bbox_mode"])
    if mode == BoxMode.XYWH_ABS:
        box = convert_xywh_to_xyxy(box)
    elif mode != BoxMode.XYXY_ABS:
        box = BoxMode.convert(box, mode, BoxMode.XYXY_ABS)
    fields = {"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "iscrowd": annotation.get("iscrowd", 0)}
    if annotation.get("head_bbox"):
        fields["head_box"] = convert_xywh_to_xyxy(map(float, annotation["head_bbox"]))
        fields["head_ignored"] = bool(annotation.get("head_ignore"))
    return annotation | fields
