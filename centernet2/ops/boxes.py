"""Box operations that also take an image size held on the device."""

from torch import Tensor
from torchvision.ops import clip_boxes_to_image

ImageSize = tuple[int, int] | Tensor
"""(height, width) in pixels. As a tensor [2], it lets several image sizes share a CUDA graph."""


def clip_boxes(boxes: Tensor, image_size: ImageSize) -> Tensor:
    """Return `boxes` [..., 4], (x1, y1, x2, y2) in pixels, clipped to `image_size`."""
    if isinstance(image_size, Tensor):
        return boxes.clamp(min=0).unflatten(-1, (2, 2)).minimum(image_size.flip(0)).flatten(-2)
    return clip_boxes_to_image(boxes, image_size)
