"""Writers of the annotation formats.

Each takes a validated dataset and an empty directory, copies the images, and refers to them by
relative paths. Images without objects and the order of the images are preserved. An annotation
with a "score" is a model's detection.
"""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement

import msgspec
import numpy as np
import yaml
from hotcoco import mask as mask_utils

from centernet2.data.dataset import (
    IMAGE_LABEL_KEYS,
    VALIDATION_SPLIT_NAMES,
    Annotation,
    Dataset,
    Record,
    Split,
)
from centernet2.data.formats.builder import IGNORE_CLASS_NAME
from centernet2.data.formats.label_studio import CONFIG_NAME
from centernet2.data.formats.writing import (
    add_elements,
    copy_images,
    format_number,
    get_polygon,
    has_scores,
    iterate_annotations,
    name_splits,
    warn_of_omissions,
    write_lines,
    write_xml,
)
from centernet2.schemas import coco as schema
from centernet2.schemas.contours import crop_mask
from centernet2.schemas.geometry import compute_mask_box, convert_xyxy_to_xywh, merge_masks

# Annotation files commonly round coordinates to two decimals.
_BOX_TOLERANCE = 0.02


def write_coco(dataset: Dataset, output_directory: Path) -> None:
    """Write `<split>/_annotations.coco.json` beside the images of each split."""
    for split in dataset.splits.values():
        directory = output_directory / split.name.replace("/", "_")
        content = _build_coco_file(split, copy_images(split, directory))
        if has_scores(dataset):
            content.info = {"description": "Model-labelled."}
        (directory / "_annotations.coco.json").write_bytes(msgspec.json.encode(content))


def _build_coco_file(split: Split, file_names: list[str]) -> schema.AnnotationFile:
    category_ids = split.classes.ids
    # CVAT and Datumaro drop the class of id 0, so only a COCO file's own ids may include it.
    if 0 in category_ids and not (split.has_xywh_source or split.benchmark):
        category_ids = tuple(category_id + 1 for category_id in category_ids)
    frequencies = split.frequencies or [None] * len(category_ids)
    categories = list(map(schema.Category, category_ids, split.classes.names, frequencies))
    content = schema.AnnotationFile([], categories)
    has_integer_ids = all(isinstance(record["image_id"], int) for record in split.records)
    for number, (record, name) in enumerate(zip(split.records, file_names, strict=True), 1):
        image_labels: dict[str, Any] = {
            key: [category_ids[value - 1] for value in record[key]]
            for key in record.keys() & IMAGE_LABEL_KEYS
        }
        image_id = record["image_id"] if has_integer_ids else number
        content.images.append(
            schema.Image(
                image_id, record["height"], record["width"], file_name=name, **image_labels
            )
        )
        for annotation in record["annotations"]:
            entry = _build_coco_entry(annotation, image_id, category_ids, record, split)
            entry.id = len(content.annotations) + 1
            content.annotations.append(entry)
    return content


def _build_coco_entry(
    annotation: Annotation,
    image_id: int,
    category_ids: tuple[int, ...],
    record: Record,
    split: Split,
) -> schema.Annotation:
    box = annotation["bbox"]
    if split.is_crowdhuman or "head_box" in annotation:  # These are evaluated without clipping.
        box = annotation.get("amodal_box", box)
    bbox = convert_xyxy_to_xywh(box)
    category_id = category_ids[annotation["category_id"]]
    area = bbox[2] * bbox[3]
    entry = schema.Annotation(image_id, category_id, bbox, iscrowd=int(annotation["iscrowd"]))
    entry.segmentation = msgspec.Raw(msgspec.json.encode(annotation.get("segmentation", [])))
    if mask := annotation.get("segmentation"):
        area = mask_utils.area(merge_masks([mask], record["height"], record["width"]))
    entry.area = float(annotation.get("area", area))
    if "head_box" in annotation:
        entry.head_bbox = convert_xyxy_to_xywh(annotation["head_box"])
        entry.head_ignore = int(annotation.get("head_ignored", False))
    entry.score = annotation.get("score")
    if annotation.get("difficult"):
        entry.attributes = {"difficult": True}
    return entry


def write_yolo(dataset: Dataset, output_directory: Path) -> None:
    """Write Ultralytics' `data.yaml`, `<split>.txt`, `images/<split>/` and `labels/<split>/`."""
    warn_of_omissions(dataset, "YOLO", "ignore regions", "`difficult` flags")
    has_masks = any(
        "segmentation" in annotation and not annotation["iscrowd"]
        for _, annotation in iterate_annotations(dataset)
    )
    lists = {}
    for name, split in name_splits(dataset).items():
        images = copy_images(split, output_directory / "images" / name)
        for record, image in zip(split.records, images, strict=True):
            objects = (entry for entry in record["annotations"] if not entry["iscrowd"])
            lines = [_format_yolo_line(entry, record, has_masks) for entry in objects]
            write_lines(lines, output_directory / "labels" / name / f"{Path(image).stem}.txt")
        lists[name] = f"{name}.txt"
        write_lines([f"./images/{name}/{path}" for path in images], output_directory / lists[name])
    # Ultralytics requires both of these keys.
    train = next(filter(lists.__contains__, ("train", "trainval", "all")), None)
    val = next(filter(lists.__contains__, VALIDATION_SPLIT_NAMES), train)
    content = {"train": lists.get(train or ""), "val": lists.get(val or "")}
    content |= {name: path for name, path in lists.items() if name not in (train, val)}
    names = {"names": dict(enumerate(_get_class_names(dataset)))}
    text = yaml.safe_dump(content | names, allow_unicode=True, sort_keys=False)
    write_lines([text.rstrip()], output_directory / "data.yaml")


