"""A `DefaultTrainer` with validated data, exact resuming, EMA and time-limited schedules."""

import itertools
import json
import math
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, create_ddp_model
from detectron2.engine.hooks import PeriodicWriter
from detectron2.evaluation import DatasetEvaluator, inference_context
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, EventStorage, EventWriter
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from centernet2.config import validate_config
from centernet2.data.batches import Batch, TrainLoader, derive_seed
from centernet2.data.build import build_test_loader, build_train_loader
from centernet2.engine.alternation import AlternatingTrainingHook
from centernet2.engine.checkpointer import TrainerCheckpointer
from centernet2.engine.default_trainer import is_overridden
from centernet2.engine.ema import ModelEma
from centernet2.engine.evaluation import EvaluationResult, build_eval_inputs, evaluate_split
from centernet2.engine.feature_cache import FeatureCache, attach_features, find_frozen_backbone
from centernet2.engine.hooks import (
    DivergenceCheckHook,
    LRSchedulerHook,
    PeriodicCheckpointHook,
    ProgressBarHook,
    StopOnSignalHook,
)
from centernet2.engine.optimizer import build_optimizer
from centernet2.engine.prototype_fitting import fit_prototypes
from centernet2.engine.schedule import Schedule
from centernet2.engine.splits import TrainingData, load_registered_splits
from centernet2.engine.summary import RunSummary
from centernet2.engine.train_step import TrainStep
from centernet2.engine.validation import ValidationHook
from centernet2.engine.validation_loss import ValidationLossHook
from centernet2.errors import ConfigError, reraise_as_config_error
from centernet2.evaluation import MetricsByTask
from centernet2.evaluation.evaluator import DetectionEvaluator
from centernet2.inference import Detector
from centernet2.modeling import build_detector
from centernet2.modeling.detic.image_label_loss import register_image_label_loss
from centernet2.modeling.spec import get_num_classes, has_amodal_boxes
from centernet2.modeling.two_stage.box_predictor import BoxPredictor
from centernet2.utils.logging import logger

_MAX_PROTOTYPE_IMAGES = 2000


