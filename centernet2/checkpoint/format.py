"""Reads and writes checkpoint files. `docs/checkpoints.md` specifies the format."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from detectron2.utils.file_io import PathManager
from safetensors.torch import load_file
from torch import Tensor

from centernet2.checkpoint import triplet_names
from centernet2.checkpoint.download import describe_zoo_names, download_checkpoint
from centernet2.checkpoint.published import PUBLISHED_MODELS
from centernet2.checkpoint.unpickle import unpickle
from centernet2.classes import Classes
from centernet2.errors import WeightsError
from centernet2.utils.file_io import PathLike, atomic_write

FORMAT_VERSION = 1
BEST_CHECKPOINT = "model_best.pth"
FINAL_CHECKPOINT = "model_final.pth"
LAST_CHECKPOINT = "model_last.pth"
# In order of preference.
_CHECKPOINT_NAMES = (BEST_CHECKPOINT, FINAL_CHECKPOINT, LAST_CHECKPOINT, "model.safetensors")
# The keys under which third-party training loops store the state dict.
_STATE_DICT_KEYS = ("model", "blobs", "state_dict", "model_state_dict")
# The prefixes that `DistributedDataParallel` and `torch.compile` add to tensor names.
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")
# The names in `scores` of a run that validated on images of its training split.
_TRAINING_SPLIT_NAMES = {"held-out", "all", "train"}
# Files that the official configs expect users to download.
_DOWNLOAD_HINTS = {
    "r2_101.pkl": " Download Res2Net-101's ImageNet weights from the page of "
    "github.com/Res2Net/Res2Net-detectron2, and put them there or set MODEL.WEIGHTS to them."
}


@dataclass
class Checkpoint:
    """The content of a weights file. Third-party files have no `config` and `classes`.

    Attributes:
        weights: the model's state dict.
        config: the resolved config, as YAML.
        iteration: the last completed iteration, counted from 0.
        training_state: the state besides `weights` that resuming needs.
        scores: the metrics of `weights` by validation split, if they were evaluated.
        thresholds: each class's best-F1 score threshold in that evaluation.
        validation_hash: identifies the images, annotations and config of that evaluation.
        training_images: the images that `weights` were trained on, as encoded by
            `data.partition.encode_image_set`. None if a release before 0.6.0 wrote the file, and
            may have held out validation images.
        name_convention: for a zoo file with another framework's tensor names, that framework.
    """

    path: Path
    weights: dict[str, Tensor]
    config: str | None = None
    classes: Classes | None = None
    iteration: int = -1
    training_state: dict[str, Any] | None = None
    scores: dict[str, Any] | None = None
    thresholds: list[float] | None = None
    validation_hash: str | None = None
    training_images: str | None = ""
    name_convention: str | None = None


class _Entries(msgspec.Struct):
    """The entries of format 1, for validating their types."""

    model: dict[str, Any]
    config: str
    class_names: list[str]
    category_ids: list[Any]
    iteration: int
    training_state: dict[str, Any] | None = None
    scores: dict[str, Any] | None = None
    thresholds: list[float] | None = None
    validation_hash: str | None = None
    training_images: str | None = None

    def __post_init__(self) -> None:
        validate_class_lists(self.class_names, self.category_ids, self.thresholds)


def validate_class_lists(names: list[str], ids: list[Any], thresholds: list[float] | None) -> None:
    """Raise `ValueError` unless a model file's per-class lists have one length."""
    for key, values in (("category_ids", ids), ("thresholds", thresholds)):
        if values is not None and len(values) != len(names):
            raise ValueError(f"it has {len(names)} `class_names`, but {len(values)} `{key}`")


def write_checkpoint(checkpoint: Checkpoint) -> None:
    """Save `checkpoint` to its `path` atomically. It must have `classes` and `config`."""
    assert checkpoint.classes is not None and checkpoint.config is not None
    content = {
        "format_version": FORMAT_VERSION,
        "model": checkpoint.weights,
        "config": checkpoint.config,
        "class_names": list(checkpoint.classes.names),
        "category_ids": list(checkpoint.classes.ids),
        "iteration": checkpoint.iteration,
        "training_state": checkpoint.training_state,
        "scores": checkpoint.scores,
        "thresholds": checkpoint.thresholds,
        "validation_hash": checkpoint.validation_hash,
        "training_images": checkpoint.training_images,
    }
    try:
        with atomic_write(checkpoint.path) as file:
            torch.save(content, file)
    except RuntimeError as error:  # How PyTorch reports a full disk.
        raise OSError(f"Cannot write {checkpoint.path}: {error.__context__ or error}") from error


