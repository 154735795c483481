"""The standard plot of pedestrian detection: miss rate against false positives per image."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from centernet2.errors import ConfigError
from centernet2.evaluation.crowdhuman_metrics import CrowdCurve
from centernet2.utils.file_io import atomic_write

_TASK_LABELS = {"bbox": "Boxes", "head": "Heads"}


def plot_miss_rates(curves: Mapping[str, CrowdCurve], fppi: float, path: Path) -> None:
    """Plot `curves` by task to the image file `path`, marking the operating point at `fppi`."""
    figure = Figure(figsize=(6, 4.5), layout="constrained")
    file_format = path.suffix[1:].lower()
    if file_format not in figure.canvas.get_supported_filetypes():
        raise ConfigError(f"{path} must end in an image suffix, such as .png, .svg or .pdf.")
    axes = figure.subplots()
    for task, curve in curves.items():
        label = f"{_TASK_LABELS[task]}: MR⁻² {100 * curve.miss_rate:.1f}%"
        axes.plot(curve.fppi, 100 * (1 - curve.recall), label=label)
    axes.axvline(fppi, color="gray", linestyle=":", label="Operating point")
    axes.set(xlim=(min(1e-3, fppi), max(10, fppi)), ylim=(1, 100), xscale="log", yscale="log")
    axes.set(xlabel="False positives per image", ylabel="Miss rate (%)")
    ticks = [1, 2, 5, 10, 20, 50, 100]
    axes.set_yticks(ticks, list(map(str, ticks)))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    with atomic_write(path) as file:
        figure.savefig(file, format=file_format)
