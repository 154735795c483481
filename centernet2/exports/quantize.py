"""Post-training INT8 quantization of a traced graph, with NNCF."""

import contextlib
import copy
import logging
import re
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import nncf
import numpy as np
import onnx
from onnx import helper, numpy_helper

from centernet2.exports.library_warnings import suppress_library_warnings
from centernet2.inference.backends.runtimes import Arrays

# Layers that output scores, boxes or sampling offsets. They are small and sensitive to rounding.
_OUTPUT_LAYERS = re.compile(
    r"\b(agn_hm|anchor_deltas|bbox_pred|cls_logits|cls_score|embedding|objectness_logits|predictor"
    r"|box_pooler|\w*offset)\b"
)
_UNSQUEEZE_AXES = np.array([0, 2])
# SmoothQuant's migration strength, as in its paper (Xiao et al., arXiv 2211.10438).
_SMOOTH_QUANT_ALPHA = 0.5


class GraphQuantizer:
    """Quantizes groups of consecutive layers of the backbone and of the heads' hidden layers.

    Box decoding and NMS compute pixel coordinates, and stay in float32. In a transformer, so do
    attention, the norms and the residual stream, whose outlier channels 8 bits cannot represent.

    Args:
        graph: from `trace_model`. It is modified in place.
        group_count: the number of groups, which have equal numbers of layers.
        build_inputs: maps a calibration sample to the graph's inputs.
    """

    def __init__(
        self, graph: onnx.ModelProto, group_count: int, build_inputs: Callable[[Any], Arrays]
    ) -> None:
        _replace_gemm_with_conv(graph.graph)
        self._graph, self._build_inputs = graph, build_inputs
        weight_names = {tensor.name for tensor in graph.graph.initializer}
        nodes = [node for node in graph.graph.node if not _OUTPUT_LAYERS.search(node.name)]
        layer_nodes = [node for node in nodes if _is_layer(node, weight_names)]
        self._is_transformer = any(node.op_type == "MatMul" for node in layer_nodes)
        # A layer that runs on several pyramid levels has several nodes, and one weight.
        layers = dict.fromkeys(node.input[1] for node in layer_nodes)
        self._group_by_weight = {
            name: index * group_count // len(layers) for index, name in enumerate(layers)
        }
        self._group_by_node: dict[str, int] = {}
        group = 0
        for node in nodes:
            is_layer = _is_layer(node, weight_names)
            group = self._group_by_weight[node.input[1]] if is_layer else group
            is_in_cnn = node.name.startswith("backbone") and not self._is_transformer
            if is_layer or is_in_cnn or node.op_type == "Relu":
                self._group_by_node[node.name] = group

    def count_layers(self, groups: Collection[int]) -> int:
        """Return the number of convolutions and linear layers in `groups`."""
        return sum(group in groups for group in self._group_by_weight.values())

    def quantize(self, groups: Collection[int], samples: Sequence[Any]) -> onnx.ModelProto:
        """Return a graph in which `groups` are quantized, with activation ranges from `samples`."""
        logging.getLogger("nncf").setLevel(logging.ERROR)
        names = (node.name for node in self._graph.graph.node)
        float_nodes = [name for name in names if self._group_by_node.get(name) not in groups]
        # NNCF prints progress bars to stdout.
        with contextlib.redirect_stdout(sys.stderr), suppress_library_warnings():
            return nncf.quantize(
                copy.deepcopy(self._graph),
                nncf.Dataset(samples, self._build_inputs),
                preset=nncf.QuantizationPreset.MIXED,
                subset_size=len(samples),
                model_type=nncf.ModelType.TRANSFORMER if self._is_transformer else None,
                ignored_scope=nncf.Scope(names=float_nodes, validate=False),
                advanced_parameters=nncf.AdvancedQuantizationParameters(
                    # CPUs without VNNI overflow on full 8-bit weights.
                    overflow_fix=nncf.OverflowFix.ENABLE,
                    # Bias correction fails on a mask head, whose per-class outputs seem constant.
                    disable_bias_correction=True,
                    smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(
                        matmul=_SMOOTH_QUANT_ALPHA
                    ),
                ),
            )


def _is_layer(node: onnx.NodeProto, weight_names: Collection[str]) -> bool:
    """Return whether `node` is a convolution, or a linear layer on the backbone's tokens."""
    if node.op_type == "MatMul":
        # The encoder itself multiplies by a constant, to resize the position embedding.
        is_linear = node.name.startswith("backbone") and "encoder/" not in node.name
        return is_linear and node.input[1] in weight_names
    return node.op_type in ("Conv", "ConvTranspose")


def _replace_gemm_with_conv(graph: onnx.GraphProto) -> None:
    """Without VNNI, OpenVINO accelerates INT8 convolutions but not INT8 linear layers."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        is_linear = node.op_type == "Gemm" and node.input[1] in weights
        if is_linear and not _OUTPUT_LAYERS.search(node.name):
            shape = weights[node.input[1]].dims
            shape[:] = [*shape[:2], 1, 1]
            nodes += _build_conv_nodes(node)
        else:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _build_conv_nodes(linear: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Compute `linear` as a 1x1 convolution, with its [R, C] input reshaped to [1, C, R, 1]."""
    axes = f"{linear.name}_axes"
    steps: list[tuple[str, list[str], dict[str, Any]]] = [
        ("Unsqueeze", [axes], {}),
        ("Transpose", [], {"perm": [0, 3, 1, 2]}),
        ("Conv", linear.input[1:], {}),
        ("Transpose", [], {"perm": [0, 2, 3, 1]}),
        ("Squeeze", [axes], {}),
    ]
    names = [f"{linear.name}_{index}" for index in range(len(steps))]
    values = [linear.input[0], *names[:-1], linear.output[0]]
    axes_tensor = numpy_helper.from_array(_UNSQUEEZE_AXES)
    nodes = [helper.make_node("Constant", [], [axes], axes, value=axes_tensor)]
    for index, (operator, other_inputs, attributes) in enumerate(steps):
        inputs, outputs = [values[index], *other_inputs], [values[index + 1]]
        nodes.append(helper.make_node(operator, inputs, outputs, names[index], **attributes))
    return nodes
