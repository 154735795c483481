"""LabelMe: one JSON file per image, optionally in a directory per split."""

import base64
import hashlib
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from centernet2.classes import parse_class_name
from centernet2.data.dataset import Annotation, Dataset, Record
from centernet2.data.formats.builder import (
    PARSE_ERRORS,
    DatasetBuilder,
    build_bitmask,
    build_box,
    build_polygon,
    compute_ellipse_points,
    parse_image_size,
)
from centernet2.data.formats.layout import select_dataset_files
from centernet2.data.formats.search import FileIndex, normalize_separators
from centernet2.schemas.coco import has_ignore_flag, parse_flag
from centernet2.schemas.geometry import compute_enclosing_box
from centernet2.utils.file_io import atomic_write, get_cache_directory
from centernet2.utils.parsing import read_bytes

_BOX_TYPES = ("rectangle", "rotation", "oriented_rectangle")
_NON_OBJECT_TYPES = ("point", "points", "line", "linestrip")
_BACKGROUND_LABEL = "_background_"


def read_labelme(index: FileIndex) -> Dataset | None:
    """Parse the LabelMe files in the directory of `index`. Return None if there are none."""
    if not index.is_directory:
        return None
    builder = DatasetBuilder(index)
    contents = _load_files(builder)
    if not contents and not builder.issues:
        return None
    files = select_dataset_files(list(contents), index.root, per_image=True)
    declared_paths = [normalize_separators(str(contents[f].get("imagePath") or "")) for f in files]
    paired_images = index.locate_paired_images(list(zip(files, declared_paths, strict=True)))
    for file, declared_path, paired_image in zip(files, declared_paths, paired_images, strict=True):
        split, content = builder.infer_split(file), contents[file]
        builder.annotation_files.add(file)
        try:
            image = index.find_image(file.parent, declared_path) or paired_image
            if image is None and content["imageData"]:
                image = _extract_image(file, Path(declared_path).name or f"{file.stem}.png")
            fields = _parse_content(builder, split, file, content)
        except PARSE_ERRORS as error:
            builder.add_error(file, f"not valid LabelMe JSON: {error!r}", split)
            continue
        image = image or str(file.parent / (declared_path or file.stem))
        image_id = file.relative_to(index.root).with_suffix("").as_posix()
        builder.add_record(split, image, image_id, fields)
    builder.add_unannotated_images(index.images)
    if not builder.records:  # The errors need a dataset that carries them.
        builder.records[builder.infer_split(Path(builder.issues[0].file))] = []
    return builder.build()


def _load_files(builder: DatasetBuilder) -> dict[Path, dict[str, Any]]:
    contents = {}
    for file in builder.index.find_files(".json"):
        data = read_bytes(file)
        if b'"shapes"' not in data and not builder.index.find_image(file.parent, file.stem):
            continue
        try:
            content = json.loads(data)
        except (RecursionError, ValueError) as error:
            builder.add_error(file, f"not valid JSON: {error}", builder.infer_split(file))
            continue
        if isinstance(content, dict) and "shapes" in content:
            # The embedded images of a whole dataset may not fit in memory.
            contents[file] = content | {"imageData": bool(content.get("imageData"))}
    return contents


def _extract_image(file: Path, name: str) -> str:
    """Write the image that is embedded in `file` to the cache, and return its path."""
    data = base64.b64decode(json.loads(read_bytes(file))["imageData"])
    path = get_cache_directory() / "embedded-images" / hashlib.sha256(data).hexdigest()[:32] / name
    if not path.is_file():
        with atomic_write(path, is_shared=True) as output:
            output.write(data)
    return str(path)


def _parse_content(
    builder: DatasetBuilder, split: str, file: Path, content: dict[str, Any]
) -> Record:
    annotations = []
    for index, shape in enumerate(content["shapes"]):
        if "label" not in shape or "points" not in shape:
            raise ValueError(f"shapes[{index}] needs a `label` and `points`")
        name, shape_type = parse_class_name(shape["label"]), shape.get("shape_type") or "polygon"
        if shape_type in _NON_OBJECT_TYPES or name == _BACKGROUND_LABEL:
            message = f"skipped shapes[{index}], a {shape_type} with the label '{name}'"
            builder.add_warning(file, message, split)
        elif shape_type not in (*_BOX_TYPES, "polygon", "circle", "mask"):
            builder.add_error(file, f"shapes[{index}] has the unknown type '{shape_type}'", split)
        else:
            annotation = _parse_shape(shape, name, shape_type)
            annotation["iscrowd"] = int(has_ignore_flag(shape.get("flags")))
            if parse_flag(shape.get("difficult")):
                annotation["difficult"] = True
            if shape.get("group_id") is not None:
                annotation["group"] = str(shape["group_id"])
            annotations.append(annotation)
    size = parse_image_size(content.get("imageWidth"), content.get("imageHeight"))
    return {"annotations": annotations, **size}


def _parse_shape(shape: dict[str, Any], name: str, shape_type: str) -> Annotation:
    points = np.array(shape["points"], float).reshape(-1, 2)
    if shape_type == "polygon":
        return build_polygon(name, points)
    if shape_type == "circle":
        center, edge = points
        return build_polygon(name, compute_ellipse_points(center, [np.hypot(*(edge - center))] * 2))
    if shape_type == "mask" and shape.get("mask"):
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as window:
            x, y = map(int, points.min(0).round())
            return build_bitmask(name, np.asarray(window.convert("L")) > 0, x, y)
    return build_box(name, compute_enclosing_box(points))
