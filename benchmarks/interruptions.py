"""Kill commands at random moments and resume them, then start many at once in one directory.

Every resumed or concurrent command must leave exactly the files of an uninterrupted one. Commands
are forked from this process, which has imported everything, so that kills land in their work.
"""

import argparse
import importlib
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import cv2
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from fake_detector import read_tree, write_video

from centernet2.cli import main as run_cli

_PRELOADED = ("centernet2.exports.trace", "onnxruntime", "timm", "torch._dynamo", "trackers")


def start_command(arguments: list[str]) -> int:
    """Fork a process that runs the command line `arguments`, and return its id."""
    if process_id := os.fork():
        return process_id
    status = 1
    try:
        os.dup2(log := os.open("../log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        os.dup2(log, 2)
        run_cli(arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def wait_for_success(process_id: int) -> None:
    if os.waitpid(process_id, 0)[1]:
        sys.exit(Path("../log.txt").read_text()[-3000:])


def clear_directory() -> None:
    for path in Path().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def count_finished_records() -> int:
    """Count the cached results, and check that `predictions.json` is valid if it exists."""
    if (path := Path("out/predictions.json")).exists():
        json.loads(path.read_text())
    return sum(path.read_bytes().count(b"\n") for path in Path().glob("out/*.progress/*.jsonl"))


def check_kills(name: str, arguments: list[str], kill_count: int) -> int:
    """Print the outcomes of `kill_count` kills, and return the number of failures."""
    start_time = time.monotonic()
    wait_for_success(start_command(arguments))
    seconds, expected, outcomes = time.monotonic() - start_time, read_tree(Path()), Counter[str]()
    resume_flag = ["--resume"] if arguments[0] in ("predict", "eval") else []
    while outcomes["killed"] < kill_count:
        clear_directory()
        # Sometimes the resumed command is killed too.
        for attempt in range(min(random.choice([1, 2]), kill_count - outcomes["killed"])):
            process_id = start_command(arguments + resume_flag * attempt)
            time.sleep(random.uniform(0, seconds))
            os.kill(process_id, signal.SIGKILL)
            if os.waitpid(process_id, 0)[1] != signal.SIGKILL:
                seconds *= 0.9
                break
            outcomes["killed"] += 1
            outcomes["with cached results"] += count_finished_records() > 0
        wait_for_success(start_command(arguments + resume_flag))
        actual = read_tree(Path())
        if names := [key for key in actual | expected if actual.get(key) != expected.get(key)]:
            outcomes["failed"] += 1
            print(f"{name}: these files differ: {names}")
    clear_directory()
    print(f"{name}: {dict(outcomes)}, {outcomes['failed']} failed", flush=True)
    return outcomes["failed"]


def check_concurrency(model: str, images: list[Path], command_count: int) -> int:
    """Start `predict` commands with distinct thresholds together, and return the failure count."""
    commands = [
        ["predict", model, *map(str, images), "--threshold", str(0.1 + index / 100)]
        for index in range(command_count)
    ]
    for process_id in list(map(start_command, commands)):
        wait_for_success(process_id)
    actual = list(map(read_tree, Path().iterdir()))
    failure_count = abs(len(actual) - command_count)
    for command in commands:
        clear_directory()
        wait_for_success(start_command(command))
        failure_count += actual.count(read_tree(Path("predictions"))) != 1
    print(f"{command_count} commands at once: {len(actual)} directories, {failure_count} failed")
    return failure_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=os.path.abspath, help="a small trained model")
    parser.add_argument("data", type=os.path.abspath, help="its dataset, with PNG images")
    parser.add_argument("--kills", type=int, default=10, help="per command")
    parser.add_argument("--only", nargs="+", help="the names of the checks to run")
    args = parser.parse_args()
    for name in _PRELOADED:
        importlib.import_module(name)
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    images = sorted(Path(args.data).rglob("*.png"))
    with tempfile.TemporaryDirectory() as root:
        os.environ["CENTERNET2_CACHE"] = f"{root}/cache"
        frames = [cv2.resize(cv2.imread(str(path)), (160, 128)) for path in images[:10]]
        video = write_video(Path(root, "clip.mp4"), frames * 4, "libx264")
        os.mkdir(f"{root}/work")
        os.chdir(f"{root}/work")
        commands = {
            "images": ["predict", args.model, args.data, "--labels"],
            "video": ["predict", args.model, str(video), "--track", "--label-format", "coco"],
            "eval": ["eval", args.model, args.data, "--split", "train"],
            "convert": ["convert", args.data],
            "export": ["export", args.model],
        }
        selected = args.only or [*commands, "concurrency"]
        failure_count = sum(
            check_kills(name, [*command, "--output", "out"], args.kills)
            for name, command in commands.items()
            if name in selected
        )
        if "concurrency" in selected:
            failure_count += check_concurrency(args.model, images[:3], 20)
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    main()
