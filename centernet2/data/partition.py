"""Holding out validation images, and keeping them apart from the images that a model has seen."""

import base64
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from hashlib import sha1

from centernet2.data.dataset import Record, Split
from centernet2.utils.logging import logger

HELD_OUT_SPLIT_NAME = "held-out"
_MIN_IMAGES_FOR_FRACTION = 10
_HOLD_OUT_FRACTION = 0.15
_MAX_HELD_OUT_IMAGES = 1000
# An unseen image then collides with one of a million training images once in 280 million.
_DIGEST_BYTES = 6


def encode_image_set(records: Iterable[Record], base_set: str = "") -> str:
    """Return the union of the validated `records` and the encoded `base_set`, for a model file.

    The encoding is Base64 of the sorted, truncated content hashes: 8 characters per image.
    """
    return _encode_digests({*map(_get_digest, records), *_decode_image_set(base_set)} - {b""})


def merge_image_sets(image_sets: Iterable[str]) -> str:
    """Return the union of results of `encode_image_set`."""
    return _encode_digests(set().union(*map(_decode_image_set, image_sets)))


def exclude_image_set(records: list[Record], image_set: str) -> list[Record]:
    """Return the validated `records` that are not in the result of `encode_image_set`."""
    digests = _decode_image_set(image_set)
    return [record for record in records if _get_digest(record) not in digests]


def _get_digest(record: Record) -> bytes:
    return bytes.fromhex(record.get("content_hash", ""))[:_DIGEST_BYTES]


def _encode_digests(digests: set[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(digests))).decode()


def _decode_image_set(image_set: str) -> set[bytes]:
    data = base64.b64decode(image_set)
    return {data[start : start + _DIGEST_BYTES] for start in range(0, len(data), _DIGEST_BYTES)}


def select_records(split: Split, records: list[Record]) -> Split:
    """Return `split` with only `records`. A benchmark's file is the ground truth only of all."""
    is_complete = len(records) == len(split.records)
    return replace(split, records=records, benchmark=split.benchmark if is_complete else None)


def exclude_copies(records: list[Record], splits: Iterable[Split]) -> list[Record]:
    """Return the validated `records` whose pixels differ from those of every image in `splits`."""
    hashes = {record.get("content_hash") for split in splits for record in split.records} - {None}
    return [record for record in records if record.get("content_hash") not in hashes]


def select_held_out_by_name(records: list[Record]) -> list[Record]:
    """Return 15% of `records`, or none of fewer than ten. Models before 0.6.0 rely on this rule."""
    if len(records) < _MIN_IMAGES_FOR_FRACTION:
        return []
    count = min(round(_HOLD_OUT_FRACTION * len(records)), _MAX_HELD_OUT_IMAGES)
    return _sort_by_name_hash(records)[:count]


def select_held_out(records: list[Record]) -> list[Record]:
    """Return `select_held_out_by_name`, or else one image whose classes all occur in others."""
    if held_out := select_held_out_by_name(records):
        return held_out

    def get_labels(record: Record) -> set[int]:
        return {entry["category_id"] for entry in record["annotations"] if not entry["iscrowd"]}

    distinct_records = {record["content_hash"]: record for record in records}.values()
    image_counts = Counter(label for record in distinct_records for label in get_labels(record))
    return [
        record
        for record in _sort_by_name_hash(records)
        if min((image_counts[label] for label in get_labels(record)), default=0) > 1
    ][:1]


def _sort_by_name_hash(records: list[Record]) -> list[Record]:
    """By file name alone, so that adding images moves few from training to validation."""
    return sorted(
        records,
        key=lambda record: sha1(os.fsencode(os.path.basename(record["file_name"]))).digest(),
    )


def hold_out(split: Split) -> tuple[Split, Split | None]:
    """Divide `split` deterministically into a training split and the split "held-out".

    Returns:
        The two splits; or `split` and None if it has too few distinct images.
    """
    records = select_held_out(split.records)
    held_out_ids = set(map(id, records))
    others = [item for item in _sort_by_name_hash(split.records) if id(item) not in held_out_ids]
    validation = replace(select_records(split, records), name=HELD_OUT_SPLIT_NAME)
    train = _remove_validation_images(select_records(split, others), validation)
    if not records or train is None:
        logger.warning("There are too few distinct images to hold any out, so none are validated.")
        return split, None
    logger.info(
        f"There is no validation split, so {len(records)} of {len(split.records)} images are "
        "held out."
    )
    return train, validation


def separate_splits(train: Split, validation: Split) -> tuple[Split, Split | None]:
    """Remove the images of `validation`, compared by content, from `train`.

    Returns:
        The training and the validation split. If `validation` contains all training images, it is
        discarded, and the result is that of `hold_out(train)`.
    """
    if (disjoint_train := _remove_validation_images(train, validation)) is not None:
        return disjoint_train, validation
    logger.warning(f"Split '{validation.name}' contains all training images, and is not used.")
    return hold_out(train)


def _remove_validation_images(train: Split, validation: Split) -> Split | None:
    """Return None if no training image would remain."""
    if not (records := exclude_copies(train.records, [validation])):
        return None
    if count := len(train.records) - len(records):
        logger.warning(f"{count} images are also in '{validation.name}', and are not trained on.")
    return select_records(train, records)
