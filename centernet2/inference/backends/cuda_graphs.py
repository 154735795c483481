"""Capturing a model's GPU work once per input shape, and replaying it without Python."""

import functools
import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from centernet2.inference.backends.model_signature import ModelSignature
from centernet2.utils.logging import logger

Tensors = dict[Any, Tensor]

# COCO's multi-scale training has up to 276 padded shapes.
_MAX_GRAPHS = 320
_ALIGNMENT_BYTES = 256
# All caches use one side stream per device, on which only one thread may work at a time.
_STREAM_LOCK = threading.RLock()


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors


class CudaGraphCache:
    """The CUDA graphs of one model. They share one memory pool and one input buffer.

    Graphs read the model's weights in place, so training or loading weights leaves them valid.

    Args:
        warm_up_each_shape: run each input shape eagerly once before capturing it, as autotuners
            need. Otherwise only the first shape is, since eager runs cannot use the graphs' pool.

    Attributes:
        signature: of the model. Callers refresh it before `run`.
    """

    def __init__(self, model: nn.Module, warm_up_each_shape: bool = False) -> None:
        self.signature = ModelSignature(model)
        self._warm_up_each_shape = warm_up_each_shape
        self._graphs: OrderedDict[Hashable, _CapturedGraph] = OrderedDict()
        self._warmed_up: set[int] = set()
        self._uncapturable: set[Hashable] = set()
        self._addresses: object = None
        self._pool: Any = None
        self._input_buffer = torch.empty(0, dtype=torch.uint8)

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        """Delete all graphs, and return their memory to the device."""
        if self._pool is not None:
            self._graphs.clear()
            self._pool, self._input_buffer = None, torch.empty(0, dtype=torch.uint8)
            torch.cuda.empty_cache()

    def run(self, function: Callable[[Tensors], Tensors], inputs: Tensors) -> Tensors:
        """Return `function(inputs)`, whose GPU work is done exactly once.

        Args:
            function: the same on every call. It must depend only on `inputs` and the model. If it
                synchronizes with the host, it is run eagerly.
            inputs: tensors on the model's device.
        """
        if (addresses := self.signature.get_addresses()) != self._addresses:
            self.clear()
            self._warmed_up.clear()
            self._addresses = addresses
        attribute_values = self.signature.get_attribute_values()
        key = attribute_values, *((name, item.shape, item.dtype) for name, item in inputs.items())
        with _use_side_stream(next(iter(inputs.values())).device):
            if key not in self._graphs:
                if attribute_values in self._uncapturable or self._needs_warm_up(
                    key, attribute_values
                ):
                    return function(inputs)
                try:
                    self._add_graph(key, function, inputs)
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError as error:
                    cause = str(error).partition("\n")[0]
                    logger.info(f"Running without CUDA graphs, since capture failed: {cause}")
                    self._uncapturable.add(attribute_values)
                    self.clear()
                    return function(inputs)
                if self.signature.get_addresses() != addresses:
                    # A replay would not repeat an assignment, such as of a `grad` that was None.
                    self._uncapturable.add(attribute_values)
            self._graphs.move_to_end(key)
            captured = (
                self._graphs.pop(key)
                if attribute_values in self._uncapturable
                else self._graphs[key]
            )
            for name, static_input in captured.inputs.items():
                static_input.copy_(inputs[name])
            captured.graph.replay()
            # The next replay of any graph in the pool may overwrite them.
            return {name: output.clone() for name, output in captured.outputs.items()}

    def _needs_warm_up(self, key: Hashable, attribute_values: Hashable) -> bool:
        """True once. cuBLAS and cuDNN create per-thread handles, which a capture does not allow."""
        is_per_shape = self._warm_up_each_shape or torch.backends.cudnn.benchmark
        entry = hash((threading.get_ident(), key if is_per_shape else attribute_values))
        is_new = entry not in self._warmed_up
        self._warmed_up.add(entry)
        return is_new

    def _add_graph(
        self, key: Hashable, function: Callable[[Tensors], Tensors], inputs: Tensors
    ) -> None:
        sizes = [-(-item.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for item in inputs.values()]
        # A pool is released with its last graph.
        if sum(sizes) > len(self._input_buffer) or not self._graphs:
            # Smaller shapes fit into the blocks of the largest, but not the other way around.
            self.clear()
            torch.cuda.empty_cache()
            self._pool = torch.cuda.graph_pool_handle()
            self._input_buffer = next(iter(inputs.values())).new_empty(
                sum(sizes), dtype=torch.uint8
            )
        slots = self._input_buffer[: sum(sizes)].split(sizes)
        static_inputs = {
            name: slot[: item.nbytes].view(item.dtype).view(item.shape)
            for (name, item), slot in zip(inputs.items(), slots, strict=True)
        }
        with _capture(self._pool) as graph:
            outputs = function(static_inputs)
        self._graphs[key] = _CapturedGraph(graph, static_inputs, outputs)
        if len(self._graphs) > _MAX_GRAPHS:
            self._graphs.popitem(last=False)


@contextmanager
def _capture(pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    """`torch.cuda.graph` without its device-wide sync, and with recovery from a failed capture."""
    graph, had_gc = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # Destroying another graph would invalidate the capture.
    try:
        # Data loader threads keep pinning memory, and libraries load kernels for new shapes.
        graph.capture_begin(pool, capture_error_mode="relaxed")
        try:
            yield graph
        except BaseException:
            with suppress(RuntimeError):  # The first error names the cause.
                _end_capture(graph, pool)
            raise
        _end_capture(graph, pool)
    finally:
        if had_gc:
            gc.enable()


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # PyTorch leaves the allocator and the random generator in capture mode when it raises here.
        # A successful capture resets the generator.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        with _capture(torch.cuda.graph_pool_handle()):
            torch.zeros(1, device="cuda")
        raise


@contextmanager
def _use_side_stream(device: torch.device) -> Iterator[None]:
    """Order the enclosed work within the caller's stream. The default one cannot be captured."""
    with _STREAM_LOCK, torch.cuda.device(device):
        caller, side = torch.cuda.current_stream(), _get_side_stream(device)
        side.wait_stream(caller)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            caller.wait_stream(side)


@functools.cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
