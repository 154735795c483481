"""Joint NMS and proposal crossover for (head, body) box pairs, from Double Anchor R-CNN."""

import numpy as np
import torch
from torch import Tensor

from centernet2.ops.iou import compute_pairwise_iou
from centernet2.ops.nms import apply_by_class_blocks, apply_greedy_topk

# This many rows of the IoU matrix fit in the CPU cache.
_BLOCK_ROWS = 128


def joint_nms(
    box_sets: list[Tensor],
    scores: Tensor,
    classes: Tensor,
    iou_thresholds: list[float],
    topk: int = -1,
) -> Tensor:
    """Class-wise greedy NMS in which an overlap of either box suppresses the whole pair.

    Args:
        box_sets: for heads and for bodies, boxes [P, 4], (x1, y1, x2, y2).
        scores, classes: [P].
        iou_thresholds: per box set, the IoU above which a pair is suppressed.
        topk: the maximum number of pairs to keep; negative for no limit.

    Returns:
        The indices of the kept pairs, in descending order of score.
    """

    def suppress(indices: Tensor) -> Tensor:
        def suppress_block(block: Tensor | slice) -> Tensor:
            block_indices = indices[block]
            block_boxes = [boxes[block_indices] for boxes in box_sets]
            return _suppress_pairs(block_boxes, classes[block_indices], iou_thresholds)

        return indices[apply_by_class_blocks(classes[indices], suppress_block)]

    return apply_greedy_topk(scores, topk, suppress)[: None if topk < 0 else topk]


def _suppress_pairs(box_sets: list[Tensor], classes: Tensor, iou_thresholds: list[float]) -> Tensor:
    """Return the ascending indices of the kept pairs. Inputs are sorted by descending score."""
    remaining = torch.arange(len(classes), device=classes.device)
    keep = [remaining[:0]]
    while len(remaining):
        block = remaining[:_BLOCK_ROWS]
        exceeds_iou = classes.new_zeros(len(block), len(remaining), dtype=torch.bool)
        for boxes, iou_threshold in zip(box_sets, iou_thresholds, strict=True):
            exceeds_iou |= compute_pairwise_iou(boxes[block], boxes[remaining]) > iou_threshold
        exceeds_iou &= classes[block, None] == classes[remaining]
        suppressed = np.zeros(len(remaining), bool)
        for row, row_exceeds_iou in enumerate(exceeds_iou.triu(1).cpu().numpy()):
            if not suppressed[row]:
                suppressed |= row_exceeds_iou
        keep_mask = torch.from_numpy(~suppressed).to(classes.device)
        keep.append(block[keep_mask[:_BLOCK_ROWS]])
        remaining = remaining[_BLOCK_ROWS:][keep_mask[_BLOCK_ROWS:]]
    return torch.cat(keep)


def apply_crossover(bodies: Tensor, donors: Tensor, iou_threshold: float) -> Tensor:
    """Replace each body box with the donor box that overlaps it most.

    Args:
        bodies: [P, 4], (x1, y1, x2, y2).
        donors: [Q, 4], in the same format.
        iou_threshold: a body is replaced only if its highest IoU exceeds this.

    Returns:
        Boxes [P, 4].
    """
    if not len(donors):
        return bodies
    maxima = [compute_pairwise_iou(block, donors).max(1) for block in bodies.split(_BLOCK_ROWS)]
    iou, donor_indices = map(torch.cat, zip(*maxima, strict=True))
    return torch.where(iou[:, None] > iou_threshold, donors[donor_indices], bodies)
