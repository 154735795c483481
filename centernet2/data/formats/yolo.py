"""YOLO text labels, described by Ultralytics' `data.yaml` or by Darknet's list of class names."""

import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from centernet2.classes import parse_class_name
from centernet2.data.dataset import VALIDATION_SPLIT_NAMES, Annotation, Dataset
from centernet2.data.formats.builder import DatasetBuilder, build_box, build_polygon
from centernet2.data.formats.layout import (
    DEFAULT_SPLIT_NAME,
    IMAGE_DIRECTORY_NAMES,
    build_multiple_datasets_error,
    infer_directory_split,
    infer_split_name,
    is_split_name,
    select_dataset_files,
)
from centernet2.data.formats.search import FileIndex, get_suffix, normalize_separators, walk_files
from centernet2.data.image_io import IMAGE_SUFFIXES
from centernet2.errors import DataError
from centernet2.schemas.coco import Category
from centernet2.schemas.geometry import (
    compute_enclosing_box,
    convert_cxcywh_to_xyxy,
    is_box_polygon,
)
from centernet2.utils.parsing import decode_json, read_bytes, read_text, read_yaml

_LABEL_LINE_PATTERN = re.compile(rb"\W*\d+(\s+-?[\d.]+){4}")
# A normalized coordinate exceeds 1 where a box leaves the image. A larger value is in pixels.
_MAX_NORMALIZED_VALUE = 1.5
# The files in `labelTxt` are in DOTA's format, and are read only to report that.
_OTHER_LABEL_DIRECTORY_NAMES = ("Labels", "annotations", "Annotations", "labelTxt")
_MAX_CLASS_COUNT = 100_000
# Some oriented boxes are distorted, because exporters clip their corners to the image.
_MIN_ORIENTED_BOX_FRACTION = 0.8


@dataclass
class _Description:
    """The class names by class number, and the images by split."""

    class_names: dict[int, str]
    images: dict[str, list[str]]
    has_keypoints: bool = False


class _LabelStudioNotes(msgspec.Struct):
    categories: list[Category]


def read_yolo(index: FileIndex) -> Dataset | None:
    """Parse the YOLO dataset in `index`. Return None if nothing declares its classes."""
    builder = DatasetBuilder(index)
    description = _read_ultralytics_yaml(builder) or _read_darknet_files(builder)
    if description is None:
        return None
    # Ultralytics and Darknet require a validation split, so a dataset without one repeats `train`.
    for split in description.images.keys() & VALIDATION_SPLIT_NAMES:
        if description.images[split] == description.images.get("train"):
            builder.notes.append(f"`{split}` has the same images as `train`, so it is not a split.")
            del description.images[split]
    for split, images in description.images.items():
        builder.records[split] = []
        for image_id, image in enumerate(images):
            if (file := _find_label_file(image)) is None:
                builder.add_negative(split, image, image_id)
                continue
            annotations = _read_label_file(builder, split, Path(file), description)
            fields = {"annotations": annotations, "is_normalized": True}
            builder.add_record(split, image, image_id, fields)
        builder.check_split_has_annotations(split)
    _remove_oriented_box_polygons(builder)
    ids = {name: number for number, name in reversed(description.class_names.items())}
    return builder.build_with_ids(dict.fromkeys(builder.records, ids))


def is_label_file(file: Path) -> bool:
    """Return whether the text `file` starts with a line of YOLO labels."""
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return _LABEL_LINE_PATTERN.match(stream.read(200)) is not None


def _read_ultralytics_yaml(builder: DatasetBuilder) -> _Description | None:
    index, contents = builder.index, {}
    for file in index.find_files(".yaml", ".yml"):
        try:
            content = read_yaml(file, as_text=True)
        except ValueError as error:
            if file.parent == index.root:
                raise DataError(f"{file} is not plain YAML: {error}") from None
            continue
        if isinstance(content, dict) and ("names" in content or {"nc", "train"} <= content.keys()):
            contents[file] = content
    if not (files := select_dataset_files(list(contents), index.root)):
        return None
    if len(files) > 1:
        raise build_multiple_datasets_error(index.root, map(str, files))
    file, content = files[0], contents[files[0]]
    builder.annotation_files.add(file)
    if "names" in content:
        class_names = _parse_yaml_names(file, content)
    elif name_lists := _find_name_lists(FileIndex(file.parent)):
        class_names = _read_name_lists(builder, name_lists)
    elif str(content["nc"]).isdecimal() and int(content["nc"]) <= _MAX_CLASS_COUNT:
        class_names = {number: str(number) for number in range(int(content["nc"]))}
    else:
        raise DataError(f"{file}: `nc` must be the number of classes, got {content['nc']!r}.")
    images = _read_yaml_splits(builder, file, content) or _group_by_directory(file.parent)
    return _Description(class_names, images, "kpt_shape" in content)


