"""Batches images with zero padding on all four sides, as the official models do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from centernet2.ops.static_shapes import make_vector


@dataclass(frozen=True)
class CenteredImageList:
    """Like Detectron2's `ImageList`, but each image is centered and padded before normalization.

    Attributes:
        tensor: [N, 3, height, width], float32.
        origins: [N, 2], the position of each image's top-left pixel in `tensor`.
    """

    tensor: Tensor
    origins: Tensor

    @classmethod
    def from_tensors(cls, images: Sequence[Tensor], multiple: int, offset: int) -> Self:
        """Pad `images`, each [3, h, w], to the smallest sides of n * `multiple` + `offset`."""
        height, width = (
            (max(sides) - offset + multiple - 1) // multiple * multiple + offset
            for sides in zip(*(image.shape[1:] for image in images), strict=True)
        )
        padded, origins = [], []
        for image in images:
            _, image_height, image_width = image.shape
            top, left = height // 2 - image_height // 2, width // 2 - image_width // 2
            padding = left, width - image_width - left, top, height - image_height - top
            padded.append(F.pad(image.float(), padding))
            origins.append(make_vector([left, top], padded[-1]))
        return cls(torch.stack(padded), torch.stack(origins))

    def compute_scale(self, features: Tensor) -> Tensor:
        """Return (x, y) locations of `features` per pixel: 1 / stride, or more if `offset` < 0."""
        feature_size = make_vector(features.shape[:1:-1], self.tensor)
        return feature_size / make_vector(self.tensor.shape[:1:-1], self.tensor)

    def project_boxes(self, boxes: Sequence[Tensor], features: Tensor) -> list[Tensor]:
        """Map each image's `boxes` [M, 4] from its pixels to the coordinates of `features`."""
        scale, origins = self.compute_scale(features).repeat(2), self.origins.repeat(1, 2)
        return [(xyxy + origin) * scale for xyxy, origin in zip(boxes, origins, strict=True)]
