"""Training a mask head on data in which only some objects have a mask.

The ground truth of such an image has `gt_has_mask` [G], which the RoI heads copy to their RoIs.
"""

from typing import Any

import torch
from torch import Tensor, nn

from centernet2.modeling.ignore_regions import register_pre_hook_once


def register_partial_mask_hook(model: nn.Module) -> None:
    """Exclude the RoIs of objects without a mask from the mask loss of `model`. Idempotent."""
    if (mask_head := getattr(getattr(model, "roi_heads", None), "mask_head", None)) is not None:
        register_pre_hook_once(mask_head, _select_rois_with_masks)


def _select_rois_with_masks(mask_head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not (mask_head.training and any(rois.has("gt_has_mask") for rois in args[1])):
        return None
    features, instances = args
    keep = [
        rois.gt_has_mask if rois.has("gt_has_mask") else torch.ones_like(rois.gt_classes).bool()
        for rois in instances
    ]
    if isinstance(features, Tensor):  # PointRend instead pools from the feature maps itself.
        features = features[torch.cat(keep)]
    return features, [rois[mask] for rois, mask in zip(instances, keep, strict=True)]
