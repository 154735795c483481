"""Traces a PyTorch model into an ONNX graph with a dynamic image height and width."""

import ast

import onnx
import torch
from torch import Tensor, nn

from centernet2.exports.operators import OPSET, TRANSLATIONS
from centernet2.exports.tensorrt import rewrite_for_tensorrt
from centernet2.inference.backends.core import InferenceCore, Outputs, remove_padding
from centernet2.modeling.layers.folding import FoldedWeights
from centernet2.ops.modes import use_dynamic_rows, use_static_shapes
from centernet2.ops.onednn import plain_kernels

# Large enough that no feature map has a dimension of 1, which the tracer would specialize.
_EXAMPLE_SHAPE = (410, 540, 3)


class _ExportWrapper(InferenceCore):
    def forward(self, image: Tensor, thresholds: Tensor | None = None) -> Outputs:
        # TensorRT supports no operator on uint8 except the cast.
        return remove_padding(super().forward(image.float(), thresholds))


def trace_model(model: nn.Module, num_classes: int) -> onnx.ModelProto:
    """Trace inference from normalization to NMS.

    Args:
        model: a meta-architecture on the CPU, in eval mode.
        num_classes: the length of the `thresholds` input.

    Returns:
        The graph that `docs/export.md` specifies. A node's name starts with its module's name.
    """
    wrapper = _ExportWrapper(model).eval()
    wrapper.require_static_shapes("Export")
    inputs = torch.zeros(_EXAMPLE_SHAPE, dtype=torch.uint8), torch.zeros(num_classes)
    dynamic = torch.export.Dim.DYNAMIC
    with (
        torch.no_grad(),
        use_static_shapes(),
        use_dynamic_rows(),
        plain_kernels(),
        FoldedWeights(model).activate(),
    ):
        # This call also folds batch norms, so that the folded weights are traced as constants.
        output_names = list(wrapper(*inputs))
        program = torch.export.export(
            wrapper, inputs, dynamic_shapes=({0: dynamic, 1: dynamic}, None), strict=False
        )
    exported = torch.onnx.export(
        program,
        input_names=["image", "thresholds"],
        output_names=output_names,
        opset_version=OPSET,
        custom_translation_table=TRANSLATIONS,
        verbose=False,
    )
    assert exported is not None
    rewrite_for_tensorrt(exported.model.graph)
    proto = exported.model_proto
    _name_nodes_and_dimensions(proto.graph)
    _strip_debug_info(proto.graph)
    del proto.opset_import[1:]  # The domain of the ONNX Script functions, which are inlined.
    return proto


def _name_nodes_and_dimensions(graph: onnx.GraphProto) -> None:
    for index, node in enumerate(graph.node):
        properties = {entry.key: entry.value for entry in node.metadata_props}
        scopes = ast.literal_eval(properties.get("pkg.torch.onnx.name_scopes", "[]"))
        module_name = ["", *scopes[:-1]][-1].removeprefix("model").lstrip(".")
        node.name = f"{module_name}/{node.op_type}_{index}"
    dimensions = graph.input[0].type.tensor_type.shape.dim
    dimensions[0].dim_param, dimensions[1].dim_param = "height", "width"
    for output in graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "detections"


def _strip_debug_info(graph: onnx.GraphProto) -> None:
    """The exporter's metadata includes stack traces, which contain local paths."""
    del graph.value_info[:]
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del proto.metadata_props[:]
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _strip_debug_info(attribute.g)
