"""The layout of overlapping tiles in a large image, which training and inference share."""

import itertools
import math

import numpy as np

MIN_TILE_SIZE = 32

TILE_OVERLAP = 0.25
"""The minimum overlap of adjacent tiles, as a fraction of their side."""

LEVEL_FACTOR = 4
"""The tiles of each level have this many times the side of the previous level's."""


def compute_spans(length: int, side: int) -> list[tuple[int, int]]:
    """Return the (start, end) of evenly spaced tiles of `side` that cover an axis of `length`."""
    slack = max(length - side, 0)
    starts = np.linspace(0, slack, 1 + math.ceil(slack / (side * (1 - TILE_OVERLAP))))
    return [(start, min(start + side, length)) for start in map(round, starts)]


def compute_level_sides(shape: tuple[int, int], side: int, level_count: int) -> list[int]:
    """Return the tile side of up to `level_count` levels. One that covers `shape` is the last."""
    sides = [side]
    while len(sides) < level_count and sides[-1] < max(shape):
        sides.append(min(sides[-1] * LEVEL_FACTOR, max(shape)))
    return sides


def compute_windows(shape: tuple[int, int], side: int) -> list[list[int]]:
    """Return the tiles (x1, y1, x2, y2) of `side` in an image of `shape` (height, width)."""
    spans = (compute_spans(length, side) for length in shape)
    return [[x1, y1, x2, y2] for (y1, y2), (x1, x2) in itertools.product(*spans)]


def compute_min_object_side(tile_side: float) -> float:
    """Return the long side below which an object is left to the level before that of `tile_side`.

    Such an object fits in the overlap of that level's tiles, so one of them contains it whole.
    """
    return TILE_OVERLAP * tile_side / LEVEL_FACTOR
