"""Greedy NMS and soft-NMS with fixed-size outputs and no host-device sync.

One program handles one image and exits once `topk` boxes are kept, so the cost follows the number
of boxes visited times `topk`, and not the square of the number of candidates.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from centernet2.ops.soft_nms import MIN_SOFT_NMS_SCORE, SIGMA


def apply_nms(
    boxes: Tensor, scores: Tensor, classes: Tensor, iou_thresholds: Sequence[float], topk: int
) -> tuple[Tensor, Tensor]:
    """Class-wise NMS of N images, each with B candidates that consist of P boxes.

    Args:
        boxes: [N, B, P, 4], (x1, y1, x2, y2). P is 1, or 2 for Joint NMS.
        scores: [N, B], with -inf for padding.
        classes: [N, B].
        iou_thresholds: P values. A candidate is suppressed if any of its boxes exceeds its own.
        topk: the number of output rows per image.

    Returns:
        Indices [N, topk] and scores [N, topk] in descending order, padded with 0 and -inf.
    """
    num_images, num_boxes, boxes_per_candidate, _ = boxes.shape
    sorted_scores, order = scores.float().contiguous().sort(dim=1, descending=True, stable=True)
    keep = order.new_zeros(num_images, topk)
    keep_scores = sorted_scores.new_full((num_images, topk), -math.inf)
    with torch.cuda.device_of(boxes):
        _nms_kernel[(num_images,)](
            *(boxes.float().contiguous(), classes.contiguous(), sorted_scores, order),
            *(keep, keep_scores, iou_thresholds[0], iou_thresholds[-1], num_boxes, topk),
            BOXES_PER_CANDIDATE=boxes_per_candidate,
            BLOCK=128,
            num_warps=16,
        )
    return keep, keep_scores


def apply_soft_nms(
    boxes: Tensor, scores: Tensor, classes: Tensor, score_threshold: Tensor, topk: int
) -> tuple[Tensor, Tensor]:
    """`ops.soft_nms.soft_nms` of one image, without merging.

    Args:
        boxes: [B, 4], (x1, y1, x2, y2).
        scores: [B], with -inf for padding.
        classes: [B].
        score_threshold: a scalar on the device, which a decayed score must exceed.
        topk: the number of output rows.

    Returns:
        Indices [topk] and decayed scores [topk] in descending order, padded with 0 and -inf.
    """
    remaining_scores = scores.to(torch.float32, copy=True).contiguous()
    keep = classes.new_zeros(topk)
    keep_scores = remaining_scores.new_full((topk,), -math.inf)
    with torch.cuda.device_of(boxes):
        _soft_nms_kernel[(1,)](
            *(boxes.float().contiguous(), classes.contiguous(), remaining_scores),
            *(keep, keep_scores, score_threshold.float(), len(scores), topk),
            SIGMA=SIGMA,
            MIN_SCORE=MIN_SOFT_NMS_SCORE,
            BLOCK=2048,
            num_warps=8,
        )
    return keep, keep_scores


@triton.jit
def _compute_intersection_and_union(
    first: tl.tensor, second: tl.tensor, PAD: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The intersection and union areas of the boxes at two broadcastable blocks of pointers."""
    ax1, ay1 = tl.load(first), tl.load(first + 1)
    ax2, ay2 = tl.load(first + 2) + PAD, tl.load(first + 3) + PAD
    bx1, by1 = tl.load(second), tl.load(second + 1)
    bx2, by2 = tl.load(second + 2) + PAD, tl.load(second + 3) + PAD
    width = tl.maximum(tl.minimum(ax2, bx2) - tl.maximum(ax1, bx1), 0.0)
    height = tl.maximum(tl.minimum(ay2, by2) - tl.maximum(ay1, by1), 0.0)
    intersection = width * height
    return intersection, (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection


@triton.jit
def _exceeds_iou(
    boxes: tl.tensor,
    classes: tl.tensor,
    indices: tl.tensor,
    other_indices: tl.tensor,
    first_threshold: tl.tensor,
    second_threshold: tl.tensor,
    BOXES_PER_CANDIDATE: tl.constexpr,
) -> tl.tensor:
    """Boolean [rows, columns]: the pairs of candidates of which only one can be kept."""
    first = boxes + indices[:, None] * (4 * BOXES_PER_CANDIDATE)
    second = boxes + other_indices[None, :] * (4 * BOXES_PER_CANDIDATE)
    intersection, union = _compute_intersection_and_union(first, second, 0.0)
    exceeds = intersection > first_threshold * union
    if BOXES_PER_CANDIDATE == 2:
        intersection, union = _compute_intersection_and_union(first + 4, second + 4, 0.0)
        exceeds |= intersection > second_threshold * union
    return exceeds & (
        tl.load(classes + indices[:, None]) == tl.load(classes + other_indices[None, :])
    )


@triton.jit(do_not_specialize=["num_boxes", "topk"])
def _nms_kernel(
    boxes: tl.tensor,
    classes: tl.tensor,
    sorted_scores: tl.tensor,
    order: tl.tensor,
    keep: tl.tensor,
    keep_scores: tl.tensor,
    first_threshold: tl.tensor,
    second_threshold: tl.tensor,
    num_boxes: tl.tensor,
    topk: tl.tensor,
    BOXES_PER_CANDIDATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    boxes += image * num_boxes * (4 * BOXES_PER_CANDIDATE)
    classes += image * num_boxes
    sorted_scores += image * num_boxes
    order += image * num_boxes
    keep += image * topk
    keep_scores += image * topk

    lanes = tl.arange(0, BLOCK)
    start = tl.zeros((), tl.int32)
    num_selected = tl.zeros((), tl.int32)
    while (start < num_boxes) & (num_selected < topk):
        in_range = start + lanes < num_boxes
        indices = tl.load(order + start + lanes, mask=in_range, other=0).to(tl.int32)
        scores = tl.load(sorted_scores + start + lanes, mask=in_range, other=float("-inf"))
        is_candidate = (scores > float("-inf")).to(tl.int32)
        # Padding sorts last, so a block that ends with it is the last one.
        start = tl.where(tl.min(scores) == float("-inf"), num_boxes, start + BLOCK)

        for offset in range(0, num_selected, BLOCK):
            # Lanes past the end repeat the last kept box, which needs no mask.
            keep_indices = tl.load(keep + tl.minimum(offset + lanes, num_selected - 1)).to(tl.int32)
            conflicts = _exceeds_iou(
                boxes,
                classes,
                indices,
                keep_indices,
                first_threshold,
                second_threshold,
                BOXES_PER_CANDIDATE,
            )
            is_candidate &= 1 - tl.max(conflicts.to(tl.int32), axis=1)

        # Within the block, the greedy result is the fixed point of "kept unless a kept box with a
        # higher score suppresses it". It takes as many rounds as the longest chain has links.
        suppresses = _exceeds_iou(
            boxes, classes, indices, indices, first_threshold, second_threshold, BOXES_PER_CANDIDATE
        )
        suppresses &= lanes[None, :] < lanes[:, None]
        keep_mask = is_candidate
        num_changes = tl.full((), 1, tl.int32)
        while num_changes > 0:
            is_suppressed = tl.max(tl.where(suppresses, keep_mask[None, :], 0), axis=1)
            updated = is_candidate & (1 - is_suppressed)
            num_changes = tl.sum(updated ^ keep_mask)
            keep_mask = updated

        positions = num_selected + tl.cumsum(keep_mask, axis=0) - 1
        is_stored = (keep_mask > 0) & (positions < topk)
        tl.store(keep + positions, indices, mask=is_stored)
        tl.store(keep_scores + positions, scores, mask=is_stored)
        num_selected += tl.sum(keep_mask)
        tl.debug_barrier()  # Other warps read `keep` in the next iteration.


@triton.jit(do_not_specialize=["num_boxes", "topk"])
def _soft_nms_kernel(
    boxes: tl.tensor,
    classes: tl.tensor,
    remaining_scores: tl.tensor,
    keep: tl.tensor,
    keep_scores: tl.tensor,
    score_threshold: tl.tensor,
    num_boxes: tl.tensor,
    topk: tl.tensor,
    SIGMA: tl.constexpr,
    MIN_SCORE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    threshold = tl.load(score_threshold)
    lanes = tl.arange(0, BLOCK)
    selected = tl.zeros((), tl.int32)
    num_selected = tl.zeros((), tl.int32)
    while num_selected < topk:
        # One pass decays the scores by the box selected last, if any, and finds the next maximum.
        best_score = tl.full((), float("-inf"), tl.float32)
        best = tl.zeros((), tl.int32)
        for start in range(0, num_boxes, BLOCK):
            in_range = start + lanes < num_boxes
            indices = tl.minimum(start + lanes, num_boxes - 1)
            scores = tl.load(remaining_scores + indices, mask=in_range, other=float("-inf"))
            intersection, union = _compute_intersection_and_union(
                boxes + 4 * indices, boxes + 4 * selected, 1.0
            )
            iou = intersection / union
            decayed = scores * tl.exp(-iou * iou / SIGMA)
            remains = (indices != selected) & (decayed >= tl.minimum(threshold, MIN_SCORE))
            decays = (tl.load(classes + indices) == tl.load(classes + selected)) & (
                num_selected > 0
            )
            scores = tl.where(decays, tl.where(remains, decayed, float("-inf")), scores)
            tl.store(remaining_scores + indices, scores, mask=in_range)
            block_score, block_index = tl.max(scores, axis=0, return_indices=True)
            best = tl.where(block_score > best_score, start + block_index, best)
            best_score = tl.maximum(block_score, best_score)
        exceeds_threshold = best_score > threshold
        tl.store(keep + num_selected, best, mask=exceeds_threshold)
        tl.store(keep_scores + num_selected, best_score, mask=exceeds_threshold)
        selected = best
        num_selected = tl.where(exceeds_threshold, num_selected + 1, topk)
        tl.debug_barrier()
