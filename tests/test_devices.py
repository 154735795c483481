"""Training and inference on a stand-in device that enforces CUDA's rules, against the CPU."""

import copy
import inspect

import numpy as np
import pytest
import torch
from detectron2.structures import PolygonMasks
from detectron2.utils.events import EventStorage
from small_models import (
    MODELS,
    SAMPLE_ALL,
    VARIANTS,
    build_small_config,
    build_small_detector,
    build_small_model,
    build_train_step,
    compute_matched_fraction,
    make_image,
    make_training_batch,
)
from stand_in_device import DEVICE, DeviceError, use_stand_in_device

from centernet2 import Detector

CLASS_LOSS = "MODEL.ROI_BOX_HEAD.CLASS_LOSS"
POINT_REND = {
    "MODEL.ROI_MASK_HEAD.NAME": "PointRendMaskHead",
    "MODEL.ROI_MASK_HEAD.POOLER_TYPE": "",
    "MODEL.ROI_MASK_HEAD.POINT_HEAD_ON": True,
    "MODEL.ROI_MASK_HEAD.IN_FEATURES": ["p3"],
    "MODEL.ROI_MASK_HEAD.FC_DIM": 32,
    "MODEL.POINT_HEAD.IN_FEATURES": ["p3"],
    "MODEL.POINT_HEAD.NUM_CLASSES": 3,
    "MODEL.POINT_HEAD.FC_DIM": 16,
    "MODEL.POINT_HEAD.SUBDIVISION_STEPS": 3,
}
# The other four class losses are in VARIANTS. The options here share a case to save time.
SIGMOID_LOSS = {
    CLASS_LOSS: "sigmoid",
    "MODEL.CENTERNET.MORE_POS": True,
    "MODEL.ROI_HEADS.SOFT_NMS": True,
    "SOLVER.OPTIMIZER": "SGD",
    "SOLVER.ACCUMULATION": 2,
}
CASES = [
    pytest.param(name, overrides, id="-".join([name, *map(str, list(overrides.values())[:1])]))
    for name, overrides in [*VARIANTS, ("CenterNet2", SIGMOID_LOSS), ("CenterNet2", POINT_REND)]
]
NARROW_BACKBONE = {"MODEL.TIMM.NAME": "test_resnet"}
INFERENCE_OVERRIDES = NARROW_BACKBONE | {
    "INPUT.MIN_SIZE_TEST": 64,
    "MODEL.TRIPLETS.AUG_SCALES": (1.0, 1.2),
    # Untrained sigmoid classifiers score below the default threshold.
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.001,
}


def copy_config(cfg, device):
    """Return `cfg` for `device`, which is quicker than parsing its files again."""
    cfg = cfg.clone()
    cfg.merge_from_list(["MODEL.DEVICE", device])
    return cfg


def run_training_step(cfg, device, batch):
    """Return the metrics and the concatenated gradients of one step."""
    step = build_train_step(copy_config(cfg, device), [copy.deepcopy(batch)])
    with EventStorage():
        step.run_step()
        step.flush_metrics()
    parameters = [parameter for parameter in step.model.parameters() if parameter.grad is not None]
    assert {parameter.grad.device for parameter in parameters} == {torch.device(device)}
    return step.metrics, torch.cat([parameter.grad.cpu().flatten() for parameter in parameters])


def assert_training_matches_cpu(name, overrides, batch):
    cfg = build_small_config(name, overrides=NARROW_BACKBONE | SAMPLE_ALL | overrides)
    expected_metrics, expected_gradients = run_training_step(cfg, "cpu", batch)
    with use_stand_in_device(allow_float64=False):
        metrics, gradients = run_training_step(cfg, DEVICE, batch)
    assert metrics == pytest.approx(expected_metrics, rel=1e-3, abs=1e-5, nan_ok=True)
    assert (gradients - expected_gradients).norm() < 1e-2 * expected_gradients.norm()
    return metrics


def assert_detections_match_cpu(name, overrides, **kwargs):
    cpu_detector = build_small_detector(name, "cpu", INFERENCE_OVERRIDES | overrides)
    expected = cpu_detector.detect(make_image(), **kwargs)
    cfg = copy_config(cpu_detector.cfg, DEVICE)
    with use_stand_in_device(allow_float64=False):
        detector = Detector(build_small_model(cfg).eval(), cfg, cpu_detector.classes)
        actual = detector.detect(make_image(), **kwargs)
    assert actual.get_fields().keys() == expected.get_fields().keys()
    assert all(value.device.type == "cpu" for value in actual.get_fields().values())
    assert len(actual) == pytest.approx(len(expected), rel=0.05)
    assert compute_matched_fraction(expected, actual, 0.02, 2e-4) > 0.94


@pytest.mark.parametrize(("name", "overrides"), CASES)
def test_training_step_matches_cpu(name, overrides):
    assert_training_matches_cpu(name, overrides, make_training_batch())


def test_training_step_with_polygon_masks_matches_cpu():
    batch = make_training_batch()
    for item in batch:
        boxes = item["instances"].gt_boxes.tensor.numpy()
        item["instances"].gt_masks = PolygonMasks([[box[[0, 1, 2, 1, 0, 3]]] for box in boxes])
    assert assert_training_matches_cpu("CenterNet2", {}, batch)["loss_mask"] > 0


@pytest.mark.parametrize(("name", "overrides"), CASES)
def test_detections_match_cpu(name, overrides):
    assert_detections_match_cpu(name, overrides)


