"""Time R-FCN against Detectron2's Faster R-CNN R101-C4, and at 20 against 1,203 classes.

Every model gets seeded weights, 600x1000 images and 300 proposals. They run round-robin in
separate processes, and the baseline's process never imports this package.
"""

import json
import statistics
import tempfile
from pathlib import Path

from round_robin import (
    build_detectron2_predictor,
    parse_arguments,
    run_round_robin,
    time_two_stage_detector,
)
from tabulate import tabulate

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
BASELINE_OVERRIDES = {
    "MODEL.RESNETS.DEPTH": 101,
    "MODEL.ROI_HEADS.NUM_CLASSES": 20,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 300,
    "INPUT.MIN_SIZE_TEST": 600,
    "INPUT.MAX_SIZE_TEST": 1000,
}
NUM_CLASSES_BY_MODEL = {
    "Faster R-CNN R101-C4, Detectron2": None,
    "RFCN_R101_VOC": 20,
    "RFCN_R101_VOC, 1,203 classes": 1203,
}


def write_inputs(work_directory: Path) -> None:
    from fixtures import write_images, write_weights
    from PIL import Image

    from centernet2 import model_zoo
    from centernet2.config import get_default_config, merge_overrides

    write_images(work_directory)
    for path in (work_directory / "images").iterdir():
        Image.open(path).resize((1000, 600)).save(path)
    baseline_cfg = get_default_config()
    merge_overrides(baseline_cfg, BASELINE_OVERRIDES, "the benchmark")
    for num_classes in NUM_CLASSES_BY_MODEL.values():
        opts = ["MODEL.ROI_HEADS.NUM_CLASSES", num_classes]
        write_weights(
            model_zoo.get_config("RFCN_R101_VOC", opts) if num_classes else baseline_cfg,
            work_directory,
        )
        (work_directory / "weights.pth").rename(work_directory / f"{num_classes}.pth")


def time_inference(work_directory: Path, name: str, device: str) -> dict[str, float]:
    num_classes = NUM_CLASSES_BY_MODEL[name]
    weights = work_directory / f"{num_classes}.pth"
    if not num_classes:
        return time_two_stage_detector(
            build_detectron2_predictor(BASELINE_OVERRIDES, weights, device), work_directory
        )
    from centernet2 import Detector

    opts = ["MODEL.ROI_HEADS.NUM_CLASSES", num_classes]
    return time_two_stage_detector(
        Detector.load(weights, "RFCN_R101_VOC", opts, device), work_directory
    )


def time_training(work_directory: Path, device: str) -> dict[str, float]:
    """Time `train_net.py` at a batch size of 2, on 600x1000 images with 1,203 classes."""
    from compare import run_python

    content = json.loads((work_directory / "scenes/train/_annotations.coco.json").read_text())
    content["categories"] = [{"id": key, "name": str(key)} for key in range(1, 1204)]
    content["images"] = [{"id": key, "file_name": f"images/{key:04d}.jpg"} for key in range(4)]
    content["annotations"] = [
        {"image_id": item["image_id"], "category_id": item["category_id"]}
        | {"bbox": [side * 4.5 for side in item["bbox"]]}
        for item in content["annotations"]
        if item["image_id"] < 4
    ]
    (work_directory / "annotations.json").write_text(json.dumps(content))
    overrides = {"MODEL.WEIGHTS": "1203.pth", "MODEL.DEVICE": device, "OUTPUT_DIR": "run"}
    overrides |= {"SOLVER.IMS_PER_BATCH": 2, "SOLVER.MAX_ITER": 4, "TEST.EVALUATIONS": 1}
    command = [
        BENCHMARK_DIRECTORY.parent / "train_net.py",
        "--config-file",
        "RFCN_R101_VOC",
        "--data",
        "annotations.json",
    ]
    peak_memory = run_python(
        [*command, *(item for pair in overrides.items() for item in pair)], work_directory
    )
    steps = [
        json.loads(line) for line in (work_directory / "run/metrics.json").read_text().splitlines()
    ]
    return {"ms": 1000 * next(step["time"] for step in steps if "time" in step), "MiB": peak_memory}


def main() -> None:
    args = parse_arguments(__doc__, time_inference)
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory))
        results = run_round_robin(args, Path(directory), NUM_CLASSES_BY_MODEL)
        times = {
            name: statistics.median(result["ms"] for result in rounds)
            for name, rounds in results.items()
        }
        rows = [
            [name, results[name][0]["proposals"], ms, f"{ms / times['RFCN_R101_VOC']:.2f}x"]
            for name, ms in times.items()
        ]
        print(tabulate(rows, ["", "Proposals", "ms", "Time"], "github", ".0f"), flush=True)
        training = time_training(Path(directory), args.device)
        print("\nA training step at 1,203 classes: {ms:.0f} ms, {MiB:.0f} MiB".format(**training))


if __name__ == "__main__":
    main()
