"""Class frequencies: the number of training images in which each class appears."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import DatasetCatalog
from torch import Tensor

from centernet2.errors import ConfigError
from centernet2.utils.logging import logger


def count_images(records: Iterable[dict[str, Any]], num_classes: int) -> list[int]:
    """Return, for each of the `num_classes` labels, the number of `records` that contain it."""
    counts = Counter(
        label
        for record in records
        for label in {item["category_id"] for item in record["annotations"]}
        | {*record.get("pos_category_ids", ())}
    )
    return [counts[label] for label in range(num_classes)]


class ClassFrequencies:
    """The number of training images per class. It is computed lazily, so inference needs no data.

    Attributes:
        records: the training set, which the trainer sets. It replaces `dataset_names`.
    """

    @configurable
    def __init__(
        self, *, num_classes: int, path: str | Path = "", dataset_names: Sequence[str] = ()
    ) -> None:
        """
        Args:
            num_classes: K.
            path: a JSON list with each class's "id" and "image_count". Used if the file exists.
            dataset_names: otherwise, the registered datasets whose images are counted.
        """
        self._num_classes, self._path, self._dataset_names = num_classes, Path(path), dataset_names
        self.records: Sequence[dict[str, Any]] | None = None

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "num_classes": cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            "path": cfg.MODEL.ROI_BOX_HEAD.CAT_FREQ_PATH,
            "dataset_names": cfg.DATASETS.TRAIN,
        }

    @cached_property
    def image_counts(self) -> Tensor:
        """The counts, as float32 [K]."""
        return torch.tensor(
            self._read_counts() or self._count_training_images(), dtype=torch.float32
        )

    def _read_counts(self) -> list[float] | None:
        if not self._path.is_file():
            return None
        try:
            entries = sorted(json.loads(self._path.read_bytes()), key=lambda item: int(item["id"]))
            counts = [float(entry["image_count"]) for entry in entries]
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(
                f"CAT_FREQ_PATH: {self._path} must list each class's `id` and `image_count` "
                f"({error!r})."
            ) from None
        if len(counts) == self._num_classes:
            return counts
        logger.warning(
            f"CAT_FREQ_PATH: {self._path} has {len(counts)} classes and the model has "
            f"{self._num_classes}, so the training set is counted instead."
        )
        return None

    def _count_training_images(self) -> list[int]:
        if self.records is None and not self._dataset_names:
            raise ConfigError(
                "This loss requires class frequencies. Set DATASETS.TRAIN or CAT_FREQ_PATH, or "
                "pass `frequencies` to the RoI heads."
            )
        records = self.records or (
            record for name in self._dataset_names for record in DatasetCatalog.get(name)
        )
        return count_images(records, self._num_classes)
