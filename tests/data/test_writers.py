"""What each writer preserves, beyond the random datasets of test_round_trip.py."""

import json
from pathlib import Path

import numpy as np
import pycocotools.mask as mask_utils
import pytest
from dataset_files import (
    BOX,
    HEIGHT,
    IMAGE,
    WIDTH,
    build_coco,
    build_noise_image,
    get_issues,
    get_objects,
    load_split,
    write_files,
)
from PIL import Image

from centernet2 import convert
from centernet2.data import load_dataset
from centernet2.data.formats import FORMATS
from centernet2.data.image_io import read_image, read_pixels
from centernet2.schemas.geometry import encode_rle

WRITABLE_FORMATS = [key for key, entry in FORMATS.items() if entry.write]
TRIANGLE = [8, 28, 28, 28, 18, 8]


def rasterize(mask):
    if isinstance(mask, list):
        mask = mask_utils.merge(mask_utils.frPyObjects(mask, HEIGHT, WIDTH))
    return mask_utils.decode(mask).astype(bool)


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_masks_with_holes_and_several_parts_keep_their_pixels(format, root, tmp_path):
    rng = np.random.default_rng(0)
    masks = [
        *(encode_rle(rng.random((HEIGHT, WIDTH)) < density) for density in (0.02, 0.5, 0.95)),
        [TRIANGLE, [40.3, 5.1, 60.7, 9.9, 50.2, 30.4]],
        [TRIANGLE, [10, 10, 40, 10, 20, 40]],  # They overlap.
        [[-20, 5, 30, 10, 10, 70]],
    ]
    entries = [{"bbox": None, "segmentation": mask} for mask in masks]
    write_files(root, {"a.png": IMAGE, "c.json": build_coco(*entries, {})})
    (record,) = load_split(convert(root, output=tmp_path / "out", format=format)).records
    *actual, box_only = record["annotations"]
    for annotation, mask in zip(actual, masks, strict=True):
        assert np.array_equal(rasterize(annotation["segmentation"]), rasterize(mask))
    assert box_only["bbox"] == pytest.approx(BOX) and "segmentation" not in box_only


@pytest.mark.parametrize("format", ["coco", "voc", "cvat"])
def test_box_that_is_larger_than_its_mask_is_kept(format, root, tmp_path):
    entry = {"bbox": [4, 6, 30, 30], "segmentation": [TRIANGLE]}
    write_files(root, {"a.png": IMAGE, "c.json": build_coco(entry)})
    split = load_split(convert(root, output=tmp_path / "out", format=format))
    assert get_objects(split) == [[("cell", [4, 6, 34, 36])]]


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_moved_output_keeps_order_negatives_and_names(format, root, tmp_path):
    names = ["z.png", "x/a.png", "y/A.jpg", "#1 50%&+.png", "m.gif"]
    categories = [{"id": 1, "name": '<no> & "é": 1'}]
    content = build_coco({"image_id": 2}, images=names, categories=categories)
    write_files(root, dict.fromkeys(names, IMAGE) | {"c.json": content})
    output = convert(root, output=tmp_path / "out", format=format).rename(tmp_path / "moved")
    split = load_split(output)
    assert get_objects(split) == [[], [(categories[0]["name"], BOX)], [], [], []]
    for record, name in zip(split.records, names, strict=True):
        assert Path(record["file_name"]).is_relative_to(output)
        assert np.array_equal(read_image(record["file_name"]), read_image(root / name))
    assert get_issues(output) == []


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_ignore_regions_never_become_objects(format, root, tmp_path, caplog):
    content = build_coco({}, {"bbox": [36, 8, 20, 20], "iscrowd": 1})
    write_files(root, {"a.png": IMAGE, "c.json": content})
    split = load_split(convert(root, output=tmp_path / "out", format=format))
    assert get_objects(split) == [[("cell", BOX)]]
    assert split.count_ignore_regions() == (format != "yolo")
    assert ("cannot store ignore regions" in caplog.text) == (format == "yolo")


@pytest.mark.parametrize(("name", "dtype"), [("a.png", np.uint16), ("a.tif", np.float32)])
def test_removing_an_exif_rotation_keeps_the_bit_depth(name, dtype, root, tmp_path):
    pixels = np.asarray(build_noise_image().convert("L")).astype(dtype) + 7600
    (image := Image.fromarray(pixels)).getexif()[0x112] = 3
    write_files(root, {name: image, "c.json": build_coco(images=[name])})
    (record,) = load_split(convert(root, output=tmp_path / "out", exif="ignore")).records
    assert np.array_equal(read_pixels(record["file_name"])[:, :, 0], pixels)


def test_detections_are_label_studio_predictions(root, tmp_path):
    dataset = load_dataset(write_files(root, {"a.png": IMAGE, "c.json": build_coco()}))
    dataset.splits["all"].records[0]["annotations"][0]["score"] = 0.25
    FORMATS["label-studio"].write(dataset, tmp_path / "out")
    (task,) = json.loads((tmp_path / "out/all.json").read_text())
    assert task["data"] == {"image": "/data/local-files/?d=images/all/a.png"}
    assert not task["annotations"] and task["predictions"][0]["score"] == 0.25
    assert get_objects(load_split(tmp_path / "out")) == [[("cell", BOX)]]
