"""Everything to run on a GPU, in under ten minutes: `make test-gpu ARGS="..."`.

Each stage writes its log to the output directory as it runs, and a failure does not stop the rest.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The seconds after which each stage is stopped.
TIMEOUTS = {"tests": 130, "training": 170, "benchmark": 230, "profile": 60}
REHEARSAL_TIMEOUT = 1800
REHEARSAL_OPTS = [
    *("--config", "CenterNet2_M", "INPUT.TRAIN_SIZE", 64, "SOLVER.IMS_PER_BATCH", 2),
    *("MODEL.VIT.OUT_CHANNELS", 64, "MODEL.ROI_BOX_HEAD.FC_DIM", 32),
]

Command = list[object]


def build_stages(args: argparse.Namespace, scratch: Path) -> dict[str, list[Command] | str]:
    """Each stage's arguments to Python, or the reason to skip it."""
    device, is_rehearsal = ["--device", args.device], args.device == "cpu"
    tests = ["tests/gpu", "tests/ops/test_triton_kernels.py", "tests/inference/test_batching.py"]
    workers = ["-n", min(os.cpu_count() or 1, 12), "--dist", "worksteal"]
    run, cli = scratch / "run", ["-m", "centernet2"]
    opts = ["SOLVER.MAX_ITER", 4 if is_rehearsal else 200, "TEST.EVALUATIONS", 1]
    opts += REHEARSAL_OPTS * is_rehearsal
    train = [*cli, "train", args.data, "--output", run, *device]
    return {
        "tests": [["-m", "pytest", "-q", "--tb=short", *workers, *tests]],
        "training": [
            [*train, *opts, "SOLVER.TRAIN_ITER", 2 if is_rehearsal else 100],
            [*train, "--resume", "SOLVER.TRAIN_ITER", -1, "SOLVER.CUDA_GRAPHS", True],
            [*cli, "eval", run, args.data, *device, "TEST.CUDA_GRAPHS", None],
            [*cli, "predict", run, ROOT / "docs/demo.jpg", "--output", scratch / "found", *device],
            [*cli, "export", run, "--output", scratch / "model.onnx"],
        ]
        if args.data
        else "it needs --data",
        "benchmark": [["benchmarks/gpu.py", "--reference", args.reference, *device]]
        if args.reference
        else "it needs --reference",
        "profile": [["benchmarks/gpu_profile.py", *device]],
    }


def run_stage(commands: list[Command], log_path: Path, timeout: float) -> str:
    """Run all `commands` within `timeout` seconds, and return "passed", "failed" or "timed out"."""
    deadline, status = time.monotonic() + timeout, "passed"
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    with log_path.open("w") as log:
        for command in commands:
            print("$ python", *command, file=log, flush=True)
            # Parallel test workers would oversubscribe the cores.
            threads = {"OMP_NUM_THREADS": "1"} if "pytest" in command else {}
            process = subprocess.Popen(
                [sys.executable, *map(str, command)],
                cwd=ROOT,
                env=environment | threads,
                stdout=log,
                stderr=log,
                process_group=0,
            )
            try:
                status = "failed" if process.wait(deadline - time.monotonic()) else status
            except subprocess.TimeoutExpired:
                return "timed out"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return status


def main() -> None:
    def resolve_path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--reference", type=resolve_path, help="a checkout of xingyizhou/CenterNet2"
    )
    parser.add_argument("--data", type=resolve_path, help="a dataset of real images to train on")
    parser.add_argument("--output", type=resolve_path, default="output/gpu", help="for the logs")
    parser.add_argument("--stages", nargs="+", choices=TIMEOUTS, default=list(TIMEOUTS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    args = parser.parse_args()
    has_gpu = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if args.device == "cuda" and subprocess.run(has_gpu, check=False).returncode:
        sys.exit("PyTorch finds no NVIDIA GPU. Give --device cpu to rehearse without one.")
    args.output.mkdir(parents=True, exist_ok=True)
    statuses = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        (args.output / "summary.txt").open("w") as summary,
    ):
        stages = build_stages(args, Path(scratch))
        for name in args.stages:
            started, commands = time.monotonic(), stages[name]
            if isinstance(commands, str):
                statuses.append(f"skipped, as {commands},")
            else:
                timeout = REHEARSAL_TIMEOUT if args.device == "cpu" else TIMEOUTS[name]
                statuses.append(run_stage(commands, args.output / f"{name}.log", timeout))
            for stream in (sys.stdout, summary):
                line = f"{name}: {statuses[-1]} after {time.monotonic() - started:.0f} s"
                print(line, file=stream, flush=True)
    sys.exit(bool({"failed", "timed out"} & set(statuses)))


if __name__ == "__main__":
    main()
