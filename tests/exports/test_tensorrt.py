"""The checker of TensorRT's rules, and the rewrites that satisfy them."""

import re

import numpy as np
import onnx
import pytest
from onnxscript import ir
from tensorrt_rules import find_violations

from centernet2.exports.tensorrt import rewrite_for_tensorrt
from centernet2.inference.backends.runtimes import OnnxRuntime

LOOP = """count = Constant<value_int = 3>()
    y = Loop(count, , x) <body = step (int64 i, bool go, float[2, N] a) => (bool again, b) {{
        again = Identity(go)
        {} }}>"""
NMS = """boxes = Constant<value = float[1, 1, 4] {{0, 0, 1, 1}}>()
    scores = Constant<value = float[1, 1, 1] {{1}}>()
    count = Constant<value_ints = [{}]>()
    iou = Constant<value_floats = [{}]>()
    y = NonMaxSuppression(boxes, scores, count, iou)"""
TOPK = "k = Constant<value_ints = [{}]>()\n y, indices = TopK{}(x, k)"
INTEGER_CLIP = "n = Cast<to = 7>(x)\n limit = Constant<value_int = 1>()\n y = Clip(n, {})"


def parse_model(nodes, outputs="y", opset=19):
    return onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": {opset}]>
        graph (uint8[H, W, 3] image, float[2, N] x) => ({outputs}) {{
            pixels = Cast<to = 1>(image)
            {nodes}
        }}"""
    )


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Transpose(image)", "Transpose .* UINT8"),
        ("y = Cast<to = 2>(x)", "'y' has the unsupported dtype UINT8"),
        ("y = Cast<to = 11>(x)", "DOUBLE"),
        ("y = Unique(x)", "unsupported operator"),
        (TOPK.format(3840, ""), "K=3840"),
        (TOPK.format(5, "<sorted = 0>"), "sorted=0"),
        (NMS.format(5001, 0.5), "5001 outputs"),
        (NMS.format(100, 1.5), "iou_threshold=1.5"),
        ("axes = Shape(x)\n y = ReduceMax(x, axes)", "not a constant"),
        ('s = Shape(x)\n y = Resize<mode = "cubic">(x, , , s)', "mode=b'cubic'"),
        (LOOP.format("b = Concat<axis = 1>(a, a)"), "shape of 'a' may change"),
        (LOOP.format("c = Cast<to = 11>(a)\n b = Identity(a)"), "DOUBLE"),
    ],
)
def test_checker_reports_injected_violation(nodes, message):
    violations = find_violations(parse_model(nodes))
    assert violations and re.search(message, violations[0])


def test_checker_accepts_values_at_the_limits():
    for nodes in (TOPK.format(3839, ""), NMS.format(5000, 1.0), LOOP.format("b = Max(a, x)")):
        assert find_violations(parse_model(nodes)) == []
    assert "opset 21" in find_violations(parse_model("y = Identity(x)", opset=21))[0]


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        ("y = Shape(image)", "y"),
        ("a = IsInf(x)\n b = IsNaN(x)\n y = Equal(a, b)", "y"),
        ("a = IsInf(x)\n y = NonZero(a)", "y"),
        (INTEGER_CLIP.format("limit"), "y"),
        (INTEGER_CLIP.format(", limit"), "y"),
        (TOPK.format(6000, ""), "y, indices"),
        (TOPK.format(8000, "<largest = 0>"), "y, indices"),
    ],
)
def test_rewrite_removes_violation_and_preserves_outputs(nodes, outputs, tmp_path):
    original = onnx.shape_inference.infer_shapes(parse_model(nodes, outputs))
    model = ir.from_proto(original)
    rewrite_for_tensorrt(model.graph)
    rewritten = ir.to_proto(model)
    assert find_violations(original) and not find_violations(rewritten)

    # Ties everywhere, and in the first row fewer finite values than one TopK can select.
    x = np.random.default_rng(0).normal(size=(2, 9000)).round(2).astype(np.float32)
    x[0, 100:7000] = -np.inf
    inputs = {"image": np.zeros((4, 5, 3), np.uint8), "x": x}
    results = []
    for graph in (original, rewritten):
        OnnxRuntime.save(graph, "", tmp_path / "model.onnx")
        results.append(OnnxRuntime(tmp_path / "model.onnx", "cpu")(inputs))
    np.testing.assert_equal(*results)
