"""CSV files with a header and one box per row, as TensorFlow's tutorials and Roboflow write."""

import csv
import io
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from centernet2.classes import parse_class_name
from centernet2.data.dataset import Dataset, Record
from centernet2.data.formats.builder import DatasetBuilder, build_box, parse_image_size
from centernet2.data.formats.layout import assign_splits, infer_split_name
from centernet2.data.formats.search import FileIndex, normalize_separators
from centernet2.errors import DataError
from centernet2.schemas.coco import has_ignore_flag, parse_flag
from centernet2.utils.parsing import read_text

# The accepted headers of each column in order of preference, lowercase and without punctuation.
_COLUMN_NAMES = {
    "filename": ("filename", "imagepath", "imagename", "filepath", "image", "file", "path"),
    "class": ("class", "classname", "label", "labelname", "category", "categoryname", "name"),
    "xmin": ("xmin", "x1"),
    "ymin": ("ymin", "y1"),
    "xmax": ("xmax", "x2"),
    "ymax": ("ymax", "y2"),
    "width": ("imagewidth", "width"),
    "height": ("imageheight", "height"),
    "split": ("split", "subset"),
    "score": ("score", "confidence"),
    "ignore": ("ignore", "iscrowd"),
    "difficult": ("difficult",),
}
_BOX_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_BYTES = 8192


@dataclass
class _Header:
    """The zero-based line of a header, its delimiter and length, and each column's index."""

    line_index: int
    delimiter: str
    field_count: int
    columns: dict[str, int]


def read_box_csv(index: FileIndex) -> Dataset | None:
    """Parse the CSV files in `index` that have box columns. Return None if there are none."""
    headers = {
        file: header
        for file in index.find_files(".csv", ".tsv")
        if (header := _find_header(file))
        # In a directory, a file with scores holds a model's predictions.
        and not (index.is_directory and "score" in header.columns)
    }
    if not (files := assign_splits(list(headers), index.root)):
        return None
    builder = DatasetBuilder(index)
    for split, file in files.items():
        builder.annotation_files.add(file)
        for name, records in _read_rows(builder, split, file, headers[file]).items():
            paths = index.locate_listed_images(file, [name], list(records))
            for path, fields in zip(paths, records.values(), strict=True):
                builder.add_record(name, path, len(builder.records[name]), fields)
    if not builder.records:
        builder.records[next(iter(files))] = []
    if index.is_directory:
        # An image without objects has no row. Elsewhere, an unlisted image may be another split's.
        directories = {os.path.dirname(file) for file in files.values()}
        builder.add_unannotated_images(
            image for image in index.images if os.path.dirname(image) in directories
        )
    return builder.build()


def _find_header(file: Path) -> _Header | None:
    """Find the first line that names the four box columns. A title may precede it."""
    with file.open("rb") as stream:
        lines = stream.read(_HEADER_SEARCH_BYTES).lower().splitlines()
    for line_index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            fields = [
                re.sub(rb"[^a-z0-9]", b"", field).decode()
                for field in line.split(delimiter.encode())
            ]
            columns = {
                column: fields.index(name)
                for column, names in _COLUMN_NAMES.items()
                for name in reversed(names)
                if name in fields
            }
            if columns.keys() >= set(_BOX_COLUMNS):
                return _Header(line_index, delimiter, len(fields), columns)
    return None


def _read_rows(
    builder: DatasetBuilder, default_split: str, file: Path, header: _Header
) -> dict[str, dict[str, Record]]:
    """Return the record fields by split and image name."""
    lines = io.StringIO(read_text(file), newline="").readlines()
    for column in ("filename", "class"):
        if column not in header.columns:
            names = ", ".join(_COLUMN_NAMES[column])
            raise DataError(f"{file} has no `{column}` column. Accepted headers: {names}.")
    header_line = lines[header.line_index]
    reader = csv.reader(
        (line if line != header_line else "" for line in lines[header.line_index :]),
        delimiter=header.delimiter,
        skipinitialspace=True,
        strict=True,
    )
    splits: dict[str, dict[str, Record]] = defaultdict(dict)
    try:
        for fields in reader:
            if not any(map(str.strip, fields)):
                continue
            try:
                if any(map(str.strip, fields[header.field_count :])):
                    raise ValueError(
                        f"{len(fields)} cells, but the header has {header.field_count}"
                    )
                fields += [""] * header.field_count
                row = {column: fields[index].strip() for column, index in header.columns.items()}
                if header.delimiter == ";":
                    _validate_decimal_points(row)
                _add_row(splits[infer_split_name(row.get("split", "")) or default_split], row)
            except ValueError as error:
                builder.add_error(file, f"line {header.line_index + reader.line_num}: {error}")
    except csv.Error as error:
        raise DataError(f"{file}, line {header.line_index + reader.line_num}: {error}.") from None
    return splits


def _add_row(records: dict[str, Record], row: dict[str, str]) -> None:
    if not (name := normalize_separators(row["filename"])):
        raise ValueError("`filename` is empty")
    if not row["class"] and any(row[column] for column in _BOX_COLUMNS):
        raise ValueError("`class` is empty")
    annotations = []
    size = [_parse_number(row, key) if row.get(key) else 0 for key in ("width", "height")]
    if any(row[column] for column in ("class", *_BOX_COLUMNS)):
        box = [_parse_number(row, column) for column in _BOX_COLUMNS]
        annotations = [build_box(parse_class_name(row["class"]), box, has_ignore_flag(row))]
        if parse_flag(row.get("difficult")):
            annotations[0]["difficult"] = True
        if size == [box[2] - box[0], box[3] - box[1]]:  # Some tools write the box's size there.
            size = [0, 0]
    record = records.setdefault(name, {"annotations": []})
    record["annotations"] += annotations
    for key, value in parse_image_size(*size).items():
        if record.setdefault(key, value) != value:
            raise ValueError(f"the {key} of {name} is {value}, but {record[key]} in an earlier row")


def _validate_decimal_points(row: dict[str, str]) -> None:
    """The locales that separate cells by semicolons also write 1028 as 1.028."""
    values = [row[column] for column in _BOX_COLUMNS if "." in row[column]]
    if values and all(re.fullmatch(r"[1-9]\.\d{3}", value) for value in values):
        raise ValueError(f"{values[0]!r} is ambiguous; write numbers without digit grouping")


def _parse_number(row: dict[str, str], column: str) -> float:
    text = row[column]
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"`{column}` is ambiguous: {text!r}; use a decimal point and no grouping")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"`{column}` must be a number, got {text!r}") from None
