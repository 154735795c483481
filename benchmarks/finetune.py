"""Measure the accuracy of `centernet2 train DATA --minutes M`, on each dataset's validation split.

    python benchmarks/finetune.py DATA [DATA ...] [--configs C ...] [--minutes 15] [--cores 1]

Each run is pinned to its own cores, so this needs Linux. Finished runs in `--output` are reused.
"""

import argparse
import itertools
import json
import os
import queue
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tabulate import tabulate

METRICS = {"Box AP": "bbox/AP", "AP50": "bbox/AP50", "Mask AP": "segm/AP"}


def train(command: list[object], directory: Path, free_cores: queue.Queue[list[int]]) -> None:
    cores = free_cores.get()
    pinned = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, "-m", "centernet2"]
    try:
        if not (directory / "model_final.pth").is_file():
            subprocess.run(
                [*pinned, "train", "--output", directory, *map(str, command)],
                env=os.environ | {"OMP_NUM_THREADS": str(len(cores))},
                stdout=subprocess.DEVNULL,
                check=True,
            )
    finally:
        free_cores.put(cores)


def read_final_metrics(directory: Path) -> dict[str, float]:
    """The last weights' metrics, so that no checkpoint is selected on the reported split."""
    rows = map(json.loads, (directory / "metrics.json").read_text().splitlines())
    return [row for row in rows if "bbox/AP" in row][-1]


def format_values(values: list[float]) -> str:
    each = ", ".join(f"{value:.1f}" for value in values)
    return f"{statistics.mean(values):.1f} ({each})" if len(values) > 1 else each


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--configs", nargs="+", default=["CenterNet2_S"])
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--cores", type=int, default=1, help="per run")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("output/finetune"))
    args = parser.parse_args()

    free_cores: queue.Queue[list[int]] = queue.Queue()
    cores = sorted(os.sched_getaffinity(0))
    if not 0 < args.cores <= len(cores):
        parser.error(f"--cores must be from 1 to {len(cores)}")
    for start in range(0, len(cores) - args.cores + 1, args.cores):
        free_cores.put(cores[start : start + args.cores])

    runs = {
        (data, config): [
            args.output / f"{data.name}-{config}-{args.minutes:g}min-{args.cores}core-{seed}"
            for seed in range(1, args.seeds + 1)
        ]
        for data, config in itertools.product(args.data, args.configs)
    }
    with ThreadPoolExecutor(free_cores.qsize()) as pool:
        futures = [
            pool.submit(
                train,
                [
                    data,
                    "--config",
                    config,
                    "--minutes",
                    args.minutes,
                    "--device",
                    "cpu",
                    "SEED",
                    seed,
                ],
                directory,
                free_cores,
            )
            for (data, config), directories in runs.items()
            for seed, directory in enumerate(directories, 1)
        ]
    for future in futures:
        future.result()

    rows = []
    for (data, config), directories in runs.items():
        results = list(map(read_final_metrics, directories))
        values = ([result[key] for result in results if key in result] for key in METRICS.values())
        iterations = ", ".join(str(result["iteration"]) for result in results)
        rows.append([data.name, config, iterations, *map(format_values, values)])
    print(tabulate(rows, ["Data", "Config", "Iterations", *METRICS], "github"))


if __name__ == "__main__":
    main()
