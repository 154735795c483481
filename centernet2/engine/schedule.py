"""The progress of a run, by iterations or by wall-clock time."""

import time
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm


class Schedule:
    """Progress from 0 to 1, which sets the learning rate and ends the run.

    With a time limit, each iteration advances by its fraction of the remaining time. LR decay
    therefore completes on a machine of any speed, even if its load changes.

    Args:
        cfg: supplies `SOLVER.MAX_ITER`, `TRAIN_ITER` and `MAX_MINUTES`.
        start_time: the `time.monotonic()` from which the time limit counts.

    Attributes:
        reserved_seconds: the part of the time limit to leave for the final evaluation.
    """

    def __init__(self, cfg: CfgNode, start_time: float) -> None:
        self.max_iter = cfg.SOLVER.MAX_ITER
        self.last_iter = (
            min(cfg.SOLVER.TRAIN_ITER, self.max_iter)
            if cfg.SOLVER.TRAIN_ITER >= 0
            else self.max_iter
        )
        self.time_limit = 60 * cfg.SOLVER.MAX_MINUTES
        self.reserved_seconds = 0.0
        self.completed_iters = 0
        self._start_time = start_time
        self._time_progress = 0.0
        self._step_start_time = start_time

    @property
    def elapsed(self) -> float:
        """Seconds since the run started, including those before it was resumed."""
        return time.monotonic() - self._start_time

    @property
    def progress(self) -> float:
        return max(self.completed_iters / self.max_iter, self._time_progress)

    @property
    def fractional_iter(self) -> float:
        """`progress` in iterations, for Detectron2's schedulers."""
        return max(self.completed_iters, self._time_progress * self.max_iter)

    @property
    def is_finished(self) -> bool:
        return self.completed_iters >= self.last_iter or self._time_progress >= 1

    def exclude_seconds(self, seconds: float) -> None:
        """Do not count `seconds` that have passed against the time limit."""
        self._start_time += seconds

    def start_step(self) -> None:
        self._step_start_time = time.monotonic()

    def finish_step(self) -> float:
        """Count the iteration, and return its duration in seconds."""
        self.completed_iters += 1
        seconds = time.monotonic() - self._step_start_time
        if self.time_limit:
            remaining = self.time_limit - self.elapsed - self.reserved_seconds
            fraction = seconds / (seconds + remaining) if remaining > seconds else 1.0
            # Rank 0's clock is used, so that all ranks stop at the same iteration.
            progress = 1 - (1 - self._time_progress) * (1 - fraction)
            self._time_progress = comm.all_gather(progress)[0]
        return seconds

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_done": self.completed_iters,
            "time_progress": self._time_progress,
            "time_limit": self.time_limit,
            "elapsed": self.elapsed,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.completed_iters = state["steps_done"]
        self._start_time -= state["elapsed"]
        if self.time_limit:
            is_same_limit = state["time_limit"] == self.time_limit
            self._time_progress = (
                state["time_progress"] if is_same_limit else state["elapsed"] / self.time_limit
            )
