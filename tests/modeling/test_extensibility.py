"""Subclasses behave as their parents do, and a new meta-architecture works with the commands."""

import json

import msgspec
import pytest
import torch
from config_opts import NO_AUGMENTATION, TINY_BACKBONE
from detectron2.modeling import (
    META_ARCH_REGISTRY,
    PROPOSAL_GENERATOR_REGISTRY,
    ROI_HEADS_REGISTRY,
    build_backbone,
)
from detectron2.structures import Boxes, Instances
from small_models import (
    MODELS,
    build_small_config,
    build_small_detector,
    compute_matched_fraction,
    make_image,
)
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from centernet2 import Detector
from centernet2.api.train import build_auto_config
from centernet2.cli import main
from centernet2.config import flatten_config, get_value
from centernet2.data.image_io import read_image
from centernet2.data.synthetic.crowds import write_crowds_dataset
from centernet2.engine.auto_config import TrainingDuration
from centernet2.inference.backends.core import InferenceCore
from centernet2.inference.backends.export_metadata import ExportMetadata
from centernet2.modeling import DetectorSpec
from centernet2.modeling.postprocessing import postprocess_detections, suppress_detections
from centernet2.modeling.preprocessing import preprocess_images
from centernet2.ops.modes import use_static_shapes
from centernet2.ops.nms import filter_candidates

REGISTRIES = {
    "MODEL.META_ARCHITECTURE": META_ARCH_REGISTRY,
    "MODEL.PROPOSAL_GENERATOR.NAME": PROPOSAL_GENERATOR_REGISTRY,
    "MODEL.ROI_HEADS.NAME": ROI_HEADS_REGISTRY,
}
PARENTS = [
    (key, name)
    for key, registry in REGISTRIES.items()
    for name, parent in registry
    if parent.__module__.startswith("centernet2.")
]
for _key, _name in PARENTS:
    REGISTRIES[_key].register(type(f"Empty{_name}", (REGISTRIES[_key].get(_name),), {}))


def find_model_name(key, class_name):
    """Return a small model whose config has `class_name` at `key`; by default CenterNet2."""
    names = (name for name in MODELS if get_value(build_small_config(name), key) == class_name)
    return next(names, "CenterNet2")


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator)
        return operator(*args, **kwargs or {})


def trace_export_inputs(detector):
    """Return what determines an export: its metadata, its operators and its outputs."""
    metadata = ExportMetadata.from_config(detector.cfg, detector.classes, [0.0] * 3, None)
    core = InferenceCore(detector.model)
    core.require_static_shapes("Export")
    inputs = torch.from_numpy(make_image()), torch.zeros(3)
    with torch.no_grad(), use_static_shapes():
        core(*inputs)  # Fills the caches of constants, which the two models share.
        with OperatorRecorder() as recorder:
            outputs = core(*inputs)
    return msgspec.structs.replace(metadata, config=""), recorder.operators, outputs


@pytest.mark.parametrize(("key", "parent"), PARENTS)
def test_empty_subclass_has_detections_and_export_of_parent(key, parent):
    model_name = find_model_name(key, parent)
    expected, actual = (
        build_small_detector(model_name, overrides={key: name})
        for name in (parent, f"Empty{parent}")
    )
    assert f"Empty{parent}" in {type(module).__name__ for module in actual.model.modules()}
    assert (
        compute_matched_fraction(expected.detect(make_image()), actual.detect(make_image()), 0, 0)
        == 1
    )
    expected_export, actual_export = map(trace_export_inputs, (expected, actual))
    assert actual_export[:2] == expected_export[:2]
    torch.testing.assert_close(actual_export[2], expected_export[2], rtol=0, atol=0)


@pytest.mark.parametrize(("key", "parent"), PARENTS)
def test_empty_subclass_has_auto_configuration_of_parent(key, parent, scenes, crowds):
    model_name = find_model_name(key, parent)
    data = crowds if model_name == "DoubleAnchorRCNN" else scenes
    base = build_small_config(
        model_name, overrides={"MODEL.AUTO_MASKS": True, "MODEL.MASK_ON": False}
    )
    expected, actual = (
        flatten_config(build_auto_config(base, [key, name], data, TrainingDuration())[0])
        for name in (parent, f"Empty{parent}")
    )
    assert expected["SOLVER.MAX_ITER"] != base.SOLVER.MAX_ITER
    assert actual == expected | {key: f"Empty{parent}"}


