"""`centernet2.export`: traces, optionally quantizes, and verifies a model, then saves it."""

import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from centernet2.config import Opts
from centernet2.data import Split
from centernet2.data.load import load_splits
from centernet2.data.options import DatasetOptions
from centernet2.data.partition import exclude_copies, select_records
from centernet2.data.tiles import split_into_tiles
from centernet2.engine.evaluation import evaluate_split
from centernet2.engine.splits import load_unseen_split
from centernet2.errors import CenterNet2Error, ConfigError, DataError, ExportError, WeightsError
from centernet2.evaluation.result_encoder import ResultEncoder
from centernet2.exports.library_warnings import suppress_library_warnings
from centernet2.exports.verify import verify_export
from centernet2.inference.backends.export_metadata import ExportMetadata
from centernet2.inference.backends.exported import DEFAULT_STEM, ExportedModel
from centernet2.inference.backends.runtimes import (
    RUNTIME_BY_FORMAT,
    RUNTIME_BY_SUFFIX,
    Runtime,
)
from centernet2.inference.detector import Detector, resolve_detector
from centernet2.modeling import build_detector
from centernet2.modeling.two_stage.builtin_heads import ROI_HEADS_REPLACEMENTS
from centernet2.utils.file_io import PathLike
from centernet2.utils.logging import logger
from centernet2.utils.optional_imports import import_optional
from centernet2.utils.output_directory import stage_files

_NUM_CALIBRATION_IMAGES = 32
_NUM_EVALUATION_IMAGES = 500
_VERIFIED_TASKS = ("bbox", "segm", "head")


def export(
    model: PathLike | Detector,
    *,
    output: PathLike,
    format: str | None = None,
    int8: PathLike | None = None,
    config: PathLike | None = None,
    device: str | None = None,
    opts: Opts = (),
) -> Path:
    """Export a model that runs without PyTorch or this package.

    Tracing and verification run on the CPU, whichever device `model` is on.

    Args:
        model: a `Detector`, or a source for `Detector.load`.
        output: an `.onnx` file, an `.xml` file, or a directory. An existing file is overwritten
            only if it is an export.
        format: "onnx" or "openvino". By default inferred from the suffix of `output`, else "onnx".
        int8: a dataset. The model is quantized with its training split for calibration. Sensitive
            layers stay in float32 if that is needed to lose at most 1 AP on its unseen images.
        config, device, opts: passed to `Detector.load`.

    Returns:
        The path of the `.onnx` or `.xml` file.

    Raises:
        ExportError: tracing or verification failed, or INT8 loses over 1 AP. No file is written.
    """
    runtime_class, path = _resolve_output(Path(output).expanduser(), format)
    _import_dependencies(runtime_class, int8 is not None)
    source = resolve_detector(model, config, opts, device, tta=False, tile=False)
    detector = _build_exportable_copy(source)
    splits = None if int8 is None else _load_int8_splits(int8, source)
    thresholds = detector.thresholds.tolist()
    metadata = ExportMetadata.from_config(
        detector.cfg, detector.classes, thresholds, source.training_images
    ).to_json()

    with stage_files(path, runtime_class.suffixes) as temporary_path, _reraise_as_export_error():
        _validate_replaceable(path, runtime_class)

        def save_and_load(graph: Any) -> Detector:
            runtime_class.save(graph, metadata, temporary_path)
            # TF32 arithmetic on a GPU would exceed the tolerances of the verification.
            return Detector.load(temporary_path, device="cpu")

        graph = _trace_detector(detector)
        _verify_and_log(detector, save_and_load(graph))
        if splits is not None:
            _quantize_graph(graph, detector, *splits, save_and_load)
    logger.info(f"Wrote {path}.")
    return path


def _resolve_output(output: Path, format: str | None) -> tuple[type[Runtime], Path]:
    """Return the runtime and the main file for `output`."""
    if format is not None and format not in RUNTIME_BY_FORMAT:
        raise ConfigError(f"`format` must be one of {list(RUNTIME_BY_FORMAT)}, not '{format}'.")
    suffix_runtime = RUNTIME_BY_SUFFIX.get(output.suffix.lower())
    runtime = RUNTIME_BY_FORMAT[format] if format else suffix_runtime or RUNTIME_BY_FORMAT["onnx"]
    suffix = runtime.suffixes[0]
    if suffix_runtime not in (None, runtime):
        raise ConfigError(f"For {format}, `output` must be a directory or end in {suffix}.")
    path = output.with_suffix(suffix) if suffix_runtime else output / (DEFAULT_STEM + suffix)
    return runtime, path


def _validate_replaceable(path: Path, runtime: type[Runtime]) -> None:
    if existing := [file for file in map(path.with_suffix, runtime.suffixes) if file.exists()]:
        try:
            ExportedModel(path, device="cpu")
        except WeightsError:
            raise ConfigError(
                f"{existing[0]} exists and is not an export. Choose another output."
            ) from None


