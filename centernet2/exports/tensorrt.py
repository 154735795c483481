"""Rewrites the ONNX nodes that TensorRT's documentation excludes into equivalent supported ones.

Each rewrite records its replacement on a tape and returns the new outputs, or returns None for a
node that is already supported.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnxscript import ir

_MAX_TOPK = 3839
# Finite, because OpenVINO saturates infinite constants.
_MIN_SORT_KEY, _SELECTED_SORT_KEY = -1e38, -3e38

Outputs = Sequence[ir.Value] | None


def rewrite_for_tensorrt(graph: ir.Graph) -> None:
    """Rewrite the top-level nodes of `graph` in place. Its outputs do not change."""
    _cast_image_first(graph)
    for node in list(graph):
        if rewrite := _REWRITES.get(node.op_type):
            tape = ir.tape.Tape()
            if outputs := rewrite(tape, node):
                ir.convenience.replace_nodes_and_values(
                    graph, node, [node], tape.nodes, node.outputs, outputs
                )


def _cast_image_first(graph: ir.Graph) -> None:
    """Only `Cast` accepts uint8, so `Shape` nodes must read the float copy of the image."""
    image = graph.inputs[0]
    (cast,) = (node for node in image.consumers() if node.op_type == "Cast")
    graph.remove(cast)
    graph.insert_before(graph[0], cast)
    for node, index in list(image.uses()):
        if node is not cast:
            node.replace_input_with(index, cast.outputs[0])


def _rewrite_boolean_equal(tape: Any, node: ir.Node) -> Outputs:
    if node.inputs[0].dtype != ir.DataType.BOOL:
        return None
    return [tape.op("Not", [tape.op("Xor", node.inputs)])]


def _rewrite_integer_clip(tape: Any, node: ir.Node) -> Outputs:
    value, *bounds = node.inputs
    if value.dtype.is_floating_point():
        return None
    for operator, bound in zip(("Max", "Min"), bounds, strict=False):
        if bound is not None:
            value = tape.op(operator, [value, bound])
    return [tape.op("Identity", [value])]


def _rewrite_boolean_nonzero(tape: Any, node: ir.Node) -> Outputs:
    if node.inputs[0].dtype != ir.DataType.BOOL:
        return None
    return [tape.op("NonZero", [tape.op("Cast", node.inputs, {"to": ir.DataType.FLOAT})])]


def _rewrite_large_topk(tape: Any, node: ir.Node) -> Outputs:
    """Select `_MAX_TOPK` elements at a time, and exclude them from the following selections."""
    values, k = node.inputs[0], ir.convenience.get_const_tensor(node.inputs[1])
    if k is None or (total := k.numpy().item()) <= _MAX_TOPK:
        return None

    def make_constant(value: Any, dtype: type) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.array(value, dtype))})

    axis = {"axis": node.attributes.get_int("axis", -1)}
    keys = tape.op("Cast", [values], {"to": ir.DataType.FLOAT})
    if not node.attributes.get_int("largest", 1):
        keys = tape.op("Neg", [keys])
    # Padding is -inf, and must still rank above the elements that have been selected.
    keys = tape.op("Max", [keys, make_constant(_MIN_SORT_KEY, np.float32)])
    chunks: list[ir.Value] = []
    for start in range(0, total, _MAX_TOPK):
        if chunks:
            shape = tape.op("Shape", [chunks[-1]])
            updates = tape.op("Expand", [make_constant(_SELECTED_SORT_KEY, np.float32), shape])
            keys = tape.op("ScatterElements", [keys, chunks[-1], updates], axis)
        chunk_size = make_constant([min(_MAX_TOPK, total - start)], np.int64)
        chunks.append(tape.op_multi_out("TopK", [keys, chunk_size], axis, num_outputs=2)[1])
    indices = tape.op("Concat", chunks, axis)
    return tape.op("GatherElements", [values, indices], axis), indices


_REWRITES: dict[str, Callable[[Any, ir.Node], Outputs]] = {
    "Clip": _rewrite_integer_clip,
    "Equal": _rewrite_boolean_equal,
    "NonZero": _rewrite_boolean_nonzero,
    "TopK": _rewrite_large_topk,
}
