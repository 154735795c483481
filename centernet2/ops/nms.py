"""Non-maximum suppression (NMS) that stops as soon as enough boxes are kept."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.ops import nms

from centernet2.ops.static_shapes import filter_entries_by_mask

# Up to this many boxes torchvision separates classes by shifting coordinates, which lets boxes with
# negative ones suppress other classes. Official detections depend on that.
MAX_COORDINATE_TRICK_BOXES = 1000
_MIN_PREFIX_LENGTH = 384
# Boxes per call of the quadratic kernel, unless a single class has more.
_CPU_BLOCK_SIZE, _GPU_BLOCK_SIZE = 384, 16384


def batched_nms_topk(
    boxes: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float, topk: int
) -> Tensor:
    """Apply class-wise NMS, and keep the `topk` best boxes plus any tied with the last.

    Args:
        boxes: [B, 4], (x1, y1, x2, y2).
        scores, classes: [B].
        iou_threshold: zero or less disables suppression.
        topk: negative for no limit.

    Returns:
        Indices into `boxes`, in descending order of score.
    """

    spacing = boxes.float().max() + 1 if 0 < len(boxes) <= MAX_COORDINATE_TRICK_BOXES else None

    def suppress(indices: Tensor) -> Tensor:
        if iou_threshold <= 0:
            return indices
        prefix = boxes[indices].float(), classes[indices]
        return indices[_suppress_by_class(*prefix, iou_threshold, spacing)]

    return apply_greedy_topk(scores, topk, suppress)


def apply_greedy_topk(scores: Tensor, topk: int, suppress: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a greedy suppression rule to growing prefixes of the boxes, sorted by score.

    Only higher-scoring boxes can suppress a box, so NMS of a prefix gives a prefix of the full
    result, at a fraction of its quadratic cost.

    Args:
        scores: [B].
        topk: as for `batched_nms_topk`.
        suppress: takes indices in descending order of score, and returns those that it keeps.

    Returns:
        The kept indices, in descending order of score.
    """
    sorted_scores, order = scores.sort(descending=True, stable=True)
    topk = len(order) if topk < 0 else topk
    if topk == 0 or not len(order):
        return order[:0]
    length = max(_MIN_PREFIX_LENGTH, topk + topk // 4)
    while True:
        keep, is_complete = suppress(order[:length]), length >= len(order)
        if is_complete and len(keep) <= topk:
            return keep
        if len(keep) >= topk:
            # A single host-device sync reads the scores from the cutoff on, and the next box's.
            tail = torch.cat(
                [scores[keep[topk - 1 :]], sorted_scores[length : length + 1]]
            ).tolist()
            if is_complete or tail.pop() < tail[0]:
                return keep[: topk - 1 + tail.count(tail[0])]
        length *= 2


def _suppress_by_class(
    boxes: Tensor, classes: Tensor, iou_threshold: float, spacing: Tensor | None
) -> Tensor:
    """Return the ascending indices that class-wise NMS keeps of `boxes`, sorted by score.

    Each class is shifted to a disjoint coordinate range, so one call handles a block of classes.
    With a `spacing`, the shift is torchvision's multiple of it, in float32.
    """
    scores = torch.arange(len(boxes), 0, -1, device=boxes.device)
    if spacing is not None:
        return nms(boxes + classes[:, None] * spacing, scores.float(), iou_threshold)
    if not (boxes.is_cpu or boxes.is_cuda):  # MPS has no float64.
        return _suppress_by_class(boxes.cpu(), classes.cpu(), iou_threshold, None).to(boxes.device)
    # Float32 would round the shifted boxes of the thousandth class to an eighth of a pixel.
    scores, (min_coordinate, max_coordinate) = scores.double(), boxes.aminmax()
    shifted = boxes + classes[:, None] * (max_coordinate - min_coordinate + 1).double()
    return apply_by_class_blocks(
        classes, lambda indices: nms(shifted[indices], scores[indices], iou_threshold)
    )


def apply_by_class_blocks(classes: Tensor, suppress: Callable[[Tensor | slice], Tensor]) -> Tensor:
    """Apply a suppression rule of quadratic cost to blocks of whole classes.

    Args:
        classes: [B].
        suppress: takes ascending indices into `classes`, and returns the ascending positions
            among them that it keeps.

    Returns:
        The kept indices, in ascending order.
    """
    block_size = _CPU_BLOCK_SIZE if classes.device.type == "cpu" else _GPU_BLOCK_SIZE
    if len(classes) <= block_size:
        return suppress(slice(None))
    sorted_classes, by_class = classes.sort()
    starts = torch.searchsorted(sorted_classes, sorted_classes[::block_size].contiguous()).unique()
    blocks = (block.sort().values for block in by_class.tensor_split(starts[1:].tolist()))
    return torch.cat([block[suppress(block)] for block in blocks]).sort().values


def filter_candidates(
    boxes: Tensor, scores: Tensor, score_threshold: float | Tensor, max_detections: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """Select one image's per-class predictions that are finite and exceed `score_threshold`.

    Args:
        boxes: [R, K, 4], or [R, 1, 4] if all classes share a box.
        scores: [R, K].
        score_threshold: a scalar, or [K] with one per class.
        max_detections: as for `filter_entries_by_mask`.

    Returns:
        Boxes [D, 4], scores [D] and classes [D].
    """
    finite = torch.isfinite(boxes).all(2)
    candidate_scores, rois, classes = filter_entries_by_mask(
        (scores > score_threshold) & finite, scores, max_detections
    )
    return boxes.expand(*scores.shape, 4)[rois, classes], candidate_scores, classes
