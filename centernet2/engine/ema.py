"""Exponential moving average (EMA) of a model's weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class ModelEma:
    """An EMA of a model's state dict. Integer buffers are copied rather than averaged.

    PyTorch's `AveragedModel` and timm's `ModelEmaV3` keep a deep copy of the module, with its hooks
    and caches, and traverse both modules on every update. This pairs the tensors once.

    Args:
        model: the model to track. Its tensors must be updated in place.
        decay: the maximum decay. With 0, `weights` is the model's state dict, not a copy.

    Attributes:
        weights: the averaged state dict.
        start_iter: the iteration at which averaging began.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model, self._decay = model, decay
        self._model_state = model.state_dict()
        self.weights = copy.deepcopy(self._model_state) if decay else self._model_state
        self.start_iter = 0
        self._float_pairs: tuple[list[Tensor], list[Tensor]] = [], []
        self._integer_pairs: tuple[list[Tensor], list[Tensor]] = [], []
        for name, average in self.weights.items():
            pairs = self._float_pairs if average.is_floating_point() else self._integer_pairs
            pairs[0].append(average)
            pairs[1].append(self._model_state[name])

    def update(self, iteration: int) -> None:
        """Add the model's weights after the zero-based `iteration` to the average."""
        if not self._decay:
            return
        # The window is about a tenth of the iterations so far, which suits a run of any length.
        num_updates = iteration - self.start_iter
        decay = min(self._decay, num_updates / (num_updates + 9))
        torch._foreach_lerp_(*self._float_pairs, 1 - decay)
        if self._integer_pairs[0]:
            torch._foreach_copy_(*self._integer_pairs)

    def reset(self, start_iter: int = 0) -> None:
        """Set the average to the model's weights, and restart the decay warmup at `start_iter`."""
        self.start_iter = start_iter
        for name, average in self.weights.items():
            average.copy_(self._model_state[name])

    @contextmanager
    def use_averaged_weights(self) -> Iterator[None]:
        """Load the average into the model, and restore the training weights on exit."""
        if not self._decay:
            yield
            return
        training_weights = copy.deepcopy(self._model_state)
        self._model.load_state_dict(self.weights)
        try:
            yield
        finally:
            self._model.load_state_dict(training_weights)
