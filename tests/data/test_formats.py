"""Each reader against the conventions of the tools that export its format."""

import itertools
import json

import numpy as np
import pycocotools.mask as mask_utils
import pytest
from dataset_files import (
    BOX,
    HEIGHT,
    IMAGE,
    WIDTH,
    YOLO_LINE,
    build_coco,
    build_cvat,
    build_cvat_box,
    build_labelme,
    build_noise_image,
    build_voc,
    build_voc_object,
    encode_png,
    get_issues,
    get_objects,
    load_split,
    write_files,
)
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from PIL import Image

import centernet2
from centernet2 import model_zoo
from centernet2.classes import Classes
from centernet2.data.statistics import has_instance_masks
from centernet2.errors import ConfigError, DataError
from centernet2.schemas.coco import load_coco_file
from centernet2.utils import parsing

TRIANGLE = [8, 28, 28, 28, 18, 8]
SEMANTIC_MASK = np.tile(np.arange(WIDTH, dtype=np.uint8) // 4 % 5, (HEIGHT, 1))
CSV_HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
CSV_ROW = "a.png,64,48,cell,8,8,28,28\n"


def build_mask(*boxes, values=None, dtype=np.uint8):
    mask = np.zeros((HEIGHT, WIDTH), dtype)
    for value, (x1, y1, x2, y2) in zip(values or [1] * len(boxes), boxes, strict=True):
        mask[y1:y2, x1:x2] = value
    return mask


def build_rle(*boxes):
    rle = mask_utils.encode(np.asfortranarray(build_mask(*boxes)))
    return rle | {"counts": rle["counts"].decode()}


def build_yolo(text):
    return {"a.txt": text, "classes.txt": "cell"}


def build_task(*values, image="a.png", **fields):
    """Build a Label Studio task, in which `values` are the results of one region."""
    results = [{"id": "r", "value": value, **ORIGINAL_SIZE} for value in values]
    return {
        "data": {"image": f"/data/upload/1/{image}"},
        "annotations": [{"result": results}],
        **fields,
    }


def encode_brush(mask):
    """Encode `mask` as Label Studio's RGBA runs, with 8-bit values and 16-bit lengths."""
    runs = itertools.groupby((255 * mask).repeat(4).tolist())
    bits = f"{4 * mask.size:032b}{7:05b}{'1111' * 4}"
    bits += "".join(f"100{len(list(run)) - 1:016b}{value:08b}" for value, run in runs)
    return np.packbits(list(map(int, bits))).tolist()


ORIGINAL_SIZE = {"original_width": WIDTH, "original_height": HEIGHT}
RECTANGLE = {"x": 12.5, "y": 50 / 3, "width": 31.25, "height": 125 / 3}
CELL = {"rectanglelabels": ["cell"]}
ONE_BOX_FILES = {
    "coco area in a list": {"c.json": build_coco({"area": [400]})},
    "coco polygon without bbox": {"c.json": build_coco({"bbox": None, "segmentation": [TRIANGLE]})},
    "coco rle without bbox": {"c.json": build_coco({"bbox": [], "segmentation": build_rle(BOX)})},
    "coco ids of mixed types": {"c.json": build_coco({"image_id": "1", "category_id": 1.0})},
    "coco numbers as strings": {"c.json": build_coco({"bbox": ["8", 8, "20", 20]})},
    "coco NaN in another field": {"c.json": build_coco({"area": float("nan")})},
    "coco windows path": {"c.json": build_coco(images=["C:\\photos\\A.PNG"], size=(None, None))},
    "coco byte order mark": {"c.json": json.dumps(build_coco()).encode("utf-8-sig")},
    "coco beside other tasks": {
        "instances_train.json": build_coco(),
        "labels_train.json": build_coco({"bbox": None}),
        "empty_train.json": build_coco(annotations=[]),
        "person_keypoints_train.json": build_coco({"bbox": [1, 1, 5, 5]}),
    },
    "coco placeholder bbox": {"c.json": build_coco({"bbox": [0] * 4, "segmentation": [TRIANGLE]})},
    "coco invisible characters": {
        "c.json": build_coco(categories=[{"id": 1, "name": "\u200bcell\0"}])
    },
    "label studio rectangle": {"p.json": [build_task(RECTANGLE | CELL)]},
    "label studio separate labels": {
        "p.json": [build_task(RECTANGLE, RECTANGLE | {"labels": ["cell"]})]
    },
    "label studio rotation": {
        "p.json": [build_task(RECTANGLE | CELL | {"x": 43.75, "rotation": 90})]
    },
    "label studio ellipse": {
        "p.json": [
            build_task(
                {
                    "x": 28.125,
                    "y": 37.5,
                    "radiusX": 15.625,
                    "radiusY": 125 / 6,
                    "ellipselabels": ["cell"],
                }
            )
        ]
    },
    "label studio brush": {
        "p.json": [build_task({"rle": encode_brush(build_mask(BOX)), "brushlabels": ["cell"]})]
    },
    "label studio json-min": {
        "p.json": [{"id": 1, "image": "s3://b/a.png", "label": [RECTANGLE | CELL | ORIGINAL_SIZE]}]
    },
    "labelme fractional mask offset": {
        "a.json": build_labelme(
            {
                "shape_type": "mask",
                "mask": encode_png(Image.new("1", (20, 20), 1)),
                "points": [[7.6, 8.4], [26.6, 27.4]],
            }
        )
    },
    "voc polygons without bndbox": {
        "a.xml": build_voc(
            "<object><name>cell</name>"
            + "".join(
                f"<polygon><x1>{x}</x1><y1>8</y1><x2>18</x2><y2>28</y2><x3>18</x3><y3>8</y3></polygon>"
                for x in (8, 28)
            )
            + "</object>"
        )
    },
    "yolo polygon with track id": build_yolo(
        f"0 {' '.join(map(str, np.divide(TRIANGLE, [WIDTH, HEIGHT] * 3)))} 12"
    ),
    "yolo val repeats train": {"a.txt": YOLO_LINE, "d.yaml": "train: .\nval: .\nnames: [cell]"},
    "cvat video frame": {"annotations.xml": build_cvat(name="a")},
    "cvat named after a split": {"train.xml": build_cvat()},
    "cvat utf-16": {"annotations.xml": build_cvat().encode("utf-16")},
    "labelme reversed corners": {"a.json": build_labelme({"points": [BOX[2:], BOX[:2]]})},
    "labelme renamed files": {"a.json": build_labelme(imagePath="..\\old\\1.png")},
    "labelme background label": {"a.json": build_labelme({}, {"label": "_background_"})},
    "yolo confidence": build_yolo(f"{YOLO_LINE} 0.91"),
    "yolo track id": build_yolo(f"{YOLO_LINE} 17"),
    "yolo undeclared keypoints": build_yolo(f"{YOLO_LINE} .2 .2 2 .3 .3 0"),
    "yolo windows text": build_yolo(f"{YOLO_LINE}\r\n\r\n".encode("utf-8-sig")),
    "yolo list of images": {"a.txt": YOLO_LINE, "d.yaml": "train: [a.png]\nnames: [cell]"},
    "yolo nc with names file": build_yolo(YOLO_LINE) | {"d.yaml": "train: .\nnc: 1"},
    "label studio class order": {
        "a.txt": f"1{YOLO_LINE[1:]}",
        "classes.txt": "cell\nother",
        "notes.json": {"categories": [{"id": 1, "name": "cell"}, {"id": 0, "name": "other"}]},
    },
    "voc in a subdirectory": {"annots/a.xml": build_voc()},
    "csv": {"boxes.csv": CSV_HEADER + CSV_ROW},
    "csv with the box's size": {"boxes.csv": CSV_HEADER + CSV_ROW.replace("64,48", "20,20")},
    "csv from a spreadsheet": {
        "boxes.csv": "\ufeffMy boxes\r\n\r\nImage; Label;X Min;Y Min;X Max;Y Max\r\n"
        'a.png;"cell";8,0;8;28;28\r\n;;;;;\r\n'
    },
}


@pytest.mark.parametrize("name", ONE_BOX_FILES)
def test_exporter_conventions_yield_the_same_box(name, root):
    write_files(root, {"a.png": IMAGE, **ONE_BOX_FILES[name]})
    assert get_objects(load_split(root)) == [[("cell", BOX)]]


UNROTATED_BOX = [12, 20, 52, 28]
CVAT_ROTATION = (
    "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
)
ROTATED_FILES = {
    "c.json": build_coco({"bbox": [12, 20, 40, 8], "attributes": {"rotation": 90.0}}),
    "annotations.xml": build_cvat(build_cvat_box(box=UNROTATED_BOX, attributes='rotation="90"')),
    "a.xml": build_voc(build_voc_object(box=UNROTATED_BOX, extra=CVAT_ROTATION)),
    "labels/a.xml": build_voc(
        "<object><name>cell</name><robndbox><cx>32</cx><cy>24</cy><w>40</w><h>8</h>"
        f"<angle>{np.pi / 2}</angle></robndbox></object>"
    ),
}


@pytest.mark.parametrize("name", ROTATED_FILES)
def test_rotated_box_becomes_its_enclosing_box(name, root):
    write_files(root, {"a.png": IMAGE, name: ROTATED_FILES[name]})
    assert get_objects(load_split(root)) == [[("cell", [28, 4, 36, 44])]]


def test_registered_coco_file_follows_the_same_conventions(root):
    rotated = {"bbox": [12, 20, 40, 8], "attributes": {"rotation": 90.0}}
    brushed = {"iscrowd": 1, "segmentation": build_rle(BOX), "attributes": {"occluded": False}}
    write_files(root, {"a.png": IMAGE, "c.json": build_coco(rotated, brushed)})
    register_coco_instances("cvat_export", {}, str(root / "c.json"), str(root))
    try:
        actual = get_objects(load_split("cvat_export"))
    finally:
        DatasetCatalog.remove("cvat_export"), MetadataCatalog.remove("cvat_export")
    assert actual == [[("cell", [28, 4, 36, 44]), ("cell", BOX)]]


@pytest.mark.parametrize(
    ("entry_fields", "file_fields", "expected_counts"),
    [
        ({"attributes": {"occluded": False}}, {}, (1, 0)),
        ({}, {"licenses": [{"name": "", "id": 0, "url": ""}]}, (1, 0)),
        ({"attributes": {"occluded": False, "is_crowd": True}}, {}, (0, 1)),
        ({}, {}, (0, 1)),
    ],
)
def test_cvat_brush_masks_are_objects_and_coco_crowds_are_not(
    entry_fields, file_fields, expected_counts, root
):
    entry = {"iscrowd": 1, "segmentation": build_rle(BOX), **entry_fields}
    write_files(root, {"a.png": IMAGE, "c.json": build_coco(entry, **file_fields)})
    report = centernet2.check(root)
    assert (report["splits"]["all"]["boxes"], report["ignore_regions"]["all"]) == expected_counts


REGION = [36, 8, 56, 28]
IGNORE_FILES = {
    "c.json": build_coco({}, {"bbox": [36, 8, 20, 20], "ignore": 1}),
    "a.json": build_labelme({}, {"label": "__ignore__", "points": [REGION[:2], REGION[2:]]}),
    "a.xml": build_voc(build_voc_object(), build_voc_object("__ignore__", REGION)),
    "xml/a.xml": build_voc(
        build_voc_object(), build_voc_object(box=REGION, extra="<ignore>1</ignore>")
    ),
    "annotations.xml": build_cvat(
        build_cvat_box(),
        build_cvat_box(box=REGION, children='<attribute name="ignore">true</attribute>'),
    ),
}


@pytest.mark.parametrize("name", IGNORE_FILES)
def test_ignore_flags_become_ignore_regions(name, root):
    split = load_split(write_files(root, {"a.png": IMAGE, name: IGNORE_FILES[name]}))
    assert split.count_objects_per_class() == {"cell": 1}
    actual = [(entry["bbox"], entry["iscrowd"]) for entry in split.records[0]["annotations"]]
    assert actual == [(BOX, 0), (REGION, 1)]


def test_score_interprets_a_coco_file_as_training_does(root):
    pairs = np.reshape(TRIANGLE, (3, 2)).tolist()
    ignored = {"bbox": [36, 8, 20, 20], "ignore": 1, "segmentation": build_rle(REGION)}
    content = build_coco({"bbox": None, "area": [200], "segmentation": pairs}, ignored)
    results = build_coco({"score": 0.9, "segmentation": [TRIANGLE]})["annotations"]
    write_files(root, {"c.json": content, "results.json": results})
    metrics = centernet2.score(root / "c.json", root / "results.json")
    assert [metrics[task]["AP"] for task in ("bbox", "segm")] == pytest.approx([100, 100])


def score_boxes(root, content, *entries):
    results = build_coco(*({"score": 0.9, **entry} for entry in entries or [{}]))["annotations"]
    write_files(root, {"c.json": content, "results.json": results})
    return centernet2.score(root / "c.json", root / "results.json")


def test_score_skips_duplicates_except_in_a_benchmark(root, caplog):
    content = build_coco({}, {"segmentation": [TRIANGLE]})
    metrics = score_boxes(root, content, {"segmentation": [TRIANGLE]})
    assert [metrics[task]["AP"] for task in ("bbox", "segm")] == pytest.approx([100, 100])
    assert "duplicate annotations" in caplog.text
    content["images"][0]["coco_url"] = "val2017/a.png"
    assert score_boxes(root, content)["bbox"]["AP"] == pytest.approx(50.5, abs=0.1)


def test_score_accepts_a_repeated_image_id_unless_it_is_annotated(root):
    content = build_coco(images=["a.png", "b.png", "c.png"])
    content["images"][2]["id"] = 2
    metrics = score_boxes(root, content, {}, {"image_id": "2#2", "score": 0.1})
    assert metrics["bbox"]["AP"] == pytest.approx(100)
    content["images"][2]["id"] = 1
    with pytest.raises(DataError, match=r"a\.png and c\.png both have image id 1"):
        score_boxes(root, content)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"segmentation": [[8, 8, 28, float("nan"), 28, 28]]}], r"annotations\[0\]"),
        (
            [{}, {"segmentation": [[8, 8, 1e9, 8, 28, 28]], "bbox": [1, 1, 9, 9]}],
            r"\[1\]: .* far outside",
        ),
        ([{"bbox": [9, 2, -3, 4]}], r"annotations\[0\]: `bbox` has a negative size"),
        ([{"bbox": [36, 24, 56, 44]}, {"bbox": [40, 4, 60, 20]}], "appear to be corners"),
    ],
)
def test_score_rejects_what_check_rejects(entries, message, root):
    with pytest.raises(DataError, match=message):
        score_boxes(root, build_coco(*entries), {"segmentation": [TRIANGLE]})
    with pytest.raises(DataError):
        load_split(write_files(root, {"a.png": IMAGE}))


