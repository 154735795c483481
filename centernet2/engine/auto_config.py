"""Auto-configuration: config overrides computed from a dataset and a training duration."""

import math
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from centernet2.config import CLASS_COUNT_KEYS, get_value, merge_overrides
from centernet2.data import Split
from centernet2.data.dataset import has_head
from centernet2.data.mirror_classes import find_mirror_classes
from centernet2.data.statistics import compute_intensity_range, has_instance_masks
from centernet2.data.tiles import compute_tile_overrides, split_into_tiles
from centernet2.errors import ConfigError
from centernet2.modeling.class_losses.frequencies import count_images
from centernet2.modeling.spec import get_detector_spec, get_num_classes, has_head_boxes
from centernet2.utils.logging import logger

# The input size gives this side length to the object at the 5th percentile of size.
_SMALL_OBJECT_PIXELS = 30
_DEFAULT_MAX_ITER = 2500
_MIN_EPOCHS, _MAX_EPOCHS = 12, 300
_WARMUP_FRACTION = 0.05
_NUM_EVALUATIONS = 5
_GPU_BYTES_PER_IMAGE = 2.5e9
_LVIS_TAIL_IMAGES = 100


@dataclass(frozen=True)
class TrainingDuration:
    """The requested length of a run. With neither field, it follows from the dataset's size."""

    epochs: float | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None and self.minutes is not None:
            raise ConfigError("Pass `epochs` or `minutes`, not both.")
        for name, value in vars(self).items():
            if value is not None and not 0 < value < math.inf:
                raise ConfigError(f"The number of {name} must be positive, not {value}.")

    @property
    def is_specified(self) -> bool:
        return self.epochs is not None or self.minutes is not None


def get_default_config_name(device: str | None) -> str:
    """Return the zoo config that trains on `device` by default. None means any available GPU."""
    is_gpu = torch.cuda.is_available() if device is None else device.startswith("cuda")
    return "CenterNet2_M" if is_gpu else "CenterNet2_S"


def compute_class_overrides(cfg: CfgNode, split: Split, override_keys: Set[str]) -> dict[str, int]:
    """Return the class count of `split` for each `NUM_CLASSES` key not in `override_keys`.

    Raises:
        ConfigError: the user set the model's class count to another value.
    """
    model_key, num_classes = get_detector_spec(cfg).num_classes_key, len(split.classes)
    if model_key in override_keys and get_num_classes(cfg) != num_classes:
        raise ConfigError(
            f"NUM_CLASSES is set to {get_num_classes(cfg)}, but '{split.name}' has "
            f"{num_classes} classes. Omit {model_key} to take it from the dataset."
        )
    return dict.fromkeys({*CLASS_COUNT_KEYS, model_key} - override_keys, num_classes)


