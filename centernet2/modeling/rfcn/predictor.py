"""R-FCN's position-sensitive output layers, and online hard example mining (OHEM)."""

import math
from typing import Any

import torch
from detectron2.structures import Instances
from torch import Tensor, nn

from centernet2.modeling.matching import IGNORED
from centernet2.modeling.two_stage.box_predictor import (
    BoxPredictor,
    Predictions,
    gather_training_targets,
)


class PositionSensitivePredictor(BoxPredictor):
    """A `BoxPredictor` whose layers compute k x k maps per output. The pooler applies them."""

    def __init__(self, *, grid_size: int, **kwargs: Any) -> None:
        """`grid_size` is k; `kwargs` are `BoxPredictor`'s."""
        super().__init__(**kwargs)
        self.cls_score: Any = _build_score_map_conv(self.cls_score, grid_size)
        self.bbox_pred: Any = _build_score_map_conv(self.bbox_pred, grid_size)

    def compute_ohem_losses(
        self, predictions: Predictions, proposals: list[Instances], batch_size: int
    ) -> dict[str, Tensor]:
        """Return the losses of each image's `batch_size` RoIs with the highest loss."""
        sizes = [len(rois) for rois in proposals]
        hard_indices = [
            losses.topk(min(batch_size, len(losses))).indices
            for losses in self.compute_roi_losses(predictions, proposals).split(sizes)
        ]
        logits, deltas = (
            torch.cat(
                [
                    rows[keep]
                    for rows, keep in zip(prediction.split(sizes), hard_indices, strict=True)
                ]
            )
            for prediction in predictions
        )
        hard_proposals = [rois[keep] for rois, keep in zip(proposals, hard_indices, strict=True)]
        losses = self.losses((logits, deltas), hard_proposals)
        # The box loss is normalized by `batch_size` even if there are fewer RoIs.
        num_valid = (torch.cat([rois.gt_classes for rois in hard_proposals]) != IGNORED).sum()
        losses["loss_box_reg"] *= num_valid / (batch_size * len(proposals))
        return losses

    @torch.no_grad()
    def compute_roi_losses(self, predictions: Predictions, proposals: list[Instances]) -> Tensor:
        """Return [R], each RoI's classification loss plus its box loss; -inf if it is ignored."""
        logits, deltas = predictions
        labels, boxes, gt_boxes = gather_training_targets(proposals)
        losses = self.class_loss.hardness(logits, labels.clamp(min=0))
        losses = losses + self.compute_box_reg_losses(deltas, labels, boxes, gt_boxes)
        return losses.masked_fill(labels == IGNORED, -math.inf)


def _build_score_map_conv(layer: nn.Linear, grid_size: int) -> nn.Conv2d:
    """Return a 1x1 convolution with k x k channels per output of `layer`, each with its bias."""
    conv = nn.Conv2d(layer.in_features, layer.out_features * grid_size**2, kernel_size=1)
    nn.init.normal_(conv.weight, std=0.01)
    conv.bias = nn.Parameter(layer.bias.detach().repeat_interleave(grid_size**2))
    return conv
