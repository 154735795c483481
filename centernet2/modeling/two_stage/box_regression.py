"""Detectron2's `Box2BoxTransform` arithmetic, with fewer kernels and no host-device sync."""

from collections.abc import Sequence

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from fvcore.nn import smooth_l1_loss
from torch import Tensor

from centernet2.ops.static_shapes import make_vector


def apply_deltas(transform: Box2BoxTransform, deltas: Tensor, boxes: Tensor) -> Tensor:
    """Return the boxes [R, K * 4] that result from `deltas` [R, K * 4] on `boxes` [R, 4]."""
    dxy, dwh = deltas.float().unflatten(1, (deltas.shape[1] // 4, 2, 2)).unbind(2)
    centers, sizes = _get_centers_and_sizes(boxes[:, None])
    centers = dxy / _get_axis_weights(transform.weights[:2], boxes) * sizes + centers
    dwh = (dwh / _get_axis_weights(transform.weights[2:], boxes)).clamp(max=transform.scale_clamp)
    sizes = dwh.exp() * sizes
    return torch.cat([centers.sub(sizes, alpha=0.5), centers.add(sizes, alpha=0.5)], 2).flatten(1)


def compute_box_reg_loss(
    transform: Box2BoxTransform,
    deltas: Tensor,
    boxes: Tensor,
    gt_boxes: Tensor,
    is_foreground: Tensor,
    beta: float,
) -> Tensor:
    """Compute the smooth L1 loss of box deltas.

    Args:
        transform: supplies the weights of the deltas.
        deltas: [R, 4], the predictions.
        boxes, gt_boxes: [R, 4], the anchors or RoIs and their matched ground truth, in pixels.
        is_foreground: boolean [R]. Other rows have zero loss, even if their boxes are empty.
        beta: the transition point from L2 to L1.

    Returns:
        The loss [R], summed over coordinates.
    """
    centers, sizes = _get_centers_and_sizes(boxes)
    gt_centers, gt_sizes = _get_centers_and_sizes(gt_boxes)
    dxy = _get_axis_weights(transform.weights[:2], boxes) * (gt_centers - centers) / sizes
    dwh = _get_axis_weights(transform.weights[2:], boxes) * (gt_sizes / sizes).log()
    errors = (deltas - torch.cat([dxy, dwh], dim=1)).where(is_foreground[:, None], 0)
    return smooth_l1_loss(errors, errors.new_zeros(()), beta).sum(1)


def _get_centers_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    top_left, bottom_right = boxes.split(2, dim=-1)
    sizes = bottom_right - top_left
    return top_left.add(sizes, alpha=0.5), sizes


def _get_axis_weights(weights: Sequence[float], like: Tensor) -> float | Tensor:
    return weights[0] if weights[0] == weights[1] else make_vector(weights, like)
