"""The training data loader, whose batches depend only on a seed and the iteration."""

import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetFromList
from detectron2.data.build import trivial_batch_collator
from detectron2.utils import comm
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from centernet2.data.dataset import Record
from centernet2.data.samplers import build_sampler
from centernet2.data.workers import configure_workers

Batch = list[dict[str, Any]]


def derive_seed(*entropy: int) -> int:
    """Return a 32-bit seed that is a hash of the non-negative integers `entropy`."""
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


class TrainLoader:
    """An infinite iterable of this rank's batches.

    Order and augmentation depend neither on `num_workers` nor on where a run was resumed.

    Args:
        cfg: supplies the batch size, the sampler and aspect ratio grouping.
        records: the training set.
        mapper: converts a record to a model input.
        num_workers: the number of `DataLoader` workers.

    Attributes:
        seed: must be equal on all ranks.
        start_iter: the number of batches to skip.
        num_images: the number of `records`.
    """

    def __init__(
        self, cfg: CfgNode, records: list[Record], mapper: Callable[[Record], Any], num_workers: int
    ) -> None:
        self._pin_memory = torch.device(cfg.MODEL.DEVICE).type == "cuda"
        self.seed, self.start_iter = max(cfg.SEED, 0), 0
        self._batch_size = cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size()
        self.num_images = len(records)
        self._sampler = build_sampler(cfg, records)
        is_grouped = cfg.DATALOADER.ASPECT_RATIO_GROUPING
        self._is_wide = [is_grouped and record["width"] > record["height"] for record in records]
        self._dataset, self._num_workers = _SeededDataset(records, mapper), num_workers

    def __iter__(self) -> Iterator[Batch]:
        loader = DataLoader(
            self._dataset,
            batch_sampler=itertools.islice(self._iterate_batch_keys(), self.start_iter, None),
            num_workers=self._num_workers,
            collate_fn=_serialize_batch if self._num_workers else trivial_batch_collator,
            pin_memory=self._pin_memory,
        )
        configure_workers(loader)
        return itertools.starmap(_deserialize_batch, loader) if self._num_workers else iter(loader)

    def _iterate_batch_keys(self) -> Iterator[list[tuple[int, tuple[int, ...]]]]:
        """Wide and tall images are batched separately, which reduces padding."""
        buckets: list[list[tuple[int, tuple[int, ...]]]] = [[], []]
        rank = comm.get_rank()
        for position, index in enumerate(map(int, self._sampler(self.seed))):
            batch = buckets[self._is_wide[index]]
            batch.append((index, (self.seed, rank, position)))
            if len(batch) == self._batch_size:
                yield batch.copy()
                batch.clear()


def _serialize_batch(batch: Batch) -> tuple[Tensor, bytes]:
    """Return all pixels as one tensor, and the other fields pickled.

    Each tensor that leaves a worker costs the main process a socket connection and a mapping.
    """
    images = [item.pop("image") for item in batch]
    shapes = [image.shape for image in images]
    return torch.cat([image.flatten() for image in images]), pickle.dumps((batch, shapes))


def _deserialize_batch(pixels: Tensor, serialized: bytes) -> Batch:
    batch, shapes = pickle.loads(serialized)
    images = pixels.split([shape.numel() for shape in shapes])
    return [
        item | {"image": image.view(shape)}
        for item, image, shape in zip(batch, images, shapes, strict=True)
    ]


class _SeededDataset(Dataset):
    def __init__(self, records: list[Record], mapper: Callable[[Record], Any]) -> None:
        # Serialized, so that workers share the memory.
        self._records, self._mapper = DatasetFromList(records, copy=False), mapper

    def __getitem__(self, key: tuple[int, tuple[int, ...]]) -> Any:
        index, entropy = key
        np.random.seed(derive_seed(*entropy))  # Detectron2's augmentations use this generator.
        return self._mapper(self._records[index])
