"""Error analysis at IoU 0.5: best-F1 thresholds, error types and the confusion matrix.

There are K classes, and an image has D detections and G objects.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from centernet2.evaluation.box_arrays import BoxArrays, Id, Rle
from centernet2.evaluation.box_ops import (
    clip_to_xyxy,
    compute_pairwise_iou,
    group_by_image,
    is_covered,
    match_greedily,
)
from centernet2.evaluation.coco_matching import compute_precision_envelope
from centernet2.evaluation.ground_truth import GroundTruth

DEFAULT_THRESHOLD = 0.5
UNMATCHED = -1
_IOU_THRESHOLD, _BACKGROUND_IOU = 0.5, 0.1
# With fewer objects, a per-class threshold would be noise.
_MIN_OBJECTS = 5
_RECALLS = np.linspace(0, 1, 51)
_NUM_WORST_IMAGES = 12


@dataclass
class ClassResult:
    """The statistics of one class.

    Attributes:
        threshold: the score threshold with the best F1.
        num_detections, true_positives: counted above `threshold`.
        curve: [51], the interpolated precision at evenly spaced recalls from 0 to 1.
    """

    num_objects: int
    threshold: float
    num_detections: int
    true_positives: int
    curve: np.ndarray


@dataclass
class ImageResult:
    """The errors of one image.

    Attributes:
        entries: for each detection and then each object, its box (x1, y1, x2, y2), label, score
            (None for an object) and error type (None if correct).
        masks: the detections' masks in compressed RLE, or nothing for a model without masks.
    """

    image_id: Id
    error_count: int
    entries: list[tuple[list[float], int, float | None, str | None]]
    masks: list[Rle]


@dataclass
class ErrorAnalysis:
    """The result of `analyze_errors`.

    Attributes:
        names, classes: the name and the statistics of each class.
        confusion: counts by (ground-truth label, predicted label); either may be `UNMATCHED`.
        errors: counts by error type.
        worst: the images with the most errors.
    """

    names: tuple[str, ...]
    classes: list[ClassResult]
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    worst: list[ImageResult] = field(default_factory=list)


def analyze_errors(ground_truth: GroundTruth, detections: BoxArrays) -> ErrorAnalysis:
    """Match `detections` to `ground_truth`, and count errors above each class's threshold."""
    objects = ground_truth.objects
    assert objects.iscrowd is not None and detections.scores is not None
    order = (-detections.scores).argsort(kind="stable")
    scores, detections = detections.scores[order], detections[order]
    labels = detections.labels
    regions = objects[objects.iscrowd]
    objects = objects[~objects.iscrowd]
    pred_boxes, gt_boxes, region_boxes = (
        clip_to_xyxy(arrays, ground_truth.sizes) for arrays in (detections, objects, regions)
    )
    images = [
        group_by_image(arrays, len(ground_truth.sizes)) for arrays in (detections, objects, regions)
    ]

    matches = np.full(len(detections), UNMATCHED)
    is_counted = ~ground_truth.not_exhaustive[detections.images, labels]
    for indices, gt_indices, region_indices in zip(*images, strict=True):
        iou = compute_pairwise_iou(pred_boxes[indices], gt_boxes[gt_indices])
        is_eligible = (iou >= _IOU_THRESHOLD) & (
            labels[indices, None] == objects.labels[gt_indices]
        )
        matches[indices] = np.append(gt_indices, UNMATCHED)[match_greedily(iou * is_eligible)]
        is_counted[indices] &= ~is_covered(pred_boxes[indices], region_boxes[region_indices])
    is_tp = matches != UNMATCHED
    is_counted |= is_tp
    object_counts = np.bincount(objects.labels, minlength=len(ground_truth.classes))
    analysis = ErrorAnalysis(
        ground_truth.classes.names,
        _compute_class_results(
            scores[is_counted], labels[is_counted], is_tp[is_counted], object_counts
        ),
    )

    thresholds = np.array([result.threshold for result in analysis.classes])
    is_reported = is_counted & (scores > thresholds[labels])
    for index, (indices, gt_indices, _) in enumerate(zip(*images, strict=True)):
        indices = indices[is_reported[indices]]
        is_matched = np.isin(gt_indices, matches[indices])
        iou = compute_pairwise_iou(pred_boxes[indices], gt_boxes[gt_indices])
        error_types = _count_errors(
            analysis, iou, labels[indices], is_tp[indices], objects.labels[gt_indices], is_matched
        )
        boxes = np.concatenate([pred_boxes[indices], gt_boxes[gt_indices]]).tolist()
        entry_labels = np.concatenate([labels[indices], objects.labels[gt_indices]]).tolist()
        entries = zip(
            boxes,
            entry_labels,
            [*scores[indices], *[None] * len(gt_indices)],
            error_types,
            strict=True,
        )
        masks = [] if detections.masks is None else detections[indices].get_rles(ground_truth.sizes)
        error_count = sum(map(bool, error_types))
        analysis.worst.append(
            ImageResult(ground_truth.image_ids[index], error_count, list(entries), masks)
        )
        analysis.worst.sort(key=lambda image: -image.error_count)
        analysis.worst = [
            image for image in analysis.worst[:_NUM_WORST_IMAGES] if image.error_count
        ]
    return analysis


