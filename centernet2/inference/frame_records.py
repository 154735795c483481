"""The records of the progress cache of `predict`, from which all its tables and labels derive."""

import base64
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from centernet2.utils.progress_cache import read_records

CACHE_NAME = "frames.jsonl"


@dataclass
class FrameRecord:
    """The results of one frame, or the end of a source, or both for a single image.

    Attributes:
        file, version: `Source.label`, and `Source.get_version()` before it was read.
        frame, time: the index and the seconds in a sequence.
        size: (height, width).
        detections: as from `Detector.to_records`. None if this record only ends its source.
        label_image: the image file that labels refer to, if it is not `file`.
        instances: the exact model output, from which a resumed video is tracked and drawn again.
        is_last: whether the source is finished.
        error: why the source, or a part of it, could not be read.
    """

    file: str
    version: list[int] | None = None
    frame: int | None = None
    time: float | None = None
    size: tuple[int, int] = (0, 0)
    detections: list[dict[str, Any]] | None = None
    label_image: str | None = None
    instances: str | None = None
    is_last: bool = False
    error: str | None = None

    def encode(self) -> bytes:
        """Return one line of JSON."""
        return json.dumps({k: v for k, v in vars(self).items() if v is not None}).encode()


def read_frame_records(progress_directory: Path) -> Iterator[FrameRecord]:
    """Yield the intact records of the cache in `progress_directory`."""
    for line in read_records(progress_directory / CACHE_NAME):
        yield FrameRecord(**json.loads(line))


def pack_instances(instances: Instances) -> str:
    """Serialize the tensors and boxes of `instances` exactly, as Base64."""
    buffer = io.BytesIO()
    np.save(buffer, list(instances.get_fields()))
    for value in instances.get_fields().values():
        np.save(buffer, (value.tensor if isinstance(value, Boxes) else value).numpy())
    return base64.b64encode(buffer.getvalue()).decode()


def unpack_instances(record: FrameRecord) -> Instances:
    """Invert `pack_instances` for the `instances` of `record`."""
    buffer = io.BytesIO(base64.b64decode(record.instances or ""))
    instances = Instances(tuple(record.size))
    for name in np.load(buffer).tolist():
        tensor = torch.from_numpy(np.load(buffer))
        instances.set(name, Boxes(tensor) if name.endswith("_boxes") else tensor)
    return instances