@pytest.mark.parametrize(("mask", "expected"), [(TRIANGLE, 100), ([8, 8, 28, 8, 18, 28], 0)])
def test_mask_metrics_ignore_objects_without_a_mask(mask, expected, root):
    box_only = {"bbox": [36, 8, 20, 20]}
    content = build_coco({"segmentation": np.reshape(TRIANGLE, (1, 3, 2)).tolist()}, box_only)
    detection = box_only | {"score": 1, "segmentation": [[36, 8, 56, 8, 46, 28]]}
    metrics = score_boxes(root, content, {"segmentation": [mask]}, detection)
    assert [metrics[task]["AP"] for task in ("bbox", "segm")] == pytest.approx([100, expected])


def test_label_studio_uses_one_submitted_annotation_per_task(root):
    reviewed, empty = build_task(RECTANGLE | CELL)["annotations"][0], {"result": []}
    versions = [reviewed | {"updated_at": "2025"}, empty | {"updated_at": "2024"}]
    tasks = [
        build_task(annotations=[*versions, empty | {"updated_at": "2026", "was_cancelled": True}]),
        build_task(image="b.png"),
        build_task(image="c.png", annotations=[], predictions=[reviewed]),
    ]
    write_files(root, {"a.png": IMAGE, "b.png": IMAGE, "c.png": IMAGE, "p.json": tasks})
    assert get_objects(load_split(root)) == [[("cell", BOX)], []]
    assert get_issues(root) == [
        "a.png: used the ground truth or else the latest of its 2 annotations",
        "c.png: skipped: its task has no submitted annotation",
    ]


