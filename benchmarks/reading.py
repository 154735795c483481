"""Time `check` on a COCO file with 12 boxes per image, excluding the decoding of the images."""

import json
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from tabulate import tabulate

import centernet2
from centernet2.data import image_cache
from centernet2.data.image_io import ImageInfo, ImageSize

SIZE = ImageSize(height=480, width=640)


def write_annotations(path: Path, image_count: int) -> None:
    rng = np.random.default_rng(0)
    boxes = rng.uniform([0, 0, 5, 5], [500, 350, 200, 200], (12 * image_count, 4)).round(2).tolist()
    content = {
        "categories": [{"id": key, "name": f"class {key}"} for key in range(80)],
        "images": [
            {"id": key, "file_name": f"{key}.jpg", "width": SIZE.width, "height": SIZE.height}
            for key in range(image_count)
        ],
        "annotations": [
            {"id": key, "image_id": key % image_count, "category_id": key % 80, "bbox": box}
            | {"area": box[2] * box[3], "iscrowd": 0}
            for key, box in enumerate(boxes)
        ],
    }
    path.write_text(json.dumps(content))


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        os.environ["CENTERNET2_CACHE"] = directory
        for image_count in (10_000, 100_000):
            write_annotations(path := Path(directory, "train.json"), image_count)
            with mock.patch.object(image_cache, "inspect_image", lambda path: ImageInfo(SIZE)):
                wall_start, cpu_start = time.perf_counter(), time.process_time()
                box_count = centernet2.check(path)["splits"]["train"]["boxes"]
            seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
            rows.append([image_count, box_count, *seconds])
    print(tabulate(rows, ["Images", "Boxes", "Seconds", "CPU seconds"], "github", ".1f", ","))


if __name__ == "__main__":
    main()