def _format_yolo_line(annotation: Annotation, record: Record, has_masks: bool) -> str:
    x1, y1, x2, y2 = annotation["bbox"]
    if not has_masks:
        points = np.array([[(x1 + x2) / 2, (y1 + y2) / 2], [x2 - x1, y2 - y1]])
    elif (polygon := get_polygon(annotation, record)) is not None:
        points = polygon
    else:  # Ultralytics rejects boxes among polygons. A closed rectangle is read back as a box.
        points = np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2], [x1, y1]])
    values = (points / [record["width"], record["height"]]).ravel().tolist()
    return " ".join([str(annotation["category_id"]), *map(repr, values)])


def write_voc(dataset: Dataset, output_directory: Path) -> None:
    """Write `Annotations/`, `JPEGImages/`, `ImageSets/Main/<split>.txt` and CVAT's label map."""
    warn_of_omissions(dataset, "VOC")
    class_names, used_stems = _get_class_names(dataset), set[str]()
    for name, split in name_splits(dataset).items():
        images = copy_images(split, output_directory / "JPEGImages", used_stems)
        stems = [Path(image).stem for image in images]
        for record, image, stem in zip(split.records, images, stems, strict=True):
            root = Element("annotation")
            SubElement(root, "folder").text = "JPEGImages"
            SubElement(root, "filename").text = image
            add_elements(root, "size", width=record["width"], height=record["height"], depth=3)
            for annotation in record["annotations"]:
                _add_voc_object(root, annotation, record, class_names[annotation["category_id"]])
            write_xml(root, output_directory / "Annotations" / f"{stem}.xml")
        write_lines(stems, output_directory / "ImageSets" / "Main" / f"{name}.txt")
    write_lines([f"{name}:::" for name in class_names], output_directory / "labelmap.txt")


def _add_voc_object(root: Element, annotation: Annotation, record: Record, name: str) -> None:
    # VOC's evaluation ignores difficult objects, which is the closest to an ignore region.
    is_difficult = int(bool(annotation["iscrowd"] or annotation.get("difficult")))
    element = add_elements(root, "object", name=name, truncated=0, difficult=is_difficult)
    corners = _name_numbers(("xmin", "ymin", "xmax", "ymax"), annotation["bbox"])
    add_elements(element, "bndbox", **corners)
    if (polygon := get_polygon(annotation, record)) is not None:
        tags = (f"{axis}{number + 1}" for number in range(len(polygon)) for axis in "xy")
        add_elements(element, "polygon", **_name_numbers(tags, polygon.flat))
    if annotation["iscrowd"]:
        add_elements(SubElement(element, "attributes"), "attribute", name="ignore", value="true")


def write_cvat(dataset: Dataset, output_directory: Path) -> None:
    """Write `annotations.xml` and `images/<split>/`, as a project in CVAT for images 1.1."""
    warn_of_omissions(dataset, "CVAT")
    splits, class_names = name_splits(dataset), _get_class_names(dataset)
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    project = add_elements(SubElement(root, "meta"), "project", subsets="\n".join(splits))
    tasks, labels = SubElement(project, "tasks"), SubElement(project, "labels")
    flags = {flag for _, entry in iterate_annotations(dataset) for flag in _get_cvat_flags(entry)}
    for class_name in class_names:
        label = add_elements(labels, "label", name=class_name, type="any")
        attributes = SubElement(label, "attributes")
        for flag in sorted(flags):
            checkbox = {"input_type": "checkbox", "default_value": "false", "values": "false"}
            add_elements(attributes, "attribute", name=flag, mutable=False, **checkbox)
    image_ids = itertools.count()
    for name, split in splits.items():
        add_elements(tasks, "task", name=name, size=len(split.records), subset=name)
        images = copy_images(split, output_directory / "images" / name)
        for record, file_name in zip(split.records, images, strict=True):
            size = {key: str(record[key]) for key in ("width", "height")}
            image = SubElement(root, "image", id=str(next(image_ids)), name=file_name, subset=name)
            image.attrib |= size
            for number, annotation in enumerate(record["annotations"], 1):
                image.extend(_build_cvat_object(annotation, class_names, number))
    write_xml(root, output_directory / "annotations.xml")


def _get_cvat_flags(annotation: Annotation) -> list[str]:
    keys = {"ignore": "iscrowd", "difficult": "difficult"}
    return [flag for flag, key in keys.items() if annotation.get(key)]


