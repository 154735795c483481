"""The softmax cross-entropy and Seesaw losses."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.modeling.class_losses.base import ClassLoss, ClassTargets, register_class_loss
from centernet2.ops.kernels.linear import linear


@register_class_loss("softmax")
class SoftmaxLoss(ClassLoss):
    """Cross-entropy over the K classes and the background."""

    def forward(self, logits: Tensor, targets: ClassTargets) -> Tensor:
        return F.cross_entropy(logits, targets.labels)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)[:, :-1]

    def hardness(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="none")


@register_class_loss("seesaw")
class SeesawLoss(ClassLoss):
    """Down-weights the negative gradient on a rarer class, unless that class is mispredicted.

    One softmax is over the K classes, and another over two objectness logits.
    """

    MIN_PROBABILITY = 0.01
    extra_logits = 2
    roi_counts: Tensor

    @configurable
    def __init__(
        self,
        *,
        num_classes: int,
        mitigation_power: float = 0.8,
        compensation_power: float = 2.0,
        temperature: float = 20.0,
    ) -> None:
        """
        Args:
            mitigation_power, compensation_power: the paper's p and q.
            temperature: the scale of the cosine classifier; 0 for a linear classifier.
        """
        super().__init__(num_classes=num_classes)
        self.mitigation_power, self.compensation_power = mitigation_power, compensation_power
        self.temperature = temperature
        # Integers, since a float32 count saturates at 2 ** 24.
        self.register_buffer("roi_counts", torch.zeros(self.num_classes, dtype=torch.int64))

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return super().from_config(cfg) | {
            "mitigation_power": cfg.MODEL.ROI_BOX_HEAD.SEESAW_P,
            "compensation_power": cfg.MODEL.ROI_BOX_HEAD.SEESAW_Q,
            "temperature": cfg.MODEL.ROI_BOX_HEAD.SEESAW_TEMPERATURE,
        }

    def build_classifier(self, in_features: int) -> nn.Linear:
        if self.temperature <= 0:
            return super().build_classifier(in_features)
        return CosineLinear(in_features, self.num_classes + self.extra_logits, self.temperature)

    def forward(self, logits: Tensor, targets: ClassTargets) -> Tensor:
        class_logits, object_logits = logits.split([self.num_classes, 2], dim=1)
        is_background = targets.labels == self.num_classes
        # Background RoIs get label 0 and weight 0, which keeps all shapes static.
        labels = targets.labels.masked_fill(is_background, 0)
        self.roi_counts.index_add_(0, labels, (~is_background).long())
        class_losses = F.cross_entropy(
            class_logits + self._compute_log_factors(class_logits.detach(), labels),
            labels,
            reduction="none",
        )
        object_loss = F.cross_entropy(object_logits, is_background.long())
        return (class_losses * ~is_background).mean() + object_loss

    def _compute_log_factors(self, class_logits: Tensor, labels: Tensor) -> Tensor:
        """Return log(mitigation * compensation), [R, K]. It is 0 for the ground-truth class."""
        log_counts = self.roi_counts.clamp(min=1).log()
        mitigation = (log_counts - log_counts[labels, None]).clamp(max=0)
        probabilities = class_logits.softmax(dim=1)
        gt_probability = probabilities.gather(1, labels[:, None]).clamp(min=self.MIN_PROBABILITY)
        compensation = (probabilities / gt_probability).clamp(min=1).log()
        return self.mitigation_power * mitigation + self.compensation_power * compensation

    def probabilities(self, logits: Tensor) -> Tensor:
        class_logits, object_logits = logits.split([self.num_classes, 2], dim=1)
        return class_logits.softmax(dim=1) * object_logits.softmax(dim=1)[:, :1]


class CosineLinear(nn.Linear):
    """A cosine classifier, in which the larger weight norms of frequent classes have no effect."""

    def __init__(self, in_features: int, out_features: int, temperature: float) -> None:
        super().__init__(in_features, out_features)
        self.temperature = temperature

    def forward(self, x: Tensor) -> Tensor:
        return linear(
            self.temperature * _normalize_rows(x), _normalize_rows(self.weight), self.bias
        )


def _normalize_rows(matrix: Tensor) -> Tensor:
    return matrix / (matrix.norm(dim=1, keepdim=True) + 1e-6)
