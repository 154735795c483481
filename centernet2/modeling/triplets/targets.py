"""Training targets: each object's keypoint locations, offsets and Gaussian heatmaps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from centernet2.modeling.triplets.branch import BOTTOM_RIGHT, CENTER, TOP_LEFT
from centernet2.ops.heatmaps import Gaussians
from centernet2.ops.host_sync import make_constant
from centernet2.ops.kernels.sparse import unflatten_nchw

_MIN_IOU = 0.7


@dataclass(frozen=True)
class KeypointTargets:
    """The targets of one keypoint type.

    Attributes:
        heatmap: [N, K, H, W].
        locations: [M, 2], integer (x, y).
        offsets: [M, 2], from each location to its exact keypoint.
    """

    heatmap: Tensor
    locations: Tensor
    offsets: Tensor


def compute_gaussian_radii(boxes: Tensor) -> Tensor:
    """Return integer radii [M] for `boxes` [M, 4], both in feature coordinates.

    This is about three times the radius within which a corner keeps an IoU of 0.7. The official
    models were trained with this formula.
    """
    sides = (boxes[:, 2:] - boxes[:, :2]).ceil()
    sides = sides if sides.is_mps else sides.double()  # MPS has no float64.
    linear = _MIN_IOU * sides.sum(1)
    return ((linear**2 + 4 * _MIN_IOU * (1 - _MIN_IOU) * sides.prod(1)).sqrt() - linear).long()


@torch.no_grad()
def assign_keypoints(
    keypoint_type: str, boxes: Tensor, classes: Tensor, image_indices: Tensor, shape: torch.Size
) -> KeypointTargets:
    """Compute the targets of one keypoint type for a batch.

    Args:
        keypoint_type: `TOP_LEFT`, `BOTTOM_RIGHT` or `CENTER`.
        boxes: [M, 4], in feature coordinates.
        classes, image_indices: [M], each object's class and image.
        shape: (N, K, H, W) of the heatmap.
    """
    num_images, num_classes, height, width = shape
    start, end = boxes[:, :2], boxes[:, 2:]
    points = {TOP_LEFT: start, BOTTOM_RIGHT: end, CENTER: (start + end) / 2}[keypoint_type]
    map_size = make_constant([width, height], image_indices)
    locations = torch.minimum(points.long().clamp(min=0), map_size - 1)
    radii = compute_gaussian_radii(boxes)
    sigmas = (2 * radii + 1) / (5 if keypoint_type == CENTER else 6)
    gaussians = Gaussians(
        centers=locations.float(),
        peaks=locations,
        two_sigma_squared=2 * sigmas**2,
        radii=radii,
        map_starts=image_indices * height * width,
        map_sizes=map_size.expand_as(locations),
        channels=classes,
    )
    heatmap = gaussians.draw(num_images * height * width, num_classes)
    return KeypointTargets(
        unflatten_nchw(heatmap, num_images, height, width), locations, points - locations
    )
