"""The `submit` job: writing a results file for the LVIS challenge."""

import functools
import shutil
import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from detectron2.utils import comm

from centernet2.config import Opts
from centernet2.data.load import load_image_list
from centernet2.engine.launch import get_requested_device, join_torchrun_group
from centernet2.errors import ConfigError
from centernet2.evaluation.from_split import build_ground_truth
from centernet2.evaluation.result_encoder import ResultEncoder
from centernet2.evaluation.results import write_results
from centernet2.evaluation.submission import LIMITS_BY_YEAR, validate_submission
from centernet2.inference.dataset_inference import DatasetInference
from centernet2.inference.detector import Detector, resolve_detector
from centernet2.inference.fingerprint import compute_job_fingerprint, describe_split
from centernet2.utils.distributed import enter_on_main_process
from centernet2.utils.file_io import PathLike, atomic_write
from centernet2.utils.logging import logger
from centernet2.utils.output_directory import claim_file
from centernet2.utils.progress_cache import open_progress_directory


def submit(
    model: PathLike | Detector,
    image_info: PathLike,
    *,
    output: PathLike,
    images: PathLike | None = None,
    rules: int = 2020,
    batch_size: int | None = None,
    tta: bool = False,
    tile: bool = False,
    config: PathLike | None = None,
    device: str | None = None,
    opts: Opts = (),
) -> Path:
    """Write a model's masks, or its boxes if it has none, and validate the file.

    Completed images are cached in `<output>.progress`, from which the same call resumes.

    Args:
        model: a `Detector`, or a run directory, a checkpoint or an export.
        image_info: the split's file, with or without annotations, or its registered name.
        output: the JSON file to write, or a `.zip` file to contain it. It must not exist.
        images: the directory that contains the images, or COCO's image directories.
        rules: 2020 for 300 detections per image, or 2021 for 10,000 per class.
        batch_size: the maximum images or tiles per forward pass; by default TEST.BATCH_SIZE.
        tta, tile, config, device, opts: as for `Detector.load`.

    Returns:
        The path of the written file.
    """
    if rules not in LIMITS_BY_YEAR:
        raise ConfigError(f"`rules` must be one of {list(LIMITS_BY_YEAR)}, not {rules}.")
    path, limits = Path(output).expanduser(), LIMITS_BY_YEAR[rules]
    _raise_if_exists(path)
    with join_torchrun_group(get_requested_device(model, device, opts)):
        detector = resolve_detector(model, config, opts, device, tta, tile, batch_size)
        split = load_image_list(image_info, images)
        encoder = ResultEncoder(detector.classes, split.classes, omit_mask_boxes=True)
        if not detector.cfg.MODEL.MASK_ON:
            logger.warning("The model has no masks, so the file can be evaluated for boxes only.")
        fingerprint = compute_job_fingerprint(detector, describe_split(split), rules)
        with enter_on_main_process(functools.partial(_claim_output, path, fingerprint)) as cache:
            if not comm.is_main_process():
                deque(DatasetInference(detector, split, encoder).iterate_results(limits), maxlen=0)
                return path
            job = DatasetInference(detector, split, encoder, cache)
            json_path = cache / "submission.json"
            with atomic_write(json_path) as file:
                write_results(file, job.iterate_results(limits))
            count = validate_submission(json_path, build_ground_truth(split), limits)
            if path.suffix.lower() == ".zip":
                _write_archive(path, json_path)
            else:
                json_path.rename(path)
        logger.info(
            f"Wrote {count:,} detections in {len(split.records):,} images to {path}. Its ids, "
            f"sizes and limits meet the {rules} rules."
        )
    return path


def _raise_if_exists(path: Path) -> None:
    if path.exists():
        raise ConfigError(f"{path} already exists. Choose another output file.")


@contextmanager
def _claim_output(path: Path, fingerprint: str) -> Iterator[Path]:
    """Lock `path`, and yield its progress directory."""
    progress_directory = path.with_name(f"{path.name}.progress")
    with claim_file(path):
        _raise_if_exists(path)
        with open_progress_directory(progress_directory, fingerprint, resume=True):
            yield progress_directory


def _write_archive(path: Path, json_path: Path) -> None:
    """Write the zip file `path`. Its member has no timestamp, so that it is reproducible."""
    member = zipfile.ZipInfo(f"{path.stem.removesuffix('.json')}.json")
    member.compress_type, member.file_size = zipfile.ZIP_DEFLATED, json_path.stat().st_size
    member.external_attr = 0o644 << 16
    with (
        atomic_write(path) as file,
        zipfile.ZipFile(file, "w") as archive,
        archive.open(member, "w") as destination,
        json_path.open("rb") as source,
    ):
        shutil.copyfileobj(source, destination)