@pytest.mark.parametrize("name", MODELS)
def test_tiled_and_augmented_detections_match_cpu(name):
    overrides = {
        "TEST.TILE.ENABLED": True,
        "TEST.TILE.SIZE": 96,
        "TEST.AUG.ENABLED": True,
        "TEST.AUG.MIN_SIZES": (64,),
    }
    assert_detections_match_cpu(name, overrides, threshold=torch.tensor([0.001, 0.002, 0.003]))


def inject_cpu_buffer(model, monkeypatch):
    model.pixel_std = model.pixel_std.cpu()


def inject_missing_device_argument(model, monkeypatch):
    """Drop `device` from the package's calls of `torch.arange`."""
    arange = torch.arange

    def make_range(*args, **kwargs):
        if inspect.currentframe().f_back.f_globals["__name__"].startswith("centernet2."):
            kwargs.pop("device", None)
        return arange(*args, **kwargs)

    monkeypatch.setattr(torch, "arange", make_range)


def inject_numpy_conversion(model, monkeypatch):
    def check_images(module, inputs):
        assert np.isfinite(inputs[0].detach().numpy()).all()

    model.backbone.register_forward_pre_hook(check_images)


def inject_cpu_tensor_in_backward(model, monkeypatch):
    parameter = next(model.roi_heads.parameters())
    parameter.register_hook(lambda gradient: gradient * torch.ones(gradient.shape))


@pytest.fixture(scope="module")
def mask_cfg():
    return build_small_config("CenterNet2", overrides=NARROW_BACKBONE)


@pytest.mark.parametrize(
    ("inject_bug", "message"),
    [
        (inject_cpu_buffer, "mixes devices"),
        (inject_missing_device_argument, "mixes devices"),
        (inject_numpy_conversion, "NumPy"),
        (inject_cpu_tensor_in_backward, "mixes devices"),
    ],
)
def test_injected_bug_raises_only_on_device(inject_bug, message, mask_cfg):
    def run_faulty_step(device):
        step = build_train_step(copy_config(mask_cfg, device), [make_training_batch()[:1]])
        with pytest.MonkeyPatch.context() as monkeypatch, EventStorage():
            inject_bug(step.model, monkeypatch)
            step.run_step()

    run_faulty_step("cpu")
    with use_stand_in_device(), pytest.raises(DeviceError, match=message):
        run_faulty_step(DEVICE)


def test_injected_cpu_module_raises_in_inference():
    with use_stand_in_device():
        detector = build_small_detector("CenterNet2", DEVICE, INFERENCE_OVERRIDES)
        detector.model.roi_heads.mask_head.cpu()
        with pytest.raises(DeviceError, match="mixes devices"):
            detector.detect(make_image())


# `x` is [1.0, 2.0] on the device, and `y` is [3.0, 4.0] on the CPU.
REJECTED_OPERATIONS = {
    "add": lambda x, y: x + y,
    "add_one_element": lambda x, y: x + y[:1],
    "stack_scalars": lambda x, y: torch.stack([x[0], y[0]]),
    "write_cpu_scalar": lambda x, y: y[0].add_(x[0]),
    "index_cpu_tensor": lambda x, y: y[x > 1],
    "index_select": lambda x, y: x.index_select(0, torch.tensor([0])),
    "index_put": lambda x, y: x.index_put((torch.tensor([1, 0]),), y),
    "numpy": lambda x, y: x.numpy(),
    "asarray": lambda x, y: np.asarray(x),
    "cpu_generator": lambda x, y: torch.rand(2, device=x.device, generator=torch.Generator()),
    "float64": lambda x, y: x.double(),
}
ACCEPTED_OPERATIONS = {
    "add_scalar": (lambda x, y: x + y[0], [4, 5]),
    "index": (lambda x, y: x[y > 3], [2]),
    "index_list": (lambda x, y: x[[1, 0]], [2, 1]),
    "copy": (lambda x, y: x.copy_(y), [3, 4]),
    "to": (lambda x, y: y.to(x), [3, 4]),
    "new_tensor": (lambda x, y: x.new_tensor([5, 6]), [5, 6]),
    "write_view": (lambda x, y: x + x[1].zero_(), [1, 0]),
    "resize_output": (lambda x, y: torch.neg(x, out=x.new_empty(0)), [-1, -2]),
}


def apply_operation(operation):
    return operation(torch.tensor([1.0, 2.0], device=DEVICE), torch.tensor([3.0, 4.0]))


@pytest.mark.parametrize("name", REJECTED_OPERATIONS)
def test_device_rejects_operation(name):
    with use_stand_in_device(allow_float64=False), pytest.raises(DeviceError):
        apply_operation(REJECTED_OPERATIONS[name])


@pytest.mark.parametrize("name", ACCEPTED_OPERATIONS)
def test_device_accepts_operation(name):
    operation, expected = ACCEPTED_OPERATIONS[name]
    with use_stand_in_device():
        actual = apply_operation(operation)
        assert (actual.device, actual.tolist()) == (torch.device(DEVICE), expected)


def test_device_is_unavailable_after_exit():
    accelerator = torch.accelerator.current_accelerator()
    with use_stand_in_device():
        torch.ones(2, device=DEVICE)
    with pytest.raises((ImportError, RuntimeError)):
        torch.ones(2, device=DEVICE)
    assert torch.accelerator.current_accelerator() == accelerator
