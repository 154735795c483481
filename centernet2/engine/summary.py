"""The facts about a model and its training that the log and the report show."""

import functools
import time
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from detectron2.evaluation import inference_context
from torch import nn

from centernet2.data import Split
from centernet2.data.dataset_mapper import read_record_image
from centernet2.data.tiles import split_into_tiles
from centernet2.inference import Detector
from centernet2.visualization.report import read_metric_series

_MAX_TIMED_CALLS, _MAX_TIMING_SECONDS = 4, 1.5
_MIN_EPOCHS = 10
# AP is still rising if it gains this many points after this fraction of the iterations.
_MIN_AP_GAIN, _LATE_FRACTION = 1.0, 0.85


def describe_model(detector: Detector) -> dict[str, str]:
    """Return the parameter count and the outputs of `detector`, as text."""
    facts = {}
    if isinstance(detector.model, nn.Module):
        count = sum(parameter.numel() for parameter in detector.model.parameters())
        facts["Parameters"] = f"{count / 1e6:.3g} million"
    facts["Outputs"] = "boxes and masks" if detector.cfg.MODEL.MASK_ON else "boxes, without masks"
    return facts


def measure_latency(detector: Detector, split: Split) -> str:
    """Return the latency on the first image of `split`, or on one tile of it, as text."""
    image, durations = read_record_image(split.records[0]), list[float]()
    if tile_size := detector.cfg.INPUT.TILE_SIZE:  # A whole image can take minutes.
        image = image[:tile_size, :tile_size].copy()
    while len(durations) < _MAX_TIMED_CALLS and sum(durations) < _MAX_TIMING_SECONDS:
        start_time = time.perf_counter()
        detector(image)
        durations.append(time.perf_counter() - start_time)
    device = detector.cfg.MODEL.DEVICE
    threads = f", threads: {torch.get_num_threads()}" if device == "cpu" else ""
    size, unit = f"{image.shape[1]}x{image.shape[0]}", "tile" if tile_size else "image"
    return f"{1000 * min(durations):.0f} ms per {size} {unit} ({device}{threads})"


def find_undertraining_signs(epochs: float, ap_by_iter: Mapping[int, float]) -> list[str]:
    """Return the evidence that a finished run was too short.

    Args:
        epochs: the number of passes over the training split.
        ap_by_iter: the validation box AP by iteration, including the final one.
    """
    signs = [f"it trained for only {epochs:.2g} epochs"] if epochs < _MIN_EPOCHS else []
    last_iter = max(ap_by_iter, default=0)
    earlier = [ap for index, ap in ap_by_iter.items() if index < _LATE_FRACTION * last_iter]
    if earlier and ap_by_iter[last_iter] - max(earlier) >= _MIN_AP_GAIN:
        signs.append(
            f"box AP was still rising, from {max(earlier):.1f} to {ap_by_iter[last_iter]:.1f}"
        )
    return signs


class RunSummary:
    """Describes the run of `trainer`, a `Trainer`. Only rank 0 uses it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = weakref.proxy(trainer)

    @property
    def _epochs(self) -> float:
        trainer = self._trainer
        num_images = trainer.schedule.completed_iters * trainer.cfg.SOLVER.IMS_PER_BATCH
        return num_images / self._epoch_length

    @functools.cached_property
    def _epoch_length(self) -> int:
        trainer = self._trainer
        return len(split_into_tiles(trainer.data.train, trainer.cfg.INPUT.TILE_SIZE).records)

    @property
    def _is_complete(self) -> bool:
        schedule, validation = self._trainer.schedule, self._trainer.validation
        is_evaluated = validation.get_checkpoint_fields() or not self._trainer.data.tests
        return bool(is_evaluated and (schedule.is_finished or validation.should_stop_early))

    @functools.cached_property
    def _model_facts(self) -> dict[str, str]:
        trainer = self._trainer
        with trainer.ema.use_averaged_weights(), inference_context(trainer.detection_model):
            detector = Detector(trainer.detection_model, trainer.cfg, trainer.classes)
            split = (*trainer.data.tests, trainer.data.train)[0]
            return describe_model(detector) | {"Latency": measure_latency(detector, split)}

    def get_facts(self) -> dict[str, str]:
        """Return the length of the run, and once it is complete the model's size and latency."""
        schedule = self._trainer.schedule
        length = (
            f"{schedule.completed_iters:,} iterations, {self._epochs:.1f} epochs, "
            f"{schedule.elapsed / 60:.1f} minutes"
        )
        return {"Training": length} | (self._model_facts if self._is_complete else {})

    def get_warning(self) -> str | None:
        """Return a message if the run is incomplete or was too short."""
        trainer = self._trainer
        if not self._is_complete:
            return f"Written before the end of the run, at {trainer.schedule.progress:.0%}."
        if trainer.validation.should_stop_early:
            return None
        series = read_metric_series(trainer.output_directory / "metrics.json")
        prefix = f"{trainer.data.tests[0].name}/" if len(trainer.data.tests) > 1 else ""
        if not (signs := find_undertraining_signs(self._epochs, series[f"{prefix}bbox/AP"])):
            return None
        return (
            f"The run was probably too short: {', and '.join(signs)}. Raise --epochs or --minutes."
        )
