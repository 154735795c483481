"""Pascal VOC: `Annotations`, `JPEGImages` and `ImageSets/Main`, or XML files beside their images.

Coordinates are used as written. Labeling tools write 0-based ones, unlike the 2007 devkit.
"""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from centernet2.classes import parse_class_name
from centernet2.data.dataset import Annotation, Dataset, Record
from centernet2.data.formats.builder import DatasetBuilder, build_box, parse_image_size
from centernet2.data.formats.layout import (
    DEFAULT_SPLIT_NAME,
    infer_split_name,
    is_split_name,
    select_dataset_files,
)
from centernet2.data.formats.search import FileIndex, list_files, normalize_separators
from centernet2.schemas.coco import has_ignore_flag, parse_flag
from centernet2.schemas.geometry import compute_mask_box, convert_cxcywh_to_xyxy, rotate_box
from centernet2.utils.parsing import read_bytes, read_text, read_xml

_ANNOTATION_DIRECTORY_NAMES = ("Annotations", "annotations")

_ParsedFile = tuple[str, Record] | str
"""The declared image name and the record's fields; or an error message."""


def read_voc(index: FileIndex) -> Dataset | None:
    """Parse the VOC files in the directory of `index`. Return None if there are none."""
    if not index.is_directory:
        return None
    files = index.find_files(".xml")
    standard_files = [
        file for file in files if file.relative_to(index.root).parts[0] == "Annotations"
    ]
    parsed = {
        file: result
        for file in standard_files or files
        if (result := _parse_file(file, index)) is not None
    }
    if not (files := select_dataset_files(list(parsed), index.root, per_image=True)):
        return None
    builder = DatasetBuilder(index)
    builder.annotation_files.update(files)
    directory, split_lists = _find_split_lists(files[0], index.root)
    splits: dict[str, list[Path]] = {}
    for name, split_list in split_lists.items():
        splits[name] = _read_split_list(builder, name, split_list, directory, files)
    if not builder.records:
        splits = {}
        for file in files:
            splits.setdefault(builder.infer_split(file), []).append(file)
    for name, split_files in splits.items():
        _add_records(builder, name, {file: parsed[file] for file in split_files})
        builder.check_split_has_annotations(name)
    if unlisted := set(files).difference(*splits.values()):
        for file in sorted(unlisted):
            builder.add_warning(file, "skipped: it is in no split list of ImageSets/Main")
    elif not split_lists:
        builder.add_unannotated_images(index.images)
    return _build_dataset(builder)


def read_voc_split(name: str, root: Path, split: str, class_names: Sequence[str]) -> Dataset:
    """Parse one split of a dataset in the standard VOC layout.

    Args:
        name: the name of the result and of its only split.
        root: the directory that contains `Annotations` and `ImageSets`.
        split: the stem of a list in `ImageSets/Main`.
        class_names: all classes, in the order of their labels.
    """
    builder = DatasetBuilder(FileIndex(root))
    directory, split_list = root / "Annotations", root / "ImageSets" / "Main" / f"{split}.txt"
    split_list.stat()  # Raises FileNotFoundError, for which the caller has a better message.
    files = _read_split_list(builder, name, split_list, directory, list_files(directory, [".xml"]))
    parsed = {file: _parse_file(file, builder.index) or "not VOC XML" for file in files}
    _add_records(builder, name, parsed)
    builder.check_split_has_annotations(name)
    dataset = _build_dataset(builder, class_names)
    dataset.source = name
    return dataset


def _build_dataset(builder: DatasetBuilder, class_names: Sequence[str] | None = None) -> Dataset:
    dataset = builder.build(class_names)
    for split in dataset.splits.values():
        split.is_voc = True
    return dataset


def _find_split_lists(file: Path, root: Path) -> tuple[Path, dict[str, Path]]:
    """Return the annotation directory above `file`, and the non-empty list of each split."""
    for directory in file.parents:
        is_annotation_directory = directory.name in _ANNOTATION_DIRECTORY_NAMES
        parent = directory.parent if is_annotation_directory else directory
        paths = parent.glob("ImageSets/Main/*.txt", case_sensitive=False)
        lists = {path.stem: path for path in sorted(paths)}
        # That directory also has a list per class, such as cat_train.txt.
        split_lists = {
            infer_split_name(stem) or DEFAULT_SPLIT_NAME: path
            for stem, path in lists.items()
            # CVAT's name for the images without a subset is "default".
            if (is_split_name(stem) or stem == "default" or list(lists) == [DEFAULT_SPLIT_NAME])
            and read_text(path).strip()
        }
        if split_lists or directory == root:
            return directory, split_lists
    return root, {}


