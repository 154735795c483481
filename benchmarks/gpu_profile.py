"""Profile the CUDA graph path by kernel, and measure what each GPU-only code path gains.

    python benchmarks/gpu_profile.py [--jobs kernels ablations]

Models have seeded weights. Training takes one pinned batch repeatedly, so no loader is involved.
An ablation that brings back a host-device sync also prevents capture, which is logged: compare it
with the "CUDA graphs" row.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from fixtures import write_images, write_weights
from tabulate import tabulate

from centernet2 import Detector, model_zoo
from centernet2.engine.optimizer import build_optimizer
from centernet2.engine.train_step import TrainStep
from centernet2.inference.backends.cuda_graphs import CudaGraphCache
from centernet2.modeling import build_detector
from centernet2.utils.logging import log_to_console

MAIN_CONFIG = "CenterNet2_R50_1x"
# The config, whether it trains, and the batch size.
PROFILED = [
    (MAIN_CONFIG, False, 1),
    (MAIN_CONFIG, False, 8),
    (MAIN_CONFIG, True, 2),
    (MAIN_CONFIG, True, 16),
    ("CenterNet2_M", True, 8),
]
# By workload, the predicates that select a GPU-only path. Each is made to return False in turn.
_KERNELS = [
    "ops.kernels.cudnn.can_use_fused_conv",
    "modeling.layers.group_norm.can_use_triton",
    "modeling.optimized.pooler.can_use_triton",
    "ops.nms_ops.can_use_triton",
    "modeling.layers.folding.should_avoid_host_sync",
]
ABLATED = {
    (MAIN_CONFIG, False, 1): _KERNELS,
    (MAIN_CONFIG, True, 2): [
        *_KERNELS,
        "ops.heatmaps.can_use_triton",
        "modeling.matching.should_avoid_host_sync",
        "modeling.two_stage.roi_labeling.should_avoid_host_sync",
        "modeling.class_losses.base.should_avoid_host_sync",
        "engine.train_step.should_avoid_host_sync",
    ],
    ("RFCN_R18_small", True, 2): [
        "modeling.two_stage.rpn.should_avoid_host_sync",
        "modeling.rfcn.pooling.should_avoid_host_sync",
    ],
}


def make_training_batch(size: int, shape: tuple[int, int], device: str) -> list[dict[str, Any]]:
    batch = []
    for _ in range(size):
        extent = torch.tensor(shape[::-1])
        corners = torch.rand(7, 2) * extent * 0.6
        boxes = Boxes(torch.cat([corners, corners + (0.05 + torch.rand(7, 2) / 3) * extent], 1))
        image = torch.randint(256, (3, *shape), dtype=torch.uint8, pin_memory=device != "cpu")
        instances = Instances(shape, gt_boxes=boxes, gt_classes=torch.arange(7) % 3)
        batch.append({"image": image, "instances": instances})
    return batch


def build_workload(
    config: str, trains: bool, batch_size: int, directory: Path, device: str
) -> Callable[[], object]:
    """One training step, or one batch from decoded images to detections."""
    side = 64 if device == "cpu" else 800
    opts = ["MODEL.DEVICE", device, "INPUT.MIN_SIZE_TEST", side, "MODEL.TIMM.PRETRAINED", False]
    opts += ["SOLVER.BASE_LR", 1e-6, "SOLVER.CUDA_GRAPHS", True, "TEST.CUDA_GRAPHS", None]
    opts += ["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 8] * (device == "cpu")
    if not trains:
        detector = Detector.load(directory / "weights.pth", config, opts)
        images = [torch.randint(256, (480, 640, 3), dtype=torch.uint8).numpy()] * batch_size
        return lambda: list(detector.detect_all(images, batch_size=batch_size))
    cfg = model_zoo.get_config(config, opts)
    model = build_detector(cfg)
    if config == MAIN_CONFIG:
        model.load_state_dict(torch.load(directory / "weights.pth")["model"])
    shape = (side, side * 4 // 3) if config == MAIN_CONFIG else (side, side)
    batches = itertools.repeat(make_training_batch(batch_size, shape, device))
    return TrainStep(cfg, model, batches, build_optimizer(cfg, model)).run_step


def measure_ms(workload: Callable[[], object], device: str) -> float:
    """The median of three rounds, after a round that warms up and captures."""
    times, count = [], 1 if device == "cpu" else 5
    for _ in range(2 if device == "cpu" else 4):
        started = time.perf_counter()
        for _ in range(count):
            workload()
        torch.get_device_module(device).synchronize()
        times.append(1000 * (time.perf_counter() - started) / count)
    return statistics.median(times[1:])


def describe(config: str, trains: bool, batch_size: int) -> str:
    return f"{config}, {'training' if trains else 'inference'} at batch {batch_size}"


def print_kernels(directory: Path, device: str, row_count: int) -> None:
    for case in PROFILED:
        workload = build_workload(*case, directory, device)
        wall_ms = measure_ms(workload, device)
        with torch.profiler.profile() as profile:
            workload()
            torch.get_device_module(device).synchronize()
        times: Counter[str] = Counter()
        calls: Counter[str] = Counter()
        for event in profile.events():
            if event.device_type.name.lower() == device and not event.is_user_annotation:
                times[event.name] += event.device_time + event.self_cpu_time_total
                calls[event.name] += 1
        print(
            f"{describe(*case)}: {wall_ms:.1f} ms; "
            f"{calls.total()} kernels take {times.total() / 1000:.1f} ms"
        )
        rows = [(us / 1000, calls[name], name[:170]) for name, us in times.most_common(row_count)]
        print(tabulate(rows, ["ms", "calls", "kernel"], "plain", floatfmt=".2f"), "\n", flush=True)


def print_ablations(directory: Path, device: str) -> None:
    for case, predicates in ABLATED.items():
        default_ms = measure_ms(build_workload(*case, directory, device), device)
        print(f"{describe(*case)}: {default_ms:.1f} ms. Without:")
        patches = {name: mock.patch(f"centernet2.{name}", lambda *_: False) for name in predicates}
        patches["CUDA graphs"] = mock.patch.object(
            CudaGraphCache, "run", lambda _, call, x: call(x)
        )
        for name, patch in patches.items():
            with patch:
                ms = measure_ms(build_workload(*case, directory, device), device)
            print(f"  {name:55} {ms:7.1f} ms {ms / default_ms - 1:+7.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--jobs", nargs="+", choices=["kernels", "ablations"], default=["kernels"])
    parser.add_argument("--rows", type=int, default=25, help="kernels to list per workload")
    parser.add_argument("--device", default="cuda", help="cpu rehearses on tiny inputs")
    args = parser.parse_args()
    log_to_console()
    with tempfile.TemporaryDirectory() as name, EventStorage():
        write_images(directory := Path(name))
        write_weights(model_zoo.get_config(MAIN_CONFIG), directory)
        if "kernels" in args.jobs:
            print_kernels(directory, args.device, args.rows)
        if "ablations" in args.jobs:
            print_ablations(directory, args.device)


if __name__ == "__main__":
    main()
