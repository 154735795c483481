"""The positive and negative terms of the penalty-reduced focal loss for heatmaps."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from centernet2.ops.chunks import split_into_chunks


def clamp_logits(logits: Tensor, epsilon: float) -> Tensor:
    """Clamp `logits` with a straight-through gradient.

    A plain clamp has no gradient outside its range, so a collapsed heatmap could not recover.

    Args:
        logits: any shape.
        epsilon: probabilities are limited to [epsilon, 1 - epsilon]. Zero disables clamping.

    Returns:
        Logits of the same shape.
    """
    if epsilon <= 0:
        return logits
    bound = math.log((1 - epsilon) / epsilon)
    detached = logits.detach()
    return detached.clamp(-bound, bound) + (logits - detached)


def positive_focal_loss(logits: Tensor, gamma: float) -> Tensor:
    """Return -(1 - p)^gamma * log(p) elementwise, where p = sigmoid(`logits`)."""
    return -((-logits).sigmoid() ** gamma) * F.logsigmoid(logits)


def negative_focal_loss(
    logits: Tensor,
    heatmap: Tensor,
    ignored: Tensor,
    *,
    gamma: float,
    beta: float,
    epsilon: float,
    ignore_above: float = 0.0,
) -> Tensor:
    """Return the scalar sum of -(1 - heatmap)^beta * p^gamma * log(1 - p).

    Args:
        logits: [L, K], for L locations and K classes. p is their sigmoid after `clamp_logits`.
        heatmap: [L, K], the Gaussian targets in [0, 1].
        ignored: boolean [L, 1], the locations that are excluded.
        gamma: the focusing exponent.
        beta: the exponent of the penalty reduction near objects.
        epsilon: as for `clamp_logits`.
        ignore_above: if positive, elements with p >= `ignore_above` are excluded.
    """

    def compute_chunk(row_slice: slice) -> tuple[Tensor, Tensor]:
        clamped = clamp_logits(logits[row_slice], epsilon)
        probability, neg_log_prob = clamped.sigmoid(), F.softplus(clamped)
        penalty = (1 - heatmap[row_slice]).masked_fill_(ignored[row_slice], 0)
        # `pow` is fast for a square, and slow for the usual fourth power.
        weight = penalty.square_().pow_(beta / 2).mul_(probability**gamma)
        if ignore_above > 0:
            weight *= probability < ignore_above
        derivative = probability.addcmul(1 - probability, neg_log_prob, value=gamma)
        return neg_log_prob.mul_(weight).sum(), derivative.mul_(weight)

    return _ChunkedSum.apply(logits, compute_chunk)


class _ChunkedSum(torch.autograd.Function):
    """Sums a loss by chunks of rows, and saves only its gradient.

    With 1,000 classes a heatmap takes 100 MB, and autograd would save several of that size.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, compute_chunk: Callable[[slice], tuple[Tensor, Tensor]]
    ) -> Tensor:
        gradient, losses = torch.empty_like(logits), []
        for row_slice in split_into_chunks(logits):
            loss, gradient[row_slice] = compute_chunk(row_slice)
            losses.append(loss)
        ctx.save_for_backward(gradient)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * grad, None
