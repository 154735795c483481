"""The `train` job: auto-configuration, the run directory and training."""

import time
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.engine.hooks import PeriodicWriter
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng

from centernet2 import model_zoo
from centernet2.api.run_directory import claim_run_directory
from centernet2.checkpoint import LAST_CHECKPOINT, find_checkpoint, read_checkpoint
from centernet2.config import (
    KeyPolicy,
    Opts,
    get_default_config,
    merge_overrides,
    parse_opts,
    select_values,
)
from centernet2.data.statistics import (
    describe_intensity_range,
    describe_missing_masks,
    describe_rare_classes,
)
from centernet2.data.tiles import split_into_tiles
from centernet2.engine.auto_config import (
    TrainingDuration,
    compute_auto_overrides,
    compute_schedule_overrides,
    get_default_config_name,
)
from centernet2.engine.launch import get_requested_device, join_torchrun_group
from centernet2.engine.splits import TrainingData, get_dataset_name
from centernet2.engine.trackers import TrackerWriter, build_tracker_writer
from centernet2.engine.trainer import Trainer
from centernet2.errors import ConfigError, TrainingError
from centernet2.evaluation import MetricsByTask
from centernet2.inference.loading import resolve_config
from centernet2.utils.file_io import PathLike
from centernet2.utils.logging import log_to_console_if_unconfigured, log_to_file, logger


@dataclass(frozen=True)
class Run:
    """A finished run. It is path-like, so it can be passed wherever a model's path is accepted.

    Attributes:
        folder: the run directory.
        scores: the best checkpoint's validation metrics by task; empty without a validation split.
    """

    folder: Path
    scores: MetricsByTask

    def __fspath__(self) -> str:
        return str(self.folder)


def train(
    data: PathLike,
    config: PathLike | None = None,
    *,
    extra: Sequence[PathLike] = (),
    image_labels: Sequence[PathLike] = (),
    rename: Mapping[str, str] | None = None,
    drop: Sequence[str] = (),
    weights: PathLike | None = None,
    output: PathLike | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    patience: int | None = None,
    resume: bool = False,
    device: str | None = None,
    opts: Opts = (),
    hooks: Sequence[HookBase] = (),
    logger: str | None = None,
    started: float | None = None,
) -> Run:
    """Train on a dataset, with auto-configured classes, input size, learning rate and schedule.

    Args:
        data: a dataset's directory or annotation file, or a name in Detectron2's `DatasetCatalog`.
        config: a path or a zoo name. By default that of `weights`, or one that suits the device.
        extra: more training datasets, such as pseudo-labeled ones.
        image_labels: directories with one subdirectory of images per class, and no boxes.
        rename: old class name to new name. Classes with the same new name are merged.
        drop: names of the classes to treat as background.
        weights: a pretrained model to fine-tune.
        output: the run directory; by default a new one under `runs`.
        epochs, minutes: the duration. `minutes` includes startup and the final evaluation.
        patience: early stopping after this many evaluations without a higher box AP.
        resume: resume the run in `output`, or else the latest one on this dataset.
        device: by default the GPU, if there is one.
        opts: alternating config keys and values. Auto-configuration does not change these keys.
        hooks: Detectron2 hooks to register with the `Trainer`, on every rank.
        logger: "wandb" or "mlflow", to also send the config and the curves to that tracker.
        started: the `time.monotonic()` from which `minutes` counts; by default now.

    Returns:
        The run directory, and the validation metrics of the best checkpoint.
    """
    start_time = time.monotonic() if started is None else started
    duration = TrainingDuration(epochs, minutes)
    if not (isinstance(hooks, Sequence) and all(isinstance(hook, HookBase) for hook in hooks)):
        raise ConfigError(f"`hooks` must be a list of Detectron2 HookBase objects, not {hooks!r}.")
    tracker = build_tracker_writer(logger) if logger else None
    sources = [Path(item).expanduser() for item in _as_list(extra)]
    arguments = {
        "MODEL.DEVICE": device,
        "DATASETS.EXTRA": [str(path.absolute() if path.exists() else path) for path in sources],
        "DATASETS.IMAGE_LABELS": [
            str(Path(item).expanduser().absolute()) for item in _as_list(image_labels)
        ],
        "DATASETS.RENAME": list(map(list, (rename or {}).items())),
        "DATASETS.DROP": _as_list(drop),
        "SOLVER.PATIENCE": patience,
    }
    opts = [*opts, *chain(*(item for item in arguments.items() if item[1] not in (None, [])))]
    output = output or parse_opts(opts).get("OUTPUT_DIR")
    requested_device = get_requested_device(None, device, opts)
    requested_directory = Path(output or Path("runs", get_dataset_name(data))).expanduser()
    with (
        log_to_console_if_unconfigured(),
        join_torchrun_group(requested_device),
        claim_run_directory(
            requested_directory, resume, is_default=not output, require_run=True
        ) as directory,
    ):
        if resume and (directory / LAST_CHECKPOINT).is_file():
            cfg, splits = build_resume_config(directory, opts, data, duration)
        else:
            base_cfg, file_keys = _load_base_config(config, weights, device)
            cfg, splits = build_auto_config(base_cfg, opts, data, duration, file_keys)
        cfg.OUTPUT_DIR = str(directory)
        return run_training(
            cfg,
            splits,
            resume,
            progress_bar=True,
            start_time=start_time,
            hooks=hooks,
            tracker=tracker,
        )


