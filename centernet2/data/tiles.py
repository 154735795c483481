"""Tiled training: choosing a tile size for small objects, and splitting records into tiles."""

from collections.abc import Iterator, Set
from dataclasses import replace
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from centernet2.data.dataset import Annotation, Record, Split
from centernet2.data.transforms import clip_polygon
from centernet2.data.windows import (
    LEVEL_FACTOR,
    MIN_TILE_SIZE,
    TILE_OVERLAP,
    compute_level_sides,
    compute_min_object_side,
    compute_spans,
)
from centernet2.errors import ConfigError
from centernet2.ops.masks import decode_run_lengths, encode_rle

# Sizes are sqrt(box area) in input pixels. The finest feature map has a stride of 8.
_MIN_VISIBLE_SIZE, _TARGET_SIZE = 10, 16
# Tiles must enlarge the objects by this factor to be worth their cost.
_MIN_GAIN = 1.5
# Further upsampling adds cost and no detail.
_MAX_MAGNIFICATION = 2
_SMALL_PERCENTILE, _MIN_OBJECTS_PER_CLASS = 10, 5
_MAX_LEVELS = 8
_MAX_BACKGROUND_FRACTION = 0.25
# A truncated object is a target if this fraction of it is in the tile, or if it spans this
# fraction of the tile on both axes. Otherwise it is an ignore region.
_MIN_VISIBILITY, _MIN_FRAGMENT_SIDE = 0.4, 0.125
_EXTRA_BOX_KEYS = ("amodal_box", "visible_box", "head_box")


def compute_tile_overrides(cfg: CfgNode, split: Split, override_keys: Set[str]) -> dict[str, Any]:
    """Return the config values that turn tiled training and inference on or off for `split`.

    Tiles are used if a tenth of the objects, or half of one class's, would be too small to detect
    in whole images at the largest input size, and would be larger in tiles.

    Args:
        cfg: the config. Without `INPUT.FIT_SIZE_RANGE`, only `INPUT.TILE_SIZE` turns tiles on.
        split: the training split, of whole images.
        override_keys: the keys that the user set, which are omitted from the result.
    """
    objects = np.array(
        [
            [*item["bbox"], item["category_id"], max(record["width"], record["height"])]
            for record in split.records
            for item in record["annotations"]
            if not item["iscrowd"]
        ]
    )
    extents, labels, image_sides = objects[:, 2:4] - objects[:, :2], objects[:, 4], objects[:, 5]
    size_range = cfg.INPUT.FIT_SIZE_RANGE
    if size_range and "INPUT.TRAIN_SIZE" in override_keys:
        size_range = (cfg.INPUT.TRAIN_SIZE,) * 2

    overrides: dict[str, Any] = {}
    tile_size = cfg.INPUT.TILE_SIZE if "INPUT.TILE_SIZE" in override_keys else 0
    if size_range and "INPUT.TILE_SIZE" not in override_keys:
        sizes = np.sqrt(extents.prod(1))
        if magnification := _compute_magnification(sizes, labels, size_range[1] / image_sides):
            # Small tiles hold less background, but most objects must fit in their overlap.
            size = magnification * np.percentile(extents.max(1), 90) / TILE_OVERLAP
            overrides["INPUT.TRAIN_SIZE"] = int(np.clip(32 * np.ceil(size / 32), *size_range))
            tile_size = max(round(overrides["INPUT.TRAIN_SIZE"] / magnification), MIN_TILE_SIZE)
    if 0 < tile_size < MIN_TILE_SIZE:
        raise ConfigError(
            f"INPUT.TILE_SIZE must be 0 or at least {MIN_TILE_SIZE}, not {tile_size}."
        )
    overrides |= {"INPUT.TILE_SIZE": tile_size, "TEST.TILE.ENABLED": tile_size > 0}
    overrides["TEST.TILE.LEVELS"] = 1
    if tile_size:
        overrides["TEST.TILE.SIZE"] = tile_size
        overrides["TEST.TILE.LEVELS"] += int(_assign_levels(extents.max(1), tile_size).max())
    return {key: value for key, value in overrides.items() if key not in override_keys}


def _compute_magnification(sizes: np.ndarray, labels: np.ndarray, scales: np.ndarray) -> float:
    """Return the input pixels per image pixel that the small objects need, or 0 for no tiles.

    Args:
        sizes, labels: [N], of each object; sizes are in its image's pixels.
        scales: [N], the factor by which each object's whole image would be resized.
    """
    is_lost = (sizes * scales < _MIN_VISIBLE_SIZE) & (scales <= 1 / _MIN_GAIN)
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    is_class_lost = 2 * np.bincount(classes, is_lost) >= np.maximum(counts, _MIN_OBJECTS_PER_CLASS)
    if 100 * is_lost.mean() < _SMALL_PERCENTILE and not is_class_lost.any():
        return 0
    return min(_TARGET_SIZE / float(np.median(sizes[is_lost])), _MAX_MAGNIFICATION)


