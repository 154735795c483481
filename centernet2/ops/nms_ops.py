"""NMS, soft-NMS and Joint NMS. Each returns indices and scores in descending order of score.

Their loops cannot be traced, so with static shapes each is one custom operator. An export replaces
it with standard operators, and on a GPU it runs a Triton kernel that a CUDA graph can capture.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.library import custom_op
from torch.nn import functional as F

from centernet2.ops.joint_nms import joint_nms
from centernet2.ops.kernels import can_use_triton
from centernet2.ops.modes import is_static_shape_mode
from centernet2.ops.nms import MAX_COORDINATE_TRICK_BOXES, batched_nms_topk
from centernet2.ops.soft_nms import soft_nms
from centernet2.ops.static_shapes import PADDING_SCORE, filter_by_mask

NmsResult = tuple[Tensor, Tensor]

# The Triton kernels use one thread block per image. Their cost grows with the square of the
# output size, so torchvision's kernel takes over above this bound, which has not been tuned.
MAX_TRITON_OUTPUTS = 8192


def apply_nms(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor,
    iou_threshold: float,
    topk: int,
    keep_ties: bool = False,
) -> NmsResult:
    """Apply class-wise NMS to one image.

    Args:
        boxes: [B, 4], (x1, y1, x2, y2).
        scores, classes: [B].
        iou_threshold: zero or less disables suppression.
        topk: negative for no limit.
        keep_ties: also keep boxes tied with the last one. Ignored with static shapes.

    Returns:
        The kept indices [D] and their scores [D].
    """
    if is_static_shape_mode():
        return _nms_op(boxes, scores, classes, float(iou_threshold), _clamp_topk(scores, topk))
    keep = batched_nms_topk(boxes, scores, classes, iou_threshold, topk)
    keep = keep if keep_ties else keep[: _clamp_topk(scores, topk)]
    return keep, scores[keep]


def apply_nms_per_image(
    boxes: Tensor, scores: Tensor, classes: Tensor, valid: Tensor, iou_threshold: float, topk: int
) -> list[tuple[Tensor, ...]]:
    """Run `apply_nms` with `keep_ties` on each of N images, in one kernel launch on a GPU.

    Args:
        boxes: [N, B, 4], (x1, y1, x2, y2).
        scores, classes: [N, B].
        valid: boolean [N, B], the rows that are candidates.
        iou_threshold, topk: as for `apply_nms`.

    Returns:
        Per image, the kept boxes [D, 4], scores [D] and classes [D].
    """
    count = _clamp_topk(scores[0], topk)
    if is_static_shape_mode() and _uses_triton(scores, count):
        scores = scores.where(valid, PADDING_SCORE)
        keep, scores = _apply_triton_nms(boxes, scores, classes, iou_threshold, count)
        columns = boxes.take_along_dim(keep[..., None], 1), scores, classes.gather(1, keep)
        return list(zip(*columns, strict=True))
    results: list[tuple[Tensor, ...]] = []
    for columns in zip(valid, scores, boxes, classes, strict=True):  # type: ignore[assignment]
        scores, boxes, classes = filter_by_mask(*columns)
        keep, scores = apply_nms(boxes, scores, classes, iou_threshold, topk, keep_ties=True)
        results.append((boxes[keep], scores, classes[keep]))
    return results


def apply_soft_nms(
    boxes: Tensor, scores: Tensor, classes: Tensor, score_threshold: float | Tensor, topk: int
) -> NmsResult:
    """Return the kept indices [D] and their decayed scores [D]. Arguments as for `soft_nms`."""
    if is_static_shape_mode():
        if not isinstance(score_threshold, Tensor):
            score_threshold = scores.new_full((), score_threshold)
        return _soft_nms_op(boxes, scores, classes, score_threshold, _clamp_topk(scores, topk))
    return soft_nms(boxes, scores, classes, score_threshold, topk)[:2]


def apply_joint_nms(
    pairs: Tensor, scores: Tensor, classes: Tensor, iou_thresholds: list[float], topk: int
) -> NmsResult:
    """Return the indices [D] and scores [D] that `joint_nms` keeps of `pairs` [P, 2, 4]."""
    if is_static_shape_mode():
        thresholds = list(map(float, iou_thresholds))
        return _joint_nms_op(pairs, scores, classes, thresholds, _clamp_topk(scores, topk))
    keep = joint_nms(list(pairs.unbind(1)), scores, classes, iou_thresholds, topk)
    return keep, scores[keep]


def _clamp_topk(scores: Tensor, topk: int) -> int:
    return len(scores) if topk < 0 else min(topk, len(scores))


def _uses_triton(scores: Tensor, count: int) -> bool:
    return can_use_triton(scores) and 0 < count <= MAX_TRITON_OUTPUTS


def _apply_triton_nms(
    boxes: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float, count: int
) -> NmsResult:
    """`batched_nms_topk` without ties, for `boxes` [N, B, 4]."""
    from centernet2.ops.kernels import triton_nms

    if iou_threshold <= 0:
        scores, order = scores.sort(dim=1, descending=True, stable=True)
        return order[:, :count], scores[:, :count]
    # Separate the classes as on the CPU: by shifting coordinates, if there are few candidates.
    valid = scores > PADDING_SCORE
    shifts = classes * (valid.sum(1, keepdim=True) <= MAX_COORDINATE_TRICK_BOXES)
    spacing = boxes.where(valid[..., None], PADDING_SCORE).amax((1, 2), keepdim=True) + 1
    shifted = boxes.addcmul(shifts[..., None], spacing)[:, :, None]
    return triton_nms.apply_nms(shifted, scores, classes - shifts, [iou_threshold], count)


@custom_op("centernet2::nms", mutates_args=())
def _nms_op(
    boxes: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float, count: int
) -> tuple[Tensor, Tensor]:
    if _uses_triton(scores, count):
        batch = boxes[None], scores[None], classes[None]
        keep, scores = _apply_triton_nms(*batch, iou_threshold, count)
        return keep[0], scores[0]

    def suppress(*columns: Tensor) -> NmsResult:
        keep = batched_nms_topk(*columns, iou_threshold, count)  # type: ignore[call-arg, arg-type]
        return keep, columns[1][keep]

    return _apply_with_padding(suppress, boxes, scores, classes, count)


@custom_op("centernet2::soft_nms", mutates_args=())
def _soft_nms_op(
    boxes: Tensor, scores: Tensor, classes: Tensor, threshold: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    if _uses_triton(scores, count):
        from centernet2.ops.kernels import triton_nms

        return triton_nms.apply_soft_nms(boxes, scores, classes, threshold.min(), count)

    def suppress(*columns: Any) -> NmsResult:
        return soft_nms(columns[0], columns[1], columns[2], threshold, count)[:2]

    return _apply_with_padding(suppress, boxes, scores, classes, count)


@custom_op("centernet2::joint_nms", mutates_args=())
def _joint_nms_op(
    boxes: Tensor, scores: Tensor, classes: Tensor, iou_thresholds: list[float], count: int
) -> tuple[Tensor, Tensor]:
    if _uses_triton(scores, count):
        from centernet2.ops.kernels import triton_nms

        batch = boxes[None], scores[None], classes[None]
        keep, scores = triton_nms.apply_nms(*batch, iou_thresholds, count)
        return keep[0], scores[0]

    def suppress(pairs: Tensor, scores: Tensor, classes: Tensor) -> NmsResult:
        keep = joint_nms(list(pairs.unbind(1)), scores, classes, iou_thresholds, count)
        return keep, scores[keep]

    return _apply_with_padding(suppress, boxes, scores, classes, count)


def _apply_with_padding(
    suppress: Callable[..., NmsResult], boxes: Tensor, scores: Tensor, classes: Tensor, count: int
) -> NmsResult:
    """Apply `suppress` to the rows that are not padding, and truncate or pad to `count` rows."""
    (valid,) = (scores > PADDING_SCORE).nonzero(as_tuple=True)
    keep, keep_scores = suppress(boxes[valid], scores[valid], classes[valid])
    padding = 0, count - len(keep)
    return F.pad(valid[keep], padding), F.pad(keep_scores, padding, value=PADDING_SCORE)


@_nms_op.register_fake
@_soft_nms_op.register_fake
@_joint_nms_op.register_fake
def _make_fake_outputs(
    boxes: Tensor, scores: Tensor, classes: Tensor, threshold: Any, count: int
) -> NmsResult:
    return classes.new_empty(count), scores.new_empty(count)
