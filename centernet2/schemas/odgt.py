"""The schema of CrowdHuman's `.odgt` files: JSON Lines, with (x, y, width, height) boxes."""

from pathlib import Path
from typing import TypeVar

import msgspec

from centernet2.errors import DataError
from centernet2.utils.parsing import read_text

Box = tuple[float, float, float, float]
LineT = TypeVar("LineT")

PERSON, PERSON_ID = "person", 1
RESULTS_NAME = "detections.odgt"


class Flags(msgspec.Struct, frozen=True):
    ignore: int | bool = 0


class GroundTruthBox(msgspec.Struct):
    """A person with a full-body, a visible and a head box; or an ignore region."""

    tag: str
    fbox: Box
    vbox: Box | None = None
    hbox: Box | None = None
    extra: Flags = Flags()
    head_attr: Flags = Flags()

    @property
    def is_ignored(self) -> bool:
        return self.tag != PERSON or bool(self.extra.ignore)

    @property
    def head_is_ignored(self) -> bool:
        return self.is_ignored or bool(self.head_attr.ignore)

    def get_body_box(self, visible: bool) -> Box:
        """Return the full-body box, or the visible box if `visible` is set and there is one."""
        return (self.vbox or self.fbox) if visible else self.fbox


class GroundTruthLine(msgspec.Struct):
    ID: str | int
    gtboxes: list[GroundTruthBox] = []


class Detection(msgspec.Struct, omit_defaults=True, gc=False):
    """A detection in xg-chu/CrowdDet's result format, extended by the head box `hbox`."""

    box: Box
    score: float
    hbox: Box | None = None


class ResultLine(msgspec.Struct):
    ID: str | int
    width: int
    height: int
    dtboxes: list[Detection]


def is_odgt(path: Path) -> bool:
    return path.suffix.lower() == ".odgt"


def read_lines(path: Path, schema: type[LineT]) -> list[LineT]:
    """Decode each non-empty line of `path` as `schema`. Raises DataError for an invalid line."""
    decoder, lines = msgspec.json.Decoder(schema, strict=False), []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            lines += [decoder.decode(line)] if line.strip() else []
        except (msgspec.DecodeError, RecursionError) as error:
            raise DataError(f"{path}, line {line_number}: {error}.") from None
    return lines
