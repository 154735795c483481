"""Detectron2's region proposal network, with ignore regions and no host-device syncs."""

import torch
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from detectron2.utils.memory import retry_if_cuda_oom
from torch import Tensor
from torch.nn import functional as F

from centernet2.modeling.ignore_regions import get_ignore_regions, mask_ignore_regions
from centernet2.modeling.matching import IGNORED, get_padding_mask, match_boxes, sample_labels
from centernet2.modeling.scalar_logging import log_scalars
from centernet2.modeling.two_stage.box_regression import apply_deltas, compute_box_reg_loss
from centernet2.ops.boxes import clip_boxes
from centernet2.ops.host_sync import should_avoid_host_sync
from centernet2.ops.iou import compute_pairwise_iou
from centernet2.ops.nms_ops import apply_nms
from centernet2.ops.static_shapes import filter_by_mask, select_topk


class OptimizedRPN(RPN):
    """Unlike `RPN`, drops non-finite proposals in training, so the iteration can be skipped."""

    @torch.no_grad()
    def label_and_sample_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return, per image, the labels [A] of all anchors and their matched boxes [A, 4]."""
        all_anchors, labels, boxes = Boxes.cat(anchors), [], []
        for instances, regions in zip(gt_instances, get_ignore_regions(gt_instances), strict=True):
            is_padding = get_padding_mask(instances)
            anchor_labels, matches = self._label_and_sample_image_anchors(
                all_anchors, instances.gt_boxes, regions, instances.image_size, is_padding
            )
            labels.append(anchor_labels)
            # In an image without objects, every match index is 0.
            boxes.append(F.pad(instances.gt_boxes.tensor, (0, 0, 0, 1))[matches])
        return labels, boxes

    def _label_and_sample_image_anchors(
        self,
        anchors: Boxes,
        gt_boxes: Boxes,
        regions: Tensor,
        image_size: tuple[int, int],
        excluded: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return each anchor's label [A], `IGNORED` unless sampled, and its object's index [A].

        Args:
            regions: [G, 4], the image's ignore regions.
            excluded: boolean [M], the objects that no anchor may match.
        """
        iou = retry_if_cuda_oom(compute_pairwise_iou)(gt_boxes.tensor, anchors.tensor)
        if excluded is not None:
            iou.masked_fill_(excluded[:, None].to(iou.device), -1)
        matched = retry_if_cuda_oom(match_boxes)(self.anchor_matcher, iou)
        matches, labels = (tensor.to(anchors.device) for tensor in matched)
        if self.anchor_boundary_thresh >= 0:
            labels.masked_fill_(
                ~anchors.inside_box(image_size, self.anchor_boundary_thresh), IGNORED
            )
        labels = mask_ignore_regions(labels, anchors.tensor, regions, image_size)
        indices, sampled_labels = sample_labels(
            labels, self.batch_size_per_image, self.positive_fraction, 0
        )
        return torch.full_like(labels, IGNORED).scatter_(0, indices, sampled_labels), matches

    def losses(
        self,
        anchors: list[Boxes],
        logits: list[Tensor],
        labels: list[Tensor],
        deltas: list[Tensor],
        gt_boxes: list[Tensor],
    ) -> dict[str, Tensor]:
        """Return the losses of `RPN.losses`, computed on the sampled anchors only."""
        if self.box_reg_loss_type != "smooth_l1":
            return super().losses(anchors, logits, labels, deltas, gt_boxes)
        all_labels = torch.cat(labels)
        indices = self._get_sampled_indices(all_labels, len(labels))
        sampled_labels, all_anchors = all_labels[indices], Boxes.cat(anchors).tensor
        sampled_logits, sampled_deltas = (
            torch.cat(levels, 1).flatten(0, 1)[indices] for levels in (logits, deltas)
        )
        boxes = all_anchors[indices % len(all_anchors)], torch.cat(gt_boxes)[indices]
        counts = torch.stack([sampled_labels == 1, sampled_labels == 0]).sum(1)
        positives, negatives = counts / len(labels)
        log_scalars({"rpn/num_pos_anchors": positives, "rpn/num_neg_anchors": negatives})
        sums = (
            self._compute_objectness_loss(sampled_logits, sampled_labels),
            self._compute_localization_loss(sampled_deltas, *boxes, sampled_labels == 1),
        )
        return self._normalize_losses(*sums, len(labels))

    def _get_sampled_indices(self, labels: Tensor, num_images: int = 1) -> Tensor:
        """Return the indices of the sampled anchors; on a GPU, padded with `IGNORED` ones."""
        if not should_avoid_host_sync(labels):
            return (labels != IGNORED).nonzero()[:, 0]
        return labels.topk(min(self.batch_size_per_image * num_images, len(labels))).indices

    def _compute_objectness_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(
            logits.float(), (labels == 1).float(), (labels != IGNORED).float(), reduction="sum"
        )

    def _compute_localization_loss(
        self, deltas: Tensor, anchors: Tensor, gt_boxes: Tensor, is_foreground: Tensor
    ) -> Tensor:
        transform, beta = self.box2box_transform, self.smooth_l1_beta
        return compute_box_reg_loss(transform, deltas, anchors, gt_boxes, is_foreground, beta).sum()

    def _normalize_losses(
        self, objectness_loss: Tensor, localization_loss: Tensor, num_images: int
    ) -> dict[str, Tensor]:
        losses = {"loss_rpn_cls": objectness_loss, "loss_rpn_loc": localization_loss}
        return {
            name: loss / (self.batch_size_per_image * num_images) * self.loss_weight.get(name, 1.0)
            for name, loss in losses.items()
        }

    @torch.no_grad()
    def predict_proposals(
        self,
        anchors: list[Boxes],
        logits: list[Tensor],
        deltas: list[Tensor],
        image_sizes: list[tuple[int, int]],
    ) -> list[Instances]:
        """Return each image's `proposal_boxes` and `objectness_logits`, after NMS."""
        return [
            Instances(size, proposal_boxes=Boxes(boxes[:, 0]), objectness_logits=scores)
            for index, size in enumerate(image_sizes)
            for boxes, scores in [self._select_proposals(index, anchors, logits, deltas, size)]
        ]

    def _select_proposals(
        self,
        image_index: int,
        anchors: list[Boxes],
        logits: list[Tensor],
        deltas: list[Tensor],
        clip_size: tuple[int, int] | None,
    ) -> tuple[Tensor, Tensor]:
        """Return boxes [P, boxes per anchor, 4] and logits [P]. NMS uses an anchor's first box."""
        per_level = [
            self._decode_level(
                level, level_anchors.tensor, level_logits[image_index], level_deltas[image_index]
            )
            for level, (level_anchors, level_logits, level_deltas) in enumerate(
                zip(anchors, logits, deltas, strict=True)
            )
        ]
        xyxy, scores, levels = map(torch.cat, zip(*per_level, strict=True))
        valid = xyxy.isfinite().all(1) & scores.isfinite()
        boxes = xyxy.nan_to_num(0, 0, 0).view(len(scores), -1, 4)
        if clip_size is not None:
            boxes = clip_boxes(boxes, clip_size)
        valid &= (boxes[..., 2:] - boxes[..., :2] > self.min_box_size).flatten(1).all(1)
        scores, boxes, levels = filter_by_mask(valid, scores, boxes, levels)
        post_nms_topk = self.post_nms_topk[self.training]
        keep, scores = apply_nms(boxes[:, 0], scores, levels, self.nms_thresh, post_nms_topk)
        return boxes[keep], scores

    def _decode_level(
        self, level: int, anchors: Tensor, logits: Tensor, deltas: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        scores, indices = select_topk(logits.float(), self.pre_nms_topk[self.training])
        boxes = apply_deltas(self.box2box_transform, deltas[indices], anchors[indices])
        return boxes, scores, torch.full_like(indices, level)
