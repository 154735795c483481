"""Running a detector on a split and computing its metrics, on all ranks."""

from collections import deque
from pathlib import Path
from typing import NamedTuple

from detectron2.config import CfgNode
from detectron2.utils import comm

from centernet2.data import Split
from centernet2.errors import ConfigError
from centernet2.evaluation import GroundTruth, MetricsByTask
from centernet2.evaluation.error_analysis import ErrorAnalysis, analyze_errors
from centernet2.evaluation.evaluator import save_and_evaluate
from centernet2.evaluation.from_split import build_ground_truth
from centernet2.evaluation.limits import FIXED_LIMITS, DetectionLimits
from centernet2.evaluation.options import DEFAULT_EVAL_OPTIONS, EvalOptions
from centernet2.evaluation.result_encoder import ResultEncoder
from centernet2.inference.backends.exported import ExportedModel
from centernet2.inference.dataset_inference import DatasetInference
from centernet2.inference.detector import Detector
from centernet2.modeling.spec import get_detector_spec, has_amodal_boxes
from centernet2.utils.logging import logger


class EvaluationResult(NamedTuple):
    """Metrics by task. `analysis` is set only on rank 0, and only with an output directory."""

    metrics: MetricsByTask
    analysis: ErrorAnalysis | None = None


def build_eval_inputs(
    cfg: CfgNode, split: Split, requested: EvalOptions = DEFAULT_EVAL_OPTIONS
) -> tuple[GroundTruth, EvalOptions]:
    """Return the ground truth of `split`, and `requested` plus the options in `cfg.TEST`."""
    options = EvalOptions(
        fixed=requested.fixed or cfg.TEST.AP_FIXED,
        boundary=requested.boundary or cfg.TEST.BOUNDARY_AP,
        false_discovery=requested.false_discovery or cfg.TEST.FALSE_DISCOVERY,
        crowd=requested.crowd or cfg.TEST.CROWD,
        fppi=requested.fppi,
    )
    if options.boundary and not cfg.MODEL.MASK_ON:
        raise ConfigError("Boundary AP needs a model that predicts masks.")
    ground_truth = build_ground_truth(split, has_amodal_boxes(cfg))
    return ground_truth, options.resolve(ground_truth)


def evaluate_split(
    detector: Detector,
    split: Split,
    output_directory: Path | None,
    options: EvalOptions = DEFAULT_EVAL_OPTIONS,
    *,
    use_gt_centers: bool = False,
    verbose: bool = False,
    cache_directory: Path | None = None,
) -> EvaluationResult:
    """Run batched inference on each rank's shard of `split`, and return the metrics on all ranks.

    Args:
        detector: the model. Its config can enable further metrics.
        split: the images and their annotations.
        output_directory: receives the results file and `scores.json`. None saves nothing.
        options: selects the optional metrics.
        use_gt_centers: `true_centres` of `centernet2.evaluate`.
        verbose: log the number of images and the detection limits.
        cache_directory: where rank 0 keeps the results of finished images, and resumes from.
    """
    cfg = detector.cfg
    ground_truth, options = build_eval_inputs(cfg, split, options)
    if use_gt_centers and not get_detector_spec(cfg).accepts_true_centers:
        raise ConfigError("--true-centres requires a keypoint-triplet model.")
    encoder = ResultEncoder(detector.classes, split.classes)
    job = DatasetInference(
        detector,
        split,
        encoder,
        cache_directory if comm.is_main_process() else None,
        use_gt_centers,
    )
    # CrowdHuman's protocol has no per-image limit, but an export's is part of its graph.
    is_unlimited = options.crowd and not isinstance(detector.model, ExportedModel)
    default_limits = DetectionLimits(per_image=-1) if is_unlimited else DetectionLimits()
    json_lists = job.iterate_results(FIXED_LIMITS if options.fixed else default_limits)
    if not comm.is_main_process():
        deque(json_lists, maxlen=0)
        return EvaluationResult(comm.all_gather(None)[0])

    if verbose:
        limits = options.get_limits(ground_truth)
        logger.info(f"Evaluating {len(split.records):,} images of '{split.name}', up to {limits}.")
    metrics, results = save_and_evaluate(
        json_lists, split, ground_truth, options, output_directory, expect_masks=cfg.MODEL.MASK_ON
    )
    metrics = comm.all_gather(metrics)[0]
    analysis = analyze_errors(ground_truth, results.detections) if output_directory else None
    return EvaluationResult(metrics, analysis)
