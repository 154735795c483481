"""Postprocessing of detections that all meta-architectures share: NMS and rescaling."""

import torch
from detectron2.modeling import detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import Tensor

from centernet2.ops.nms_ops import apply_joint_nms, apply_nms, apply_soft_nms


def suppress_detections(
    instances: Instances,
    iou_threshold: float,
    max_detections: int,
    soft_nms_threshold: float | Tensor | None = None,
    head_iou_threshold: float | None = None,
) -> Instances:
    """Apply per-class NMS to one image's detections.

    Args:
        instances: with `pred_boxes`, `scores` and `pred_classes`. It may have padding rows.
        iou_threshold: the IoU above which a box is suppressed.
        max_detections: negative for no limit.
        soft_nms_threshold: if given, use soft-NMS with this minimum score: one, or [K].
        head_iou_threshold: if given, use Joint NMS with this IoU threshold for `pred_head_boxes`.

    Returns:
        The remaining detections, by descending score.
    """
    boxes, scores, classes = instances.pred_boxes.tensor, instances.scores, instances.pred_classes
    if head_iou_threshold is not None:
        box_pairs = torch.stack([boxes, instances.pred_head_boxes.tensor], dim=1)
        keep, scores = apply_joint_nms(
            box_pairs, scores, classes, [iou_threshold, head_iou_threshold], max_detections
        )
    elif soft_nms_threshold is not None:
        keep, scores = apply_soft_nms(boxes, scores, classes, soft_nms_threshold, max_detections)
    else:
        keep, scores = apply_nms(boxes, scores, classes, iou_threshold, max_detections)
    instances = instances[keep]
    instances.scores = scores
    return instances


def rescale_detections(instances: Instances, height: int, width: int) -> Instances:
    """Return `instances` rescaled to an image of `height` x `width` pixels.

    Boxes are clipped and empty ones are removed, unless `instances` has `pred_head_boxes`.
    """
    if not instances.has("pred_head_boxes"):
        return detector_postprocess(instances, height, width)
    # `detector_postprocess` would clip the amodal body boxes, and not scale the head boxes.
    result = Instances((height, width), **instances.get_fields())
    for boxes in result.get_fields().values():
        if isinstance(boxes, Boxes):
            boxes.scale(width / instances.image_size[1], height / instances.image_size[0])
    return result


def postprocess_detections(
    results: list[Instances], batched_inputs: list[dict]
) -> list[dict[str, Instances]]:
    """Return {"instances": ...} per image, rescaled to its input's "height" and "width", if any."""
    outputs = []
    for instances, item in zip(results, batched_inputs, strict=True):
        height, width = instances.image_size
        output_size = item.get("height", height), item.get("width", width)
        outputs.append({"instances": rescale_detections(instances, *output_size)})
    return outputs
