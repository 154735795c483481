"""How the worker processes of a `DataLoader` start and stop."""

import os
import signal
import sys
import threading

from torch.utils.data import DataLoader

from centernet2.utils.signals import get_stop_signals


def configure_workers(loader: DataLoader) -> DataLoader:
    """On Linux, fork the workers of `loader`, and make them survive signals to the process group.

    Returns:
        `loader`, modified in place.
    """
    if loader.num_workers and sys.platform == "linux":
        # Python 3.14 defaults to forkserver, which imports the user's script a second time.
        loader.multiprocessing_context = "fork"
        loader.worker_init_fn = _accept_signals_only_from_parent
    return loader


def _accept_signals_only_from_parent(worker_id: int) -> None:
    """A worker's death raises in the main process at any point, even inside an optimizer step.

    SIGTERM cannot simply be ignored, since `multiprocessing` ends the workers with it at exit.
    """
    signums, parent_pid = get_stop_signals(), os.getppid()

    def wait_for_signal() -> None:
        while signal.sigwaitinfo(signums).si_pid != parent_pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, signums)
    threading.Thread(target=wait_for_signal, daemon=True).start()
