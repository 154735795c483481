"""The double anchor RPN: each of A anchors predicts an objectness logit and two boxes."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import StandardRPNHead
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.errors import ConfigError
from centernet2.modeling.ignore_regions import get_ignore_regions
from centernet2.modeling.matching import get_padding_mask
from centernet2.modeling.prepare import prepare_module
from centernet2.modeling.two_stage.rpn import OptimizedRPN
from centernet2.ops.joint_nms import apply_crossover
from centernet2.ops.static_shapes import PADDING_SCORE

# One image's box pairs [P, 2, 4] and objectness logits [P].
Pairs = tuple[Tensor, Tensor]


class PairRPN(OptimizedRPN):
    """An RPN branch that matches anchors to the principal part, and also regresses the other."""

    @configurable
    def __init__(
        self,
        *,
        head_is_principal: bool,
        in_channels: int = 256,
        in_features: Sequence[str] = ("p2", "p3", "p4", "p5", "p6"),
        strides: Sequence[int] = (4, 8, 16, 32, 64),
        clip_to_image: bool = False,
        **kwargs: Any,
    ) -> None:
        """The defaults are those of DoubleAnchor_R50_CrowdHuman.

        Args:
            head_is_principal: whether anchors match head boxes, and not body boxes.
            in_channels, in_features, strides: the channels, names and strides of the input levels.
            clip_to_image: clip proposals to the image.
            kwargs: arguments of Detectron2's `RPN`, such as `anchor_generator`. Each replaces its
                default. A `head` must have `box_dim=8`.
        """
        if "anchor_generator" not in kwargs:
            size, ratios = (16, [0.5, 1, 2]) if head_is_principal else (32, [1, 2, 3])
            sizes = [[size << level] for level in range(len(strides))]
            kwargs["anchor_generator"] = DefaultAnchorGenerator(
                sizes=sizes, aspect_ratios=ratios, strides=strides, offset=0
            )
        if "head" not in kwargs:
            num_anchors = kwargs["anchor_generator"].num_anchors[0]
            kwargs["head"] = StandardRPNHead(
                in_channels=in_channels, num_anchors=num_anchors, box_dim=8
            )
        defaults = {
            "anchor_matcher": Matcher([0.3, 0.7], [0, -1, 1], allow_low_quality_matches=True),
            "box2box_transform": Box2BoxTransform((1, 1, 1, 1)),
            "batch_size_per_image": 256,
            "positive_fraction": 0.5,
            "pre_nms_topk": (2000, 1000),
            "post_nms_topk": (2000, 1000),
            "smooth_l1_beta": 1.0,
        }
        super().__init__(in_features=in_features, **defaults | kwargs)
        self.head_is_principal, self.clip_to_image = head_is_principal, clip_to_image

    @classmethod
    def from_config(  # type: ignore[override]
        cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec], head_is_principal: bool
    ) -> dict[str, Any]:
        if cfg.MODEL.RPN.BBOX_REG_LOSS_TYPE != "smooth_l1":
            raise ConfigError("DoubleAnchorRPN requires MODEL.RPN.BBOX_REG_LOSS_TYPE smooth_l1.")
        cfg, method_cfg = cfg.clone(), cfg.MODEL.DOUBLE_ANCHOR
        if head_is_principal:
            cfg.MODEL.ANCHOR_GENERATOR.update(
                SIZES=method_cfg.HEAD_ANCHOR_SIZES, ASPECT_RATIOS=method_cfg.HEAD_ASPECT_RATIOS
            )
        shapes = [input_shape[name] for name in cfg.MODEL.RPN.IN_FEATURES]
        return super().from_config(cfg, input_shape) | {
            "head": StandardRPNHead(cfg, shapes, box_dim=8),
            "head_is_principal": head_is_principal,
            "clip_to_image": cfg.INPUT.VISIBLE_BODIES,
        }

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        gt_instances: list[Instances] | None = None,
    ) -> tuple[list[Pairs], dict[str, Tensor]]:
        """
        Returns:
            Each image's pairs, with the principal part first; and the losses by name.
        """
        levels = [features[name] for name in self.in_features]
        anchors = self.anchor_generator(levels)
        logits, deltas = self.rpn_head(levels)
        logits = [x.permute(0, 2, 3, 1).flatten(1).float() for x in logits]
        deltas = [x.permute(0, 2, 3, 1).reshape(len(x), -1, 8).float() for x in deltas]
        with torch.no_grad():
            pairs = [
                self._select_proposals(
                    i, anchors, logits, deltas, size if self.clip_to_image else None
                )
                for i, size in enumerate(images.image_sizes)
            ]
        if not self.training:
            return pairs, {}
        assert gt_instances is not None, "Training requires gt_instances."
        all_anchors, regions = Boxes.cat(anchors), get_ignore_regions(gt_instances)
        per_image = zip(
            torch.cat(logits, 1), torch.cat(deltas, 1), gt_instances, regions, strict=True
        )
        sums = torch.stack([self._sum_losses(all_anchors, *image) for image in per_image]).sum(0)
        return pairs, self._normalize_losses(sums[0], sums[1], len(gt_instances))

    def _sum_losses(
        self, anchors: Boxes, logits: Tensor, deltas: Tensor, gt: Instances, regions: Tensor
    ) -> Tensor:
        """Return one image's objectness and box loss [2], for `logits` [A], `deltas` [A, 8]."""
        no_head = ~gt.gt_has_head
        if self.head_is_principal:
            regions = torch.cat([regions, gt.gt_head_boxes.tensor * no_head[:, None]])
        gt_boxes = [gt.gt_boxes, gt.gt_head_boxes][:: -1 if self.head_is_principal else 1]
        excluded = no_head if self.head_is_principal else get_padding_mask(gt)
        labels, matches = self._label_and_sample_image_anchors(
            anchors, gt_boxes[0], regions, gt.image_size, excluded
        )
        indices = self._get_sampled_indices(labels)
        labels, matches = labels[indices], matches[indices]
        # Without ground truth every match is index 0, so one padding row is appended.
        principal, attached = (F.pad(boxes.tensor, (0, 0, 0, 1))[matches] for boxes in gt_boxes)
        has_both_boxes = (labels == 1) & F.pad(gt.gt_has_head, (0, 1))[matches]
        sampled, deltas = anchors.tensor[indices], deltas[indices]
        compute_loss = self._compute_localization_loss
        box_loss = compute_loss(deltas[:, :4], sampled, principal, labels == 1)
        box_loss = box_loss + compute_loss(deltas[:, 4:], sampled, attached, has_both_boxes)
        return torch.stack([self._compute_objectness_loss(logits[indices], labels), box_loss])


