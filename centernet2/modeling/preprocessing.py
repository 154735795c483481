"""Normalizes and pads a list of images into one batch."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import ImageList
from torch import Tensor
from torch.nn import functional as F


def preprocess_images(model: Any, batched_inputs: list[dict[str, Any]]) -> ImageList:
    """Detectron2's `preprocess_image`, with the sizes kept as numbers that an export can follow.

    Args:
        batched_inputs: each has "image" [3, H, W]. If they also have "image_size", a tensor
            (height, width) on the model's device, the images are already padded to one shape whose
            sides are multiples of `get_padding_multiple(model)`.
    """
    images = [item["image"].to(model.device, non_blocking=True) for item in batched_inputs]
    if isinstance(batched_inputs[0].get("image_size"), Tensor):
        return _mask_padding(model, images, [item["image_size"] for item in batched_inputs])
    sizes = [(image.shape[1], image.shape[2]) for image in images]
    height, width = compute_padded_shape(sizes, max(model.backbone.size_divisibility, 1))
    # A CPU cannot vectorize over interleaved channels, so planes are five times as fast.
    normalized = [(image.contiguous() - model.pixel_mean) / model.pixel_std for image in images]
    padded = [
        F.pad(image, (0, width - columns, 0, height - rows))
        for image, (rows, columns) in zip(normalized, sizes, strict=True)
    ]
    return ImageList(torch.stack(padded), sizes)


def compute_padded_shape(sizes: Sequence[Sequence[int]], multiple: int) -> tuple[int, int]:
    """The smallest (height, width) of multiples of `multiple` that holds each of `sizes`."""
    height, width = (
        (max(sides) + multiple - 1) // multiple * multiple for sides in zip(*sizes, strict=True)
    )
    return height, width


def get_padding_multiple(model: Any) -> int | None:
    """What `model` pads image sides to a multiple of; None unless it uses `preprocess_images`."""
    preprocess = getattr(type(model), "preprocess_image", None)
    if preprocess is OptimizedRCNN.preprocess_image:
        uses_padded_batch = not _has_padding_constraints(model)
    else:
        uses_padded_batch = preprocess is preprocess_images
    return max(model.backbone.size_divisibility, 1) if uses_padded_batch else None


def _mask_padding(model: Any, images: list[Tensor], sizes: list[Tensor]) -> ImageList:
    # Stacked channels-last, which is the layout that the first convolution takes.
    batch = torch.stack([image.permute(1, 2, 0) for image in images])
    heights, widths = torch.stack(sizes).view(-1, 2, 1, 1, 1).unbind(1)
    rows, columns = (torch.arange(side, device=batch.device) for side in batch.shape[1:3])
    is_padding = (rows.view(-1, 1, 1) >= heights) | (columns.view(-1, 1) >= widths)
    normalized = (batch - model.pixel_mean.flatten()).div_(model.pixel_std.flatten())
    return ImageList(normalized.masked_fill_(is_padding, 0).permute(0, 3, 1, 2), sizes)


def _has_padding_constraints(model: Any) -> bool:
    return any(getattr(model.backbone, "padding_constraints", {}).values())


class OptimizedRCNN(GeneralizedRCNN):
    def preprocess_image(self, batched_inputs: list[dict[str, Any]]) -> ImageList:
        if _has_padding_constraints(self):
            return super().preprocess_image(batched_inputs)
        return preprocess_images(self, batched_inputs)
