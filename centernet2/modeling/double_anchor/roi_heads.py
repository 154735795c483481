"""Double Anchor R-CNN's RoI heads, which classify and regress both boxes of R pairs."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator.proposal_utils import add_ground_truth_to_proposals
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import Tensor, nn

from centernet2.errors import ConfigError
from centernet2.modeling.ignore_regions import mask_ignore_regions
from centernet2.modeling.matching import IGNORED, match_boxes
from centernet2.modeling.prepare import prepare_module
from centernet2.modeling.two_stage.box_predictor import (
    BoxPredictor,
    Predictions,
    get_foreground_scores,
)
from centernet2.modeling.two_stage.roi_heads import CustomROIHeads
from centernet2.ops.boxes import clip_boxes
from centernet2.ops.static_shapes import filter_entries_by_mask

_PREDICTOR_DEFAULTS = {
    "fuse_scores": False,
    "objectness_is_logit": True,
    "smooth_l1_beta": 1.0,
    "test_score_thresh": 0.01,
    "test_nms_thresh": 0.5,
    "test_topk_per_image": -1,
}


@ROI_HEADS_REGISTRY.register()
class PairROIHeads(CustomROIHeads):
    """`box_head` and `box_predictor` process body boxes; the `head_` modules, head boxes."""

    @configurable
    def __init__(
        self,
        *,
        num_classes: int = 1,
        in_features: Sequence[str] = ("p2", "p3", "p4", "p5"),
        strides: Sequence[int] = (4, 8, 16, 32),
        head_box_head: nn.Module | None = None,
        head_box_predictor: BoxPredictor | None = None,
        aggregate_features: bool = True,
        body_weight: float = 0.8,
        head_nms_thresh: float | None = 0.5,
        clip_to_image: bool = False,
        predictor_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """The defaults are those of DoubleAnchor_R50_CrowdHuman.

        Args:
            num_classes, in_features, strides, predictor_kwargs: as for `CustomROIHeads`.
            head_box_head, head_box_predictor: as `box_head` and `box_predictor`, for head boxes.
                By default, copies of them.
            aggregate_features: replace both predictors' classifiers by ones that read the
                concatenated body and head features.
            body_weight: the body's weight in the joint score, from 0 to 1.
            head_nms_thresh: Joint NMS's IoU threshold for heads. With None, scores and NMS use
                only the body.
            clip_to_image: clip body boxes to the image.
            kwargs: other arguments of `CustomROIHeads`, such as `in_channels`.
        """
        kwargs.setdefault("proposal_matcher", Matcher([0.5], [0, 1]))
        kwargs.setdefault("positive_fraction", 0.5)
        kwargs["predictor_kwargs"] = {**_PREDICTOR_DEFAULTS, **(predictor_kwargs or {})}
        super().__init__(
            num_classes=num_classes, in_features=in_features, strides=strides, **kwargs
        )
        self.head_box_head = head_box_head or copy.deepcopy(self.box_head)
        self.head_box_predictor = head_box_predictor or copy.deepcopy(self.box_predictor)
        if aggregate_features:
            predictors = self.box_predictor, self.head_box_predictor
            for predictor in predictors:
                predictor.build_classifier(sum(p.bbox_pred.in_features for p in predictors))
        prepare_module(self)
        self.aggregate_features, self.body_weight = aggregate_features, body_weight
        self.head_nms_thresh, self.clip_to_image = head_nms_thresh, clip_to_image

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        method_cfg, box_cfg = cfg.MODEL.DOUBLE_ANCHOR, cfg.MODEL.ROI_BOX_HEAD
        if cfg.MODEL.MASK_ON or box_cfg.TRAIN_ON_PRED_BOXES or box_cfg.MULT_PROPOSAL_SCORE:
            raise ConfigError(
                "PairROIHeads does not support MASK_ON, TRAIN_ON_PRED_BOXES or MULT_PROPOSAL_SCORE."
            )
        if not (box_cfg.CLS_AGNOSTIC_BBOX_REG and box_cfg.NUM_FC):
            raise ConfigError(
                "PairROIHeads requires ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG and NUM_FC."
            )
        if method_cfg.JOINT_NMS and cfg.MODEL.ROI_HEADS.SOFT_NMS:
            raise ConfigError("ROI_HEADS.SOFT_NMS requires MODEL.DOUBLE_ANCHOR.JOINT_NMS False.")
        if not 0 <= method_cfg.BODY_SCORE_WEIGHT <= 1:
            raise ConfigError("MODEL.DOUBLE_ANCHOR.BODY_SCORE_WEIGHT must be from 0 to 1.")
        body, head = super().from_config(cfg, input_shape), cls._init_box_head(cfg, input_shape)
        return body | {
            "head_box_head": head["box_head"],
            "head_box_predictor": head["box_predictor"],
            "aggregate_features": method_cfg.AGGREGATE,
            "body_weight": method_cfg.BODY_SCORE_WEIGHT,
            "head_nms_thresh": method_cfg.HEAD_NMS_THRESH if method_cfg.JOINT_NMS else None,
            "clip_to_image": cfg.INPUT.VISIBLE_BODIES,
        }

    def _label_and_sample_rois(
        self, rois: Instances, gt_instances: Instances, ignore_regions: Tensor
    ) -> Instances:
        """Label a pair as foreground only if both of its boxes match the same person."""
        no_head, num_proposals = ~gt_instances.gt_has_head, len(rois)
        ignore_regions = torch.cat(
            [ignore_regions, gt_instances.gt_boxes.tensor * no_head[:, None]]
        )
        if self.proposal_append_gt:
            gt_pairs = Instances(
                rois.image_size,
                gt_boxes=gt_instances.gt_boxes,
                proposal_head_boxes=gt_instances.gt_head_boxes,
            )
            (rois,) = add_ground_truth_to_proposals([gt_pairs], [rois])
        ious = torch.minimum(
            pairwise_iou(gt_instances.gt_boxes, rois.proposal_boxes),
            pairwise_iou(gt_instances.gt_head_boxes, rois.proposal_head_boxes),
        )
        matches, labels = match_boxes(self.proposal_matcher, ious.masked_fill(no_head[:, None], -1))
        labels = mask_ignore_regions(
            labels, rois.proposal_boxes.tensor, ignore_regions, gt_instances.image_size
        )
        if self.proposal_append_gt:
            labels[num_proposals:].masked_fill_(no_head, IGNORED)
        return self._sample_matched_rois(rois, gt_instances, matches, labels)

    def _forward_box(self, features: dict[str, Tensor], proposals: list[Instances]) -> Any:
        levels = [features[name] for name in self.box_in_features]
        head_rois = list(map(_get_head_proposals, proposals))
        body_features = self.box_head(
            self.box_pooler(levels, [rois.proposal_boxes for rois in proposals])
        )
        head_features = self.head_box_head(
            self.box_pooler(levels, [rois.proposal_boxes for rois in head_rois])
        )
        aggregated = (
            torch.cat([body_features, head_features], dim=1) if self.aggregate_features else None
        )
        bodies = _run_predictor(self.box_predictor, body_features, aggregated)
        heads = _run_predictor(self.head_box_predictor, head_features, aggregated)
        if self.training:
            head_losses = self.head_box_predictor.losses(heads, head_rois)
            losses = self.box_predictor.losses(bodies, proposals)
            return losses | {f"{name}_head": loss for name, loss in head_losses.items()}
        per_image = zip(
            proposals,
            self.box_predictor.predict_boxes(bodies, proposals),
            self.head_box_predictor.predict_boxes(heads, head_rois),
            self.box_predictor.predict_probs(bodies, proposals),
            self.head_box_predictor.predict_probs(heads, head_rois),
            strict=True,
        )
        return [self._inference_single_image(*image) for image in per_image]

    def _inference_single_image(
        self,
        proposals: Instances,
        bodies: Tensor,
        heads: Tensor,
        body_scores: Tensor,
        head_scores: Tensor,
    ) -> Instances:
        """Return one image's detections, from boxes [R, 4] and probabilities [R, K + 1]."""
        weight = 1 if self.head_nms_thresh is None else self.body_weight
        scores = get_foreground_scores(weight * body_scores + (1 - weight) * head_scores, proposals)
        clipped = clip_boxes(bodies, proposals.image_size)
        valid = (bodies + heads).isfinite().all(1) & Boxes(clipped).nonempty()
        mask = (scores > self.box_predictor.test_score_thresh) & valid[:, None]
        max_detections = self.box_predictor.test_topk_per_image
        scores, rois, classes = filter_entries_by_mask(mask, scores, max_detections)
        detections = Instances(
            proposals.image_size,
            pred_boxes=Boxes((clipped if self.clip_to_image else bodies)[rois]),
            pred_head_boxes=Boxes(heads[rois]),
            scores=scores,
            pred_classes=classes,
        )
        return self.box_predictor.suppress_duplicates(detections, self.head_nms_thresh)


def _get_head_proposals(pairs: Instances) -> Instances:
    """Return the head boxes of `pairs` under the field names that a box predictor reads."""
    heads = Instances(pairs.image_size, proposal_boxes=pairs.proposal_head_boxes)
    sources = {
        "gt_classes": "gt_classes",
        "gt_boxes": "gt_head_boxes",
        "image_labels": "image_labels",
    }
    for name, source in sources.items():
        if pairs.has(source):
            heads.set(name, pairs.get(source))
    return heads


def _run_predictor(
    predictor: BoxPredictor, features: Tensor, aggregated: Tensor | None
) -> Predictions:
    """Classify from `aggregated`, if given, and regress from `features` only."""
    logits = predictor.cls_score(features if aggregated is None else aggregated)
    return logits.float(), predictor.bbox_pred(features).float()