def find_checkpoint_in_directory(directory: Path) -> Path | None:
    """Return the best checkpoint, else the final, the last or the highest-numbered one, if any."""
    numbered_paths = {
        int(number): path
        for path in directory.glob("model_*.pth")
        if (number := path.stem.removeprefix("model_")).isdecimal()
    }
    candidates = [directory / name for name in _CHECKPOINT_NAMES]
    candidates += [numbered_paths[number] for number in sorted(numbered_paths, reverse=True)]
    return next(filter(Path.is_file, candidates), None)


def find_checkpoint(source: PathLike) -> Path:
    """Return the local file for `source`: a file or run directory, or else a URL or zoo name."""
    if not os.fspath(source):
        raise WeightsError("No weights were given. A randomly initialized model detects nothing.")
    if re.match(r"\w{2,}://", str(source)):
        try:
            return Path(PathManager.get_local_path(str(source)))
        except Exception as error:  # Each of iopath's handlers raises its own exception types.
            raise WeightsError(
                f"Cannot download {source}: {error}. Download it manually and pass its path."
            ) from error
    path = Path(source).expanduser()
    if str(source) in PUBLISHED_MODELS and not path.exists():
        return download_checkpoint(str(source), validate=read_checkpoint)
    if path.is_dir():
        if file := find_checkpoint_in_directory(path):
            return file
        raise WeightsError(f"{path} is not a run directory: it has no model_*.pth checkpoint.")
    if not path.is_file():
        hint = _DOWNLOAD_HINTS.get(path.name) or describe_zoo_names(path.name)
        raise WeightsError(f"There are no weights at {path}.{hint}")
    return path


def read_checkpoint(source: PathLike) -> Checkpoint:
    """Load weights onto the CPU without executing code from the file.

    Args:
        source: for `find_checkpoint`. It may be this package's checkpoint, an official one, a
            Detectron2 zoo file, a plain state dict or a safetensors file.

    Raises:
        WeightsError: the file is missing, corrupt, unsafe, or of a later format.
    """
    path = find_checkpoint(source)
    try:
        content: Any = load_file(path) if path.suffix.lower() == ".safetensors" else unpickle(path)
    except (WeightsError, PermissionError):
        raise
    except Exception as error:  # Unpickling arbitrary bytes can raise nearly anything.
        match = re.search(r"(?:GLOBAL|refers to) ([\w.]+)", str(error))
        cause = (
            f"loading it would run code ({match[1]}); only tensors and plain data are read"
            if match
            else "it is corrupt, truncated, or another type of file, such as a web page"
        )
        raise WeightsError(f"{path} cannot be used as weights: {cause}.") from error
    if not isinstance(content, dict):
        raise WeightsError(f"{path} contains a {type(content).__name__}, not weights.")
    if "format_version" not in content:
        return _convert_third_party_checkpoint(path, content)
    if content["format_version"] != FORMAT_VERSION:
        raise WeightsError(
            f"{path} has format {content['format_version']}, but this version of centernet2 reads "
            f"format {FORMAT_VERSION}. Upgrade centernet2."
        )
    try:
        entries = msgspec.convert(content, _Entries)
    except msgspec.ValidationError as error:
        raise WeightsError(f"{path} is not a valid checkpoint: {error}.") from None
    # An earlier release's run that had a validation split of its own held no images out.
    if entries.training_images is None and (entries.scores or {}).keys() - _TRAINING_SPLIT_NAMES:
        entries.training_images = ""
    return Checkpoint(
        path,
        weights=content["model"],
        config=entries.config,
        classes=Classes(tuple(entries.class_names), tuple(entries.category_ids)),
        iteration=entries.iteration,
        training_state=entries.training_state,
        scores=entries.scores,
        thresholds=entries.thresholds,
        validation_hash=entries.validation_hash,
        training_images=entries.training_images,
    )


def _convert_third_party_checkpoint(path: Path, content: dict[str, Any]) -> Checkpoint:
    name_convention = None
    if path.suffix == ".pkl" and "model" not in content:
        name_convention = "Caffe2"
    elif content.get("matching_heuristics"):
        name_convention = str(content.get("__author__"))
    entries = next(
        (content[key] for key in _STATE_DICT_KEYS if isinstance(content.get(key), dict)), content
    )
    weights = {
        _WRAPPER_PREFIXES.sub("", str(name)): torch.as_tensor(value)
        for name, value in entries.items()
        if isinstance(value, Tensor | np.ndarray) and not str(name).endswith("_momentum")
    }
    if not weights:
        raise WeightsError(f"{path} contains no tensors.")
    if all(name.startswith("model.") for name in weights):  # The attribute of a Lightning module.
        weights = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
    if triplet_names.has_official_names(weights):
        return Checkpoint(
            path, {triplet_names.convert_official_name(name): weights[name] for name in weights}
        )
    return Checkpoint(path, weights, name_convention=name_convention)