def test_ignore_region_without_a_class_applies_to_every_class(root):
    shapes = [{}, {"label": "dust"}, {"label": "hair"}, {"label": "__ignore__"}]
    write_files(root, {"a.png": IMAGE, "a.json": build_labelme(*shapes)})
    split = load_split(root, drop=["dust"])
    annotations = split.records[0]["annotations"]
    assert [entry["category_id"] for entry in annotations if entry["iscrowd"]] == [0, 1]
    assert split.count_ignore_regions() == 1


POLYGON_FILES = {
    "coco pairs": {"c.json": build_coco({"segmentation": np.reshape(TRIANGLE, (3, 2)).tolist()})},
    "coco nested pairs": {
        "c.json": build_coco({"segmentation": np.reshape(TRIANGLE, (1, 3, 2)).tolist()})
    },
    "coco flat list": {"c.json": build_coco({"segmentation": TRIANGLE})},
    "yolo with confidence": build_yolo(
        f"0 {' '.join(map(str, np.divide(TRIANGLE, [WIDTH, HEIGHT] * 3)))} 0.8"
    ),
    "roboflow voc": {
        "a.xml": build_voc(
            build_voc_object(
                extra="<polygon><x1>8</x1><y1>28</y1><x2>28</x2><y2>28</y2><x3>18</x3><y3>8</y3>"
                "</polygon>"
            )
        )
    },
}