def _import_dependencies(runtime_class: type[Runtime], quantize: bool) -> None:
    runtime_class.import_library()
    import_optional("onnxscript", "onnx")
    for name in ("onnxruntime", "nncf") if quantize else ():
        import_optional(name, "int8")


def _build_exportable_copy(source: Detector) -> Detector:
    """Copy `source` to the CPU, without TTA, and with RoI heads that support static shapes."""
    if isinstance(source.model, ExportedModel):
        raise ConfigError("`model` is already an export. Pass the checkpoint that it came from.")
    cfg = source.cfg.clone()
    cfg.defrost()
    if cfg.MODEL.MASK_ON and cfg.TEST.DETECTIONS_PER_IMAGE < 0:
        raise ConfigError("To export a model with masks, set TEST.DETECTIONS_PER_IMAGE to a limit.")
    if cfg.TEST.AUG.ENABLED:
        logger.warning("The export will have no test-time augmentation.")
    cfg.TEST.update(AP_FIXED=False, AMP=False, COMPILE=False, CUDA_GRAPHS=False)
    cfg.TEST.AUG.ENABLED = False
    # Any non-empty WEIGHTS prevents a timm backbone from downloading pretrained weights.
    cfg.MODEL.update(DEVICE="cpu", WEIGHTS="copied")
    if heads := ROI_HEADS_REPLACEMENTS.get(cfg.MODEL.ROI_HEADS.NAME):
        cfg.MODEL.ROI_HEADS.NAME = heads.__name__
    model = build_detector(cfg).eval()
    model.load_state_dict(source.model.state_dict())
    return Detector(model, cfg, source.classes, source.thresholds.tolist())


def _trace_detector(detector: Detector) -> Any:
    from centernet2.exports.trace import trace_model

    logger.info("Tracing...")
    with suppress_library_warnings():
        return trace_model(detector.model, len(detector.classes))


def _verify_and_log(source: Detector, exported: Detector) -> None:
    matched, total = verify_export(source, exported)
    if total:
        logger.info(
            f"Verified on three image sizes and a blank image: {matched} of {total} detections "
            "match the source model's."
        )
    else:
        logger.warning(
            "The export runs, but neither it nor the source model detects anything in the test "
            "images. Compare the two with `centernet2 eval`."
        )


def _load_int8_splits(data: PathLike, detector: Detector) -> tuple[Split, Split]:
    """Return the calibration and evaluation subsets of `data`."""
    validation = load_unseen_split(data, None, detector.cfg, detector.training_images)
    ResultEncoder(detector.classes, validation.classes)  # Raises on a class mismatch, early.
    validation = _sample_split(validation, _NUM_EVALUATION_IMAGES)
    if not any(validation.count_objects_per_class().values()):
        raise DataError(f"'{validation.name}' of {data} has no boxes to verify the INT8 model on.")
    (train,) = load_splits(
        data,
        lambda dataset: dataset.get_training_split_names()[:1],
        DatasetOptions.from_config(detector.cfg),
    )
    records = exclude_copies(train.records, [validation]) or train.records
    train = split_into_tiles(select_records(train, records), detector.cfg.INPUT.TILE_SIZE)
    return _sample_split(train, _NUM_CALIBRATION_IMAGES), validation


def _sample_split(split: Split, count: int) -> Split:
    indices = np.random.default_rng(0).permutation(len(split.records))[:count]
    return select_records(split, [split.records[index] for index in indices])


def _quantize_graph(
    graph: Any,
    detector: Detector,
    calibration: Split,
    validation: Split,
    save_and_load: Callable[[Any], Detector],
) -> None:
    from centernet2.exports.accuracy_control import MAX_AP_LOSS, AccuracyControl

    def measure_ap(model: Detector) -> dict[str, float]:
        metrics = evaluate_split(model, validation, None).metrics
        return {task: metrics[task]["AP"] or 0.0 for task in _VERIFIED_TASKS if task in metrics}

    # Unlike the source, the float export has the INT8 one's detection limit, and no TTA.
    float_ap = measure_ap(save_and_load(graph))
    if max(float_ap.values()) <= MAX_AP_LOSS:
        logger.warning(
            f"The AP on '{validation.name}' is at most {MAX_AP_LOSS:g} before quantization, so it "
            "cannot reveal a loss. Pass --int8 the dataset that the model was trained on."
        )
    control = AccuracyControl(detector, calibration.records, save_and_load, measure_ap)
    int8_ap = control.quantize(graph, float_ap)
    for task in float_ap:
        logger.info(
            f"{task} AP on {len(validation.records)} images of '{validation.name}': "
            f"{float_ap[task]:.2f} before, {int8_ap[task]:.2f} after INT8."
        )


@contextmanager
def _reraise_as_export_error() -> Iterator[None]:
    """The tracer, the converters and the runtimes each define their own exception types."""
    try:
        yield
    except (CenterNet2Error, OSError):
        raise
    except Exception as error:
        cause = textwrap.shorten(str(error.__cause__ or error), 500)
        raise ExportError(f"This model cannot be exported: {cause}") from error
