"""Training on a CPU from cached outputs of a frozen backbone, which cost most of an iteration."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import Tensor, nn

from centernet2.data.batches import Batch, TrainLoader
from centernet2.engine.schedule import Schedule
from centernet2.utils.logging import logger, progress_bar

FEATURES_KEY, PADDED_SHAPE_KEY = "frozen_features", "padded_shape"
# The share of a time limit that filling the cache may take.
_FILL_TIME_FRACTION = 0.45


def find_frozen_backbone(model: nn.Module) -> Any:
    """Return the submodule whose `extract_features` has no trainable parameters, or None.

    Its `forward` must use its attribute `cached_features`, if set, instead of that method.
    """
    modules: Any = model.modules()
    return next((module for module in modules if getattr(module, "is_frozen", False)), None)


@torch.no_grad()
def attach_features(
    model: Any, batches: Iterable[Batch], num_micro_batches: int
) -> Iterator[Batch]:
    """Add to each item of `batches` its frozen features in float16, and its padded shape."""
    backbone = find_frozen_backbone(model)
    for batch in batches:
        # Features depend on the padded shape, which is that of the micro-batch.
        size = len(batch) // num_micro_batches
        for items in (batch[start : start + size] for start in range(0, len(batch), size)):
            images = model.preprocess_image(items).tensor
            features = backbone.extract_features(images)
            for index, item in enumerate(items):
                item[FEATURES_KEY] = {name: maps[index].half() for name, maps in features.items()}
                item[PADDED_SHAPE_KEY] = tuple(images.shape[2:])
        yield batch


@contextmanager
def use_cached_features(backbone: Any, batch: Batch) -> Iterator[None]:
    """Give `backbone` the features that `FeatureCache` stored in `batch`, if any, until exit."""
    if backbone is None or FEATURES_KEY not in batch[0]:
        yield
        return
    backbone.cached_features = {
        name: _concatenate_as_float([item[FEATURES_KEY][name] for item in batch])
        for name in batch[0][FEATURES_KEY]
    }
    try:
        yield
    finally:
        backbone.cached_features = None


def _concatenate_as_float(maps: list[Tensor]) -> Tensor:
    """Return half-precision `maps` [C, H, W] as channels-last float32 [N, C, H, W]."""
    result = torch.empty(len(maps), *maps[0].shape, memory_format=torch.channels_last)
    torch._foreach_copy_(result.unbind(), maps)
    return result


class FeatureCache:
    """A pool of augmented batches with their frozen features, which training reuses in epochs.

    The pool is filled before the first iteration. If it cannot hold all the batches that the run
    can afford, a new one replaces the oldest at a steady rate. Given the pool's size and that rate,
    each iteration's batch depends only on the seed.

    Args:
        cfg: supplies `DATALOADER.FEATURE_CACHE` and the batch size.
        model: the meta-architecture, for which `find_frozen_backbone` succeeds.
        schedule: the run's length.
        num_images: the size of the training set.

    Attributes:
        pool: the cached batches.
        seconds_per_image: the measured time to load an image and compute its features.
    """

    def __init__(self, cfg: CfgNode, model: Any, schedule: Schedule, num_images: int) -> None:
        self._model, self._schedule = model, schedule
        self._max_bytes = cfg.DATALOADER.FEATURE_CACHE.MAX_GIGABYTES * 1e9
        self._repeats = cfg.DATALOADER.FEATURE_CACHE.REPEATS
        self._num_micro_batches = cfg.SOLVER.ACCUMULATION
        self._batch_size, self._num_images = cfg.SOLVER.IMS_PER_BATCH, num_images
        self.pool: list[Batch] = []
        self._size, self._refresh_rate = 0, 0.0
        self._fresh_batches: Iterator[Batch] = iter(())
        self.seconds_per_image = 0.0

    @staticmethod
    def is_applicable(cfg: CfgNode, model: nn.Module) -> bool:
        """On a GPU the backbone is cheap enough for new augmentations in every iteration."""
        is_enabled = cfg.DATALOADER.FEATURE_CACHE.REPEATS > 1 and not cfg.SOLVER.ALTERNATING
        is_enabled &= not cfg.DATASETS.IMAGE_LABELS  # Those images take a second forward pass.
        return is_enabled and cfg.MODEL.DEVICE == "cpu" and find_frozen_backbone(model) is not None

    def fill(self, loader: Iterable[Batch]) -> None:
        """Fill the pool from `loader`, or restore a resumed run's pool."""
        schedule, start_time = self._schedule, time.monotonic()
        first_index = self._count_refreshes(schedule.completed_iters)
        if isinstance(loader, TrainLoader):
            loader.start_iter = first_index
        self._fresh_batches = attach_features(self._model, loader, self._num_micro_batches)
        is_resumed = self._size > 0
        batches = (
            itertools.islice(self._fresh_batches, self._size)
            if is_resumed
            else self._take_batches()
        )
        self.pool = list(progress_bar(batches, "Caching features", total=self._size or None))
        self._size = len(self.pool)
        # The batch of index i in the loader is at i modulo the pool's size.
        split = -first_index % self._size
        self.pool = self.pool[split:] + self.pool[:split]
        seconds, image_count = time.monotonic() - start_time, self._size * self._batch_size
        self.seconds_per_image = seconds / image_count
        if is_resumed:
            schedule.exclude_seconds(seconds)
        logger.info(
            f"Cached the backbone's features of {image_count} augmented images in {seconds:.0f} s."
        )

    def _take_batches(self) -> Iterator[Batch]:
        """Yield batches up to the limits of time and memory, and then set the refresh rate."""
        schedule, byte_count = self._schedule, 0
        # A run of one epoch or more sees every image.
        epoch_size = min(math.ceil(self._num_images / self._batch_size), schedule.max_iter)
        total = max(math.ceil(schedule.max_iter / self._repeats), epoch_size)
        deadline = schedule.elapsed + _FILL_TIME_FRACTION * (schedule.time_limit - schedule.elapsed)
        for count, batch in enumerate(itertools.islice(self._fresh_batches, total), 1):
            yield batch
            byte_count += _count_bytes(batch)
            is_full = byte_count * (count + 1) / count > self._max_bytes
            is_late = bool(schedule.time_limit) and schedule.elapsed > deadline
            is_full, is_late = np.any(comm.all_gather((is_full, is_late)), axis=0)
            if is_full and not is_late:
                self._refresh_rate = (total - count) / max(schedule.max_iter - count, 1)
            if is_full or is_late:
                return

    def iterate(self, seed: int) -> Iterator[Batch]:
        """Yield the batch of each iteration from the schedule's current one. Call `fill` first."""
        order, order_epoch = np.empty(0, int), -1
        for iteration in itertools.count(self._schedule.completed_iters):
            refresh_count = self._count_refreshes(iteration)
            if self._count_refreshes(iteration + 1) > refresh_count:
                # A new batch is used at once, so that none is replaced unused.
                slot = refresh_count % self._size
                self.pool[slot] = next(self._fresh_batches)
            else:
                epoch, position = divmod(iteration - refresh_count, self._size)
                if epoch != order_epoch:
                    order = np.random.default_rng([seed, epoch]).permutation(self._size)
                slot, order_epoch = order[position], epoch
            yield self.pool[slot]

    def _count_refreshes(self, completed_iters: int) -> int:
        """Refreshing starts after the pool's first epoch. The epsilon absorbs rounding errors."""
        return int(max(completed_iters - self._size, 0) * self._refresh_rate + 1e-6)

    def state_dict(self) -> dict[str, Any]:
        return {"size": self._size, "refresh_rate": self._refresh_rate, "run": self._describe_run()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["run"] == self._describe_run():  # A run of another length needs another pool.
            self._size, self._refresh_rate = state["size"], state["refresh_rate"]

    def _describe_run(self) -> list[float]:
        schedule = self._schedule
        return [schedule.max_iter, schedule.time_limit, self._batch_size, self._max_bytes]


def _count_bytes(batch: Batch) -> int:
    tensors = [
        tensor
        for item in batch
        for tensor in (
            item["image"],
            *item[FEATURES_KEY].values(),
            *(getattr(field, "tensor", None) for field in item["instances"].get_fields().values()),
        )
    ]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
