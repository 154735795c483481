"""CornerNet's heatmap, offset and associative embedding losses."""

import torch
from torch import Tensor
from torch.nn import functional as F

from centernet2.ops.focal_loss import clamp_logits, negative_focal_loss, positive_focal_loss
from centernet2.ops.kernels.sparse import flatten_nhwc

_EPSILON = 1e-4
_GAMMA, _BETA = 2, 4


def compute_heatmap_loss(
    logits: Tensor, heatmap: Tensor, ignored: Tensor, gt_logits: Tensor, is_unique: Tensor
) -> Tensor:
    """Return the penalty-reduced focal loss, divided by the number of positive locations.

    Args:
        logits, heatmap: [N, K, H, W], the prediction and its target.
        ignored: boolean [N, 1, H, W], the locations without a negative loss.
        gt_logits: [M], the logits at the ground-truth keypoints.
        is_unique: boolean [M], true for one keypoint per distinct location and class.
    """
    positives = positive_focal_loss(clamp_logits(gt_logits, _EPSILON), _GAMMA)
    negatives = negative_focal_loss(
        *map(flatten_nhwc, (logits, heatmap, ignored)), gamma=_GAMMA, beta=_BETA, epsilon=_EPSILON
    )
    return ((positives * is_unique).sum() + negatives) / is_unique.sum().clamp(min=1)


def compute_offset_loss(offsets: Tensor, gt_offsets: Tensor) -> Tensor:
    """Return the smooth L1 loss between `offsets` and `gt_offsets` [M, 2], averaged over M."""
    return F.smooth_l1_loss(offsets, gt_offsets, reduction="sum") / (len(offsets) + _EPSILON)


def compute_embedding_losses(top_left: Tensor, bottom_right: Tensor) -> Tensor:
    """Return the pull and push losses [2] of one image's corner embeddings, each [M].

    The pull loss penalizes the difference between an object's two embeddings. The push loss
    penalizes objects whose mean embeddings differ by less than 1.
    """
    count = len(top_left)
    pull = (top_left - bottom_right).square().sum() / 2 / max(count, 1)
    means = (top_left + bottom_right) / 2
    hinge = F.relu(1 - (means[:, None] - means).abs()).triu(1)
    return torch.stack([pull, 2 * hinge.sum() / max(count * (count - 1), 1)])
