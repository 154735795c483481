"""Pascal VOC's mean average precision at IoU 0.5, as its development kit computes it."""

import numpy as np
from hotcoco.mask import bbox_iou

from centernet2.evaluation.box_arrays import BoxArrays
from centernet2.evaluation.coco_matching import compute_precision_envelope


def compute_voc_metrics(objects: BoxArrays, detections: BoxArrays) -> dict[str, float | None]:
    """Return the mAP in percent by VOC2007's 11-point rule and by VOC2010's area rule.

    In `objects`, `iscrowd` marks the difficult ones. Both values are None if all are difficult.
    """
    assert objects.iscrowd is not None
    per_class = [
        _compute_class_ap(objects[objects.labels == label], detections[detections.labels == label])
        for label in np.unique(objects.labels[~objects.iscrowd])
    ]
    means = (100 * np.mean(per_class, axis=0)).tolist() if per_class else [None, None]
    return dict(zip(("AP50_11pt", "AP50_area"), means, strict=True))


def _compute_class_ap(objects: BoxArrays, detections: BoxArrays) -> tuple[float, float]:
    assert objects.iscrowd is not None and detections.scores is not None
    matches = _find_best_matches(objects, detections)[(-detections.scores).argsort(kind="stable")]
    matches = matches[(matches < 0) | ~objects.iscrowd[matches]]
    # Unlike in COCO, a detection whose best match is already matched is a false positive.
    is_true_positive = np.zeros(len(matches), bool)
    is_true_positive[np.unique(matches, return_index=True)[1]] = True
    is_true_positive &= matches >= 0

    num_gt = (~objects.iscrowd).sum()
    recall = is_true_positive.cumsum() / num_gt
    envelope = compute_precision_envelope(is_true_positive)
    sampled_precision = envelope[np.searchsorted(recall, np.arange(0, 1.1, 0.1))]
    return sampled_precision.mean(), envelope[:-1][is_true_positive].sum() / num_gt


def _find_best_matches(objects: BoxArrays, detections: BoxArrays) -> np.ndarray:
    """Return the index [D] of each detection's highest-IoU object, or -1 unless over 0.5."""
    matches = np.full(len(detections), -1)
    order = detections.images.argsort()
    images = np.unique(objects.images)
    starts, ends = np.searchsorted(detections.images[order], [images, images + 1])
    # The development kit's box coordinates are inclusive.
    pred_boxes, gt_boxes = (
        arrays.boxes + np.array([0, 0, 1, 1]) for arrays in (detections, objects)
    )
    for image, start, end in zip(images, starts, ends, strict=True):
        if start < end:
            indices, gt_indices = order[start:end], np.flatnonzero(objects.images == image)
            iou = bbox_iou(pred_boxes[indices], gt_boxes[gt_indices], [False] * len(gt_indices))
            matches[indices] = np.where(iou.max(1) > 0.5, gt_indices[iou.argmax(1)], -1)
    return matches