def _parse_yaml_names(file: Path, content: dict[str, Any]) -> dict[int, str]:
    entries = content["names"]
    try:
        pairs = entries.items() if isinstance(entries, dict) else enumerate(list(entries))
        names = {int(number): parse_class_name(name) for number, name in pairs}
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{file}: `names` must be a list or a mapping of classes: {error}"
        ) from None
    if isinstance(entries, str) or str(content.get("nc", len(names))) != str(len(names)):
        raise DataError(f"{file}: `names` must be a list of `nc` classes.")
    return names


def _read_yaml_splits(
    builder: DatasetBuilder, file: Path, content: dict[str, Any]
) -> dict[str, list[str]]:
    root = Path(normalize_separators(str(content.get("path", ""))))
    # The `path` of a copied dataset may still point to the original.
    is_inside = not root.is_absolute() and ".." not in root.parts
    bases = [file.parent / root, file.parent][:: 1 if is_inside else -1]
    # Roboflow writes ../train/images for a directory beside the file.
    allow_parent = not (file.parent / "train").is_dir()
    splits = {}
    for key, value in content.items():
        if not is_split_name(key) or value in ("", "null", "~"):
            continue
        split = str(infer_split_name(key))
        entries = value if isinstance(value, list) else [value]
        paths = [_resolve_entry(str(entry), bases, allow_parent) for entry in entries]
        if split in VALIDATION_SPLIT_NAMES and paths == [None]:  # Roboflow always writes `valid`.
            paths = [_resolve_entry(str(entries[0]).replace("/valid/", "/val/"), bases, False)]
        if None in paths and (split == "train" or any(paths)):
            raise DataError(f"{file}: cannot find `{key}: {value}` from {file.parent}.")
        images = [image for path in paths if path for image in _expand_entry(path, bases)]
        if images or split == "train":
            splits[split] = images
        elif split != "test":
            builder.add_warning(file, f"`{key}: {value}` has no images")
    return splits


def _read_darknet_files(builder: DatasetBuilder) -> _Description | None:
    index = builder.index
    if not (
        index.is_directory or index.source.suffix.lower() == ".data" or _is_name_list(index.source)
    ):
        return None
    directory_index = index if index.is_directory else FileIndex(index.root)
    name_lists = _find_name_lists(directory_index)
    data_file, options = _find_data_file(index)
    bases = [index.root]
    if data_file is None:
        root = next((file.parent for file in name_lists), index.root)
        split_lists = {
            str(infer_split_name(file.stem)): file
            for directory in (root, index.root)
            for file in sorted(directory.glob("*.txt", case_sensitive=False))
            if is_split_name(file.stem)
        }
    else:
        bases.insert(0, data_file.parent)
        paths = {key: _resolve_entry(value, bases) for key, value in options.items()}
        name_lists = [paths["names"]] if paths["names"] else name_lists
        split_lists = {key: path for key, path in paths.items() if path and is_split_name(key)}
        for key in sorted({"train", "valid"} & options.keys() - split_lists.keys()):
            builder.add_warning(data_file, f"cannot find `{key} = {options[key]}`")
        if "train" not in split_lists:
            split_lists = {}
    if not name_lists:
        return None
    images = {split: _expand_entry(file, bases) for split, file in split_lists.items()}
    class_names = _read_name_lists(builder, name_lists)
    return _Description(class_names, images or _group_by_directory(index.root))


