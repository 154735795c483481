"""R-FCN's second stage, as Detectron2 RoI heads."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.roi_heads.fast_rcnn import FastRCNNOutputLayers
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.errors import ConfigError
from centernet2.modeling.rfcn.pooling import PositionSensitivePooler
from centernet2.modeling.rfcn.predictor import PositionSensitivePredictor
from centernet2.modeling.two_stage.box_predictor import disable_builtin_loss_flags
from centernet2.modeling.two_stage.roi_heads import CustomROIHeads

_PREDICTOR_DEFAULTS = {
    "fuse_scores": False,
    "objectness_is_logit": True,
    "smooth_l1_beta": 1.0,
    "test_score_thresh": 0.0,
    "test_nms_thresh": 0.3,
    "test_topk_per_image": 400,
}


@ROI_HEADS_REGISTRY.register()
class PositionSensitiveROIHeads(CustomROIHeads):
    """`box_head` is a 1x1 channel reduction of whole feature maps. The mask head is optional."""

    @configurable
    def __init__(
        self,
        *,
        num_classes: int = 80,
        in_channels: int = 2048,
        in_features: Sequence[str] = ("res5",),
        strides: Sequence[int] = (16,),
        grid_size: int = 7,
        conv_dim: int = 1024,
        use_ohem: bool = True,
        predictor_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """The defaults are the paper's.

        Args:
            num_classes: K, without the background.
            in_channels, in_features, strides: the channels, names and strides of the input levels.
            grid_size: k, the bins per side of an RoI.
            conv_dim: output channels of the 1x1 reduction.
            use_ohem: train on the `batch_size_per_image` proposals with the highest loss, instead
                of a random sample.
            predictor_kwargs: other arguments of `BoxPredictor`, such as `class_loss`.
            kwargs: other arguments of `CustomROIHeads`. Each replaces its default.
        """
        if "box_head" not in kwargs:
            kwargs["box_head"] = _build_reduction(in_channels, conv_dim)
        if "box_pooler" not in kwargs:
            kwargs["box_pooler"] = PositionSensitivePooler(grid_size, [1 / s for s in strides])
        if "box_predictor" not in kwargs:
            predictor_kwargs = {**_PREDICTOR_DEFAULTS, **(predictor_kwargs or {})}
            kwargs["box_predictor"] = PositionSensitivePredictor(
                input_shape=conv_dim,
                num_classes=num_classes,
                grid_size=grid_size,
                **predictor_kwargs,
            )
        kwargs.setdefault("proposal_matcher", Matcher([0.1, 0.5], [-1, 0, 1]))
        kwargs.setdefault("batch_size_per_image", 128)
        super().__init__(num_classes=num_classes, in_features=in_features, **kwargs)
        self.use_ohem = use_ohem
        if use_ohem:
            # OHEM also ranks the low-IoU background that random sampling ignores.
            self.proposal_matcher.labels = [max(label, 0) for label in self.proposal_matcher.labels]

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        if cfg.MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES:
            raise ConfigError("R-FCN does not support MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES.")
        return super().from_config(cfg, input_shape) | {"use_ohem": cfg.MODEL.RFCN.OHEM}

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        rfcn_cfg, names = cfg.MODEL.RFCN, cfg.MODEL.ROI_HEADS.IN_FEATURES
        shapes = [input_shape[name] for name in names]
        if min(rfcn_cfg.BINS, rfcn_cfg.CONV_DIM) < 1:
            raise ConfigError(
                "MODEL.RFCN.BINS and CONV_DIM must be positive, not "
                f"{rfcn_cfg.BINS} and {rfcn_cfg.CONV_DIM}."
            )
        if len({shape.channels for shape in shapes}) != 1:
            raise ConfigError(f"MODEL.ROI_HEADS.IN_FEATURES {names} must have equal channels.")
        reduction = _build_reduction(shapes[0].channels, rfcn_cfg.CONV_DIM)
        builtin = FastRCNNOutputLayers(
            disable_builtin_loss_flags(cfg), ShapeSpec(channels=rfcn_cfg.CONV_DIM)
        )
        (predictor,) = PositionSensitivePredictor.build_replacements(
            [builtin], cfg, grid_size=rfcn_cfg.BINS
        )
        return {
            "box_in_features": names,
            "box_head": reduction,
            "box_pooler": PositionSensitivePooler(
                rfcn_cfg.BINS, [1 / shape.stride for shape in shapes]
            ),
            "box_predictor": predictor,
        }

    def _sample_proposals(
        self, matches: Tensor, match_labels: Tensor, gt_classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        if not self.use_ohem:
            return super()._sample_proposals(matches, match_labels, gt_classes)
        labels = self._get_gt_classes(matches, match_labels, gt_classes)
        return torch.arange(len(labels), device=labels.device), labels

    def reduce_channels(self, features: dict[str, Tensor]) -> list[Tensor]:
        """Return, per level, the reduced features that the score maps are computed from."""
        return [self.box_head(features[name]) for name in self.box_in_features]

    def _forward_box(self, features: dict[str, Tensor], proposals: list[Instances]) -> Any:
        predictor = self.box_predictor
        if not self.training:
            proposals = predictor.prune_proposals(proposals)
        boxes = [rois.proposal_boxes for rois in proposals]
        layers = predictor.cls_score, predictor.bbox_pred
        predictions = self.box_pooler(self.reduce_channels(features), boxes, layers)
        if not self.training:
            return predictor.inference(predictions, proposals)[0]
        if self.use_ohem:
            return predictor.compute_ohem_losses(predictions, proposals, self.batch_size_per_image)
        return predictor.losses(predictions, proposals)


def _build_reduction(in_channels: int, out_channels: int) -> Conv2d:
    conv = Conv2d(in_channels, out_channels, 1, activation=F.relu)
    nn.init.normal_(conv.weight, std=0.01)
    nn.init.zeros_(conv.bias)
    return conv
