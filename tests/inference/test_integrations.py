"""Runs the programs in docs/integrations.md."""

import contextlib
import json
import queue
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import pytest

PAGE = Path(__file__).parents[2] / "docs/integrations.md"


@pytest.fixture
def reference_directory(sample_data):
    return sample_data.parent / "reference/format-1"


@pytest.fixture
def run_program(reference_directory, monkeypatch):
    """A function that runs the program under a heading on a trained model; returns its globals."""

    def run(heading, *arguments):
        section = PAGE.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1]
        monkeypatch.setattr("sys.argv", ["", *map(str, (reference_directory / "run", *arguments))])
        exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], namespace := {})
        return namespace

    return run


def test_supervision_annotates_the_detections(run_program, reference_directory, tmp_path):
    path = reference_directory / "scenes/train/0000.png"
    program = run_program("supervision", path, tmp_path / "annotated.png")
    detections, instances = program["detections"], program["instances"]
    assert np.array_equal(detections.xyxy, instances.pred_boxes.tensor)
    assert detections.mask.any() and np.array_equal(detections.mask, instances.pred_masks)
    assert (cv2.imread(str(tmp_path / "annotated.png")) != cv2.imread(str(path))).mean() > 0.02


def test_fiftyone_dataset_holds_the_detections(run_program, reference_directory, monkeypatch):
    monkeypatch.setenv("FIFTYONE_DO_NOT_TRACK", "true")
    pytest.importorskip("fiftyone", reason="FiftyOne needs MongoDB and OpenCV 4; install it apart")
    program = run_program("FiftyOne", reference_directory / "scenes/train", uuid.uuid4().hex)
    dataset, detector = program["dataset"], program["detector"]
    try:
        dataset.reload()
        assert len(dataset) == 8 and dataset.count("predictions.detections") > 0
        for sample in dataset:
            expected = detector(sample.filepath, detector.thresholds)
            pairs = zip(sample.predictions.detections, detector.to_records(expected), strict=True)
            for (detection, record), mask in zip(pairs, expected.pred_masks, strict=True):
                x, y, width, height = np.multiply(detection.bounding_box, [160, 128] * 2)
                assert [x, y, x + width, y + height] == pytest.approx(record["box"], abs=0.01)
                assert (detection.label, detection.mask.sum()) == (record["class_name"], mask.sum())
    finally:
        dataset.delete()


def test_http_server_answers_concurrent_and_invalid_requests(
    run_program, reference_directory, monkeypatch
):
    servers, serve_forever = queue.Queue(), ThreadingHTTPServer.serve_forever
    monkeypatch.setattr(
        ThreadingHTTPServer, "serve_forever", lambda self: servers.put(self) or serve_forever(self)
    )
    paths = sorted((reference_directory / "scenes/train").glob("*.png"))[:3]
    with ThreadPoolExecutor(4) as pool:
        program = pool.submit(run_program, "An HTTP server", 0)
        server = servers.get(timeout=120)

        def post(body, headers=None):
            with contextlib.closing(HTTPConnection(*server.server_address)) as connection:
                connection.request("POST", "/", body, headers or {})
                response = connection.getresponse()
                return response.status, json.load(response)

        try:
            status, content = post(b"not an image")
            assert status == 400 and "not an image" in content["error"]
            assert post(b"", {"Content-Length": str(2**40)})[0] == 400
            responses = list(pool.map(post, map(Path.read_bytes, paths)))
        finally:
            server.shutdown()
    detector = program.result()["detector"]
    expected = [detector.to_records(detector(path, detector.thresholds)) for path in paths]
    assert any(expected) and responses == [(200, records) for records in expected]
