"""Gaussian soft-NMS (Bodla et al., 2017), with CornerNet's optional box merging."""

import numpy as np
import torch
from torch import Tensor

SIGMA = 0.5
MIN_SOFT_NMS_SCORE = 0.001
_MERGING_EXPONENT = 10


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor,
    score_threshold: float | Tensor,
    topk: int,
    merging_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Repeatedly keep the top box and decay the scores of overlapping boxes of its class.

    Scores only decrease, so stopping early gives a prefix of the full result.

    Args:
        boxes: [B, 4], (x1, y1, x2, y2). As in the original code, width is x2 - x1 + 1.
        scores, classes: [B].
        score_threshold: the score that a kept box must exceed. A tensor's minimum is used.
        topk: the maximum number of boxes to keep; negative for no limit.
        merging_weights: [B, 4]. If given, each coordinate of a kept box becomes a weighted mean
            over that box and the remaining ones, dominated by near duplicates.

    Returns:
        The kept indices [D], scores [D] and boxes [D, 4], in descending order of score.
    """
    # The iterations are too small for a GPU, and NumPy has less overhead per call than PyTorch.
    coordinates, current_scores, labels = (
        tensor.detach().cpu().numpy().copy() for tensor in (boxes, scores, classes)
    )
    if isinstance(score_threshold, Tensor):
        score_threshold = score_threshold.min()
    threshold = float(score_threshold)
    weights = None if merging_weights is None else merging_weights.cpu().numpy()
    indices_by_class = {label: np.flatnonzero(labels == label) for label in np.unique(labels)}
    keep: list[int] = []
    final_scores, final_boxes = current_scores.copy(), coordinates.copy()
    while (
        len(current_scores)
        and len(keep) != topk
        and current_scores[top := int(current_scores.argmax())] > threshold
    ):
        keep.append(top)
        final_scores[top] = current_scores[top]
        same_class = indices_by_class[labels[top]]
        decay = np.exp(-(_compute_iou(coordinates[top], coordinates[same_class]) ** 2) / SIGMA)
        if weights is not None:
            similarity = np.where(same_class == top, 1, (1 - decay) ** _MERGING_EXPONENT)
            box_weights = weights[same_class] * similarity[:, None]
            final_boxes[top] = np.average(coordinates[same_class], axis=0, weights=box_weights)
        current_scores[same_class] *= decay
        remains = (same_class != top) & (
            current_scores[same_class] >= min(MIN_SOFT_NMS_SCORE, threshold)
        )
        current_scores[same_class[~remains]] = -np.inf
        indices_by_class[labels[top]] = same_class[remains]
    indices = torch.tensor(keep, dtype=torch.int64, device=boxes.device)
    return indices, scores.new_tensor(final_scores[keep]), boxes.new_tensor(final_boxes[keep])


def _compute_iou(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]) + 1
    intersection = np.multiply(*sides.clip(min=0).T)
    areas = np.multiply(*(others[:, 2:] - others[:, :2] + 1).T)
    return intersection / ((box[2:] - box[:2] + 1).prod() + areas - intersection)
