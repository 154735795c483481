"""Time this package against the official code, in one run.

    python benchmarks/compare.py --reference PATH_TO_xingyizhou_CenterNet2

Both get the official YAML file, the same weights and the same images. Each runs in a separate
process, since their registry names conflict. In inference they alternate image by image, so that
drift in the machine's speed affects both equally.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml
from fixtures import write_class_counts, write_images, write_recorded_weights, write_weights
from tabulate import tabulate

from centernet2 import model_zoo
from centernet2.modeling.spec import get_detector_spec

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
IMPLEMENTATIONS = ("official", "ours")
EXPORTS = {
    "onnx": [],
    "openvino": ["--format", "openvino"],
    "int8": ["--format", "openvino", "--int8", "coco_2017_train"],
}
# Importing centernet2 sets this, but the official code must run with its default settings.
ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "THP_MEM_ALLOC_ENABLE"}

Metrics = dict[str, float]


def get_script_command(implementation: str, script: Path) -> list[Path]:
    """Return the arguments to Python that run `script` for `implementation`."""
    is_official = implementation.startswith("official")
    return [BENCHMARK_DIRECTORY / "run_official.py", script] if is_official else [script]


def start_python(command: list[Any], work_directory: Path, name: str) -> subprocess.Popen:
    """Start Python with `command`, writing `name`.log and `name`.peak to `work_directory`."""
    launcher = [
        sys.executable,
        BENCHMARK_DIRECTORY / "peak_memory.py",
        work_directory / f"{name}.peak",
        sys.executable,
    ]
    with (work_directory / f"{name}.log").open("w") as log:
        return subprocess.Popen(
            list(map(str, launcher + command)),
            cwd=work_directory,
            env=ENVIRONMENT | {"DETECTRON2_DATASETS": str(work_directory)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )


def wait_for_process(process: subprocess.Popen, work_directory: Path, name: str) -> float:
    """Wait for a `start_python` process, and return its peak memory in MiB."""
    output, _ = process.communicate()
    if process.returncode:
        sys.exit(output + (work_directory / f"{name}.log").read_text())
    return float((work_directory / f"{name}.peak").read_text())


def run_python(command: list[Any], work_directory: Path) -> float:
    """Run Python with `command` to completion, and return its peak memory in MiB."""
    process = start_python(command, work_directory, "program")
    return wait_for_process(process, work_directory, "program")


def run_workers(
    job: str, implementations: list[str], args: argparse.Namespace, work_directory: Path
) -> list[Metrics]:
    """Interleave one worker per implementation. Each prints "waiting", then blocks on stdin."""
    worker_args = [args.reference, args.config_file, args.device, work_directory]
    workers = {
        implementation: start_python(
            [
                *get_script_command(implementation, BENCHMARK_DIRECTORY / "worker.py"),
                job,
                implementation,
                *worker_args,
            ],
            work_directory,
            implementation,
        )
        for implementation in implementations
    }

    def advance_to_barrier(worker: subprocess.Popen, resume: bool) -> bool:
        if resume:
            print(file=worker.stdin, flush=True)
        return "waiting\n" in worker.stdout

    blocked_workers = [worker for worker in workers.values() if advance_to_barrier(worker, False)]
    while blocked_workers:
        blocked_workers = [worker for worker in blocked_workers if advance_to_barrier(worker, True)]
    peaks = [
        wait_for_process(worker, work_directory, implementation)
        for implementation, worker in workers.items()
    ]
    return [
        json.loads((work_directory / f"{job}-{implementation}.json").read_text())
        | {"peak memory (MiB)": peak}
        for implementation, peak in zip(implementations, peaks, strict=True)
    ]


def time_training(implementation: str, args: argparse.Namespace, work_directory: Path) -> Metrics:
    """Time the implementation's train_net.py, which logs its median step time."""
    repository = args.reference if implementation == "official" else BENCHMARK_DIRECTORY.parent
    script = get_script_command(implementation, repository / "train_net.py")
    output = Path(tempfile.mkdtemp(dir=work_directory))
    overrides = {
        "MODEL.WEIGHTS": work_directory / "weights.pth",
        "MODEL.DEVICE": args.device,
        "DATASETS.TEST": "()",
        "INPUT.MIN_SIZE_TRAIN": "(640,)",
        "SOLVER.IMS_PER_BATCH": 2,
        "SOLVER.TRAIN_ITER": args.steps,
        "OUTPUT_DIR": output,
    }
    options = [token for pair in overrides.items() for token in pair]
    peak = run_python([*script, "--config-file", args.config_file, *options], work_directory)
    lines = [json.loads(line) for line in (output / "metrics.json").read_text().splitlines()]
    last = {key: value for line in lines for key, value in line.items()}
    # The official step time excludes data loading; this package's includes it.
    seconds = last["time"] + (last["data_time"] if implementation == "official" else 0)
    return {"step (ms)": 1000 * seconds, "peak memory (MiB)": peak}


