"""LVIS's image-level class labels, which reach the class loss as a field of the RoIs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.modeling import ROIHeads
from detectron2.structures import Instances
from torch import Tensor, nn

from centernet2.modeling.class_losses import ClassLoss
from centernet2.modeling.ignore_regions import get_model_input, register_pre_hook_once
from centernet2.ops.host_sync import copy_to_device_async


def build_image_labels(batched_inputs: Sequence[Mapping[str, Any]], num_classes: int) -> Tensor:
    """Convert each input's "neg_category_ids" and "not_exhaustive_category_ids" to masks.

    The lists hold label + 1, as in Detectron2's LVIS records. In an image without
    "neg_category_ids", every class that is not listed as non-exhaustive is verified.

    Returns:
        Boolean [N, 2, K]: `ClassTargets.verified` and `ClassTargets.incomplete` of each image.
    """
    masks = torch.zeros(len(batched_inputs), 2, num_classes + 1, dtype=torch.bool)
    for (verified, incomplete), item in zip(masks, batched_inputs, strict=True):
        verified[item.get("neg_category_ids", slice(None))] = True
        incomplete[item.get("not_exhaustive_category_ids", [])] = True
        verified &= ~incomplete
    return masks[:, :, 1:]


def attach_image_labels(
    roi_heads: Any, targets: list[Instances], *batches: list[Instances]
) -> None:
    """Set the field `image_labels` [R, 2, K] in place, if a loss of `roi_heads` uses it.

    Args:
        targets: per image, the ground truth, which refers to the model input.
        batches: lists of per-image `Instances` that get the field.
    """
    batched_inputs = list(map(get_model_input, targets))
    if all(batched_inputs) and _uses_image_labels(roi_heads):
        labels = build_image_labels(batched_inputs, roi_heads.num_classes)
        labels = copy_to_device_async(labels, targets[0].gt_boxes.device)
        for batch in batches:
            for instances, masks in zip(batch, labels, strict=True):
                instances.image_labels = masks.expand(len(instances), -1, -1)


def register_image_label_hooks(model: nn.Module) -> None:
    """Call `attach_image_labels` for RoI heads that do not declare `handles_image_labels`."""
    for module in model.modules():
        is_unaware = isinstance(module, ROIHeads) and not hasattr(module, "handles_image_labels")
        if is_unaware and _uses_image_labels(module):
            register_pre_hook_once(module, _attach_to_arguments)


def _uses_image_labels(roi_heads: nn.Module) -> bool:
    return any(isinstance(m, ClassLoss) and m.uses_image_labels for m in roi_heads.modules())


def _attach_to_arguments(roi_heads: nn.Module, args: tuple[Any, ...]) -> None:
    if roi_heads.training and len(args) == 4:
        _, _, proposals, targets = args
        # Detectron2 appends the ground truth to the proposals, so both need the field.
        attach_image_labels(roi_heads, targets, proposals, targets)
