"""The training step on a GPU: results, CUDA graphs, host-device syncs and skipped steps."""

import copy
import gc
import itertools

import pytest
import torch
import torch.distributed as dist
from detectron2.utils.events import EventStorage
from small_models import (
    MODELS,
    SAMPLE_ALL,
    VARIANTS,
    build_small_config,
    build_train_step,
    make_training_batch,
)

import centernet2
from centernet2.engine.train_step import TrainStep
from centernet2.errors import TrainingError

SGD = {"SOLVER.OPTIMIZER": "SGD"}
AMP = {"SOLVER.AMP.ENABLED": True}
NO_MASKS = {"MODEL.MASK_ON": False}
GRAPHS = {"SOLVER.CUDA_GRAPHS": True}
for_each_mode = pytest.mark.parametrize("mode", [{}, GRAPHS], ids=["default", "graphs"])


def run_steps(step, count=1):
    with EventStorage():
        for _ in range(count):
            step.run_step()
        step.flush_metrics()
    return step


def build_repeating_step(name, device, overrides):
    return build_train_step(
        build_small_config(name, device, overrides), itertools.repeat(make_training_batch())
    )


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().flatten().cpu() for tensor in tensors if tensor is not None])


@for_each_mode
@pytest.mark.parametrize(("name", "overrides"), VARIANTS)
def test_metrics_and_gradients_match_cpu(name, overrides, mode):
    on_cpu, on_gpu = (
        run_steps(build_repeating_step(name, device, SAMPLE_ALL | overrides | mode))
        for device in ("cpu", "cuda")
    )
    assert on_gpu.metrics == pytest.approx(on_cpu.metrics, rel=5e-3, abs=1e-3, nan_ok=True)
    expected, actual = (
        flatten_tensors(tensor.grad for tensor in step.model.parameters())
        for step in (on_cpu, on_gpu)
    )
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("precision", [{}, AMP], ids=["float32", "float16"])
@pytest.mark.parametrize("name", MODELS)
@for_each_mode
def test_loss_decreases(name, precision, mode):
    step = build_repeating_step(
        name, "cuda", precision | mode | NO_MASKS | {"SOLVER.BASE_LR": 3e-4}
    )
    first = run_steps(step).metrics["total_loss"]
    assert run_steps(step, 40).metrics["total_loss"] < 0.9 * first


@pytest.mark.parametrize("precision", [{}, AMP | SGD], ids=["float32", "float16"])
@pytest.mark.parametrize(("name", "overrides"), VARIANTS)
def test_train_step_has_no_host_sync(name, overrides, precision):
    step = run_steps(build_repeating_step(name, "cuda", overrides | precision | NO_MASKS | GRAPHS))
    step.forward_backward.disable_graphs()  # A capture may synchronize, and a replay cannot.
    with EventStorage():
        torch.cuda.set_sync_debug_mode("error")
        try:
            step.run_step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        step.flush_metrics()
    assert step.metrics["total_loss"] > 0


@pytest.mark.parametrize(
    ("name", "overrides"), [*VARIANTS, ("CenterNet2", {"SOLVER.ACCUMULATION": 2})]
)
def test_graphs_replay_the_eager_step(name, overrides):
    """Over batches with other pixels, objects and image sizes than the captured one."""
    batches = [make_training_batch() for _ in range(6)]
    for index, (first, _) in enumerate(batches):
        width = 120 - index if index < 5 else 90
        first["image"] = first["image"].roll(9 * index, 1)[:, :, :width]
        first["instances"] = first["instances"][: 3 - index % 2]
        first["instances"]._image_size = (96, width)
    overrides = SAMPLE_ALL | overrides | NO_MASKS | SGD | {"SOLVER.BASE_LR": 0.0}
    eager, graphed = (
        build_train_step(build_small_config(name, "cuda", overrides | mode), batches)
        for mode in ({}, GRAPHS)
    )
    for _ in batches:
        assert run_steps(graphed).metrics == pytest.approx(
            run_steps(eager).metrics, rel=2e-3, abs=1e-3, nan_ok=True
        )
        expected, actual = (
            flatten_tensors(item.grad for item in step.model.parameters())
            for step in (eager, graphed)
        )
        assert (actual - expected).norm() < 0.01 * expected.norm()
    assert (len(graphed.forward_backward.graphs) > 0) == (name != "KeypointTriplets")


