"""Running a PyTorch model on views of images, in eager, `torch.compile` or CUDA graph mode."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from centernet2.config import get_value
from centernet2.data.image_io import BgrImage
from centernet2.errors import ConfigError
from centernet2.inference.backends.base import Backend, InferenceOptions, ViewInput
from centernet2.inference.backends.core import (
    InferenceCore,
    Outputs,
    build_instances,
    remove_padding,
)
from centernet2.inference.backends.cuda_graphs import CudaGraphCache
from centernet2.inference.views import TestTimeTransform, build_views
from centernet2.modeling.graph_support import get_cuda_graph_blocker, get_static_shape_blocker
from centernet2.modeling.layers.folding import FoldedWeights, FrozenNorms
from centernet2.modeling.preprocessing import compute_padded_shape, get_padding_multiple
from centernet2.modeling.spec import get_class_spec
from centernet2.ops.host_sync import copy_to_device_async
from centernet2.ops.kernels import can_use_triton
from centernet2.ops.modes import use_gpu_kernels, use_static_shapes
from centernet2.ops.nms_ops import MAX_TRITON_OUTPUTS
from centernet2.ops.onednn import plain_kernels

_MASK_CHUNK_SIZE = 128
_MAX_COMPILATIONS = 64
_NO_SUPPRESSION = {"test_soft_nms": False, "test_nms_thresh": 0.0, "test_topk_per_image": -1}
_MAX_DEFAULT_BATCH_SIZE = 8
# About eight times ResNet-50's activations, which leaves room for larger models and wide images.
_GPU_BYTES_PER_PIXEL = 2500


class TorchBackend(Backend):
    """The PyTorch inference backend. Thread-safe: a lock serializes calls."""

    def __init__(self, model: nn.Module, cfg: CfgNode) -> None:
        self._core, self._cfg = InferenceCore(model), cfg
        self._spec = get_class_spec(type(model))
        self._lock = threading.RLock()
        self._folded_weights, self._frozen_norms = FoldedWeights(model), FrozenNorms(model)
        self._graphs = CudaGraphCache(model, warm_up_each_shape=cfg.TEST.COMPILE)
        self._supports_static_shapes = get_static_shape_blocker(model) is None
        graph_blocker = get_cuda_graph_blocker(model)
        self._supports_graphs = graph_blocker is None
        if cfg.TEST.CUDA_GRAPHS and self._device.type != "cuda":
            raise ConfigError("TEST.CUDA_GRAPHS needs an NVIDIA GPU.")
        if cfg.TEST.CUDA_GRAPHS and graph_blocker:
            raise ConfigError(f"TEST.CUDA_GRAPHS is not possible with {graph_blocker}.")
        self._padding_multiple = get_padding_multiple(model)
        if cfg.TEST.COMPILE:
            self._core.require_static_shapes("TEST.COMPILE")
            self._compiled = torch.compile(self._core.detect_batch, fullgraph=True)
            self._has_folded_for: set[bool] = set()
            # The compiled graph pads for itself, so that it knows which sides are divisible.
            self._padding_multiple = None

    @property
    def _device(self) -> torch.device:
        return self._core.model.device

    def resolve_batch_size(self, requested: int) -> int:
        """The default is 1, or on an NVIDIA GPU as many test-size inputs as its memory allows."""
        if requested or self._device.type != "cuda":
            return requested or 1
        pixels = max(view.shape[0] * view.shape[1] for view in build_views((768, 1024), self._cfg))
        memory = torch.cuda.get_device_properties(self._device).total_memory
        return max(min(memory // (pixels * _GPU_BYTES_PER_PIXEL), _MAX_DEFAULT_BATCH_SIZE), 1)

    def get_input_shape(self, view: TestTimeTransform) -> tuple[int, int]:
        return compute_padded_shape([view.shape], self._padding_multiple or 1)

    def inference(
        self, image: BgrImage, view: TestTimeTransform, options: InferenceOptions
    ) -> Instances:
        return self.launch([ViewInput(image, view, options)])[0]()

    def launch(self, batch: Sequence[ViewInput]) -> list[Callable[[], Instances]]:
        try:
            return self._launch(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1 and not self._graphs:
                raise
        with self._lock:
            self._graphs.clear()
        return [getter for item in batch for getter in self._launch([item])]

    def segment(self, image: BgrImage, view: TestTimeTransform, instances: Instances) -> Tensor:
        model, masks = self._core.model, []
        boxes = view.apply_boxes(instances.pred_boxes.tensor)
        with self._enter_inference_modes(), self._frozen_norms.activate():
            item = {"image": view.apply_image(image, self._cfg, self._device).permute(2, 0, 1)}
            features = model.backbone(model.preprocess_image([item]).tensor)
            for indices in torch.arange(len(instances)).split(_MASK_CHUNK_SIZE):
                chunk = Instances(
                    view.shape,
                    pred_boxes=Boxes(boxes[indices]),
                    pred_classes=instances.pred_classes[indices],
                ).to(self._device)
                (segmented,) = model.roi_heads.forward_with_given_boxes(features, [chunk])
                masks.append(segmented.pred_masks[:, 0].float().cpu())
        return torch.cat(masks).flip(2) if view.hflip else torch.cat(masks)

    def _launch(self, batch: Sequence[ViewInput]) -> list[Callable[[], Instances]]:
        options, device = batch[0].options, self._device
        attributes = {
            "test_topk_per_image": options.max_detections,
            "test_multi_scale": options.is_tta,
            "mask_on": options.masks,
            **({} if options.applies_nms else _NO_SUPPRESSION),
        }
        with self._enter_inference_modes(), self._core.override_attributes(**attributes):
            images = [item.view.apply_image(item.image, self._cfg, device) for item in batch]
            thresholds = (
                None
                if options.thresholds is None
                else copy_to_device_async(options.thresholds.contiguous(), device)
            )
            if not self._uses_static_shapes(images[0], options):
                items = [_build_model_input(*pair) for pair in zip(images, batch, strict=True)]
                with (
                    self._core.override_attributes(test_score_thresh=thresholds),
                    self._frozen_norms.activate(),
                ):
                    results = self._core.detect(items)
                return [functools.partial(instances.to, "cpu") for instances in results]
            inputs = self._stack_images(images)
            if thresholds is not None:
                inputs["thresholds"] = thresholds
            outputs = self._run_static(inputs, options)
            outputs = {
                name: column.to("cpu", non_blocking=True) for name, column in outputs.items()
            }
            copied = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

        def get_instances(index: int, shape: tuple[int, int]) -> Instances:
            if copied is not None:
                copied.synchronize()
            return build_instances(
                remove_padding({name: column[index] for name, column in outputs.items()}), shape
            )

        return [
            functools.partial(get_instances, index, item.view.shape)
            for index, item in enumerate(batch)
        ]

    def _uses_static_shapes(self, image: Tensor, options: InferenceOptions) -> bool:
        if options.centers is not None or (options.is_tta and self._spec.has_builtin_tta):
            return False
        if self._cfg.TEST.COMPILE:
            return not options.is_tta
        return self._can_use_gpu_path(image, options)

    def _can_use_gpu_path(self, image: Tensor, options: InferenceOptions) -> bool:
        """Whether the Triton kernels apply, with a bounded output size and no unknown code."""
        if not (self._supports_static_shapes and options.applies_nms and can_use_triton(image)):
            return False
        if (max_detections := options.max_detections) is None:
            max_detections = get_value(self._cfg, self._spec.max_detections_key)
        self._graphs.signature.refresh()
        is_known = bool(self._cfg.TEST.CUDA_GRAPHS) or not self._graphs.signature.has_user_code
        return is_known and 0 < max_detections <= MAX_TRITON_OUTPUTS

    def _stack_images(self, images: list[Tensor]) -> dict[str, Tensor]:
        if self._padding_multiple is None:
            return {"images": torch.stack(images)}
        sizes = [image.shape[:2] for image in images]
        batch = images[0].new_empty(
            len(images), *compute_padded_shape(sizes, self._padding_multiple), 3
        )
        for target, image, (height, width) in zip(batch, images, sizes, strict=True):
            target[:height, :width] = image
        return {
            "images": batch,
            "image_sizes": copy_to_device_async(torch.tensor(sizes), batch.device),
        }

    def _run_static(self, inputs: dict[str, Tensor], options: InferenceOptions) -> Outputs:
        with use_static_shapes():
            if self._cfg.TEST.COMPILE and options.masks not in self._has_folded_for:
                # This folds the weights, which would otherwise become a part of the graph.
                with plain_kernels():
                    self._core.detect_batch(**inputs)
                self._has_folded_for.add(options.masks)
            if self._supports_graphs and self._can_use_gpu_path(inputs["images"], options):
                return self._graphs.run(self._detect_batch, inputs)
            return self._detect_batch(inputs)

    def _detect_batch(self, inputs: dict[str, Tensor]) -> Outputs:
        if not self._cfg.TEST.COMPILE:
            with self._frozen_norms.activate():
                return self._core.detect_batch(**inputs)
        # PyTorch would compile for the first size alone, and again when each side first changes.
        torch._dynamo.maybe_mark_dynamic(inputs["images"], [1, 2])
        # All models in a process count against one recompile limit, above which `fullgraph` raises.
        with torch._dynamo.config.patch(recompile_limit=_MAX_COMPILATIONS):
            return self._compiled(**inputs)

    @contextmanager
    def _enter_inference_modes(self) -> Iterator[None]:
        device, test_cfg = self._device, self._cfg.TEST
        with self._lock, torch.no_grad(), ExitStack() as modes:
            modes.enter_context(use_gpu_kernels(test_cfg.CUDA_GRAPHS is not False))
            # Casts that are cached during a capture would be freed under the graph.
            modes.enter_context(
                torch.autocast(device.type, cache_enabled=False, enabled=test_cfg.AMP)
            )
            modes.enter_context(
                torch.cuda.device(device) if device.type == "cuda" else nullcontext()
            )
            # The CPU's float32 kernels cache their own weights. A GPU folds them on every call,
            # which costs less than checking a cache and cannot go stale.
            if test_cfg.COMPILE or (test_cfg.AMP and device.type == "cpu"):
                if self._folded_weights.invalidate_if_stale() and test_cfg.COMPILE:
                    self._graphs.clear()
                    self._has_folded_for.clear()
                modes.enter_context(self._folded_weights.activate())
            yield


def _build_model_input(pixels: Tensor, source: ViewInput) -> dict[str, Any]:
    item = {"image": pixels.permute(2, 0, 1)}
    if (centers := source.options.centers) is not None:
        points = source.view.apply_boxes(centers[:, :2].repeat(1, 2))[:, :2]
        item["centers"] = torch.column_stack([points, centers[:, 2]])
    return item