def _assign_levels(long_sides: np.ndarray, tile_size: int) -> np.ndarray:
    """Return for each of the objects' `long_sides` the first level with tiles twice as long."""
    limits = tile_size / 2 * LEVEL_FACTOR ** np.arange(_MAX_LEVELS - 1)
    return np.searchsorted(limits, long_sides)


def split_into_tiles(split: Split, tile_size: int) -> Split:
    """Return `split` with one record per training tile. The result is deterministic.

    Each object selects the tile that contains most of it, at the level that suits its size. Tiles
    that no object selected are sampled as background. A tile's record has the "window" (x1, y1, x2,
    y2) in its image, and its own "width", "height" and "annotations". Tiles above the first level
    are downscaled.

    Args:
        split: records of whole images. It is not modified.
        tile_size: the side of the first level's tiles in pixels; 0 returns `split`.
    """
    if not tile_size:
        return split
    generator = np.random.default_rng(0)
    images = [_TiledImage(record, tile_size) for record in split.records]
    selected = [image.select_object_tiles(generator) for image in images]
    background_ratio = _MAX_BACKGROUND_FRACTION / (1 - _MAX_BACKGROUND_FRACTION)
    for level in range(max((level for tiles in selected for level, _ in tiles), default=0) + 1):
        object_tile_count = sum(tile[0] == level for tiles in selected for tile in tiles)
        offsets = np.cumsum([0, *(image.count_tiles(level) for image in images)])
        quota = int(background_ratio * object_tile_count) if any(selected) else len(images)
        sample_size = min(object_tile_count + quota, offsets[-1])
        for position in generator.choice(offsets[-1], sample_size, replace=False):
            index = np.searchsorted(offsets, position, "right") - 1
            if quota and (tile := (level, int(position - offsets[index]))) not in selected[index]:
                selected[index].add(tile)
                quota -= 1
    records = [
        image.build_record(*tile)
        for image, tiles in zip(images, selected, strict=True)
        for tile in sorted(tiles)
    ]
    return replace(split, records=records)