def compute_auto_overrides(
    cfg: CfgNode,
    split: Split,
    duration: TrainingDuration,
    override_keys: Set[str],
    base_solver_cfg: CfgNode,
) -> dict[str, Any]:
    """Compute the classes, input size, limits, batch size, learning rate and schedule of a run.

    Args:
        cfg: the config, with the user's overrides. It is not modified.
        split: the training split.
        duration: takes precedence over `SOLVER.MAX_ITER` and `SOLVER.MAX_MINUTES`.
        override_keys: the keys that the user set, which are omitted from the result.
        base_solver_cfg: `SOLVER` before the command line's overrides. The learning rate is scaled
            from its batch size, and the LR milestones from its `MAX_ITER`.

    Returns:
        Values by dotted key, for `merge_overrides`.
    """
    intensity_range = compute_intensity_range(split)
    tile_overrides = compute_tile_overrides(cfg, split, override_keys)
    cfg, override_keys = cfg.clone(), {*override_keys, *tile_overrides}
    merge_overrides(cfg, tile_overrides, "auto-configuration")
    # On whole images, since reading a tile decodes all of its image.
    flip_overrides = _compute_flip_overrides(cfg, split)
    split = split_into_tiles(split, cfg.INPUT.TILE_SIZE)
    solver_cfg, num_images = cfg.SOLVER, len(split.records)
    if min(solver_cfg.IMS_PER_BATCH, solver_cfg.MAX_ITER) <= 0:
        raise ConfigError("SOLVER.IMS_PER_BATCH and SOLVER.MAX_ITER must be positive.")
    batch_size = solver_cfg.IMS_PER_BATCH
    if "SOLVER.IMS_PER_BATCH" not in override_keys:
        batch_size = _compute_batch_size(cfg, min(base_solver_cfg.IMS_PER_BATCH, num_images))
    batch_ratio = batch_size / base_solver_cfg.IMS_PER_BATCH
    lr_factor = batch_ratio if solver_cfg.OPTIMIZER.lower() == "sgd" else math.sqrt(batch_ratio)
    long_sides = [max(record["width"], record["height"]) for record in split.records]
    overrides: dict[str, Any] = {
        **compute_class_overrides(cfg, split, override_keys),
        **_compute_limits(cfg, split.count_max_objects_per_image()),
        **_compute_long_tail_thresholds(cfg, split),
        **flip_overrides,
        "INPUT.INTENSITY_RANGE": intensity_range,
        "SOLVER.IMS_PER_BATCH": batch_size,
        "SOLVER.BASE_LR": solver_cfg.BASE_LR * lr_factor,
        "TEST.EVALUATIONS": _NUM_EVALUATIONS * max(solver_cfg.PATIENCE, 1),
        # Objects in a tile then have the scale that they had in training.
        "TEST.TILE.SIZE": max(int(np.median(long_sides)), 32),
    }
    if "SOLVER.ACCUMULATION" not in override_keys:
        overrides["SOLVER.AUTO_ACCUMULATION"] = True
    if cfg.MODEL.AUTO_MASKS and get_detector_spec(cfg).supports_masks:
        overrides["MODEL.MASK_ON"] = has_instance_masks(split)
    if cfg.INPUT.FIT_SIZE_RANGE:
        is_size_set = "INPUT.TRAIN_SIZE" in override_keys
        size = cfg.INPUT.TRAIN_SIZE if is_size_set else _compute_input_size(cfg, split)
        overrides |= {f"INPUT.{key}": size for key in ("TRAIN_SIZE", "TEST_SIZE", "MIN_SIZE_TEST")}
        # A limit on the long side would counteract a short side that the user set.
        if "INPUT.MIN_SIZE_TEST" not in override_keys:
            overrides["INPUT.MAX_SIZE_TEST"] = size
    overrides = {key: value for key, value in overrides.items() if key not in override_keys}
    overrides |= tile_overrides
    return overrides | compute_schedule_overrides(
        solver_cfg, num_images / batch_size, duration, override_keys, base_solver_cfg
    )


def compute_schedule_overrides(
    solver_cfg: CfgNode,
    iters_per_epoch: float,
    duration: TrainingDuration,
    override_keys: Set[str],
    base_solver_cfg: CfgNode,
) -> dict[str, Any]:
    """Return the time limit, iteration count, LR milestones and warmup length by dotted key.

    Args:
        solver_cfg: `cfg.SOLVER`.
        iters_per_epoch: the number of training images divided by the batch size.
        duration, override_keys, base_solver_cfg: as for `compute_auto_overrides`.
    """
    minutes = float(duration.minutes or 0) if duration.is_specified else solver_cfg.MAX_MINUTES
    default_epochs = min(max(_DEFAULT_MAX_ITER / iters_per_epoch, _MIN_EPOCHS), _MAX_EPOCHS)
    epochs = _MAX_EPOCHS if minutes else duration.epochs or default_epochs
    is_max_iter_set = "SOLVER.MAX_ITER" in override_keys and not duration.epochs
    max_iter = solver_cfg.MAX_ITER if is_max_iter_set else math.ceil(epochs * iters_per_epoch)
    steps = {round(step * max_iter / base_solver_cfg.MAX_ITER) for step in base_solver_cfg.STEPS}
    lr_overrides = {
        "SOLVER.STEPS": sorted(step for step in steps if 0 < step < max_iter),
        "SOLVER.WARMUP_ITERS": int(_WARMUP_FRACTION * max_iter),
    }
    return {"SOLVER.MAX_MINUTES": minutes, "SOLVER.MAX_ITER": max_iter} | {
        key: value for key, value in lr_overrides.items() if key not in override_keys
    }


