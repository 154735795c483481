"""Exporting a trained model and using the export, through the public interface."""

import json
import re
import runpy
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from processes import run_in_subprocess
from tensorrt_rules import find_violations
from torchvision.ops import box_iou

import centernet2
from centernet2 import Detector
from centernet2.api import export as exporting
from centernet2.cli import main
from centernet2.errors import ConfigError, DataError, ExportError, WeightsError
from centernet2.inference.backends.runtimes import OnnxRuntime

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("exports") / "new földer" / "shapes.onnx"
    main(["export", str(trained.folder), "--output", str(path)])
    return path


@pytest.fixture
def cached_trace(exported, monkeypatch):
    monkeypatch.setattr(exporting, "_trace_detector", lambda detector: onnx.load(exported))


def test_export_stores_classes_and_thresholds_but_no_paths(exported, trained, scenes):
    source, loaded = Detector.load(trained.folder), Detector.load(exported)
    assert (loaded.class_names, loaded.category_ids) == (source.class_names, source.category_ids)
    assert torch.equal(loaded.thresholds, source.thresholds)
    assert list(exported.parent.iterdir()) == [exported]
    for local_path in (trained.folder.parent, scenes, ROOT, sys.prefix):
        assert str(local_path).encode() not in exported.read_bytes()


def test_cascade_with_masks_meets_tensorrt_rules(exported):
    graph = onnx.load(exported)
    assert "masks" in [output.name for output in graph.graph.output]
    assert find_violations(graph) == []


@pytest.mark.usefixtures("cached_trace")
def test_export_verifies_on_cpu_when_gpu_is_available(exported, trained, tmp_path, monkeypatch):
    devices, initialize = [], OnnxRuntime.__init__

    def record_device(self, path, device):
        devices.append(device)
        initialize(self, path, device)

    monkeypatch.setattr(OnnxRuntime, "__init__", record_device)
    (output := tmp_path / "a.onnx").write_bytes(exported.read_bytes())
    centernet2.export(trained.folder, output=output)
    assert devices == ["cpu", "cpu"]  # The file to overwrite, and the new one.


def test_format_1_is_read_as_documented(exported, tmp_path, scenes):
    """The metadata is a literal, so that a change of format fails this test."""
    metadata = {
        "format_version": 1,
        "class_names": list("abcdefgh")[: len(Detector.load(exported).classes)],
        "category_ids": list(range(3, 11))[: len(Detector.load(exported).classes)],
        "thresholds": [0.25] * len(Detector.load(exported).classes),
        "test_threshold": 0.05,
        "most_detections": 30,
        "colour_order": "BGR",
        "resize": {"short_side": 128, "long_side": 160, "rounding": "nearest"},
        "config": "INPUT: {MIN_SIZE_TEST: 128, MAX_SIZE_TEST: 160}\nMODEL: {MASK_ON: true}",
    }
    graph, path = onnx.load(exported), tmp_path / "a.onnx"
    optional_keys = {"training_images", "tile_size", "intensity_range"}
    assert json.loads(graph.metadata_props[0].value).keys() == {*metadata, *optional_keys}

    def load_with_metadata(text):
        onnx.helper.set_model_props(graph, {"centernet2": text} if text else {})
        onnx.save(graph, path)
        return Detector.load(path)

    loaded = load_with_metadata(json.dumps(metadata))
    assert loaded.class_names[1] == "b" and loaded(scenes / "train/0000.png").pred_masks.any()
    for text, message in (
        ('{"format_version": 2}', "Upgrade centernet2"),
        ('{"format_version": 1}', "is corrupt"),
        ("", "was not written by"),
    ):
        with pytest.raises(WeightsError, match=message):
            load_with_metadata(text)


def test_evaluate_and_predict_match_source(exported, trained, scenes, tmp_path):
    expected, actual = (
        centernet2.evaluate(model, scenes, split="train") for model in (trained.folder, exported)
    )
    for task in ("bbox", "segm"):
        assert actual[task]["AP"] == pytest.approx(expected[task]["AP"], abs=0.1)
        assert actual[task]["AP"] > 20
    assert centernet2.evaluate(exported, scenes, split="train", crowd=True)["bbox"]["AP"] > 20
    mosaic = np.hstack([cv2.imread(str(scenes / f"train/000{index}.png")) for index in range(3)])
    cv2.imwrite(str(tmp_path / "mosaic.png"), mosaic)
    expected, actual = (
        centernet2.predict(model, tmp_path / "mosaic.png", output=tmp_path / name, tile=True)
        for name, model in (("source", trained.folder), ("export", exported))
    )
    expected, actual = (
        json.loads((path / "predictions.json").read_text()) for path in (expected, actual)
    )
    assert len(actual) == len(expected) > 0
    for actual_row, expected_row in zip(actual, expected, strict=True):
        assert actual_row["box"] == pytest.approx(expected_row["box"], abs=0.1)
        assert actual_row["mask"]


