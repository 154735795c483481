import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_pascal_voc
from detectron2.evaluation.pascal_voc_evaluation import voc_eval
from msgspec import json
from PIL import Image

from centernet2.engine.splits import load_evaluation_split
from centernet2.evaluation import evaluate_results, load_results
from centernet2.evaluation.from_split import build_ground_truth

NAMES = ["zebra", "ant", "unseen"]
OBJECT = (
    "<object><name>{}</name><pose/><truncated>0</truncated><difficult>{}</difficult><bndbox>"
    "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
)


@pytest.mark.parametrize("seed", range(4))
def test_registered_voc_split_matches_detectron2_voc_eval(seed, tmp_path):
    rng = np.random.default_rng(seed)
    for directory in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (tmp_path / directory).mkdir(parents=True)
    image_set, stems = tmp_path / "ImageSets/Main/test.txt", [f"{index:06d}" for index in range(12)]
    image_set.write_text("\n".join(stems))
    results = []
    for stem in stems:
        Image.new("RGB", (60, 60)).save(tmp_path / "JPEGImages" / f"{stem}.jpg")
        elements = ""
        for _ in range(rng.integers(0, 7)):
            label = int(rng.integers(2))
            corner = rng.integers(1, 14, 2)
            size = rng.integers(6, 20, 2)
            elements += OBJECT.format(
                NAMES[label], int(rng.random() < 0.2), *corner, *corner + size
            )
            for box in np.r_[corner, size] + rng.integers(-2, 3, (rng.integers(0, 4), 4)):
                entry = {"image_id": stem, "category_id": label, "score": rng.random()}
                results.append(entry | {"bbox": box.tolist()})
        (tmp_path / "Annotations" / f"{stem}.xml").write_text(
            f"<annotation>{elements}</annotation>"
        )
    for label, name in enumerate(NAMES[:2]):
        rows = [(item["image_id"], item["score"], *item["bbox"]) for item in results]
        lines = [
            f"{stem} {score} {x} {y} {x + width} {y + height}\n"
            for item, (stem, score, x, y, width, height) in zip(results, rows, strict=True)
            if item["category_id"] == label
        ]
        (tmp_path / f"{name}.txt").write_text("".join(lines))

    register_pascal_voc("few_animals", str(tmp_path), "test", 2007, NAMES)
    try:
        ground_truth = build_ground_truth(load_evaluation_split("few_animals"))
    finally:
        DatasetCatalog.remove("few_animals"), MetadataCatalog.remove("few_animals")
    (tmp_path / "results.json").write_bytes(json.encode(results))
    actual = evaluate_results(load_results(tmp_path / "results.json", ground_truth), ground_truth)[
        "bbox"
    ]
    files = f"{tmp_path}/{{}}.txt", f"{tmp_path}/Annotations/{{}}.xml", str(image_set)
    for key, use_07_metric in (("AP50_11pt", True), ("AP50_area", False)):
        expected = [voc_eval(*files, name, 0.5, use_07_metric)[2] for name in NAMES[:2]]
        assert actual[key] == pytest.approx(100 * np.mean(expected))