def export_model(name: str, args: argparse.Namespace, work_directory: Path) -> None:
    options = ["--config", args.config_file, "--output", name, *EXPORTS[name]]
    run_python(["-m", "centernet2", "export", "weights.pth", *options], work_directory)


def write_threshold_config(args: argparse.Namespace, work_directory: Path) -> Path:
    """Write a config that inherits from `args.config_file`, and has `args.threshold`."""
    key = get_detector_spec(model_zoo.get_config(args.config_file)).score_threshold_key
    content: Any = args.threshold
    for name in reversed(key.split(".")):
        content = {name: content}
    path = work_directory / args.config_file.name
    path.write_text(yaml.safe_dump({"_BASE_": str(args.config_file), **content}))
    return path


def print_table(job: str, implementations: list[str], rounds: list[list[Metrics]]) -> None:
    """Print each implementation's median over `rounds`, and its speedup over the official code."""
    rows = []
    for name in rounds[0][0]:
        official, *others = (
            statistics.median(metrics.get(name, 0) for metrics in metrics_by_round)
            for metrics_by_round in zip(*rounds, strict=True)
        )
        cells = [f"{value:.0f} ({official / value:.2f}x)" if value else "" for value in others]
        rows.append([name, f"{official:.0f}", *cells])
    print(tabulate(rows, [job, *implementations], "github"), end="\n\n", flush=True)


def compute_match_rate(work_directory: Path) -> float:
    """Return the fraction of official detections matched within 0.1 px and 0.001 of score."""
    expected, actual = (
        json.loads((work_directory / f"detections-{implementation}.json").read_text())
        for implementation in IMPLEMENTATIONS
    )
    tolerances = (0.1, 0.1, 0.1, 0.1, 1e-3, 0)
    matched = [
        any(
            all(
                abs(a - b) <= tolerance
                for a, b, tolerance in zip(row, other, tolerances, strict=True)
            )
            for other in candidates
        )
        for rows, candidates in zip(expected, actual, strict=True)
        for row in rows
    ]
    return statistics.mean(matched) if matched else math.nan


def main() -> None:
    jobs = ["inference", "training", "training-stages", "targets"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--reference", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--config", default="CenterNet2_R50_1x", help="an official config's name")
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--exports", nargs="+", choices=EXPORTS, default=[], help="to time too")
    parser.add_argument("--rounds", type=int, default=2, help="runs per implementation")
    parser.add_argument("--images", type=int, choices=range(2, 9), default=8, help="sizes to time")
    parser.add_argument("--steps", type=int, default=7, help="training steps per run; at least 7")
    parser.add_argument("--threshold", type=float, help="score threshold; default: the config's")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    args.config_file = args.reference / "configs" / f"{args.config}.yaml"

    with tempfile.TemporaryDirectory() as directory:
        work_directory = Path(directory)
        if args.threshold is not None:
            args.config_file = write_threshold_config(args, work_directory)
        write_images(work_directory)
        write_class_counts(work_directory)
        for path in sorted((work_directory / "images").iterdir())[args.images :]:
            path.unlink()
        if "R50" in args.config:
            write_weights(model_zoo.get_config(args.config_file), work_directory)
        else:
            # A new deformable layer has no offsets, and so would read memory in order.
            write_recorded_weights(args.config, work_directory / "weights.pth")
        for name in args.exports:
            export_model(name, args, work_directory)
        for job in args.jobs:
            implementations = [*IMPLEMENTATIONS, *(args.exports if job == "inference" else ())]
            rounds = [
                [
                    time_training(implementation, args, work_directory)
                    for implementation in implementations
                ]
                if job == "training"
                else run_workers(job, implementations, args, work_directory)
                for _ in range(args.rounds)
            ]
            print_table(job, implementations, rounds)
            if job == "inference":
                print(
                    f"Official detections matched: {compute_match_rate(work_directory):.1%}\n",
                    flush=True,
                )


if __name__ == "__main__":
    main()
