"""Ignore regions: parts of a training image that no stage uses as background.

A model input may have "ignore_regions", [G, 4] in the pixels of its "image". Annotated objects
inside a region are still foreground.

Detectron2 passes only an input's "instances" to the proposal generator and the RoI heads. A forward
pre-hook therefore replaces them with `InputInstances`, which refer back to the whole input.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.modeling import ROIHeads
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.structures import Instances, pairwise_iou
from torch import Tensor, nn

from centernet2.modeling.matching import IGNORED
from centernet2.ops.host_sync import copy_to_device_async
from centernet2.ops.ignore_regions import find_boxes_in_regions


class InputInstances(Instances):
    """Ground-truth instances that keep their `model_input` when they are moved or indexed."""

    def __init__(self, instances: Instances, model_input: Mapping[str, Any]) -> None:
        super().__init__(instances.image_size, **instances.get_fields())
        self._model_input = model_input

    def to(self, *args: Any, **kwargs: Any) -> "InputInstances":
        return InputInstances(super().to(*args, **kwargs), self._model_input)

    def __getitem__(self, index: Any) -> "InputInstances":
        return InputInstances(super().__getitem__(index), self._model_input)


def get_model_input(gt_instances: Instances) -> Mapping[str, Any]:
    """Return the input that `gt_instances` came from; empty for plain `Instances`."""
    return gt_instances._model_input if isinstance(gt_instances, InputInstances) else {}


def get_ignore_regions(gt_instances: Sequence[Instances]) -> list[Tensor]:
    """Return each image's ignore regions, [G, 4] on the device of its ground truth. G may be 0."""
    return [
        copy_to_device_async(
            get_model_input(instances).get("ignore_regions", torch.zeros(0, 4)),
            instances.gt_boxes.device,
        )
        for instances in gt_instances
    ]


def mask_ignore_regions(
    labels: Tensor, boxes: Tensor, regions: Tensor, image_size: tuple[int, int]
) -> Tensor:
    """Relabel the background boxes that lie in an ignore region as `IGNORED`.

    Args:
        labels: [B], a matcher's labels: 1 for foreground, 0 for background, or `IGNORED`.
        boxes, regions: [B, 4] and [G, 4], in pixels.
        image_size: (height, width).

    Returns:
        The updated labels [B].
    """
    if not len(regions):
        return labels
    in_region = find_boxes_in_regions(boxes, regions, image_size)
    return labels.masked_fill((labels == 0) & in_region, IGNORED)


def register_ignore_region_hooks(model: nn.Module) -> None:
    """Make ignore regions reach every stage of the meta-architecture `model`. Idempotent.

    RoI heads that do not declare `handles_ignore_regions` get their proposals filtered.
    """
    register_pre_hook_once(model, _wrap_instances)
    for module in model.modules():
        if isinstance(module, ROIHeads) and not getattr(module, "handles_ignore_regions", False):
            register_pre_hook_once(module, _filter_proposals)


def register_pre_hook_once(module: nn.Module, hook: Any) -> None:
    """Register `hook` as a forward pre-hook of `module`, unless it already is one."""
    if hook not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(hook)


def _wrap_instances(model: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not (model.training and args):
        return None
    batched_inputs = [
        item | {"instances": InputInstances(item["instances"], item)}
        if "instances" in item
        else item
        for item in args[0]
    ]
    return batched_inputs, *args[1:]


def _filter_proposals(roi_heads: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not roi_heads.training or len(args) < 4:
        return None
    images, features, proposals, targets = args
    proposals = _remove_ignored_proposals(proposals, targets, roi_heads.proposal_matcher)
    return images, features, proposals, targets


def _remove_ignored_proposals(
    proposals: list[Instances], targets: list[Instances], matcher: Matcher
) -> list[Instances]:
    """Remove the proposals in an ignore region, except those that `matcher` labels foreground."""
    results = []
    for rois, gt_instances, regions in zip(
        proposals, targets, get_ignore_regions(targets), strict=True
    ):
        if len(regions):
            _, labels = matcher(pairwise_iou(gt_instances.gt_boxes, rois.proposal_boxes))
            labels = mask_ignore_regions(
                labels, rois.proposal_boxes.tensor, regions, gt_instances.image_size
            )
            rois = rois[labels != IGNORED]
        results.append(rois)
    return results


class IgnoreAwareCascadeROIHeads(CascadeROIHeads):
    """Filters proposals before each stage, as both the boxes and the IoU threshold change."""

    def _match_and_label_boxes(
        self, proposals: list[Instances], stage: int, targets: list[Instances]
    ) -> list[Instances]:
        proposals = _remove_ignored_proposals(proposals, targets, self.proposal_matchers[stage])
        return super()._match_and_label_boxes(proposals, stage, targets)