def _find_data_file(index: FileIndex) -> tuple[Path | None, dict[str, str]]:
    """Return Darknet's `obj.data` and its `key = value` options."""
    contents = {}
    for file in index.find_files(".data"):
        with file.open("rb") as stream:  # Model weights and tables have this extension too.
            if not re.search(rb"(^|[\r\n])\W*names\s*=", stream.read(4096)):
                continue
        pairs = (line.partition("=") for line in read_text(file).splitlines())
        contents[file] = {key.strip(): value.strip() for key, _, value in pairs if value.strip()}
    files = select_dataset_files(
        [file for file in contents if "names" in contents[file]], index.root
    )
    if len(files) > 1:
        raise build_multiple_datasets_error(index.root, map(str, files))
    return (files[0], contents[files[0]]) if files else (None, {})


def _is_name_list(file: Path) -> bool:
    return file.suffix.lower() == ".names" or file.name.lower() in (
        "classes.txt",
        "_darknet.labels",
    )


def _find_name_lists(index: FileIndex) -> list[Path]:
    files = index.find_files(".names", "classes.txt", "_darknet.labels")
    return select_dataset_files(list(filter(_is_name_list, files)), index.root, per_image=True)


def _read_name_lists(builder: DatasetBuilder, files: list[Path]) -> dict[int, str]:
    builder.annotation_files.update(files)
    names, *other_lists = (
        [line.strip() and parse_class_name(line) for line in read_text(file).rstrip().splitlines()]
        for file in files
    )
    if "" in names:
        raise DataError(f"{files[0]} has an empty line, which makes the numbering ambiguous.")
    for file, other_names in zip(files[1:], other_lists, strict=True):
        if other_names != names:
            raise DataError(f"{files[0]} and {file} list different classes.")
    # Label Studio's class numbers are the ids in notes.json, and not the lines of classes.txt.
    if (notes_file := files[0].with_name("notes.json")).is_file():
        try:
            categories = decode_json(read_bytes(notes_file), _LabelStudioNotes).categories
            ids = {category.id: parse_class_name(category.name) for category in categories}
        except msgspec.ValidationError:
            return dict(enumerate(names))
        except ValueError as error:
            raise DataError(f"{notes_file} is not valid Label Studio JSON: {error}") from None
        if set(ids.values()) != set(names):
            raise DataError(f"{files[0]} and {notes_file} list different classes.")
        builder.annotation_files.add(notes_file)
        return ids
    return dict(enumerate(names))


def _group_by_directory(root: Path) -> dict[str, list[str]]:
    """Return the images by split, except in directories without labels, such as predictions."""
    images = _expand_entry(root, [])
    labeled_directories = {os.path.dirname(image) for image in images if _find_label_file(image)}
    splits = defaultdict(list)
    for image in images:
        if (directory := os.path.dirname(image)) in labeled_directories or not labeled_directories:
            splits[infer_directory_split(Path(directory), root) or DEFAULT_SPLIT_NAME].append(image)
    return splits or {DEFAULT_SPLIT_NAME: []}


def _resolve_entry(entry: str, bases: list[Path], allow_parent: bool = True) -> Path | None:
    """Resolve a path that may be another host's, dropping leading directories up to a split's."""
    parts = Path(normalize_separators(entry)).parts or (".",)
    split_indices = [index for index, part in enumerate(parts[:-1]) if infer_split_name(part)]
    tails = [
        Path(*parts[start:]) for start in range(max(split_indices, default=len(parts) - 1) + 1)
    ]
    inside = [tail for tail in tails if ".." not in tail.parts]
    candidates = (base / tail for tail in inside + tails * allow_parent for base in bases)
    return next(filter(Path.exists, candidates), None)


def _expand_entry(path: Path, bases: list[Path]) -> list[str]:
    """Return the images below a directory, the images that a text file lists, or one image."""
    if path.is_dir():
        return [file for file in walk_files(path, []) if get_suffix(file) in IMAGE_SUFFIXES]
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return [str(path)]
    lines = filter(None, map(normalize_separators, read_text(path).splitlines()))
    return [str(_resolve_entry(line, [path.parent, *bases]) or line) for line in lines]


