"""Asynchronous transfer of a training batch to a GPU. The model's `to` calls would synchronize."""

from typing import Any

import torch
from detectron2.structures import BitMasks, Boxes, Instances
from torch import Tensor

from centernet2.ops.host_sync import copy_to_device_async


def move_to_device(value: Any, device: torch.device) -> Any:
    """Return a copy of `value`, an input dict or one of its values, with tensors on `device`."""
    if isinstance(value, Tensor):
        return copy_to_device_async(value, device)
    if type(value) in (Boxes, BitMasks):
        return type(value)(copy_to_device_async(value.tensor, device))
    if type(value) is Instances:
        return Instances(value.image_size, **move_to_device(value.get_fields(), device))
    if isinstance(value, dict):
        return {key: move_to_device(item, device) for key, item in value.items()}
    return value