def test_documented_example_matches_detector(exported, scenes, tmp_path, monkeypatch, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)
    assert set(re.findall(r"import (\w+)", code)) == {"json", "sys", "cv2", "numpy", "onnxruntime"}
    (script := tmp_path / "example.py").write_text(code)
    image = tmp_path / "large.png"
    cv2.imwrite(
        str(image), cv2.resize(cv2.imread(str(scenes / "train/0000.png")), None, fx=3, fy=3)
    )
    monkeypatch.setattr(sys, "argv", [str(script), str(exported), str(image)])
    runpy.run_path(str(script))
    name, score, box = json.loads(capsys.readouterr().out.splitlines()[0])
    detector = Detector.load(exported)
    actual = detector(image, 0.0)
    iou, index = box_iou(torch.tensor([box]), actual[:5].pred_boxes.tensor)[0].max(0)
    assert iou > 0.9 and name == detector.class_names[actual.pred_classes[index]]
    assert score == pytest.approx(float(actual.scores[index]), abs=0.05)


@pytest.mark.usefixtures("cached_trace")
@pytest.mark.parametrize("layer", ["bbox_pred", "mask_head.predictor"])
def test_failed_verification_keeps_previous_export(layer, exported, trained, tmp_path):
    (previous := tmp_path / "a.onnx").write_bytes(exported.read_bytes())
    perturbed = Detector.load(trained.folder)
    for name, weight in perturbed.model.roi_heads.named_parameters():
        weight.data += 0.5 * name.endswith(f"{layer}.bias")
    for output in (previous, tmp_path / "new/model.xml"):
        with pytest.raises(ExportError, match=r"only .* detections match"):
            centernet2.export(perturbed, output=output)
    assert list(tmp_path.iterdir()) == [previous] and previous.read_bytes() == exported.read_bytes()


def test_converter_failure_raises_export_error(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "_trace_detector", lambda detector: onnx.ModelProto())
    with pytest.raises(ExportError, match="cannot be exported"):
        centernet2.export(trained.folder, output=tmp_path / "a.xml")
    assert not list(tmp_path.iterdir())


def test_invalid_arguments_raise_before_tracing(exported, trained, sample_data, tmp_path):
    (tmp_path / "notes.xml").write_text("<notes/>")
    (tmp_path / "weights.bin").write_text("mine")
    for options, message in (
        ({"output": tmp_path / "notes.xml"}, "is not an export"),
        ({"output": tmp_path / "weights.xml"}, "weights.bin exists"),
        ({"output": tmp_path / "weights.bin"}, "is a file"),
        ({"output": tmp_path / "a.onnx", "format": "openvino"}, "end in .xml"),
        ({"output": tmp_path / "a", "format": "tflite"}, "must be one of"),
        ({"output": tmp_path / "a", "int8": sample_data / "bccd"}, "has none of these"),
    ):
        with pytest.raises((ConfigError, DataError), match=message):
            centernet2.export(trained.folder, **options)
    with pytest.raises(ConfigError, match="takes no config, opts"):
        centernet2.export(Detector.load(trained.folder), output=tmp_path / "a", opts=["SEED", 1])
    with pytest.raises(ConfigError, match="already an export"):
        centernet2.export(exported, output=tmp_path / "a")
    assert len(list(tmp_path.iterdir())) == 2


def test_unsupported_options_and_corrupt_exports_raise(exported, scenes, tmp_path):
    for options, message in (
        ({"tta": True}, "need the checkpoint"),
        ({"fixed": True}, "more than the export's"),
        ({"config": "CenterNet2_demo"}, "takes no config"),
        ({"opts": ["TEST.DETECTIONS_PER_IMAGE", 5]}, "cannot be changed"),
        ({"device": "mps"}, "not on 'mps'"),
    ):
        with pytest.raises(ConfigError, match=message):
            centernet2.evaluate(exported, scenes, **options)
    (tmp_path / "truncated.onnx").write_bytes(exported.read_bytes()[:5000])
    (tmp_path / "alone.xml").touch()
    for name, message in (
        ("truncated.onnx", "corrupt"),
        ("alone.xml", "alone.bin"),
        ("no.onnx", "no "),
    ):
        with pytest.raises(WeightsError, match=message):
            Detector.load(tmp_path / name)


def test_missing_library_error_gives_install_command(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(SystemExit):
        main(["export", str(trained.folder), "--output", str(tmp_path / "a.xml")])
    assert 'pip install ".[openvino]"' in capsys.readouterr().err


def test_libraries_are_imported_lazily_without_telemetry():
    program = """if True:
        import os, sys, centernet2
        assert not {"onnx", "onnxruntime", "openvino", "nncf"} & set(sys.modules)
        from centernet2.utils.optional_imports import import_optional
        import_optional("openvino", "openvino"), import_optional("nncf", "int8")
        assert not any(sys.modules[name] for name in sys.modules if "openvino_telemetry" in name)
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    """
    assert run_in_subprocess(program=program) == 0
