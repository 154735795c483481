"""Detic's cascade RoI heads."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.modeling.roi_heads.mask_head import MaskRCNNConvUpsampleHead
from detectron2.structures import Boxes, Instances
from torch import Tensor

from centernet2.modeling.detic.predictor import DeticBoxPredictor
from centernet2.modeling.two_stage.box_predictor import disable_builtin_loss_flags
from centernet2.modeling.two_stage.roi_heads import CustomCascadeROIHeads
from centernet2.ops.host_sync import should_avoid_host_sync
from centernet2.ops.modes import is_static_shape_mode

TRAINABLE_EMBEDDINGS = "rand"
"""The value of `ZEROSHOT_WEIGHT_PATH` that makes the embeddings a parameter."""


@ROI_HEADS_REGISTRY.register()
class DeticCascadeROIHeads(CustomCascadeROIHeads):
    """`CustomCascadeROIHeads` with a `DeticBoxPredictor` per stage."""

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        kwargs = CascadeROIHeads._init_box_head(disable_builtin_loss_flags(cfg), input_shape)
        head_cfg = cfg.MODEL.ROI_BOX_HEAD
        classifier_kwargs = {
            "embedding_dim": head_cfg.ZEROSHOT_WEIGHT_DIM,
            "temperature": head_cfg.NORM_TEMP,
            "is_trainable": head_cfg.ZEROSHOT_WEIGHT_PATH == TRAINABLE_EMBEDDINGS,
        }
        # Sampling the classifier's columns gives the federated loss, without its stored weights.
        if is_dynamic := cfg.MODEL.DYNAMIC_CLASSIFIER and not head_cfg.USE_FED_LOSS:
            cfg = cfg.clone()
            cfg.MODEL.ROI_BOX_HEAD.update(
                USE_FED_LOSS=True, FED_LOSS_NUM_CAT=cfg.MODEL.NUM_SAMPLE_CATS
            )
        kwargs["box_predictors"] = DeticBoxPredictor.build_replacements(
            kwargs["box_predictors"],
            cfg,
            classifier_kwargs=classifier_kwargs if head_cfg.USE_ZEROSHOT_CLS else None,
            one_class_per_proposal=cfg.MODEL.ROI_HEADS.ONE_CLASS_PER_PROPOSAL,
        )
        for predictor in kwargs["box_predictors"] if is_dynamic else ():
            predictor.register_buffer("freq_weight", predictor.freq_weight, persistent=False)
        return kwargs

    def _forward_mask(self, features: dict[str, Tensor], instances: list[Instances]) -> Any:
        """At inference, compute a class-agnostic mask once for all detections of the same box."""
        if self.training or not self._can_share_masks(instances[0].pred_boxes.tensor):
            return super()._forward_mask(features, instances)
        unique_instances, inverse_indices = [], []
        for detections in instances:
            boxes, indices = detections.pred_boxes.tensor.unique(dim=0, return_inverse=True)
            classes = indices.new_zeros(len(boxes))
            unique_instances.append(
                Instances(detections.image_size, pred_boxes=Boxes(boxes), pred_classes=classes)
            )
            inverse_indices.append(indices)
        segmented = super()._forward_mask(features, unique_instances)
        for detections, source, indices in zip(instances, segmented, inverse_indices, strict=True):
            detections.pred_masks = source.pred_masks[indices]
        return instances

    def _can_share_masks(self, boxes: Tensor) -> bool:
        return (
            self.mask_on
            and isinstance(self.mask_head, MaskRCNNConvUpsampleHead)
            and self.mask_head.predictor.out_channels == 1
            and not (is_static_shape_mode() or should_avoid_host_sync(boxes))
        )
