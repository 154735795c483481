"""Asynchronous transfer of a training iteration's metrics to the host."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass
class StepMetrics:
    """Metrics of one iteration.

    The constructor starts a non-blocking device-to-host copy; `metrics` synchronizes on it.

    Attributes:
        names: the metrics' names.
        values: float32 [len(names)].
    """

    names: list[str]
    values: Tensor

    def __post_init__(self) -> None:
        self._copy_event = None
        if self.values.is_cuda:
            stream = torch.cuda.current_stream(self.values.device)
            self.values = self.values.to("cpu", non_blocking=True)
            self._copy_event = stream.record_event()

    @cached_property
    def metrics(self) -> dict[str, float]:
        if self._copy_event is not None:
            self._copy_event.synchronize()
        return dict(zip(self.names, self.values.tolist(), strict=True))

    @property
    def was_applied(self) -> bool:
        return math.isfinite(self.metrics["total_loss"] + self.metrics["grad_norm"])
