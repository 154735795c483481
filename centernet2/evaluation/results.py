"""Streaming I/O of COCO and LVIS results files, which are one JSON list of detections."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import BinaryIO, TextIO

import msgspec
import numpy as np

from centernet2.errors import DataError
from centernet2.evaluation.box_arrays import BoxArrays, Id, Segmentation, compress_mask
from centernet2.evaluation.ground_truth import GroundTruth
from centernet2.evaluation.limits import DetectionLimits, select_topk_per_group

_BATCH_CHARACTERS = 1 << 18
_LAST_SEPARATOR = re.compile(r".*\}\s*(,)\s*\{", re.DOTALL)
_NULL = msgspec.Raw(b"null")
_BOXES = msgspec.json.Decoder(list[tuple[float, ...] | None], strict=False)
_MASKS = msgspec.json.Decoder(list[Segmentation], strict=False)


class CocoResult(msgspec.Struct, gc=False):
    """One detection. Its box and mask stay undecoded JSON unless it is evaluated."""

    image_id: Id
    category_id: Id
    score: float
    bbox: msgspec.Raw = _NULL
    segmentation: msgspec.Raw = _NULL
    head_bbox: tuple[float, float, float, float] | None = None


def decode_boxes_and_masks(
    entries: list[CocoResult],
) -> tuple[list[tuple[float, ...] | None], list[Segmentation]]:
    """Return the boxes and the masks of `entries`, with None for a missing one."""
    try:
        boxes = _BOXES.decode(b"[%b]" % b",".join([entry.bbox for entry in entries]))
        masks = _MASKS.decode(b"[%b]" % b",".join([entry.segmentation for entry in entries]))
    except msgspec.ValidationError as error:
        raise ValueError(f"a box or a mask is malformed: {str(error).split(' - at ')[0]}") from None
    return boxes, masks


def write_results(file: BinaryIO, json_lists: Iterable[bytes]) -> None:
    """Write the concatenation of the serialized `json_lists` to `file`, as one JSON list."""
    separator = b""
    file.write(b"[")
    for entries in json_lists:
        if entries != b"[]":
            file.write(separator + entries[1:-1])
            separator = b",\n"
    file.write(b"]\n")


def read_entries(path: Path) -> Iterator[list[CocoResult]]:
    """Yield the detections in `path` in batches. An invalid file raises `DataError`."""
    num_entries = 0
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for entries in _decode_batches(file):
                yield entries
                num_entries += len(entries)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        # The decoder's index is relative to its batch.
        cause = re.sub(r"(?<=\$\[)\d+", lambda index: str(num_entries + int(index[0])), str(error))
        cause = re.sub(r" \(byte \d+\)", f", after {num_entries:,} valid entries", cause)
        raise DataError(f"{path} is not a list of COCO or LVIS results: {cause}.") from None


def _decode_batches(file: TextIO) -> Iterator[list[CocoResult]]:
    """Split the list between two objects. A split inside an entry fails to parse, and moves on."""
    decoder = msgspec.json.Decoder(list[CocoResult], strict=False)
    text = file.read(_BATCH_CHARACTERS)
    while chunk := file.read(max(_BATCH_CHARACTERS, len(text) // 2)):
        if separator := _LAST_SEPARATOR.match(text):
            try:
                yield decoder.decode(text[: separator.start(1)] + "]")
                text = "[" + text[separator.end(1) :]
            except msgspec.ValidationError:
                raise
            except msgspec.DecodeError:
                pass
        text += chunk
    yield decoder.decode(text)


@dataclass
class DetectionResults:
    """The detections to evaluate. Without `has_boxes`, their `boxes` and `areas` are 0."""

    path: Path
    detections: BoxArrays
    has_boxes: bool
    has_masks: bool


def load_coco_results(
    path: Path, ground_truth: GroundTruth, limits: DetectionLimits
) -> DetectionResults:
    """Load `path`, apply `limits` per image and per class, and drop unevaluated detections.

    On LVIS most detections are dropped. Only their image, label and score are held in memory.

    Raises:
        DataError: the file is invalid, or has ids that `ground_truth` does not.
    """
    rankings, boxes, masks = [], [np.empty((0, 4))], []
    head_boxes: list[tuple[float, ...]] = []
    signatures: set[tuple[int, bool]] = set()
    for entries in read_entries(path):
        try:
            images = ground_truth.image_index.get_indices([entry.image_id for entry in entries])
            labels = ground_truth.class_index.get_indices([entry.category_id for entry in entries])
            scores = np.array([entry.score for entry in entries], float)
            rankings.append((images, labels, scores))
            is_counted = ground_truth.is_evaluated[images, labels]
            # The first entry determines the file's fields, even if none is evaluated.
            first = [] if signatures else entries[:1]
            batch_boxes, batch_masks = decode_boxes_and_masks(
                [*first, *compress(entries, is_counted.tolist())]
            )
            pairs = zip(batch_boxes, batch_masks, strict=True)
            signatures |= {(len(box or ()), bool(mask)) for box, mask in pairs}
            _validate_entries(signatures, scores)
            boxes.append(
                np.array([box or (0,) * 4 for box in batch_boxes[len(first) :]]).reshape(-1, 4)
            )
            if ground_truth.is_crowd:
                head_boxes += [
                    entry.head_bbox for entry in compress(entries, is_counted) if entry.head_bbox
                ]
            masks += [
                compress_mask(mask, ground_truth.sizes[image].tolist())
                for mask, image in zip(batch_masks[len(first) :], images[is_counted], strict=True)
                if mask
            ]
        except ValueError as error:
            raise DataError(f"{path} does not match {ground_truth.name}: {error}.") from None

    images, labels, scores = map(np.concatenate, zip(*rankings, strict=True))
    is_counted = ground_truth.is_evaluated[images, labels]
    in_limits = select_topk_per_group(images, scores, limits.per_image)
    in_limits &= select_topk_per_group(labels, scores, limits.per_class)
    box_length, has_masks = signatures.pop() if signatures else (4, False)
    all_boxes = np.concatenate(boxes)
    if 0 < len(head_boxes) < len(all_boxes):
        raise DataError(f"{path} has a `head_bbox` in only some of its entries.")
    detections = BoxArrays(
        images[is_counted],
        labels[is_counted],
        all_boxes,
        all_boxes[:, 2] * all_boxes[:, 3],
        scores=scores[is_counted],
        masks=np.array(masks, dtype=object) if has_masks or not len(all_boxes) else None,
        head_boxes=np.array(head_boxes, float) if head_boxes else None,
    )
    return DetectionResults(path, detections[in_limits[is_counted]], box_length > 0, has_masks)


def _validate_entries(signatures: set[tuple[int, bool]], scores: np.ndarray) -> None:
    """`signatures` has the distinct pairs of an entry's box length and whether it has a mask."""
    if len(signatures) > 1 or not signatures <= {(4, False), (4, True), (0, True)}:
        raise ValueError(
            "the entries must all have a `bbox` of four numbers, all a `segmentation`, or all both"
        )
    if not np.isfinite(scores).all():
        raise ValueError("a score is not finite")
