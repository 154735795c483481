"""Time every meta-architecture through each public interface, and print one table.

    python benchmarks/interfaces.py [--models NAME ...] [--groups GROUP ...]

The models are the small configs with seeded weights, at a side of 512. They are the fastest, and so
expose the most overhead. With no score threshold, all but the triplets return their maximum number
of detections.
"""

import argparse
import itertools
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from compare import BENCHMARK_DIRECTORY, run_python
from PIL import Image
from tabulate import tabulate

import centernet2
from centernet2 import Detector, model_zoo
from centernet2.checkpoint import Checkpoint, write_checkpoint
from centernet2.classes import Classes
from centernet2.config import CLASS_COUNT_KEYS
from centernet2.data.build import build_train_loader
from centernet2.data.image_io import read_image
from centernet2.data.synthetic.shapes import render_scene
from centernet2.engine.splits import load_evaluation_split
from centernet2.modeling import build_detector

ONE_STAGE = {
    "MODEL.META_ARCHITECTURE": "CenterNetDetector",
    "MODEL.CENTERNET.ONLY_PROPOSAL": False,
    "MODEL.ROI_BOX_HEAD.MULT_PROPOSAL_SCORE": False,
}
MODELS = {
    "CenterNet2": ("CenterNet2_R18_small", {}),
    "One stage": ("CenterNet2_R18_small", ONE_STAGE),
    "R-FCN": ("RFCN_R18_small", {}),
    "Triplets": ("Triplets_R18_small", {}),
    "Double Anchor": ("DoubleAnchor_R18_small", {"TEST.DETECTIONS_PER_IMAGE": 100}),
}
COMMON = {"MODEL.DEVICE": "cpu", "INPUT.FIT_SIZE_RANGE": (), "MODEL.AUTO_MASKS": False, "SEED": 0}
CROWDED = dict.fromkeys(
    (
        "TEST.DETECTIONS_PER_IMAGE",
        "MODEL.CENTERNET.POST_NMS_TOPK_TEST",
        "MODEL.RPN.POST_NMS_TOPK_TEST",
        "MODEL.TRIPLETS.TOP_K",
    ),
    1000,
)
# Images, their (width, height), objects in each, and classes.
DATA = {
    "small": (8, (640, 480), 7, 3),
    "large": (4, (4000, 3000), 7, 3),
    "crowded": (4, (640, 480), 1000, 3),
    "lvis": (4, (640, 480), 7, 1203),
    "directory": (24, (640, 480), 7, 3),
}

Rows = Iterator[tuple[str, float]]


def write_data(
    directory: Path, count: int, size: tuple[int, int], object_count: int, classes: int
) -> None:
    """Write synthetic images with random (body, head) boxes; smaller ones if there are many."""
    directory.mkdir()
    generator, images, annotations = np.random.default_rng(0), [], []
    for index in range(count):
        Image.fromarray(render_scene(generator).pixels).resize(size).save(
            directory / f"{index}.jpg"
        )
        images.append(
            {"id": index, "file_name": f"{index}.jpg", "width": size[0], "height": size[1]}
        )
        for _ in range(object_count):
            sides = generator.uniform(0.02, 0.06 if object_count > 100 else 0.4, 2) * size
            corner = generator.uniform(size=2) * (size - sides)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": index,
                    "category_id": len(annotations) % 3,
                    "bbox": [*corner, *sides],
                    "head_bbox": [*corner, *(sides / 3)],
                }
            )
    categories = [{"id": key, "name": f"class {key}"} for key in range(classes)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "_annotations.coco.json").write_text(json.dumps(content))


def flatten_overrides(overrides: dict[str, Any]) -> list[Any]:
    return [token for pair in overrides.items() for token in pair]


def measure_seconds(job: Callable[[], object]) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def measure_median_ms(job: Callable[[Any], object], inputs: Iterable[Any]) -> float:
    """Return the median duration of `job` over `inputs`, excluding the first call."""
    times = [measure_seconds(lambda item=item: job(item)) for item in inputs]
    return 1000 * statistics.median(times[1:])


