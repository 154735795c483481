"""The package's logger, its handlers, and progress bars."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from tqdm import tqdm

logger = logging.getLogger("centernet2")


def _is_main_process() -> bool:
    # `score` does not import Detectron2, and runs in one process.
    comm = sys.modules.get("detectron2.utils.comm")
    return comm is None or comm.is_main_process()


def progress_bar(items: Iterable[Any] | None, label: str, **kwargs: Any) -> tqdm:
    """Return a `tqdm` that appears on rank 0 after a delay, and updates rarely if redirected.

    Args:
        items: the iterable to wrap, or None for a bar that is updated manually.
        label: the bar's description.
        kwargs: further arguments of `tqdm`.
    """
    interval = 0.5 if sys.stderr.isatty() else 30.0
    return tqdm(
        items,
        desc=label,
        disable=not _is_main_process(),
        delay=interval,
        mininterval=interval,
        maxinterval=interval,
        leave=False,
        **kwargs,
    )


class _ConsoleHandler(logging.Handler):
    """Writes rank 0's records to standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if _is_main_process():
            tqdm.write(self.format(record), file=sys.stderr)


def log_to_console() -> None:
    """Send the package's log to standard error permanently. Only entry points may call this."""
    if not any(isinstance(handler, _ConsoleHandler) for handler in logger.handlers):
        logger.addHandler(_ConsoleHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False


def log_to_console_if_unconfigured() -> AbstractContextManager[None]:
    """Return a context that logs to standard error, unless the application has a log handler."""
    return nullcontext() if logger.hasHandlers() else _attach_handler(_ConsoleHandler(), logger)


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Within this context, also append the package's and Detectron2's log to `path` on rank 0."""
    handler = logging.FileHandler(path, encoding="utf-8", delay=True)
    handler.addFilter(lambda record: _is_main_process())
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%Y-%m-%d %H:%M:%S"))
    with closing(handler), _attach_handler(handler, logger, logging.getLogger("detectron2")):
        yield


@contextmanager
def _attach_handler(handler: logging.Handler, *loggers: logging.Logger) -> Iterator[None]:
    """Temporarily add `handler` to `loggers`, and enable INFO unless the package has a level."""
    with ExitStack() as stack:
        if logger.level == logging.NOTSET and not logger.isEnabledFor(logging.INFO):
            logger.setLevel(logging.INFO)
            stack.callback(logger.setLevel, logging.NOTSET)
        for target in loggers:
            target.addHandler(handler)
            stack.callback(target.removeHandler, handler)
        yield