def _find_label_file(image: str) -> str | None:
    """Look in `labels` instead of the last `images` directory, then beside the image."""
    stem = os.path.splitext(os.path.join(os.getcwd(), image))[0]
    stems = [stem]
    for name in IMAGE_DIRECTORY_NAMES:
        head, separator, tail = stem.rpartition(f"{os.sep}{name}{os.sep}")
        if separator:
            stems.insert(0, os.path.join(head, "labels", tail))
            stems += [os.path.join(head, other, tail) for other in _OTHER_LABEL_DIRECTORY_NAMES]
    candidates = (stem + suffix for suffix in (".txt", ".TXT") for stem in stems)
    return next(filter(os.path.isfile, candidates), None)


def _read_label_file(
    builder: DatasetBuilder, split: str, file: Path, description: _Description
) -> list[Annotation]:
    builder.annotation_files.add(file)
    rows = [line.split() for line in read_text(file).splitlines()]
    # A predictor appends a confidence to every line, whereas a truncated line is the exception.
    has_confidence = all(len(row) % 2 == 0 for row in rows)
    annotations = []
    for line_number, row in enumerate(rows, 1):
        try:
            if row:
                annotations.append(_parse_row(row, description, has_confidence))
        except ValueError as error:
            builder.add_error(file, f"line {line_number}: {error}", split)
    return annotations


def _parse_row(row: list[str], description: _Description, has_confidence: bool) -> Annotation:
    if len(row) in (9, 10) and row[8][0].isalpha() and row[8].lower() not in ("nan", "inf"):
        raise ValueError("it is in DOTA's format (YOLOv5 OBB); export the dataset as YOLOv8 OBB")
    class_number, *values = map(float, row)
    if class_number not in description.class_names:
        count = len(description.class_names)
        raise ValueError(f"class {row[0]} is not one of the {count} declared classes")
    if description.has_keypoints or _has_keypoint_visibilities(values):
        values = values[:4]
    elif len(values) % 2 and len(values) > 4:
        # CVAT appends the integer id of a shape's track.
        is_track_id = row[-1].isdecimal() and (len(values) == 5 or has_confidence)
        if is_track_id or (has_confidence and 0 <= values[-1] <= 1):
            values.pop()
    if not all(math.isfinite(value) and abs(value) <= _MAX_NORMALIZED_VALUE for value in values):
        raise ValueError("the coordinates must be fractions of the image size")
    name = description.class_names[int(class_number)]
    if len(values) == 4:
        return build_box(name, convert_cxcywh_to_xyxy(values))
    if len(values) < 6 or len(values) % 2:
        raise ValueError(f"{len(values)} numbers after the class are neither a box nor a polygon")
    points = np.reshape(values, (-1, 2))
    if _is_closed_rectangle(points):  # How converters write a box among polygons.
        return build_box(name, compute_enclosing_box(points))
    return build_polygon(name, points)


def _is_closed_rectangle(points: np.ndarray) -> bool:
    if len(points) != 5 or (points[0] != points[-1]).any():
        return False
    return bool((np.count_nonzero(np.diff(points, axis=0), axis=1) == 1).all())


def _has_keypoint_visibilities(values: list[float]) -> bool:
    """Return whether `values` are a box and (x, y, visibility) triples, and not a polygon."""
    if len(values) < 7 or len(values) % 3 != 1:
        return False
    visibilities = set(values[6::3])
    return visibilities <= {0, 1, 2} and (2 in visibilities or len(values) % 2 == 1)


def _remove_oriented_box_polygons(builder: DatasetBuilder) -> None:
    """Keep only the enclosing boxes of an OBB dataset, whose lines look like polygons."""
    records = (record for records in builder.records.values() for record in records)
    annotations = [
        annotation
        for record in records
        for annotation in record["annotations"]
        if "segmentation" in annotation
    ]
    masks = [annotation["segmentation"] for annotation in annotations]
    if not masks or any(len(mask[0]) != 8 for mask in masks):
        return
    if sum(map(is_box_polygon, masks)) >= _MIN_ORIENTED_BOX_FRACTION * len(masks):
        builder.notes.append(f"Oriented boxes, read as their enclosing boxes: {len(masks)}.")
        for annotation in annotations:
            del annotation["segmentation"]