class _TiledImage:
    """The tiles of one record, each identified by its level and its row-major index there."""

    def __init__(self, record: Record, tile_size: int) -> None:
        self._record, self._tile_size = record, tile_size
        shape, annotations = (record["height"], record["width"]), record["annotations"]
        self._boxes = np.array([item["bbox"] for item in annotations], float).reshape(-1, 4)
        self._long_sides = (self._boxes[:, 2:] - self._boxes[:, :2]).max(1)
        self._is_object = np.array([not item["iscrowd"] for item in annotations], bool)
        # Per level, the (start, end) of the tiles' columns and of their rows.
        self._spans = [
            [np.array(compute_spans(length, side)) for length in shape[::-1]]
            for side in compute_level_sides(shape, tile_size, _MAX_LEVELS)
        ]

    def count_tiles(self, level: int) -> int:
        """Return the number of tiles at `level`; 0 if an earlier level covers the image."""
        return int(np.prod(list(map(len, self._spans[level])))) if level < len(self._spans) else 0

    def select_object_tiles(self, generator: np.random.Generator) -> set[tuple[int, int]]:
        """Return the (level, index) of each tile that is the best one for some object."""
        levels = _assign_levels(self._long_sides, self._tile_size).clip(max=len(self._spans) - 1)
        tiles: set[tuple[int, int]] = set()
        for level, spans in enumerate(self._spans):
            boxes = self._boxes[self._is_object & (levels == level)]
            columns, rows = (
                _select_spans(boxes[:, axis::2], spans[axis], generator) for axis in (0, 1)
            )
            tiles.update((level, index) for index in (rows * len(spans[0]) + columns).tolist())
        return tiles

    def build_record(self, level: int, index: int) -> Record:
        """Return the record of a tile."""
        column_spans, row_spans = self._spans[level]
        row, column = divmod(index, len(column_spans))
        start, end = np.stack([column_spans[column], row_spans[row]], 1)
        side = (end - start).max()
        size = np.rint((end - start) * min(_MAX_MAGNIFICATION * self._tile_size / side, 1))
        width, height = size.clip(min=1).astype(int).tolist()
        # Inference discards smaller detections at this level.
        min_side = compute_min_object_side(side) if level else 0
        annotations = self._crop_annotations(start, end, np.array([width, height]), min_side)
        return self._record | {
            "window": (*start.tolist(), *end.tolist()),
            "width": width,
            "height": height,
            "annotations": list(annotations),
        }

    def _crop_annotations(
        self, start: np.ndarray, end: np.ndarray, size: np.ndarray, min_side: float
    ) -> Iterator[Annotation]:
        """Yield the annotations of the window from `start` to `end`, resized to `size` (x, y)."""
        scale = size / (end - start)

        def transform(coordinates: Any) -> np.ndarray:
            return (np.reshape(coordinates, (-1, 2)) - start) * scale

        overlaps = (self._boxes[:, :2] < end).all(1) & (self._boxes[:, 2:] > start).all(1)
        # Objects far below `min_side` are not visible at this level, and need no ignore region.
        for index in np.flatnonzero(overlaps & (self._long_sides >= min_side / 8)):
            item = dict(self._record["annotations"][index])
            whole_box = transform(item["bbox"])
            box = whole_box.clip(0, size)
            extent = box[1] - box[0]
            is_target = self._long_sides[index] >= min_side / 2 and (
                extent.prod() >= _MIN_VISIBILITY * (whole_box[1] - whole_box[0]).prod()
                or extent.min() >= _MIN_FRAGMENT_SIDE * size.max()
            )
            mask = item.pop("segmentation", None)
            if not is_target:
                item["iscrowd"] = 1
            elif mask is not None and not item["iscrowd"]:
                if isinstance(mask, dict):
                    item["segmentation"], points = _crop_rle(mask, box, start, scale, size)
                else:
                    item["segmentation"], points = _crop_polygons(map(transform, mask), size)
                if not np.array_equal(box, whole_box):
                    if not len(points):
                        continue
                    # The rest of a diagonal or curved object may fill little of its clipped box.
                    box = np.stack([points.min(0), points.max(0)]).clip(box[0], box[1])
            item |= {
                key: transform(item[key]).ravel().tolist() for key in _EXTRA_BOX_KEYS if key in item
            }
            item.pop("area", None)
            if (box[1] > box[0]).all():
                yield item | {"bbox": box.ravel().tolist()}


def _select_spans(
    intervals: np.ndarray, spans: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Return for each of `intervals` [N, 2] the index of the `spans` [S, 2] that overlaps most.

    Ties go to a random but fixed order of the spans, so that adjacent objects share a tile.
    """
    ends, starts = np.minimum(intervals[:, 1:], spans[:, 1]), intervals[:, :1].clip(spans[:, 0])
    return (ends - starts + 1e-6 * generator.random(len(spans))).argmax(1)


def _crop_polygons(
    polygons: Iterator[np.ndarray], size: np.ndarray
) -> tuple[list[list[float]], np.ndarray]:
    """Return `polygons`, each [P, 2], clipped to `size` in COCO's form, and all their points."""
    clipped = [clip_polygon(polygon, *size) for polygon in polygons]
    clipped = [polygon for polygon in clipped if len(polygon) >= 3]
    points = np.concatenate([np.zeros((0, 2)), *clipped])
    return [polygon.ravel().tolist() for polygon in clipped], points


def _crop_rle(
    rle: dict[str, Any], box: np.ndarray, start: np.ndarray, scale: np.ndarray, size: np.ndarray
) -> tuple[dict[str, Any], np.ndarray]:
    """Return a tile's RLE of a mask, and its corners [2 or 0, 2], without decoding all of `rle`.

    Args:
        rle: a COCO mask of the whole image.
        box: [2, 2], the object's corners in the tile. Pixels outside it are not read.
        start, scale, size: the tile's origin in the image, its scale and its size, each (x, y).
    """
    height = rle["size"][0]
    run_ends = np.cumsum(decode_run_lengths(rle["counts"]))
    columns, rows = (slice(int(low), int(np.ceil(high))) for low, high in box.T)
    x, y = (
        (start[axis] + (np.arange(pixels.start, pixels.stop) + 0.5) / scale[axis]).astype(int)
        for axis, pixels in enumerate((columns, rows))
    )
    mask = np.searchsorted(run_ends, x * height + y[:, None], "right") % 2 == 1
    points = np.argwhere(mask.T) + np.array([columns.start, rows.start])
    corners = np.stack([points.min(0), points.max(0) + 1]) if len(points) else points
    return encode_rle((rows, columns), mask, (int(size[1]), int(size[0]))), corners
