"""Train and predict with the default commands on 4000x3000 images with 12-pixel objects.

    python benchmarks/tiny_objects.py [--output DIR] [ARGUMENTS OF `centernet2 train` ...]

The AP50 is that of `predictions.json` on test images, so at the model's confidence thresholds.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

WIDTH, HEIGHT, OBJECT_SIZE = 4000, 3000, 12
CLASS_NAMES = ("disk", "square", "cross")


def render_object(label: int) -> np.ndarray:
    """Return the boolean mask [12, 12] of a class's shape."""
    y, x = abs(np.indices((OBJECT_SIZE, OBJECT_SIZE)) - (OBJECT_SIZE - 1) / 2)
    radius = OBJECT_SIZE / 2
    return [np.hypot(x, y) < radius, np.maximum(x, y) < radius, np.minimum(x, y) < 2][label]


def render_image(
    generator: np.random.Generator, object_count: int, class_count: int
) -> tuple[np.ndarray, list[tuple[int, int, int]]]:
    """Return a BGR image and each object's (label, left, top). Color does not tell the class."""
    image = np.full((HEIGHT, WIDTH, 3), 40, np.uint8)
    for period, amplitude in ((500, 60), (40, 30), (2, 20)):
        noise = generator.integers(amplitude, size=(HEIGHT // period, WIDTH // period, 3))
        image += cv2.resize(noise.astype(np.uint8), (WIDTH, HEIGHT))

    def sample_color() -> list[int]:
        return generator.integers(170, 256, 3).tolist()

    # Lines in the objects' colors, so that brightness alone does not find them.
    for start in generator.integers((WIDTH, HEIGHT), size=(150, 2)):
        end = start + generator.integers(-300, 300, 2)
        cv2.line(image, start.tolist(), end.tolist(), sample_color(), 2, cv2.LINE_AA)
    objects = []
    for _ in range(object_count):
        label = int(generator.integers(class_count))
        left, top = generator.integers((WIDTH - OBJECT_SIZE, HEIGHT - OBJECT_SIZE)).tolist()
        window = image[top : top + OBJECT_SIZE, left : left + OBJECT_SIZE]
        window[render_object(label)] = sample_color()
        objects.append((label, left, top))
    return image, objects


def write_split(
    directory: Path, image_count: int, object_count: int, class_count: int, seed: int
) -> None:
    """Write JPEG images and their `_annotations.coco.json` to `directory`."""
    directory.mkdir(parents=True)
    generator, images, annotations = np.random.default_rng(seed), [], []
    for index in range(image_count):
        image, objects = render_image(generator, object_count, class_count)
        cv2.imwrite(str(directory / f"{index}.jpg"), image)
        images.append({"id": index, "file_name": f"{index}.jpg", "width": WIDTH, "height": HEIGHT})
        annotations += [
            {
                "id": index * object_count + number,
                "image_id": index,
                "category_id": label + 1,
                "bbox": [left, top, OBJECT_SIZE, OBJECT_SIZE],
                "area": OBJECT_SIZE**2,
                "iscrowd": 0,
            }
            for number, (label, left, top) in enumerate(objects, 1)
        ]
    categories = [
        {"id": key, "name": name} for key, name in enumerate(CLASS_NAMES[:class_count], 1)
    ]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (directory / "_annotations.coco.json").write_text(json.dumps(content))


def run_command(*arguments: object) -> None:
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "centernet2", *map(str, arguments)], check=True)
    print(f"`{arguments[0]}` took {time.monotonic() - started:.0f} s.", flush=True)


def compute_ap50(annotation_path: Path, predictions_path: Path) -> float:
    """Score `predictions.json` with pycocotools, in percent."""
    results = [
        {
            "image_id": int(Path(entry["file"]).stem),
            "category_id": entry["category_id"],
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": entry["score"],
        }
        for entry in json.loads(predictions_path.read_text())
        for x1, y1, x2, y2 in [entry["box"]]
    ]
    if not results:
        return 0.0
    ground_truth = COCO(str(annotation_path))
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--output", type=Path, help="a new directory that keeps the data and run")
    parser.add_argument("--images", type=int, nargs=3, default=(8, 1, 2), help="train, val, test")
    parser.add_argument("--objects", type=int, default=60, help="per image")
    parser.add_argument("--classes", type=int, choices=(1, 2, 3), default=3, help="shapes")
    args, train_arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = args.output or Path(temporary_directory)
        for seed, name in enumerate(("data/train", "data/valid", "test")):
            write_split(root / name, args.images[seed], args.objects, args.classes, seed)
        run_command("train", root / "data", "--output", root / "run", *train_arguments)
        run_command("predict", root / "run", root / "test", "--output", root / "predictions")
        ap50 = compute_ap50(
            root / "test/_annotations.coco.json", root / "predictions/predictions.json"
        )
    print(f"Test AP50: {ap50:.1f}")
    sys.exit(ap50 < 80)


if __name__ == "__main__":
    main()
