"""Standard and cascade RoI heads, under the names that the official configs use."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor

from centernet2.errors import ConfigError
from centernet2.modeling.class_losses import ClassFrequencies, ClassLoss
from centernet2.modeling.ignore_regions import get_ignore_regions
from centernet2.modeling.matching import IGNORED
from centernet2.modeling.prepare import prepare_module
from centernet2.modeling.two_stage.box_predictor import BoxPredictor, disable_builtin_loss_flags
from centernet2.modeling.two_stage.prototypes import PrototypeClassifier, average_in_boxes
from centernet2.modeling.two_stage.roi_labeling import (
    RoILabelingMixin,
    match_rois,
    remove_ignored_rois,
)
from centernet2.ops.boxes import clip_boxes
from centernet2.ops.modes import uses_dynamic_rows
from centernet2.ops.static_shapes import PADDING_SCORE, mark_valid_rows

# The IoU threshold and the box delta weights of each stage of CenterNet2_R50_1x.
_DEFAULT_STAGES = ((0.6, (10, 10, 5, 5)), (0.7, (20, 20, 10, 10)), (0.8, (30, 30, 15, 15)))


class _BaseROIHeads(RoILabelingMixin, StandardROIHeads):
    @configurable
    def __init__(
        self,
        *,
        num_classes: int = 80,
        in_channels: int = 256,
        in_features: Sequence[str] = ("p3", "p4", "p5", "p6", "p7"),
        strides: Sequence[int] = (8, 16, 32, 64, 128),
        class_loss: ClassLoss | None = None,
        frequencies: ClassFrequencies | None = None,
        predictor_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """The defaults are those of CenterNet2_R50_1x, or with one stage, CenterNet2-F_R50_1x.

        Args:
            num_classes: K, without the background.
            in_channels, in_features, strides: the width, names and strides of the pyramid levels.
            class_loss, frequencies: as for `BoxPredictor`. Each stage gets a copy of `class_loss`.
            predictor_kwargs: other arguments of each `BoxPredictor`, such as `test_score_thresh`.
            kwargs: arguments of `StandardROIHeads` or `CascadeROIHeads`, such as `mask_head`. Each
                replaces its default.
        """
        is_cascade = isinstance(self, CascadeROIHeads)
        stages = _DEFAULT_STAGES if is_cascade else _DEFAULT_STAGES[:1]

        def set_default_stages(name: str, build_stage: Callable[[int], Any]) -> list[Any]:
            if (key := f"{name}s" if is_cascade else name) not in kwargs:
                modules = [build_stage(index) for index in range(len(stages))]
                kwargs[key] = modules if is_cascade else modules[0]
            return kwargs[key] if is_cascade else [kwargs[key]]

        if "box_pooler" not in kwargs:
            kwargs["box_pooler"] = ROIPooler(7, [1 / stride for stride in strides], 0, "ROIAlignV2")
        set_default_stages("proposal_matcher", lambda index: Matcher([stages[index][0]], [0, 1]))
        box_heads = set_default_stages(
            "box_head",
            lambda _: FastRCNNConvFCHead(
                ShapeSpec(in_channels, *kwargs["box_pooler"].output_size),
                conv_dims=[],
                fc_dims=[1024, 1024],
            ),
        )
        set_default_stages(
            "box_predictor",
            lambda index: BoxPredictor(
                box_heads[index].output_shape,
                num_classes=num_classes,
                box2box_transform=Box2BoxTransform(stages[index][1]),
                class_loss=copy.deepcopy(class_loss),
                frequencies=frequencies,
                **(predictor_kwargs or {}),
            ),
        )
        defaults = {"batch_size_per_image": 512, "positive_fraction": 0.25}
        kwargs.setdefault("box_in_features", list(in_features))
        super().__init__(num_classes=num_classes, **defaults | kwargs)
        prepare_module(self)

    def forward(
        self, images: Any, features: Any, proposals: list[Instances], *args: Any, **kwargs: Any
    ) -> Any:
        if not uses_dynamic_rows():
            return super().forward(images, features, proposals, *args, **kwargs)
        is_cascade = isinstance(self, CascadeROIHeads)
        predictor = self.box_predictor[-1] if is_cascade else self.box_predictor
        with mark_valid_rows(torch.cat(list(map(predictor.can_exceed_threshold, proposals)))):
            return super().forward(images, features, proposals, *args, **kwargs)

    def _forward_mask(self, features: dict[str, Tensor], instances: list[Instances]) -> Any:
        if not uses_dynamic_rows():
            return super()._forward_mask(features, instances)
        with mark_valid_rows(torch.cat([item.scores for item in instances]) > PADDING_SCORE):
            return super()._forward_mask(features, instances)


@ROI_HEADS_REGISTRY.register()
class CustomROIHeads(_BaseROIHeads):
    """`StandardROIHeads` with a `BoxPredictor`: one box head, as in Faster R-CNN."""

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        kwargs = super()._init_box_head(disable_builtin_loss_flags(cfg), input_shape)
        (kwargs["box_predictor"],) = BoxPredictor.build_replacements([kwargs["box_predictor"]], cfg)
        return kwargs

    def _forward_box(self, features: dict[str, Tensor], proposals: list[Instances]) -> Any:
        if not self.training:
            proposals = self.box_predictor.prune_proposals(proposals)
        return super()._forward_box(features, proposals)


@ROI_HEADS_REGISTRY.register()
class CustomCascadeROIHeads(_BaseROIHeads, CascadeROIHeads):
    """Cascade R-CNN's heads with a `BoxPredictor` per stage. Class probabilities are averaged."""

    @configurable
    def __init__(self, *, prototypes: PrototypeClassifier | None = None, **kwargs: Any) -> None:
        """`prototypes` rescores the classes at inference, from the backbone's output "tokens"."""
        super().__init__(**kwargs)
        self.prototypes = prototypes

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        kwargs = super().from_config(cfg, input_shape)
        if cfg.MODEL.ROI_HEADS.PROTOTYPES:
            if "tokens" not in input_shape:
                raise ConfigError(
                    "MODEL.ROI_HEADS.PROTOTYPES requires MODEL.BACKBONE.NAME build_vit_backbone."
                )
            channels = input_shape["tokens"].channels
            kwargs["prototypes"] = PrototypeClassifier(kwargs["num_classes"], channels)
        return kwargs

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        kwargs = super()._init_box_head(disable_builtin_loss_flags(cfg), input_shape)
        kwargs["box_predictors"] = BoxPredictor.build_replacements(kwargs["box_predictors"], cfg)
        return kwargs

    def _forward_box(
        self,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> Any:
        levels = [features[name] for name in self.box_in_features]
        if self.training:
            assert targets is not None, "`targets` is required in training."
            return self._compute_losses(levels, proposals, targets)
        last_predictor = self.box_predictor[-1]
        # The first stage pools the proposals unclipped, as the official models were trained to.
        rois = proposals = last_predictor.prune_proposals(proposals)
        stage_probabilities = []
        for stage, predictor in enumerate(self.box_predictor):
            predictions = self._run_stage(levels, rois, stage)
            stage_probabilities.append(predictor.predict_probs(predictions, rois))
            boxes = predictor.predict_boxes(predictions, rois)
            if predictor is not last_predictor:
                rois = self._create_proposals_from_boxes(boxes, [item.image_size for item in rois])
        mean_probabilities = [
            torch.stack(stages).mean(0) for stages in zip(*stage_probabilities, strict=True)
        ]
        if self.prototypes is not None:
            stride = round(1 / self.box_pooler.level_poolers[0].spatial_scale)
            shape = levels[0].shape[2] * stride, levels[0].shape[3] * stride
            images = zip(mean_probabilities, features["tokens"], rois, strict=True)
            mean_probabilities = [
                self.prototypes.rescore(
                    probabilities, average_in_boxes(tokens, item.proposal_boxes.tensor, shape)
                )
                for probabilities, tokens, item in images
            ]
        return last_predictor.select_detections(boxes, mean_probabilities, proposals)

    def _compute_losses(
        self, levels: list[Tensor], rois: list[Instances], targets: list[Instances]
    ) -> dict[str, Tensor]:
        losses = {}
        for stage, predictor in enumerate(self.box_predictor):
            predictions = self._run_stage(levels, rois, stage)
            with get_event_storage().name_scope(f"stage{stage}"):
                for name, loss in predictor.losses(predictions, rois).items():
                    losses[f"{name}_stage{stage}"] = loss
            if stage + 1 < self.num_cascade_stages:
                with torch.no_grad():
                    boxes = predictor.predict_boxes(predictions, rois)
                    rois = self._label_refined_boxes(boxes, rois, stage + 1, targets)
        return losses

    def _label_refined_boxes(
        self,
        boxes: Sequence[Tensor],
        previous_rois: list[Instances],
        stage: int,
        targets: list[Instances],
    ) -> list[Instances]:
        """Return the labeled RoIs of `stage`, from the `boxes` predicted for `previous_rois`."""
        refined_rois = self._create_proposals_from_boxes(
            boxes, [rois.image_size for rois in previous_rois]
        )
        images = zip(refined_rois, previous_rois, targets, get_ignore_regions(targets), strict=True)
        for rois, previous, gt_instances, regions in images:
            matches, labels = match_rois(self.proposal_matchers[stage], rois, gt_instances, regions)
            valid = rois.proposal_boxes.nonempty() & (previous.gt_classes != IGNORED)
            labels = labels.where(valid, IGNORED)
            rois.gt_classes = self._get_gt_classes(matches, labels, gt_instances.gt_classes)
            if previous.has("image_labels"):
                rois.image_labels = previous.image_labels
            if len(gt_instances):
                rois.gt_boxes = gt_instances.gt_boxes[matches]
        with get_event_storage().name_scope(f"stage{stage}"):
            self._log_sample_counts(refined_rois)
        return list(map(remove_ignored_rois, refined_rois))

    def _create_proposals_from_boxes(
        self, boxes: Sequence[Tensor], image_sizes: list[tuple[int, int]]
    ) -> list[Instances]:
        proposals = []
        for image_boxes, size in zip(boxes, image_sizes, strict=True):
            # Detectron2 raises on non-finite boxes. Emptying them lets the iteration be skipped.
            clipped_boxes = Boxes(clip_boxes(image_boxes.detach().nan_to_num(0, 0, 0), size))
            proposals.append(Instances(size, proposal_boxes=clipped_boxes))
        return proposals