class Trainer(DefaultTrainer):
    """Used as `DefaultTrainer` is: `Trainer(cfg)`, then `resume_or_load()`, then `train()`.

    Validation runs batched through `Detector`, unless a subclass overrides `build_evaluator`,
    `build_test_loader` or `test`. It then calls `test`, and writes no report or score thresholds.

    Args:
        cfg: the config.
        data: by default the registered datasets in `cfg.DATASETS`.
        progress_bar: show a progress bar instead of Detectron2's periodic loss lines.
        start_time: the `time.monotonic()` from which `SOLVER.MAX_MINUTES` counts; by default now.

    Attributes:
        detection_model: the meta-architecture. `model` is the module being optimized, which may
            be a DDP wrapper.
        ema: the weights that are validated and saved.
    """

    def __init__(
        self,
        cfg: CfgNode,
        data: TrainingData | None = None,
        *,
        progress_bar: bool = False,
        start_time: float | None = None,
    ) -> None:
        # DefaultTrainer's constructor supports neither mixed precision nor DDP on a CPU.
        TrainerBase.__init__(self)
        self.cfg = cfg = self.auto_scale_workers(cfg, comm.get_world_size())
        _validate_config(cfg)
        self.schedule = Schedule(cfg, time.monotonic() if start_time is None else start_time)
        self.data = data or TrainingData.from_config(cfg)
        self.classes = self.data.train.classes
        for split in self.data.tests:
            build_eval_inputs(cfg, split)  # Raises now, rather than after training.
        if get_num_classes(cfg) != len(self.classes):
            raise ConfigError(
                f"NUM_CLASSES is {get_num_classes(cfg)}, but the dataset has "
                f"{len(self.classes)} classes."
            )
        self.output_directory = Path(cfg.OUTPUT_DIR)
        self.max_iter = self.schedule.last_iter
        self.step_seconds = 0.0
        self.seed = cfg.SEED if cfg.SEED >= 0 else int(comm.shared_random_seed())
        self._progress_bar = progress_bar

        self.detection_model = self.build_model(cfg)
        for module in self.detection_model.modules():
            if isinstance(module, BoxPredictor):
                module.frequencies.records = [*self.data.train.records, *self.data.labeled_images]
        if self.data.labeled_images:
            register_image_label_loss(self.detection_model, cfg)
        with reraise_as_config_error("training input"):
            self._loader = self.build_train_loader(cfg)
        self._batches = self._iterate_batches()
        self._epoch_length = getattr(self._loader, "num_images", len(self.data.train.records))
        self.feature_cache = None
        if FeatureCache.is_applicable(cfg, self.detection_model):
            self.feature_cache = FeatureCache(
                cfg, self.detection_model, self.schedule, self._epoch_length
            )
        self.alternation = (
            AlternatingTrainingHook(cfg, self.detection_model) if cfg.SOLVER.ALTERNATING else None
        )
        self.set_optimized_model(self.detection_model)
        self.ema = ModelEma(self.detection_model, cfg.SOLVER.EMA_DECAY)
        self.divergence_check = DivergenceCheckHook()
        self.validation = ValidationHook(
            cfg.TEST.EVAL_PERIOD, cfg.TEST.EVALUATIONS, cfg.SOLVER.PATIENCE
        )
        self.checkpointer = TrainerCheckpointer(self)
        self.summary = RunSummary(self)
        if self.feature_cache:
            self.checkpointer.add_checkpointable("feature_cache", self.feature_cache)
        self.register_hooks(self.build_hooks())

    def _prepare_batches(self) -> None:
        """Fill the feature cache, and in a new run fit the prototypes."""
        loader, cache, model = self._loader, self.feature_cache, self.detection_model
        if isinstance(loader, TrainLoader):
            loader.seed = self.seed
        if cache and not cache.pool:
            cache.fill(loader)
        classifier = getattr(getattr(model, "roi_heads", None), "prototypes", None)
        if classifier is None or self.schedule.completed_iters:
            return
        if find_frozen_backbone(model) is None:
            logger.info("The backbone is not frozen, so MODEL.ROI_HEADS.PROTOTYPES has no effect.")
            classifier.class_prototypes.zero_()
        elif cache:
            fit_prototypes(classifier, cache.pool)
        else:
            num_images = min(4 * self._epoch_length, _MAX_PROTOTYPE_IMAGES)
            count = min(math.ceil(num_images / self.cfg.SOLVER.IMS_PER_BATCH), self.max_iter)
            batches = itertools.islice(loader, count)
            fit_prototypes(
                classifier, attach_features(model, batches, self.cfg.SOLVER.ACCUMULATION)
            )

    def _iterate_batches(self) -> Iterator[Batch]:
        """A generator, so that loading starts only after a checkpoint may have been resumed."""
        batches, cache = self._loader, self.feature_cache
        if cache and cache.pool:
            batches = cache.iterate(self.seed)
        elif isinstance(batches, TrainLoader):
            batches.seed, batches.start_iter = self.seed, self.schedule.completed_iters
        for batch in batches:
            # The random state then depends only on the seed, the rank and the iteration.
            iteration = self.schedule.completed_iters
            torch.manual_seed(derive_seed(self.seed, comm.get_rank(), iteration))
            yield batch

    def set_optimized_model(self, model: nn.Module) -> None:
        """Train `model` from now on, with a new optimizer and LR scheduler."""
        cfg = self.cfg
        with reraise_as_config_error("solver"):
            optimizer = self.build_optimizer(cfg, model)
            self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        ddp_kwargs = {"device_ids": None} if cfg.MODEL.DEVICE == "cpu" else {}
        ddp_model = create_ddp_model(model, broadcast_buffers=False, **ddp_kwargs)
        self.step = self._trainer = TrainStep(cfg, ddp_model, self._batches, optimizer)

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        return build_detector(cfg)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(cfg, model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
        # Detectron2 main divides by BASE_LR, though the scheduler reads the optimizer's LR.
        cfg = cfg.clone()
        cfg.SOLVER.update(BASE_LR=cfg.SOLVER.BASE_LR or 1.0)
        return super().build_lr_scheduler(cfg, optimizer)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Iterable[Batch]:
        """Return this rank's images of `dataset_name`, resized as `Detector` resizes them."""
        return build_test_loader(cfg, *load_registered_splits([dataset_name], cfg))

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
        """Return a `DetectionEvaluator` for `dataset_name`, with the metrics in `cfg.TEST`."""
        (split,) = load_registered_splits([dataset_name], cfg)
        return DetectionEvaluator(
            split,
            Path(cfg.OUTPUT_DIR, "inference", split.name),
            options=build_eval_inputs(cfg, split)[1],
            amodal_boxes=has_amodal_boxes(cfg),
        )

    @classmethod
    def test(cls, cfg: CfgNode, model: nn.Module, evaluators: Any = None) -> dict[str, Any]:
        """Evaluate `model` on `cfg.DATASETS.TEST`, with `evaluators` as in `DefaultTrainer.test`.

        Returns:
            Metrics by task, with NaN if undefined. For several datasets, these by dataset name.
        """
        has_overrides = is_overridden(cls, Trainer, "build_evaluator", "build_test_loader")
        if evaluators is not None or has_overrides:
            return super().test(cfg, model, evaluators)
        model = model.module if isinstance(model, DistributedDataParallel) else model
        results = {}
        with inference_context(model):
            for name, split in zip(
                cfg.DATASETS.TEST, load_registered_splits(cfg.DATASETS.TEST, cfg), strict=True
            ):
                metrics = evaluate_split(Detector(model, cfg, split.classes), split, None).metrics
                results[name] = {
                    task: {key: math.nan if value is None else value for key, value in row.items()}
                    for task, row in metrics.items()
                }
        return next(iter(results.values())) if len(results) == 1 else results

    def build_train_loader(self, cfg: CfgNode) -> Iterable[Batch]:
        return build_train_loader(cfg, self.data.train, self.data.labeled_images)

    def build_hooks(self) -> list[HookBase]:
        result: list[HookBase] = [self.alternation] if self.alternation else []
        result += [LRSchedulerHook(), self.divergence_check]
        if self.data.tests and not self.alternation:  # Each phase has a different loss.
            result.append(validation_loss := ValidationLossHook())
            self.checkpointer.add_checkpointable("validation_loss", validation_loss)
        result += [self.validation, StopOnSignalHook()]
        if comm.is_main_process():
            self.output_directory.mkdir(parents=True, exist_ok=True)
            result.append(PeriodicCheckpointHook(self.cfg.SOLVER.CHECKPOINT_PERIOD))
            result.append(PeriodicWriter(self.build_writers()))
            result += [ProgressBarHook()] if self._progress_bar else []
        return result

    def register_hooks(self, hooks: list[HookBase | None]) -> None:
        """Append `hooks`, but keep the writers last, so that they see every hook's scalars."""
        super().register_hooks(hooks)
        self._hooks.sort(key=lambda hook: isinstance(hook, StopOnSignalHook | PeriodicWriter))

    def build_writers(self) -> list[EventWriter]:
        return [
            writer
            for writer in super().build_writers()
            if not (self._progress_bar and isinstance(writer, CommonMetricPrinter))
        ]

    def resume_or_load(self, resume: bool = True) -> None:
        """Resume the run in `OUTPUT_DIR` if `resume` is set, or else load `MODEL.WEIGHTS`."""
        self.checkpointer.resume_or_load(self.cfg.MODEL.WEIGHTS, resume=resume)

    def train(self) -> dict[str, MetricsByTask]:
        """Train to the end of the schedule, and return the final weights' metrics by split name."""
        self.iter = self.start_iter = self.schedule.completed_iters
        if not self.schedule.is_finished:
            self._prepare_batches()
        with EventStorage(self.start_iter) as self.storage:
            self.before_train()
            try:
                try:
                    self._run_steps()
                finally:
                    self.checkpointer.save_last()
                if self.alternation:
                    self.alternation.validate_complete()
                self.validation.run_final_evaluation()
                # Detectron2's hooks detect completion this way. A run can also end early.
                self.max_iter = self.iter
            finally:
                self.after_train()
                self.validation.write_report()
        return self.validation.latest

    def _run_steps(self) -> None:
        while not (self.schedule.is_finished or self.validation.should_stop_early):
            self.iter = self.schedule.completed_iters
            self.before_step()
            self.schedule.start_step()
            self.run_step()
            self.ema.update(self.iter)
            self.step_seconds = self.schedule.finish_step()
            self.storage.put_scalar("time", self.step_seconds)
            self.after_step()
        # Detectron2's writers write each iteration once, so the final metrics need a new one.
        self.iter = self.storage.iter = self.schedule.completed_iters

    def validate(self) -> dict[str, EvaluationResult]:
        """Evaluate the weights that would be saved now, and return the results by split name."""
        calls_test = is_overridden(
            type(self), Trainer, "build_evaluator", "build_test_loader", "test"
        )
        if not (self.data.tests or calls_test):
            return {}
        self.step.forward_backward.graphs.clear()  # Inference cannot use their memory pool.
        with self.ema.use_averaged_weights(), inference_context(self.detection_model):
            self.step.broadcast_norm_buffers()
            if calls_test:
                return self._validate_with_test()
            detector = Detector(self.detection_model, self.cfg, self.classes)
            directory = self.output_directory / "inference"
            return {
                split.name: evaluate_split(detector, split, directory / split.name)
                for split in self.data.tests
            }

    def _validate_with_test(self) -> dict[str, EvaluationResult]:
        # Evaluators return results only on rank 0. Checkpoints store plain floats, or None for NaN.
        results = comm.all_gather(self.test(self.cfg, self.detection_model) or {})[0]
        results = json.loads(json.dumps(results, default=float), parse_constant=lambda _: None)
        dataset_names = self.cfg.DATASETS.TEST
        if len(dataset_names) > 1 and results.keys() == set(dataset_names):
            return {name: EvaluationResult(results[name]) for name in dataset_names}
        name = self.data.tests[0].name if self.data.tests else "test"
        return {name: EvaluationResult(results)} if results else {}


def _validate_config(cfg: CfgNode) -> None:
    validate_config(cfg)
    if cfg.TEST.PRECISE_BN.ENABLED:
        raise ConfigError("TEST.PRECISE_BN.ENABLED is not supported.")
