"""Computes and formats the metrics of a results file."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from hotcoco import mask as mask_utils
from tabulate import tabulate

from centernet2.errors import ConfigError, DataError
from centernet2.evaluation.box_arrays import BoxArrays
from centernet2.evaluation.box_ops import clip_boxes
from centernet2.evaluation.coco import (
    DETECTION_CHUNK_SIZE,
    Metrics,
    compute_ap_metrics,
    compute_false_discovery_rates,
)
from centernet2.evaluation.coco_matching import match_coco
from centernet2.evaluation.crowdhuman_io import load_odgt_ground_truth, load_odgt_results
from centernet2.evaluation.crowdhuman_metrics import compute_crowd_curve
from centernet2.evaluation.ground_truth import GroundTruth, load_ground_truth
from centernet2.evaluation.options import DEFAULT_EVAL_OPTIONS, EvalOptions
from centernet2.evaluation.results import DetectionResults, load_coco_results
from centernet2.evaluation.voc import compute_voc_metrics
from centernet2.schemas.odgt import is_odgt
from centernet2.utils.file_io import PathLike
from centernet2.utils.logging import logger

MetricsByTask = dict[str, Metrics]
"""{"bbox": {"AP": ..., "AP50": ..., "AP-<class>": ...}, "segm": ..., "head": ...}, in percent.
A class or size without ground truth is None, and is excluded from the means."""

_MAX_CLASS_ROWS = 100


def score(
    annotations: PathLike,
    results: PathLike,
    *,
    fixed: bool = False,
    boundary: bool = False,
    false_discovery: bool = False,
    crowd: bool = False,
    fppi: float = DEFAULT_EVAL_OPTIONS.fppi,
    visible: bool = False,
    plot: PathLike | None = None,
) -> MetricsByTask:
    """Evaluate a COCO, LVIS or CrowdHuman results file. The images are not needed.

    Args:
        annotations: a COCO, LVIS or `.odgt` ground-truth file.
        results: a JSON list of detections, or an `.odgt` file.
        fixed, boundary, false_discovery, crowd, fppi: see `EvalOptions`.
        visible: use CrowdHuman's visible boxes instead of its full boxes.
        plot: in CrowdHuman's protocol, an image file for the plot of miss rate against FPPI.

    Returns:
        Percentages by task and metric, such as {"bbox": {"AP": 41.2, "AP50": 60.3}}. A class or
        size without ground truth is None.
    """
    options = EvalOptions(fixed, boundary, false_discovery, crowd, fppi)
    annotations, results = Path(annotations).expanduser(), Path(results).expanduser()
    if is_odgt(annotations) and not is_odgt(results):
        raise DataError(f"{annotations} has no image sizes, so the results must be .odgt too.")
    if visible and not is_odgt(annotations):
        raise ConfigError(f"Only .odgt files have visible boxes, and {annotations} is not one.")
    ground_truth = (
        load_odgt_ground_truth(annotations, visible)
        if is_odgt(annotations)
        else load_ground_truth(annotations)
    )
    if not len(ground_truth.objects):
        raise DataError(f"{annotations} has no annotations to evaluate against.")
    options = options.resolve(ground_truth)
    if plot and not options.crowd:
        raise ConfigError("--plot draws CrowdHuman's miss rate, and needs --crowd.")
    loaded = load_results(results, ground_truth, options)
    if (false_discovery or crowd) and not loaded.has_boxes:
        raise DataError(f"These metrics need boxes, but {results} has only masks.")
    metrics = evaluate_results(
        loaded, ground_truth, options, plot=Path(plot).expanduser() if plot else None
    )
    if not metrics or (boundary and "boundary" not in metrics):
        raise DataError(f"Mask metrics need masks in {annotations} and {results}.")
    limits = options.get_limits(ground_truth)
    logger.info(f"Evaluated {len(ground_truth.sizes):,} images, with up to {limits}.")
    return metrics


def load_results(
    path: Path, ground_truth: GroundTruth, options: EvalOptions = DEFAULT_EVAL_OPTIONS
) -> DetectionResults:
    """Load the JSON or `.odgt` results in `path`, within the limits that `options` selects."""
    if is_odgt(path):
        return load_odgt_results(path, ground_truth)
    return load_coco_results(path, ground_truth, options.get_limits(ground_truth))


def evaluate_results(
    results: DetectionResults,
    ground_truth: GroundTruth,
    options: EvalOptions = DEFAULT_EVAL_OPTIONS,
    *,
    expect_masks: bool = False,
    plot: Path | None = None,
) -> MetricsByTask:
    """Evaluate boxes if `results` has them, and masks if it and any object have them.

    Args:
        results: from `load_results`.
        ground_truth: the one given to `load_results`.
        options: resolved for `ground_truth`.
        expect_masks: report mask metrics even if there are no detections.
        plot: as in `score`.

    Returns:
        As `score`.
    """
    limits, detections = options.get_limits(ground_truth), results.detections
    metrics = (
        _compute_box_metrics(ground_truth, detections, options, plot) if results.has_boxes else {}
    )
    use_masks = results.has_masks or expect_masks or options.boundary
    if use_masks and detections.masks is not None:
        if (objects := ground_truth.mask_objects) is None:
            logger.warning(f"Skipping mask metrics: no object of {ground_truth.name} has a mask.")
            return metrics
        detections = replace(
            detections, areas=_compute_mask_areas(detections, ground_truth, results.path)
        )
        metrics["segm"] = compute_ap_metrics(match_coco, ground_truth, objects, detections, limits)
        if options.boundary:
            from centernet2.evaluation.boundary import match_boundaries  # Imports OpenCV.

            metrics["boundary"] = compute_ap_metrics(
                match_boundaries, ground_truth, objects, detections, limits
            )
    return metrics


def _compute_box_metrics(
    ground_truth: GroundTruth, detections: BoxArrays, options: EvalOptions, plot: Path | None
) -> MetricsByTask:
    limits, objects = options.get_limits(ground_truth), ground_truth.objects
    if options.crowd:
        metrics = _compute_crowdhuman_metrics(ground_truth, detections, options.fppi, plot)
        objects = clip_boxes(objects, ground_truth.sizes)
        detections = clip_boxes(detections, ground_truth.sizes)
    else:
        metrics = {
            "bbox": compute_voc_metrics(ground_truth.objects, detections)
            if ground_truth.is_voc
            else {}
        }
        metrics["bbox"] |= compute_ap_metrics(
            match_coco, ground_truth, ground_truth.objects, detections, limits
        )
    if options.false_discovery:
        metrics["bbox"] |= compute_false_discovery_rates(ground_truth, objects, detections, limits)
    return metrics


def _compute_crowdhuman_metrics(
    ground_truth: GroundTruth, detections: BoxArrays, fppi: float, plot: Path | None
) -> MetricsByTask:
    if np.all(np.asarray(ground_truth.objects.iscrowd)):
        return {"bbox": dict.fromkeys(("AP", "MR", "JI"))}
    curves = {"bbox": compute_crowd_curve(ground_truth.objects, detections, ground_truth.sizes)}
    if detections.head_boxes is not None and not np.all(np.asarray(ground_truth.heads.iscrowd)):
        heads = replace(detections, boxes=detections.head_boxes)
        curves["head"] = compute_crowd_curve(ground_truth.heads, heads, ground_truth.sizes)
    if plot:
        from centernet2.evaluation.miss_rate_plot import plot_miss_rates  # Imports Matplotlib.

        plot_miss_rates(curves, fppi, plot)
    return {task: curve.compute_metrics(fppi) for task, curve in curves.items()}


def _compute_mask_areas(detections: BoxArrays, ground_truth: GroundTruth, path: Path) -> np.ndarray:
    chunks = np.array_split(np.arange(len(detections)), 1 + len(detections) // DETECTION_CHUNK_SIZE)
    try:
        areas = [
            mask_utils.area(detections[indices].get_rles(ground_truth.sizes)) for indices in chunks
        ]
    except ValueError as error:
        raise DataError(f"{path} contains a corrupt mask: {error}.") from None
    return np.concatenate(areas).astype(float)


def format_metrics(metrics: MetricsByTask) -> str:
    """Return a table with a column per task. Per-class rows are omitted above 100 classes."""
    names = list(dict.fromkeys(name for task_metrics in metrics.values() for name in task_metrics))
    overall = [name for name in names if not name.startswith("AP-")]
    per_class = [name for name in names if name.startswith("AP-")]
    row_names = overall + per_class if len(per_class) <= _MAX_CLASS_ROWS else overall
    return tabulate(
        [
            [
                name,
                *(format_metric(name, task_metrics.get(name)) for task_metrics in metrics.values()),
            ]
            for name in row_names
        ],
        ["", *metrics],
        disable_numparse=True,
        colalign=["left"] + ["right"] * len(metrics),
    )


def format_metric(name: str, value: float | None) -> str:
    """Format the `value` of the metric `name`: 4 decimals for a threshold, else 1."""
    is_threshold = "threshold" in name and not name.startswith("AP-")
    return "not scored" if value is None else f"{value:.{4 if is_threshold else 1}f}"
