"""Detectron2's matching and sampling of boxes, without host-device syncs."""

import torch
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.sampling import subsample_labels
from detectron2.structures import Instances
from torch import Tensor

from centernet2.ops.host_sync import should_avoid_host_sync
from centernet2.ops.modes import is_static_shape_mode

IGNORED = -1


def get_padding_mask(gt_instances: Instances) -> Tensor | None:
    """Return the mask [M] of the padding rows of `gt_instances`; None without static shapes.

    Such rows have the class `IGNORED` and an all-zero box.
    """
    return gt_instances.gt_classes == IGNORED if is_static_shape_mode() else None


def match_boxes(matcher: Matcher, iou: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `matcher(iou)` without a host-device sync.

    Args:
        iou: [M, B], of M objects and B boxes. An object with negative values matches no box.

    Returns:
        Each box's matched object index [B] and its label [B]: 1, 0 or `IGNORED`.
    """
    if not iou.numel():
        return matcher(iou)
    max_iou, matches = iou.max(0)
    labels = torch.full_like(matches, matcher.labels[0], dtype=torch.int8)
    for label, threshold in zip(matcher.labels[1:], matcher.thresholds[1:-1], strict=True):
        labels.masked_fill_(max_iou >= threshold, label)
    if matcher.allow_low_quality_matches:
        labels.masked_fill_((iou == iou.amax(1, keepdim=True).clamp(min=0)).any(0), 1)
    return matches, labels


def sample_labels(
    labels: Tensor, num_samples: int, positive_fraction: float, background: int
) -> tuple[Tensor, Tensor]:
    """Sample foreground and background, as Detectron2's `subsample_labels` does.

    Args:
        labels: [B], each a foreground class, `background` or `IGNORED`.
        num_samples: with fewer candidates, a GPU pads the sample with rows labeled `IGNORED`.
        positive_fraction: the maximum fraction of foreground in the sample.

    Returns:
        The sampled indices [S] and their labels [S].
    """
    if not should_avoid_host_sync(labels):
        indices = torch.cat(subsample_labels(labels, num_samples, positive_fraction, background))
        return indices, labels[indices]
    random_keys = torch.rand(len(labels), device=labels.device)
    is_background = labels == background
    max_positives = min(int(num_samples * positive_fraction), len(labels))
    positive_keys = random_keys.masked_fill(is_background | (labels == IGNORED), -1)
    top_keys, positives = positive_keys.topk(max_positives)
    # The sampled positives sort first, then the background in random order, then the rest.
    priorities = random_keys.where(is_background, -1).index_add_(
        0, positives, (top_keys >= 0) * 3.0
    )
    priorities, indices = priorities.topk(min(num_samples, len(labels)))
    return indices, labels[indices].masked_fill_(priorities < 0, IGNORED)
