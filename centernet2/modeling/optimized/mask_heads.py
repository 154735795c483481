"""Detectron2's mask heads, computing only the mask of each RoI's class.

The built-in heads compute all K masks and then select one. For 300 detections and LVIS's classes,
that is 1 GB of logits in Mask R-CNN and 72 GB in PointRend.
"""

from typing import Any

import torch
from detectron2.modeling.roi_heads.mask_head import (
    MaskRCNNConvUpsampleHead,
    mask_rcnn_inference,
    mask_rcnn_loss,
)
from detectron2.projects.point_rend import PointRendMaskHead
from detectron2.projects.point_rend.point_features import point_sample
from detectron2.structures import Instances
from torch import Tensor

from centernet2.ops.static_shapes import map_valid_rows


class OptimizedMaskHead(MaskRCNNConvUpsampleHead):
    """Mask R-CNN's head, with the predictor applied for one class per RoI."""

    def forward(self, x: Tensor, instances: list[Instances]) -> Any:
        logits = map_valid_rows(self._compute_logits, x, _get_roi_classes(instances, self.training))
        if self.training:
            loss = mask_rcnn_loss(logits, instances, self.vis_period)
            return {"loss_mask": loss * self.loss_weight}
        mask_rcnn_inference(logits, instances)
        return instances

    def _compute_logits(self, x: Tensor, classes: Tensor) -> Tensor:
        *hidden_layers, predictor = self
        for layer in hidden_layers:
            x = layer(x)
        weight, bias = _select_classes(predictor, classes)
        return (weight @ x.flatten(2) + bias).unflatten(2, x.shape[2:])


class OptimizedPointRend(PointRendMaskHead):
    """For Detectron2's `StandardPointHead`."""

    def forward(self, features: dict[str, Tensor], instances: list[Instances]) -> Any:
        self._roi_classes = _get_roi_classes(instances, self.training)
        if self.training and not len(self._roi_classes):
            # The built-in head fails without objects. DDP needs a gradient for every parameter.
            zero = sum(weight.flatten()[:0].sum() for weight in self.parameters())
            return {"loss_mask": zero, "loss_mask_point": zero}
        return super().forward(features, instances)

    def _get_point_logits(self, x: Tensor, points: Tensor, coarse_masks: Tensor) -> Tensor:
        """Return logits [R, 1, P] from features `x` [R, C, P] at `points` [R, P, 2].

        The layers also read all K `coarse_masks` [R, K, M, M] at each point. Sampling is linear,
        so their weights are applied to the M x M locations, which are far fewer than the points.
        """
        mask_size = coarse_masks.shape[2]
        basis = torch.eye(mask_size * mask_size, device=x.device).view(1, -1, mask_size, mask_size)
        sampling = point_sample(basis.expand(len(x), -1, -1, -1), points, align_corners=False)

        def apply_layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            y = weight[..., : x.shape[1]] @ x + bias
            if weight.shape[-1] > x.shape[1]:
                y += weight[..., x.shape[1] :] @ coarse_masks.flatten(2) @ sampling
            return y

        for layer in self.point_head.fc_layers:
            x = apply_layer(x, layer.weight[:, :, 0], layer.bias[:, None]).relu_()
        return apply_layer(x, *_select_classes(self.point_head.predictor, self._roi_classes))


def _get_roi_classes(instances: list[Instances], training: bool) -> Tensor:
    return torch.cat([item.gt_classes if training else item.pred_classes for item in instances])


def _select_classes(predictor: Any, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the 1x1 `predictor`'s weight [R, 1, C] and bias [R, 1, 1] for `classes` [R]."""
    indices = classes if len(predictor.weight) > 1 else torch.zeros_like(classes)
    return predictor.weight.flatten(1)[indices, None], predictor.bias[indices, None, None]
