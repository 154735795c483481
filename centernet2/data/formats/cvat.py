"""CVAT for images 1.1: one XML file for all images, or one per split."""

from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from centernet2.classes import parse_class_name
from centernet2.data.dataset import Annotation, Dataset, Record
from centernet2.data.formats.builder import (
    DatasetBuilder,
    build_bitmask,
    build_box,
    build_polygon,
    compute_ellipse_points,
    parse_image_size,
)
from centernet2.data.formats.layout import infer_file_split, infer_split_name, select_dataset_files
from centernet2.data.formats.search import FileIndex
from centernet2.data.image_io import MAX_IMAGE_PIXELS
from centernet2.errors import DataError
from centernet2.schemas.coco import has_ignore_flag, parse_flag
from centernet2.schemas.geometry import rotate_box, rotate_points
from centernet2.utils.parsing import read_bytes, read_xml

_OBJECT_TAGS = ("box", "polygon", "ellipse", "mask")
_NON_OBJECT_LABEL_TYPES = ("tag", "points", "polyline", "skeleton", "cuboid")


def read_cvat(index: FileIndex) -> Dataset | None:
    """Parse the CVAT XML files in `index`. Return None if there are none."""
    documents = {}
    for file in index.find_files(".xml"):
        try:
            if (root := read_xml(file)).tag == "annotations":
                documents[file] = root
        except ValueError as error:
            if file.name == "annotations.xml" or b"<annotations" in read_bytes(file):
                raise DataError(f"{file} is not valid CVAT XML: {error}") from None
    builder = DatasetBuilder(index)
    declared_names = []
    for file in select_dataset_files(list(documents), index.root):
        root = documents[file]
        if root.find("track") is not None:
            raise DataError(f"{file} contains video tracks. Export it as 'CVAT for images 1.1'.")
        builder.annotation_files.add(file)
        declared_names += [
            parse_class_name(name)
            for label in root.iterfind(".//labels/label")
            if (name := label.findtext("name", "").strip()) and _is_object_label(label)
        ]
        _read_images(builder, file, root)
    if not builder.records:
        return None
    return builder.build(dict.fromkeys([*declared_names, *builder.get_class_names()]))


def _is_object_label(label: Element) -> bool:
    is_keypoint = label.findtext("parent", "").strip()
    return not is_keypoint and label.findtext("type", "").strip() not in _NON_OBJECT_LABEL_TYPES


def _read_images(builder: DatasetBuilder, file: Path, root: Element) -> None:
    subsets = defaultdict(list)
    for image in root.iterfind("image"):
        subsets[image.get("subset", "")].append(image)
    for subset, images in subsets.items():
        split = infer_split_name(subset) or infer_file_split(file, builder.index.root)
        names = [image.get("name", "") for image in images]
        paths = builder.index.locate_listed_images(file, [subset or file.stem, split], names)
        for image, path in zip(images, paths, strict=True):
            fields = _parse_image(builder, split, file, image)
            builder.add_record(split, path, len(builder.records[split]), fields)


def _parse_image(builder: DatasetBuilder, split: str, file: Path, image: Element) -> Record:
    fields: Record = {"annotations": []}
    location = f"image {image.get('name')}"
    try:
        fields |= parse_image_size(image.get("width"), image.get("height"))
    except ValueError as error:
        builder.add_error(file, f"{location}: {error}", split)
    for number, shape in enumerate(image, 1):
        if shape.tag in _OBJECT_TAGS:
            try:
                fields["annotations"].append(_parse_shape(shape))
            except (KeyError, OverflowError, ValueError) as error:
                message = f"shape {number} of {location} is invalid: {error!r}"
                builder.add_error(file, message, split)
        elif shape.tag != "tag":
            builder.add_warning(file, f"skipped shape {number} of {location}, a {shape.tag}", split)
    return fields


def _parse_shape(shape: Element) -> Annotation:
    def parse_numbers(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    name, degrees = parse_class_name(shape.attrib["label"]), float(shape.get("rotation") or 0)
    if shape.tag == "box":
        annotation = build_box(name, rotate_box(parse_numbers("xtl", "ytl", "xbr", "ybr"), degrees))
    elif shape.tag == "ellipse":
        points = compute_ellipse_points(parse_numbers("cx", "cy"), parse_numbers("rx", "ry"))
        annotation = build_polygon(name, rotate_points(points, degrees))
    elif shape.tag == "polygon":
        pairs = [point.split(",") for point in shape.attrib["points"].split(";")]
        annotation = build_polygon(name, np.array(pairs, float).reshape(len(pairs), 2))
    else:
        x, y, width, height = map(int, parse_numbers("left", "top", "width", "height"))
        counts = np.array(shape.attrib["rle"].split(","), int)
        if counts.sum() != width * height or width * height > MAX_IMAGE_PIXELS:
            raise ValueError(f"the run lengths do not form a {width}x{height} mask")
        bitmask = (np.arange(len(counts)) % 2 == 1).repeat(counts).reshape(height, width)
        annotation = build_bitmask(name, bitmask, x, y)
    attributes = {entry.get("name"): entry.text for entry in shape.iterfind("attribute")}
    annotation["iscrowd"] = int(has_ignore_flag(attributes))
    if parse_flag(attributes.get("difficult")):
        annotation["difficult"] = True
    if (group := shape.get("group_id", "0")) not in ("", "0"):
        annotation["group"] = group
    return annotation
