"""Detic's `max_size` loss, which trains a cascade's classifiers on images that have no boxes.

A training input may have "labeled_images": more inputs, each with an "image" and its labels as
"pos_category_ids". Every iteration thus has both types of supervision, on every rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.errors import ConfigError
from centernet2.modeling.class_losses import ClassLoss, SigmoidLoss
from centernet2.modeling.two_stage.roi_heads import CustomCascadeROIHeads
from centernet2.ops.host_sync import copy_to_device_async
from centernet2.ops.static_shapes import PADDING_SCORE


def find_largest_roi(boxes: Tensor, is_valid: Tensor) -> Tensor:
    """Return the index [1] of the largest of `boxes` [R, 4] that is valid and is not the last.

    Detic reserves the last RoI for a box around the whole image, even if it does not add one.
    """
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1).where(is_valid, -1)
    return areas[: max(len(areas) - 1, 1)].argmax(0, keepdim=True)


def compute_image_label_loss(
    logits: Tensor, labels: Sequence[Sequence[int]], class_loss: ClassLoss
) -> Tensor:
    """Return the classification loss, averaged over each image's labels and then over the images.

    Args:
        logits: [N, K + 1], of each image's selected RoI.
        labels: per image, at least one.
        class_loss: with a `SigmoidLoss`, the loss is the binary cross-entropy summed over all
            K + 1 logits. With any other, it is the cross-entropy of that loss's probabilities.
    """
    pairs = [(index, label) for index, items in enumerate(labels) for label in items]
    rows, targets = copy_to_device_async(torch.tensor(pairs), logits.device).unbind(1)
    weights = torch.tensor([1 / (len(labels[index]) * len(labels)) for index, _ in pairs])
    if isinstance(class_loss, SigmoidLoss):
        one_hot = F.one_hot(targets, logits.shape[1]).float()
        losses = F.binary_cross_entropy_with_logits(logits[rows], one_hot, reduction="none").sum(1)
    else:
        losses = class_loss.hardness(logits[rows], targets)
    return (losses * copy_to_device_async(weights, logits.device)).sum()


@dataclass(frozen=True)
class ImageLabelHook:
    """A forward hook that adds "image_loss_stageN" to the losses of a two-stage model.

    Attributes:
        weight: multiplies the loss.
        num_proposals: the largest RoI is selected among this many highest-scoring proposals.
    """

    weight: float = 0.1
    num_proposals: int = 128

    def __call__(self, model: Any, args: tuple[Any, ...], losses: Any) -> Any:
        if not (model.training and args):
            return None
        inputs = [image for item in args[0] for image in item.get("labeled_images", ())]
        return losses | self.compute_losses(model, inputs) if inputs else None

    def compute_losses(self, model: Any, inputs: list[dict[str, Any]]) -> dict[str, Tensor]:
        """Return each stage's loss for `inputs`, which have "image" and "pos_category_ids"."""
        images, heads = model.preprocess_image(inputs), model.roi_heads
        features = model.backbone(images.tensor)
        levels = [features[name] for name in heads.box_in_features]
        proposals = _generate_proposals(model.proposal_generator, images, features)
        proposals = [rois[: self.num_proposals] for rois in proposals]
        boxes = [rois.proposal_boxes.tensor for rois in proposals]
        valid_masks = [rois.objectness_logits > PADDING_SCORE for rois in proposals]
        for index, (height, width) in enumerate(images.image_sizes):
            if not len(boxes[index]):  # No location exceeded the generator's score threshold.
                boxes[index] = boxes[index].new_tensor([[0, 0, width, height]])
                valid_masks[index] = valid_masks[index].new_ones(1)
        labels, losses = [item["pos_category_ids"] for item in inputs], {}
        for stage, predictor in enumerate(heads.box_predictor):
            rois = heads._create_proposals_from_boxes(boxes, images.image_sizes)
            largest = [
                item[find_largest_roi(item.proposal_boxes.tensor, is_valid)]
                for item, is_valid in zip(rois, valid_masks, strict=True)
            ]
            logits, _ = heads._run_stage(levels, largest, stage)
            loss = compute_image_label_loss(logits, labels, predictor.class_loss)
            losses[f"image_loss_stage{stage}"] = self.weight * loss
            if stage + 1 < heads.num_cascade_stages:
                # Only the largest RoI has a gradient, so the others need no backward pass.
                with torch.no_grad():
                    boxes = predictor.predict_boxes(heads._run_stage(levels, rois, stage), rois)
        return losses


@torch.no_grad()
def _generate_proposals(generator: Any, images: Any, features: Any) -> list[Instances]:
    """Return proposals by descending score. Only `generator` itself leaves training mode."""
    generator.training = False
    try:
        return generator(images, features)[0]
    finally:
        generator.training = True


def register_image_label_loss(model: nn.Module, cfg: CfgNode) -> None:
    """Make `model` learn from the "labeled_images" of its inputs, with the settings of `cfg`.

    Raises:
        ConfigError: `model` is not a cascade, or `cfg` selects another loss than `max_size`.
    """
    head_cfg = cfg.MODEL.ROI_BOX_HEAD
    if not isinstance(getattr(model, "roi_heads", None), CustomCascadeROIHeads):
        raise ConfigError("Image-level labels require a cascade, as in CenterNet2 and Detic.")
    if head_cfg.IMAGE_LABEL_LOSS != "max_size":
        raise ConfigError(f"IMAGE_LABEL_LOSS must be max_size, not '{head_cfg.IMAGE_LABEL_LOSS}'.")
    model.register_forward_hook(ImageLabelHook(head_cfg.IMAGE_LOSS_WEIGHT, head_cfg.WS_NUM_PROPS))