@pytest.mark.parametrize("name", POLYGON_FILES)
def test_polygon_conventions_yield_the_same_mask(name, root):
    split = load_split(write_files(root, {"a.png": IMAGE, **POLYGON_FILES[name]}))
    (annotation,) = split.records[0]["annotations"]
    assert annotation["segmentation"] == [pytest.approx(TRIANGLE)]
    assert has_instance_masks(split)


def test_boxes_written_as_polygons_do_not_enable_masks(root):
    write_files(root, {"a.png": IMAGE, **build_yolo("0 0.2 0.3 0.4 0.1 0.5 0.2 0.3 0.4")})
    split = load_split(root)
    assert get_objects(split) == [[("cell", [12.8, 4.8, 32, 19.2])]]
    assert "segmentation" not in split.records[0]["annotations"][0]
    write_files(root, build_yolo("0 0.2 0.3 0.4 0.1 0.9 0.2 0.3 0.4"))
    assert has_instance_masks(load_split(root))
    write_files(root, {"c.json": build_coco({"segmentation": [[8, 8, 28, 8, 28, 28, 8, 28]]})})
    assert not has_instance_masks(load_split(root / "c.json"))


def test_grouped_shapes_are_one_object(root):
    shapes = [
        '<polygon label="cell" group_id="1" points="4,8;24,8;24,28"/>',
        '<polygon label="cell" group_id="1" points="34,8;54,8;54,28"/>',
        '<polygon label="cell" group_id="2" points="0,30;4,30;4,34;0,34"/>',
        '<mask label="cell" group_id="2" rle="0, 4" left="10" top="40" width="2" height="2"/>',
        build_cvat_box("dust", attributes='group_id="1"'),
    ]
    split = load_split(write_files(root, {"a.png": IMAGE, "annotations.xml": build_cvat(*shapes)}))
    expected = [("cell", [4, 8, 54, 28]), ("cell", [0, 30, 12, 42]), ("dust", BOX)]
    assert get_objects(split) == [expected]
    polygons, mixed, _ = split.records[0]["annotations"]
    assert polygons["segmentation"] == [[4, 8, 24, 8, 24, 28], [34, 8, 54, 8, 54, 28]]
    assert mixed["segmentation"] == build_rle([0, 30, 4, 34], [10, 40, 12, 42])


