"""Avoiding host-device syncs, which drain a GPU's queue of kernels.

The host synchronizes when it reads a value, needs a data-dependent shape, or copies from pageable
memory. A CPU executes synchronously, so there it is faster to remove invalid rows immediately.
"""

from typing import Any

import torch
from torch import Tensor

from centernet2.ops.static_shapes import make_vector

_SYNCHRONOUS_DEVICES = {"cpu"}


def should_avoid_host_sync(x: Tensor) -> bool:
    """Return whether operations on `x` should mask rows instead of counting or removing them."""
    return x.device.type not in _SYNCHRONOUS_DEVICES


def copy_to_device_async(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor.to(device)` without a host-device sync. Raises during CUDA graph capture."""
    if tensor.is_cpu and device.type == "cuda" and tensor.numel():
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("A CUDA graph cannot hold a copy from temporary host memory.")
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def make_constant(values: Any, like: Tensor) -> Tensor:
    """Return `like.new_tensor(values)` without a host-device sync, for a small nested list."""
    tensor = torch.tensor(values, dtype=like.dtype)
    if is_capturing(like):
        # A graph would replay a copy from host memory that has since been freed.
        return make_vector(tensor.flatten().tolist(), like).view(tensor.shape)
    return copy_to_device_async(tensor, like.device)


def is_capturing(x: Tensor) -> bool:
    """Return whether operations on `x` are being captured into a CUDA graph."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
