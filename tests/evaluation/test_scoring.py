"""The metrics against pycocotools, the lvis package and brute force."""

import json
import math
import subprocess
import sys
from collections import Counter

import numpy as np
import pycocotools.mask as mask_utils
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import centernet2
from centernet2.cli import main
from centernet2.errors import DataError
from centernet2.evaluation.limits import DetectionLimits, TopKPerClass

HEIGHT, WIDTH = 130, 150
COCO_NAMES = [
    "AP",
    "AP50",
    "AP75",
    "APs",
    "APm",
    "APl",
    "AR1",
    "AR10",
    "AR100",
    "ARs",
    "ARm",
    "ARl",
]


@pytest.mark.parametrize("task", ["bbox", "segm"])
@pytest.mark.parametrize("name", ["coco_eval", "lvis_eval"])
def test_metrics_equal_recorded_references(sample_data, name, task, capsys):
    directory = sample_data / name
    expected = json.loads((directory / "expected.json").read_text())
    files = [
        str(directory / file) for file in (expected["ground_truth"], expected[task]["results"])
    ]
    main(["score", *files, "--json"])
    metrics = json.loads(capsys.readouterr().out)
    assert list(metrics) == [task]
    actual = {key: metrics[task][key] for key in expected[task]["stats"]}
    assert actual == pytest.approx(
        {k: 100 * v for k, v in expected[task]["stats"].items()}, abs=1e-9
    )


def encode_ellipse(box):
    x, y, width, height = box
    rows, columns = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    inside = (2 * (columns - x) / width - 1) ** 2 + (2 * (rows - y) / height - 1) ** 2 <= 1
    encoded = mask_utils.encode(np.asfortranarray(inside, np.uint8))
    return {"size": [HEIGHT, WIDTH], "counts": encoded["counts"].decode()}


def make_random_case(seed, federated):
    """Overlapping objects of all sizes, tied scores, empty masks, and an image over the limit."""
    rng = np.random.default_rng(seed)

    def make_entry(image, category, box):
        box = [*box[:2], *np.maximum(box[2:], 0.2)]
        return {"image_id": image, "category_id": category, "bbox": box} | {
            "segmentation": encode_ellipse(box)
        }

    def sample_box():
        size = rng.choice([1, 15, 40, 120]) * rng.uniform(0.7, 1.1, 2)
        return np.array([*rng.uniform(-5, [WIDTH, HEIGHT] - size), *size])

    ids = [2, 3, 5, 8, 13]
    images, annotations, results = [], [], []
    for image in rng.permutation(7).tolist():
        present = rng.choice(ids[:4], rng.integers(0, 4), replace=False).tolist()
        lists = {
            "neg_category_ids": [key for key in ids if key not in present and rng.random() < 0.5],
            "not_exhaustive_category_ids": [key for key in present if rng.random() < 0.3],
        }
        images.append(
            {"id": image, "height": HEIGHT, "width": WIDTH} | (lists if federated else {})
        )
        for category in present * 2:
            box = sample_box()
            for _ in range(rng.integers(1, 3)):
                item = make_entry(image, category, box * rng.normal(1, 0.04, 4))
                item["area"] = max(int(mask_utils.area(item["segmentation"])), 1)
                item["iscrowd"] = int(not federated and rng.random() < 0.15)
                annotations.append(item | {"id": len(annotations) + 1})
            results += [make_entry(image, category, box * rng.normal(1, 0.04, 4)) for _ in range(3)]
        num_false_positives = 320 if image == 3 else 8
        results += [
            make_entry(image, int(rng.choice(ids)), sample_box())
            for _ in range(num_false_positives)
        ]
    rng.shuffle(results)
    for item in results:
        item["score"] = round(rng.random(), 2)
    categories = [
        {"id": key, "name": f"class {key}", "frequency": "rcf"[key % 3]} for key in ids[::-1]
    ]
    return {"images": images, "annotations": annotations, "categories": categories}, results


def write_json(path, content, **options):
    path.write_text(json.dumps(content, indent=options.pop("indent", None)), **options)
    return path


def select_task_fields(results, task):
    other = "segmentation" if task == "bbox" else "bbox"
    return [{key: value for key, value in item.items() if key != other} for item in results]


def assert_metrics_equal(actual, expected):
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-9)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("centernet2.evaluation.results._BATCH_CHARACTERS", 3000)
    monkeypatch.setattr("centernet2.evaluation.coco.DETECTION_CHUNK_SIZE", 60)


