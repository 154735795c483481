"""Device-specific kernels. Each has a plain PyTorch or torchvision equivalent as its test oracle.

The `triton_*` modules import Triton, so import them only where `can_use_triton` is true.
"""

import functools
import logging

import torch
from torch import Tensor

from centernet2.ops.modes import uses_gpu_kernels


def can_use_triton(x: Tensor) -> bool:
    """Whether the kernels are enabled, and apply to `x`: a non-empty CUDA tensor in eager mode."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and x.is_cuda
        and x.numel() > 0
        and x.dtype != torch.float64
        and uses_gpu_kernels()
        and is_triton_usable(x.device)
    )


@functools.cache
def is_triton_usable(device: torch.device) -> bool:
    """Run one kernel on `device`. Triton needs Linux, a C compiler and Python's headers."""
    try:
        from centernet2.ops.kernels import triton_nms

        scores = torch.ones(1, 1, device=device)
        triton_nms.apply_nms(scores.expand(1, 1, 1, 4), scores, scores.long(), [0.5], 1)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The import, the C compiler and ptxas each raise their own types.
        logging.getLogger("centernet2").warning(
            f"Triton cannot run on {device} ({error}). Using slower kernels, without CUDA graphs."
        )
        return False
    return True
