"""Finding the boxes and locations in ignore regions, whose objects are not individually labeled."""

import torch
from detectron2.structures import Boxes, pairwise_ioa
from torch import Tensor

from centernet2.ops.boxes import clip_boxes

_MIN_IOA = 0.5


def find_boxes_in_regions(boxes: Tensor, regions: Tensor, image_size: tuple[int, int]) -> Tensor:
    """Find the boxes that have at least half of their area in one ignore region.

    Args:
        boxes: [B, 4], (x1, y1, x2, y2) in pixels. Only the area inside the image counts.
        regions: [G, 4], in the same format.
        image_size: (height, width).

    Returns:
        A boolean mask [B].
    """
    clipped = Boxes(clip_boxes(boxes.nan_to_num(0, 0, 0), image_size))
    return (pairwise_ioa(Boxes(regions), clipped) >= _MIN_IOA).any(0)


def find_locations_in_regions(regions: Tensor, height: int, width: int) -> Tensor:
    """Find the feature map locations that intersect an ignore region.

    Args:
        regions: [N, G, 4], (x1, y1, x2, y2) in feature map coordinates. An all-zero row is padding.
        height, width: the size of the feature map.

    Returns:
        A boolean mask [N, height, width].
    """
    x1, y1, x2, y2 = regions.floor()[..., None].unbind(2)
    rows, columns = (torch.arange(length, device=regions.device) for length in (height, width))
    in_rows = (y1 <= rows) & (rows <= y2) & (regions != 0).any(2, keepdim=True)
    in_columns = (x1 <= columns) & (columns <= x2)
    return in_rows.float().mT @ in_columns.float() > 0
