"""One training iteration: gradient accumulation, clipping and the optimizer step."""

import math
import time
from collections import deque
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.engine import SimpleTrainer
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, get_event_storage
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm

from centernet2.engine.forward_backward import LOGGED, LOSS, ForwardBackward, Scalars
from centernet2.engine.step_metrics import StepMetrics
from centernet2.errors import ConfigError, TrainingError
from centernet2.ops.host_sync import should_avoid_host_sync
from centernet2.utils.logging import logger

_CLIP_TYPES = ("value", "norm", "full_model")


class TrainStep(SimpleTrainer):
    """`SimpleTrainer` with mixed precision on any device, which skips non-finite updates.

    To avoid a host-device sync, a GPU iteration's metrics are read after the next is queued.

    Args:
        cfg: supplies mixed precision, gradient clipping and gradient accumulation.
        model, data_loader, optimizer: as for `SimpleTrainer`.

    Attributes:
        was_applied: whether the last flushed iteration updated the weights. Equal on all ranks.
        metrics: that iteration's metrics. Losses and `centre_probability` are means over ranks.
        unchecked_metrics: flushed metrics that `DivergenceCheckHook` has not consumed yet.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: nn.Module,
        data_loader: Iterable[Any],
        optimizer: torch.optim.Optimizer,
    ) -> None:
        super().__init__(model, data_loader, optimizer)
        self._clip_cfg = cfg.SOLVER.CLIP_GRADIENTS
        if self._clip_cfg.CLIP_TYPE not in _CLIP_TYPES:
            raise ConfigError(f"SOLVER.CLIP_GRADIENTS.CLIP_TYPE must be one of {_CLIP_TYPES}.")
        self._parameters: list[Any] = list(model.parameters())
        self._device = self._parameters[0].device
        self.accumulation_steps = cfg.SOLVER.ACCUMULATION
        self._auto_accumulation = cfg.SOLVER.AUTO_ACCUMULATION
        # The CPU's bfloat16 has the range of float32, and needs no scaling.
        self.grad_scaler = torch.amp.GradScaler(
            self._device.type, enabled=cfg.SOLVER.AMP.ENABLED and self._device.type != "cpu"
        )
        self.forward_backward = ForwardBackward(
            cfg, model, lambda loss: self.grad_scaler.scale(loss / self.accumulation_steps)
        )
        norm_types = (nn.BatchNorm2d, nn.SyncBatchNorm)
        norms = [module for module in model.modules() if isinstance(module, norm_types)]
        self._norm_buffers = [
            buffer for norm in norms if norm.training for buffer in norm.buffers()
        ]
        self.was_applied = True
        self.metrics: dict[str, float] = {}
        self.unchecked_metrics: deque[StepMetrics] = deque(maxlen=2)
        self._pending_metrics: deque[tuple[StepMetrics, EventStorage]] = deque()
        self._prepare_fused_state()

    def run_step(self) -> None:
        start_time = time.perf_counter()
        batch = next(self._data_loader_iter)
        storage = get_event_storage()
        storage.put_scalar("data_time", time.perf_counter() - start_time)

        snapshot = _Snapshot(self._norm_buffers)
        while (scalars := self._try_accumulate(batch)) is None:
            snapshot.restore_unless(torch.zeros((), dtype=torch.bool, device=self._device))
            self._reduce_memory_use(len(batch))
        self.grad_scaler.unscale_(self.optimizer)

        parameters = [parameter for parameter in self._parameters if parameter.grad is not None]
        metrics = {"grad_norm": get_total_norm([parameter.grad for parameter in parameters])}
        metrics |= {name: value for (group, name), value in scalars.items() if group != LOGGED}
        logged = {name: value for (group, name), value in scalars.items() if group == LOGGED}
        values = _all_reduce_mean(list(metrics.values()))
        # The first two are the gradient's norm and the total loss.
        self._update_weights(parameters, snapshot, is_finite=(values[0] + values[1]).isfinite())
        self.grad_scaler.update()
        self._pending_metrics.append(
            (StepMetrics([*metrics, *logged], _append_scalars(values, logged)), storage)
        )
        self.flush_metrics(lag=int(should_avoid_host_sync(values)))

    def flush_metrics(self, lag: int = 0) -> None:
        """Read and log the pending metrics, except those of the last `lag` iterations."""
        while len(self._pending_metrics) > lag:
            step_metrics, storage = self._pending_metrics.popleft()
            self.metrics, self.was_applied = step_metrics.metrics, step_metrics.was_applied
            self.unchecked_metrics.append(step_metrics)
            storage.put_scalars(
                **{name: value for name, value in self.metrics.items() if math.isfinite(value)}
            )

    def _update_weights(
        self, parameters: list[Tensor], snapshot: "_Snapshot", is_finite: Tensor
    ) -> None:
        is_fused = all(group.get("fused") for group in self.optimizer.param_groups)
        skips_on_device = is_fused and should_avoid_host_sync(is_finite)
        if skips_on_device:
            # A fused step reads this on the device, as it does for `GradScaler`.
            self.optimizer.found_inf = (~is_finite).float()
        if skips_on_device or is_finite:
            self._clip_gradients(parameters)
            self.optimizer.step()
        if skips_on_device or not is_finite:
            snapshot.restore_unless(is_finite)

    def _try_accumulate(self, batch: list[dict[str, Any]]) -> Scalars | None:
        """Compute the gradients over all micro-batches; None if the GPU ran out of memory.

        Returns:
            The mean of each loss, and the last micro-batch's other scalars.
        """
        self.optimizer.zero_grad(set_to_none=not self.forward_backward.keeps_gradients)
        size, results = len(batch) // self.accumulation_steps, []
        model = self.model
        try:
            for index in range(self.accumulation_steps):
                # Ranks all-reduce gradients only after the last micro-batch.
                is_last = index == self.accumulation_steps - 1
                is_distributed = isinstance(model, DistributedDataParallel)
                with model.no_sync() if is_distributed and not is_last else nullcontext():
                    results.append(self._accumulate(batch[index * size : (index + 1) * size]))
        except torch.OutOfMemoryError:
            return None  # Leaving the handler frees the activations that its traceback holds.
        if len(results) == 1:
            return results[0]
        keys = [key for key in results[0] if key[0] == LOSS]
        losses = torch.stack([result[key] for result in results for key in keys])
        return results[-1] | dict(zip(keys, losses.view(len(results), -1).mean(0), strict=True))

    def _reduce_memory_use(self, batch_size: int) -> None:
        """Halve the micro-batch if that is allowed, or else disable CUDA graphs, or else raise."""
        self.forward_backward.graphs.clear()
        # One rank cannot repeat an iteration: the others are inside its collective operations.
        can_split = self._auto_accumulation and comm.get_world_size() == 1
        if can_split and self.accumulation_steps < batch_size:
            counts = range(2 * self.accumulation_steps, batch_size + 1)
            self.accumulation_steps = next(count for count in counts if batch_size % count == 0)
            logger.warning(
                f"Out of GPU memory. Continuing with {self.accumulation_steps} micro-batches of "
                f"{batch_size // self.accumulation_steps}, for the same batch size of {batch_size}."
            )
        elif self.forward_backward.disable_graphs():
            logger.warning("Out of GPU memory. Continuing without CUDA graphs.")
        else:
            raise TrainingError(
                f"Out of GPU memory with a micro-batch of {batch_size // self.accumulation_steps}. "
                "Raise SOLVER.ACCUMULATION, or lower the input size."
            )

    def _accumulate(self, batch: list[dict[str, Any]]) -> Scalars:
        try:
            return self.forward_backward(batch)
        except (AssertionError, FloatingPointError) as error:
            # Detectron2's CascadeROIHeads raises on non-finite boxes.
            if "NaN" not in str(error):
                raise
            self.flush_metrics()
            self.was_applied = False
            raise TrainingError(f"{error} Lower SOLVER.BASE_LR.") from error

    def broadcast_norm_buffers(self) -> None:
        """Broadcast the batch norm statistics of rank 0, which writes the checkpoints."""
        if comm.get_world_size() > 1:
            for buffer in self._norm_buffers:
                dist.broadcast(buffer, src=0)

    def _clip_gradients(self, parameters: list[Tensor]) -> None:
        clip_cfg = self._clip_cfg
        if not clip_cfg.ENABLED:
            return
        if clip_cfg.CLIP_TYPE == "value":
            clip_grad_value_(parameters, clip_cfg.CLIP_VALUE)
            return
        for group in [parameters] if clip_cfg.CLIP_TYPE == "full_model" else parameters:
            clip_grad_norm_(group, clip_cfg.CLIP_VALUE, clip_cfg.NORM_TYPE)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "grad_scaler": self.grad_scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The optimizer's kernel depends on the current device, not on the checkpoint's.
        saved = state["optimizer"]
        kernels = {key: self.optimizer.defaults.get(key) for key in ("fused", "foreach")}
        groups = [group | kernels for group in saved["param_groups"]]
        self.optimizer.load_state_dict(saved | {"param_groups": groups})
        self._prepare_fused_state()
        if state["grad_scaler"]:
            self.grad_scaler.load_state_dict(state["grad_scaler"])

    def _prepare_fused_state(self) -> None:
        """Give each optimizer state tensor its parameter's strides, as fused kernels require.

        Also zero new momentum buffers, which a skipped first step would leave uninitialized.
        """
        for group in self.optimizer.param_groups:
            for weight in group["params"] if group.get("fused") else ():
                state = self.optimizer.state[weight]
                if group.get("momentum") and state.get("momentum_buffer") is None:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                for name, value in state.items():
                    if value.shape == weight.shape and value.stride() != weight.stride():
                        state[name] = torch.empty_like(weight).copy_(value)


class _Snapshot:
    """A restorable copy of many small tensors, concatenated per dtype to limit kernel launches."""

    def __init__(self, tensors: list[Tensor]) -> None:
        groups: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            groups.setdefault(tensor.dtype, []).append(tensor.view(-1))
        self._saved = [(group, torch.cat(group)) for group in groups.values()]

    def restore_unless(self, condition: Tensor) -> None:
        for group, saved in self._saved:
            values = torch.cat(group).where(condition, saved)
            torch._foreach_copy_(group, values.split(list(map(len, group))))


def _all_reduce_mean(scalars: list[Any]) -> Tensor:
    """Return the mean over ranks of each scalar, using one all-reduce."""
    stacked = torch.stack(scalars).detach().float()
    if comm.get_world_size() > 1:
        dist.all_reduce(stacked)
        stacked /= comm.get_world_size()
    return stacked


def _append_scalars(values: Tensor, scalars: dict[str, Tensor]) -> Tensor:
    return torch.cat([values, torch.stack(list(scalars.values()))]) if scalars else values
