"""The sigmoid, equalization and federated losses, which differ in their negatives."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor
from torch.nn import functional as F

from centernet2.modeling.class_losses.base import ClassLoss, ClassTargets, register_class_loss


def _compute_bce(logits: Tensor, one_hot: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits[:, :-1], one_hot.float(), reduction="none")


@register_class_loss("sigmoid")
class SigmoidLoss(ClassLoss):
    """Binary cross-entropy, summed over classes. Official checkpoints have one unused logit."""

    @configurable
    def __init__(self, *, num_classes: int, prior: float = 0.01) -> None:
        super().__init__(num_classes=num_classes)
        self.prior = prior

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return super().from_config(cfg) | {"prior": cfg.MODEL.ROI_BOX_HEAD.PRIOR_PROB}

    def forward(self, logits: Tensor, targets: ClassTargets) -> Tensor:
        one_hot = self.one_hot(targets.labels)
        loss_mask = one_hot | self.get_negative_mask(one_hot, targets)
        return (_compute_bce(logits, one_hot) * loss_mask).sum() / len(logits)

    def hardness(self, logits: Tensor, labels: Tensor) -> Tensor:
        return _compute_bce(logits, self.one_hot(labels)).sum(1)

    def get_negative_mask(self, one_hot: Tensor, targets: ClassTargets) -> Tensor:
        """Return the mask of the negatives that have a loss, broadcastable to `one_hot` [R, K]."""
        return one_hot.new_ones(())

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits[:, :-1].sigmoid()


@register_class_loss("equalization")
class EqualizationLoss(SigmoidLoss):
    """Only the background, and no object of another class, is a negative for a rare class."""

    uses_frequencies = True

    @configurable
    def __init__(
        self, *, num_classes: int, prior: float = 0.001, min_frequent_images: int = 200
    ) -> None:
        """A class with fewer than `min_frequent_images` training images is rare."""
        super().__init__(num_classes=num_classes, prior=prior)
        self.min_frequent_images = min_frequent_images

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return super().from_config(cfg) | {
            "prior": cfg.MODEL.ROI_BOX_HEAD.EQL_PRIOR_PROB,
            "min_frequent_images": cfg.MODEL.ROI_BOX_HEAD.EQL_FREQ_CAT,
        }

    def frequency_weights(self, image_counts: Tensor) -> Tensor:
        return (image_counts >= self.min_frequent_images).float()

    def get_negative_mask(self, one_hot: Tensor, targets: ClassTargets) -> Tensor:
        assert targets.frequency_weights is not None
        return ~one_hot.any(1, keepdim=True) | (targets.frequency_weights > 0)


@register_class_loss("federated")
class FederatedLoss(SigmoidLoss):
    """Restricts the loss to the classes of the RoIs, plus others sampled by frequency."""

    uses_frequencies = True

    @configurable
    def __init__(
        self,
        *,
        num_classes: int,
        prior: float = 0.01,
        num_sampled_classes: int = 50,
        exponent: float = 0.5,
        uses_image_labels: bool = False,
    ) -> None:
        """
        Args:
            num_sampled_classes: the number of classes that have a loss in each iteration.
            exponent: a class is sampled in proportion to its image count to this power.
            uses_image_labels: add each image's verified classes, and remove its incomplete ones.
        """
        super().__init__(num_classes=num_classes, prior=prior)
        self.num_sampled_classes, self.exponent = num_sampled_classes, exponent
        self.uses_image_labels = uses_image_labels

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return super().from_config(cfg) | {
            "num_sampled_classes": cfg.MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CAT,
            "exponent": cfg.MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT,
            "uses_image_labels": cfg.MODEL.ROI_BOX_HEAD.FED_LOSS_IMAGE_LABELS,
        }

    def frequency_weights(self, image_counts: Tensor) -> Tensor:
        return image_counts**self.exponent

    def get_negative_mask(self, one_hot: Tensor, targets: ClassTargets) -> Tensor:
        assert targets.frequency_weights is not None
        sampled_classes = self.sample_classes(one_hot, targets.frequency_weights)
        if targets.verified is None or targets.incomplete is None:
            return sampled_classes
        return (sampled_classes | targets.verified) & ~targets.incomplete

    def sample_classes(self, one_hot: Tensor, weights: Tensor) -> Tensor:
        """Return the class mask [K]. The background uses one slot, as in the official code."""
        is_present = one_hot.any(0)
        num_free_slots = (
            self.num_sampled_classes - is_present.sum() - (~one_hot.any(1)).any().long()
        )
        # Ranking by weight over an exponential variate samples without replacement, and unlike
        # `multinomial` allows more slots than classes.
        sampling_keys = weights * ~is_present / torch.empty_like(weights).exponential_()
        rank = sampling_keys.argsort(descending=True).argsort()
        return is_present | ((rank < num_free_slots) & (sampling_keys > 0))
