"""Times models round-robin in separate processes, so that this package cannot affect a baseline."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import cv2


def parse_arguments(
    description: str, measure: Callable[[Path, str, str], Any]
) -> argparse.Namespace:
    """Parse the command line. A worker prints the result of `measure` as JSON and exits."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(Path(args.worker[0]), args.worker[1], args.device)))
        sys.exit()
    return args


def run_round_robin(
    args: argparse.Namespace, work_directory: Path, names: Iterable[str]
) -> dict[str, list[Any]]:
    """Run a worker for each of `names`, `args.rounds` times, and return the results by name."""
    from compare import ENVIRONMENT

    results = {name: [] for name in names}
    for name in list(results) * args.rounds:
        command = [
            sys.executable,
            sys.argv[0],
            "--device",
            args.device,
            "--worker",
            work_directory,
            name,
        ]
        results[name].append(json.loads(subprocess.check_output(command, env=ENVIRONMENT)))
    return results


def build_detectron2_predictor(overrides: dict[str, Any], weights: Path, device: str) -> Any:
    """Return a `DefaultPredictor` for Detectron2's default config with `overrides`."""
    from detectron2.config import get_cfg
    from detectron2.engine import DefaultPredictor

    cfg = get_cfg()
    overrides = overrides | {"MODEL.WEIGHTS": str(weights), "MODEL.DEVICE": device}
    cfg.merge_from_list([item for pair in overrides.items() for item in pair])
    return DefaultPredictor(cfg)


def time_two_stage_detector(detector: Any, work_directory: Path) -> dict[str, float]:
    """Return the median latency over 4 images after 1 warmup, and the minimum proposal count."""
    proposal_counts, seconds = [], []
    proposal_generator = detector.model.proposal_generator
    proposal_generator.register_forward_hook(
        lambda *call: proposal_counts.append(len(call[2][0][0]))
    )
    for path in sorted((work_directory / "images").iterdir())[:5]:
        image, started = cv2.imread(str(path)), time.perf_counter()
        detector(image)
        seconds.append(time.perf_counter() - started)
    return {"ms": 1000 * statistics.median(seconds[1:]), "proposals": min(proposal_counts)}
