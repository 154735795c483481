"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with coordinates in percent."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from centernet2.classes import parse_class_name
from centernet2.data.dataset import Annotation, Dataset, Record
from centernet2.data.formats.builder import (
    IGNORE_CLASS_NAME,
    PARSE_ERRORS,
    DatasetBuilder,
    build_bitmask,
    build_box,
    build_polygon,
    compute_ellipse_points,
    parse_image_size,
)
from centernet2.data.formats.layout import assign_splits
from centernet2.data.formats.search import FileIndex, get_suffix
from centernet2.data.image_io import IMAGE_SUFFIXES, MAX_IMAGE_PIXELS
from centernet2.errors import DataError
from centernet2.schemas.geometry import compute_enclosing_box, rotate_points
from centernet2.utils.parsing import read_bytes, read_xml

CONFIG_NAME = "label_config.xml"

_OBJECT_TAGS = ("RectangleLabels", "PolygonLabels", "EllipseLabels", "BrushLabels", "Labels")
_LABEL_KEYS = (*map(str.lower, _OBJECT_TAGS), "keypointlabels", "bitmasklabels", "vectorlabels")
# Label Studio prefixes the name of each uploaded file.
_UPLOAD_PREFIX_PATTERN = re.compile(r"^.*/[0-9a-f]{8}-(?=[^/]+$)")
_TASKS_PATTERN = re.compile(rb"\W*\[\s*\{")

_Json = dict[str, Any]


def read_label_studio(index: FileIndex) -> Dataset | None:
    """Parse the task lists in `index`, one per split. Return None if there are none."""
    contents = {file: tasks for file in index.find_files(".json") if (tasks := _load_tasks(file))}
    if not (files := assign_splits(list(contents), index.root)):
        return None
    builder = DatasetBuilder(index)
    # Beside reviewed tasks, predictions are not labels.
    is_reviewed = any(task.get("annotations") for file in files.values() for task in contents[file])
    key = "annotations" if is_reviewed else "predictions"
    for split, file in files.items():
        builder.annotation_files.add(file)
        try:
            _read_tasks(builder, split, file, contents[file], key)
        except PARSE_ERRORS as error:
            raise DataError(f"{file} is not a valid Label Studio export: {error!r}") from None
    config_file = next(iter(files.values())).with_name(CONFIG_NAME)
    declared_names = _read_config(builder, config_file) if config_file.is_file() else []
    dataset = builder.build(dict.fromkeys([*declared_names, *sorted(builder.get_class_names())]))
    dataset.is_model_labeled = key == "predictions"
    return dataset


def _load_tasks(file: Path) -> list[_Json]:
    """Return nothing for another type of JSON."""
    with file.open("rb") as stream:
        if not _TASKS_PATTERN.match(stream.read(256)):
            return []
    data = read_bytes(file)
    if b'"original_width"' not in data and b'"result"' not in data:
        return []
    try:
        tasks = json.loads(data)
    except (RecursionError, ValueError) as error:
        raise DataError(f"{file} is not valid JSON: {error}.") from None
    is_export = all(isinstance(task, dict) and task.keys() & {"data", "id"} for task in tasks)
    tasks = [task if "data" in task else _expand_task(task) for task in tasks] if is_export else []
    return tasks if any(map(_find_image_urls, tasks)) else []


def _expand_task(task: _Json) -> _Json:
    """Convert a task of JSON-MIN, which has each control's values beside the data."""
    values = (value for field in task.values() if isinstance(field, list) for value in field)
    results = [value | {"value": value} for value in values if isinstance(value, dict)]
    is_annotated = results or task.get("annotation_id")
    return {"data": task, "annotations": [{"result": results}] if is_annotated else []}


def _find_image_urls(task: _Json) -> list[str]:
    data = task["data"] if isinstance(task["data"], dict) else {}
    texts = (value for value in data.values() if isinstance(value, str))
    urls = [text for text in texts if get_suffix(_get_image_path(text)) in IMAGE_SUFFIXES]
    return [data["image"]] if isinstance(data.get("image"), str) else urls


def _get_image_path(url: str) -> str:
    if not url.startswith("/data/") and "://" not in url:
        return url
    parts = urlsplit(url)
    return parse_qs(parts.query).get("d", [unquote(parts.path).lstrip("/")])[0]


