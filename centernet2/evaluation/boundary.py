"""Boundary AP (Cheng et al., 2021). hotcoco accepts no custom IoU, so matching is done here.

A match requires the minimum of mask IoU and boundary IoU to reach the threshold, so boundaries are
extracted only for the pairs whose mask IoU reaches it.
"""

import math
from collections.abc import Iterator

import cv2
import numpy as np
from hotcoco import mask as mask_utils
from hotcoco.metrics import average_precision

from centernet2.evaluation.box_arrays import BoxArrays, Rle
from centernet2.evaluation.coco_matching import AREA_RANGES, IOU_THRESHOLDS, ClassStatistics
from centernet2.evaluation.ground_truth import GroundTruth

_DILATION_RATIO = 0.02
_GRID_SHAPE = len(IOU_THRESHOLDS), len(AREA_RANGES)


def extract_boundary(mask: Rle) -> Rle:
    """Return the pixels of `mask` within 2% of the image diagonal from its contour, as RLE."""
    dilation = max(1, round(_DILATION_RATIO * math.hypot(*mask["size"])))
    pixels = np.array(mask_utils.decode(mask), order="F")
    x, y, box_width, box_height = mask_utils.to_bbox(mask).astype(int)
    # Transposed, the column-major array has the layout that OpenCV works on.
    window = pixels.T[x : x + box_width, y : y + box_height]
    kernel = np.ones((2 * dilation + 1,) * 2, np.uint8)
    window[cv2.erode(window, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=0) > 0] = 0
    return mask_utils.encode(pixels)


def match_boundaries(
    ground_truth: GroundTruth, objects: BoxArrays, detections: BoxArrays, max_detections: list[int]
) -> ClassStatistics:
    """As `match_coco` for masks, but with the minimum of mask IoU and boundary IoU."""
    per_class = [
        _evaluate_class(
            ground_truth,
            objects[objects.labels == label],
            detections[detections.labels == label],
            max_detections,
        )
        for label in np.unique(objects.labels)
    ]
    return ClassStatistics(*map(np.stack, zip(*per_class, strict=True)))


def _evaluate_class(
    ground_truth: GroundTruth, objects: BoxArrays, detections: BoxArrays, max_detections: list[int]
) -> ClassStatistics:
    assert detections.scores is not None and objects.iscrowd is not None
    detections = detections[np.lexsort((-detections.scores, detections.images))]
    ranks = np.arange(len(detections)) - np.searchsorted(detections.images, detections.images)
    detections, ranks = detections[ranks < max_detections[-1]], ranks[ranks < max_detections[-1]]
    assert detections.scores is not None
    is_counted = _is_in_area_range(objects.areas) & ~objects.iscrowd[:, None]

    is_true_positive = np.zeros((len(detections), *_GRID_SHAPE), bool)
    not_exhaustive = ground_truth.not_exhaustive[detections.images, detections.labels]
    ignore_if_unmatched = ~_is_in_area_range(detections.areas) | not_exhaustive[:, None]
    ignored = is_true_positive | ignore_if_unmatched[:, None]
    for image in np.intersect1d(objects.images, detections.images):
        rows = np.arange(*np.searchsorted(detections.images, [image, image + 1]))
        in_image = objects.images == image
        iou = _compute_iou(ground_truth, objects[in_image], detections[rows])
        for row, matches_counted, matches_any in _match_greedily(
            iou, is_counted[in_image], objects.iscrowd[in_image]
        ):
            is_true_positive[rows[row]] = matches_counted
            ignored[rows[row]] = ~matches_counted & (matches_any | ignored[rows[row]])

    precision = np.full(_GRID_SHAPE, -1.0)
    recall = np.full((*_GRID_SHAPE, len(max_detections)), -1.0)
    for iou_index, area in np.ndindex(*_GRID_SHAPE):
        if count := int(is_counted[:, area].sum()):
            true_positives = is_true_positive[:, iou_index, area].copy()
            is_ignored = ignored[:, iou_index, area].copy()
            precision[iou_index, area] = average_precision(
                detections.scores, true_positives, count, is_ignored
            )
            recall[iou_index, area] = [
                true_positives[ranks < max_count].sum() / count for max_count in max_detections
            ]
    return ClassStatistics(precision, recall)


def _is_in_area_range(areas: np.ndarray) -> np.ndarray:
    """Return a boolean mask [D, area ranges]."""
    return (areas[:, None] >= AREA_RANGES[:, 0]) & (areas[:, None] <= AREA_RANGES[:, 1])


def _compute_iou(
    ground_truth: GroundTruth, objects: BoxArrays, detections: BoxArrays
) -> np.ndarray:
    """Return [D, G], exact where it reaches the lowest threshold. Crowds use mask IoU alone."""
    assert objects.iscrowd is not None
    pred_masks = detections.get_rles(ground_truth.sizes)
    gt_masks = objects.get_rles(ground_truth.sizes)
    iou = mask_utils.iou(pred_masks, gt_masks, objects.iscrowd)
    is_candidate = (iou >= IOU_THRESHOLDS[0]) & ~objects.iscrowd
    rows, columns = np.flatnonzero(is_candidate.any(1)), np.flatnonzero(is_candidate.any(0))
    if len(rows):
        boundary_iou = mask_utils.iou(
            [extract_boundary(pred_masks[row]) for row in rows],
            [extract_boundary(gt_masks[column]) for column in columns],
            [False] * len(columns),
        )
        block = np.ix_(rows, columns)
        iou[block] = np.minimum(iou[block], boundary_iou)
    return iou


def _match_greedily(
    iou: np.ndarray, is_counted: np.ndarray, iscrowd: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """COCO's greedy matching in one image, for all IoU thresholds and area ranges at once.

    Args:
        iou: [D, G], with detections by descending score.
        is_counted: boolean [G, area ranges], the objects that are not ignored.
        iscrowd: boolean [G].

    Yields:
        A detection's index, and two boolean [thresholds, area ranges] arrays: whether it matched a
        counted object, and whether it matched any object.
    """
    is_unmatched = np.ones((len(iscrowd), *_GRID_SHAPE), bool)
    for row in np.flatnonzero((iou >= IOU_THRESHOLDS[0]).any(1)).tolist():
        # Ascending priority: on equal IoU, the reference evaluators match the later object.
        order = iou[row].argsort(kind="stable")
        is_eligible = is_unmatched[order] & (iou[row, order, None, None] >= IOU_THRESHOLDS[:, None])
        priority = np.arange(1, len(order) + 1)[:, None] + len(order) * is_counted[order]
        best = order[(is_eligible * priority[:, None]).argmax(0)]
        matched = is_eligible.any(0)
        iou_indices, areas = np.nonzero(matched & ~iscrowd[best])
        is_unmatched[best[iou_indices, areas], iou_indices, areas] = False
        yield row, matched & is_counted[best, np.arange(_GRID_SHAPE[1])], matched
