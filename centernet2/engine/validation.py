"""Validation during training: the best checkpoint, score thresholds, early stopping, the report."""

import copy
import functools
import hashlib
import math
import time
from collections import Counter
from dataclasses import replace
from typing import Any

import msgspec
from detectron2.engine import HookBase
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm

from centernet2.checkpoint import (
    BEST_CHECKPOINT,
    FINAL_CHECKPOINT,
    read_checkpoint,
    write_checkpoint,
)
from centernet2.config import select_result_values
from centernet2.engine.evaluation import EvaluationResult
from centernet2.errors import ConfigError
from centernet2.evaluation import MetricsByTask
from centernet2.evaluation.error_analysis import DEFAULT_THRESHOLD
from centernet2.inference.tiling import compute_tiles
from centernet2.inference.views import estimate_passes_per_image
from centernet2.utils.logging import logger
from centernet2.visualization.report import write_report

_LOGGED_METRICS = ("AP", "AP50", "APr", "MR")


class ValidationHook(HookBase):
    """Evaluates periodically and after training, and saves the checkpoint with the best box AP.

    Args:
        period: if positive, the number of iterations between evaluations.
        num_evaluations: otherwise, the number of evenly spaced evaluations in the run.
        patience: if positive, stop after this many consecutive evaluations without a higher AP.

    Attributes:
        best, latest: the metrics of the best and of the latest evaluation, by split name.
    """

    SHUTDOWN_SECONDS = 6  # To write the checkpoints and exit.
    # An evaluation that would take a larger share of a time limit uses a sample of the images.
    MAX_TIME_FRACTION, MIN_SAMPLE_SIZE = 0.2, 32

    def __init__(self, period: int, num_evaluations: int, patience: int) -> None:
        self._period, self._num_evaluations, self._patience = period, num_evaluations, patience
        self._elapsed_periods = self._evals_without_improvement = 0
        self._best_result: tuple[int, EvaluationResult] | None = None
        self._fields_by_iter: dict[int, dict[str, Any]] = {}
        self._eval_seconds: float | None = None
        self._min_step_seconds = math.inf
        self._best_hash: str | None = None
        self.best: dict[str, MetricsByTask] = {}
        self.latest: dict[str, MetricsByTask] = {}

    @property
    def should_stop_early(self) -> bool:
        return 0 < self._patience <= self._evals_without_improvement

    def get_checkpoint_fields(self) -> dict[str, Any]:
        """Return the `Checkpoint` fields of the current weights' evaluation, if there was one."""
        return self._fields_by_iter.get(self.trainer.schedule.completed_iters, {})

    @functools.cached_property
    def _validation_hash(self) -> str:
        """A hash of what the metrics depend on besides the weights."""
        content: list[Any] = sorted(select_result_values(self.trainer.cfg).items())
        for split in self.trainer.data.tests:
            content += [split.name, split.classes]
            content += [record | {"file_name": ""} for record in split.records]
        return hashlib.sha256(msgspec.json.encode(content, enc_hook=repr)).hexdigest()

    def before_train(self) -> None:
        if self.best and self._best_hash != self._validation_hash:
            self._reevaluate_best()

    def _reevaluate_best(self) -> None:
        """Make the best checkpoint's metrics comparable with those of the coming evaluations."""
        logger.info(
            f"The validation data or config may have changed. Evaluating {BEST_CHECKPOINT}."
        )
        path, weights = self.trainer.output_directory / BEST_CHECKPOINT, self.trainer.ema.weights
        # Other machines may not have the file.
        checkpoint = comm.all_gather(read_checkpoint(path) if comm.is_main_process() else None)[0]
        current_weights = copy.deepcopy(weights)
        try:
            for name, tensor in weights.items():
                tensor.copy_(checkpoint.weights[name])
            results = self.trainer.validate()
        finally:
            for name, tensor in weights.items():
                tensor.copy_(current_weights[name])
        self.best = {name: result.metrics for name, result in results.items()}
        self._evals_without_improvement = 0
        if results:
            logger.info(f"The box AP of {BEST_CHECKPOINT} is {_get_box_ap(self.best):.1f}.")
            self._best_result = checkpoint.iteration + 1, next(iter(results.values()))
            if comm.is_main_process():
                write_checkpoint(replace(checkpoint, **self._build_checkpoint_fields(results)))
            self.write_report()

    def after_step(self) -> None:
        schedule = self.trainer.schedule
        self._min_step_seconds = min(self._min_step_seconds, self.trainer.step_seconds)
        eval_seconds = self._estimate_eval_seconds()
        reserved_seconds = 1.25 * min(eval_seconds, self._get_max_eval_seconds())
        schedule.reserved_seconds = reserved_seconds + self.SHUTDOWN_SECONDS
        alternation = self.trainer.alternation
        if schedule.is_finished or (alternation and not alternation.is_last_phase):
            return
        if self._period > 0:
            if schedule.completed_iters % self._period == 0:
                self._run_periodic_evaluation()
        elif (periods := int(schedule.progress * self._num_evaluations)) > self._elapsed_periods:
            self._elapsed_periods = periods
            # Under a time limit, slow evaluations are skipped unless early stopping needs them.
            is_required = self._patience > 0 or not schedule.time_limit
            if is_required or comm.all_gather(eval_seconds < 0.03 * schedule.time_limit)[0]:
                self._run_periodic_evaluation()

    def run_final_evaluation(self) -> None:
        """Evaluate the final weights, and save them even if the evaluation fails."""
        try:
            is_best = self._evaluate_weights()
        finally:
            self.trainer.checkpointer.write(FINAL_CHECKPOINT, **self.get_checkpoint_fields())
        if is_best:
            self._save_best()
        if self.should_stop_early and not self.trainer.schedule.is_finished:
            logger.info("Stopping early: box AP has not improved. --resume --patience 0 continues.")

    def _run_periodic_evaluation(self) -> None:
        is_best = self._evaluate_weights()
        # This comes first, since a directory with any checkpoint must be resumable.
        self.trainer.checkpointer.save_last()
        if is_best:
            self._save_best()
            self.write_report()

    def _save_best(self) -> None:
        # A user's `BestCheckpointer` may select this file by another metric.
        if BEST_CHECKPOINT not in self.trainer.checkpointer.hook_filenames:
            self.trainer.checkpointer.write(BEST_CHECKPOINT, **self.get_checkpoint_fields())

    def _evaluate_weights(self) -> bool:
        """Evaluate and log the current weights, and return whether they are the best so far."""
        if self._eval_seconds is None and math.isfinite(self._min_step_seconds):
            self._sample_slow_splits()
        start_time = time.monotonic()
        results = self.trainer.validate()
        self._eval_seconds = time.monotonic() - start_time
        if not results:
            return False
        self.latest = {name: result.metrics for name, result in results.items()}
        first_result = next(iter(results.values()))
        if self._patience > 0 and "AP" not in first_result.metrics.get("bbox", {}):
            raise ConfigError("SOLVER.PATIENCE requires an evaluator that computes bbox/AP.")
        gain = _get_box_ap(self.latest) - _get_box_ap(self.best) if self.best else math.inf
        self._evals_without_improvement = 0 if gain > 0 else self._evals_without_improvement + 1
        completed_iters = self.trainer.schedule.completed_iters
        if gain >= 0:
            self.best, self._best_result = self.latest, (completed_iters, first_result)
            self._best_hash = self._validation_hash
        for name, metrics in self.latest.items():
            self._log_metrics(name, metrics, is_best=gain >= 0)
        self._fields_by_iter = {completed_iters: self._build_checkpoint_fields(results)}
        return gain >= 0

    def _build_checkpoint_fields(self, results: dict[str, EvaluationResult]) -> dict[str, Any]:
        return {
            "scores": {name: result.metrics for name, result in results.items()},
            "thresholds": self._get_thresholds(next(iter(results.values()))),
            "validation_hash": self._validation_hash,
        }

    def _get_thresholds(self, result: EvaluationResult) -> list[float] | None:
        if (analysis := result.analysis) is None:
            return None
        entries = zip(analysis.names, analysis.classes, strict=True)
        thresholds = {name: class_analysis.threshold for name, class_analysis in entries}
        return [thresholds.get(name, DEFAULT_THRESHOLD) for name in self.trainer.classes.names]

    def write_report(self) -> None:
        """Write the best evaluation's report. A resumed run keeps its report until AP improves."""
        if self._best_result is None:
            return
        iteration, (metrics, analysis) = self._best_result
        if analysis:
            directory, split = self.trainer.output_directory, self.trainer.data.tests[0]
            title = f"{directory.resolve().name}: the best checkpoint, at iteration {iteration}"
            write_report(
                directory,
                title,
                split,
                metrics,
                analysis,
                directory / "metrics.json",
                facts=self.trainer.summary.get_facts(),
                warning=self.trainer.summary.get_warning(),
            )

    def _log_metrics(self, split_name: str, metrics: MetricsByTask, is_best: bool) -> None:
        prefix = f"{split_name}/" if len(self.latest) > 1 else ""
        entries = []
        for key, value in flatten_results_dict(metrics).items():
            if value is not None:
                self.trainer.storage.put_scalar(prefix + key, value, smoothing_hint=False)
                if key.partition("/")[2] in _LOGGED_METRICS:
                    entries.append(f"{key.replace('/', ' ')} {value:.1f}")
        summary = (", ".join(entries) or "no AP") + (" (best)" if is_best else "")
        logger.info(f"Iteration {self.trainer.schedule.completed_iters} on {split_name}: {summary}")

    def _get_max_eval_seconds(self) -> float:
        time_limit, is_explicit = self.trainer.schedule.time_limit, self.trainer.data.is_explicit
        return self.MAX_TIME_FRACTION * time_limit if time_limit and not is_explicit else math.inf

    def _sample_slow_splits(self) -> None:
        """Shrink the validation splits to evenly spaced samples that the time limit allows."""
        ratio = comm.all_gather(self._estimate_eval_seconds() / self._get_max_eval_seconds())[0]
        for split in self.trainer.data.tests if ratio > 1 else ():
            size = len(split.records)
            if (count := max(int(size / ratio), self.MIN_SAMPLE_SIZE)) < size:
                logger.warning(
                    f"To meet the time limit, validation uses {count:,} of the {size:,} images of "
                    f"'{split.name}'. `centernet2 eval` scores all of them."
                )
                split.records = [split.records[index * size // count] for index in range(count)]
                split.benchmark = None
                self.__dict__.pop("_validation_hash", None)
                if self.best:  # From before resuming.
                    self._reevaluate_best()

    @functools.cached_property
    def _eval_input_count(self) -> int:
        """The number of validation images, or with tiled inference of their tiles."""
        cfg = self.trainer.cfg
        records = (record for split in self.trainer.data.tests for record in split.records)
        shapes = Counter((record["height"], record["width"]) for record in records)
        if not cfg.TEST.TILE.ENABLED:
            return shapes.total()
        return sum(count * len(compute_tiles(shape, cfg)) for shape, count in shapes.items())

    def _estimate_eval_seconds(self) -> float:
        if self._eval_seconds is not None:
            return self._eval_seconds
        cfg = self.trainer.cfg
        num_images = self._eval_input_count
        num_passes = estimate_passes_per_image(cfg) * (
            2 if cfg.TEST.AP_FIXED and cfg.MODEL.MASK_ON else 1
        )
        # Inference on an image takes up to about half as long as training on one.
        seconds_per_image = 0.5 * self._min_step_seconds / cfg.SOLVER.IMS_PER_BATCH
        if self.trainer.feature_cache:
            seconds_per_image += self.trainer.feature_cache.seconds_per_image
        return num_images * num_passes * seconds_per_image

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "done": self._elapsed_periods,
            "fruitless": self._evals_without_improvement,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._elapsed_periods = state["done"]
        self._evals_without_improvement = state.get("fruitless", 0)
        # The best checkpoint is written after this state, so its metrics take precedence.
        path = self.trainer.output_directory / BEST_CHECKPOINT
        if path.is_file():
            checkpoint = read_checkpoint(path)
            self.best = checkpoint.scores or state["best"]
            self._best_hash = checkpoint.validation_hash
        self.best, self._best_hash = comm.all_gather((self.best, self._best_hash))[0]


def _get_box_ap(metrics_by_split: dict[str, MetricsByTask]) -> float:
    """Return the first split's box AP, or 0 if it has none."""
    return next(iter(metrics_by_split.values())).get("bbox", {}).get("AP") or 0.0
