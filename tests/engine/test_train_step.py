"""Padded batches, which CUDA graphs take, and recovery from running out of GPU memory."""

import pytest
import torch
from detectron2.utils.events import EventStorage
from small_models import (
    SAMPLE_ALL,
    VARIANTS,
    build_small_config,
    build_small_model,
    build_train_step,
    make_training_batch,
)

from centernet2.engine import launch
from centernet2.engine.static_batch import BatchPacker, unpack_batch
from centernet2.errors import TrainingError
from centernet2.modeling.preprocessing import get_padding_multiple
from centernet2.ops import host_sync
from centernet2.ops.modes import use_static_shapes

PADDED_VARIANTS = [
    *(variant for variant in VARIANTS if variant[0] != "KeypointTriplets"),
    ("CenterNet2", {"MODEL.CENTERNET.MORE_POS": True, "INPUT.NOT_CLAMP_BOX": True}),
]


def compute_losses_and_gradients(model, batch):
    torch.manual_seed(0)
    with EventStorage():
        losses = model(batch)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return losses, torch.autograd.grad(sum(losses.values()), parameters, materialize_grads=True)


@pytest.mark.parametrize(("name", "overrides"), PADDED_VARIANTS)
def test_padding_changes_neither_losses_nor_gradients(name, overrides, monkeypatch):
    cfg = build_small_config(name, overrides=SAMPLE_ALL | overrides | {"MODEL.MASK_ON": False})
    batch = make_training_batch()
    batch[1]["image"] = batch[1]["image"][:, :70, :100]
    batch[1]["instances"]._image_size = (70, 100)
    expected = compute_losses_and_gradients(build_small_model(cfg), batch)
    monkeypatch.setattr(host_sync, "_SYNCHRONOUS_DEVICES", set())
    model = build_small_model(cfg)
    tensors = BatchPacker(get_padding_multiple(model), torch.device("cpu")).pack(batch)
    assert tensors["gt_boxes"].shape == tensors["ignore_regions"].shape == (2, 16, 4)
    tensors["image"][1, :, 70:] = 255  # Padding holds arbitrary values.
    with use_static_shapes():
        actual = compute_losses_and_gradients(model, unpack_batch(tensors))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def run_step_with_memory_for(image_count, overrides):
    """One step on a batch of 4. A larger micro-batch fails once its gradients have been added."""
    step = build_train_step(
        build_small_config("CenterNetDetector", overrides=overrides), [make_training_batch() * 2]
    )
    accumulate = step._accumulate

    def accumulate_within_memory(batch):
        scalars = accumulate(batch)
        if len(batch) > image_count:
            raise torch.OutOfMemoryError
        return scalars

    step._accumulate = accumulate_within_memory
    with EventStorage():
        step.run_step()
    return step


def test_out_of_memory_halves_the_micro_batch_and_repeats_the_step():
    unfrozen_norms = {"MODEL.TIMM.FREEZE_BATCH_NORM": False}
    expected = run_step_with_memory_for(1, unfrozen_norms | {"SOLVER.ACCUMULATION": 4})
    actual = run_step_with_memory_for(1, unfrozen_norms | {"SOLVER.AUTO_ACCUMULATION": True})
    assert actual.accumulation_steps == 4
    assert actual.metrics["total_loss"] == expected.metrics["total_loss"]
    torch.testing.assert_close(
        actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(("is_automatic", "micro_batch"), [(True, 1), (False, 4)])
def test_unrecoverable_out_of_memory_raises_training_error(is_automatic, micro_batch):
    with pytest.raises(
        TrainingError, match=f"Out of GPU memory with a micro-batch of {micro_batch}"
    ):
        run_step_with_memory_for(0, {"SOLVER.AUTO_ACCUMULATION": is_automatic})


@pytest.mark.parametrize(
    ("device", "opts", "backend"),
    [("cpu", [], "gloo"), (None, ["MODEL.DEVICE", "cpu"], "gloo"), (None, [], "nccl")],
)
def test_backend_matches_requested_device(device, opts, backend, monkeypatch):
    def report_backend(name, *args, **kwargs):
        raise LookupError(name)

    for key, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(key, str(value))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "29500")
    monkeypatch.setattr(launch, "_connect_store", lambda *args: torch.distributed.HashStore())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.distributed, "init_process_group", report_backend)
    requested = launch.get_requested_device(None, device, opts)
    with pytest.raises(LookupError, match=backend), launch.join_torchrun_group(requested):
        pass
