"""Training hooks: LR scheduling, divergence checks, periodic checkpoints, signals and progress."""

import math
import signal
import statistics
import time
from collections import deque
from contextlib import ExitStack
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm

from centernet2.errors import TrainingError
from centernet2.utils.logging import progress_bar
from centernet2.utils.signals import get_stop_signals, handle_signals


class LRSchedulerHook(HookBase):
    """Sets the learning rate from Detectron2's scheduler, at a possibly fractional iteration."""

    def before_step(self) -> None:
        trainer = self.trainer
        schedule, alternation = trainer.schedule, trainer.alternation
        trainer.scheduler.last_epoch = (
            alternation.get_phase_progress(schedule.progress) * schedule.max_iter
            if alternation
            else schedule.fractional_iter
        )
        lrs = trainer.scheduler.get_lr()
        for group, lr in zip(trainer.optimizer.param_groups, lrs, strict=True):
            group["lr"] = lr
        trainer.storage.put_scalar("lr", max(lrs), smoothing_hint=False)


class DivergenceCheckHook(HookBase):
    """Raises `TrainingError` if the loss is non-finite or explodes, or the heatmap collapses."""

    # A float16 run skips up to 16 iterations at the start, while `GradScaler` lowers the scale.
    MAX_SKIPPED_ITERS = 20
    MAX_COLLAPSED_ITERS = 50
    COLLAPSE_PROBABILITY = 1e-4
    # The loss has exploded if its windowed median is large, and this many times its minimum.
    EXPLOSION_FACTOR, MIN_EXPLODED_LOSS, WINDOW_SIZE = 2.5, 10, 20

    def __init__(self) -> None:
        self._skipped_iters = self._collapsed_iters = 0
        self._tracked_step: object = None
        self._losses: deque[float] = deque(maxlen=self.WINDOW_SIZE)
        self._median = self._min_median = math.inf

    @property
    def _has_exploded(self) -> bool:
        threshold = max(self.EXPLOSION_FACTOR * self._min_median, self.MIN_EXPLODED_LOSS)
        return len(self._losses) == self.WINDOW_SIZE and self._median > threshold

    def is_healthy(self) -> bool:
        """Return whether the current weights may replace the last checkpoint. Syncs the device."""
        step = self.trainer.step
        step.flush_metrics()
        self._consume_metrics(step)
        is_single_overflow = step.grad_scaler.is_enabled() and self._skipped_iters == 1
        has_diverged = self._collapsed_iters or self._has_exploded
        return (step.was_applied or is_single_overflow) and not has_diverged

    def after_step(self) -> None:
        step = self.trainer.step
        if self.trainer.schedule.is_finished:
            step.flush_metrics()
        self._consume_metrics(step)
        if self._has_exploded:
            self._raise_error(f"The loss rose from {self._min_median:.3g} to {self._median:.3g}")
        # Even a very short run must not end on diverged weights.
        is_last = self.trainer.schedule.is_finished and not step.grad_scaler.is_enabled()
        if self._skipped_iters >= (2 if is_last else self.MAX_SKIPPED_ITERS):
            self._raise_error(
                f"The loss or its gradient was not finite for {self._skipped_iters} iterations"
            )
        if self._collapsed_iters >= (2 if is_last else self.MAX_COLLAPSED_ITERS):
            self._raise_error(
                "The heatmap collapsed: its mean probability at ground-truth centers was below "
                f"{self.COLLAPSE_PROBABILITY:g} for {self._collapsed_iters} iterations"
            )

    def _consume_metrics(self, step: Any) -> None:
        while step.unchecked_metrics:
            step_metrics = step.unchecked_metrics.popleft()
            self._skipped_iters = 0 if step_metrics.was_applied else self._skipped_iters + 1
            probability = step_metrics.metrics.get("centre_probability", math.nan)
            if not math.isnan(probability):
                is_collapsed = probability < self.COLLAPSE_PROBABILITY
                self._collapsed_iters = self._collapsed_iters + 1 if is_collapsed else 0
            if step_metrics.was_applied:
                self._record_loss(step, step_metrics.metrics["total_loss"])

    def _record_loss(self, step: Any, loss: float) -> None:
        # Each phase of alternating training has a new `TrainStep`, and a different loss.
        if step is not self._tracked_step:
            self._tracked_step, self._min_median = step, math.inf
            self._losses.clear()
        self._losses.append(loss)
        self._median = statistics.median(self._losses)
        self._min_median = min(self._min_median, self._median)

    def _raise_error(self, cause: str) -> None:
        raise TrainingError(
            f"{cause}, up to iteration {self.trainer.schedule.completed_iters}. The usual cause is "
            f"too high a learning rate: SOLVER.BASE_LR is {self.trainer.cfg.SOLVER.BASE_LR:g}."
        )


class PeriodicCheckpointHook(HookBase):
    """Saves the resumable checkpoint every `period` iterations, and at least every five minutes."""

    MAX_INTERVAL_SECONDS = 300

    def __init__(self, period: int) -> None:
        self._period = period
        self._last_save_time = time.monotonic()

    def after_step(self) -> None:
        is_due = self._period > 0 and self.trainer.schedule.completed_iters % self._period == 0
        if is_due or time.monotonic() - self._last_save_time > self.MAX_INTERVAL_SECONDS:
            self.trainer.checkpointer.save_last()
            self._last_save_time = time.monotonic()


class StopOnSignalHook(HookBase):
    """Defers a stop signal to the end of the iteration. A second Ctrl-C acts immediately."""

    # Launchers forward a signal that their process group has also received.
    DUPLICATE_SECONDS = 1.0

    def __init__(self) -> None:
        self._signal_time: float | None = None
        self._handlers = ExitStack()

    def before_step(self) -> None:
        # `after_train` is not called if another hook raises in `before_train`.
        if self.trainer.iter == self.trainer.start_iter:
            self._signal_time = None
            self._handlers.enter_context(handle_signals(get_stop_signals(), self._handle_signal))

    def after_step(self) -> None:
        if any(comm.all_gather(self._signal_time is not None)):
            raise TrainingError(f"Interrupted after {self.trainer.iter + 1} iterations.")

    def after_train(self) -> None:
        self._handlers.close()

    def _handle_signal(self, signum: int, frame: object) -> None:
        now = time.monotonic()
        if self._signal_time is None:
            self._signal_time = now
        elif signum == signal.SIGINT and now - self._signal_time > self.DUPLICATE_SECONDS:
            raise KeyboardInterrupt


class ProgressBarHook(HookBase):
    """Shows the progress of the schedule and the smoothed loss."""

    def before_train(self) -> None:
        bar_format = "{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} left{postfix}"
        self._bar = progress_bar(
            None,
            "Training",
            total=1.0,
            initial=self._get_progress(),
            bar_format=bar_format,
            smoothing=0.02,
        )

    def after_step(self) -> None:
        if losses := self.trainer.storage.histories().get("total_loss"):
            status = f"iteration {self.trainer.iter + 1}, loss {losses.median(20):.3f}"
            self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(self._get_progress() - self._bar.n)

    def after_train(self) -> None:
        self._bar.close()

    def _get_progress(self) -> float:
        schedule = self.trainer.schedule
        iter_progress = schedule.completed_iters / max(schedule.last_iter, 1)
        return min(max(schedule.progress, iter_progress), 0.9999)