def _as_list(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | Path) else list(items)


def _load_base_config(
    config: PathLike | None, weights: PathLike | None, device: str | None
) -> tuple[CfgNode, set[str]]:
    """Return the config before `opts`, and the keys that the user set in its file."""
    if weights and config is None:
        cfg = resolve_config(read_checkpoint(weights), None, ())
        merge_overrides(cfg, select_values(get_default_config(), KeyPolicy.RUN_SPECIFIC))
        return cfg, set()
    config = config or get_default_config_name(device)
    cfg = model_zoo.get_config(config)
    if weights:
        cfg.MODEL.WEIGHTS = str(find_checkpoint(weights))
    return cfg, model_zoo.get_override_keys(config)


def build_auto_config(
    base_cfg: CfgNode,
    opts: Opts,
    data: PathLike,
    duration: TrainingDuration,
    file_keys: Set[str] = frozenset(),
) -> tuple[CfgNode, TrainingData]:
    """Load a dataset and auto-configure a new run for it.

    Args:
        base_cfg: the config before `opts`. It is not modified.
        opts, data: as for `train`.
        duration: the requested length of the run.
        file_keys: the keys that the user set in the file of `base_cfg`.

    Returns:
        The config, and the training and validation splits.
    """
    cfg, user_overrides = base_cfg.clone(), parse_opts(opts)
    merge_overrides(cfg, user_overrides)
    splits = TrainingData.from_source(data, cfg)
    override_keys = {*file_keys, *user_overrides}
    overrides = compute_auto_overrides(cfg, splits.train, duration, override_keys, base_cfg.SOLVER)
    merge_overrides(cfg, overrides, "auto-configuration")
    return cfg, splits


def build_resume_config(
    directory: Path, opts: Opts, data: PathLike, duration: TrainingDuration
) -> tuple[CfgNode, TrainingData]:
    """Return the stored config of the run in `directory` with `opts`, and the splits of `data`.

    A specified `duration` replaces that of the whole run, including the completed iterations.
    """
    cfg = resolve_config(read_checkpoint(directory / LAST_CHECKPOINT), None, opts)
    splits = TrainingData.from_source(data, cfg)
    if duration.is_specified:
        records = split_into_tiles(splits.train, cfg.INPUT.TILE_SIZE).records
        iters_per_epoch = len(records) / cfg.SOLVER.IMS_PER_BATCH
        overrides = compute_schedule_overrides(
            cfg.SOLVER, iters_per_epoch, duration, set(parse_opts(opts)), cfg.SOLVER
        )
        merge_overrides(cfg, overrides, "auto-configuration")
    return cfg, splits


