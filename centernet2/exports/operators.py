"""Translations into standard ONNX of the operators that PyTorch's exporter cannot convert.

The three NMS translations take the arguments of their `torch.ops.centernet2` operators: B boxes,
scores [B] and classes [B]. They return indices [count] and scores [count] by descending score,
padded with index 0 and the score `PADDING_SCORE`.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from onnxscript import FLOAT, INT64, script
from onnxscript import opset18 as op

from centernet2.ops.nms import MAX_COORDINATE_TRICK_BOXES
from centernet2.ops.soft_nms import MIN_SOFT_NMS_SCORE, SIGMA
from centernet2.ops.static_shapes import PADDING_SCORE

OPSET = 19  # The first with DeformConv.
# Some runtimes saturate infinite constants, so padding is identified by this bound.
_MIN_VALID_SCORE = -1e30

# Tensors of any rank. The bare types would denote scalars.
Floats: TypeAlias = FLOAT[...]  # type: ignore[type-arg, valid-type]
Integers: TypeAlias = INT64[...]  # type: ignore[type-arg, valid-type]


def translate_nms(
    boxes: Floats, scores: Floats, classes: Integers, iou_threshold: float, count: int
) -> tuple[Integers, Floats]:
    """Class-wise NMS of `boxes` [B, 4]. An `iou_threshold` of 0 or less suppresses nothing."""
    if iou_threshold <= 0:
        top_scores, keep = op.TopK(scores, [count])
        return keep, top_scores
    is_valid = op.Unsqueeze(op.Greater(scores, _MIN_VALID_SCORE), [1])
    boxes = op.Where(is_valid, boxes, 0.0)
    labels = op.Cast(op.Unsqueeze(classes, [1]), to=FLOAT.dtype)
    max_coordinate = op.Add(op.ReduceMax(boxes, keepdims=0), 1.0)
    # Boxes are offset by class: along the diagonal for few boxes, as in torchvision, and otherwise
    # on a square grid, where float32 remains precise enough for a thousand classes.
    num_columns = op.Ceil(op.Sqrt(op.Add(op.ReduceMax(labels, keepdims=0), 1.0)))
    row = op.Floor(op.Div(op.Add(labels, 0.5), num_columns))
    column = op.Sub(labels, op.Mul(row, num_columns))
    span = op.Sub(max_coordinate, op.ReduceMin(boxes, keepdims=0))
    num_valid = op.ReduceSum(op.Cast(is_valid, to=FLOAT.dtype), keepdims=0)
    offsets = op.Where(
        op.Greater(num_valid, float(MAX_COORDINATE_TRICK_BOXES)),
        op.Mul(op.Concat(column, row, column, row, axis=1), span),
        op.Mul(labels, max_coordinate),
    )
    selected = op.NonMaxSuppression(
        op.Unsqueeze(op.Add(boxes, offsets), [0]),
        op.Unsqueeze(scores, [0, 1]),
        [count],
        [iou_threshold],
        [_MIN_VALID_SCORE],
    )
    keep = op.Gather(selected, 2, axis=1)
    return _pad(keep, 0, count), _pad(op.Gather(scores, keep), PADDING_SCORE, count)


def translate_soft_nms(
    boxes: Floats, scores: Floats, classes: Integers, score_threshold: Floats, count: int
) -> tuple[Integers, Floats]:
    """Gaussian soft-NMS of `boxes` [B, 4], down to the minimum of `score_threshold`."""
    score_threshold = op.ReduceMin(op.Cast(score_threshold, to=FLOAT.dtype), keepdims=0)
    # As in the reference implementation, width and height include the last pixel.
    boxes = op.Unsqueeze(op.Add(boxes, [0.0, 0.0, 1.0, 1.0]), [1])
    return _apply_greedy_nms(boxes, scores, classes, score_threshold, 1 / SIGMA, [2.0], count)


def translate_joint_nms(
    boxes: Floats, scores: Floats, classes: Integers, iou_thresholds: Sequence[float], count: int
) -> tuple[Integers, Floats]:
    """Joint NMS of head-body pairs `boxes` [B, 2, 4], with an IoU threshold for each of the two."""
    score_threshold = op.Constant(value_float=_MIN_VALID_SCORE)
    return _apply_greedy_nms(boxes, scores, classes, score_threshold, 0.0, iou_thresholds, count)


def translate_cummax(self: Floats, dim: int) -> tuple[Floats, Integers]:
    """`aten.cummax` with a placeholder for the indices, which corner pooling does not read."""
    length = op.Squeeze(op.Shape(self, start=dim, end=dim + 1))
    indices = op.Range(0, length, 1)
    return _scan_maximum(self, indices, axis=dim), indices


def translate_remainder(self: Integers, other: Integers) -> Integers:
    """`aten.remainder`. The built-in translation rejects a symbolic divisor, such as a width."""
    return op.Mod(self, other)


def _pad(values: Any, fill_value: float, length: int) -> Any:
    """Pad the 1-D `values` to a static `length`."""
    padded = op.Concat(values, op.Expand(fill_value, [length]), axis=0)
    return op.Reshape(op.Slice(padded, [0], [length]), [length])


def _apply_greedy_nms(
    boxes: Floats,
    scores: Floats,
    classes: Integers,
    score_threshold: Floats,
    decay_rate: float,
    iou_thresholds: Sequence[float],
    count: int,
) -> tuple[Integers, Floats]:
    """Run `_run_nms_loop` on the boxes above `score_threshold`, or on box 0 if there are none."""
    indices = op.Squeeze(op.NonZero(op.Greater(scores, score_threshold)), [0])
    with_fallback = op.Concat(indices, op.Constant(value_ints=[0]), axis=0)
    indices = op.Slice(with_fallback, [0], op.Max(op.Shape(indices), op.Constant(value_ints=[1])))
    keep, keep_scores = _run_nms_loop(
        *(op.Gather(tensor, indices) for tensor in (boxes, scores, classes)),
        score_threshold,
        op.Constant(value_float=decay_rate),
        op.Constant(value_floats=list(iou_thresholds)),
        op.Constant(value_int=count),
    )
    return op.Reshape(op.Gather(indices, keep), [count]), op.Reshape(keep_scores, [count])


@script()
def _run_nms_loop(
    boxes: Floats,
    scores: Floats,
    classes: Integers,
    score_threshold: Floats,
    decay_rate: Floats,
    iou_thresholds: Floats,
    count: Integers,
) -> tuple[Integers, Floats]:
    """Soft-NMS and Joint NMS as one loop, for B detections of P `boxes` each, [B, P, 4].

    Each selected detection multiplies the scores of its class by exp(-decay_rate * IoU²), and
    suppresses the detections of its class whose IoU with it exceeds any of `iou_thresholds` [P].
    """
    top_left, bottom_right = op.Split(boxes, axis=2, num_outputs=2)
    areas = op.ReduceProd(bottom_right - top_left, [2], keepdims=0)
    indices = op.Range(0, op.Size(scores), 1)
    # The outputs are preallocated, because TensorRT requires loop-invariant shapes.
    slots = op.Range(0, count, 1)
    keep = slots * 0
    keep_scores = op.Expand(op.Constant(value_float=PADDING_SCORE), op.Shape(slots))
    min_score = op.Where(
        decay_rate > 0.0, op.Min(score_threshold, MIN_SOFT_NMS_SCORE), score_threshold
    )
    for step in range(count):
        score, best = op.TopK(scores, [1])
        is_output = op.And(slots == step, score > score_threshold)
        keep = op.Where(is_output, best, keep)
        keep_scores = op.Where(is_output, score, keep_scores)
        low = op.Max(top_left, op.Gather(top_left, best))
        high = op.Min(bottom_right, op.Gather(bottom_right, best))
        intersection = op.ReduceProd(op.Relu(high - low), [2], keepdims=0)
        iou = intersection / op.Max(areas + op.Gather(areas, best) - intersection, 1e-12)
        decayed = scores * op.Exp(-decay_rate * op.ReduceSum(iou * iou, [1], keepdims=0))
        exceeds_iou = op.ReduceMax(iou - iou_thresholds, [1], keepdims=0) > 0.0
        is_removed = op.Or(exceeds_iou, op.Or(indices == best, decayed < min_score))
        decayed = op.Where(is_removed, PADDING_SCORE, decayed)
        scores = op.Where(classes == op.Gather(classes, best), decayed, scores)
        is_done = op.ReduceMax(scores, keepdims=0) <= score_threshold
        if is_done:
            break
    return keep, keep_scores


@script()
def _scan_maximum(features: Floats, indices: Integers, axis: int) -> Floats:
    """Cumulative maximum along `axis`. Each iteration doubles the window that it covers."""
    window = op.Constant(value_int=1)
    for _step in range(32):
        features = op.Max(features, op.Gather(features, op.Max(indices - window, 0), axis=axis))
        window = window * 2
        is_done = window >= op.Size(indices)
        if is_done:
            break
    return features


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.centernet2.nms.default: translate_nms,
    torch.ops.centernet2.soft_nms.default: translate_soft_nms,
    torch.ops.centernet2.joint_nms.default: translate_joint_nms,
    torch.ops.aten.cummax.default: translate_cummax,
    torch.ops.aten.remainder.Scalar: translate_remainder,
}