class ModelBenchmark:
    """One model, with a method for each group of rows."""

    def __init__(self, name: str, data: Path, work_directory: Path) -> None:
        self.config, self.overrides = MODELS[name][0], COMMON | MODELS[name][1]
        self.data, self.work_directory = data, work_directory
        self.weights = {classes: self._write_weights(classes) for classes in (3, 1203)}

    def _write_weights(self, count: int) -> Path:
        overrides = self.overrides | dict.fromkeys(CLASS_COUNT_KEYS, count)
        cfg = model_zoo.get_config(
            self.config, flatten_overrides(overrides | {"MODEL.WEIGHTS": "seeded"})
        )
        torch.manual_seed(0)
        weights, path = build_detector(cfg).state_dict(), self.work_directory / f"{count}.pth"
        classes = Classes(tuple(f"class {key}" for key in range(count)), tuple(range(count)))
        write_checkpoint(Checkpoint(path, weights, cfg.dump(), classes))
        return path

    def _time_detector(self, model: Path, data: str, opts: Iterable[Any] = ()) -> float:
        detector = Detector.load(model, opts=list(opts))
        return measure_median_ms(
            lambda path: detector(path, 0.0), sorted(self.data.glob(f"{data}/*.jpg"))
        )

    def _time_command(self, *command: Any) -> tuple[float, float]:
        """Return the duration in seconds, and the peak memory in MiB."""
        started = time.perf_counter()
        peak = run_python(["-m", "centernet2", *command], self.work_directory)
        return time.perf_counter() - started, peak

    def time_detector(self) -> Rows:
        yield "`Detector`, 640x480 JPEG (ms)", self._time_detector(self.weights[3], "small")
        yield "- 4000x3000 (ms)", self._time_detector(self.weights[3], "large")
        yield (
            "- 1,000 objects (ms)",
            self._time_detector(self.weights[3], "small", flatten_overrides(CROWDED)),
        )
        yield "- 1,203 classes (ms)", self._time_detector(self.weights[1203], "lvis")

    def time_commands(self) -> Rows:
        yield "`--help` (ms)", measure_median_ms(lambda _: self._time_command("--help"), range(4))
        elapsed, peak = self._time_command("predict", self.weights[3], self.data / "small/0.jpg")
        yield "`predict`, start to end, one image (s)", elapsed
        yield "- peak memory (MiB)", peak
        detector, directory = Detector.load(self.weights[3]), self.data / "directory"
        images = list(map(read_image, directory.glob("*.jpg")))
        detector(images[0])
        options = {"output": self.work_directory / "out", "threshold": 0.0}
        throughput_ratios = []
        for _ in range(5):
            model_seconds = measure_seconds(lambda: [detector(image, 0.0) for image in images])
            throughput_ratios.append(
                model_seconds
                / measure_seconds(lambda: centernet2.predict(detector, directory, **options))
            )
            shutil.rmtree(options["output"])
        yield (
            "- a directory, relative to the model's throughput (%)",
            100 * statistics.median(throughput_ratios),
        )
        total = measure_seconds(lambda: centernet2.evaluate(detector, directory))
        yield "`eval`, per image (ms)", 1000 * total / len(images)

    def time_training(self) -> Rows:
        cases = {"small": "`train_net.py` step, two images", "crowded": "- 1,000 objects"}
        for data, label in (cases | {"lvis": "- 1,203 classes"}).items():
            output = self.work_directory / data
            overrides = {"MODEL.WEIGHTS": self.weights[DATA[data][3]], "OUTPUT_DIR": output}
            overrides |= self.overrides | {"SOLVER.MAX_ITER": 8, "TEST.EVALUATIONS": 1}
            script = [BENCHMARK_DIRECTORY.parent / "train_net.py", "--config-file", self.config]
            peak = run_python(
                [*script, "--data", self.data / data, *flatten_overrides(overrides)],
                self.work_directory,
            )
            lines = map(json.loads, (output / "metrics.json").read_text().splitlines())
            yield f"{label} (ms)", 1000 * next(line["time"] for line in lines if "time" in line)
            if data == "lvis":
                yield "- peak memory then (MiB)", peak
        cfg = model_zoo.get_config(self.config, flatten_overrides(self.overrides))
        cases = {"small": "Data loader, two images", "large": "- 4000x3000"}
        for data, label in (cases | {"crowded": "- 1,000 objects"}).items():
            batches = iter(build_train_loader(cfg, load_evaluation_split(self.data / data)))
            yield f"{label} (ms)", measure_median_ms(next, itertools.repeat(batches, 6))

    def time_exports(self) -> Rows:
        yield "`export` (s)", self._export(3, "float.onnx")
        yield (
            "ONNX Runtime, 640x480 (ms)",
            self._time_detector(self.work_directory / "float.onnx", "small"),
        )
        self._export(3, "float.xml")
        yield "OpenVINO (ms)", self._time_detector(self.work_directory / "float.xml", "small")
        self._export(3, "crowded.xml", *flatten_overrides(CROWDED))
        yield (
            "- 1,000 objects (ms)",
            self._time_detector(self.work_directory / "crowded.xml", "small"),
        )
        self._export(1203, "lvis.xml")
        yield "- 1,203 classes (ms)", self._time_detector(self.work_directory / "lvis.xml", "lvis")
        self._export(3, "int8.xml", "--int8", self.data / "small")
        yield "OpenVINO, INT8 (ms)", self._time_detector(self.work_directory / "int8.xml", "small")

    def _export(self, classes: int, output: str, *options: Any) -> float:
        return self._time_command("export", self.weights[classes], "--output", output, *options)[0]


def main() -> None:
    groups = ["detector", "commands", "training", "exports"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--groups", nargs="+", choices=groups, default=groups)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for name, shape in DATA.items():
            write_data(Path(directory, name), *shape)
        columns = []
        for name in args.models:
            benchmark = ModelBenchmark(name, Path(directory), Path(tempfile.mkdtemp(dir=directory)))
            columns.append([])
            for row in itertools.chain(
                *(getattr(benchmark, f"time_{group}")() for group in args.groups)
            ):
                print(name, *row, sep="\t", file=sys.stderr)
                columns[-1].append(row)
    rows = [
        [cells[0][0], *(f"{value:,.{int(value < 10)}f}" for _, value in cells)]
        for cells in zip(*columns, strict=True)
    ]
    print(tabulate(rows, ["", *args.models], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