def test_labelme_mask_is_pasted_at_its_offset_and_clipped(root):
    window = encode_png(Image.new("1", (20, 20), 1))
    shapes = [
        {"shape_type": "mask", "mask": window, "points": [[x, y], [x + 19, y + 19]]}
        for x, y in ((8, 8), (-5, 40))
    ]
    split = load_split(write_files(root, {"a.png": IMAGE, "a.json": build_labelme(*shapes)}))
    actual = [(entry["bbox"], entry["segmentation"]) for entry in split.records[0]["annotations"]]
    assert actual == [(box, build_rle(box)) for box in (BOX, [0, 40, 15, 48])]


def test_labelme_uses_the_declared_or_embedded_image(root):
    image = build_noise_image(7)
    files = {
        "json/a.json": build_labelme(imagePath="..\\photos\\a.jpg"),
        "json/a.png": IMAGE,
        "photos/a.jpg": IMAGE,
        "json/b.json": build_labelme(imagePath="b.png", imageData=encode_png(image)),
    }
    declared, embedded = load_split(write_files(root, files)).records
    assert declared["file_name"] == str(root / "photos/a.jpg")
    assert np.array_equal(Image.open(embedded["file_name"]), image)


def test_cvat_labels_that_cannot_be_objects_are_not_classes(root):
    labels = "".join(
        f"<label><name>{name}</name><type>{label_type}</type>{parent}</label>"
        for name, label_type, parent in [
            ("unused", "any", ""),
            ("cell", "rectangle", ""),
            ("person", "skeleton", ""),
            ("1", "points", "<parent>person</parent>"),
            ("night", "tag", ""),
        ]
    )
    write_files(root, {"a.png": IMAGE, "annotations.xml": build_cvat(labels=labels)})
    assert load_split(root).classes.names == ("unused", "cell")


