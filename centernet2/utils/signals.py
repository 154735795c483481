"""Temporary handlers for the signals that ask a job to stop."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager


def get_stop_signals() -> list[signal.Signals]:
    """Return SIGINT and SIGTERM, and SIGHUP unless it is ignored, as it is under `nohup`."""
    has_hangup = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if has_hangup else [])]


@contextmanager
def handle_signals(
    signums: Iterable[int], handler: Callable[[int, object], None]
) -> Iterator[None]:
    """Within this context, call `handler` for `signums`. Has no effect outside the main thread."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signum in signums:
                stack.callback(signal.signal, signum, signal.signal(signum, handler))
        yield
