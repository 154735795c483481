"""Process startup: the start time, and importing Detectron2 with the patches that it requires."""

import functools
import sys
import time
from pathlib import Path

from centernet2 import patches
from centernet2.errors import InstallError

# `train --minutes` counts from here, so that it includes the time to import PyTorch.
STARTED = time.monotonic()


def is_cli_process() -> bool:
    """Return whether this process was started as `centernet2` or as `python -m centernet2`."""
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv)] == "centernet2"
    return bool(sys.argv) and Path(sys.argv[0]).name in ("centernet2", "centernet2.exe")


@functools.cache
def load_detectron2() -> None:
    """Import Detectron2 and apply the patches that concern it.

    Raises:
        InstallError: Detectron2 is missing, or was compiled for another PyTorch.
    """
    patches.ignore_detectron2_warnings()
    try:
        # This also loads the compiled extension, if there is one.
        patches.import_without_torchscript("detectron2.modeling")
    except (AttributeError, ImportError, OSError) as error:
        raise InstallError(
            f"Cannot import Detectron2 ({error}). Run `centernet2-install-detectron2`, or `make "
            "setup` in a checkout of centernet2. The PyPI package `detectron2` is not from its "
            "authors."
        ) from None
    patches.disable_iopath_telemetry()
