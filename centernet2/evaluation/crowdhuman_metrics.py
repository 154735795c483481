"""CrowdHuman's AP, log-average miss rate and Jaccard index, as xg-chu/CrowdDet computes them.

An image has D detections and G objects. Classes are matched separately and pooled into one curve.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy import count_nonzero

from centernet2.evaluation.box_arrays import BoxArrays
from centernet2.evaluation.box_ops import (
    clip_to_xyxy,
    compute_pairwise_iou,
    group_by_image,
    is_covered,
    match_greedily,
)

_IOU_THRESHOLD = 0.5
_EPSILON = 1e-6
_MISS_RATE_FPPI = np.logspace(-2, 0, 9).round(4)
_JACCARD_THRESHOLDS = np.arange(10) / 10


@dataclass
class CrowdCurve:
    """Cumulative statistics over the N evaluated detections, by descending score.

    Attributes:
        scores, recall, precision: [N].
        fppi: [N], false positives per image.
        jaccard: [10], the Jaccard index at the score thresholds 0, 0.1, ..., 0.9.
    """

    scores: np.ndarray
    recall: np.ndarray
    precision: np.ndarray
    fppi: np.ndarray
    jaccard: np.ndarray

    @property
    def average_precision(self) -> float:
        """The trapezoidal area, with no precision envelope and no point at recall 0."""
        return float(np.diff(self.recall) @ (self.precision[1:] + self.precision[:-1]) / 2)

    @property
    def miss_rate(self) -> float:
        """MR⁻², the geometric mean miss rate at nine log-spaced FPPI values from 0.01 to 1."""
        if not len(self.scores):
            return 1.0
        points = np.searchsorted(self.fppi, _MISS_RATE_FPPI).clip(max=len(self.scores) - 1)
        return float(np.prod(1 - self.recall[points]) ** (1 / len(points)))

    def compute_metrics(self, fppi: float) -> dict[str, float | None]:
        """Return AP, MR, JI and the operating point at `fppi` false positives per image.

        Thresholds are exclusive, from 0 to 1. All other values are percentages.
        """
        count = int(np.searchsorted(self.fppi, fppi, "right"))
        if count < len(self.scores):
            threshold = self.scores[count]
        else:
            threshold = np.nextafter(np.float32(self.scores[-1]), -1) if count else 1.0
        # Tied scores are all above the threshold or all below it.
        count = int((self.scores > threshold).sum())
        return {
            "AP": 100 * self.average_precision,
            "MR": 100 * self.miss_rate,
            "JI": 100 * float(self.jaccard.max()),
            "JI_threshold": float(_JACCARD_THRESHOLDS[self.jaccard.argmax()]),
            f"threshold@{fppi:g}FPPI": max(float(threshold), 0.0),
            f"recall@{fppi:g}FPPI": 100 * float(self.recall[count - 1]) if count else 0.0,
            f"precision@{fppi:g}FPPI": 100 * float(self.precision[count - 1]) if count else None,
        }


def compute_crowd_curve(objects: BoxArrays, detections: BoxArrays, sizes: np.ndarray) -> CrowdCurve:
    """Match detections at IoU 0.5, and accumulate them over all images.

    Args:
        objects: the ground truth, in which `iscrowd` marks the ignore regions.
        detections: in any order.
        sizes: [I, 2], the (height, width) to clip boxes to; 0 if unknown.

    Returns:
        The curve over the detections that are matched or outside the ignore regions.
    """
    assert objects.iscrowd is not None and detections.scores is not None
    order = (-detections.scores).argsort(kind="stable")
    scores, detections = detections.scores[order], detections[order]
    pred_boxes, gt_boxes = clip_to_xyxy(detections, sizes), clip_to_xyxy(objects, sizes)
    is_true_positive, is_counted = np.zeros((2, len(detections)), bool)
    per_image = []
    images = group_by_image(detections, len(sizes)), group_by_image(objects, len(sizes))
    for indices, gt_indices in zip(*images, strict=True):
        person_indices = gt_indices[~objects.iscrowd[gt_indices]]
        regions = gt_boxes[gt_indices[objects.iscrowd[gt_indices]]]
        iou = compute_pairwise_iou(pred_boxes[indices], gt_boxes[person_indices])
        iou *= (iou > _IOU_THRESHOLD) & (
            detections.labels[indices, None] == objects.labels[person_indices]
        )
        pred_ignored = is_covered(pred_boxes[indices], regions)
        is_true_positive[indices] = match_greedily(iou) >= 0
        is_counted[indices] = is_true_positive[indices] | ~pred_ignored
        gt_ignored = is_covered(gt_boxes[person_indices], regions)
        per_image.append(list(_compute_jaccard(iou, scores[indices], pred_ignored, gt_ignored)))

    true_positives = is_true_positive[is_counted].cumsum()
    total = np.arange(1, is_counted.sum() + 1)
    jaccard = np.ma.masked_invalid(np.reshape(per_image, (-1, len(_JACCARD_THRESHOLDS))))
    return CrowdCurve(
        scores=scores[is_counted],
        recall=true_positives / max((~objects.iscrowd).sum(), 1),
        precision=true_positives / total,
        fppi=(total - true_positives) / max(len(sizes), 1),
        jaccard=jaccard.mean(0).filled(0),
    )


def _compute_jaccard(
    iou: np.ndarray, scores: np.ndarray, pred_ignored: np.ndarray, gt_ignored: np.ndarray
) -> Iterator[float]:
    """Yield an image's Jaccard index at each threshold; NaN without detections and objects.

    Args:
        iou: [D, G], 0 where a match is not allowed.
        scores: [D], descending.
        pred_ignored, gt_ignored: boolean [D] and [G], covered by an ignore region.
    """
    from scipy.optimize import linear_sum_assignment  # Slow to import, and needed only here.

    for count in (scores > _JACCARD_THRESHOLDS[:, None]).sum(1).tolist():
        pred_indices, gt_indices = linear_sum_assignment(iou[:count], maximize=True)
        is_match = iou[pred_indices, gt_indices] > 0
        pred_indices, gt_indices = pred_indices[is_match], gt_indices[is_match]
        num_matches = len(pred_indices)
        # A box in an ignore region counts only if it is matched.
        num_pred = count_nonzero(~pred_ignored[:count]) + count_nonzero(pred_ignored[pred_indices])
        num_gt = count_nonzero(~gt_ignored) + count_nonzero(gt_ignored[gt_indices])
        union = num_pred + num_gt - num_matches
        yield num_matches / (union + _EPSILON) if num_pred or num_gt else np.nan
