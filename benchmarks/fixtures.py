"""The images and weights shared by both implementations in a comparison."""

import itertools
import json
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import build_model
from PIL import Image

from centernet2.data.image_io import read_image
from centernet2.data.synthetic.shapes import SIZE, write_shapes_dataset

REFERENCE = Path(__file__).resolve().parents[1] / "tests/reference"
# (width, height) of COCO's most common image sizes. Varying sizes slow both implementations.
TEST_SIZES = [
    (640, 480),
    (640, 427),
    (480, 640),
    (640, 360),
    (500, 375),
    (427, 640),
    (612, 612),
    (640, 424),
]
TRAIN_SIZE = (640, 427)


def write_images(
    work_directory: Path, train_sizes: Sequence[tuple[int, int]] = (TRAIN_SIZE,)
) -> None:
    """Write synthetic `images/` and a `coco_2017_train` dataset under `work_directory`."""
    write_shapes_dataset(work_directory / "scenes", train=16, valid=len(TEST_SIZES))
    for directory in ("images", "coco/train2017", "coco/annotations"):
        (work_directory / directory).mkdir(parents=True)
    for size, path in zip(
        TEST_SIZES, sorted(work_directory.glob("scenes/valid/*.png")), strict=True
    ):
        Image.open(path).resize(size).save(work_directory / "images" / f"{path.stem}.jpg")

    content = json.loads((work_directory / "scenes/train/_annotations.coco.json").read_text())
    scales = {}
    for image, size in zip(content["images"], itertools.cycle(train_sizes)):
        scales[image["id"]] = [new / old for new, old in zip(size, SIZE, strict=True)] * 2
        resized = Image.open(work_directory / "scenes/train" / image["file_name"]).resize(size)
        image.update(file_name=f"{image['id']}.jpg", width=resized.width, height=resized.height)
        resized.save(work_directory / "coco/train2017" / image["file_name"])
    for annotation in content["annotations"]:
        del annotation["segmentation"]
        annotation["bbox"] = [
            side * scale
            for side, scale in zip(annotation["bbox"], scales[annotation["image_id"]], strict=True)
        ]
    coco = MetadataCatalog.get("coco_2017_train")
    pairs = zip(coco.thing_dataset_id_to_contiguous_id, coco.thing_classes, strict=True)
    content["categories"] = [{"id": key, "name": name} for key, name in pairs]
    (work_directory / "coco/annotations/instances_train2017.json").write_text(json.dumps(content))


def write_class_counts(work_directory: Path) -> None:
    """The official federated models read this file even for inference, where it has no effect."""
    counts = [{"id": key, "image_count": 100} for key in range(1, 1204)]
    (work_directory / "datasets/lvis").mkdir(parents=True)
    (work_directory / "datasets/lvis/lvis_v1_train_cat_info.json").write_text(json.dumps(counts))


def write_recorded_weights(name: str, path: Path) -> None:
    """Write the seeded weights of `tests/reference/<name>.json` to `path`, with official names."""
    recorded = json.loads((REFERENCE / f"{name}.json").read_text())
    weights = {}
    for key, (shape, mean, std) in recorded["weights"].items():
        if mean is not None:
            noise = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
            weights[key] = torch.tensor(mean + std * noise, dtype=torch.float32)
    torch.save(weights, path)


def write_weights(cfg: CfgNode, work_directory: Path) -> None:
    """Write seeded weights.pth, with norms calibrated to a trained model's activation scale."""
    torch.manual_seed(0)
    cfg.MODEL.DEVICE = "cpu"
    model = build_model(cfg).eval()

    def normalize_output(
        conv: torch.nn.Module, inputs: object, output: torch.Tensor
    ) -> torch.Tensor:
        conv.norm.running_var *= output.square().mean()
        return output / output.square().mean().sqrt()

    for name, layer in model.named_modules():
        if isinstance(getattr(layer, "norm", None), FrozenBatchNorm2d):
            if name.endswith("conv3"):
                layer.norm.weight.fill_(0.2)
            else:
                layer.register_forward_hook(normalize_output)
        elif name.endswith(("cls_score", "cls_logits")):
            # Clear differences between classes, so that ties do not decide the detections.
            torch.nn.init.normal_(layer.weight, std=0.05)
    image = torch.from_numpy(read_image(work_directory / "images/0000.jpg").copy()).permute(2, 0, 1)
    with torch.no_grad():
        model([{"image": image}])
    torch.save({"model": model.state_dict()}, work_directory / "weights.pth")
