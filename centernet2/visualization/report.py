"""Writes the self-contained HTML report of a training run or an evaluation."""

import base64
import functools
import io
import json
import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from hotcoco import mask as mask_utils
from PIL import Image

from centernet2.data import Split
from centernet2.data.dataset import Record
from centernet2.data.dataset_mapper import read_record_image
from centernet2.errors import DataError
from centernet2.evaluation import MetricsByTask
from centernet2.evaluation.box_arrays import Rle
from centernet2.evaluation.error_analysis import UNMATCHED, ErrorAnalysis, ImageResult
from centernet2.evaluation.scoring import format_metric
from centernet2.utils.file_io import atomic_write

FILE_NAME = "report.html"
_MAX_CONFUSION_CLASSES = 25
_THUMBNAIL_SIZE = 800
# Per image. A mask is decoded at full size, so a very large image shows only its best masks.
_MAX_DECODED_PIXELS = 5 * 10**8


def write_report(
    output_directory: Path,
    title: str,
    split: Split,
    metrics: MetricsByTask,
    analysis: ErrorAnalysis,
    metrics_file: Path | None = None,
    *,
    facts: Mapping[str, str] | None = None,
    warning: str | None = None,
) -> Path:
    """Write `report.html` into `output_directory`, and return its path.

    Args:
        title: the page's heading.
        split: the evaluated split, from which the worst images are read.
        metrics, analysis: the results on `split`.
        metrics_file: a run's `metrics.json`, for the loss and AP curves.
        facts: the rows of a table that describes the model and its training.
        warning: a message to highlight at the top.
    """
    records = {str(record["image_id"]): record for record in split.records}
    names = analysis.names
    classes = [
        vars(result) | {"name": name, "ap": metrics["bbox"].get(f"AP-{name}")}
        for name, result in zip(names, analysis.classes, strict=True)
    ]
    page = _load_template().render(
        title=title,
        facts=facts or {},
        warning=warning,
        split=split,
        metrics={
            task: {key: values[key] for key in values if not key.startswith("AP-")}
            for task, values in metrics.items()
        },
        format_metric=format_metric,
        curves=_plot_training_curves(metrics_file) if metrics_file else None,
        names=names,
        classes=classes,
        never_detected=[
            row["name"] for row in classes if row["num_objects"] and not row["true_positives"]
        ],
        errors=analysis.errors.most_common(),
        confusion=_build_confusion_matrix(analysis),
        worst=[
            _build_image_context(image, records[str(image.image_id)]) for image in analysis.worst
        ],
    )
    with atomic_write(output_directory / FILE_NAME) as file:
        file.write(page.encode(errors="replace"))
    return output_directory / FILE_NAME


@functools.cache
def _load_template() -> Any:
    import jinja2  # Slow to import, and `predict` does not need it.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("report.html.jinja")


def _build_confusion_matrix(analysis: ErrorAnalysis) -> dict[str, Any]:
    """With many classes, keep those most often confused with others."""
    confusion_counts = np.zeros(len(analysis.classes))
    for (gt_label, pred_label), count in analysis.confusion.items():
        if UNMATCHED not in (gt_label, pred_label) and gt_label != pred_label:
            confusion_counts[[gt_label, pred_label]] += count
    present = sorted({label for pair in analysis.confusion for label in pair} - {UNMATCHED})
    shown_labels = sorted(
        sorted(present, key=lambda label: -confusion_counts[label])[:_MAX_CONFUSION_CLASSES]
    )
    labels = [*shown_labels, UNMATCHED]
    return {
        "names": [*(analysis.names[label] for label in shown_labels), "(background)"],
        "rows": [
            [analysis.confusion[gt_label, pred_label] for pred_label in labels]
            for gt_label in labels
        ],
        "num_omitted": len(present) - len(shown_labels),
    }


def _build_image_context(result: ImageResult, record: Record) -> dict[str, Any]:
    try:
        thumbnail = Image.fromarray(read_record_image(record)[:, :, ::-1])
    except DataError:  # The file was removed after the evaluation.
        thumbnail = Image.new("RGB", (1, 1), "gray")
    thumbnail.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    thumbnail.save(data := io.BytesIO(), "JPEG", quality=75)
    sizes = {key: record[key] for key in ("width", "height")}
    file = {"name": Path(record["file_name"]).name, "source": _to_data_uri(data, "image/jpeg")}
    step = math.ceil(max(sizes.values()) / _THUMBNAIL_SIZE)
    masks = result.masks[: _MAX_DECODED_PIXELS // math.prod(sizes.values())]
    return vars(result) | sizes | file | {"paths": [_trace_mask(rle, step) for rle in masks]}


def _trace_mask(rle: Rle, step: int) -> str:
    """Return the outline of `rle` as SVG path data, sampling every `step` pixels."""
    pixels = np.ascontiguousarray(mask_utils.decode(rle)[::step, ::step])
    contours, _ = cv2.findContours(pixels, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    polygons = (step * cv2.approxPolyDP(contour, 0.7, closed=True)[:, 0] for contour in contours)
    return "".join(f"M{' '.join(f'{x}.5,{y}.5' for x, y in polygon)}Z" for polygon in polygons)


def read_metric_series(metrics_file: Path) -> defaultdict[str, dict[int, float]]:
    """Return the values in a run's `metrics.json`, if it exists, by name and then by iteration."""
    series: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for line in metrics_file.read_bytes().splitlines() if metrics_file.is_file() else ():
        try:
            entry = json.loads(line)
        except ValueError:  # A killed run leaves a truncated line.
            continue
        for key, value in entry.items():
            series[key][entry["iteration"]] = value
    return series


def _plot_training_curves(metrics_file: Path) -> str | None:
    if not (series := read_metric_series(metrics_file)):
        return None
    from matplotlib.figure import Figure  # Slow to import, and `predict` does not need it.

    figure = Figure(figsize=(11, 3.4))
    # Fixed margins: a layout engine would draw the figure twice.
    figure.subplots_adjust(left=0.05, right=0.98, bottom=0.14, top=0.91, wspace=0.12)
    loss_axes, ap_axes = figure.subplots(1, 2)
    for key, style, label in (
        ("total_loss", "-", "training"),
        ("validation_loss", "o-", "validation"),
    ):
        if series[key]:
            loss_axes.plot(*zip(*sorted(series[key].items()), strict=True), style, label=label)
    loss_axes.set(title="Loss", xlabel="Iteration", xlim=(0, None), ylim=(0, None))
    for key, values in series.items():
        if key.endswith(("bbox/AP", "bbox/AP50", "segm/AP")):
            label = " ".join(key.split("/")[-2:])
            ap_axes.plot(*zip(*sorted(values.items()), strict=True), "o-", label=label)
    ap_axes.set(title="Validation", xlabel="Iteration", xlim=loss_axes.get_xlim(), ylim=(0, 100))
    for axes in (loss_axes, ap_axes):
        if axes.lines:
            axes.legend()
    figure.savefig(data := io.BytesIO(), format="svg")
    return _to_data_uri(data, "image/svg+xml")


def _to_data_uri(data: io.BytesIO, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data.getvalue()).decode()}"
