"""Finds classes that a horizontal flip turns into each other, such as left and right arrows."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

import cv2
import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from centernet2.data.dataset import Record
from centernet2.data.dataset_mapper import read_record_image
from centernet2.utils.file_io import atomic_write, get_cache_directory

# Increment when `_compare_with_flips` changes its result for some sample.
_CACHE_VERSION = 1
_MAX_OBJECTS, _MAX_PIXELS = 3000, 150_000_000
# The second limit spreads each class's sample over several images.
_MAX_PER_CLASS, _MAX_PER_IMAGE = 60, 5
_CROP_SIZE, _CELL_SIZE, _ORIENTATION_COUNT = 24, 4, 8
_COLOR_WEIGHT = 0.5
_MIN_Z_SCORE, _MIN_UNANIMOUS_COUNT = 2.5, 4
_MAX_SEPARABLE_ERROR = 0.15

Confusions = Counter[tuple[int, int]]
"""Object counts by (label, predicted label)."""


def find_mirror_classes(records: Sequence[Record], num_classes: int) -> list[tuple[int, int]]:
    """Return the pairs of labels whose objects are each other's mirror images.

    Each sampled object is classified by its nearest neighbor in another image, as it is and
    flipped. A pair is reported if the flip significantly swaps its two labels, by appearance or
    by position in the image. The result is cached by the sample's content.

    Args:
        records: validated records of whole images.
    """
    sample = list(_sample_objects(records)) if num_classes > 1 else []
    key = hashlib.sha256(ascii(sample).encode()).hexdigest()
    cache_path = get_cache_directory() / f"mirror-classes-v{_CACHE_VERSION}" / f"{key[:32]}.json"
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(cache_path.read_bytes(), type=list[tuple[int, int]])
    pairs = _compare_with_flips(sample)
    if sample and all("content_hash" in record for record in sample):
        with suppress(OSError), atomic_write(cache_path, is_shared=True) as file:
            file.write(msgspec.json.encode(pairs))
    return pairs


def _compare_with_flips(records: list[Record]) -> list[tuple[int, int]]:
    if not (samples := list(_crop_objects(records))):
        return []
    crops, boxes, labels, image_indices = (
        torch.from_numpy(np.stack(column)) for column in zip(*samples, strict=True)
    )
    flipped_boxes = torch.stack([1 - boxes[:, 2], boxes[:, 1], 1 - boxes[:, 0], boxes[:, 3]], 1)
    is_same_image = image_indices[:, None] == image_indices

    def count_confusions(queries: Tensor, references: Tensor) -> Confusions:
        distances = torch.cdist(queries, references).masked_fill_(is_same_image, math.inf)
        return Counter(zip(labels.tolist(), labels[distances.argmin(1)].tolist(), strict=True))

    appearances = _describe_appearance(crops)
    by_appearance = count_confusions(appearances, appearances)
    flipped_appearances = _describe_appearance(crops.flip(2))
    pairs = _find_swaps(by_appearance, count_confusions(flipped_appearances, appearances))
    # Position matters only if appearance does not already separate the two classes.
    for a, b in _find_swaps(count_confusions(boxes, boxes), count_confusions(flipped_boxes, boxes)):
        correct, swapped = _count_outcomes(by_appearance, a, b)
        if swapped > _MAX_SEPARABLE_ERROR * (correct + swapped):
            pairs.add((a, b))
    return sorted(pairs)


def _find_swaps(before: Confusions, after: Confusions) -> set[tuple[int, int]]:
    """Return the label pairs that are mostly correct `before` the flip, and swapped `after` it."""
    return {
        (a, b)
        for a, b in after
        if a < b
        and after[a, b] > after[a, a]
        and after[b, a] > after[b, b]
        and _is_majority(*_count_outcomes(before, a, b))
        and _is_majority(*_count_outcomes(after, a, b)[::-1])
    }


def _count_outcomes(confusions: Confusions, a: int, b: int) -> tuple[int, int]:
    """Return how many objects of `a` and `b` got their own label, and how many the other one."""
    return confusions[a, a] + confusions[b, b], confusions[a, b] + confusions[b, a]


def _is_majority(count: int, other_count: int) -> bool:
    """A sign test, which accepts a unanimous sample even if it is too small to be significant."""
    is_unanimous = other_count == 0 and count >= _MIN_UNANIMOUS_COUNT
    return is_unanimous or count - other_count > _MIN_Z_SCORE * math.sqrt(count + other_count)


def _sample_objects(records: Sequence[Record]) -> Iterator[Record]:
    """Yield records whose annotations are a class-balanced sample of the objects."""
    counts: Counter[int] = Counter()
    pixel_count = 0
    for index in np.random.default_rng(0).permutation(len(records)).tolist():
        record, objects = records[index], []
        image_counts: Counter[int] = Counter()
        for item in record["annotations"]:
            label = item["category_id"]
            is_full = counts[label] >= _MAX_PER_CLASS or image_counts[label] >= _MAX_PER_IMAGE
            if not (item["iscrowd"] or is_full):
                objects.append({"category_id": label, "bbox": item["bbox"]})
                counts[label] += 1
                image_counts[label] += 1
        if objects:
            yield record | {"annotations": objects}
            pixel_count += record["width"] * record["height"]
            if counts.total() >= _MAX_OBJECTS or pixel_count >= _MAX_PIXELS:
                return


def _crop_objects(records: list[Record]) -> Iterator[tuple[np.ndarray, np.ndarray, int, int]]:
    """Yield each object's BGR crop, XYXY box in [0, 1], label and image index."""
    for index, record in enumerate(records):
        image = read_record_image(record)
        for item in record["annotations"]:
            x1, y1, x2, y2 = item["bbox"]
            if (crop := image[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)]).size:
                resized = cv2.resize(crop, (_CROP_SIZE, _CROP_SIZE), interpolation=cv2.INTER_AREA)
                box = np.divide(item["bbox"], image.shape[1::-1] * 2, dtype=np.float32)
                yield resized, box, item["category_id"], index


def _describe_appearance(crops: Tensor) -> Tensor:
    """Return the histograms of oriented gradients and mean color [N, D] of `crops` [N, H, W, 3]."""
    dy, dx = torch.gradient(crops.float(), dim=(1, 2))
    magnitudes, channels = torch.hypot(dx, dy).max(3, keepdim=True)
    angles = torch.atan2(dy.gather(3, channels), dx.gather(3, channels))
    bin_angles = torch.arange(_ORIENTATION_COUNT) * math.pi / _ORIENTATION_COUNT
    # An even power ignores the sign, so light and dark objects have the same descriptor.
    votes = magnitudes * (angles - bin_angles).cos() ** 16
    cells = F.avg_pool2d(votes.permute(0, 3, 1, 2), 2 * _CELL_SIZE, _CELL_SIZE, _CELL_SIZE)
    colors = crops.float().mean((1, 2)) * (_COLOR_WEIGHT / 255)
    return torch.cat([F.normalize(cells.flatten(1).sqrt()), colors], 1)
