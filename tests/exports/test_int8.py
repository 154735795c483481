"""An INT8 export is within 1 AP of its source, or is not written."""

import re

import onnx
import pytest
from onnx import numpy_helper

import centernet2
from centernet2.api import export as exporting
from centernet2.cli import main
from centernet2.data.synthetic.shapes import write_shapes_dataset
from centernet2.errors import ExportError
from centernet2.utils.optional_imports import import_optional


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    write_shapes_dataset(root := tmp_path_factory.mktemp("data"), train=4, valid=20, seed=3)
    return root


@pytest.fixture
def sensitive_run(sample_data, monkeypatch):
    """A trained run. Its graph computes the same function, but with an outlier channel."""
    directory = sample_data.parent / "reference/format-1"
    graph = onnx.load(directory / "model.onnx")
    weights = {tensor.name: tensor for tensor in graph.graph.initializer}
    first, second, *_ = (node for node in graph.graph.node if node.op_type == "Conv")
    for name, index, factor in (
        (first.input[1], slice(4), 2.0**12),
        (first.input[2], slice(4), 2.0**12),
        (second.input[1], (slice(None), slice(4)), 2.0**-12),
    ):
        values = numpy_helper.to_array(weights[name]).copy()
        values[index] *= factor
        weights[name].CopyFrom(numpy_helper.from_array(values, name))
    monkeypatch.setattr(exporting, "_trace_detector", lambda detector: graph)
    return directory / "run"


@pytest.fixture
def accuracy_control():
    import_optional("nncf", "int8")  # With its telemetry disabled.
    from centernet2.exports import accuracy_control

    return accuracy_control


def test_sensitive_layers_stay_in_float(
    sensitive_run, dataset, accuracy_control, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(accuracy_control, "_GROUP_COUNT", 2)
    monkeypatch.setattr(accuracy_control, "_FLOAT_GROUP_COUNTS", (0, 1))
    path = tmp_path / "model.xml"
    main(["export", str(sensitive_run), "--output", str(path), "--int8", str(dataset)])
    log = capsys.readouterr().err
    assert float(re.search(r"INT8 lowers \w+ AP from \S+ to (\S+)\.\n", log)[1]) < 5
    source, quantized = (centernet2.evaluate(model, dataset) for model in (sensitive_run, path))
    for task in ("bbox", "segm"):
        before, after = source[task]["AP"], quantized[task]["AP"]
        assert after >= before - 1 > 10
        logged = re.search(rf"{task} AP on 20 .* (\S+) before, (\S+) after", log).groups()
        assert list(map(float, logged)) == pytest.approx([before, after], abs=0.01)
    assert 'element_type="i8"' in path.read_text()


def test_loss_above_one_ap_raises_and_writes_nothing(
    sensitive_run, dataset, accuracy_control, tmp_path, monkeypatch
):
    monkeypatch.setattr(accuracy_control, "_FLOAT_GROUP_COUNTS", (0,))
    with pytest.raises(ExportError, match=r"INT8 lowers \w+ AP .* at most 1 may be lost"):
        centernet2.export(sensitive_run, output=tmp_path / "model.onnx", int8=dataset)
    assert not list(tmp_path.iterdir())
