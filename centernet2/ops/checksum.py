"""Detecting changes to weights. A tensor's version counter misses writes through `.data`."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor


def compute_checksum(tensors: Iterable[Tensor]) -> bytes:
    """Return a checksum of every element of the detached floating-point `tensors`.

    Vectors are included verbatim. Each output channel of a weight is reduced to its dot product
    with a fixed random vector (Freivalds' check), at memory bandwidth. That misses only changes
    of the order of the float32 rounding error in the layer's output.
    """
    vectors = [
        tensor.flatten(1).float().mv(_get_random_vector(tensor.shape[1:].numel()))
        if tensor.dim() > 1
        else tensor.flatten()
        for tensor in tensors
    ]
    return torch.cat(vectors).float().cpu().numpy().tobytes()


def get_version(tensor: Tensor) -> tuple[int, int]:
    """Return the address and version counter of `tensor`; inference tensors have no counter."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def compute_fingerprint(*tensors: Tensor) -> tuple[object, ...]:
    """Return a cache key that changes when one of the CPU `tensors` is replaced or modified."""
    return *map(get_version, tensors), compute_checksum(map(Tensor.detach, tensors))


@functools.cache
def _get_random_vector(length: int) -> Tensor:
    return torch.rand(length, generator=torch.Generator().manual_seed(0)).float() + 1
