"""Matches RoIs to the ground truth, labels them, and samples them for training.

An RoI that is excluded from training gets the class `IGNORED`. On a CPU it is then removed. On a
GPU its row stays, since removing it would require a host-device sync.
"""

from typing import Any

import torch
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator.proposal_utils import add_ground_truth_to_proposals
from detectron2.structures import Instances, pairwise_iou
from torch import Tensor
from torch.nn import functional as F

from centernet2.modeling.ignore_regions import get_ignore_regions, mask_ignore_regions
from centernet2.modeling.matching import IGNORED, get_padding_mask, match_boxes, sample_labels
from centernet2.modeling.scalar_logging import log_scalars
from centernet2.modeling.two_stage.image_labels import attach_image_labels
from centernet2.ops.host_sync import should_avoid_host_sync
from centernet2.ops.static_shapes import PADDING_SCORE


class RoILabelingMixin:
    """Overrides the proposal sampling of Detectron2's `ROIHeads`, without host-device syncs."""

    handles_ignore_regions = handles_image_labels = True
    num_classes: int
    batch_size_per_image: int
    positive_fraction: float
    proposal_append_gt: bool
    proposal_matcher: Matcher

    @torch.no_grad()
    def label_and_sample_proposals(
        self, proposals: list[Instances], targets: list[Instances]
    ) -> list[Instances]:
        """Return each image's sampled RoIs, with `gt_classes` and their matched `gt_*` fields."""
        images = zip(proposals, targets, get_ignore_regions(targets), strict=True)
        sampled = [self._label_and_sample_rois(*image) for image in images]
        attach_image_labels(self, targets, sampled)
        self._log_sample_counts(sampled)
        return sampled

    def _label_and_sample_rois(
        self, rois: Instances, gt_instances: Instances, regions: Tensor
    ) -> Instances:
        if self.proposal_append_gt:
            (rois,) = add_ground_truth_to_proposals([gt_instances], [rois])
        return self._sample_matched_rois(
            rois, gt_instances, *match_rois(self.proposal_matcher, rois, gt_instances, regions)
        )

    def _sample_matched_rois(
        self, rois: Instances, gt_instances: Instances, matches: Tensor, labels: Tensor
    ) -> Instances:
        """Sample `rois`, given `match_rois`'s output, and copy their matches' `gt_*` fields."""
        if (gt_padding_mask := get_padding_mask(gt_instances)) is not None:
            is_padding = rois.objectness_logits == PADDING_SCORE
            if self.proposal_append_gt:
                is_padding[len(rois) - len(gt_instances) :] = gt_padding_mask
            labels = labels.masked_fill(is_padding, IGNORED)
        sampled_indices, classes = self._sample_proposals(matches, labels, gt_instances.gt_classes)
        rois = rois[sampled_indices]
        rois.gt_classes = classes
        if len(gt_instances):
            gt_indices = matches[sampled_indices]
            for name, field in gt_instances.get_fields().items():
                if name.startswith("gt_") and not rois.has(name):
                    rois.set(name, field[gt_indices])
        return remove_ignored_rois(rois)

    def _sample_proposals(
        self, matches: Tensor, labels: Tensor, gt_classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        classes = self._get_gt_classes(matches, labels, gt_classes)
        return sample_labels(
            classes, self.batch_size_per_image, self.positive_fraction, self.num_classes
        )

    def _get_gt_classes(self, matches: Tensor, labels: Tensor, gt_classes: Tensor) -> Tensor:
        # In an image without objects, every match index is 0.
        padded_classes = gt_classes if len(gt_classes) else F.pad(gt_classes, (0, 1))
        classes = padded_classes[matches].masked_fill_(labels == 0, self.num_classes)
        return classes.masked_fill_(labels == IGNORED, IGNORED)

    def _log_sample_counts(self, proposals: list[Instances]) -> None:
        classes = torch.cat([rois.gt_classes for rois in proposals])
        counts = torch.stack([classes != IGNORED, classes == self.num_classes]).sum(1)
        num_samples, num_background = counts / len(proposals)
        log_scalars(
            {
                "roi_head/num_fg_samples": num_samples - num_background,
                "roi_head/num_bg_samples": num_background,
            }
        )


def match_rois(
    matcher: Any, rois: Instances, gt_instances: Instances, regions: Tensor
) -> tuple[Tensor, Tensor]:
    """Match one image's `rois` to `gt_instances` by IoU, and apply its ignore `regions` [G, 4].

    Returns:
        Each RoI's matched object index [R] and its label [R]: 1, 0 or `IGNORED`.
    """
    matches, labels = match_boxes(matcher, pairwise_iou(gt_instances.gt_boxes, rois.proposal_boxes))
    return matches, mask_ignore_regions(
        labels, rois.proposal_boxes.tensor, regions, gt_instances.image_size
    )


def remove_ignored_rois(rois: Instances) -> Instances:
    """Return `rois` without the class `IGNORED`, unless that requires a host-device sync."""
    if should_avoid_host_sync(rois.gt_classes) or (keep := rois.gt_classes != IGNORED).all():
        return rois
    return rois[keep]
