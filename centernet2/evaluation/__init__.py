"""Detection and instance segmentation metrics: COCO, LVIS, Pascal VOC and CrowdHuman.

`DetectionEvaluator` is imported on first access, so that `centernet2 score` does not spend seconds
importing PyTorch.
"""

from typing import TYPE_CHECKING, Any

from centernet2.evaluation.ground_truth import GroundTruth, load_ground_truth
from centernet2.evaluation.options import EvalOptions
from centernet2.evaluation.scoring import (
    MetricsByTask,
    evaluate_results,
    format_metrics,
    load_results,
    score,
)

if TYPE_CHECKING:
    from centernet2.evaluation.evaluator import DetectionEvaluator

__all__ = [
    "DetectionEvaluator",
    "EvalOptions",
    "GroundTruth",
    "MetricsByTask",
    "evaluate_results",
    "format_metrics",
    "load_ground_truth",
    "load_results",
    "score",
]


def __getattr__(name: str) -> Any:
    if name != "DetectionEvaluator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from centernet2.evaluation.evaluator import DetectionEvaluator

    return DetectionEvaluator
