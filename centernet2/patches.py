"""Changes to process-wide state, each with its reason. docs/install.md lists them for users."""

import ctypes
import functools
import importlib
import logging
import os
import platform
import sys
import warnings
from typing import Any

# `select` takes its timeout as 32-bit milliseconds.
_MAX_TIMEOUT_SECONDS = 2_000_000


def set_environment_defaults() -> None:
    """Set the variables that libraries read while loading. A value that the user set is kept."""
    # Huge pages reduce page faults on large CPU tensors. PyTorch reads this at its first tensor.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # timm downloads through huggingface_hub, which otherwise sends usage data.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def clamp_hub_timeouts() -> None:
    """Limit huggingface_hub's timeouts to 23 days. Its HTTP client overflows on longer ones."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if (seconds := os.environ.get(name, "")).isdecimal():
            os.environ[name] = str(min(int(seconds), _MAX_TIMEOUT_SECONDS))


def ignore_detectron2_warnings() -> None:
    """Filter the PyTorch warnings that Detectron2 causes and that users cannot fix."""
    # From the anchor generator.
    warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release")
    # From the RoI pooler of Detectron2 main.
    logging.getLogger("torch.fx._symbolic_trace").addFilter(
        lambda record: not record.getMessage().startswith("is_fx_tracing will return true")
    )


def import_without_torchscript(module_name: str) -> None:
    """Import `module_name` with the identity function in place of `torch.jit.script`.

    Detectron2 and fvcore call `torch.jit.script` at import time, and PyTorch 2.16 removed it.
    `torch.jit` is restored afterward, so other code never mistakes eager mode for TorchScript.
    """
    from unittest import mock  # Slow to import, and `centernet2 --help` does not need it.

    with mock.patch("torch.jit.script", lambda definition: definition, create=True):
        importlib.import_module(module_name)


def import_timm() -> Any:
    """Import and return timm, without the `wandb` that it would import for its training script."""
    if "timm" not in sys.modules and "wandb" not in sys.modules:
        sys.modules["wandb"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("timm")
        finally:
            del sys.modules["wandb"]
    return importlib.import_module("timm")


def disable_iopath_telemetry() -> None:
    """Disable event logging in Detectron2's and fvcore's path managers; it is on by default."""
    from detectron2.utils.file_io import PathManager
    from iopath.common.file_io import g_pathmgr

    for manager in (PathManager, g_pathmgr):
        manager.set_logging(False)


def replace_deform_conv(layer_class: type) -> None:
    """Make Detectron2's ResNet blocks build `layer_class`; its own layers require compiled CUDA."""
    from detectron2.modeling.backbone import resnet

    resnet.DeformConv = resnet.ModulatedDeformConv = layer_class


@functools.cache
def retain_freed_memory() -> None:
    """Make glibc reuse freed feature maps, for the rest of this process.

    By default it returns them to the kernel, which must then fault in and zero every page of the
    next ones. Blocks over 32 MiB are still returned: retaining them doubles the heap's size.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-3, 32 * 2**20)  # M_MMAP_THRESHOLD
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