def _read_tasks(
    builder: DatasetBuilder, split: str, file: Path, tasks: list[_Json], key: str
) -> None:
    names = []
    for number, task in enumerate(tasks, 1):
        if len(urls := _find_image_urls(task)) != 1:
            raise ValueError(f"task {number} has {len(urls)} images instead of one")
        names.append(_get_image_path(urls[0]))
    original_names = [_UPLOAD_PREFIX_PATTERN.sub("", name) for name in names]
    images = builder.index.locate_listed_images(file, [split], names, original_names)
    builder.records.setdefault(split, [])
    for number, (task, image) in enumerate(zip(tasks, images, strict=True), 1):
        versions = [
            version
            for version in task.get(key) or ()
            if isinstance(version, dict) and not version.get("was_cancelled")
        ]
        if not versions:
            builder.add_warning(image, "skipped: its task has no submitted annotation", split)
            continue
        if len(versions) > 1:
            message = f"used the ground truth or else the latest of its {len(versions)} {key}"
            builder.add_warning(image, message, split)
        latest = max(
            reversed(versions),
            key=lambda entry: (bool(entry.get("ground_truth")), entry.get("updated_at") or ""),
        )
        try:
            fields = _parse_results(builder, split, image, latest.get("result") or [])
        except PARSE_ERRORS as error:
            builder.add_error(file, f"task {number} is invalid: {error!r}", split)
        else:
            builder.add_record(split, image, len(builder.records[split]), fields)


def _parse_results(builder: DatasetBuilder, split: str, image: str, results: list[_Json]) -> Record:
    fields: Record = {"annotations": []}
    # The shape and the labels of a region may be separate results with one id.
    regions: dict[object, _Json] = {}
    for index, result in enumerate(results):
        if "original_width" in result:
            fields |= parse_image_size(result["original_width"], result["original_height"])
        if "value" in result:  # Relations have none.
            region = regions.setdefault(result.get("id", index), {})
            if any(region.get(key, value) != value for key, value in result["value"].items()):
                region = regions[object()] = {}
            region |= result["value"]
    for value in regions.values():
        names = [parse_class_name(name) for key in _LABEL_KEYS for name in value.get(key) or ()]
        if not names and value.keys() & {"x", "points", "rle"}:
            builder.add_warning(image, "skipped a region without a label", split)
        for name in names:
            if annotation := _parse_region(name, value, fields["width"], fields["height"]):
                fields["annotations"].append(annotation)
            else:
                message = f"skipped a '{name}' that is no rectangle, polygon, ellipse or brush mask"
                builder.add_warning(image, message, split)
    return fields


def _parse_region(name: str, value: _Json, width: int, height: int) -> Annotation | None:
    def parse_pair(*keys: str) -> np.ndarray:
        return np.array([value[key] for key in keys], float) * [width, height] / 100

    degrees = float(value.get("rotation") or 0)
    if "points" in value:
        return build_polygon(name, np.array(value["points"], float) * [width, height] / 100)
    if "rle" in value:
        return build_bitmask(name, _decode_brush(value["rle"], width, height), 0, 0)
    if "radiusX" in value:
        points = compute_ellipse_points(parse_pair("x", "y"), parse_pair("radiusX", "radiusY"))
        return build_polygon(name, rotate_points(points, degrees))
    if "height" not in value:
        return None
    corners = parse_pair("width", "height") * [[0, 0], [1, 0], [1, 1], [0, 1]]
    if degrees:  # About the top left corner.
        corners = rotate_points(corners, degrees)
        corners -= corners[0]
    return build_box(name, compute_enclosing_box(parse_pair("x", "y") + corners))


def _decode_brush(data: list[int], width: int, height: int) -> np.ndarray:
    """Return the boolean mask [H, W] in `data`, the bit-packed run lengths of RGBA pixels."""
    bits, position = "".join(f"{byte:08b}" for byte in bytes(data)), 0

    def read_bits(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)

    def iterate_runs(remaining: int) -> Iterator[tuple[int, int]]:
        value_bits, length_bits = read_bits(5) + 1, [read_bits(4) + 1 for _ in range(4)]
        while remaining > 0:
            is_repeated, length = read_bits(1), read_bits(length_bits[read_bits(2)]) + 1
            for run_length in [min(length, remaining)] if is_repeated else [1] * length:
                yield read_bits(value_bits), run_length
            remaining -= length

    if (size := read_bits(32)) != 4 * width * height or width * height > MAX_IMAGE_PIXELS:
        raise ValueError(f"the brush mask has {size} values, but the image is {width}x{height}")
    values, lengths = np.array(list(iterate_runs(size))).T
    # The edges of a stroke are anti-aliased.
    is_opaque = (values > values.max() / 4).repeat(lengths)
    return is_opaque[3:size:4].reshape(height, width)


def _read_config(builder: DatasetBuilder, file: Path) -> list[str]:
    builder.annotation_files.add(file)
    try:
        labels = (label for tag in _OBJECT_TAGS for label in read_xml(file).iterfind(f".//{tag}/*"))
        names = [parse_class_name(label.get("alias") or label.get("value")) for label in labels]
    except ValueError as error:
        raise DataError(f"{file} is not a valid labeling configuration: {error}") from None
    return [name for name in names if name != IGNORE_CLASS_NAME]