def test_skeleton_points_in_cvats_coco_export_are_not_classes(root):
    categories = [
        {"id": key, "name": name, "supercategory": parent}
        for key, (name, parent) in enumerate([("cell", ""), ("person", ""), ("nose", "person")], 1)
    ]
    content = build_coco(categories=categories, licenses=[{"name": "", "id": 0, "url": ""}])
    write_files(root, {"a.png": IMAGE, "c.json": content})
    assert load_split(root).classes.names == ("cell", "person")


def test_unknown_crowdhuman_tag_is_listed(root):
    line = {"ID": "a", "gtboxes": [{"tag": "Person", "fbox": [8, 8, 20, 20]}]}
    write_files(root, {"a.png": IMAGE, "c.odgt": line})
    assert get_issues(root) == ["c.odgt: a: the tag 'Person' marks an ignore region"]


def test_class_names_that_look_equal_are_one_class(root):
    names = ["red café", "red\N{NO-BREAK SPACE}cafe\N{COMBINING ACUTE ACCENT} "]
    objects = map(build_voc_object, names, (BOX, REGION))
    write_files(root, {"a.png": IMAGE, "a.xml": build_voc(*objects)})
    assert load_split(root).count_objects_per_class() == {"red café": 2}


def test_yolo_classes_without_names_are_numbered(root):
    write_files(root, {"a.png": IMAGE, "a.txt": YOLO_LINE, "data.yaml": "train: .\nnc: 2"})
    assert load_split(root).classes == Classes.from_count(2)