def compute_boundary_iou_densely(pred_masks, gt_masks, iscrowd):
    """Boundary AP's IoU from dense arrays, eroded one pixel at a time."""

    def decode_with_boundary(encoded):
        mask = inner = mask_utils.decode(encoded) > 0
        for _ in range(max(1, round(0.02 * math.hypot(HEIGHT, WIDTH)))):
            windows = np.lib.stride_tricks.sliding_window_view(np.pad(inner, 1), (3, 3))
            inner = np.logical_and.reduce([windows[..., i // 3, i % 3] for i in range(9)])
        return mask, mask & ~inner

    def compute_iou(prediction, target, crowd):
        if crowd:
            return (prediction[0] & target[0]).sum() / max(prediction[0].sum(), 1)
        return min(
            (a & b).sum() / max((a | b).sum(), 1) for a, b in zip(prediction, target, strict=True)
        )

    if not (pred_masks and gt_masks):
        return []
    objects = list(zip(map(decode_with_boundary, gt_masks), iscrowd, strict=True))
    return np.array(
        [
            [compute_iou(prediction, *item) for item in objects]
            for prediction in map(decode_with_boundary, pred_masks)
        ]
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("task", ["bbox", "segm", "boundary"])
def test_lvis_protocol_matches_lvis_package(
    seed, task, tmp_path, compute_lvis_metrics, monkeypatch
):
    content, results = make_random_case(seed, federated=True)
    ground_truth = write_json(tmp_path / "ground_truth.json", content)
    results_path = write_json(tmp_path / "both.json", results)
    iou_type = "bbox" if task == "bbox" else "segm"
    if task == "boundary":
        monkeypatch.setattr(mask_utils, "iou", compute_boundary_iou_densely)
    expected = compute_lvis_metrics(
        ground_truth,
        write_json(tmp_path / "one.json", select_task_fields(results, iou_type)),
        iou_type,
    )
    assert_metrics_equal(
        centernet2.score(ground_truth, results_path, boundary=True)[task], expected
    )

    monkeypatch.setattr("centernet2.evaluation.options.FIXED_LIMITS", DetectionLimits(per_class=40))
    counts, best = Counter(), []
    for item in sorted(select_task_fields(results, iou_type), key=lambda item: -item["score"]):
        counts[item["category_id"]] += 1
        best += [item] * (counts[item["category_id"]] <= 40)
    expected = compute_lvis_metrics(
        ground_truth, write_json(tmp_path / "best.json", best), iou_type, per_image=-1
    )
    expected = {key.removesuffix("@300"): value for key, value in expected.items()}
    assert_metrics_equal(
        centernet2.score(ground_truth, results_path, fixed=True, boundary=True)[task], expected
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("task", ["bbox", "segm", "boundary"])
def test_coco_protocol_matches_pycocotools(seed, task, tmp_path, monkeypatch):
    content, results = make_random_case(seed, federated=False)
    results += [item | {"category_id": 2} for item in results if item["image_id"] == 3][:70]
    ground_truth = write_json(tmp_path / "ground_truth.json", content | {"info": {}})
    results_path = tmp_path / "both.json"
    actual = centernet2.score(ground_truth, write_json(results_path, results), boundary=True)[task]
    if task == "boundary":
        monkeypatch.setattr(mask_utils, "iou", compute_boundary_iou_densely)
    iou_type, reference = "bbox" if task == "bbox" else "segm", COCO(str(ground_truth))
    evaluation = COCOeval(
        reference, reference.loadRes(select_task_fields(results, iou_type)), iou_type
    )
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    stats = [None if value < 0 else 100 * value for value in evaluation.stats]
    assert_metrics_equal(actual, dict(zip(COCO_NAMES, stats, strict=True)))


def test_not_exhaustive_list_ignores_only_its_classes(tmp_path):
    box, elsewhere = [0, 0, 9, 9], [20, 20, 9, 9]
    content = {
        "images": [{"id": "a"}, {"id": "b", "not_exhaustive_category_ids": [1]}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [{"image_id": "a", "category_id": key, "bbox": box} for key in (1, 2)],
    }
    results = [item | {"score": 0.5} for item in content["annotations"]] + [
        {"image_id": "b", "category_id": key, "bbox": elsewhere, "score": 0.9} for key in (1, 2)
    ]
    metrics = centernet2.score(
        write_json(tmp_path / "a", content), write_json(tmp_path / "b", results)
    )
    assert_metrics_equal(metrics["bbox"], {"AP-cat": 100, "AP-dog": 50})


@pytest.mark.parametrize(
    ("change", "options"),
    [
        ({}, {"encoding": "utf-8-sig", "indent": 2, "newline": "\r\n"}),
        ({"note": "}, {", "parts": [{"a": 1}, {"b": "é"}]}, {}),
        ({"image_id": str, "category_id": float, "score": str}, {}),
    ],
)
def test_encodings_and_loose_json_types_are_read(change, options, tmp_path):
    content, results = make_random_case(0, federated=True)
    expected = centernet2.score(
        write_json(tmp_path / "a", content), write_json(tmp_path / "b", results)
    )
    for item in results:
        item |= {key: to(item[key]) if callable(to) else to for key, to in change.items()}
    files = (
        write_json(tmp_path / "c", content, **options),
        write_json(tmp_path / "d", results, **options),
    )
    assert centernet2.score(*files) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"category_id": 0}, "category id 0 is not in"),
        ({"image_id": 99}, "image id 99 is not in"),
        ({"score": None}, r"\$\[200\]\.score"),
        ({"score": math.nan}, "malformed"),
        ({"score": "inf"}, "not finite"),
        ({"bbox": [1, 2, 3]}, "four numbers"),
        ({"segmentation": None}, "all a `segmentation`"),
        ({"segmentation": {"size": [WIDTH, HEIGHT], "counts": "0"}}, "mask's size"),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": "0a"}}, "corrupt mask"),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": [5, -1]}}, "malformed"),
    ],
)
def test_invalid_results_raise_data_error(change, message, tmp_path):
    content, results = make_random_case(0, federated=False)
    results[200] |= change
    with pytest.raises(DataError, match=f"bad.json.*{message}"):
        centernet2.score(
            write_json(tmp_path / "a", content), write_json(tmp_path / "bad.json", results)
        )


