"""A static check of an ONNX model against TensorRT's documented rules. TensorRT is not run.

The sources are `docs/operators.md` of onnx/onnx-tensorrt, in the stricter form of its 10.1 and
10.15 editions, and the NMS page of NVIDIA's operator reference. The table lists only operators that
a detector may use, so one that is missing here is reported and must be looked up.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSETS = range(9, 21)
TOPK_LIMIT = 3840  # Exclusive.
NMS_BOX_LIMIT = 5000

FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16}
NUMBERS = FLOATS | {TensorProto.INT32, TensorProto.INT64}
BOOLEANS = {TensorProto.BOOL}
ANY_DTYPE = NUMBERS | BOOLEANS
OPERAND_DTYPES = {
    operator: dtypes
    for dtypes, operators in (
        (BOOLEANS, "And Not Or Xor"),
        (
            FLOATS,
            "AveragePool BatchNormalization Ceil Clip Conv ConvTranspose Cos CumSum DeformConv "
            "Einsum Erf Exp Floor Gemm GlobalAveragePool GridSample HardSigmoid HardSwish "
            "InstanceNormalization IsInf LayerNormalization LeakyRelu Log LogSoftmax MatMul "
            "MaxPool NonMaxSuppression NonZero Pow Reciprocal Resize RoiAlign Round Sigmoid Sin "
            "Softmax Softplus Sqrt Tanh",
        ),
        (
            NUMBERS,
            "Abs Add ArgMax ArgMin Div Equal Greater GreaterOrEqual IsNaN Less LessOrEqual Max Min "
            "Mod Mul Neg Pad Range ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu "
            "ScatterElements ScatterND Sign Sub Sum TopK",
        ),
        (
            ANY_DTYPE,
            "Concat Constant ConstantOfShape Expand Flatten Gather GatherElements GatherND "
            "Identity If Loop Reshape Shape Size Slice Split Squeeze Tile Transpose Unsqueeze "
            "Where",
        ),
        (ANY_DTYPE | {TensorProto.UINT8}, "Cast CastLike"),
    )
    for operator in operators.split()
}
# The index of the input, such as `axes`, that must be known when the engine is built.
CONSTANT_INPUTS = {"CumSum": 1, "Pad": 3, "Slice": 3, "Squeeze": 1, "TopK": 1, "Unsqueeze": 1} | {
    operator: 1 for operator in OPERAND_DTYPES if operator.startswith("Reduce")
}
ATTRIBUTE_VALUES = {
    ("AveragePool", "dilations"): ([1, 1], [1, 1, 1]),
    ("BatchNormalization", "training_mode"): (0,),
    ("MaxPool", "dilations"): ([1, 1], [1, 1, 1]),
    ("Resize", "antialias"): (0,),
    ("Resize", "coordinate_transformation_mode"): (
        *(b"align_corners", b"asymmetric", b"half_pixel", b"pytorch_half_pixel"),
    ),
    ("Resize", "keep_aspect_ratio_policy"): (b"stretch",),
    ("Resize", "mode"): (b"linear", b"nearest"),
    ("ScatterND", "reduction"): (b"none",),
    ("TopK", "sorted"): (1,),
}
INPUT_RANKS = {"AveragePool": (4, 5), "DeformConv": (3, 4), "GridSample": (4,), "MaxPool": (4, 5)}
SHAPE_PRESERVING_OPERATORS = {"Add", "Identity", "Max", "Min", "Mul", "Sub", "Where"}


def find_violations(model):
    """Return a message for each rule that a node of `model`, or of a subgraph, breaks."""
    violations = [
        f"opset {opset.version} of domain '{opset.domain}' is unsupported"
        for opset in model.opset_import
        if opset.domain or opset.version not in OPSETS
    ]
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    return violations + list(check_graph(graph, {}, {}, {value.name for value in graph.input}))


def check_graph(graph, outer_types, outer_constants, network_inputs):
    values = (*graph.input, *graph.value_info, *graph.output)
    types = outer_types | {value.name: value.type.tensor_type for value in values}
    constants = dict(outer_constants)
    for tensor in graph.initializer:
        types[tensor.name] = helper.make_tensor_type_proto(
            tensor.data_type, tensor.dims
        ).tensor_type
        constants[tensor.name] = numpy_helper.to_array(tensor)
    for node in graph.node:
        attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        if node.op_type == "Constant":
            (value,) = attributes.values()
            is_tensor = isinstance(value, TensorProto)
            constants[node.output[0]] = numpy_helper.to_array(value) if is_tensor else value
        if node.op_type not in OPERAND_DTYPES:
            messages = ["unsupported operator"]
        else:
            messages = [
                *check_dtypes(node, types, network_inputs),
                *check_restrictions(node, attributes, types, constants),
            ]
        yield from (f"{node.op_type} '{node.name}': {message}" for message in messages)
        for value in attributes.values():
            if isinstance(value, onnx.GraphProto):
                yield from check_graph(value, types, constants, network_inputs)


def check_dtypes(node, types, network_inputs):
    """The table applies to the first input. No tensor may be float64, and only inputs uint8."""
    for index, name in enumerate([*node.input, *node.output]):
        if not name:
            continue
        dtype = types[name].elem_type if name in types else TensorProto.UNDEFINED
        allowed = OPERAND_DTYPES[node.op_type] if index == 0 else ANY_DTYPE
        if dtype not in allowed or (dtype == TensorProto.UINT8 and name not in network_inputs):
            yield f"'{name}' has the unsupported dtype {TensorProto.DataType.Name(dtype)}"


def check_restrictions(node, attributes, types, constants):
    operator = node.op_type

    def get_input(index):
        return node.input[index] if index < len(node.input) else ""

    def get_scalar(index):
        value = constants.get(get_input(index))
        return None if value is None else np.ravel(value)[0]

    index = CONSTANT_INPUTS.get(operator, len(node.input))
    if get_input(index) and get_input(index) not in constants:
        yield f"input {index} is not a constant"
    for name, value in attributes.items():
        if value not in ATTRIBUTE_VALUES.get((operator, name), [value]):
            yield f"{name}={value} is unsupported"
    if operator in INPUT_RANKS:
        rank = len(types[node.input[0]].shape.dim)  # 0 if it cannot be inferred.
        if rank and rank not in INPUT_RANKS[operator]:
            yield f"an input of rank {rank} is unsupported"
    if operator in ("MaxPool", "LayerNormalization") and any(node.output[1:]):
        yield "only the first output is supported"
    if operator == "DeformConv":
        pads = attributes.get("pads", [])
        if pads[: len(pads) // 2] != pads[len(pads) // 2 :]:
            yield f"pads={pads} is asymmetric"
    if operator == "TopK" and (get_scalar(1) or 0) >= TOPK_LIMIT:
        yield f"K={get_scalar(1)} is not less than {TOPK_LIMIT}"
    if operator == "NonMaxSuppression":
        if (get_scalar(2) or 0) > NMS_BOX_LIMIT:
            yield f"{get_scalar(2)} outputs exceed the limit of {NMS_BOX_LIMIT} boxes"
        if not 0 <= (get_scalar(3) or 0) <= 1:
            yield f"iou_threshold={get_scalar(3)} is outside [0, 1]"
    if operator == "Loop":
        yield from check_loop(node, attributes["body"])


def check_loop(node, body):
    """A carried value keeps its shape if it is updated by elementwise operators alone.

    Growth by broadcasting is not detected.
    """
    producers = {name: producer for producer in body.node for name in producer.output}

    def is_elementwise_update(name, source):
        producer = producers.get(name)
        if producer is None or producer.op_type not in SHAPE_PRESERVING_OPERATORS:
            return name == source
        return any(is_elementwise_update(operand, source) for operand in producer.input)

    for before, after in zip(body.input[2:], body.output[1:], strict=False):
        if not is_elementwise_update(after.name, before.name):
            yield f"the shape of '{before.name}' may change between iterations"
    if len(body.output) >= len(body.input) and node.input[1]:
        yield "a loop with a condition has a scan output of dynamic length"
