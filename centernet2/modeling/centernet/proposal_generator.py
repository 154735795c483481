"""The dense head as a Detectron2 proposal generator."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from centernet2.errors import ConfigError
from centernet2.modeling.centernet.decode import Decoder
from centernet2.modeling.centernet.head import CenterNetHead, DenseOutputs, Grid
from centernet2.modeling.centernet.losses import (
    BOX_LOSS_TYPES,
    AdaptivePositives,
    DenseCriterion,
    compute_center_probability,
)
from centernet2.modeling.centernet.targets import BatchObjects, TargetAssigner, compute_size_ranges
from centernet2.modeling.ignore_regions import get_ignore_regions
from centernet2.modeling.prepare import prepare_module
from centernet2.ops.host_sync import make_constant
from centernet2.ops.ignore_regions import find_locations_in_regions

# The settings in which the first stage of CenterNet2_R50_1x differs from the config defaults.
_PROPOSAL_CRITERION = DenseCriterion(
    positive_weight=0.5, negative_weight=0.5, box_weight=1.0, ignore_negatives_above=0.85
)
_PROPOSAL_DECODER = Decoder(score_thresh=1e-4, nms_thresh=0.9, post_nms_topk=256)


@PROPOSAL_GENERATOR_REGISTRY.register()
class CenterNet(nn.Module):
    """Detects objects as heatmap peaks on a feature pyramid, and regresses their boxes.

    Attributes:
        center_probability: `compute_center_probability` of the last training batch.
        objectness_is_logit: False, as `objectness_logits` holds probabilities. A proposal generator
            without this attribute is assumed to output logits.
    """

    objectness_is_logit = False

    @configurable
    def __init__(
        self,
        *,
        num_classes: int | None = None,
        in_channels: int = 256,
        in_features: Sequence[str] = ("p3", "p4", "p5", "p6", "p7"),
        strides: Sequence[int] = (8, 16, 32, 64, 128),
        head: CenterNetHead | None = None,
        assigner: TargetAssigner | None = None,
        criterion: DenseCriterion | None = None,
        train_decoder: Decoder | None = None,
        test_decoder: Decoder | None = None,
        outputs_proposals: bool | None = None,
    ) -> None:
        """
        Args:
            num_classes: None for class-agnostic proposals with the defaults of CenterNet2_R50_1x;
                K for a one-stage detector with the defaults of CenterNet-FPN_R50_1x.
            in_channels, in_features, strides: the width, names and strides of the pyramid levels.
            head, assigner, criterion, train_decoder, test_decoder: replace the default components.
            outputs_proposals: whether RoI heads consume the boxes; by default, if class-agnostic.
        """
        super().__init__()
        is_agnostic = num_classes is None
        self.in_features = list(in_features)
        head = head or CenterNetHead(
            in_channels=in_channels,
            strides=strides,
            num_classes=num_classes,
            agnostic_heatmap=is_agnostic,
        )
        self.centernet_head = prepare_module(head)
        self.assigner = assigner or TargetAssigner(size_ranges=compute_size_ranges(head.strides))
        if is_agnostic:
            criterion = criterion or _PROPOSAL_CRITERION
            test_decoder = test_decoder or replace(_PROPOSAL_DECODER)
            train_decoder = train_decoder or replace(
                _PROPOSAL_DECODER, pre_nms_topk=4000, post_nms_topk=2000
            )
        self.criterion = criterion or DenseCriterion(adaptive_positives=AdaptivePositives())
        self.train_decoder = train_decoder or Decoder()
        self.test_decoder = test_decoder or Decoder()
        self.outputs_proposals = is_agnostic if outputs_proposals is None else outputs_proposals
        self.center_probability: Tensor | None = None

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        head_cfg = cfg.MODEL.CENTERNET
        _validate_config(head_cfg, input_shape)
        return {
            "in_features": head_cfg.IN_FEATURES,
            "head": _build_head(head_cfg, input_shape[head_cfg.IN_FEATURES[0]].channels),
            "assigner": TargetAssigner(
                size_ranges=head_cfg.SOI,
                min_overlap=head_cfg.HM_MIN_OVERLAP,
                min_radius=head_cfg.MIN_RADIUS,
                clamp_centers=cfg.INPUT.NOT_CLAMP_BOX,
            ),
            "criterion": _build_criterion(head_cfg),
            "train_decoder": _build_decoder(head_cfg, "TRAIN"),
            "test_decoder": _build_decoder(head_cfg, "TEST"),
            "outputs_proposals": head_cfg.ONLY_PROPOSAL or head_cfg.AS_PROPOSAL,
        }

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        gt_instances: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """
        Args:
            images: the batch, of which only the image sizes are used.
            features: the backbone's outputs [N, C, H, W], by name.
            gt_instances: per image, `gt_boxes` and `gt_classes`. Required in training.

        Returns:
            `Instances` per image, and the losses, which are empty at inference. Proposals have
            `proposal_boxes` and `objectness_logits`, a probability as in the official models.
            At inference they also have `pred_boxes`, `scores` and `pred_classes`.
        """
        outputs = self.centernet_head([features[name] for name in self.in_features])
        if not self.training:
            return self._decode_instances(self.test_decoder, outputs, images), {}
        assert gt_instances is not None, "`gt_instances` is required in training."
        objects = build_batch_objects(gt_instances)
        targets = self.assigner(objects, outputs.grid, outputs.main_logits.shape[2])
        self.center_probability = compute_center_probability(outputs, targets)
        proposals = []
        if self.outputs_proposals:
            proposals = self._decode_instances(self.train_decoder, outputs, images)
        ignored = _find_ignored_locations(get_ignore_regions(gt_instances), outputs.grid)
        return proposals, self.criterion(outputs, targets, ignored)

    def _decode_instances(
        self, decoder: Decoder, outputs: DenseOutputs, images: ImageList
    ) -> list[Instances]:
        results = []
        for size, (xyxy, scores, classes) in zip(images.image_sizes, decoder(outputs), strict=True):
            boxes = Boxes(xyxy)
            fields: dict[str, Any] = {}
            if self.outputs_proposals:
                fields.update(proposal_boxes=boxes, objectness_logits=scores)
            # In training, Detectron2 appends the ground truth, which has none of these fields.
            if not self.training:
                fields.update(pred_boxes=boxes, scores=scores, pred_classes=classes)
            results.append(Instances(size, **fields))
        return results


def build_batch_objects(gt_instances: list[Instances]) -> BatchObjects:
    """Concatenate the `gt_boxes` and `gt_classes` of all images."""
    classes = [instances.gt_classes for instances in gt_instances]
    sizes = [instances.image_size for instances in gt_instances]
    size_table = (
        torch.stack(sizes) if isinstance(sizes[0], Tensor) else make_constant(sizes, classes[0])
    )
    return BatchObjects(
        boxes=torch.cat([instances.gt_boxes.tensor for instances in gt_instances]),
        classes=torch.cat(classes),
        image_indices=torch.cat([torch.full_like(labels, i) for i, labels in enumerate(classes)]),
        image_sizes=size_table.flip(1),
    )


def _find_ignored_locations(regions: Sequence[Tensor], grid: Grid) -> Tensor:
    """Return the mask [N*G, 1] of the locations that overlap an ignore region."""
    if not any(map(len, regions)):
        return regions[0].new_zeros(len(regions) * sum(grid.level_sizes), 1, dtype=torch.bool)
    boxes = pad_sequence(list(regions), batch_first=True)
    levels = zip(grid.shapes, grid.strides, strict=True)
    masks = [
        find_locations_in_regions(boxes / stride, *shape).flatten(1) for shape, stride in levels
    ]
    return torch.cat(masks, dim=1).view(-1, 1)


def _validate_config(head_cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> None:
    backbone_strides = {name: shape.stride for name, shape in input_shape.items()}
    if [backbone_strides.get(name) for name in head_cfg.IN_FEATURES] != list(head_cfg.FPN_STRIDES):
        raise ConfigError(
            f"MODEL.CENTERNET.IN_FEATURES {head_cfg.IN_FEATURES} and FPN_STRIDES "
            f"{head_cfg.FPN_STRIDES} do not match the backbone's strides, {backbone_strides}."
        )
    if len(head_cfg.SOI) != len(head_cfg.IN_FEATURES):
        raise ConfigError("MODEL.CENTERNET.SOI must have one size range for each of IN_FEATURES.")
    if head_cfg.ONLY_PROPOSAL and not head_cfg.WITH_AGN_HM:
        raise ConfigError("MODEL.CENTERNET.ONLY_PROPOSAL requires WITH_AGN_HM.")
    if head_cfg.LOC_LOSS_TYPE not in BOX_LOSS_TYPES:
        raise ConfigError(f"MODEL.CENTERNET.LOC_LOSS_TYPE must be one of {BOX_LOSS_TYPES}.")


def _build_head(head_cfg: CfgNode, in_channels: int) -> CenterNetHead:
    return CenterNetHead(
        in_channels=in_channels,
        strides=head_cfg.FPN_STRIDES,
        num_classes=None if head_cfg.ONLY_PROPOSAL else head_cfg.NUM_CLASSES,
        agnostic_heatmap=head_cfg.WITH_AGN_HM,
        num_shared_convs=head_cfg.NUM_SHARE_CONVS,
        num_cls_convs=head_cfg.NUM_CLS_CONVS,
        num_box_convs=head_cfg.NUM_BOX_CONVS,
        norm=head_cfg.NORM,
        deformable=head_cfg.USE_DEFORMABLE,
        prior_prob=head_cfg.PRIOR_PROB,
    )


def _build_criterion(head_cfg: CfgNode) -> DenseCriterion:
    adaptive = AdaptivePositives(head_cfg.MORE_POS_THRESH, head_cfg.MORE_POS_TOPK)
    return DenseCriterion(
        alpha=head_cfg.HM_FOCAL_ALPHA,
        beta=head_cfg.HM_FOCAL_BETA,
        gamma=head_cfg.LOSS_GAMMA,
        epsilon=head_cfg.SIGMOID_CLAMP,
        ignore_negatives_above=head_cfg.IGNORE_HIGH_FP,
        positive_weight=head_cfg.POS_WEIGHT,
        negative_weight=head_cfg.NEG_WEIGHT,
        box_weight=head_cfg.REG_WEIGHT,
        box_loss_type=head_cfg.LOC_LOSS_TYPE,
        weight_boxes_by_heatmap=not head_cfg.NOT_NORM_REG,
        adaptive_positives=adaptive if head_cfg.MORE_POS else None,
        sync_normalizers=not head_cfg.NO_REDUCE,
    )


def _build_decoder(head_cfg: CfgNode, mode: str) -> Decoder:
    return Decoder(
        score_thresh=head_cfg.INFERENCE_TH,
        peaks_only=head_cfg.CENTER_NMS,
        pre_nms_topk=head_cfg[f"PRE_NMS_TOPK_{mode}"],
        nms_thresh=0.0 if head_cfg.NOT_NMS or head_cfg.CENTER_NMS else head_cfg[f"NMS_TH_{mode}"],
        post_nms_topk=head_cfg[f"POST_NMS_TOPK_{mode}"],
    )
