"""Silences the libraries that trace and quantize a graph."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_library_warnings() -> Iterator[None]:
    """The exporter's and NNCF's warnings concern their internals, and users cannot act on them."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
