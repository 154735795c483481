"""Interrupts a training run in this process, as Ctrl-C would."""

import signal

from centernet2.engine import Trainer


def interrupt_after_iteration(monkeypatch, iteration):
    """Make every `Trainer` receive SIGINT at the end of the zero-based `iteration`."""
    run_step = Trainer.run_step

    def run_step_and_interrupt(trainer):
        run_step(trainer)
        if trainer.iter == iteration:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "run_step", run_step_and_interrupt)
