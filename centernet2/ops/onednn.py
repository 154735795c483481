"""PyTorch's oneDNN operators, and the predicate for the optimized CPU kernels.

These operators are private to PyTorch, so only this module refers to them, and they are used only
after a self-test against the public ones.

oneDNN repacks unpacked weights on every call. The packed layout depends on the input shape, and
converting between two packed layouts can take 50 times as long as the convolution, so the cache
always packs from the unpacked weight.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from centernet2.ops.modes import plain_kernels as plain_kernels  # Its documented location.
from centernet2.ops.modes import uses_plain_kernels


class ConvParams(NamedTuple):
    """A convolution's hyperparameters, in the order of `F.conv2d`'s arguments."""

    stride: Sequence[int] = (1, 1)
    padding: Sequence[int] = (0, 0)
    dilation: Sequence[int] = (1, 1)
    groups: int = 1


def can_use_cpu_kernels(x: Tensor) -> bool:
    """Return whether `x` is a non-empty float32 CPU tensor in eager mode, and oneDNN works."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and x.device.type == "cpu"
        and x.dtype == torch.float32
        and x.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and not uses_plain_kernels()
        and _run_self_test()
    )


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_params: ConvParams,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Fused convolution, residual sum and ReLU, without gradients.

    Args:
        x: [N, C, H, W], channels-last.
        weight: [C', C / groups, kH, kW], packed or unpacked.
        bias: [C'] or None.
        conv_params: stride, padding, dilation and groups.
        residual: [N, C', H', W'], added before ReLU. It may be overwritten with the result.
        relu: whether to apply ReLU.

    Returns:
        [N, C', H', W'], channels-last.
    """
    stride, padding, dilation, groups = conv_params
    operands = (weight, bias, padding, stride, dilation, groups)
    if residual is None:
        return torch.ops.mkldnn._convolution_pointwise(
            x, *operands, "relu" if relu else "none", [], ""
        )
    residual = residual.contiguous(memory_format=torch.channels_last)
    return torch.ops.mkldnn._convolution_pointwise_.binary(
        residual, x, *operands, "add", None, "relu" if relu else None, [], None
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias` for `x` [R, C] and `weight` [C', C], without gradients."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def pack_matrix(matrix: Tensor, row_count: int) -> Tensor:
    """Return `matrix` packed as the `weight` of a `linear` whose input has `row_count` rows."""
    return torch.ops.mkldnn._reorder_linear_weight(matrix, row_count)


class PackedWeightCache:
    """A convolution's weight, in each packed layout that its inputs require; usually one."""

    _MAX_LAYOUTS = 3

    def __init__(self, weight_shape: Sequence[int], conv_params: ConvParams) -> None:
        self._weight_shape, self._conv_params = tuple(weight_shape), conv_params
        self._packed: dict[bytes, Tensor] = {}

    def get_packed_weight(self, x: Tensor, make_weight: Callable[[], Tensor]) -> Tensor:
        """Return the weight packed for input `x`. `make_weight` is called on a cache miss."""
        layout = _query_layout(
            self._weight_shape, self._conv_params, x.shape, torch.get_num_threads()
        )
        packed = self._packed.get(layout)
        if packed is None:
            packed = _pack_weight(make_weight(), self._conv_params, x.shape)
            self._packed = dict([*self._packed.items(), (layout, packed)][-self._MAX_LAYOUTS :])
        return packed

    def __getstate__(self) -> dict[str, object]:
        """Packed tensors cannot be copied or pickled."""
        return vars(self) | {"_packed": {}}


def _pack_weight(weight: Tensor, conv_params: ConvParams, input_shape: Sequence[int]) -> Tensor:
    stride, padding, dilation, groups = conv_params
    return torch.ops.mkldnn._reorder_convolution_weight(
        weight, padding, stride, dilation, groups, list(input_shape)
    )


@functools.lru_cache(maxsize=16384)
def _query_layout(
    weight_shape: Sequence[int],
    conv_params: ConvParams,
    input_shape: Sequence[int],
    thread_count: int,
) -> bytes:
    """Return oneDNN's layout descriptor. `thread_count` affects it, so it is in the cache key."""
    packed = _pack_weight(torch.empty(weight_shape), conv_params, input_shape)
    return torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()


@functools.cache
def _run_self_test() -> bool:
    x = torch.linspace(-1, 1, 64).view(1, 4, 4, 4).contiguous(memory_format=torch.channels_last)
    matrix = torch.linspace(-1, 2, 16).view(4, 4)
    weight, bias = matrix[:, :, None, None], matrix[0]
    reference = F.conv2d(x, weight, bias)
    try:
        packed_weight = PackedWeightCache(weight.shape, ConvParams()).get_packed_weight(
            x, lambda: weight
        )
        packed_matrix = pack_matrix(matrix, len(matrix))
        pairs = [
            (conv2d(x, weight, bias, ConvParams(), relu=True), reference.relu()),
            (conv2d(x, weight, bias, ConvParams(), x.clone(), relu=True), (reference + x).relu()),
            (linear(matrix, matrix.T, bias), matrix @ matrix + bias),
            (conv2d(x, packed_weight, bias, ConvParams()), reference),
            (linear(matrix, packed_matrix), matrix @ matrix.T),
        ]
    except (AttributeError, RuntimeError, TypeError):
        return False
    return all(torch.allclose(actual, expected, atol=1e-4) for actual, expected in pairs)