def _compute_class_results(
    scores: np.ndarray, labels: np.ndarray, is_tp: np.ndarray, object_counts: np.ndarray
) -> list[ClassResult]:
    """`scores` are descending, and `object_counts` [K] has the objects per class."""
    pooled_threshold = (
        find_best_threshold(scores, is_tp, int(object_counts.sum()))
        if is_tp.any()
        else DEFAULT_THRESHOLD
    )
    order, results = labels.argsort(kind="stable"), []
    groups = np.split(order, np.searchsorted(labels[order], np.arange(1, len(object_counts))))
    for indices, num_objects in zip(groups, object_counts.tolist(), strict=True):
        class_scores, class_is_tp = scores[indices], is_tp[indices]
        has_enough_objects = num_objects >= _MIN_OBJECTS and class_is_tp.any()
        threshold = (
            find_best_threshold(class_scores, class_is_tp, num_objects)
            if has_enough_objects
            else pooled_threshold
        )
        envelope = compute_precision_envelope(class_is_tp)
        curve = envelope[np.searchsorted(class_is_tp.cumsum() / max(num_objects, 1), _RECALLS)]
        above_threshold = class_scores > threshold
        results.append(
            ClassResult(
                num_objects,
                threshold,
                int(above_threshold.sum()),
                int(class_is_tp[above_threshold].sum()),
                curve,
            )
        )
    return results


def find_best_threshold(scores: np.ndarray, is_tp: np.ndarray, num_objects: int) -> float:
    """Return the midpoint between the score with the best F1 and the next lower score.

    Args:
        scores: [D], descending.
        is_tp: boolean [D], the true positives.
        num_objects: the number of ground-truth objects.
    """
    next_scores = np.append(scores[1:], 0)
    f1 = 2 * is_tp.cumsum() / (num_objects + np.arange(1, len(is_tp) + 1))
    best = np.where(next_scores < scores, f1, -1).argmax()
    return float(np.clip((scores[best] + next_scores[best]) / 2, 0, 1))


def _count_errors(
    analysis: ErrorAnalysis,
    iou: np.ndarray,
    labels: np.ndarray,
    is_tp: np.ndarray,
    gt_labels: np.ndarray,
    is_matched: np.ndarray,
) -> list[str | None]:
    """Add an image's errors to `analysis`. Return the D detections' types, then the G objects'."""
    is_same_class = labels[:, None] == gt_labels
    same_class_iou, other_class_iou = (
        (iou * mask).max(1, initial=0) for mask in (is_same_class, ~is_same_class)
    )
    conditions = [
        is_tp,
        same_class_iou >= _IOU_THRESHOLD,
        other_class_iou >= _IOU_THRESHOLD,
        np.maximum(same_class_iou, other_class_iou) >= _BACKGROUND_IOU,
    ]
    error_types = np.select(
        conditions, ["", "Duplicate", "Wrong class", "Misplaced box"], "Background"
    )

    is_confusable = (iou >= _IOU_THRESHOLD) & ~is_same_class & ~is_tp[:, None] & ~is_matched
    confused_with = match_greedily(iou * is_confusable)
    matched_labels = np.where(is_tp, labels, np.append(gt_labels, UNMATCHED)[confused_with])
    is_missed = ~is_matched & ~np.isin(np.arange(len(gt_labels)), confused_with)
    analysis.confusion.update(zip(matched_labels.tolist(), labels.tolist(), strict=True))
    analysis.confusion.update((label, UNMATCHED) for label in gt_labels[is_missed].tolist())
    errors = [
        error_type or None
        for error_type in (*error_types.tolist(), *np.where(is_missed, "Missed", "").tolist())
    ]
    analysis.errors.update(filter(None, errors))
    return errors
