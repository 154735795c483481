"""INT8 quantization that keeps sensitive layers in float32 until the AP is preserved.

NNCF's `quantize_with_accuracy_control` runs the model on hundreds of images for each quantizer.
This ranks eight groups of layers on a few images, and evaluates at most four quantized models.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances, pairwise_iou

from centernet2.data.dataset import Record
from centernet2.data.dataset_mapper import read_record_image
from centernet2.errors import ExportError
from centernet2.exports.quantize import GraphQuantizer
from centernet2.inference.backends.runtimes import Arrays
from centernet2.inference.detector import Detector
from centernet2.inference.views import build_views
from centernet2.utils.logging import logger

MAX_AP_LOSS = 1.0
_GROUP_COUNT = 8
_FLOAT_GROUP_COUNTS = (0, 2, 4, 6)  # Per attempt.
_NUM_RANKING_IMAGES = 6

ApByTask = Mapping[str, float]


@dataclass
class AccuracyControl:
    """Searches for a quantized graph whose AP is within `MAX_AP_LOSS` of the float one's.

    Attributes:
        source: the PyTorch model, on the CPU.
        records: the calibration images.
        save_and_load: writes a graph to the output, and returns it as loaded from there.
        measure_ap: evaluates a model on the validation images.
    """

    source: Detector
    records: Sequence[Record]
    save_and_load: Callable[[Any], Detector]
    measure_ap: Callable[[Detector], ApByTask]

    def quantize(self, graph: Any, float_ap: ApByTask) -> ApByTask:
        """Quantize `graph`, whose AP is `float_ap`. The accepted graph is the last one saved.

        Returns:
            Its AP.

        Raises:
            ExportError: every attempt lost more than `MAX_AP_LOSS` in some task.
        """
        quantizer = GraphQuantizer(graph, _GROUP_COUNT, self._build_inputs)
        ranked_groups = list(range(_GROUP_COUNT))
        for attempt, float_count in enumerate(_FLOAT_GROUP_COUNTS):
            if attempt == 1:
                ranked_groups = self._rank_groups(quantizer)
            groups = ranked_groups[float_count:]
            layer_count, total = map(quantizer.count_layers, (groups, ranked_groups))
            logger.info(f"Quantizing {layer_count} of {total} layers...")
            int8_ap = self.measure_ap(self.save_and_load(quantizer.quantize(groups, self.records)))
            task = max(float_ap, key=lambda task: float_ap[task] - int8_ap[task])
            if float_ap[task] - int8_ap[task] <= MAX_AP_LOSS:
                return int8_ap
            loss = f"INT8 lowers {task} AP from {float_ap[task]:.2f} to {int8_ap[task]:.2f}"
            logger.info(f"{loss}.")
        raise ExportError(
            f"{loss}, even with only its {layer_count} least sensitive layers "
            f"quantized; at most {MAX_AP_LOSS:g} may be lost. AP is noisy on few validation "
            "images, so use more of them, or export without --int8."
        )

    def _rank_groups(self, quantizer: GraphQuantizer) -> list[int]:
        """Return the groups by descending error of the detections if each alone is quantized."""
        logger.info("Measuring which layers are sensitive...")
        records = self.records[:_NUM_RANKING_IMAGES]
        intensity_range = self.source.cfg.INPUT.INTENSITY_RANGE
        images = [read_record_image(record, intensity_range) for record in records]
        expected = [self.source.detect(image, 0.0) for image in images]

        def measure_error(groups: Collection[int]) -> float:
            if not quantizer.count_layers(groups):
                return np.inf  # A model with few layers has empty groups.
            quantized = self.save_and_load(quantizer.quantize(groups, records))
            actual = (quantized.detect(image, 0.0) for image in images)
            return sum(map(_compute_error, expected, actual))

        return sorted(range(_GROUP_COUNT), key=lambda group: -measure_error([group]))

    def _build_inputs(self, record: Record) -> Arrays:
        cfg = self.source.cfg
        image = read_record_image(record, cfg.INPUT.INTENSITY_RANGE)
        (view,) = build_views(image.shape[:2], cfg)
        pixels = view.apply_image(image, cfg, torch.device("cpu")).contiguous().numpy()
        return {"image": pixels, "thresholds": np.zeros(len(self.source.classes), np.float32)}


def _compute_error(expected: Instances, actual: Instances) -> float:
    """Sum the score-weighted difference of each `expected` detection from its most similar one."""
    if not (len(expected) and len(actual)):
        return float(expected.scores.sum() + actual.scores.sum())
    similarity = pairwise_iou(expected.pred_boxes, actual.pred_boxes)
    similarity *= expected.pred_classes[:, None] == actual.pred_classes
    score_ratios = expected.scores[:, None] / actual.scores
    similarity, matches = (similarity * score_ratios.minimum(1 / score_ratios)).max(1)
    if expected.has("box_masks"):
        similarity *= 1 - (expected.box_masks - actual.box_masks[matches]).abs().mean((1, 2))
    return float((expected.scores * (1 - similarity.nan_to_num(0))).sum())
