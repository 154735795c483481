"""The `eval` job: a model's metrics and report on a dataset."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from centernet2.config import Opts
from centernet2.engine.evaluation import evaluate_split
from centernet2.engine.launch import get_requested_device, join_torchrun_group
from centernet2.engine.splits import get_dataset_name, load_unseen_split
from centernet2.engine.summary import describe_model
from centernet2.evaluation import MetricsByTask
from centernet2.evaluation.options import DEFAULT_EVAL_OPTIONS, EvalOptions
from centernet2.inference.detector import Detector, resolve_detector
from centernet2.inference.fingerprint import compute_job_fingerprint, describe_split
from centernet2.utils.distributed import enter_on_main_process
from centernet2.utils.file_io import PathLike, get_cache_directory
from centernet2.utils.logging import logger
from centernet2.utils.output_directory import OutputInUseError, claim_directory, claim_file
from centernet2.utils.progress_cache import open_progress_directory, remove_progress_directory
from centernet2.visualization.report import write_report

EVAL_FILES = (
    "coco_instances_results.json",
    "detections.odgt",
    "lvis_instances_results.json",
    "miss_rate.png",
    "report.html",
    "scores.json",
)


def evaluate(
    model: PathLike | Detector,
    data: PathLike,
    *,
    split: str | None = None,
    output: PathLike | None = None,
    resume: bool = False,
    fixed: bool = False,
    boundary: bool = False,
    false_discovery: bool = False,
    crowd: bool = False,
    fppi: float = DEFAULT_EVAL_OPTIONS.fppi,
    true_centres: bool = False,
    batch_size: int | None = None,
    tta: bool = False,
    tile: bool = False,
    config: PathLike | None = None,
    device: str | None = None,
    opts: Opts = (),
) -> MetricsByTask:
    """Evaluate a model on one split of a dataset.

    Args:
        model: a `Detector`, or a run directory, a checkpoint or an export.
        data: a dataset's directory or annotation file, or a name in Detectron2's `DatasetCatalog`.
        split: a split to evaluate whole, or "held-out". By default the images that the model was
            not trained on, of the validation split, else the test or the only split.
        output: a directory for the detections, the metrics and the report.
        resume: continue an interrupted call with the same arguments from its finished images.
        fixed, boundary, false_discovery, crowd, fppi: as for `score`. The config's TEST keys also
            enable them.
        true_centres: for keypoint triplets, replace the predicted centers with the ground truth.
            The result is an upper bound, not the model's accuracy.
        batch_size: the maximum images or tiles per forward pass; by default TEST.BATCH_SIZE.
        tta, tile, config, device, opts: as for `Detector.load`.

    Returns:
        Percentages by task and metric: {"bbox": {"AP": ..., "AP50": ...}, "segm": ...}.
    """
    options = EvalOptions(fixed, boundary, false_discovery, crowd, fppi)
    with join_torchrun_group(get_requested_device(model, device, opts)), ExitStack() as stack:
        detector = resolve_detector(model, config, opts, device, tta, tile, batch_size)
        selected_split = load_unseen_split(data, split, detector.cfg, detector.training_images)
        output_directory = Path(output).expanduser() if output else None
        # With `true_centres`, the detections also depend on the annotations.
        annotations = true_centres and repr(
            [item["annotations"] for item in selected_split.records]
        )
        fingerprint = compute_job_fingerprint(
            detector, describe_split(selected_split), fixed, crowd, annotations
        )
        claim = functools.partial(_claim_output, output_directory, fingerprint, resume)
        result = evaluate_split(
            detector,
            selected_split,
            output_directory,
            options,
            use_gt_centers=true_centres,
            verbose=True,
            cache_directory=stack.enter_context(enter_on_main_process(claim)),
        )
        if output_directory and result.analysis:
            title = f"Evaluation on {get_dataset_name(data)}"
            path = write_report(
                output_directory,
                title,
                selected_split,
                result.metrics,
                result.analysis,
                # Without the latency, so that a resumed evaluation writes the same bytes.
                facts=describe_model(detector),
            )
            logger.info(f"Wrote the report to {path}.")
        return result.metrics


@contextmanager
def _claim_output(directory: Path | None, fingerprint: str, resume: bool) -> Iterator[Path | None]:
    """Lock the output `directory`, and yield the progress directory, by default in the cache."""
    with ExitStack() as stack:
        progress_directory = None
        if directory:
            output = stack.enter_context(claim_directory(directory, "eval"))
            output.reserve(EVAL_FILES)
            progress_directory = output.progress_directory
            stack.enter_context(open_progress_directory(progress_directory, fingerprint, resume))
        else:
            path = get_cache_directory() / "eval" / f"{fingerprint[:32]}.progress"
            # Evaluation must also work with a read-only cache, and beside an identical command.
            with suppress(OSError, OutputInUseError):
                stack.enter_context(claim_file(path))
                if not resume:
                    remove_progress_directory(path)
                stack.enter_context(open_progress_directory(path, fingerprint, resume))
                progress_directory = path
        yield progress_directory
