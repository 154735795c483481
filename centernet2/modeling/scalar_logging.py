"""Logs a model's training scalars to Detectron2's event storage, or defers the host-device sync."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import isfinite

import torch
from detectron2.utils.events import EventStorage, get_event_storage
from torch import Tensor


class _DeferringEventStorage(EventStorage):
    """Shares the history of `parent`, and collects the values of `log_scalars` in `tensors`."""

    def __init__(self, parent: EventStorage) -> None:
        self.__dict__.update(parent.__dict__)
        self.tensors: dict[str, Tensor] = {}


def log_scalars(scalars: Mapping[str, Tensor]) -> None:
    """Log 0-dimensional tensors by name to the current event storage. Skips non-finite values."""
    storage = get_event_storage()
    if isinstance(storage, _DeferringEventStorage):
        storage.tensors.update({storage._current_prefix + name: scalars[name] for name in scalars})
        return
    for name, value in zip(scalars, torch.stack(list(scalars.values())).tolist(), strict=True):
        if isfinite(value):
            storage.put_scalar(name, value)


@contextmanager
def defer_scalars() -> Iterator[dict[str, Tensor]]:
    """Yield a dict that receives the tensors of `log_scalars`, on their device and by full name."""
    with _DeferringEventStorage(get_event_storage()) as storage:
        yield storage.tensors
