"""Compares an export with its source model, at image sizes other than the traced one."""

import copy
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from detectron2.structures import Boxes, Instances

from centernet2.data.image_io import BgrImage
from centernet2.data.synthetic.shapes import render_scene
from centernet2.data.transforms import resize
from centernet2.errors import ExportError
from centernet2.inference.detector import Detector

_IMAGE_SIZES = ((375, 500), (601, 333), (190, 707))
# Keypoint triplets detect little in out-of-domain images, and may need more than three.
_MIN_DETECTIONS, _MAX_IMAGES = 20, 18
_BLANK_IMAGE_SHAPE = (300, 300, 3)
# Absolute tolerances: pixels for boxes, probabilities for scores and masks.
_BOX_ATOL, _SCORE_ATOL, _MASK_ATOL = 0.1, 1e-3, 0.02
# Rounding reorders nearly tied boxes, and each reordering changes other NMS decisions.
_MIN_MATCHED_FRACTION = 0.9
# All scores of a blank image are nearly tied, so only their maximum is comparable.
_BLANK_SCORE_ATOL = 0.02


class MatchCounts(NamedTuple):
    matched: int
    total: int


def generate_test_images() -> Iterator[BgrImage]:
    """Yield an infinite, seeded sequence of synthetic BGR images that cycles over three sizes."""
    generator = np.random.default_rng(0)
    for size in itertools.cycle(_IMAGE_SIZES):
        yield resize(render_scene(generator).pixels, size)


def verify_export(source: Detector, exported: Detector) -> MatchCounts:
    """Compare detections at score threshold 0, at which out-of-domain images also have some.

    Args:
        source: the PyTorch model.
        exported: its export.

    Returns:
        The number of matching detections, and the number of all detections.

    Raises:
        ExportError: under 90% match, or the maximum scores on a blank image differ.
    """
    source, exported = _disable_tiles(source), _disable_tiles(exported)
    matched = total = 0
    images = itertools.islice(generate_test_images(), _MAX_IMAGES)
    for image_count, image in enumerate(images, start=1):
        expected, actual = source.detect(image, 0.0), exported.detect(image, 0.0)
        matched += _count_matches(expected, actual)
        total += max(len(expected), len(actual))
        if image_count >= len(_IMAGE_SIZES) and total >= _MIN_DETECTIONS:
            break
    if matched < _MIN_MATCHED_FRACTION * total:
        raise ExportError(
            f"Verification failed: only {matched} of {total} detections match the source model's."
        )
    blank = np.zeros(_BLANK_IMAGE_SHAPE, np.uint8)
    expected_score, actual_score = (
        max(detector.detect(blank, 0.0).scores.tolist(), default=0.0)
        for detector in (source, exported)
    )
    if not abs(expected_score - actual_score) <= _BLANK_SCORE_ATOL:
        raise ExportError(
            f"Verification failed: the export's maximum score on a blank image is "
            f"{actual_score:.3f}; expected {expected_score:.3f}."
        )
    return MatchCounts(matched, total)


def _disable_tiles(detector: Detector) -> Detector:
    """Tiles all have one size, and merging them would spread each rounding difference."""
    detector = copy.copy(detector)
    detector.cfg = detector.cfg.clone()
    detector.cfg.TEST.TILE.update(ENABLED=False)
    return detector


def _count_matches(expected: Instances, actual: Instances) -> int:
    """Count the `expected` detections for which `actual` has one within all tolerances."""
    is_candidate = expected.pred_classes[:, None] == actual.pred_classes
    is_candidate &= (expected.scores[:, None] - actual.scores).abs() <= _SCORE_ATOL
    rows, columns = is_candidate.nonzero(as_tuple=True)
    for name, values in expected.get_fields().items():
        if isinstance(values, Boxes):
            errors = (values.tensor[rows] - actual.get(name).tensor[columns]).abs() / _BOX_ATOL
        elif name == "box_masks":
            errors = (values[rows] - actual.box_masks[columns]).abs().flatten(1) / _MASK_ATOL
        else:
            continue
        is_close = (errors <= 1).all(1)
        rows, columns = rows[is_close], columns[is_close]
    return len(rows.unique())
