"""The heatmap and box losses of the dense head."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from centernet2.modeling.centernet.head import DenseOutputs
from centernet2.modeling.centernet.targets import CENTER_INDEX, DenseTargets
from centernet2.ops.focal_loss import clamp_logits, negative_focal_loss, positive_focal_loss

BOX_LOSS_TYPES = ("giou", "linear_iou", "iou")


def compute_iou_loss(pred_distances: Tensor, target_distances: Tensor, loss_type: str) -> Tensor:
    """Compute an IoU loss between boxes given as distances from the same locations.

    Args:
        pred_distances, target_distances: [..., 4].
        loss_type: one of `BOX_LOSS_TYPES`.

    Returns:
        The unreduced loss [...].
    """

    def compute_area(distances: Tensor) -> Tensor:
        return (distances[..., 0] + distances[..., 2]) * (distances[..., 1] + distances[..., 3])

    intersection = compute_area(torch.minimum(pred_distances, target_distances))
    union = compute_area(pred_distances) + compute_area(target_distances) - intersection
    # The official loss adds 1 to both areas, unlike those of torchvision and fvcore.
    iou = (intersection + 1) / (union + 1)
    if loss_type == "iou":
        return -iou.log()
    if loss_type == "linear_iou":
        return 1 - iou
    enclosing_area = compute_area(torch.maximum(pred_distances, target_distances))
    return 1 - iou + (enclosing_area - union) / enclosing_area


@dataclass(frozen=True)
class AdaptivePositives:
    """Adds the locations near a center that already regress the object's box well as positives.

    A location's box loss must be below both `max_loss` and the object's `topk`-th smallest.
    """

    max_loss: float = 0.2
    topk: int = 9

    def select_positives(self, box_losses: Tensor, targets: DenseTargets) -> Tensor:
        """Return the positive mask [M, L, 9] of `targets.neighbors`, from their `box_losses`."""
        cost = box_losses.detach().clone()
        cost[:, :, CENTER_INDEX].masked_fill_(targets.in_size_range, 0)
        cost.masked_fill_(~targets.is_candidate, math.inf)
        per_object = cost.flatten(1)
        kth_cost = per_object.sort(dim=1).values[:, min(self.topk, per_object.shape[1]) - 1]
        return cost < kth_cost.clamp(max=self.max_loss)[:, None, None]


@dataclass(frozen=True, kw_only=True)
class DenseCriterion:
    """The penalty-reduced focal loss of the heatmaps, and the IoU loss of the boxes.

    Attributes:
        alpha: weights positives by `alpha` and negatives by `1 - alpha`; both by 1 if negative.
        beta: the exponent that down-weights negatives near a center.
        gamma: the focal exponent that down-weights easy locations.
        epsilon: probabilities are clamped to [epsilon, 1 - epsilon].
        ignore_negatives_above: if positive, negatives with a higher probability have no loss.
        positive_weight, negative_weight, box_weight: the loss weights.
        box_loss_type: one of `BOX_LOSS_TYPES`.
        weight_boxes_by_heatmap: weight each location's box loss by its heatmap target.
        adaptive_positives: selects more positives than the centers, if given.
        sync_normalizers: average the loss normalizers over all processes.
    """

    alpha: float = 0.25
    beta: float = 4
    gamma: float = 2.0
    epsilon: float = 1e-4
    ignore_negatives_above: float = -1.0
    positive_weight: float = 1.0
    negative_weight: float = 1.0
    box_weight: float = 2.0
    box_loss_type: str = "giou"
    weight_boxes_by_heatmap: bool = False
    adaptive_positives: AdaptivePositives | None = None
    sync_normalizers: bool = True

    def __call__(
        self, outputs: DenseOutputs, targets: DenseTargets, ignored: Tensor
    ) -> dict[str, Tensor]:
        """Return the scalar losses by name. `ignored` [N*G, 1] masks out negative locations."""
        # Locations outside their box have zero weight, but must not produce NaN.
        target_distances = torch.where(targets.is_candidate[..., None], targets.distances, 1.0)
        pred_distances = outputs.distances.flatten(0, 1)[targets.neighbors]
        box_losses = compute_iou_loss(pred_distances, target_distances, self.box_loss_type)
        agnostic_heatmap = targets.heatmap.amax(1, keepdim=True)
        box_weights = targets.has_box_target.float()
        if self.weight_boxes_by_heatmap:
            box_weights *= agnostic_heatmap[targets.neighbors, 0]

        locations, is_positive = targets.centers[..., None], targets.is_positive[..., None]
        if self.adaptive_positives is not None:
            locations = targets.neighbors
            is_positive = self.adaptive_positives.select_positives(box_losses, targets)
        num_positives, total_box_weight = self._compute_normalizers(is_positive, box_weights)

        weighted = torch.where(targets.has_box_target, box_losses * box_weights, 0)
        losses = {"loss_centernet_loc": self.box_weight * weighted.sum() / total_box_weight}
        classes = targets.classes[:, None, None]
        first_channel = torch.zeros_like(classes)
        for prefix, logits, heatmap, channels in (
            ("loss_centernet", outputs.class_logits, targets.heatmap, classes),
            ("loss_centernet_agn", outputs.agnostic_logits, agnostic_heatmap, first_channel),
        ):
            if logits is not None:
                logits = logits.flatten(0, 1)
                positives = self._compute_positive_loss(logits[locations, channels], is_positive)
                losses[f"{prefix}_pos"] = positives / num_positives
                negatives = self._compute_negative_loss(logits, heatmap, ignored)
                losses[f"{prefix}_neg"] = negatives / num_positives
        return losses

    def _compute_positive_loss(self, logits: Tensor, is_positive: Tensor) -> Tensor:
        losses = positive_focal_loss(clamp_logits(logits, self.epsilon), self.gamma)
        total = (losses * is_positive).sum()
        return total * self.positive_weight * (self.alpha if self.alpha >= 0 else 1)

    def _compute_negative_loss(self, logits: Tensor, heatmap: Tensor, ignored: Tensor) -> Tensor:
        focal_kwargs = {"gamma": self.gamma, "beta": self.beta, "epsilon": self.epsilon}
        total = negative_focal_loss(
            logits, heatmap, ignored, **focal_kwargs, ignore_above=self.ignore_negatives_above
        )
        return total * self.negative_weight * (1 - self.alpha if self.alpha >= 0 else 1)

    def _compute_normalizers(self, is_positive: Tensor, box_weights: Tensor) -> tuple[Tensor, ...]:
        totals = torch.stack([is_positive.sum().float(), box_weights.sum()])
        if self.sync_normalizers and dist.is_available() and dist.is_initialized():
            dist.all_reduce(totals)
            totals /= dist.get_world_size()
        return totals.clamp(min=1).unbind()


def compute_center_probability(outputs: DenseOutputs, targets: DenseTargets) -> Tensor:
    """Return the mean predicted probability at the ground-truth centers; NaN without objects."""
    logits = outputs.main_logits.detach().flatten(0, 1)[targets.centers, targets.classes[:, None]]
    return (logits.sigmoid() * targets.is_positive).sum() / targets.is_positive.sum()
