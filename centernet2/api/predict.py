"""The `predict` job: its arguments, and the choice of its output directory."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import compress
from pathlib import Path

from centernet2.classes import Classes
from centernet2.config import Opts
from centernet2.data.formats import FORMATS
from centernet2.errors import ConfigError, DataError, format_truncated_list
from centernet2.inference.detector import Detector, resolve_detector
from centernet2.inference.fingerprint import compute_job_fingerprint
from centernet2.inference.pages import has_pages
from centernet2.inference.prediction_job import PredictionJob, PredictionOptions
from centernet2.inference.result_tables import PREDICTIONS_NAME
from centernet2.inference.sources import Source, SourceLike, find_sources
from centernet2.utils.file_io import PathLike
from centernet2.utils.logging import logger
from centernet2.utils.optional_imports import import_optional
from centernet2.utils.output_directory import (
    OutputDirectory,
    claim_directory,
    claim_new_directory,
    find_numbered_directories,
    read_manifest,
)
from centernet2.utils.progress_cache import (
    open_progress_directory,
    read_fingerprint,
    remove_progress_directory,
)

_DEFAULT_DIRECTORY = Path("predictions")


def predict(
    model: PathLike | Detector,
    sources: SourceLike | Sequence[SourceLike],
    *,
    output: PathLike | None = None,
    resume: bool = False,
    threshold: float | None = None,
    classes: Sequence[str] | None = None,
    pictures: bool = True,
    track: bool = False,
    labels: bool = False,
    label_format: str | None = None,
    batch_size: int | None = None,
    tta: bool = False,
    tile: bool = False,
    config: PathLike | None = None,
    device: str | None = None,
    opts: Opts = (),
) -> Path:
    """Run a model on images, videos or a stream, and write detections, counts and visualizations.

    Args:
        model: a `Detector`, or a run directory, a checkpoint or an export.
        sources: images, videos, directories and glob patterns, or one camera index or stream URL.
        output: the output directory; by default a new one, `predictions`.
        resume: continue the interrupted call with these arguments, if there is one.
        threshold: the confidence threshold; by default the model's per-class ones, or else 0.5.
        classes: the names of the classes to report; by default all.
        pictures: write visualizations to `pictures/`.
        track: add a `track_id` to each detection, and write `tracks.csv`.
        labels: also write the detections as COCO annotations, for use as pseudo-labels.
        label_format: instead write them as a dataset to review, in a format of `convert`.
        batch_size: the maximum images, frames or tiles per forward pass; by default
            TEST.BATCH_SIZE.
        tta, tile, config, device, opts: as for `Detector.load`.

    Returns:
        The output directory.

    Raises:
        DataError: a file is unreadable or corrupt. This is raised after all results are written.
    """
    is_single = isinstance(sources, str | os.PathLike | int)
    media = find_sources([sources] if is_single else sources)  # type: ignore[arg-type, list-item]
    _validate_arguments(media, resume, threshold, track, label_format)
    detector = resolve_detector(model, config, opts, device, tta, tile, batch_size)
    selected = _select_classes(detector.classes, classes)
    thresholds = [
        (value if threshold is None else float(threshold)) if name in selected.names else 1.0
        for name, value in zip(detector.classes.names, detector.thresholds.tolist(), strict=True)
    ]
    description = "the model's thresholds" if threshold is None else f"{threshold:g}"
    options = PredictionOptions(
        thresholds, description, selected, pictures, track, labels, label_format
    )
    fingerprint = compute_job_fingerprint(detector, dataclasses.asdict(options))
    versions = [(source.label, source.get_version()) for source in media]
    job_id = hashlib.sha256(json.dumps([fingerprint, versions]).encode()).hexdigest()

    with _claim_output(output, resume, fingerprint, job_id) as claim:
        entry = claim.entry
        has_results = (claim.path / PREDICTIONS_NAME).exists()
        if resume and has_results and entry.result and entry.result["job"] == job_id:
            logger.info(f"The predictions in {claim.path} are already complete.")
            remove_progress_directory(claim.progress_directory)
        elif entry.result and any((claim.path / name).exists() for name in entry.files):
            raise ConfigError(
                f"{claim.path} contains earlier predictions. Choose another `output`."
            )
        else:
            with open_progress_directory(claim.progress_directory, fingerprint, resume):
                job = PredictionJob(detector, media, options, claim.path, claim.progress_directory)
                entry.result = None
                claim.reserve(options.output_names)
                # The manifest is UTF-8, which a file name may not be.
                errors = [text.encode(errors="backslashreplace").decode() for text in job.run()]
                entry.result = {"job": job_id, "errors": errors}
                claim.save_manifest()
    if errors := entry.result["errors"]:
        raise DataError("These sources could not be read completely:\n  " + "\n  ".join(errors))
    return claim.path


def _validate_arguments(
    sources: list[Source],
    resume: bool,
    threshold: float | None,
    track: bool,
    label_format: str | None,
) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise ConfigError(f"The threshold is a score from 0 to 1, not {threshold}.")
    formats = [key for key, entry in FORMATS.items() if entry.write]
    if label_format is not None and label_format not in formats:
        raise ConfigError(
            f"`--label-format` must be one of: {', '.join(formats)}. Got '{label_format}'."
        )
    if resume and sources[0].address:
        raise ConfigError("A stream cannot be resumed. Choose another output directory.")
    if track:
        if not any(source.is_video or has_pages(source.path) for source in sources):
            raise ConfigError("`--track` requires a video, a stream or a multi-page image.")
        import_optional("trackers", "track")


def _select_classes(classes: Classes, names: Sequence[str] | None) -> Classes:
    if names is None:
        return classes
    names = [names] if isinstance(names, str) else names
    if unknown := [name for name in names if name not in classes.names]:
        raise ConfigError(
            f"`--classes`: the model has no class '{unknown[0]}'. Its classes are "
            f"{format_truncated_list(classes.names, 20)}."
        )
    keep = [name in names for name in classes.names]
    return Classes(tuple(compress(classes.names, keep)), tuple(compress(classes.ids, keep)))


def _claim_output(
    output: PathLike | None, resume: bool, fingerprint: str, job_id: str
) -> AbstractContextManager[OutputDirectory]:
    if output:
        return claim_directory(Path(output).expanduser(), "predict")
    candidates = find_numbered_directories(_DEFAULT_DIRECTORY) if resume else []
    for directory in sorted(candidates, key=os.path.getmtime, reverse=True):
        if entry := read_manifest(directory).get("predict"):
            progress_directory = OutputDirectory(directory, "predict", entry).progress_directory
            is_complete = entry.result and entry.result["job"] == job_id
            if is_complete or read_fingerprint(progress_directory) == fingerprint:
                return claim_directory(directory, "predict")
    return claim_new_directory(_DEFAULT_DIRECTORY, "predict")
