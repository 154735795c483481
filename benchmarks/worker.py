"""Run one benchmark job for one implementation. `compare.py` starts this script."""

import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

JOB, IMPLEMENTATION, REFERENCE, CONFIG, DEVICE, WORK_DIRECTORY = sys.argv[1:]
if IMPLEMENTATION != "official":
    import centernet2
else:
    sys.path.insert(0, REFERENCE)
    from centernet.config import add_centernet_config

import torch  # noqa: E402
from detectron2.config import get_cfg  # noqa: E402
from detectron2.data.detection_utils import read_image  # noqa: E402
from detectron2.engine import DefaultPredictor  # noqa: E402
from detectron2.structures import Boxes, Instances  # noqa: E402
from detectron2.utils.events import EventStorage  # noqa: E402

durations: dict[str, list[float]] = defaultdict(list)


def read_clock() -> float:
    if DEVICE != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def wrap_with_timer(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        started = read_clock()
        result = function(*args, **kwargs)
        durations[name].append(read_clock() - started)
        return result

    return call


def interleave(items: Iterable[Any]) -> Iterator[Any]:
    """Yield `items`, blocking for the other workers before each one and after the last."""
    for item in [*items, None]:
        print("waiting", flush=True)
        input()
        if item is not None:
            yield item


def patch_official_code() -> None:
    """Add CPU deformable convolution, skip the DLA download, and fix an invalid `view`."""
    from centernet.modeling.backbone import dla, dlafpn
    from detectron2.layers import ModulatedDeformConv
    from torchvision.ops import deform_conv2d

    def convolve(conv: Any, x: Any, offsets: Any, mask: Any) -> Any:
        conv_params = conv.stride, conv.padding, conv.dilation
        y = deform_conv2d(x, offsets, conv.weight, conv.bias, *conv_params, mask)
        return y if conv.norm is None else conv.norm(y)

    if DEVICE == "cpu":
        ModulatedDeformConv.forward = convolve
    dla.DLA.load_pretrained_model = dlafpn.DLA.load_pretrained_model = lambda *_, **__: None
    if "CenterNet-" in Path(CONFIG).name:
        torch.Tensor.view = torch.Tensor.reshape


def load_model() -> tuple[torch.nn.Module, Callable[[Path], Instances]]:
    """Return the model, and the implementation's public function from a path to detections."""
    weights = f"{WORK_DIRECTORY}/weights.pth"
    if IMPLEMENTATION not in ("official", "ours"):
        return torch.nn.Module(), centernet2.Detector.load(Path(WORK_DIRECTORY, IMPLEMENTATION))
    if IMPLEMENTATION == "ours":
        detector = centernet2.Detector.load(weights, CONFIG, device=DEVICE)
        return detector.model, detector
    patch_official_code()
    cfg = get_cfg()
    add_centernet_config(cfg)
    cfg.merge_from_file(CONFIG)
    cfg.merge_from_list(["MODEL.WEIGHTS", weights, "MODEL.DEVICE", DEVICE])
    predictor = DefaultPredictor(cfg)
    return predictor.model, lambda path: predictor(read_image(path, "BGR"))["instances"]


def instrument_stages(model: torch.nn.Module) -> None:
    for name, module in model.named_children():
        module.forward = wrap_with_timer(name, module.forward)


def make_gt_instances(count: int) -> Instances:
    """Return `count` random boxes in a 640x960 image; smaller ones if `count` exceeds 100."""
    corners = torch.rand(count, 2) * torch.tensor([860, 540])
    sides = 12 + torch.rand(count, 2) * (88 if count > 100 else 300)
    boxes = Boxes(torch.cat([corners, corners + sides], dim=1))
    boxes.clip((640, 960))
    return Instances((640, 960), gt_boxes=boxes, gt_classes=torch.randint(80, (count,))).to(DEVICE)


def time_inference() -> None:
    model, detect = load_model()
    paths = sorted(Path(WORK_DIRECTORY, "images").iterdir())
    detect(paths[0])
    for path in interleave(paths[1:]):
        wrap_with_timer("path to detections, first of a size", detect)(path)
    instrument_stages(model)
    detections = [wrap_with_timer("path to detections", detect)(path) for path in interleave(paths)]
    columns = [(item.pred_boxes.tensor, item.scores, item.pred_classes) for item in detections]
    rows = [torch.column_stack(image_columns).tolist() for image_columns in columns]
    Path(WORK_DIRECTORY, f"detections-{IMPLEMENTATION}.json").write_text(json.dumps(rows))


def time_training_stages() -> None:
    model, _ = load_model()
    instrument_stages(model.train())
    batch = [
        {"image": 255 * torch.rand(3, 640, 960), "instances": make_gt_instances(7)}
        for _ in range(2)
    ]
    with EventStorage():
        for step in interleave(range(2)):
            if step == 1:
                durations.clear()
            model.zero_grad()
            wrap_with_timer("backward", sum(model(batch).values()).backward)()


def time_targets() -> None:
    proposal_generator = load_model()[0].proposal_generator
    shapes = [(-(-640 // stride), -(-960 // stride)) for stride in (8, 16, 32, 64, 128)]
    if IMPLEMENTATION == "ours":
        from centernet2.modeling.centernet.head import Grid
        from centernet2.modeling.centernet.proposal_generator import build_batch_objects

        grid, head = Grid(shapes, (8, 16, 32, 64, 128)), proposal_generator.centernet_head
        channels = 1 if head.cls_logits is None else head.cls_logits.out_channels

        def assign(gt_instances: list[Instances]) -> Any:
            return proposal_generator.assigner(build_batch_objects(gt_instances), grid, channels)
    else:
        grids = proposal_generator.compute_grids(
            [torch.empty(1, 1, *shape, device=DEVICE) for shape in shapes]
        )

        def assign(gt_instances: list[Instances]) -> Any:
            return proposal_generator._get_ground_truth(
                grids, grids[0].new_tensor(shapes), gt_instances
            )

    assign([make_gt_instances(7)] * 2)
    for count in interleave((7, 50, 300, 1000)):
        for _ in range(2):
            wrap_with_timer(f"{count} boxes an image", assign)(
                [make_gt_instances(count) for _ in range(2)]
            )


torch.manual_seed(0)
jobs = {
    "inference": time_inference,
    "training-stages": time_training_stages,
    "targets": time_targets,
}
jobs[JOB]()
means = {f"{name} (ms)": 1000 * statistics.mean(times) for name, times in durations.items()}
Path(WORK_DIRECTORY, f"{JOB}-{IMPLEMENTATION}.json").write_text(json.dumps(means))
