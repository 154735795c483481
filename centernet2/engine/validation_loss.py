"""The training objective on a fixed sample of validation images."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched, islice
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from torch import nn

from centernet2.data.batches import Batch
from centernet2.data.build import build_train_loader
from centernet2.data.transfer import move_to_device
from centernet2.engine.feature_cache import (
    attach_features,
    find_frozen_backbone,
    use_cached_features,
)
from centernet2.errors import DataError
from centernet2.utils.logging import logger


class ValidationLossHook(HookBase):
    """Periodically logs `validation_loss`, with the weights and augmentations of `total_loss`.

    Every measurement uses the same images and random state, and leaves the model unchanged. The
    period is chosen during the run, since a time limit determines the number of iterations.
    """

    MAX_MEASUREMENTS = 20
    MIN_IMAGES, MAX_IMAGES = 8, 32
    # Training iterations per forward pass on a validation batch, which bounds the overhead.
    ITERS_PER_BATCH = 32

    def __init__(self) -> None:
        self._period = 0
        self._is_enabled = True
        self._cached_batches: list[Batch] = []

    def after_step(self) -> None:
        trainer = self.trainer
        completed_iters, batch_size = trainer.iter + 1, trainer.cfg.SOLVER.IMS_PER_BATCH
        if (
            not self._period
            and completed_iters >= self.ITERS_PER_BATCH * math.ceil(self.MIN_IMAGES / batch_size)
            and trainer.schedule.progress * self.MAX_MEASUREMENTS >= 1
        ):
            self._period = completed_iters
        is_due = self._period and completed_iters % self._period == 0
        if not (is_due and self._is_enabled and trainer.divergence_check.is_healthy()):
            return
        try:
            batches = self._get_batches()
        except DataError as error:
            self._disable(error)
            return
        try:
            loss = self._compute_loss(batches)
        except torch.OutOfMemoryError as error:
            if comm.get_world_size() > 1:  # The other ranks are inside a collective operation.
                raise
            self._disable(error)
            return
        if math.isfinite(loss):
            trainer.storage.put_scalar("validation_loss", loss, smoothing_hint=False)

    def _disable(self, error: Exception) -> None:
        self._is_enabled = False
        logger.info(f"Not computing the validation loss: {error}")

    def _get_batches(self) -> Iterable[Batch]:
        """With a feature cache, the backbone would cost several times as much as an iteration."""
        trainer = self.trainer
        if trainer.feature_cache and not self._cached_batches:
            model, num_micro_batches = trainer.detection_model, trainer.step.accumulation_steps
            batches = attach_features(model, self._build_batches(), num_micro_batches)
            self._cached_batches = list(batches)
        return self._cached_batches or self._build_batches()

    def _build_batches(self) -> Iterator[Batch]:
        data, cfg = self.trainer.data, self.trainer.cfg.clone()
        split = data.tests[0]
        if split.classes.names != data.train.classes.names or not split.records:
            raise DataError(f"'{split.name}' does not have the classes of the training split.")
        cfg.defrost()
        cfg.DATALOADER.update(
            NUM_WORKERS=0, SAMPLER_TRAIN="TrainingSampler", FILTER_EMPTY_ANNOTATIONS=False
        )
        records = split.records[:: math.ceil(len(split.records) / self.MAX_IMAGES)]
        num_batches = min(
            math.ceil(len(records) / cfg.SOLVER.IMS_PER_BATCH), self._period // self.ITERS_PER_BATCH
        )
        return islice(build_train_loader(cfg, replace(split, records=records)), num_batches)

    @torch.no_grad()
    def _compute_loss(self, batches: Iterable[Batch]) -> float:
        trainer, losses = self.trainer, []
        model, device = trainer.detection_model, torch.device(trainer.cfg.MODEL.DEVICE)
        backbone = find_frozen_backbone(model)
        torch.manual_seed(0)  # For RoI sampling. `Trainer` seeds each iteration itself.
        autocast = torch.autocast(device.type, enabled=trainer.cfg.SOLVER.AMP.ENABLED)
        # A separate storage discards the scalars that the model logs.
        with _restore_buffers(model), EventStorage(trainer.iter), autocast:
            for batch in batches:
                inputs = [move_to_device(item, device) for item in batch]
                for micro_batch in batched(inputs, len(inputs) // trainer.step.accumulation_steps):
                    with use_cached_features(backbone, list(micro_batch)):
                        losses.append(float(sum(model(list(micro_batch)).values())))
        return sum(comm.all_gather(sum(losses) / len(losses))) / comm.get_world_size()

    def state_dict(self) -> dict[str, Any]:
        return {"period": self._period}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._period = state["period"]


@contextmanager
def _restore_buffers(model: nn.Module) -> Iterator[None]:
    """Undo the updates of batch norm statistics and of the class losses' counts."""
    saved = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        yield
    finally:
        for name, buffer in model.named_buffers():
            # A write would invalidate the caches of folded weights.
            if name in saved and not torch.equal(buffer, saved[name]):
                buffer.copy_(saved[name])