@pytest.fixture(scope="module")
def crowds(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "crowds"
    write_crowds_dataset(root, 2, 1)
    return root


@META_ARCH_REGISTRY.register()
class GridDetector(nn.Module):
    """Predicts K class scores and one box at each location of one feature map."""

    spec = DetectorSpec(
        num_classes_key="MODEL.RETINANET.NUM_CLASSES",
        score_threshold_key="MODEL.RETINANET.SCORE_THRESH_TEST",
        nms_threshold_key="MODEL.RETINANET.NMS_THRESH_TEST",
        head_prefixes=("head.",),
        supports_static_shapes=True,
    )
    preprocess_image = preprocess_images

    def __init__(self, cfg):
        super().__init__()
        self.backbone = build_backbone(cfg)
        shape = self.backbone.output_shape()["p4"]
        self.stride = shape.stride
        cls_logits = nn.Conv2d(shape.channels, cfg.MODEL.RETINANET.NUM_CLASSES, 1)
        nn.init.constant_(cls_logits.bias, -3)
        bbox_pred = nn.Conv2d(shape.channels, 4, 1)
        self.head = nn.ModuleDict({"cls_logits": cls_logits, "bbox_pred": bbox_pred})
        self.test_score_thresh = cfg.MODEL.RETINANET.SCORE_THRESH_TEST
        self.test_nms_thresh = cfg.MODEL.RETINANET.NMS_THRESH_TEST
        self.test_topk_per_image = cfg.TEST.DETECTIONS_PER_IMAGE
        self.register_buffer("pixel_mean", torch.tensor(cfg.MODEL.PIXEL_MEAN).view(3, 1, 1))
        self.register_buffer("pixel_std", torch.tensor(cfg.MODEL.PIXEL_STD).view(3, 1, 1))

    @property
    def device(self):
        return self.pixel_mean.device

    def predict_grid(self, images):
        """Return logits [N, H, W, K] and boxes [N, H, W, 4]."""
        features = self.backbone(images.tensor)["p4"]
        logits, distances = (layer(features).permute(0, 2, 3, 1) for layer in self.head.values())
        y, x = torch.meshgrid(*map(torch.arange, features.shape[2:]), indexing="ij")
        points, distances = torch.stack([x, y], 2) + 0.5, F.softplus(distances)
        boxes = torch.cat([points - distances[..., :2], points + distances[..., 2:]], 3)
        return logits, boxes * self.stride

    def forward(self, batched_inputs):
        if not self.training:
            return self.inference(batched_inputs)
        logits, boxes = self.predict_grid(self.preprocess_image(batched_inputs))
        heatmap, box_loss = torch.zeros_like(logits), 0
        for index, item in enumerate(batched_inputs):
            gt_boxes, gt_classes = item["instances"].gt_boxes, item["instances"].gt_classes
            x, y = (gt_boxes.get_centers() / self.stride).long().unbind(1)
            heatmap[index, y, x, gt_classes] = 1
            box_loss += (boxes[index, y, x] - gt_boxes.tensor).abs().sum() / self.stride
        class_loss = F.binary_cross_entropy_with_logits(logits, heatmap, reduction="sum")
        num_positives = heatmap.sum().clamp(min=1)
        return {"loss_cls": class_loss / num_positives, "loss_box_reg": box_loss / num_positives}

    def inference(self, batched_inputs, do_postprocess=True):
        images, results = self.preprocess_image(batched_inputs), []
        for logits, boxes, size in zip(*self.predict_grid(images), images.image_sizes, strict=True):
            boxes, scores, classes = filter_candidates(
                boxes.reshape(-1, 1, 4), logits.flatten(0, 1).sigmoid(), self.test_score_thresh
            )
            instances = Instances(
                size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes
            )
            results.append(
                suppress_detections(instances, self.test_nms_thresh, self.test_topk_per_image)
            )
        return postprocess_detections(results, batched_inputs) if do_postprocess else results


def run_command(*args):
    main(list(map(str, args)))


def train_grid_detector(data, output, num_iterations, *args):
    opts = [*TINY_BACKBONE, *NO_AUGMENTATION, "SEED", 0, "SOLVER.MAX_ITER", num_iterations]
    opts += ["MODEL.META_ARCHITECTURE", "GridDetector", "MODEL.MASK_ON", False]
    opts += ["MODEL.ROI_BOX_HEAD.MULT_PROPOSAL_SCORE", False, "TEST.EVALUATIONS", 1]
    run_command("train", data, "--config", "CenterNet2_demo", "--output", output, *args, *opts)
    return output


@pytest.fixture(scope="module")
def grid_run(scenes, tmp_path_factory):
    return train_grid_detector(scenes, tmp_path_factory.mktemp("grid"), 40)


def test_new_meta_architecture_trains_and_predicts(grid_run, scenes, tmp_path):
    rows = map(json.loads, (grid_run / "metrics.json").read_text().splitlines())
    losses = [row["total_loss"] for row in rows if "total_loss" in row]
    assert losses[-1] < 0.8 * losses[0]
    image_path = min(scenes.rglob("*.[jp][pn]g"))
    run_command("predict", grid_run, image_path, "--threshold", 0.05, "--output", tmp_path)
    predictions = json.loads((tmp_path / "predictions.json").read_text())
    assert len(predictions) == len(Detector.load(grid_run)(image_path, 0.05)) > 0


def test_new_meta_architecture_is_fine_tuned_on_other_classes(grid_run, scenes, tmp_path):
    source = Detector.load(grid_run)
    args = "--weights", grid_run, "--drop", source.class_names[0], "SOLVER.BASE_LR", 0.0
    fine_tuned = Detector.load(train_grid_detector(scenes, tmp_path, 1, *args))
    expected = source.model.head.cls_logits.weight[1:]
    torch.testing.assert_close(fine_tuned.model.head.cls_logits.weight, expected)


def test_new_meta_architecture_exports(grid_run, scenes, tmp_path):
    run_command("export", grid_run, "--output", tmp_path / "grid.onnx")
    image = read_image(min(scenes.rglob("*.[jp][pn]g")))
    expected, actual = (
        Detector.load(path).detect(image, 0.05) for path in (grid_run, tmp_path / "grid.onnx")
    )
    assert compute_matched_fraction(expected, actual, 0.05, 1e-3) >= 0.95
