"""Limits on the number of detections that are evaluated."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class DetectionLimits:
    """The maximum numbers of highest-scoring detections to keep; None for no limit."""

    per_image: int | None = None
    per_image_and_class: int | None = None
    per_class: int | None = None

    def __str__(self) -> str:
        limits = [
            f"{count:,} detections {name.replace('_', ' ')}"
            for name, count in vars(self).items()
            if count is not None
        ]
        return " and ".join(limits) or "any number of detections"


COCO_LIMITS = DetectionLimits(per_image_and_class=100)
LVIS_LIMITS = DetectionLimits(per_image=300)
FIXED_LIMITS = DetectionLimits(per_class=10_000)


def select_topk_per_group(
    groups: np.ndarray, scores: np.ndarray, max_detections: int | None
) -> np.ndarray:
    """Select the `max_detections` highest scores of each group. Ties go to the lower index.

    Args:
        groups: [D], small non-negative integers.
        scores: [D].
        max_detections: None keeps all.

    Returns:
        A boolean mask [D].
    """
    keep = np.ones(len(groups), dtype=bool)
    group_sizes = np.bincount(groups)
    if max_detections is None or not (group_sizes > max_detections).any():
        return keep
    order, ends = groups.argsort(kind="stable"), group_sizes.cumsum()
    for group in np.flatnonzero(group_sizes > max_detections):
        indices = order[ends[group] - group_sizes[group] : ends[group]]
        keep[indices[(-scores[indices]).argsort(kind="stable")[max_detections:]]] = False
    return keep


class TopKPerClass:
    """Keeps each class's top `max_detections` over a stream of images, in bounded memory.

    A detection is a float32 row of x1, y1, x2, y2, score and label.

    Attributes:
        score_thresholds: [K], the score that a later detection must exceed to be kept.
    """

    def __init__(self, num_classes: int, max_detections: int) -> None:
        self.score_thresholds = np.zeros(num_classes, np.float32)
        self._max_detections = max_detections
        self._detections = [np.empty((0, 6), np.float32)]
        self._images = [np.empty(0, np.int32)]
        self._image_count = self._num_unpruned = 0

    def add_image(self, detections: np.ndarray) -> None:
        """Add the next image's `detections` [D, 6]."""
        self._detections.append(detections)
        self._images.append(np.full(len(detections), self._image_count, np.int32))
        self._image_count += 1
        self._num_unpruned += len(detections)
        if self._num_unpruned > self._max_detections * len(self.score_thresholds) / 4:
            self._prune()

    def group_by_image(self) -> list[np.ndarray]:
        """Return the kept detections [D, 6] of each image, in the order of `add_image`."""
        self._prune()
        starts = np.searchsorted(self._images[0], np.arange(1, self._image_count))
        return np.split(self._detections[0], starts)

    def _prune(self) -> None:
        detections, images = np.concatenate(self._detections), np.concatenate(self._images)
        self._detections.clear()
        labels = detections[:, 5].astype(np.int32)
        keep = select_topk_per_group(labels, detections[:, 4], self._max_detections)
        detections, labels = detections[keep], labels[keep]
        self._detections, self._images, self._num_unpruned = [detections], [images[keep]], 0
        min_scores = np.full_like(self.score_thresholds, np.inf)
        np.minimum.at(min_scores, labels, detections[:, 4])
        is_full = np.bincount(labels, minlength=len(min_scores)) == self._max_detections
        self.score_thresholds = np.where(is_full, min_scores, self.score_thresholds)
