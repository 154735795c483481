"""COCO's and LVIS's AP and AR metrics, and the false-discovery rates."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from centernet2.evaluation.box_arrays import BoxArrays
from centernet2.evaluation.coco_matching import (
    AREA_RANGES,
    IOU_THRESHOLDS,
    LOW_IOU_THRESHOLDS,
    ClassStatistics,
    match_coco,
)
from centernet2.evaluation.ground_truth import GroundTruth
from centernet2.evaluation.limits import DetectionLimits

Metrics = dict[str, float | None]
Matcher = Callable[[GroundTruth, BoxArrays, BoxArrays, list[int]], ClassStatistics]

# Classes are evaluated independently, so chunks of classes bound the memory.
DETECTION_CHUNK_SIZE = 100_000
_NO_LIMIT = 2**31


def compute_ap_metrics(
    matcher: Matcher,
    ground_truth: GroundTruth,
    objects: BoxArrays,
    detections: BoxArrays,
    limits: DetectionLimits,
) -> Metrics:
    """Compute AP and AR, overall and by IoU threshold, size, frequency group and class.

    Args:
        matcher: `match_coco` or `match_boundaries`.
        ground_truth: supplies the classes and the protocol.
        objects, detections: of all classes, with `masks` for mask metrics.
        limits: only `per_image_and_class` is applied here; `load_results` applies the others.

    Returns:
        Percentages by metric name; None where there is no ground truth.
    """
    precision, recall = _compute_class_statistics(
        matcher, ground_truth, objects, detections, limits
    )
    return {
        name: _compute_mean_percent(values)
        for name, values in _slice_by_metric(ground_truth, limits, precision, recall)
    }


def compute_false_discovery_rates(
    ground_truth: GroundTruth, objects: BoxArrays, detections: BoxArrays, limits: DetectionLimits
) -> Metrics:
    """Compute 100 - AP at IoU 0.05 to 0.5, which tolerates poor localization.

    The arguments and the result are as in `compute_ap_metrics`.
    """
    low_iou_matcher = partial(match_coco, iou_thresholds=LOW_IOU_THRESHOLDS)
    precision, _ = _compute_class_statistics(
        low_iou_matcher, ground_truth, objects, detections, limits
    )
    rates = np.where(precision < 0, -1, (1 - precision).clip(min=0))
    slices = {"FD": rates[..., 0], "FD5": rates[:, 0, 0], "FD25": rates[:, 4, 0]}
    slices |= {"FD50": rates[:, 9, 0]}
    slices |= {f"FD{size}": rates[..., index] for index, size in enumerate("sml", 1)}
    return {name: _compute_mean_percent(values) for name, values in slices.items()}


def _compute_mean_percent(values: np.ndarray) -> float | None:
    """Average the non-negative `values`. A negative one marks missing ground truth."""
    return 100 * float(values[values >= 0].mean()) if (values >= 0).any() else None


def _compute_class_statistics(
    matcher: Matcher,
    ground_truth: GroundTruth,
    objects: BoxArrays,
    detections: BoxArrays,
    limits: DetectionLimits,
) -> ClassStatistics:
    if ground_truth.is_lvis:
        # The lvis package drops zero areas, which pycocotools counts as errors.
        objects, detections = objects[objects.areas > 0], detections[detections.areas > 0]
    max_count = limits.per_image_and_class
    max_detections = [1, 10, max_count] if max_count else [_NO_LIMIT]
    shape = len(ground_truth.classes), len(IOU_THRESHOLDS), len(AREA_RANGES)
    precision, recall = np.full(shape, -1.0), np.full((*shape, len(max_detections)), -1.0)
    for labels in _split_labels_into_chunks(objects, detections):
        chunk_objects, chunk_detections = (
            arrays[np.isin(arrays.labels, labels)] for arrays in (objects, detections)
        )
        precision[labels], recall[labels] = matcher(
            ground_truth, chunk_objects, chunk_detections, max_detections
        )
    return ClassStatistics(precision, recall)


def _split_labels_into_chunks(objects: BoxArrays, detections: BoxArrays) -> list[np.ndarray]:
    labels = np.unique(objects.labels)
    if not len(labels):
        return []
    cumulative_counts = np.bincount(detections.labels, minlength=labels[-1] + 1)[labels].cumsum()
    return np.split(labels, 1 + np.flatnonzero(np.diff(cumulative_counts // DETECTION_CHUNK_SIZE)))


def _slice_by_metric(
    ground_truth: GroundTruth, limits: DetectionLimits, precision: np.ndarray, recall: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each metric's pycocotools or lvis name, and the values that it averages."""
    sizes = list(enumerate("sml", 1))
    yield "AP", precision[..., 0]
    yield "AP50", precision[:, 0, 0]
    yield "AP75", precision[:, 5, 0]
    yield from ((f"AP{size}", precision[..., index]) for index, size in sizes)
    if any(ground_truth.frequencies):
        yield from ((f"AP{key}", precision[ground_truth.frequencies == key, :, 0]) for key in "rcf")
    suffix = f"@{limits.per_image}" if limits.per_image else ""
    max_detections = [1, 10, limits.per_image_and_class] if limits.per_image_and_class else [suffix]
    yield from (
        (f"AR{max_count}", recall[..., 0, index]) for index, max_count in enumerate(max_detections)
    )
    yield from ((f"AR{size}{suffix}", recall[..., index, -1]) for index, size in sizes)
    names = np.array(ground_truth.classes.names)
    for name in ground_truth.classes.names:
        yield f"AP-{name}", precision[names == name, :, 0]
