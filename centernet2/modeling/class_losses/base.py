"""The `ClassLoss` interface and its registry. There are R RoIs and K classes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from detectron2.config import CfgNode, configurable
from detectron2.utils.registry import Registry
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.config import get_class_loss_name
from centernet2.errors import ConfigError
from centernet2.modeling.matching import IGNORED
from centernet2.ops.host_sync import should_avoid_host_sync

CLASS_LOSS_REGISTRY = Registry("CLASS_LOSS")

_MIN_LOGIT = -1e4


@dataclass
class ClassTargets:
    """The targets of a class loss.

    Attributes:
        labels: [R]; K is the background.
        frequency_weights: [K], for a loss that `uses_frequencies`.
        verified: boolean [R, K], for a loss that `uses_image_labels`. The classes of which the
            RoI's image is known to have no unannotated objects.
        incomplete: likewise, the classes of which it is known to have some.
    """

    labels: Tensor
    frequency_weights: Tensor | None = None
    verified: Tensor | None = None
    incomplete: Tensor | None = None

    def select_rows(self, indices: Tensor) -> "ClassTargets":
        """Return the targets of the RoIs that `indices` selects."""
        masks = (
            None if mask is None else mask[indices] for mask in (self.verified, self.incomplete)
        )
        return ClassTargets(self.labels[indices], self.frequency_weights, *masks)


class ClassLoss(nn.Module, ABC):
    """Defines the loss and the probabilities of a box head's logits. Its buffers are checkpointed.

    Construct it from a `CfgNode`, or from keyword arguments. A subclass implements `forward` and
    `probabilities`, and may override the other methods and these attributes.

    Attributes:
        extra_logits: the number of logits after those of the K classes.
        prior: if set, the initial sigmoid probability of every class.
        uses_frequencies, uses_image_labels: whether the loss needs these `ClassTargets` fields.
    """

    extra_logits = 1
    prior: float | None = None
    uses_frequencies = False
    uses_image_labels = False

    @configurable
    def __init__(self, *, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {"num_classes": cfg.MODEL.ROI_HEADS.NUM_CLASSES}

    @abstractmethod
    def forward(self, logits: Tensor, targets: ClassTargets) -> Tensor:
        """Return the mean loss per RoI, for float32 `logits` [R, K + extra_logits]; R > 0."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the class probabilities [R, K], for `logits` [R, K + extra_logits]."""

    def compute_valid_mean(
        self, logits: Tensor, targets: ClassTargets, num_valid: Tensor
    ) -> Tensor:
        """Return the mean loss of the `num_valid` RoIs that are not `IGNORED`; 0 without any."""
        valid = targets.labels != IGNORED
        is_builtin = type(self).__module__.startswith(str(__package__))
        if is_builtin and should_avoid_host_sync(logits) and len(logits):
            # Relabel ignored RoIs as background, with all but the last logit at `_MIN_LOGIT`.
            # Every built-in loss is then 0 for them.
            background_logits = F.pad(logits.new_full((logits.shape[1] - 1,), _MIN_LOGIT), (0, 1))
            targets = replace(targets, labels=targets.labels.where(valid, self.num_classes))
            logits = logits.where(valid[:, None], background_logits)
            return self(logits, targets) * (len(logits) / num_valid)
        if not valid.all():
            logits, targets = logits[valid], targets.select_rows(valid)
        return self(logits, targets) if len(logits) else logits.sum()

    def hardness(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the per-RoI loss [R] for hard example mining; by default, the cross-entropy."""
        classes = self.probabilities(logits)
        probabilities = torch.cat([classes, 1 - classes.sum(1, keepdim=True)], dim=1)
        return -probabilities.gather(1, labels[:, None])[:, 0].clamp(min=1e-30).log()

    def frequency_weights(self, image_counts: Tensor) -> Tensor:
        """Return `ClassTargets.frequency_weights` [K], from the training images per class [K]."""
        return image_counts

    def build_classifier(self, in_features: int) -> nn.Linear:
        """Return the layer that maps `in_features` to K + `extra_logits` logits."""
        return nn.Linear(in_features, self.num_classes + self.extra_logits)

    def one_hot(self, labels: Tensor) -> Tensor:
        """Return `labels` [R] as boolean [R, K], with all-False rows for the background."""
        return F.one_hot(labels, self.num_classes + 1)[:, :-1].bool()


LossClass = TypeVar("LossClass", bound=type[ClassLoss])


def register_class_loss(name: str) -> Callable[[LossClass], LossClass]:
    """Return a class decorator that makes `name` a value of `MODEL.ROI_BOX_HEAD.CLASS_LOSS`."""

    def register(loss_class: LossClass) -> LossClass:
        # `Registry.register` would use the name of the class.
        CLASS_LOSS_REGISTRY._do_register(name, loss_class)
        return loss_class

    return register


def build_class_loss(cfg: CfgNode) -> ClassLoss:
    """Return the class loss that `cfg` selects, or raise `ConfigError` if it is not registered."""
    name = get_class_loss_name(cfg)
    if name not in CLASS_LOSS_REGISTRY:
        raise ConfigError(
            f"MODEL.ROI_BOX_HEAD.CLASS_LOSS is '{name}', not one of "
            f"{sorted(dict(CLASS_LOSS_REGISTRY))}. Import the module that registers it first."
        )
    return CLASS_LOSS_REGISTRY.get(name)(cfg)