def _compute_input_size(cfg: CfgNode, split: Split) -> int:
    """Return the input's long side: a multiple of 32, clipped to `INPUT.FIT_SIZE_RANGE`."""
    uses_heads = has_head_boxes(cfg)
    relative_sizes = [
        math.sqrt((x2 - x1) * (y2 - y1)) / max(record["width"], record["height"])
        for record in split.records
        for item in record["annotations"]
        if not item["iscrowd"]
        for x1, y1, x2, y2 in [item["head_box" if uses_heads and has_head(item) else "bbox"]]
    ]
    size = _SMALL_OBJECT_PIXELS / np.percentile(relative_sizes, 5)
    return int(np.clip(32 * round(size / 32), *cfg.INPUT.FIT_SIZE_RANGE))


def _compute_limits(cfg: CfgNode, max_objects: int) -> dict[str, int]:
    """Raise the proposal and detection limits to suffice for an image with `max_objects`."""
    per_object = {"TEST.DETECTIONS_PER_IMAGE": 2, **get_detector_spec(cfg).limits_per_object}
    return {
        key: max(configured_max, count * max_objects)
        for key, count in per_object.items()
        if (configured_max := get_value(cfg, key)) >= 0
    }


def _compute_long_tail_thresholds(cfg: CfgNode, split: Split) -> dict[str, float]:
    """The tail begins at LVIS's 100 images, or a tenth of the most frequent class's if fewer."""
    max_image_count = max(count_images(split.records, len(split.classes)))
    tail_images = min(_LVIS_TAIL_IMAGES, max_image_count // 10)
    return {
        "MODEL.ROI_BOX_HEAD.EQL_FREQ_CAT": tail_images + 1,
        "DATALOADER.REPEAT_THRESHOLD": max(
            cfg.DATALOADER.REPEAT_THRESHOLD, round(tail_images / len(split.records), 4)
        ),
    }


def _compute_flip_overrides(cfg: CfgNode, split: Split) -> dict[str, Any]:
    """Disable horizontal flips, in training and at test time, if they would swap two classes."""
    if not (pairs := find_mirror_classes(split.records, len(split.classes))):
        return {}
    first, second = (split.classes.names[label] for label in pairs[0])
    logger.info(f"A flip could swap '{first}' and '{second}', so flips are off by default.")
    overrides: dict[str, Any] = {"TEST.AUG.FLIP": False, "MODEL.TRIPLETS.FLIP_TEST": False}
    if cfg.INPUT.RANDOM_FLIP == "horizontal":
        overrides["INPUT.RANDOM_FLIP"] = "none"
    return overrides


def _compute_batch_size(cfg: CfgNode, max_batch_size: int) -> int:
    """Return a total batch size that fits in memory and divides into equal micro-batches."""
    max_micro_batch_size = 4
    if cfg.MODEL.DEVICE.startswith("cuda") and torch.cuda.is_available():
        memory = torch.cuda.get_device_properties(cfg.MODEL.DEVICE).total_memory
        max_micro_batch_size = min(comm.all_gather(int(memory / _GPU_BYTES_PER_IMAGE)))
    micro_batches = comm.get_world_size() * max(cfg.SOLVER.ACCUMULATION, 1)
    return micro_batches * max(min(max_batch_size // micro_batches, max_micro_batch_size), 1)