@PROPOSAL_GENERATOR_REGISTRY.register()
class DoubleAnchorRPN(nn.Module):
    """Proposes pairs from head anchors. Crossover replaces their bodies with the body branch's."""

    @configurable
    def __init__(
        self,
        *,
        head_body: PairRPN,
        body_head: PairRPN,
        crossover: tuple[bool, bool] = (True, False),
        crossover_iou_thresh: float = 0.5,
        keep_originals: bool = False,
    ) -> None:
        """
        Args:
            head_body, body_head: the branches with head anchors and with body anchors.
            crossover: whether to apply proposal crossover in training, and at inference.
            crossover_iou_thresh: the IoU above which a body proposal replaces a pair's body.
            keep_originals: in training, also keep the pairs from before crossover.
        """
        super().__init__()
        self.head_body, self.body_head = prepare_module(head_body), prepare_module(body_head)
        self.crossover = {True: crossover[0], False: crossover[1]}  # By `self.training`.
        self.crossover_iou_thresh, self.keep_originals = crossover_iou_thresh, keep_originals

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        method_cfg = cfg.MODEL.DOUBLE_ANCHOR
        return {
            "head_body": PairRPN(cfg, input_shape, head_is_principal=True),
            "body_head": PairRPN(cfg, input_shape, head_is_principal=False),
            "crossover": (method_cfg.CROSSOVER, method_cfg.CROSSOVER_TEST),
            "crossover_iou_thresh": method_cfg.CROSSOVER_IOU,
            "keep_originals": method_cfg.CROSSOVER_KEEPS_ORIGINALS,
        }

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        gt_instances: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """As `RPN.forward`, but the proposals also have `proposal_head_boxes`."""
        pairs, branch_losses = self.head_body(images, features, gt_instances)
        losses = {f"{name}_head_body": loss for name, loss in branch_losses.items()}
        if self.training or self.crossover[False]:
            body_pairs, branch_losses = self.body_head(images, features, gt_instances)
            losses |= {f"{name}_body_head": loss for name, loss in branch_losses.items()}
        if self.crossover[self.training]:
            pairs = [
                self._cross_over(image_pairs, boxes[:, 0] * (logits[:, None] > PADDING_SCORE))
                for image_pairs, (boxes, logits) in zip(pairs, body_pairs, strict=True)
            ]
        proposals = [
            Instances(
                size,
                proposal_head_boxes=Boxes(boxes[:, 0]),
                proposal_boxes=Boxes(boxes[:, 1]),
                objectness_logits=logits,
            )
            for size, (boxes, logits) in zip(images.image_sizes, pairs, strict=True)
        ]
        return proposals, losses

    def _cross_over(self, proposals: Pairs, body_boxes: Tensor) -> Pairs:
        pairs, logits = proposals
        heads, bodies = pairs.unbind(1)
        bodies = apply_crossover(bodies, body_boxes, self.crossover_iou_thresh)
        crossed = torch.stack([heads, bodies], dim=1)
        if not (self.training and self.keep_originals):
            return crossed, logits
        changed = (crossed != pairs).flatten(1).any(1)
        return torch.cat([crossed, pairs[changed]]), torch.cat([logits, logits[changed]])