def test_flat_polygons_are_read_and_need_image_size(tmp_path):
    triangle = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9]}
    triangle["segmentation"] = [0, 0, 9, 0, 9, 9]
    content = {
        "images": [{"id": 1, "width": 20, "height": 20, "coco_url": 0}],
        "categories": [{"id": 1, "name": "wedge", "frequency": 12}],
        "annotations": [triangle],
    }
    results_path = write_json(tmp_path / "results", [triangle | {"score": 1}])
    assert_metrics_equal(
        centernet2.score(write_json(tmp_path / "a", content), results_path)["segm"], {"AP": 100}
    )
    content["images"][0]["width"] = None
    with pytest.raises(DataError, match="needs its image's `width`"):
        centernet2.score(write_json(tmp_path / "a", content), results_path)


def test_truncated_and_swapped_files_raise_data_error(tmp_path):
    content, results = make_random_case(0, federated=False)
    ground_truth = write_json(tmp_path / "ground_truth", content)
    results_path = write_json(tmp_path / "results", results)
    with pytest.raises(DataError, match="results is not a COCO or LVIS annotation file"):
        centernet2.score(results_path, ground_truth)
    for length in (0, 20_000):
        (tmp_path / "truncated").write_text(results_path.read_text()[:length])
        with pytest.raises(DataError, match="truncated is not a list"):
            centernet2.score(ground_truth, tmp_path / "truncated")


def test_score_command_does_not_import_pytorch(tmp_path):
    content, results = make_random_case(0, federated=True)
    files = write_json(tmp_path / "a", content), write_json(tmp_path / "b", results)
    command = [sys.executable, "-X", "importtime", "-m", "centernet2", "score", *files, "--json"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(process.stdout) == centernet2.score(*files)
    assert "hotcoco" in process.stderr and " torch" not in process.stderr


def test_streaming_topk_equals_full_sort():
    rng = np.random.default_rng(0)
    images = [rng.random((rng.integers(0, 30), 6), np.float32) for _ in range(40)]
    best = TopKPerClass(num_classes=4, max_detections=25)
    for detections in images:
        detections[:, 5] = rng.choice(4, len(detections), p=[0.6, 0.3, 0.09, 0.01])
        best.add_image(
            detections[detections[:, 4] > best.score_thresholds[detections[:, 5].astype(int)]]
        )
    all_detections = np.concatenate(images)
    min_scores = np.array(
        [np.sort(all_detections[all_detections[:, 5] == c, 4])[-25:][0] for c in range(4)]
    )
    for actual, detections in zip(best.group_by_image(), images, strict=True):
        np.testing.assert_array_equal(
            actual, detections[detections[:, 4] >= min_scores[detections[:, 5].astype(int)]]
        )
    assert best.score_thresholds[0] > 0.8


def test_false_discovery_rates_equal_coco_ap_at_low_iou(sample_data, capsys):
    directory = sample_data / "coco_eval"
    expected = json.loads((directory / "expected.json").read_text())
    files = [
        str(directory / file) for file in (expected["ground_truth"], expected["bbox"]["results"])
    ]
    main(["score", *files, "--json", "--false-discovery"])
    actual = json.loads(capsys.readouterr().out)["bbox"]
    ground_truth = COCO(files[0])
    oracle = COCOeval(ground_truth, ground_truth.loadRes(files[1]), "bbox")
    oracle.params.iouThrs = np.linspace(0.05, 0.5, 10)
    oracle.evaluate()
    oracle.accumulate()
    precision = oracle.eval["precision"][..., -1]
    slices = {"FD": precision[..., 0], "FDs": precision[..., 1], "FDl": precision[..., 3]}
    slices |= {f"FD{5 * (step + 1)}": precision[step, ..., 0] for step in (0, 4, 9)}
    for name, values in slices.items():
        assert actual[name] == pytest.approx(100 * (1 - values[values >= 0].mean()), abs=1e-6)
    assert actual["AP"] == pytest.approx(100 * expected["bbox"]["stats"]["AP"])