def _read_split_list(
    builder: DatasetBuilder, split: str, split_list: Path, directory: Path, files: list[Path]
) -> list[Path]:
    """Return the `files` that `split_list` names. Listed images without one become negatives."""
    builder.annotation_files.add(split_list)
    builder.records.setdefault(split, [])
    stem_counts = Counter(file.stem for file in files)
    files_by_key = {file.stem: file for file in files if stem_counts[file.stem] == 1}
    for file in files:
        if file.is_relative_to(directory):
            files_by_key[file.relative_to(directory).with_suffix("").as_posix()] = file
    listed_files = []
    entries = map(normalize_separators, read_text(split_list).splitlines())
    for entry in dict.fromkeys(entry for entry in entries if entry and not entry.startswith("# ")):
        path = Path(entry)
        keys = (entry, entry.removesuffix(path.suffix), path.name, path.stem)
        if listed_file := next(filter(None, map(files_by_key.get, keys)), None):
            listed_files.append(listed_file)
        elif image := builder.index.locate_paired_images([(directory / f"{entry}.xml", "")])[0]:
            builder.add_negative(split, image, entry)
        else:
            builder.add_error(split_list, f"'{entry}' has neither an XML file nor an image", split)
    return list(dict.fromkeys(listed_files))


def _add_records(builder: DatasetBuilder, split: str, parsed: dict[Path, _ParsedFile]) -> None:
    builder.records.setdefault(split, [])
    valid = {}
    for file, result in parsed.items():
        if isinstance(result, str):
            builder.add_error(file, result, split)
        else:
            valid[file] = result
    images = builder.index.locate_paired_images([(file, valid[file][0]) for file in valid])
    has_unique_stems = len({file.stem for file in valid}) == len(valid)
    for (file, (declared_name, fields)), image in zip(valid.items(), images, strict=True):
        if image is None:
            builder.add_error(file, f"its image {declared_name or file.stem} is missing", split)
            continue
        key = file.stem if has_unique_stems else file.relative_to(builder.index.root).as_posix()
        builder.add_record(split, image, key, fields)


def _parse_file(file: Path, index: FileIndex) -> _ParsedFile | None:
    """Return None for an XML file of another type."""
    try:
        root = read_xml(file)
    except ValueError as error:
        data = read_bytes(file)
        is_voc = b"<annotation" in data or index.locate_paired_images([(file, "")])[0]
        return f"not valid VOC XML: {error}" if is_voc and b"<annotations" not in data else None
    if root.tag != "annotation":
        if root.tag != "annotations" and index.find_image(file.parent, file.stem):
            return f"not VOC XML: the root element is <{root.tag}>, not <annotation>"
        return None
    try:
        fields = parse_image_size(*(_get_text(root, f"size/{key}") for key in ("width", "height")))
        objects = [*root.iterfind("object"), *root.iterfind("objects/object")]
        fields["annotations"] = list(map(_parse_object, objects))
    except ValueError as error:
        return f"not valid VOC XML: {error}"
    # CVAT and Datumaro write masks to this directory, and no <object> for them.
    is_segmented = not objects and parse_flag(root.findtext("segmented"))
    if is_segmented and any((parent / "SegmentationObject").is_dir() for parent in file.parents):
        return "its objects are only in SegmentationObject/, which is not read; export COCO instead"
    return _get_text(root, "filename"), fields


def _get_text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _parse_numbers(element: Element, parent_tag: str, *tags: str) -> list[float]:
    if (parent := element.find(parent_tag)) is None:
        raise ValueError(f"an object has no <{parent_tag}>")
    texts = [parent.findtext(tag, "") for tag in tags]
    if not all(texts):
        raise ValueError(f"an object has no <{parent_tag}/{tags[texts.index('')]}>")
    return list(map(float, texts))


def _parse_object(element: Element) -> Annotation:
    # CVAT's extension.
    attributes = {
        _get_text(entry, "name"): _get_text(entry, "value") for entry in element.iter("attribute")
    }
    # Roboflow's extension: <x1>, <y1>, <x2>, ...
    polygons = [
        [
            float(polygon.findtext(f"{axis}{number + 1}", ""))
            for number in range(len(polygon) // 2)
            for axis in "xy"
        ]
        for polygon in element.iterfind("polygon[x1]")
    ]
    has_box = element.find("bndbox") is not None
    if not has_box and (element.find("polygon/pt") is not None or element.find("segm") is not None):
        raise ValueError("it is LabelMe 3.0 XML, which is unsupported; export COCO instead")
    if not has_box and polygons:
        box = compute_mask_box(polygons)
    elif not has_box and element.find("robndbox") is not None:  # roLabelImg.
        *center_box, radians = _parse_numbers(element, "robndbox", "cx", "cy", "w", "h", "angle")
        box = rotate_box(convert_cxcywh_to_xyxy(center_box), math.degrees(radians))
    else:
        box = _parse_numbers(element, "bndbox", "xmin", "ymin", "xmax", "ymax")
        box = rotate_box(box, float(attributes.get("rotation") or 0))
    name = parse_class_name(_get_text(element, "name"))
    annotation = build_box(
        name, box, has_ignore_flag(attributes) or parse_flag(element.findtext("ignore"))
    )
    annotation["difficult"] = parse_flag(element.findtext("difficult"))
    if polygons:
        annotation["segmentation"] = polygons
    return annotation
