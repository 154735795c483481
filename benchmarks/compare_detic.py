"""Compare this package with Detic's own code, on a CPU.

    python benchmarks/compare_detic.py --detic PATH_TO_Detic --centernet PATH_TO_CenterNet2
    python benchmarks/compare_detic.py --detic PATH_TO_Detic --parity

Both get Detic's YAML file, seeded weights and the same images, in separate processes that alternate
image by image. A call includes resizing to 800 pixels, and pasting the 300 masks. `--parity`
instead checks the recorded detections from both sets of YAML files, through both entry points.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import cv2
import torch
from compare import BENCHMARK_DIRECTORY, ENVIRONMENT, IMPLEMENTATIONS, get_script_command
from detectron2.modeling import build_model
from tabulate import tabulate

from centernet2 import Detector, model_zoo

sys.path.insert(0, str(BENCHMARK_DIRECTORY.parent / "tests/support"))
from official import REFERENCE_DIRECTORY, assert_matches, load_reference, make_seeded_weights

REFERENCE_NAMES = {
    "R18": "Detic_LCOCOI21k_CLIP_R18_640b32_4x_ft4x_max-size",
    "R50": "Detic_LI_CLIP_R5021k_640b64_4x_ft4x_max-size",
    "ConvNeXt-T": "Detic_LCOCOI21k_CLIP_CXT21k_640b32_4x_ft4x_max-size",
    "Swin-B": "Detic_LCOCOI21k_CLIP_SwinB_896b32_4x_ft4x_max-size",
}
CONFIG_NAMES = REFERENCE_NAMES | {"R50": "Detic_LCOCOI21k_CLIP_R5021k_640b32_4x_ft4x_max-size"}
CLASS_COUNTS = (22047, 1203)
SCENE_PATH = REFERENCE_DIRECTORY / "scene.png"


def check_parity(backbone: str, detic_directory: Path, weights_path: Path) -> None:
    """Raise `AssertionError` unless the boxes, scores, classes and mask means match Detic's."""
    name, image = REFERENCE_NAMES[backbone], cv2.imread(str(SCENE_PATH))
    expected = load_reference(name)["expected"]["detections"]
    torch.save({"model": make_seeded_weights(name)}, weights_path)
    # The reference's input was neither resized nor converted to RGB.
    opts = ["INPUT.MIN_SIZE_TEST", 0, "INPUT.FORMAT", "BGR", "MODEL.DEVICE", "cpu"]
    for config in (detic_directory / "configs" / f"{name}.yaml", name):
        model = build_model(model_zoo.get_config(config, opts)).eval()
        model.load_state_dict(make_seeded_weights(name))
        with torch.no_grad():
            inputs = [{"image": torch.tensor(image).permute(2, 0, 1)}]
            (raw,) = model.inference(inputs, do_postprocess=False)
        detected = Detector.load(weights_path, config, opts).detect(image)
        for instances, masks in ((raw, raw.pred_masks), (detected, detected.box_masks)):
            boxes, classes = instances.pred_boxes.tensor, instances.pred_classes
            assert_matches(expected, boxes, instances.scores, classes)
            mask_means = masks.flatten(1).mean(1)
            assert_matches(
                expected | {"scores": expected["mask_means"]}, boxes, mask_means, classes
            )
        print(f"{config}: build_model and Detector match.")


def write_weights(backbone: str, path: Path) -> None:
    """Write the seeded weights, with one classifier of 22,047 classes for all stages."""
    weights = make_seeded_weights(REFERENCE_NAMES[backbone])
    embeddings = torch.randn(512, CLASS_COUNTS[0], generator=torch.Generator().manual_seed(0))
    classifier = torch.nn.functional.normalize(0.04 * embeddings - 0.0155, dim=0)
    classifier = torch.nn.functional.pad(classifier, (0, 1))
    # Detic would load the zeros that replace its position indices.
    weights = {
        key: classifier if key.endswith("zs_weight") else tensor
        for key, tensor in weights.items()
        if not key.endswith(("freq_weight", "relative_position_index"))
    }
    torch.save({"model": weights}, path)


def measure_latencies(backbone: str, args: argparse.Namespace, weights_path: Path) -> list[list]:
    """Return a table row per class count. The first image of the first count is a warmup."""
    write_weights(backbone, weights_path)
    config_path = args.detic / "configs" / f"{CONFIG_NAMES[backbone]}.yaml"
    with ExitStack() as stack:
        workers = {}
        for name in IMPLEMENTATIONS:
            script = get_script_command(name, BENCHMARK_DIRECTORY / "detic_worker.py")
            command = [sys.executable, *script, name, config_path, weights_path]
            workers[name] = stack.enter_context(
                subprocess.Popen(
                    [*command, args.detic, args.centernet],
                    env=ENVIRONMENT,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )

        def run_image(name: str, class_count: int, path: Path) -> dict:
            print(json.dumps([class_count, str(path)]), file=workers[name].stdin, flush=True)
            return json.loads(workers[name].stdout.readline())

        for name in IMPLEMENTATIONS:
            run_image(name, CLASS_COUNTS[0], args.images[0])
        results = {key: [] for key in itertools.product(CLASS_COUNTS, IMPLEMENTATIONS)}
        for class_count, path, name in itertools.product(
            CLASS_COUNTS, args.images, IMPLEMENTATIONS
        ):
            results[class_count, name].append(run_image(name, class_count, path))
    rows = []
    for class_count in CLASS_COUNTS:
        official, ours = (results[class_count, name] for name in IMPLEMENTATIONS)
        for expected, actual in zip(official, ours, strict=True):
            assert abs(expected["score_sum"] / actual["score_sum"] - 1) < 0.01, (expected, actual)
        seconds = [statistics.mean(row[args.clock] for row in items) for items in (official, ours)]
        box_count = statistics.mean(row["distinct_boxes"] for row in ours)
        rows.append([backbone, class_count, *seconds, seconds[0] / seconds[1], round(box_count)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--detic", type=Path, required=True, help="facebookresearch/Detic")
    parser.add_argument("--centernet", type=Path, help="xingyizhou/CenterNet2, which Detic imports")
    parser.add_argument("--parity", action="store_true")
    parser.add_argument("--backbones", nargs="+", choices=CONFIG_NAMES, default=list(CONFIG_NAMES))
    parser.add_argument("--images", nargs="+", type=Path, default=[SCENE_PATH] * 3)
    parser.add_argument("--clock", choices=("wall", "cpu"), default="wall")
    args = parser.parse_args()
    if not (args.parity or args.centernet):
        parser.error("--centernet is required without --parity")
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for backbone in args.backbones:
            if args.parity:
                check_parity(backbone, args.detic, Path(directory, "weights.pth"))
            else:
                rows += measure_latencies(backbone, args, Path(directory, "weights.pth"))
    if rows:
        headers = ["Backbone", "Classes", "Detic (s)", "Ours (s)", "Speedup", "Distinct boxes"]
        print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
