"""The forward and backward pass of one micro-batch, replayed from a CUDA graph where possible."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from centernet2.data.batches import Batch
from centernet2.data.transfer import move_to_device
from centernet2.engine.feature_cache import find_frozen_backbone, use_cached_features
from centernet2.engine.static_batch import BatchPacker, unpack_batch
from centernet2.inference.backends.cuda_graphs import CudaGraphCache
from centernet2.modeling.graph_support import get_static_shape_blocker
from centernet2.modeling.layers.folding import FrozenNorms
from centernet2.modeling.preprocessing import get_padding_multiple
from centernet2.modeling.scalar_logging import defer_scalars
from centernet2.modeling.two_stage.box_predictor import BoxPredictor
from centernet2.ops.kernels import can_use_triton
from centernet2.ops.modes import use_gpu_kernels, use_static_shapes

Scalars = dict[tuple[str, str], Tensor]
"""By (group, name). The groups are `LOSS`, `HEALTH` and `LOGGED`."""

LOSS, HEALTH, LOGGED = "loss", "health", "logged"


class ForwardBackward:
    """Adds a micro-batch's gradients to the parameters' `grad`.

    Args:
        model: returns a dict of losses. It may be wrapped in `DistributedDataParallel`.
        scale_loss: applied to the total loss before the backward pass.

    Attributes:
        graphs: the captured passes.
        keeps_gradients: whether `grad` tensors must be zeroed in place, as graphs write to them.
    """

    def __init__(
        self, cfg: CfgNode, model: nn.Module, scale_loss: Callable[[Tensor], Tensor]
    ) -> None:
        self._model, self._scale_loss = model, scale_loss
        self._parameter = next(model.parameters())
        self._mixed_precision = cfg.SOLVER.AMP.ENABLED
        self._uses_gpu_kernels = cfg.SOLVER.CUDA_GRAPHS
        self._frozen_norms = FrozenNorms(model)
        self._frozen_backbone = find_frozen_backbone(model)
        self._dense_head: Any = next(
            (module for module in model.modules() if hasattr(module, "center_probability")), None
        )
        self.graphs = CudaGraphCache(model)
        unwrapped = model.module if isinstance(model, DistributedDataParallel) else model
        self._supports_static_shapes = get_static_shape_blocker(unwrapped) is None
        self._packer = None
        if _allows_graphs(cfg, model) and (multiple := get_padding_multiple(model)):
            self._packer = BatchPacker(multiple, self._parameter.device)
        self.keeps_gradients = self._packer is not None and self._uses_static_shapes()

    def __call__(self, batch: Batch) -> Scalars:
        """Return detached scalars on the device. The first is the unscaled "total_loss"."""
        is_static = self._uses_static_shapes()
        shape_mode = use_static_shapes() if is_static else nullcontext()
        with use_gpu_kernels(self._uses_gpu_kernels), shape_mode:
            if is_static and self._packer is not None:
                return self.graphs.run(self._run_packed, self._packer.pack(batch))
            if not self._parameter.is_cpu:
                batch = [move_to_device(item, self._parameter.device) for item in batch]
            return self._run(batch)

    def disable_graphs(self) -> bool:
        """Free the graphs and run eagerly from now on. Returns whether that changed anything."""
        had_graphs = self.keeps_gradients
        self.graphs.clear()
        self._packer, self.keeps_gradients = None, False
        return had_graphs

    def _uses_static_shapes(self) -> bool:
        with use_gpu_kernels(self._uses_gpu_kernels):
            if not (self._supports_static_shapes and can_use_triton(self._parameter)):
                return False
        self.graphs.signature.refresh()
        return not self.graphs.signature.has_user_code

    def _run_packed(self, tensors: dict[str, Tensor]) -> Scalars:
        return self._run(unpack_batch(tensors))

    def _run(self, batch: Batch) -> Scalars:
        with defer_scalars() as logged, self._frozen_norms.activate():
            autocast = torch.autocast(self._parameter.device.type, enabled=self._mixed_precision)
            with autocast, use_cached_features(self._frozen_backbone, batch):
                losses = self._model(batch)
            total = torch.stack(list(losses.values())).sum()
            self._scale_loss(total).backward()
        scalars = {(LOSS, name): loss for name, loss in {"total_loss": total, **losses}.items()}
        if self._dense_head is not None:
            scalars[HEALTH, "centre_probability"] = self._dense_head.center_probability
        scalars |= {(LOGGED, name): value for name, value in logged.items()}
        return {key: value.detach() for key, value in scalars.items()}


def _allows_graphs(cfg: CfgNode, model: nn.Module) -> bool:
    """Masks, per-image class lists and visualization need the host; DDP needs autograd's hooks."""
    predictors = (module for module in model.modules() if isinstance(module, BoxPredictor))
    return (
        not (cfg.MODEL.MASK_ON or cfg.VIS_PERIOD > 0 or cfg.DATASETS.IMAGE_LABELS)
        and not any(predictor.class_loss.uses_image_labels for predictor in predictors)
        and not isinstance(model, DistributedDataParallel)
    )
