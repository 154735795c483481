"""Time `centernet2 score` against the lvis package, from files to metrics, in one run.

The files are generated with LVIS v1's proportions: 1,203 classes on a long tail, 12 objects with
polygons and 10 negative classes per image, and 300 detections per image.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from hotcoco import mask as mask_utils
from tabulate import tabulate

NUM_CLASSES, HEIGHT, WIDTH = 1203, 480, 640
UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(24) / 24)
LVIS_PROGRAM = """
import json, sys, numpy
numpy.float = float
from lvis import LVISEval
evaluation = LVISEval(*sys.argv[1:])
evaluation.run()
print(json.dumps({sys.argv[3]: {"AP": 100 * evaluation.results["AP"]}}))
"""


def make_ellipse_polygon(box: np.ndarray) -> list[float]:
    x, y, width, height = box
    points = [x + width * (1 + UNIT_CIRCLE.real) / 2, y + height * (1 + UNIT_CIRCLE.imag) / 2]
    return np.transpose(points).round(2).flatten().tolist()


def write_files(directory: Path, num_images: int, task: str) -> None:
    rng = np.random.default_rng(0)
    probabilities = 1 / np.arange(20, NUM_CLASSES + 20)
    probabilities /= probabilities.sum()

    def sample_boxes(count: int) -> np.ndarray:
        sides = np.exp(rng.uniform(2, 5.7, (count, 1))) * rng.uniform(0.7, 1.3, (count, 2))
        return np.hstack([rng.uniform(0, [WIDTH, HEIGHT] - sides), sides])

    images, annotations = [], []
    with (directory / "results.json").open("w") as file:
        for image_id in range(1, num_images + 1):
            verified_classes = 1 + rng.choice(NUM_CLASSES, 14, replace=False, p=probabilities)
            labels, gt_boxes = rng.choice(verified_classes[:4], 12), sample_boxes(12)
            images.append(
                {"id": image_id, "height": HEIGHT, "width": WIDTH}
                | {"neg_category_ids": verified_classes[4:].tolist()}
                | {"not_exhaustive_category_ids": labels[: int(rng.random() < 0.3)].tolist()}
            )
            for label, box in zip(labels.tolist(), gt_boxes, strict=True):
                ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label}
                shape = {"bbox": box.round(2).tolist(), "area": round(np.pi / 4 * box[2] * box[3])}
                annotations.append(ids | shape | {"segmentation": [make_ellipse_polygon(box)]})

            # Three detections per object, then random ones, mostly of unverified classes.
            jittered = np.repeat(gt_boxes, 3, axis=0)
            jittered += np.tile(jittered[:, 2:], 2) * rng.normal(0, 0.06, jittered.shape)
            pred_boxes = np.vstack([jittered, sample_boxes(264)]).astype(np.float32)
            classes = np.concatenate(
                [labels.repeat(3), 1 + rng.choice(NUM_CLASSES, 264, p=probabilities)]
            )
            scores = (rng.random(300) ** np.repeat([1, 4], [36, 264])).astype(np.float32)
            entries = []
            for box, label, score in zip(
                pred_boxes, classes.tolist(), scores.tolist(), strict=True
            ):
                entry = {"image_id": image_id, "category_id": label, "score": score}
                if task == "bbox":
                    entry["bbox"] = box.tolist()
                else:
                    mask = mask_utils.fr_poly(make_ellipse_polygon(box), HEIGHT, WIDTH)
                    entry["segmentation"] = mask | {"counts": mask["counts"].decode()}
                entries.append(entry)
            file.write("[,"[image_id > 1] + json.dumps(entries)[1:-1])
        file.write("]")
    categories = [
        {"id": key + 1, "name": f"class {key}", "frequency": "fcr"[(key >= 405) + (key >= 866)]}
        for key in range(NUM_CLASSES)
    ]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "ground_truth.json").write_text(json.dumps(content))


def measure_process(command: list[str], directory: Path, task: str) -> tuple[float, float, float]:
    """Return the process's wall time in seconds, its peak memory in MiB, and its AP."""
    wrapper = [sys.executable, str(Path(__file__).resolve().with_name("peak_memory.py")), "peak"]
    started = time.perf_counter()
    output = subprocess.check_output([*wrapper, sys.executable, *command], cwd=directory)
    seconds = time.perf_counter() - started
    return seconds, float((directory / "peak").read_text()), json.loads(output)[task]["AP"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--task", choices=["bbox", "segm", "boundary"], default="bbox")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="skip the lvis package")
    args = parser.parse_args()
    files = ["ground_truth.json", "results.json"]
    commands = {"centernet2 score": ["-m", "centernet2", "score", *files, "--json"]}
    if args.task == "boundary":
        commands["centernet2 score"].append("--boundary")
    elif not args.alone:
        commands["lvis"] = ["-c", LVIS_PROGRAM, *files, args.task]

    with tempfile.TemporaryDirectory() as directory:
        write_files(Path(directory), args.images, args.task)
        rounds = [
            [measure_process(command, Path(directory), args.task) for command in commands.values()]
            for _ in range(args.rounds)
        ]
    rows = [
        [name, *map(statistics.median, zip(*measurements, strict=True))]
        for name, measurements in zip(commands, zip(*rounds, strict=True), strict=True)
    ]
    print(tabulate(rows, ["", "Seconds", "MiB", "AP"], "github", ["", ".2f", ".0f", ".9f"]))
    if len(rows) > 1:
        print(f"\nRatio: {rows[1][1] / rows[0][1]:.1f}x")


if __name__ == "__main__":
    main()
