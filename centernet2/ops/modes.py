"""The execution modes, which select how `forward` computes its result.

Each is set by a context manager, for the calling thread only:

    static_shapes   `use_static_shapes`: filtered rows become padding; see `ops.static_shapes`.
    dynamic_rows    `use_dynamic_rows`: with static shapes, per-RoI layers still skip padding rows.
    valid_rows      `static_shapes.mark_valid_rows`: the rows that those layers compute.
    plain_kernels   `plain_kernels`: only PyTorch's and torchvision's public operators run.
    gpu_kernels     `use_gpu_kernels`: Triton kernels and fused cuDNN convolutions.
    folded_weights  `FoldedWeights.activate`: cached folded parameters, by `id` of the convolution.
    frozen_norms    `FrozenNorms.activate`: precomputed scale and shift, by `id` of the norm.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

ModeName = Literal[
    "static_shapes",
    "dynamic_rows",
    "valid_rows",
    "plain_kernels",
    "gpu_kernels",
    "folded_weights",
    "frozen_norms",
]

# `torch.compile` can read a thread-local attribute, but not a `ContextVar`.
_modes = threading.local()


def get_mode(name: ModeName) -> Any:
    """Return this thread's value of the mode `name`, or None if it is not set."""
    return getattr(_modes, name, None)


@contextmanager
def override_mode(name: ModeName, value: object) -> Iterator[None]:
    """Set the mode `name` to `value` for this thread, and restore it on exit."""
    previous = get_mode(name)
    setattr(_modes, name, value)
    try:
        yield
    finally:
        setattr(_modes, name, previous)


def use_static_shapes() -> AbstractContextManager[None]:
    """Return a context in which tensor shapes do not depend on tensor values."""
    return override_mode("static_shapes", True)


def is_static_shape_mode() -> bool:
    """Return whether this thread is inside `use_static_shapes`."""
    return get_mode("static_shapes") is not None


def use_dynamic_rows() -> AbstractContextManager[None]:
    """Return a context for tracing a graph whose runtime supports data-dependent shapes."""
    return override_mode("dynamic_rows", True)


def uses_dynamic_rows() -> bool:
    """Return whether this thread is inside `use_dynamic_rows`."""
    return get_mode("dynamic_rows") is not None


def plain_kernels() -> AbstractContextManager[None]:
    """Return a context in which every layer uses PyTorch's and torchvision's public operators."""
    return override_mode("plain_kernels", True)


def uses_plain_kernels() -> bool:
    """Return whether this thread is inside `plain_kernels`."""
    return get_mode("plain_kernels") is not None


def use_gpu_kernels(enabled: bool = True) -> AbstractContextManager[None]:
    """Return a context in which CUDA tensors take this package's kernels, if `enabled`."""
    return override_mode("gpu_kernels", enabled)


def uses_gpu_kernels() -> bool:
    """Return whether this thread is inside `use_gpu_kernels`, and not inside `plain_kernels`."""
    return bool(get_mode("gpu_kernels")) and not uses_plain_kernels()
