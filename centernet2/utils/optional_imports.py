"""Imports optional libraries with their telemetry disabled."""

import importlib
import os
import sys
from typing import Any

from centernet2.errors import InstallError


def import_optional(name: str, extra: str) -> Any:
    """Import and return the module `name`, or raise `InstallError` naming the `extra` for it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # OpenVINO and NNCF report through this package, and use stubs if its import fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InstallError(
            f'Cannot import {name} ({error}). In a checkout of centernet2: pip install ".[{extra}]"'
        ) from None
