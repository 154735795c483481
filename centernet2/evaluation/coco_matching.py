"""COCO's matching and accumulation for boxes and masks, computed by hotcoco."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from hotcoco import COCO, COCOeval

from centernet2.evaluation.box_arrays import BoxArrays
from centernet2.evaluation.ground_truth import GroundTruth

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
LOW_IOU_THRESHOLDS = np.linspace(0.05, 0.5, 10)
AREA_RANGES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])


class ClassStatistics(NamedTuple):
    """Indexed by class, IoU threshold and area range; negative where there is no ground truth.

    Attributes:
        precision: [K, 10, 4], averaged over 101 recall levels.
        recall: [K, 10, 4, L], for each of L limits on the detections per image and class.
    """

    precision: np.ndarray
    recall: np.ndarray


def match_coco(
    ground_truth: GroundTruth,
    objects: BoxArrays,
    detections: BoxArrays,
    max_detections: list[int],
    iou_thresholds: np.ndarray = IOU_THRESHOLDS,
) -> ClassStatistics:
    """Evaluate the classes in `objects`, by mask IoU if `objects` has masks and else by box IoU.

    Args:
        ground_truth: supplies the image sizes and the federated labels.
        objects, detections: of the classes to evaluate.
        max_detections: L ascending limits per image and class. Precision uses the last.
        iou_thresholds: [10].

    Returns:
        The statistics of the K classes in `objects`, by ascending label.
    """
    assert detections.scores is not None
    use_masks = objects.masks is not None
    coco_gt = COCO.from_arrays(
        _build_image_dicts(ground_truth, objects, detections),
        [{"id": label, "name": str(label)} for label in np.unique(objects.labels).tolist()],
        objects.images,
        objects.labels,
        objects.boxes,
        area=objects.areas,
        iscrowd=objects.iscrowd,
        segmentation=list(objects.get_rles(ground_truth.sizes)) if use_masks else None,
    )
    coco_dt = coco_gt.load_res(
        np.column_stack(
            [detections.images, detections.boxes, detections.scores, detections.labels]
        ),
        segmentation=list(detections.get_rles(ground_truth.sizes)) if use_masks else None,
    )
    if use_masks:
        coco_dt.update_anns(ids=np.arange(1, len(detections) + 1), area=detections.areas)
    coco_eval = COCOeval(
        coco_gt,
        coco_dt.cap_detections_per_image(None),
        "segm" if use_masks else "bbox",
        lvis_style=True,
    )
    coco_eval.params.max_dets = max_detections
    coco_eval.params.iou_thrs = iou_thresholds.tolist()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # hotcoco warns about non-standard limits.
        coco_eval.evaluate()
        coco_eval.accumulate()
    curves = coco_eval.eval
    assert curves is not None
    return ClassStatistics(
        curves["precision"][..., -1].mean(1).swapaxes(0, 1), curves["recall"].swapaxes(0, 1)
    )


def _build_image_dicts(
    ground_truth: GroundTruth, objects: BoxArrays, detections: BoxArrays
) -> list[dict[str, Any]]:
    """List each detected class as a negative, so that the LVIS mode drops no detection."""
    images: dict[int, dict[str, Any]] = {
        index: {
            "id": index,
            "height": ground_truth.sizes[index, 0].item(),
            "width": ground_truth.sizes[index, 1].item(),
            "neg_category_ids": [],
            "not_exhaustive_category_ids": [],
        }
        for index in np.union1d(objects.images, detections.images).tolist()
    }
    pairs = np.unique(
        np.ravel_multi_index(
            (detections.images, detections.labels), ground_truth.is_evaluated.shape
        )
    )
    for key, selected_pairs in (
        ("neg_category_ids", pairs),
        ("not_exhaustive_category_ids", pairs[ground_truth.not_exhaustive.flat[pairs]]),
    ):
        for index, label in np.transpose(
            np.divmod(selected_pairs, len(ground_truth.classes))
        ).tolist():
            images[index][key].append(label)
    return list(images.values())


def compute_precision_envelope(is_true_positive: np.ndarray) -> np.ndarray:
    """Return the maximum precision from each of D ranked detections on, and a final 0: [D + 1]."""
    precision = is_true_positive.cumsum() / np.arange(1, len(is_true_positive) + 1)
    return np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
