"""What all writers share: copying images, naming splits, and serializing numbers and XML."""

import itertools
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import cv2
import numpy as np

from centernet2.data.dataset import IMAGE_LABEL_KEYS, Annotation, Dataset, Record, Split
from centernet2.data.formats.layout import DEFAULT_SPLIT_NAME, infer_split_name
from centernet2.data.image_io import read_pixels
from centernet2.data.intensity import convert_to_uint8, measure_intensity_range
from centernet2.data.statistics import compute_intensity_range
from centernet2.errors import DataError
from centernet2.schemas.contours import convert_to_polygon
from centernet2.utils.logging import logger, progress_bar

_BROWSER_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
_PORTABLE_SUFFIXES = (*_BROWSER_SUFFIXES, ".tif", ".tiff")
# Lists of images have a name per line, and their readers skip comments and hidden files.
_UNSAFE_NAME_PATTERN = re.compile(r"[\x00-\x1f\\\x85\u2028\u2029\ud800-\udfff]|^[\s.#]|\s$")
_INVALID_XML_PATTERN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_FEATURES: dict[str, Callable[[Record, Annotation], object]] = {
    "ignore regions": lambda _, annotation: annotation["iscrowd"],
    "`difficult` flags": lambda _, annotation: annotation.get("difficult"),
    "head boxes": lambda _, annotation: "head_box" in annotation,
    "image-level labels": lambda record, _: record.keys() & IMAGE_LABEL_KEYS,
    "more than 8 bits per channel": lambda record, _: "intensity_range" in record,
}


def name_splits(dataset: Dataset) -> dict[str, Split]:
    """Return the splits by names that readers recognize: "val" for "coco_2017_val"."""
    return {
        infer_split_name(name) or DEFAULT_SPLIT_NAME: split
        for name, split in dataset.splits.items()
    }


def iterate_annotations(dataset: Dataset) -> Iterator[tuple[Record, Annotation]]:
    """Yield each annotation of `dataset` with its record."""
    for split in dataset.splits.values():
        for record in split.records:
            yield from ((record, annotation) for annotation in record["annotations"])


def has_scores(dataset: Dataset) -> bool:
    """Return whether the annotations are a model's detections, which have a "score"."""
    return any("score" in annotation for _, annotation in iterate_annotations(dataset))


def warn_of_omissions(dataset: Dataset, format_name: str, *features: str) -> None:
    """Log which of `features`, and of those that only COCO stores, `dataset` would lose."""
    if omitted := [
        feature
        for feature in (*features, "head boxes", "image-level labels")
        if any(itertools.starmap(_FEATURES[feature], iterate_annotations(dataset)))
    ]:
        logger.warning(f"{format_name} cannot store {', '.join(omitted)}. `--format coco` can.")


def copy_images(
    split: Split, directory: Path, used_stems: set[str] | None = None, for_browser: bool = False
) -> list[str]:
    """Copy the images of `split`, converting those that other tools would not read correctly.

    Args:
        split: a validated split.
        directory: the destination, which is created.
        used_stems: the case-folded stems that are taken. The new ones are added.
        for_browser: write only what a web browser displays, with 8 bits.

    Returns:
        The file names, in the order of the records. Their stems are unique in any case.
    """
    directory.mkdir(parents=True, exist_ok=True)
    names, used_stems = [], set() if used_stems is None else used_stems
    suffixes = _BROWSER_SUFFIXES if for_browser else _PORTABLE_SUFFIXES
    intensity_range = compute_intensity_range(split)
    next_numbers: dict[str, Iterator[int]] = {}
    for record in progress_bar(split.records, f"Writing {split.name}"):
        source = Path(record["file_name"])
        stem = base = _UNSAFE_NAME_PATTERN.sub("_", source.stem)
        while stem.casefold() in used_stems:
            stem = f"{base}-{next(next_numbers.setdefault(base, itertools.count(2)))}"
        used_stems.add(stem.casefold())
        # Other tools would apply an EXIF rotation that the annotations ignore, so it is removed.
        if _is_copyable(record, suffixes) and not (for_browser and "intensity_range" in record):
            names.append(stem + source.suffix)
            shutil.copyfile(source, directory / names[-1])
            continue
        pixels = read_pixels(source, not record["ignore_orientation"])
        if for_browser and pixels.dtype != np.uint8:
            pixels = convert_to_uint8(pixels, intensity_range or measure_intensity_range(pixels))
        suffix = ".png" if pixels.dtype in (np.uint8, np.uint16) else ".tif"
        names.append(stem + suffix)
        (directory / names[-1]).write_bytes(cv2.imencode(suffix, pixels)[1].tobytes())
    return names


def _is_copyable(record: Record, suffixes: Collection[str]) -> bool:
    return not record["ignore_orientation"] and Path(record["file_name"]).suffix.lower() in suffixes


def get_polygon(annotation: Annotation, record: Record) -> np.ndarray | None:
    """Return the mask of `annotation` as one polygon [P, 2], or None if it has no mask."""
    mask = annotation.get("segmentation")
    return convert_to_polygon(mask, record["height"], record["width"]) if mask else None


def format_number(value: float) -> str:
    """Format `value` without an exponent. An integer has no decimal point, as VOC readers need."""
    return np.format_float_positional(float(value), precision=12, trim="-")


def add_elements(parent: Element, tag: str, **texts: object) -> Element:
    """Append an element `tag` to `parent`, with a child for each of `texts`, and return it."""
    element = SubElement(parent, tag)
    for key, text in texts.items():
        SubElement(element, key).text = str(text)
    return element


def write_xml(root: Element, path: Path) -> None:
    """Write the document `root` to `path`. Raises DataError if a class name is not valid XML."""
    ElementTree.indent(root)
    text = ElementTree.tostring(root, "unicode")
    if match := _INVALID_XML_PATTERN.search(text):
        raise DataError(f"XML cannot store the character {match[0]!r} of a class. Use `--rename`.")
    write_lines([text], path)


def write_lines(lines: Collection[str], path: Path) -> None:
    """Write `lines` to `path` as UTF-8, creating its directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