@for_each_mode
def test_out_of_memory_splits_the_batch(mode):
    batch = make_training_batch() * 8
    for item in batch:
        item["image"] = torch.randint(256, (3, 640, 640), dtype=torch.uint8)
    cfg = build_small_config(
        "CenterNet2", "cuda", mode | NO_MASKS | {"SOLVER.AUTO_ACCUMULATION": True}
    )
    step = build_train_step(cfg, itertools.repeat(batch))
    gc.collect()
    torch.cuda.empty_cache()
    max_bytes = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(max_bytes / torch.cuda.mem_get_info()[1])
    try:
        assert run_steps(step, 5).was_applied
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert step.accumulation_steps > 1


@pytest.mark.parametrize("overrides", [{}, SGD, SGD | AMP], ids=["AdamW", "SGD", "float16"])
@for_each_mode
def test_non_finite_first_step_changes_nothing(overrides, mode):
    bad = make_training_batch()
    bad[0]["image"] = bad[0]["image"] * torch.nan
    cfg = build_small_config("CenterNet2", "cuda", overrides | mode | NO_MASKS)
    step = build_train_step(cfg, itertools.chain([bad], itertools.repeat(make_training_batch())))
    before = copy.deepcopy(step.model.state_dict())
    assert not run_steps(step).was_applied
    torch.testing.assert_close(step.model.state_dict(), before, rtol=0, atol=0)
    after = flatten_tensors(run_steps(step, 15).model.state_dict().values())
    assert after.isfinite().all() and not torch.equal(after, flatten_tensors(before.values()))


@pytest.mark.parametrize("overrides", [{}, SGD], ids=["AdamW", "SGD"])
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
def test_optimizer_resumes_on_the_other_device(devices, overrides):
    first, second = (
        build_repeating_step("CenterNetDetector", device, overrides) for device in devices
    )
    second.model.load_state_dict(run_steps(first, 2).model.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    before = flatten_tensors(first.model.parameters())
    expected, actual = (
        flatten_tensors(run_steps(step).model.parameters()) - before for step in (first, second)
    )
    assert (actual - expected).norm() < 0.05 * expected.norm()
    assert bool(second.optimizer.param_groups[0]["fused"]) == (
        not overrides or devices[1] == "cuda"
    )


@for_each_mode
def test_model_trains_under_nccl(tmp_path, mode):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        cfg = build_small_config("CenterNet2", "cuda", SGD | mode)
        alone = build_train_step(cfg, [])
        model = torch.nn.parallel.DistributedDataParallel(alone.model)
        assert run_steps(
            TrainStep(cfg, model, [make_training_batch()] * 3, alone.optimizer), 3
        ).was_applied
    finally:
        dist.destroy_process_group()


def test_training_converges_and_divergence_raises(scenes, tmp_path):
    opts = ["SEED", 0, "SOLVER.MAX_ITER", 220, "SOLVER.AMP.ENABLED", True, "TEST.EVALUATIONS", 1]
    trained = centernet2.train(
        scenes, "CenterNet2_demo", output=tmp_path / "good", device="cuda", opts=opts
    )
    assert centernet2.evaluate(trained.folder, scenes, split="train")["segm"]["AP50"] > 50
    opts = ["SOLVER.BASE_LR", 1e12, "SOLVER.MAX_ITER", 60, "TEST.EVALUATIONS", 1]
    with pytest.raises(TrainingError, match="too high a learning rate"):
        centernet2.train(
            scenes, "CenterNet2_demo", output=tmp_path / "bad", device="cuda", opts=opts
        )
    assert not list(tmp_path.glob("bad/*.pth"))
