"""Time this package against the official code on a GPU, in one run.

    python benchmarks/gpu.py --reference PATH_TO_xingyizhou_CenterNet2

Every contender gets the official YAML file, the same weights and the same images, and a process of
its own. Those of one job and precision warm up together, then alternate while the others sleep.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from compare import BENCHMARK_DIRECTORY, ENVIRONMENT, get_script_command
from fixtures import TEST_SIZES, write_images, write_weights
from gpu_worker import CONFIG, Spec
from tabulate import tabulate

from centernet2 import model_zoo

INFERENCE_SIDES = ["official", "ours", "ours TEST.CUDA_GRAPHS None"]
TRAINING_SIDES = ["official", "ours", "ours SOLVER.CUDA_GRAPHS True"]
# The contenders, with the baseline first; then the images or steps per round and in the warm-up.
JOBS = {
    "inference": (INFERENCE_SIDES, 32, 16),
    "batched": ([*INFERENCE_SIDES, "official-loader"], 96, 32),
    "batched-mixed": (INFERENCE_SIDES, 96, 64),
    "training-2": (TRAINING_SIDES, 30, 120),
    "training-16": (TRAINING_SIDES, 8, 16),
}
# Small enough for a CPU to check that everything runs.
REHEARSAL_OPTS = [
    *("INPUT.MIN_SIZE_TEST", "64", "INPUT.MIN_SIZE_TRAIN", "(64,)"),
    *("MODEL.CENTERNET.POST_NMS_TOPK_TEST", "16", "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "8"),
]


class Contender:
    """A `gpu_worker.py` process, and the metrics of its rounds. The first is its warm-up."""

    def __init__(self, spec: Spec, directory: Path) -> None:
        self.spec = spec
        self.rounds: list[dict[str, Any]] = []
        self._log = directory / f"{spec.job}-{spec.side}-{spec.amp}.log"
        script = get_script_command(spec.side, BENCHMARK_DIRECTORY / "gpu_worker.py")
        self._process: Any = subprocess.Popen(
            [sys.executable, *script, json.dumps(spec)],
            cwd=directory,
            env=ENVIRONMENT | {"DETECTRON2_DATASETS": str(directory)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log.open("w"),
            text=True,
            process_group=0,
        )

    def start_round(self) -> None:
        print(file=self._process.stdin, flush=True)

    def wait_for_round(self) -> bool:
        """Return whether the process is still running."""
        if not (line := self._process.stdout.readline()):
            print(f"{self._log.stem} failed:\n{self._log.read_text()[-3000:]}", file=sys.stderr)
        elif metrics := json.loads(line):
            self.rounds.append(metrics)
        return bool(line)

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # With its data loader's workers.
        self._process.wait()

    def get_times(self) -> list[float]:
        return [metrics["ms"] for metrics in self.rounds[1:]]


def compute_matched_fraction(expected: Contender, actual: Contender) -> float:
    """Of the `expected` detections, those that `actual` has within a pixel and 0.01 of score."""
    tolerances = torch.tensor([1, 1, 1, 1, 0.01, 0])
    images = zip(expected.rounds[-1]["detections"], actual.rounds[-1]["detections"], strict=True)
    matched = [
        ((torch.tensor(first)[:, None] - torch.tensor(second)).abs() <= tolerances).all(2).any(1)
        for first, second in images
    ]
    return torch.cat(matched).float().mean().item()


def print_table(contenders: list[Contender]) -> None:
    baseline, rows = contenders[0], []
    title = f"{baseline.spec.job}, {'float16' if baseline.spec.amp else 'float32'}"
    for contender in contenders:
        times, last = contender.get_times(), contender.rounds[-1]
        row = {
            title: contender.spec.side,
            "ms": statistics.median(times),
            "range": f"{min(times):.1f} to {max(times):.1f}",
            "ratio": f"{statistics.median(baseline.get_times()) / statistics.median(times):.2f}x",
            "warm-up (s)": contender.rounds[0]["seconds"],
            **{
                f"{key} (MiB)": round(last[key]) for key in ("allocated", "reserved") if key in last
            },
        }
        if "detections" in last:
            row["matched"] = f"{compute_matched_fraction(baseline, contender):.1%}"
        rows.append(row)
    print(tabulate(rows, "keys", "github", floatfmt=".1f"), end="\n\n", flush=True)


def run_group(contenders: list[Contender], round_count: int) -> bool:
    """Time contenders that have finished loading, and return whether none failed."""
    for contender in contenders:
        contender.start_round()
    running = [contender for contender in contenders if contender.wait_for_round()]
    for contender in running * round_count:
        if contender in running:
            contender.start_round()
            if not contender.wait_for_round():
                running.remove(contender)
    if running and running[0].spec.side == "official":
        print_table(running)
    for contender in contenders:
        contender.stop()
    return running == contenders


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--reference", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    precisions = ["float32", "float16"]
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds per contender")
    parser.add_argument("--compile", action="store_true", help="also time TEST.COMPILE")
    parser.add_argument("--device", default="cuda", help="cpu rehearses on tiny inputs")
    args = parser.parse_args()
    is_rehearsal = args.device == "cpu"
    print("CPU" if is_rehearsal else torch.cuda.get_device_name(), f"PyTorch {torch.__version__}\n")

    groups = []
    for precision in precisions[:1] if is_rehearsal else args.precisions:
        for job in args.jobs:
            sides, *counts = JOBS[job]
            sides = sides + ["ours TEST.COMPILE True"] * (args.compile and job == "inference")
            counts = [1, 1] if is_rehearsal else counts
            shared = str(args.reference), args.device, REHEARSAL_OPTS * is_rehearsal
            groups.append(
                [Spec(job, side, precision == "float16", *counts, *shared) for side in sides]
            )

    with tempfile.TemporaryDirectory() as name:
        write_images(directory := Path(name), train_sizes=TEST_SIZES)
        write_weights(model_zoo.get_config(args.reference / CONFIG), directory)
        succeeded = True
        # Imports take seconds, so as many processes start together as there are cores.
        groups_per_wave = max((os.cpu_count() or 1) // 3, 1)
        for start in range(0, len(groups), groups_per_wave):
            wave = groups[start : start + groups_per_wave]
            started = [[Contender(spec, directory) for spec in group] for group in wave]
            loaded = [[item for item in group if item.wait_for_round()] for group in started]
            succeeded &= all(
                [loaded == started, *(run_group(group, args.rounds) for group in loaded)]
            )
    sys.exit(not succeeded)


if __name__ == "__main__":
    main()