def test_repeated_image_id_without_annotations_is_accepted(root):
    content = build_coco(images=["a.png", "b.png", "c.png"])
    content["images"][2]["id"] = 2
    write_files(root, {"a.png": IMAGE, "b.png": IMAGE, "c.png": IMAGE, "c.json": content})
    assert len({record["image_id"] for record in load_split(root).records}) == 3


@pytest.mark.parametrize(
    "mask",
    [
        build_mask(BOX, REGION, values=[255, 255]),
        build_mask(BOX, REGION),
        build_mask(BOX, REGION) > 0,
        build_mask(BOX, REGION, values=[300, 40000], dtype=np.uint16),
        np.dstack([build_mask(REGION) * 128, build_mask(BOX) * 128, build_mask()]),
    ],
    ids=["0 and 255", "0 and 1", "1-bit", "16-bit", "color"],
)
def test_png_mask_encodings_yield_the_same_objects(mask, root):
    write_files(root, {"a.png": IMAGE, "a_mask.png": Image.fromarray(mask)})
    (record,) = load_split(root).records
    actual = [(entry["bbox"], entry["segmentation"]) for entry in record["annotations"]]
    assert actual == [(box, build_rle(box)) for box in (BOX, REGION)]


def test_png_mask_value_is_one_object_even_if_disconnected(root):
    mask = Image.fromarray(
        build_mask(BOX, REGION, [0, 0, 4, 4], [0, 40, 4, 44], values=[1, 1, 255, 2])
    )
    mask.putpalette([value for value in range(256) for _ in range(3)])
    write_files(root, {"images/a.png": IMAGE, "masks/a.png": mask})
    assert get_objects(load_split(root)) == [
        [("object", [8, 8, 56, 28]), ("object", [0, 40, 4, 44])]
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"d.yaml": "train: .\nnc: 3\nnames: [a, b]"}, "a list of `nc` classes"),
        ({"d.yaml": "train: elsewhere\nnames: [a, b]"}, "cannot find `train"),
        ({"classes.txt": "dog\n\ncat"}, "empty line"),
        ({"classes.txt": "人".encode("gbk")}, r"classes\.txt is not UTF-8"),
        (build_yolo(f"{YOLO_LINE}\n{YOLO_LINE} .9"), "line 2: 5 numbers"),
        (build_yolo(YOLO_LINE) | {"notes.json": {"categories": []}}, "different classes"),
        ({"a.json": build_labelme({"label": None})}, "got None"),
        ({"a.json": build_labelme({"shape_type": "cube"})}, "unknown type 'cube'"),
        ({"a.json": {"shapes": [{"label": "dog"}]}}, r"a\.json: not valid LabelMe"),
        ({"a.json": '{"shapes": ['}, r"a\.json: not valid JSON"),
        ({"annotations.xml": "<annotations><track/></annotations>"}, "video tracks"),
        ({"a.xml": "<annotation><object>"}, r"a\.xml: not valid VOC XML"),
        ({"train.json": build_coco(), "val.json": ""}, r"val\.json is not valid JSON"),
        ({"c.json": build_coco({}, {"bbox": None})}, r"annotations\[1\]: it has neither"),
        ({"c.json": build_coco({"bbox": [1, 2, 3]})}, r"annotations\[0\]: .* 4 values"),
        ({"c.json": build_coco({"bbox": "none"})}, r"annotations\[0\]\.bbox"),
        ({"c.json": build_coco({"category_id": 12})}, r"annotations\[0\] has category 12"),
        ({"c.json": build_coco({"image_id": 7})}, "image 7, which is not listed"),
        ({"b.csv": CSV_HEADER + CSV_ROW.replace("cell", "red,cell")}, "line 2: 9 cells"),
        ({"b.csv": CSV_HEADER + CSV_ROW[:-4]}, "line 2: `ymax` must be a number"),
        ({"b.csv": CSV_HEADER + CSV_ROW.replace("28\n", '"1,028"')}, "`ymax` is ambiguous"),
        ({"b.csv": CSV_HEADER.replace("class", "species") + CSV_ROW}, "no `class` column"),
        ({"b.csv": "file;class;x1;y1;x2;y2\na.png;cell;1.008;8;28;28"}, "'1.008' is ambiguous"),
        ({"a_mask.png": Image.fromarray(SEMANTIC_MASK)}, "as in semantic segmentation"),
        (
            {
                "a_mask.png": Image.fromarray(build_mask(BOX, REGION, values=[1, 2])),
                "labelmap.csv": "",
            },
            r"labelmap\.csv: it maps mask values to classes",
        ),
        (
            {"a.xml": build_voc("<segmented>1</segmented>"), "SegmentationObject/a.png": IMAGE},
            "only in SegmentationObject",
        ),
        ({"a.xml": build_voc("<object><polygon><pt/></polygon></object>")}, "LabelMe 3.0 XML"),
        (build_yolo("0 0 0 2 2 2 2 0 cell 0"), "DOTA's format"),
        ({"a.txt": YOLO_LINE}, r"a\.txt has YOLO labels, but nothing names their classes"),
        ({"c.json": [{"annotations": [{"coordinates": {}}]}]}, r"c\.json is CreateML"),
        ({"p.json": [build_task(CELL | {"height": 1})]}, "task 1 is invalid"),
        ({"a_mask.png": IMAGE}, "scattered pixels"),
        ({"a_mask.png": Image.new("L", (9, 9), 1)}, "a size of 9x9, but the image is 64x48"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(files, message, root):
    with pytest.raises(DataError, match=message):
        load_split(write_files(root, {"a.png": IMAGE, **files}))


def test_ground_truth_loader_rejects_non_finite_boxes(root):
    write_files(root, {"c.json": build_coco({}, {"bbox": [8, 8, float("nan"), 20]})})
    with pytest.raises(DataError, match=r"annotations\[1\]: `bbox` is not finite"):
        load_coco_file(root / "c.json")


def test_all_errors_are_listed_with_their_lines(root):
    lines = ["2 .5 .5 .1 .1", "0 20 15 20 20", "0 0,5 0,5 0,1 0,1", "0 .5 .5 -.1 .1"]
    write_files(root, {"a.png": IMAGE, "b.png": b"", **build_yolo("\n".join(lines))})
    expected = [
        "a.txt: line 1: class 2",
        "a.txt: line 2: the coordinates",
        "a.txt: line 3: could not",
        "b.png: the file is empty",
        "a.png: the box",
    ]
    pairs = zip(get_issues(root), expected, strict=True)
    assert [issue[: len(prefix)] for issue, prefix in pairs] == expected


def test_expansion_bombs_and_oversized_files_are_rejected(root):
    aliases = "a0: &a0 {x: 1}\n" + "".join(
        f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 12)
    )
    entities = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 9}">' for n in range(1, 12))
    xml = f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><annotation>&e11;</annotation>'
    files = {"aliases/data.yaml": aliases, "cycle/data.yaml": "a: &a [*a]", "entities/a.xml": xml}
    write_files(root, files)
    for name in files:
        with pytest.raises(DataError, match=r"expands to|contains itself|EntitiesForbidden"):
            load_split((root / name).parent)
    with pytest.raises(ConfigError, match="expands to"):
        model_zoo.get_config(root / "aliases/data.yaml")
    with pytest.raises(DataError, match="the limit is 10"):
        parsing.read_bytes(root / "entities/a.xml", max_bytes=10)