def _build_cvat_object(
    annotation: Annotation, class_names: tuple[str, ...], group_id: int
) -> list[Element]:
    """Return the shapes of one object. Its box is a shape only if its mask does not imply it."""
    box, mask, shapes = annotation["bbox"], annotation.get("segmentation"), []
    if isinstance(mask, list):
        for polygon in mask:
            pairs = itertools.batched(map(format_number, polygon), 2)
            shapes.append(Element("polygon", points=";".join(map(",".join, pairs))))
    elif mask and mask_utils.area(mask):
        window, x, y = crop_mask(mask)
        changes = np.flatnonzero(np.diff(window.ravel(), prepend=0))
        counts = np.diff(changes, prepend=0, append=window.size)
        bounds = _name_numbers(("left", "top", "width", "height"), (x, y, *window.shape[::-1]))
        shapes.append(Element("mask", bounds, rle=", ".join(map(str, counts))))
    mask_box = compute_mask_box(mask) if mask and shapes else None
    if not mask_box or (np.subtract(box, mask_box) * [-1, -1, 1, 1]).max() > _BOX_TOLERANCE:
        shapes.insert(0, Element("box", _name_numbers(("xtl", "ytl", "xbr", "ybr"), box)))
    for shape in shapes:
        source = "auto" if "score" in annotation else "file"
        label = class_names[annotation["category_id"]]
        shape.attrib = {"label": label, "source": source, "occluded": "0", **shape.attrib}
        if len(shapes) > 1:
            shape.set("group_id", str(group_id))
        for flag in _get_cvat_flags(annotation):
            SubElement(shape, "attribute", name=flag).text = "true"
    return shapes


def write_label_studio(dataset: Dataset, output_directory: Path) -> None:
    """Write the tasks `<split>.json`, `images/<split>/` and the labeling configuration."""
    warn_of_omissions(dataset, "Label Studio", "`difficult` flags", "more than 8 bits per channel")
    class_names, task_ids = _get_class_names(dataset), itertools.count(1)
    is_predicted, tags = has_scores(dataset), {"RectangleLabels"}
    for name, split in name_splits(dataset).items():
        images = copy_images(split, output_directory / "images" / name, for_browser=True)
        tasks = []
        for record, image in zip(split.records, images, strict=True):
            results = _build_label_studio_results(record, class_names)
            tags.update("PolygonLabels" for result in results if "points" in result["value"])
            url = f"/data/local-files/?d=images/{name}/{quote(image)}"
            task: dict[str, Any] = {"id": next(task_ids), "data": {"image": url}}
            if is_predicted:
                # Label Studio sorts by this score to show the least certain tasks first.
                score = min((entry["score"] for entry in record["annotations"]), default=0.0)
                prediction = {"model_version": "centernet2", "score": score, "result": results}
                tasks.append(task | {"annotations": [], "predictions": [prediction]})
            else:
                tasks.append(task | {"annotations": [{"result": results}]})
        (output_directory / f"{name}.json").write_bytes(msgspec.json.encode(tasks))
    has_regions = any(annotation["iscrowd"] for _, annotation in iterate_annotations(dataset))
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true")
    for tag in sorted(tags, reverse=True):
        control = SubElement(view, tag, name=tag.lower(), toName="image")
        for class_name in (*class_names, *[IGNORE_CLASS_NAME] * has_regions):
            SubElement(control, "Label", value=class_name)
    write_xml(view, output_directory / CONFIG_NAME)


def _build_label_studio_results(
    record: Record, class_names: tuple[str, ...]
) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = []
    scale, regions = np.divide(100, [record["width"], record["height"]]), set()
    for annotation in record["annotations"]:
        name = class_names[annotation["category_id"]]
        if annotation["iscrowd"]:
            if (region := tuple(annotation["bbox"])) in regions:  # A copy for another class.
                continue
            regions.add(region)
            name = IGNORE_CLASS_NAME
        if (polygon := get_polygon(annotation, record)) is not None:
            result_type, value = "polygonlabels", {"points": (polygon * scale).tolist()}
        else:
            box = np.multiply(convert_xyxy_to_xywh(annotation["bbox"]), np.tile(scale, 2)).tolist()
            value = dict(zip(("x", "y", "width", "height"), box, strict=True), rotation=0)
            result_type = "rectanglelabels"
        results.append(
            {
                "id": f"region{len(results)}",
                "type": result_type,
                "from_name": result_type,
                "to_name": "image",
                "original_width": record["width"],
                "original_height": record["height"],
                "image_rotation": 0,
                "value": value | {result_type: [name]},
                **({"score": annotation["score"]} if "score" in annotation else {}),
            }
        )
    return results


def _get_class_names(dataset: Dataset) -> tuple[str, ...]:
    return next(iter(dataset.splits.values())).classes.names


def _name_numbers(names: Iterable[str], values: Iterable[float]) -> dict[str, str]:
    return dict(zip(names, map(format_number, values), strict=True))
