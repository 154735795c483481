"""The implementation of `train_net.py`: Detectron2's command line, plus three options."""

import argparse
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.engine import default_argument_parser
from detectron2.utils import comm
from detectron2.utils.logger import setup_logger
from PIL import Image

from centernet2 import model_zoo
from centernet2._environment import STARTED
from centernet2.api.evaluate import EVAL_FILES, evaluate
from centernet2.api.run_directory import claim_run_directory
from centernet2.api.train import build_auto_config, build_resume_config, run_training
from centernet2.checkpoint import LAST_CHECKPOINT, read_checkpoint
from centernet2.config import merge_overrides
from centernet2.data.image_io import MAX_IMAGE_PIXELS
from centernet2.data.statistics import compute_intensity_range
from centernet2.engine.auto_config import TrainingDuration, compute_class_overrides
from centernet2.engine.launch import launch
from centernet2.engine.splits import TrainingData, get_dataset_name
from centernet2.engine.trackers import build_tracker_writer
from centernet2.errors import ConfigError, exit_on_error
from centernet2.evaluation import format_metrics
from centernet2.inference import Detector
from centernet2.inference.loading import resolve_config
from centernet2.utils.arguments import add_import_argument, add_logger_argument
from centernet2.utils.distributed import enter_on_main_process
from centernet2.utils.logging import log_to_console, logger
from centernet2.utils.output_directory import claim_directory
from centernet2.utils.user_modules import import_user_modules


def main() -> None:
    """Parse `sys.argv`, and train or evaluate in the requested number of processes."""
    parser = default_argument_parser()
    parser.add_argument(
        "--data",
        metavar="PATH",
        help="a dataset to use instead of DATASETS; turns on auto-configuration",
    )
    add_import_argument(parser)
    add_logger_argument(parser)
    parser.set_defaults(dist_url="auto")
    args = parser.parse_args()
    if not args.config_file:
        parser.error("--config-file is required")
    with exit_on_error():
        job = functools.partial(_run_process, args)
        device = model_zoo.get_config(args.config_file, args.opts).MODEL.DEVICE
        launch(job, device, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)


def _run_process(args: argparse.Namespace) -> None:
    log_to_console()
    setup_logger(distributed_rank=comm.get_rank())
    Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS
    import_user_modules(args.user_modules)
    cfg = model_zoo.get_config(args.config_file, args.opts)
    if args.eval_only:
        _run_evaluation(cfg, args)
        return
    with claim_run_directory(Path(cfg.OUTPUT_DIR), args.resume):
        _run_training(cfg, args)


def _run_training(cfg: CfgNode, args: argparse.Namespace) -> None:
    directory = Path(cfg.OUTPUT_DIR)
    tracker = build_tracker_writer(args.logger) if args.logger else None
    is_resuming = args.resume and (directory / LAST_CHECKPOINT).is_file()
    override_keys = model_zoo.get_override_keys(args.config_file, args.opts)
    duration = TrainingDuration()
    if args.data and is_resuming:
        cfg, data = build_resume_config(directory, args.opts, args.data, duration)
    elif args.data:
        base_cfg = model_zoo.get_config(args.config_file)
        cfg, data = build_auto_config(base_cfg, args.opts, args.data, duration, override_keys)
    else:
        data = TrainingData.from_config(cfg)
        merge_overrides(cfg, compute_class_overrides(cfg, data.train, override_keys))
        intensity_range = compute_intensity_range(data.train)
        if intensity_range and is_resuming:
            checkpoint = read_checkpoint(directory / LAST_CHECKPOINT)
            stored_cfg = resolve_config(checkpoint, args.config_file, args.opts)
            intensity_range = stored_cfg.INPUT.INTENSITY_RANGE
        if "INPUT.INTENSITY_RANGE" not in override_keys:
            cfg.INPUT.INTENSITY_RANGE = intensity_range
    cfg.OUTPUT_DIR = str(directory)
    run = run_training(
        cfg, data, args.resume, progress_bar=False, start_time=STARTED, tracker=tracker
    )
    if run.scores:
        logger.info(f"Metrics of the best checkpoint:\n{format_metrics(run.scores)}")


def _run_evaluation(cfg: CfgNode, args: argparse.Namespace) -> None:
    directory = Path(cfg.OUTPUT_DIR)
    last_path = directory / LAST_CHECKPOINT
    weights = last_path if args.resume and last_path.is_file() else cfg.MODEL.WEIGHTS
    sources = [args.data] if args.data else cfg.DATASETS.TEST
    if not sources:
        raise ConfigError("There is nothing to evaluate on: pass --data, or set DATASETS.TEST.")
    detector = Detector.load(weights, args.config_file, args.opts)
    classifier_paths = cfg.MODEL.TEST_CLASSIFIERS if cfg.MODEL.RESET_CLS_TESTS else ()
    if classifier_paths and len(classifier_paths) != len(sources):
        raise ConfigError(f"MODEL.TEST_CLASSIFIERS needs one file for each of {list(sources)}.")
    for index, source in enumerate(sources):
        if classifier_paths:
            detector.set_vocabulary(classifier_paths[index])
        output = directory / "inference" / get_dataset_name(source)
        with enter_on_main_process(functools.partial(_claim_inference_directory, output)):
            logger.info(format_metrics(evaluate(detector, source, output=output, resume=True)))


@contextmanager
def _claim_inference_directory(path: Path) -> Iterator[None]:
    """Lock the run that contains `path`. As in Detectron2, `path` holds its latest evaluation."""
    with claim_directory(path.parents[1], "train") as run_output:
        run_output.reserve(["inference"], adopted=["inference"])
        with claim_directory(path, "eval") as output:
            output.reserve(EVAL_FILES, adopted=EVAL_FILES)
        yield
