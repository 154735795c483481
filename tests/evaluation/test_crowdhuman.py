"""CrowdHuman's metrics against CrowdDet's evaluator."""

import json
from pathlib import Path

import pytest

import centernet2
from centernet2.cli import main
from centernet2.errors import ConfigError, DataError

REFERENCE = Path(__file__).parents[1] / "reference" / "crowdhuman"
GROUND_TRUTH, RESULTS = REFERENCE / "ground_truth.odgt", REFERENCE / "detections.odgt"
EXPECTED = json.loads((REFERENCE / "expected.json").read_text())


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, lines, encoding="utf-8", end="\n"):
    path.write_bytes("".join(json.dumps(line) + end for line in lines).encode(encoding))
    return path


def test_metrics_equal_crowddet_reference(capsys, tmp_path):
    main(["score", str(GROUND_TRUTH), str(RESULTS), "--json", "--plot", str(tmp_path / "plot.svg")])
    metrics = json.loads(capsys.readouterr().out)
    assert list(metrics) == ["bbox"]
    for key in ("AP", "MR", "JI"):
        assert metrics["bbox"][key] == pytest.approx(100 * EXPECTED[key], abs=1e-5)
    assert metrics["bbox"]["JI_threshold"] == EXPECTED["JI_threshold"]
    assert "Boxes: MR⁻² 31.7%" in (tmp_path / "plot.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-8", "\r\n\r\n")])
def test_windows_encodings_and_line_endings_are_read(encoding, end, tmp_path):
    files = [
        write_lines(tmp_path / path.name, read_lines(path), encoding, end)
        for path in (GROUND_TRUTH, RESULTS)
    ]
    assert centernet2.score(*files) == centernet2.score(GROUND_TRUTH, RESULTS)


@pytest.mark.parametrize("fppi", [0.1, 1, 100])
def test_operating_point_equals_filtering_by_its_threshold(fppi, tmp_path):
    operating_point = centernet2.score(GROUND_TRUTH, RESULTS, fppi=fppi)["bbox"]
    threshold, recall, precision = (
        operating_point[f"{key}@{fppi}FPPI"] for key in ("threshold", "recall", "precision")
    )
    lines = [
        line | {"dtboxes": [item for item in line["dtboxes"] if item["score"] > threshold]}
        for line in read_lines(RESULTS)
    ]
    filtered = centernet2.score(
        GROUND_TRUTH, write_lines(tmp_path / "kept.odgt", lines), fppi=1000
    )["bbox"]
    assert (filtered["recall@1000FPPI"], filtered["precision@1000FPPI"]) == (recall, precision)
    counts = EXPECTED["counts"]
    false_positives = recall / 100 * counts["people"] * (100 / precision - 1)
    assert false_positives == pytest.approx(min(fppi * counts["images"], counts["false_positives"]))


def test_coco_and_odgt_files_give_equal_metrics(tmp_path):
    results = read_lines(RESULTS)
    ground_truth = {
        "images": [{"id": r["ID"], "width": r["width"], "height": r["height"]} for r in results],
        "categories": [{"id": 7, "name": "person"}],
        "annotations": [
            {"image_id": line["ID"], "category_id": 7, "bbox": item["fbox"]}
            | {"iscrowd": item["tag"] != "person" or item.get("extra", {}).get("ignore", 0)}
            for line in read_lines(GROUND_TRUTH)
            for item in line["gtboxes"]
        ],
    }
    entries = [
        {"image_id": line["ID"], "category_id": 7, "bbox": item["box"], "score": item["score"]}
        for line in results
        for item in line["dtboxes"]
    ]
    files = (
        write_lines(tmp_path / "ground_truth.json", [ground_truth]),
        write_lines(tmp_path / "results.json", [entries]),
    )
    assert centernet2.score(*files, crowd=True) == centernet2.score(GROUND_TRUTH, RESULTS)
    assert "AP50" in centernet2.score(*files)["bbox"]
    with pytest.raises(ConfigError, match="AP-fixed"):
        centernet2.score(*files, crowd=True, fixed=True)


def test_head_and_visible_boxes_are_evaluated_separately(tmp_path):
    def make_person(left, **extra):
        boxes = {"fbox": [left, 0, 20, 90], "vbox": [left, 0, 20, 30], "hbox": [left, 0, 9, 9]}
        return {"tag": "person", **boxes, **extra}

    people = [make_person(0), make_person(30), make_person(60, head_attr={"ignore": 1})]
    ground_truth = write_lines(
        tmp_path / "ground_truth.odgt", [{"ID": "a", "gtboxes": people}, {"ID": "unseen"}]
    )
    detections = [
        {"box": item["vbox"], "hbox": [left, 0, 9, 9], "score": 0.9 - left / 100}
        for item, left in zip(people, (0, 45, 60), strict=True)
    ]
    line = {"ID": "a", "width": 99, "height": 99, "dtboxes": detections}
    results = write_lines(tmp_path / "results.odgt", [line])
    metrics = centernet2.score(ground_truth, results, visible=True)
    assert (metrics["bbox"]["recall@1FPPI"], metrics["bbox"]["MR"]) == (100, 0)
    assert (metrics["head"]["recall@1FPPI"], metrics["head"]["precision@1FPPI"]) == (50, 50)
    assert centernet2.score(ground_truth, results)["bbox"]["MR"] == 100


def test_empty_results_give_miss_rate_100(tmp_path):
    metrics = centernet2.score(GROUND_TRUTH, write_lines(tmp_path / "none.odgt", []))["bbox"]
    assert [metrics[key] for key in ("AP", "MR", "JI", "recall@1FPPI")] == [0, 100, 0, 0]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda lines: [*lines, lines[0]], "more than one line"),
        (lambda lines: [lines[0] | {"ID": "unknown"}], "'unknown' is not in"),
        (lambda lines: [lines[0], {"ID": "a"}], "line 2: .*width"),
    ],
)
def test_invalid_results_raise_data_error(corrupt, message, tmp_path):
    with pytest.raises(DataError, match=message):
        centernet2.score(
            GROUND_TRUTH, write_lines(tmp_path / "bad.odgt", corrupt(read_lines(RESULTS)))
        )


def test_false_discovery_rates_use_clipped_boxes(tmp_path):
    people = [{"tag": "person", "fbox": [0, 50, 20, 500]}]
    ground_truth = write_lines(tmp_path / "ground_truth.odgt", [{"ID": "a", "gtboxes": people}])
    detections = [{"box": [0, 50, 20, 49], "score": 0.9}]
    line = {"ID": "a", "width": 99, "height": 99, "dtboxes": detections}
    metrics = centernet2.score(
        ground_truth, write_lines(tmp_path / "r.odgt", [line]), false_discovery=True
    )
    assert metrics["bbox"]["FD"] == pytest.approx(0)
