"""A bit-exact implementation of Pillow's bilinear resize, for any device.

The models were trained on Pillow's output, but Pillow takes longer than a forward pass on a GPU.
"""

import functools

import torch
from torch import Tensor

from centernet2.ops.host_sync import copy_to_device_async

_PRECISION = 22  # Fractional bits of the fixed-point weights.


def resize_like_pillow(image: Tensor, height: int, width: int) -> Tensor:
    """Return the uint8 `image` [H, W, C] resized to [height, width, C]."""
    for axis, length in ((1, width), (0, height)):
        if length != image.shape[axis]:
            indices, weights = _compute_taps(image.shape[axis], length, image.device)
            shape = [-1, 1] if axis == 1 else [-1, 1, 1]
            total = torch.full((), 1 << (_PRECISION - 1), dtype=torch.int32, device=image.device)
            for index, weight in zip(indices, weights, strict=True):
                total = total.addcmul(image.index_select(axis, index), weight.view(shape))
            image = (total >> _PRECISION).byte()
    return image


@functools.lru_cache(maxsize=256)
def _compute_taps(in_size: int, out_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the input indices and their fixed-point weights, each [taps, out_size]."""
    scale = in_size / out_size
    support = max(scale, 1.0)
    centers = (torch.arange(out_size, dtype=torch.float64) + 0.5) * scale
    first = (centers - support + 0.5).long().clamp(min=0)
    end = (centers + support + 0.5).long().clamp(max=in_size)
    indices = first + torch.arange(int((end - first).max()))[:, None]
    weights = (1 - ((indices - centers + 0.5) * (1 / support)).abs()).clamp(min=0) * (indices < end)
    fixed_point = (weights / weights.sum(0) * (1 << _PRECISION) + 0.5).int()
    indices = indices.clamp(max=in_size - 1)
    return copy_to_device_async(indices, device), copy_to_device_async(fixed_point, device)
