"""The keypoint branches on one feature map, with their losses and keypoint prediction."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from centernet2.modeling.triplets.branch import (
    CENTER,
    CORNERS,
    KeypointBranch,
    build_center_pools,
    build_corner_pools,
)
from centernet2.modeling.triplets.decode import Keypoints, find_topk_peaks
from centernet2.modeling.triplets.losses import (
    compute_embedding_losses,
    compute_heatmap_loss,
    compute_offset_loss,
)
from centernet2.modeling.triplets.targets import assign_keypoints
from centernet2.ops.ignore_regions import find_locations_in_regions


class TripletHead(nn.ModuleDict):
    """A `KeypointBranch` per keypoint type. `KeypointTriplets` documents the arguments."""

    def __init__(
        self,
        channels: int,
        norm: str,
        num_classes: int,
        cascade_pooling: bool,
        center_pooling: bool,
        use_central_region: bool,
    ) -> None:
        super().__init__()
        pools = {
            name: build_corner_pools(name, channels, norm, cascade_pooling) for name in CORNERS
        }
        if use_central_region:
            pools[CENTER] = build_center_pools(channels, norm, center_pooling)
        for name in pools:
            self[name] = KeypointBranch(pools[name], channels, norm, num_classes, name in CORNERS)

    def losses(
        self,
        x: Tensor,
        gt_boxes: list[Tensor],
        gt_classes: list[Tensor],
        ignore_regions: list[Tensor],
    ) -> tuple[dict[str, Tensor], Tensor]:
        """
        Args:
            x: [N, C, H, W].
            gt_boxes, gt_classes, ignore_regions: per image, with boxes in feature coordinates.

        Returns:
            The unweighted losses by name, and the mean predicted probability at the ground-truth
            keypoints, which is NaN if there are none.
        """
        object_counts = list(map(len, gt_classes))
        classes = torch.cat(gt_classes)
        images = torch.cat([torch.full_like(labels, i) for i, labels in enumerate(gt_classes)])
        heatmap_losses, offset_losses, embeddings, gt_logits, unique_masks = [], [], {}, [], []
        regions = pad_sequence(ignore_regions, batch_first=True)
        ignored = find_locations_in_regions(regions, *x.shape[2:])[:, None]
        branch: Any
        for name, branch in self.items():
            logits, features = branch(x)
            targets = assign_keypoints(name, torch.cat(gt_boxes), classes, images, logits.shape)
            columns, rows = targets.locations.unbind(1)
            gt_logits.append(logits[images, classes, rows, columns])
            _, num_classes, height, width = logits.shape
            flat_indices = ((images * num_classes + classes) * height + rows) * width + columns
            unique_masks.append(_mark_first_occurrences(flat_indices))
            heatmap_losses.append(
                compute_heatmap_loss(
                    logits, targets.heatmap, ignored, gt_logits[-1], unique_masks[-1]
                )
            )
            offsets, embeddings[name] = branch.predict_at_locations(
                features, images, targets.locations
            )
            offset_losses.append(compute_offset_loss(offsets, targets.offsets))
        corner_embeddings = (embeddings[name].split(object_counts) for name in CORNERS)
        pull, push = torch.stack(list(map(compute_embedding_losses, *corner_embeddings))).mean(0)
        heatmap_loss, offset_loss = (
            torch.stack(heatmap_losses).sum(),
            torch.stack(offset_losses).sum(),
        )
        is_unique = torch.cat(unique_masks)
        probability = (torch.cat(gt_logits).detach().sigmoid() * is_unique).sum() / is_unique.sum()
        return {
            "heat": heatmap_loss,
            "offset": offset_loss,
            "pull": pull,
            "push": push,
        }, probability

    def predict_keypoints(self, keypoint_type: str, x: Tensor, topk: int) -> Keypoints:
        """Return the `topk` keypoints of each view in `x` [N, C, H, W], in feature coordinates."""
        branch: Any = self[keypoint_type]
        logits, features = branch(x)
        peaks = find_topk_peaks(logits.sigmoid(), topk)
        views = torch.arange(len(x), device=x.device).repeat_interleave(peaks.scores.shape[1])
        offsets, embeddings = branch.predict_at_locations(
            features, views, peaks.points.flatten(0, 1)
        )
        return peaks._replace(
            points=peaks.points + offsets.view(peaks.points.shape),
            embeddings=None if embeddings is None else embeddings.view_as(peaks.scores),
        )


def _mark_first_occurrences(values: Tensor) -> Tensor:
    """Return a mask [M] of the `values` [M] that equal no earlier one, without a host sync."""
    sorted_values, order = values.sort(stable=True)
    is_first = sorted_values.diff(prepend=sorted_values[:1] - 1) > 0
    return torch.empty_like(is_first).scatter_(0, order, is_first)
