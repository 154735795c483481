"""Runs training's GPU code paths, which mask rows to avoid host-device syncs, on the CPU."""

import copy
import sys
from pathlib import Path

import pytest
import torch
from detectron2.utils.events import EventStorage, get_event_storage
from small_models import (
    MODELS,
    SAMPLE_ALL,
    VARIANTS,
    build_small_config,
    build_train_step,
    make_training_batch,
)
from torch.utils._python_dispatch import TorchDispatchMode

import centernet2
from centernet2.engine.optimizer import build_optimizer
from centernet2.engine.train_step import TrainStep
from centernet2.errors import TrainingError
from centernet2.modeling.matching import IGNORED, sample_labels
from centernet2.modeling.scalar_logging import defer_scalars, log_scalars
from centernet2.ops import host_sync
from centernet2.ops.modes import use_static_shapes
from centernet2.ops.onednn import plain_kernels


@pytest.fixture
def enable_gpu_code_paths(monkeypatch):
    return lambda: monkeypatch.setattr(host_sync, "_SYNCHRONOUS_DEVICES", set())


@pytest.mark.parametrize(("name", "overrides"), VARIANTS)
def test_masked_step_matches_unmasked_metrics_and_gradients(name, overrides, enable_gpu_code_paths):
    results = []
    for _ in range(2):
        step = build_train_step(
            build_small_config(name, overrides=SAMPLE_ALL | overrides), [make_training_batch()]
        )
        with EventStorage():
            step.run_step()
            step.flush_metrics()
        results.append((step.metrics, [weight.grad for weight in step.model.parameters()]))
        enable_gpu_code_paths()
    (expected, expected_gradients), (actual, actual_gradients) = results
    assert actual == pytest.approx(expected, rel=1e-4, nan_ok=True)
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("num_foreground", "num_background", "expected"),
    [(9, 50, (4, 12)), (2, 50, (2, 14)), (9, 3, (4, 3))],
)
def test_masked_sampling_is_balanced_and_uniform(
    num_foreground, num_background, expected, enable_gpu_code_paths
):
    enable_gpu_code_paths()
    torch.manual_seed(0)
    labels = torch.tensor([1] * num_foreground + [5] * num_background + [IGNORED] * 20)
    sample_counts = torch.zeros(len(labels))
    for _ in range(400):
        indices, classes = sample_labels(labels, 16, 0.25, background=5)
        assert ((classes == 1).sum(), (classes == 5).sum()) == expected
        sample_counts[indices[classes != IGNORED]] += 1
    probabilities = [expected[0] / num_foreground] * num_foreground + [
        expected[1] / num_background
    ] * num_background
    assert (sample_counts / 400).tolist() == pytest.approx(probabilities + [0] * 20, abs=0.1)


class HostSyncRecorder(TorchDispatchMode):
    """Records the source files that read a tensor value or produce a data-dependent shape."""

    def __init__(self):
        super().__init__()
        self.files = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_sync = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {
            *operator.tags
        }
        if operator.overloadpacket is torch.ops.aten.index:
            is_sync = any(index is not None and index.dtype == torch.bool for index in args[1])
        if is_sync:
            frame, package = sys._getframe(), Path(centernet2.__file__).parent
            while not Path(frame.f_code.co_filename).is_relative_to(package):
                frame = frame.f_back
            self.files.add(Path(frame.f_code.co_filename).name)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", MODELS)
def test_static_step_syncs_only_in_operators_that_have_triton_kernels(name, enable_gpu_code_paths):
    enable_gpu_code_paths()
    cfg = build_small_config(name, overrides={"MODEL.MASK_ON": False, "SOLVER.OPTIMIZER": "AdamW"})
    step = build_train_step(cfg, [make_training_batch()])
    with EventStorage(), plain_kernels(), use_static_shapes(), HostSyncRecorder() as recorder:
        step.run_step()
    has_heatmaps = "centre_probability" in step._pending_metrics[0][0].names
    assert recorder.files == ({"sparse.py"} if has_heatmaps else set())
    assert not step.metrics


def test_deferred_scalars_stay_tensors_and_other_events_pass_through():
    with EventStorage() as storage:
        with defer_scalars() as tensors, get_event_storage().name_scope("stage0"):
            log_scalars({"accuracy": torch.tensor(0.5)})
            get_event_storage().put_scalar("count", 2)
        assert tensors == {"stage0/accuracy": torch.tensor(0.5)}
        log_scalars({"finite": torch.tensor(1.0), "nan": torch.tensor(torch.nan)})
    assert storage.latest() == {"stage0/count": (2, 0), "finite": (1, 0)}


def test_fused_step_skips_nan_loss_and_reports_it_one_step_later(enable_gpu_code_paths):
    enable_gpu_code_paths()
    nan_batch, cfg = make_training_batch(), build_small_config("CenterNet2")
    nan_batch[0]["image"] = nan_batch[0]["image"] * torch.nan
    step = build_train_step(cfg, [nan_batch, make_training_batch()])
    before = copy.deepcopy(step.model.state_dict())
    with EventStorage():
        step.run_step()
        torch.testing.assert_close(step.model.state_dict(), before, rtol=0, atol=0)
        step.run_step()
        assert not step.was_applied
        step.flush_metrics()
    assert step.was_applied
    assert all(tensor.isfinite().all() for tensor in step.model.state_dict().values())


def test_divergence_raises_with_deferred_metrics(scenes, tmp_path, enable_gpu_code_paths):
    enable_gpu_code_paths()
    opts = ["SOLVER.BASE_LR", 1e12, "SOLVER.MAX_ITER", 4, "SOLVER.CHECKPOINT_PERIOD", 2]
    opts += ["SOLVER.WARMUP_ITERS", 0, "TEST.EVALUATIONS", 1]
    with pytest.raises(TrainingError, match="not finite for 3 iterations"):
        centernet2.train(scenes, "CenterNet2_demo", output=tmp_path, device="cpu", opts=opts)
    assert not list(tmp_path.glob("*.pth"))


def test_fused_optimizer_loads_unfused_state_in_another_memory_format():
    cfg = build_small_config("CenterNetDetector", overrides={"SOLVER.OPTIMIZER": "SGD"})
    unfused = build_train_step(cfg, [make_training_batch()] * 2)
    with EventStorage():
        unfused.run_step()
        model = copy.deepcopy(unfused.model)
        optimizer = build_optimizer(cfg, model)
        optimizer = torch.optim.SGD(
            [group | {"fused": True} for group in optimizer.param_groups], fused=True
        )
        fused = TrainStep(cfg, model, [make_training_batch()], optimizer)
        saved = copy.deepcopy(unfused.state_dict())
        for state in saved["optimizer"]["state"].values():
            if (momentum := state["momentum_buffer"]).dim() == 4:
                state["momentum_buffer"] = momentum.contiguous(memory_format=torch.channels_last)
        fused.load_state_dict(saved)
        unfused.run_step(), fused.run_step()
    assert all(group["fused"] for group in optimizer.param_groups)
    torch.testing.assert_close(model.state_dict(), unfused.model.state_dict(), rtol=1e-4, atol=1e-6)
