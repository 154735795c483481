"""COCO and LVIS JSON: a single file, the published layout, or Roboflow's directory per split."""

import re
from pathlib import Path

import msgspec

from centernet2.classes import get_category_name
from centernet2.data.dataset import IMAGE_LABEL_KEYS, Annotation, Dataset, Record, Split
from centernet2.data.formats.builder import DatasetBuilder, build_box, parse_image_size
from centernet2.data.formats.layout import assign_splits, infer_file_split, is_split_name
from centernet2.data.formats.search import FileIndex
from centernet2.errors import DataError
from centernet2.schemas import coco as schema
from centernet2.schemas.geometry import convert_xywh_to_xyxy
from centernet2.utils.parsing import read_bytes

_OTHER_TASK_PATTERN = re.compile(r"^(captions|panoptic|stuff)_|image_info_")
_COCO_NAME_PATTERN = re.compile(r"coco|instances|annotation|lvis", re.IGNORECASE)


def is_secondary_file(file: Path) -> bool:
    """Return whether `file` holds pseudo-labels or keypoints, which yield to other annotations."""
    return file.name == "model_labelled.json" or file.name.startswith("person_keypoints_")


def read_coco(index: FileIndex) -> Dataset | None:
    """Parse the COCO or LVIS files in `index`, one per split. Return None if there are none."""
    contents = {}
    for file in index.find_files(".json"):
        if index.is_directory and _OTHER_TASK_PATTERN.search(file.name):
            continue
        try:
            if (content := schema.decode_coco_file(file)) is not None:
                contents[file] = content
        except DataError:
            has_coco_name = _COCO_NAME_PATTERN.search(file.name) or is_split_name(file.stem)
            if has_coco_name or not index.is_directory or b'"images"' in read_bytes(file):
                raise
    # CVAT and Datumaro write an empty file for each of COCO's other tasks.
    annotated_splits = {
        infer_file_split(file, index.root) for file in contents if contents[file].annotations
    }
    candidates = [
        file
        for file, content in contents.items()
        if content.annotations or infer_file_split(file, index.root) not in annotated_splits
    ]
    unscored = [file for file in candidates if not _has_scores(contents[file])]
    if any(contents[file].annotations for file in unscored):
        candidates = unscored
    if not (files := assign_splits(candidates, index.root)):
        return None
    builder = DatasetBuilder(index)
    category_ids = {
        name: _read_split(builder, name, file, contents[file]) for name, file in files.items()
    }
    dataset = builder.build_with_ids(category_ids)
    dataset.is_model_labeled = any(_has_scores(contents[file]) for file in files.values())
    for name, split in dataset.splits.items():
        split.has_xywh_source = True
        split.frequencies = get_frequency_groups(contents[files[name]], split)
        is_federated = all("neg_category_ids" in record for record in split.records)
        if split.frequencies and all(split.frequencies) and is_federated:
            split.benchmark = files[name]
    return dataset


def _has_scores(content: schema.AnnotationFile) -> bool:
    """Return whether every annotation is a model's detection."""
    entries = content.annotations
    return bool(entries) and all(entry.score is not None for entry in entries)


def get_frequency_groups(
    content: schema.AnnotationFile, split: Split
) -> tuple[str | None, ...] | None:
    """Return the LVIS frequency group in `content` of each class of `split`, if there are any."""
    groups = {
        get_category_name(msgspec.structs.asdict(category)): category.frequency
        for category in content.categories
        if category.frequency in ("r", "c", "f")
    }
    return tuple(map(groups.get, split.classes.names)) if groups else None


def convert_annotation(entry: schema.Annotation, class_name: str) -> Annotation:
    """Convert a normalized COCO `entry` of the class `class_name` to an annotation."""
    annotation = build_box(class_name, convert_xywh_to_xyxy(entry.bbox or ()), bool(entry.iscrowd))
    if entry.area:
        annotation["area"] = entry.area
    if entry.segmentation is not schema.NO_SEGMENTATION and (
        segmentation := msgspec.json.decode(entry.segmentation)
    ):
        annotation["segmentation"] = segmentation
    if entry.head_bbox:
        annotation["head_box"] = convert_xywh_to_xyxy(entry.head_bbox)
        annotation["head_ignored"] = bool(entry.head_ignore)
    if entry.attributes and entry.is_difficult:
        annotation["difficult"] = True
    return annotation


def _read_split(
    builder: DatasetBuilder, split: str, file: Path, content: schema.AnnotationFile
) -> dict[str, int]:
    """Add the records of `content` to `builder`, and return the category id of each class name."""
    schema.normalize_annotations(content, file)
    builder.annotation_files.add(file)
    for message in schema.rename_repeated_image_ids(content):
        builder.add_error(file, message, split)
    names: dict[str, str] = {}
    try:
        for category in content.categories:
            name = get_category_name(msgspec.structs.asdict(category))
            if (first := names.setdefault(str(category.id), name)) != name:
                message = f"category id {category.id} is both '{first}' and '{name}'"
                builder.add_error(file, message, split)
        records = _read_images(builder, split, file, content, names)
    except ValueError as error:
        raise DataError(f"{file}: {error}.") from None

    used_ids = set()
    for index, entry in enumerate(content.annotations):
        image_id, category_id = (
            schema.normalize_id(entry.image_id),
            schema.normalize_id(entry.category_id),
        )
        if image_id not in records:
            message = f"annotations[{index}] belongs to image {image_id}, which is not listed"
            builder.add_error(file, message, split)
        elif category_id not in names:
            message = f"annotations[{index}] has category {category_id}, which is not declared"
            builder.add_error(file, message, split)
        else:
            used_ids.add(category_id)
            annotation = convert_annotation(entry, names[category_id])
            records[image_id]["annotations"].append(annotation)

    # Of several categories with the same name, one that is in use provides the id.
    return {names[key]: int(key) for key in sorted(names, key=used_ids.__contains__)}


def _read_images(
    builder: DatasetBuilder,
    split: str,
    file: Path,
    content: schema.AnnotationFile,
    class_names: dict[str, str],
) -> dict[str, Record]:
    """Add a record without annotations for each image, and return the records by image id."""
    # LVIS takes its images from all of COCO's splits, and only the URL tells from which.
    name_lists = [
        [str(image.file_name or "") for image in content.images],
        ["/".join(str(image.coco_url or "").split("/")[-2:]) for image in content.images],
    ]
    if not (name_lists := list(filter(all, name_lists))):
        raise ValueError("every entry of `images` needs a `file_name`")
    subdirectories = [split, file.stem.removeprefix("instances_")]
    paths = builder.index.locate_listed_images(file, subdirectories, *name_lists)
    records = {}
    for image, path in zip(content.images, paths, strict=True):
        fields = {"annotations": [], **parse_image_size(image.width, image.height)}
        for key in IMAGE_LABEL_KEYS:
            if getattr(image, key) is not None:
                ids = list(map(schema.normalize_id, getattr(image, key)))
                fields[key] = [class_names[value] for value in ids if value in class_names]
                if unknown_ids := sorted(set(ids) - class_names.keys()):
                    message = f"{key} of image {image.id} has undeclared categories: {unknown_ids}"
                    builder.add_error(file, message, split)
        builder.add_record(split, path, image.id, fields)
        records[schema.normalize_id(image.id)] = builder.records[split][-1]
    return records
