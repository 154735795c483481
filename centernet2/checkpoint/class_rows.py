"""Transfers the per-class rows of an output layer between models that share some classes."""

import re

from detectron2.data import MetadataCatalog
from torch import Tensor, nn

from centernet2.classes import Classes

_PER_CLASS_ROWS = re.compile(
    r"\.(cls_score|cls_logits|mask_head\.predictor|bbox_pred)\.(weight|bias)$"
)


def get_default_classes() -> Classes:
    """Return COCO's classes, assumed for a checkpoint without names. Shapes verify it."""
    classes = Classes.from_metadata(MetadataCatalog.get("coco_2017_train"))
    assert classes is not None
    return classes


def transfer_class_rows(
    model: nn.Module,
    name: str,
    model_tensor: Tensor,
    checkpoint_tensor: Tensor,
    old_classes: Classes,
    new_classes: Classes,
) -> Tensor | None:
    """Copy the rows of the shared classes and of the background from a checkpoint's tensor.

    Args:
        model: the model being initialized.
        name: the tensor's key in the state dict.
        model_tensor, checkpoint_tensor: its values, for `new_classes` and `old_classes`.

    Returns:
        An updated copy of `model_tensor`, or None if no class is shared or the shapes disagree.
    """
    shared = [
        (label, old_classes.names.index(class_name))
        for label, class_name in enumerate(new_classes.names)
        if class_name in old_classes.names
    ]
    if (
        not (shared and _PER_CLASS_ROWS.search(name))
        or model_tensor.shape[1:] != checkpoint_tensor.shape[1:]
    ):
        return None
    # R-FCN has a score map for each class and bin.
    pooler = getattr(getattr(model, "roi_heads", None), "box_pooler", None)
    bins = getattr(pooler, "grid_size", 1) if ".cls_score." in name else 1
    stride = 4 if ".bbox_pred." in name else bins**2  # Rows per class.
    background_rows = len(model_tensor) - stride * len(new_classes)
    if background_rows < 0 or len(checkpoint_tensor) != stride * len(old_classes) + background_rows:
        return None
    result = model_tensor.clone()
    for new_label, old_label in shared:
        source = checkpoint_tensor.narrow(0, stride * old_label, stride)
        result.narrow(0, stride * new_label, stride).copy_(source)
    result[stride * len(new_classes) :] = checkpoint_tensor[stride * len(old_classes) :]
    return result
