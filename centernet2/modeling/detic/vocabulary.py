"""Class names with their embeddings. There are S stages, K classes and D embedding dimensions."""

import os
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data import MetadataCatalog
from torch import Tensor
from torch.nn import functional as F

from centernet2.classes import Classes, fold_class_name, parse_class_name
from centernet2.errors import ConfigError, InstallError, WeightsError, format_truncated_list
from centernet2.modeling.detic.text_encoder import encode_names
from centernet2.utils.file_io import PathLike
from centernet2.utils.logging import logger

OWN_CLASSES = "all"
_DATASET_BY_NAME = {"lvis": "lvis_v1_val", "coco": "coco_2017_val"}
_PUBLISHED_CLASS_COUNTS = (1203, 22047)
# The LVIS class of each COCO class that has another name. LVIS has no hot dog.
_LVIS_NAME_BY_COCO_NAME = {
    "bus": "bus (vehicle)",
    "car": "car (automobile)",
    "cell phone": "cellular telephone",
    "couch": "sofa",
    "donut": "doughnut",
    "fire hydrant": "fireplug",
    "hair drier": "hair dryer",
    "hot dog": "sausage",
    "keyboard": "computer keyboard",
    "laptop": "laptop computer",
    "microwave": "microwave oven",
    "mouse": "mouse (computer equipment)",
    "orange": "orange (fruit)",
    "potted plant": "flowerpot",
    "remote": "remote control",
    "skis": "ski",
    "sports ball": "ball",
    "tie": "necktie",
    "train": "train (railroad vehicle)",
    "tv": "television set",
    "wine glass": "wineglass",
}


def get_published_classes(count: int) -> Classes:
    """Return the classes of a checkpoint of Detic's own code, which stores no names.

    Those of the published ones start with LVIS's. All others are named by their ids.
    """
    numbered = Classes.from_count(count, first_id=1)
    if count not in _PUBLISHED_CLASS_COUNTS:
        return numbered
    lvis_names = _get_builtin_classes("lvis").names
    return Classes((*lvis_names, *numbered.names[len(lvis_names) :]), numbered.ids)


