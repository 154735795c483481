"""One contender of `gpu.py`, which starts it with a JSON `Spec` in the fixtures' directory.

It reports each round's metrics on standard output, and starts the next on a line of standard input.
The official contenders must not import this package, whose registry names clash with theirs.
"""

import itertools
import json
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

CONFIG = "configs/CenterNet2_R50_1x.yaml"
BATCH_SIZE = 8


class Spec(NamedTuple):
    """
    Attributes:
        side: "official", or "ours" with any config overrides appended, as "ours KEY VALUE".
        count: images or training steps per round; `warm_up_count` for the untimed first round.
    """

    job: str
    side: str
    amp: bool
    count: int
    warm_up_count: int
    reference: str
    device: str
    opts: list[str]


def get_time(spec: Spec) -> float:
    if spec.device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def get_opts(spec: Spec) -> list[str]:
    overrides = spec.side.split()[1:] if spec.side.startswith("ours") else []
    return ["MODEL.WEIGHTS", "weights.pth", "MODEL.DEVICE", spec.device, *spec.opts, *overrides]


def build_official_config(spec: Spec, opts: list[str]) -> Any:
    from centernet.config import add_centernet_config
    from detectron2.config import get_cfg

    add_centernet_config(cfg := get_cfg())
    cfg.merge_from_file(Path(spec.reference, CONFIG))
    cfg.merge_from_list(opts)
    return cfg


def build_predictor(spec: Spec) -> Callable[[list[Path]], Iterable[Any]]:
    """From paths to detections on the CPU, as each side's users would get them."""
    if spec.side.startswith("ours"):
        import centernet2

        opts = [*get_opts(spec), "TEST.AMP", spec.amp]
        detector = centernet2.Detector.load("weights.pth", Path(spec.reference, CONFIG), opts)
        return (
            detector.predict
            if spec.job.startswith("batched")
            else lambda paths: map(detector, paths)
        )

    from detectron2.data import DatasetMapper, MapDataset
    from detectron2.data.detection_utils import read_image
    from detectron2.engine import DefaultPredictor

    predictor = DefaultPredictor(cfg := build_official_config(spec, get_opts(spec)))

    def predict(paths: list[Path]) -> Iterable[Any]:
        if spec.side == "official":
            return (predictor(read_image(path, "BGR")) for path in paths)
        # The official code has no batched predictor. This is the best that its parts allow.
        records = [{"file_name": str(path)} for path in paths]
        dataset = MapDataset(records, DatasetMapper(cfg, False))
        worker_count = min(os.cpu_count() or 1, 8)
        loader = DataLoader(dataset, BATCH_SIZE, num_workers=worker_count, collate_fn=list)
        return (outputs for batch in loader for outputs in predictor.model(batch))

    def predict_on_cpu(paths: list[Path]) -> Iterable[Any]:
        with torch.no_grad(), torch.autocast(spec.device, enabled=spec.amp):
            return [outputs["instances"].to("cpu") for outputs in predict(paths)]

    return predict_on_cpu


def run_inference(spec: Spec, report: Callable[..., None]) -> None:
    predict = build_predictor(spec)
    files = sorted(Path("images").iterdir())[: 1 if spec.job == "batched" else None]
    report()
    for count in itertools.chain([spec.warm_up_count], itertools.repeat(spec.count)):
        started = get_time(spec)
        results = list(predict([files[index % len(files)] for index in range(count)]))
        seconds = get_time(spec) - started
        columns = [(item.pred_boxes.tensor, item.scores, item.pred_classes) for item in results]
        rows = [
            torch.column_stack(image_columns).tolist() for image_columns in columns[: len(files)]
        ]
        report(ms=1000 * seconds / count, seconds=seconds, detections=rows)


def run_training(spec: Spec, report: Callable[..., None]) -> None:
    """Through each side's train_net.py, with its data loader and its logging."""
    batch_size = int(spec.job.removeprefix("training-"))
    overrides = {
        "DATASETS.TEST": "()",
        "DATALOADER.NUM_WORKERS": min(2 * batch_size, 8, os.cpu_count() or 1),
        "SOLVER.IMS_PER_BATCH": batch_size,
        "SOLVER.AMP.ENABLED": spec.amp,
        "SEED": 1,
        "OUTPUT_DIR": tempfile.mkdtemp(dir="."),
    }
    opts = [*(str(word) for pair in overrides.items() for word in pair), *get_opts(spec)]
    step_count, round_length = 0, spec.warm_up_count

    def after_step(*_: Any) -> None:
        nonlocal started, step_count, round_length
        if (step_count := step_count + 1) == round_length:
            seconds = get_time(spec) - started
            report(ms=1000 * seconds / step_count, seconds=seconds)
            started, step_count, round_length = get_time(spec), 0, spec.count

    report()
    started = time.perf_counter()
    register_optimizer_step_post_hook(after_step)
    if spec.side == "official" and spec.amp:
        # The official script has no mixed precision, and Detectron2's trainer has.
        from detectron2.engine import DefaultTrainer

        trainer = DefaultTrainer(build_official_config(spec, opts))
        trainer.resume_or_load(resume=False)
        trainer.train()
    root = Path(spec.reference) if spec.side == "official" else Path(__file__).resolve().parents[1]
    sys.argv = ["train_net.py", "--config-file", str(Path(spec.reference, CONFIG)), *opts]
    runpy.run_path(str(root / "train_net.py"), run_name="__main__")


def main() -> None:
    spec = Spec(*json.loads(sys.argv[1]))
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Standard output is kept for the metrics alone.

    def report(**metrics: Any) -> None:
        if metrics and spec.device != "cpu":
            metrics["allocated"] = torch.cuda.max_memory_allocated() / 2**20
            metrics["reserved"] = torch.cuda.max_memory_reserved() / 2**20
        print(json.dumps(metrics), file=channel, flush=True)
        if not sys.stdin.readline():
            os._exit(0)  # Without a trainer's last checkpoint.

    if spec.side.startswith("ours"):
        import centernet2  # noqa: F401
    else:
        sys.path.insert(0, spec.reference)
        import centernet  # noqa: F401
    (run_training if spec.job.startswith("training") else run_inference)(spec, report)


if __name__ == "__main__":
    main()
