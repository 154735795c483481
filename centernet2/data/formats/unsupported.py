"""Explaining why a directory or a file holds no dataset that can be read."""

import re
from pathlib import Path

from centernet2.data.formats.search import FileIndex

_HEAD_BYTES = 4096
_MAX_FILES_PER_SUFFIX = 20
# A suffix, a pattern for the file's name followed by its first bytes, and what a match means.
_SIGNATURES = (
    (".json", rb'"coordinates"\s*:\s*\{', "is CreateML JSON"),
    (".json", rb'^(panoptic|stuff)_|"segments_info"', "is COCO stuff or panoptic segmentation"),
    (".json", rb'"shape_attributes"|"_via_', "is VGG Image Annotator JSON"),
    (".json", rb'"images"', "has no `categories`, or no annotation with a box or a mask"),
    (".tfrecord", rb"", "is a TFRecord file"),
    (".txt", rb"\n\W*\d+( +-?[\d.]+){4}", "has YOLO labels, but nothing names their classes"),
    (".csv", rb"", "has no header with xmin, ymin, xmax and ymax, or has a model's scores"),
    (".zip", rb"", "must be extracted first"),
)


def describe_missing_annotations(index: FileIndex) -> str:
    """Return an error message that names a file in a known but unsupported form, if any."""
    causes = (
        f" {file} {description}."
        for suffix, pattern, description in _SIGNATURES
        for file in index.find_files(suffix)[:_MAX_FILES_PER_SUFFIX]
        if file.is_file() and re.search(pattern, _read_head(file))
    )
    return (
        f"Found no annotations in {index.source}.{next(causes, '')} Expected COCO or LVIS JSON "
        "(with `images` and `categories`), Pascal VOC or CVAT XML, LabelMe or Label Studio JSON, "
        "CrowdHuman .odgt, YOLO text files with a data.yaml or classes.txt, CSV with the columns "
        "filename, class, xmin, ymin, xmax and ymax, or PNG instance masks."
    )


def _read_head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return file.name.encode(errors="replace") + b"\n" + stream.read(_HEAD_BYTES)
