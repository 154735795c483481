"""The output layers of a box head, with their losses, score fusion and NMS."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec, cat
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.roi_heads.fast_rcnn import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from centernet2.errors import ConfigError
from centernet2.modeling.class_losses import (
    ClassFrequencies,
    ClassLoss,
    ClassTargets,
    SoftmaxLoss,
    build_class_loss,
)
from centernet2.modeling.matching import IGNORED
from centernet2.modeling.postprocessing import suppress_detections
from centernet2.modeling.scalar_logging import log_scalars
from centernet2.modeling.two_stage.box_regression import apply_deltas, compute_box_reg_loss
from centernet2.ops.boxes import clip_boxes
from centernet2.ops.host_sync import copy_to_device_async, is_capturing
from centernet2.ops.modes import is_static_shape_mode
from centernet2.ops.nms import filter_candidates
from centernet2.ops.static_shapes import PADDING_SCORE

Predictions = tuple[Tensor, Tensor]


class BoxPredictor(FastRCNNOutputLayers):
    """Predicts the logits of K classes and the box deltas of R RoIs, with any `ClassLoss`.

    Attributes:
        test_score_thresh: the score that a detection must exceed: one value, or [K].
    """

    freq_weight: Tensor | None
    test_score_thresh: float | Tensor

    def __init__(
        self,
        input_shape: ShapeSpec | int,
        *,
        num_classes: int = 80,
        class_loss: ClassLoss | None = None,
        frequencies: ClassFrequencies | None = None,
        fuse_scores: bool = True,
        soft_nms: bool = False,
        objectness_is_logit: bool = False,
        **kwargs: Any,
    ) -> None:
        """The defaults are those of the first cascade stage of CenterNet2_R50_1x.

        Args:
            input_shape: the box head's output shape, or its number of features.
            num_classes: K, without the background.
            class_loss: by default, `SoftmaxLoss`.
            frequencies: required to train with a loss that `uses_frequencies`.
            fuse_scores: score by the geometric mean of the class probability and the objectness.
            soft_nms: use Gaussian soft-NMS.
            objectness_is_logit: True for the proposals of an RPN, False for those of `CenterNet`.
            kwargs: other arguments of `FastRCNNOutputLayers`, such as `test_nms_thresh`.
        """
        defaults = {
            "box2box_transform": Box2BoxTransform((10, 10, 5, 5)),
            "cls_agnostic_bbox_reg": True,
            "test_score_thresh": 0.05,
            "test_nms_thresh": 0.7,
        }
        super().__init__(input_shape, num_classes=num_classes, **defaults | kwargs)
        self.class_loss = class_loss or SoftmaxLoss(num_classes=num_classes)
        if self.class_loss.num_classes != num_classes:
            raise ConfigError(
                f"`class_loss` has {self.class_loss.num_classes} classes, but `num_classes` is "
                f"{num_classes}."
            )
        self.frequencies = frequencies or ClassFrequencies(num_classes=num_classes)
        self.fuse_scores, self.test_soft_nms = fuse_scores, soft_nms
        self.objectness_is_logit = objectness_is_logit
        self.build_classifier(self.bbox_pred.in_features)
        weights = torch.ones(num_classes) if self.class_loss.uses_frequencies else None
        self.register_buffer("freq_weight", weights)

    def build_classifier(self, in_features: int) -> None:
        """Replace `cls_score` by a new classifier of the class loss, with `in_features` inputs."""
        self.cls_score: nn.Linear = self.class_loss.build_classifier(in_features)
        nn.init.normal_(self.cls_score.weight, std=0.01)
        prior = self.class_loss.prior
        nn.init.constant_(self.cls_score.bias, math.log(prior / (1 - prior)) if prior else 0)

    @classmethod
    def build_replacements(
        cls, predictors: Sequence[FastRCNNOutputLayers], cfg: CfgNode, **kwargs: Any
    ) -> list["BoxPredictor"]:
        """Return a predictor with the settings of `cfg` for each of Detectron2's `predictors`.

        Each keeps its input width and `box2box_transform`. `kwargs` go to the constructor.
        """
        frequencies = ClassFrequencies(cfg)
        generator_class = dict(PROPOSAL_GENERATOR_REGISTRY).get(cfg.MODEL.PROPOSAL_GENERATOR.NAME)
        builtin_cfg = disable_builtin_loss_flags(cfg)
        return [
            cls(
                class_loss=build_class_loss(cfg),
                frequencies=frequencies,
                fuse_scores=cfg.MODEL.ROI_BOX_HEAD.MULT_PROPOSAL_SCORE,
                soft_nms=cfg.MODEL.ROI_HEADS.SOFT_NMS,
                objectness_is_logit=getattr(generator_class, "objectness_is_logit", True),
                **cls.from_config(builtin_cfg, ShapeSpec(channels=builtin.bbox_pred.in_features))
                | {"box2box_transform": builtin.box2box_transform},
                **kwargs,
            )
            for builtin in predictors
        ]

    def forward(self, x: Tensor) -> Predictions:
        """Return float32 logits [R, K + extra_logits] and deltas [R, 4] or [R, K * 4]."""
        logits, deltas = super().forward(x)
        return logits.float(), deltas.float()

    def losses(self, predictions: Predictions, proposals: list[Instances]) -> dict[str, Tensor]:
        """Return "loss_cls" and "loss_box_reg", averaged over the RoIs that are not `IGNORED`."""
        logits, deltas = predictions
        labels, boxes, gt_boxes = gather_training_targets(proposals)
        num_valid = self._log_accuracies(logits.detach(), labels).clamp(min=1)
        if self.box_reg_loss_type == "smooth_l1":
            box_loss = self.compute_box_reg_losses(deltas, labels, boxes, gt_boxes).sum()
        else:
            box_loss = self.box_reg_loss(boxes, gt_boxes, deltas, labels) * len(labels)
        losses = {
            "loss_cls": self.class_loss.compute_valid_mean(
                logits, self._build_class_targets(labels, proposals), num_valid
            ),
            "loss_box_reg": box_loss / num_valid,
        }
        weights = self.loss_weight
        return {
            name: loss if weights.get(name, 1) == 1 else loss * weights[name]
            for name, loss in losses.items()
        }

    def compute_box_reg_losses(
        self, deltas: Tensor, labels: Tensor, boxes: Tensor, gt_boxes: Tensor
    ) -> Tensor:
        """Return the smooth L1 loss [R] of each RoI's ground-truth class; 0 unless foreground.

        Args:
            deltas: [R, 4] or [R, K * 4].
            labels, boxes, gt_boxes: the result of `gather_training_targets`.
        """
        if deltas.shape[1] > 4:
            indices = labels.clamp(0, self.num_classes - 1).view(-1, 1, 1).expand(-1, 1, 4)
            deltas = deltas.unflatten(1, (self.num_classes, 4)).gather(1, indices)[:, 0]
        is_foreground = (labels != IGNORED) & (labels < self.num_classes)
        transform, beta = self.box2box_transform, self.smooth_l1_beta
        return compute_box_reg_loss(transform, deltas, boxes, gt_boxes, is_foreground, beta)

    def _log_accuracies(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Log Detectron2's accuracies, and return the number of RoIs that are not `IGNORED`."""
        pred_classes, valid = self._compute_probabilities(logits).argmax(1), labels != IGNORED
        masks = torch.stack([valid, pred_classes == labels, pred_classes == self.num_classes])
        sums = torch.stack([masks, masks & (valid & (labels < self.num_classes))]).sum(2)
        fractions = sums / sums[:, :1]
        log_scalars(
            {
                "fast_rcnn/cls_accuracy": fractions[0, 1],
                "fast_rcnn/fg_cls_accuracy": fractions[1, 1],
                "fast_rcnn/false_negative": fractions[1, 2],
            }
        )
        return sums[0, 0]

    def _build_class_targets(self, labels: Tensor, proposals: list[Instances]) -> ClassTargets:
        # The weights are constant, and an eager step has set them before any graph capture.
        if self.freq_weight is not None and not is_capturing(labels):
            weights = self.class_loss.frequency_weights(self.frequencies.image_counts)
            self.freq_weight.copy_(copy_to_device_async(weights, labels.device))
        if not self.class_loss.uses_image_labels:
            return ClassTargets(labels, self.freq_weight)
        if not all(rois.has("image_labels") for rois in proposals):
            raise ConfigError(
                "A class loss that uses image labels requires MODEL.META_ARCHITECTURE CenterNet2, "
                "which accepts the same components as GeneralizedRCNN."
            )
        image_labels = torch.cat([rois.image_labels for rois in proposals])
        return ClassTargets(labels, self.freq_weight, *image_labels.unbind(1))

    def predict_boxes(self, predictions: Predictions, proposals: list[Instances]) -> list[Tensor]:
        """Return each image's unclipped boxes, [R, 4] or [R, K * 4]."""
        boxes = cat([rois.proposal_boxes.tensor for rois in proposals])
        pred_boxes = apply_deltas(self.box2box_transform, predictions[1], boxes)
        return list(pred_boxes.split([len(rois) for rois in proposals]))

    def predict_probs(self, predictions: Predictions, proposals: list[Instances]) -> list[Tensor]:
        """Return each image's probabilities [R, K + 1], with the background last."""
        return list(
            self._compute_probabilities(predictions[0]).split([len(rois) for rois in proposals])
        )

    def _compute_probabilities(self, logits: Tensor) -> Tensor:
        classes = self.class_loss.probabilities(logits)
        return torch.cat([classes, (1 - classes.sum(1, keepdim=True)).clamp(min=0)], dim=1)

    def prune_proposals(self, proposals: list[Instances]) -> list[Instances]:
        """Return the proposals whose fused score can exceed the threshold of some class."""
        if not self.fuse_scores or is_static_shape_mode():
            return proposals
        return [rois[self.can_exceed_threshold(rois)] for rois in proposals]

    def can_exceed_threshold(self, proposals: Instances) -> Tensor:
        """Return a mask [R] that is false for padding, and where no fused score is high enough."""
        if not self.fuse_scores:
            return proposals.objectness_logits > PADDING_SCORE
        min_score = torch.as_tensor(self.test_score_thresh).min()
        return self._get_objectness(proposals).clamp(min=0).sqrt() > min_score

    def inference(
        self, predictions: Predictions, proposals: list[Instances]
    ) -> tuple[list[Instances], None]:
        """Return each image's detections, and None for Detectron2's kept indices."""
        boxes = self.predict_boxes(predictions, proposals)
        probabilities = self.predict_probs(predictions, proposals)
        return self.select_detections(boxes, probabilities, proposals), None

    def select_detections(
        self, boxes: Sequence[Tensor], probabilities: Sequence[Tensor], proposals: list[Instances]
    ) -> list[Instances]:
        """Fuse the scores, threshold them, and apply NMS.

        Args:
            boxes: per image, [R, 4] or [R, K * 4], in pixels.
            probabilities: per image, [R, K + 1].
            proposals: those of the proposal generator, in the same order.

        Returns:
            Per image, `Instances` with `pred_boxes`, `scores` and `pred_classes`.
        """
        results = []
        for image_boxes, scores, rois in zip(boxes, probabilities, proposals, strict=True):
            if self.fuse_scores:
                scores = (scores * self._get_objectness(rois)[:, None]).sqrt()
            image_boxes = image_boxes.unflatten(1, (image_boxes.shape[1] // 4, 4))
            image_boxes, scores, classes = filter_candidates(
                clip_boxes(image_boxes, rois.image_size),
                get_foreground_scores(scores, rois),
                self.test_score_thresh,
                self.test_topk_per_image,
            )
            fields = {"pred_boxes": Boxes(image_boxes), "scores": scores, "pred_classes": classes}
            results.append(self.suppress_duplicates(Instances(rois.image_size, **fields)))
        return results

    def suppress_duplicates(
        self, instances: Instances, head_iou_threshold: float | None = None
    ) -> Instances:
        """Apply `suppress_detections` to one image, with this predictor's test settings."""
        soft_nms_threshold = self.test_score_thresh if self.test_soft_nms else None
        max_detections = self.test_topk_per_image
        return suppress_detections(
            instances, self.test_nms_thresh, max_detections, soft_nms_threshold, head_iou_threshold
        )

    def _get_objectness(self, proposals: Instances) -> Tensor:
        scores = proposals.objectness_logits
        return scores.sigmoid() if self.objectness_is_logit else scores


def get_foreground_scores(scores: Tensor, proposals: Instances) -> Tensor:
    """Return the class columns of `scores` [R, K + 1], with `PADDING_SCORE` for padding rows."""
    if not is_static_shape_mode():
        return scores[:, :-1]
    return scores[:, :-1].where(proposals.objectness_logits[:, None] > PADDING_SCORE, PADDING_SCORE)


def gather_training_targets(proposals: list[Instances]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the labels [R], boxes [R, 4] and matched ground-truth boxes [R, 4] of all RoIs."""
    labels = torch.cat([rois.gt_classes for rois in proposals])
    boxes = torch.cat([rois.proposal_boxes.tensor for rois in proposals])
    # The RoIs of an image without objects have no `gt_boxes`, and no box loss.
    gt_boxes = [rois.get_fields().get("gt_boxes", rois.proposal_boxes) for rois in proposals]
    return labels, boxes, Boxes.cat(gt_boxes).tensor


def disable_builtin_loss_flags(cfg: CfgNode) -> CfgNode:
    """Return a copy of `cfg` without the two flags that enable Detectron2 main's class losses."""
    cfg = cfg.clone()
    cfg.MODEL.ROI_BOX_HEAD.update(USE_FED_LOSS=False, USE_SIGMOID_CE=False)
    return cfg
