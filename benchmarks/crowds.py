"""Time Double Anchor R-CNN against Faster R-CNN R50-FPN, its operators, and evaluation.

Both models get seeded weights, the same images at a short side of 800, and 1,000 proposals. They
run round-robin in separate processes, and the baseline's process never imports this package.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
from round_robin import (
    build_detectron2_predictor,
    parse_arguments,
    run_round_robin,
    time_two_stage_detector,
)
from tabulate import tabulate

DOUBLE_ANCHOR, BASELINE = "DoubleAnchor_R50_CrowdHuman", "Faster R-CNN R50-FPN, Detectron2"
LEVELS = ["res2", "res3", "res4", "res5"]
# Detectron2's Base-RCNN-FPN, for one class.
BASELINE_OVERRIDES = {
    "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
    "MODEL.RESNETS.OUT_FEATURES": LEVELS,
    "MODEL.FPN.IN_FEATURES": LEVELS,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[32], [64], [128], [256], [512]],
    "MODEL.RPN.IN_FEATURES": ["p2", "p3", "p4", "p5", "p6"],
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 1000,
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_HEADS.IN_FEATURES": ["p2", "p3", "p4", "p5"],
    "MODEL.ROI_HEADS.NUM_CLASSES": 1,
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.ROI_BOX_HEAD.NUM_FC": 2,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 7,
    "INPUT.MAX_SIZE_TEST": 1400,
}


def write_inputs(work_directory: Path) -> None:
    from fixtures import write_images, write_weights

    from centernet2 import model_zoo
    from centernet2.config import get_default_config, merge_overrides

    write_images(work_directory)
    baseline_cfg = get_default_config()
    merge_overrides(baseline_cfg, BASELINE_OVERRIDES, "the benchmark")
    configs = {BASELINE: baseline_cfg, DOUBLE_ANCHOR: model_zoo.get_config(DOUBLE_ANCHOR)}
    for name, cfg in configs.items():
        write_weights(cfg, work_directory)
        (work_directory / "weights.pth").rename(work_directory / f"{name}.pth")


def time_inference(work_directory: Path, name: str, device: str) -> dict[str, float]:
    weights = work_directory / f"{name}.pth"
    if name == BASELINE:
        return time_two_stage_detector(
            build_detectron2_predictor(BASELINE_OVERRIDES, weights, device), work_directory
        )
    from centernet2 import Detector

    return time_two_stage_detector(
        Detector.load(weights, DOUBLE_ANCHOR, device=device), work_directory
    )


def time_operations() -> list[list[object]]:
    """Time Joint NMS and crossover on 2,000 overlapping pairs, and on 2,000 sparse ones."""
    import torch

    from centernet2.ops.joint_nms import apply_crossover, joint_nms

    torch.manual_seed(0)
    rows = []
    for label, extent in (("overlapping", 600), ("sparse", 60_000)):
        starts, scores = extent * torch.rand(3, 2000, 2), torch.rand(2000)
        bodies, heads, candidates = torch.cat(
            [starts, starts + 40 + 60 * torch.rand(3, 2000, 2)], 2
        )
        calls = {
            "Joint NMS": (joint_nms, [bodies, heads], scores, scores.long(), [0.5, 0.5]),
            "Crossover": (apply_crossover, bodies, candidates, 0.5),
        }
        for name, call in calls.items():
            seconds = timeit.repeat(lambda call=call: call[0](*call[1:]), number=1, repeat=9)
            rows.append([f"{name}, {label}", 1000 * statistics.median(seconds)])
    return rows


def time_evaluation(work_directory: Path) -> float:
    """Time `centernet2 score` on bodies and heads, at the size of CrowdHuman's validation set."""
    rng = np.random.default_rng(0)
    with (
        (work_directory / "gt.odgt").open("w") as gt_file,
        (work_directory / "results.odgt").open("w") as results,
    ):
        for key in map(str, range(4370)):
            boxes = rng.uniform([0, 0, 40, 100], [1200, 500, 150, 400], (26, 4))
            detections = boxes[rng.integers(26, size=100)] + rng.normal(0, 10, (100, 4))
            bodies, heads, pred_bodies, pred_heads = (
                (xywh * scale).round(1).tolist()
                for xywh in (boxes, detections)
                for scale in (1, [1, 1, 0.5, 0.2])
            )
            people = [
                {"tag": "person" if index < 23 else "mask", "fbox": body, "hbox": head}
                for index, (body, head) in enumerate(zip(bodies, heads, strict=True))
            ]
            entries = [
                {"box": body, "hbox": head, "score": rng.uniform()}
                for body, head in zip(pred_bodies, pred_heads, strict=True)
            ]
            print(json.dumps({"ID": key, "gtboxes": people}), file=gt_file)
            line = {"ID": key, "width": 1280, "height": 720, "dtboxes": entries}
            print(json.dumps(line), file=results)
    started = time.perf_counter()
    command = [sys.executable, "-m", "centernet2", "score", "gt.odgt", "results.odgt"]
    subprocess.run(command, cwd=work_directory, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    args = parse_arguments(__doc__, time_inference)
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory))
        timings = run_round_robin(args, Path(directory), [BASELINE, DOUBLE_ANCHOR])
        rows = [
            [
                f"{name}, {rounds[0]['proposals']} proposals",
                statistics.median(result["ms"] for result in rounds),
            ]
            for name, rounds in timings.items()
        ]
        rows += [*time_operations(), ["centernet2 score", 1000 * time_evaluation(Path(directory))]]
    print(tabulate(rows, ["", "ms"], "github", ".0f"))


if __name__ == "__main__":
    main()
