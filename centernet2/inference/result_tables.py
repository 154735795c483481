"""`predictions.json`, `counts.csv` and `tracks.csv`."""

import csv
import io
import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from centernet2.inference.frame_records import FrameRecord
from centernet2.utils.file_io import atomic_write

PREDICTIONS_NAME, COUNTS_NAME, TRACKS_NAME = "predictions.json", "counts.csv", "tracks.csv"
_LIST_END = b"\n]\n"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
# Excel reads a CSV file as UTF-8 only after this mark.
_BYTE_ORDER_MARK = "\ufeff".encode()


def encode_csv_row(cells: Iterable[Any]) -> bytes:
    """Return one CSV row. An apostrophe precedes text that a spreadsheet would evaluate."""
    csv.writer(buffer := io.StringIO()).writerow(
        f"'{cell}"
        if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_PREFIXES)
        else cell
        for cell in cells
    )
    return buffer.getvalue().encode(errors="backslashreplace")


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Write `rows`, of which the first is the header."""
    content = b"".join(map(encode_csv_row, rows))
    with atomic_write(path) as file:
        file.write(content if content.isascii() else _BYTE_ORDER_MARK + content)


class ResultTables:
    """Appends to `predictions.json` and `counts.csv`, which are valid after every frame.

    Args:
        directory: the output directory.
        class_names: the columns of `counts.csv`.
        file_labels: the `file` of every record that may be appended.
        records: those of the interrupted job, with which both files start.

    Attributes:
        frame_count, detection_count: the totals in the files.
    """

    def __init__(
        self,
        directory: Path,
        class_names: Sequence[str],
        file_labels: Iterable[str],
        records: Iterable[FrameRecord],
    ) -> None:
        self._directory, self._class_names = directory, list(dict.fromkeys(class_names))
        self.frame_count = self.detection_count = 0
        with (
            atomic_write(directory / PREDICTIONS_NAME) as predictions,
            atomic_write(directory / COUNTS_NAME) as counts,
        ):
            if not all(text.isascii() for text in (*class_names, *file_labels)):
                counts.write(_BYTE_ORDER_MARK)
            columns = [
                name + " (class)" * (name in ("file", "frame")) for name in self._class_names
            ]
            counts.write(encode_csv_row(["file", "frame", *columns]))
            predictions.write(b"[")
            for record in records:
                predictions.write(self._encode_entries(record))
                self._write_counts(counts, record)
            predictions.write(_LIST_END)

    def append(self, record: FrameRecord) -> None:
        """Add the rows of `record`, if it has a frame."""
        if entries := self._encode_entries(record):
            with (self._directory / PREDICTIONS_NAME).open("r+b") as file:
                size = file.seek(0, os.SEEK_END)
                # Allocated as trailing whitespace first, so that a full disk leaves valid JSON.
                file.write(b" " * len(entries))
                file.flush()
                file.seek(size - len(_LIST_END))
                file.write(entries + _LIST_END)
        with (self._directory / COUNTS_NAME).open("ab") as file:
            self._write_counts(file, record)

    def remove(self) -> None:
        """Delete both files."""
        for name in (PREDICTIONS_NAME, COUNTS_NAME):
            (self._directory / name).unlink()

    def _encode_entries(self, record: FrameRecord) -> bytes:
        fields = {"file": record.file, "frame": record.frame, "time": record.time}
        fields = {key: value for key, value in fields.items() if value is not None}
        text = "".join(f",\n{json.dumps(fields | entry)}" for entry in record.detections or ())
        return (text if self.detection_count else text[1:]).encode()

    def _write_counts(self, file: BinaryIO, record: FrameRecord) -> None:
        if record.detections is not None:
            counts = Counter(entry["class_name"] for entry in record.detections)
            row = [record.file, record.frame, *(counts[name] for name in self._class_names)]
            file.write(encode_csv_row(row))
            self.frame_count += 1
            self.detection_count += len(record.detections)


@dataclass
class _Track:
    first_frame: int | None
    last_frame: int | None = None
    class_counts: Counter[str] = field(default_factory=Counter)


def write_tracks(directory: Path, records: Iterable[FrameRecord]) -> Counter[str]:
    """Write a row per track, and return per class the number of tracks with at least two frames."""
    tracks: dict[tuple[str, int], _Track] = {}
    for record in records:
        for entry in record.detections or ():
            if (track_id := entry.get("track_id")) is not None:
                track = tracks.setdefault((record.file, track_id), _Track(record.frame))
                track.last_frame = record.frame
                track.class_counts[entry["class_name"]] += 1
    rows: list[list[Any]] = []
    for key, track in tracks.items():
        class_name, frame_count = (
            track.class_counts.most_common(1)[0][0],
            track.class_counts.total(),
        )
        rows.append([*key, class_name, track.first_frame, track.last_frame, frame_count])
    header = ["file", "track_id", "class_name", "first_frame", "last_frame", "frame_count"]
    write_csv(directory / TRACKS_NAME, [header, *rows])
    return Counter(row[2] for row in rows if row[-1] > 1)