@dataclass(frozen=True)
class Vocabulary:
    """Classes, and each stage's `embeddings` [K, D] of them."""

    classes: Classes
    embeddings: Sequence[Tensor]

    @classmethod
    def from_weights(cls, classes: Classes, weights: Sequence[Tensor]) -> "Vocabulary":
        """Create views of each stage's `ZeroShotClassifier.zs_weight`."""
        return cls(classes, [weight.detach()[:, :-1].T for weight in weights])

    def resolve(self, names: PathLike | Sequence[str], embeddings: Any = None) -> "Vocabulary":
        """Return the vocabulary that the arguments of `Detector.set_vocabulary` describe."""
        if not isinstance(names, str | os.PathLike):
            return self.select(_parse_names(names), embeddings)
        text = os.fspath(names)
        if text == OWN_CLASSES and embeddings is None:
            return self
        if text in _DATASET_BY_NAME:
            classes = _get_builtin_classes(text)
            return Vocabulary(classes, self.select(classes.names, embeddings).embeddings)
        path = Path(text).expanduser()
        if path.suffix == ".txt":
            return self.select(_read_names(path), embeddings)
        if path.suffix == ".npy" and embeddings is None:
            rows, names_path = read_embeddings(path), path.with_suffix(".txt")
            numbers = Classes.from_count(len(rows)).names
            return self.select(_read_names(names_path) if names_path.exists() else numbers, rows)
        return self.select(_parse_names([n for n in text.split(",") if n.strip()]), embeddings)

    def select(
        self, names: Sequence[str], embeddings: Any = None, allows_random: bool = False
    ) -> "Vocabulary":
        """Return the vocabulary of `names`.

        Args:
            names: those of this vocabulary keep their embeddings, and CLIP embeds the others.
            embeddings: [K, D], to use for all of `names` instead.
            allows_random: if CLIP is unavailable, draw embeddings instead of raising. They are
                useful only as the targets of training.

        Returns:
            With the ids of this vocabulary if it has all `names`, and otherwise with 0 to K - 1.
        """
        classes = Classes(tuple(names), tuple(range(len(names))))
        if embeddings is not None:
            rows = self._normalize_embeddings(embeddings, len(names))
            return Vocabulary(classes, [rows] * len(self.embeddings))
        labels = self.find_labels(names)
        if new_names := [name for name, label in zip(names, labels, strict=True) if label is None]:
            new_rows = self._embed_names(new_names, allows_random)
        else:
            new_rows = self.embeddings[0][:0]
        new_labels = iter(range(len(self.classes), len(self.classes) + len(new_names)))
        indices = [next(new_labels) if label is None else label for label in labels]
        if not new_names and len(set(indices)) == len(indices):
            classes = Classes(classes.names, tuple(self.classes.ids[index] for index in indices))
        return Vocabulary(
            classes, [torch.cat([rows, new_rows.to(rows)])[indices] for rows in self.embeddings]
        )

    def find_labels(self, names: Sequence[str]) -> list[int | None]:
        """Return the label of each name or None, ignoring case and underscores if necessary."""
        own_names = self.classes.names
        folded_labels = {fold_class_name(name): label for label, name in enumerate(own_names)}
        for coco_name, lvis_name in _LVIS_NAME_BY_COCO_NAME.items():
            if lvis_name in folded_labels:
                folded_labels.setdefault(coco_name, folded_labels[lvis_name])
        # A class that is named by its id has nothing in common with a user's class of that name.
        labels = {
            name: label
            for label, name in enumerate(own_names)
            if not (len(own_names) in _PUBLISHED_CLASS_COUNTS and name.isdecimal())
        }
        return [
            labels.get(name, None if name.isdecimal() else folded_labels.get(fold_class_name(name)))
            for name in names
        ]

    def _embed_names(self, names: list[str], allows_random: bool) -> Tensor:
        listing = format_truncated_list(names)
        logger.info(f"Embedding these class names with CLIP: {listing}.")
        try:
            return self._normalize_embeddings(encode_names(names), len(names))
        except (InstallError, WeightsError) as error:
            if not allows_random:
                raise type(error)(f"The model has no embedding of {listing}. {error}") from error
            logger.warning(f"These classes get random embeddings instead. {error}")
        # Text embeddings share a direction, which a trained projection uses to reject background.
        own_rows = self.embeddings[0].cpu()
        mean = own_rows.sum(0) / max(len(own_rows), 1)
        generators = (torch.Generator().manual_seed(zlib.crc32(name.encode())) for name in names)
        noise = torch.stack([torch.randn(len(mean), generator=item) for item in generators])
        return F.normalize(mean + F.normalize(noise) * (1 - mean.square().sum()).clamp(0.1).sqrt())

    def _normalize_embeddings(self, embeddings: Any, count: int) -> Tensor:
        rows, shape = torch.as_tensor(embeddings).float(), [count, self.embeddings[0].shape[1]]
        if list(rows.shape) != shape:
            raise ConfigError(
                f"The embeddings of {count} classes must have the shape {shape} for this model, "
                f"not {list(rows.shape)}."
            )
        if not (rows.isfinite().all() and rows.any(1).all()):
            raise ConfigError("Each class's embedding must be finite and nonzero.")
        return F.normalize(rows.detach())


def read_embeddings(path: Path) -> Tensor:
    """Return the float32 matrix in the NumPy file `path`, or raise `ConfigError`."""
    try:
        array = np.load(path, allow_pickle=False)
        if not isinstance(array, np.ndarray) or array.ndim != 2 or not array.size:
            raise ValueError("it is not a matrix with one row per class")
        return torch.from_numpy(array.astype(np.float32))
    except (EOFError, OSError, ValueError) as error:
        raise ConfigError(f"Cannot read embeddings from {path}: {error}") from None


def _get_builtin_classes(name: str) -> Classes:
    classes = Classes.from_metadata(MetadataCatalog.get(_DATASET_BY_NAME[name]))
    assert classes is not None
    return classes


def _read_names(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"Cannot read class names from {path}: {error}") from None
    return _parse_names([line for line in lines if line.strip()])


def _parse_names(values: Sequence[str]) -> list[str]:
    try:
        names = list(map(parse_class_name, values))
    except ValueError as error:
        raise ConfigError(f"Invalid vocabulary: {error}.") from None
    if not names:
        raise ConfigError("The vocabulary has no class names.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ConfigError(f"The vocabulary repeats {format_truncated_list(repeated)}.")
    return names
