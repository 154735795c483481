"""Detic's output layers. There are R RoIs, K classes and D embedding dimensions."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.modeling.two_stage.box_predictor import BoxPredictor
from centernet2.ops.kernels.linear import linear


class ZeroShotClassifier(nn.Module):
    """Computes logits as the scaled cosine of a projected RoI feature and each class's embedding.

    Attributes:
        zs_weight: [D, K + 1], unit columns and then zeros for the background. It is random until
            a checkpoint or `CustomRCNN.initialize_classes` sets it.
    """

    zs_weight: Tensor

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        embedding_dim: int = 512,
        temperature: float = 50.0,
        is_trainable: bool = False,
    ) -> None:
        """
        Args:
            in_features, num_classes, embedding_dim: the box head's width, K and D.
            temperature: the logit at a cosine of 1.
            is_trainable: make the embeddings a parameter instead of a buffer.
        """
        super().__init__()
        self.temperature = temperature
        self.linear = nn.Linear(in_features, embedding_dim)
        embeddings = F.normalize(torch.rand(num_classes, embedding_dim) - 0.5)
        weight = convert_to_classifier_weight(embeddings)
        if is_trainable:
            self.zs_weight = nn.Parameter(weight)
        else:
            self.register_buffer("zs_weight", weight)

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits [R, K + 1] of the features `x` [R, in_features]."""
        return linear(self.temperature * F.normalize(self.linear(x)), self.zs_weight.T, None)


def convert_to_classifier_weight(embeddings: Tensor) -> Tensor:
    """Return `embeddings` [K, D] in the layout of `ZeroShotClassifier.zs_weight`."""
    return F.pad(embeddings.T, (0, 1)).contiguous()


class DeticBoxPredictor(BoxPredictor):
    """A `BoxPredictor` that can have a `ZeroShotClassifier` and a two-layer box regressor."""

    def __init__(
        self,
        input_shape: ShapeSpec | int,
        *,
        classifier_kwargs: dict[str, Any] | None = None,
        one_class_per_proposal: bool = False,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            classifier_kwargs: those of `ZeroShotClassifier`. With None, both layers are linear.
            one_class_per_proposal: detect only the highest-scoring class of each RoI.
            input_shape, kwargs: as for `BoxPredictor`.
        """
        super().__init__(input_shape, **kwargs)
        self.one_class_per_proposal = one_class_per_proposal
        if classifier_kwargs is None:
            return
        if self.class_loss.extra_logits != 1:
            raise ValueError(f"USE_ZEROSHOT_CLS does not support {type(self.class_loss).__name__}.")
        output_layer: nn.Linear = self.bbox_pred  # type: ignore[has-type]
        width = output_layer.in_features
        self.cls_score: Any = ZeroShotClassifier(width, self.num_classes, **classifier_kwargs)
        self.bbox_pred = nn.Sequential(nn.Linear(width, width), nn.ReLU(), output_layer)
        c2_xavier_fill(self.bbox_pred[0])

    def select_detections(
        self, boxes: Sequence[Tensor], probabilities: Sequence[Tensor], proposals: list[Instances]
    ) -> list[Instances]:
        if self.one_class_per_proposal:
            probabilities = [
                scores * (scores == scores[:, :-1].amax(1, keepdim=True))
                for scores in probabilities
            ]
        return super().select_detections(boxes, probabilities, proposals)