def run_training(
    cfg: CfgNode,
    data: TrainingData,
    resume: bool,
    *,
    progress_bar: bool,
    start_time: float,
    hooks: Sequence[HookBase] = (),
    tracker: TrackerWriter | None = None,
) -> Run:
    """Train with the final `cfg`, and write `log.txt` and `config.yaml` to its `OUTPUT_DIR`.

    Args:
        cfg, data, progress_bar, start_time: as for `Trainer`.
        resume: resume from `OUTPUT_DIR`, if it has a resumable checkpoint.
        hooks: as for `train`.
        tracker: a further event writer. Only that of rank 0 is used.
    """
    cfg.freeze()
    directory = Path(cfg.OUTPUT_DIR)
    seed_all_rng(None if cfg.SEED < 0 else cfg.SEED + comm.get_rank())
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    trainer = Trainer(cfg, data, progress_bar=progress_bar, start_time=start_time)
    trainer.register_hooks(list(hooks))
    if tracker := tracker if comm.is_main_process() else None:
        trainer.register_hooks([PeriodicWriter([tracker])])
        trainer.checkpointer.add_checkpointable(tracker.name, tracker)
    with log_to_file(directory / "log.txt"):
        logger.info(_describe_run(trainer))
        rare_classes = describe_rare_classes(data.train, data.labeled_images)
        for message in rare_classes + describe_missing_masks(data.train):
            logger.warning(message)
        for message in describe_intensity_range(data.train, cfg.INPUT.INTENSITY_RANGE):
            logger.info(message)
        trainer.resume_or_load(resume)
        if comm.is_main_process():
            (directory / "config.yaml").write_text(trainer.cfg.dump(), encoding="utf-8")
        with _explain_early_end(directory), tracker.track_run(cfg) if tracker else nullcontext():
            trainer.train()
        scores = next(iter(trainer.validation.best.values()), {})
        if comm.is_main_process():
            _log_summary(trainer, scores)
    return Run(directory, scores)


@contextmanager
def _explain_early_end(directory: Path) -> Iterator[None]:
    """Convert a data loader worker's death to `TrainingError`, and say how to resume."""
    try:
        yield
    except (TrainingError, RuntimeError) as error:
        message = str(error)
        if isinstance(error, RuntimeError):
            if not message.startswith("DataLoader worker"):
                raise
            message = f"{message.strip().rstrip('.')}. Try a lower DATALOADER.NUM_WORKERS."
        if (last_path := directory / LAST_CHECKPOINT).is_file():
            message += f" --resume continues from {last_path}."
        raise TrainingError(message) from error


def _log_summary(trainer: Trainer, scores: MetricsByTask) -> None:
    facts = "".join(f"\n  {name}: {text}" for name, text in trainer.summary.get_facts().items())
    logger.info(f"Finished. The model and report are in {trainer.output_directory}.{facts}")
    if warning := trainer.summary.get_warning():
        logger.warning(warning)
    if scores and (scores["bbox"].get("AP50", scores["bbox"]["AP"]) or 0) < 1:
        logger.warning(
            "Box AP is below 1. Train longer, or check the annotations and the learning rate."
        )


def _describe_run(trainer: Trainer) -> str:
    cfg, data = trainer.cfg, trainer.data
    solver_cfg = cfg.SOLVER
    length = (
        f"up to {solver_cfg.MAX_MINUTES:g} minutes"
        if solver_cfg.MAX_MINUTES
        else f"{trainer.max_iter} iterations"
    )
    masks = ", with masks" if cfg.MODEL.MASK_ON else ""
    size = cfg.INPUT.TRAIN_SIZE if cfg.INPUT.CUSTOM_AUG else cfg.INPUT.MIN_SIZE_TRAIN
    images = f"{len(data.train.records)} images"
    if cfg.INPUT.TILE_SIZE:
        images = f"{cfg.INPUT.TILE_SIZE}-pixel tiles of {images}"
    return (
        f"Training on {images} of {len(trainer.classes)} classes, on "
        f"{cfg.MODEL.DEVICE}, for {length}: input size {size}, batch size "
        f"{solver_cfg.IMS_PER_BATCH}, {solver_cfg.OPTIMIZER}, "
        f"learning rate {solver_cfg.BASE_LR:.2g}{masks}."
    )
