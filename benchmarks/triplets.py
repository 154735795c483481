"""Time `Triplets_HG52` through `Detector` against the same network in eager PyTorch.

Both get seeded weights, and each image with its horizontal flip. The baseline runs only the
network, without decoding. They run round-robin in separate processes.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from round_robin import parse_arguments, run_round_robin
from tabulate import tabulate

REFERENCE_PATH = Path(__file__).resolve().parents[1] / "tests/reference/CenterNet-52.json"
NUM_IMAGES = 4


def write_inputs(work_directory: Path) -> None:
    from fixtures import write_images, write_recorded_weights

    write_images(work_directory)
    write_recorded_weights(REFERENCE_PATH.stem, work_directory / "weights.pkl")


def build_baseline(work_directory: Path, device: str):
    import torch
    from eager_triplets import EagerTripletModel

    model = EagerTripletModel(torch.load(work_directory / "weights.pkl", map_location=device))
    hyperparameters = json.loads(REFERENCE_PATH.read_text())["settings"]

    @torch.no_grad()
    def run_image(image: np.ndarray) -> dict[str, float]:
        padding = [((n | 127) // 2 - n // 2, (n | 127) - n) for n in image.shape[:2]]
        padded = np.pad(image, [*((before, total - before) for before, total in padding), (0, 0)])
        padded = (padded / 255 - hyperparameters["pixel_mean"]) / hyperparameters["pixel_std"]
        x = torch.tensor(padded, dtype=torch.float32, device=device).permute(2, 0, 1).contiguous()
        return {"max_logit": model(torch.stack([x, x.flip(2)]))["tl_heats"].max().item()}

    return run_image


def build_detector(work_directory: Path, device: str):
    from centernet2 import Detector

    detector = Detector.load(work_directory / "weights.pkl", "Triplets_HG52", device=device)
    (head,), stats = detector.model.keypoint_heads, {}

    def start_timer(*_: object) -> None:
        stats["layers"] -= time.perf_counter()

    def stop_timer(*_: object) -> None:
        stats["layers"] += time.perf_counter()

    for layer in (detector.model.backbone, *(m for m in head.modules() if hasattr(m, "stride"))):
        layer.register_forward_pre_hook(start_timer)
        layer.register_forward_hook(stop_timer)
    logits = head["top_left"].cls_logits
    logits.register_forward_hook(lambda *call: stats.update(max_logit=call[2].max().item()))

    def run_image(image: np.ndarray) -> dict[str, float]:
        stats["layers"] = 0.0
        detector(image)
        return dict(stats)

    return run_image


BUILDERS = {"baseline": build_baseline, "detector": build_detector}


def time_inference(work_directory: Path, name: str, device: str) -> list[dict[str, float]]:
    run_image, rows = BUILDERS[name](work_directory, device), []
    paths = sorted((work_directory / "images").iterdir())[:NUM_IMAGES]
    for path in [paths[0], *paths]:
        image, started = cv2.imread(str(path)), time.perf_counter()
        rows.append(run_image(image) | {"seconds": time.perf_counter() - started})
    return rows[1:]


def main() -> None:
    args = parse_arguments(__doc__, time_inference)
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory))
        results = run_round_robin(args, Path(directory), BUILDERS)
    samples = {name: [row for rows in rounds for row in rows] for name, rounds in results.items()}
    baseline_seconds, detector_seconds = (
        statistics.mean(row["seconds"] for row in rows) for rows in samples.values()
    )
    non_conv_fraction = (
        1 - statistics.mean(row["layers"] for row in samples["detector"]) / detector_seconds
    )
    max_difference = max(
        abs(a["max_logit"] - b["max_logit"]) for a, b in zip(*samples.values(), strict=True)
    )
    latencies = [f"{1000 * seconds:,.0f} ms" for seconds in (baseline_seconds, detector_seconds)]
    table = [[*latencies, f"{baseline_seconds / detector_seconds:.2f}x"]]
    print(tabulate(table, ["Eager network", "Detector", "Ratio"], "github"))
    print(f"\nOutside convolutions (pooling and decoding): {non_conv_fraction:.1%} of the time")
    print(f"The maximum logits differ by at most {max_difference:.1e}")


if __name__ == "__main__":
    main()
