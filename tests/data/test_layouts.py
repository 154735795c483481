"""Finding splits, images and datasets in a directory, and accounting for every file."""

import os
import re

import pytest
from dataset_files import (
    BOX,
    IMAGE,
    YOLO_LINE,
    build_coco,
    build_labelme,
    build_noise_image,
    build_voc,
    get_issues,
    get_objects,
    load_split,
    load_valid_splits,
    write_files,
)

from centernet2 import model_zoo
from centernet2.cli import main
from centernet2.data import Split, load_dataset
from centernet2.data.formats import FORMATS
from centernet2.data.formats.search import list_files
from centernet2.data.partition import hold_out
from centernet2.engine.splits import TrainingData, load_evaluation_split
from centernet2.errors import DataError
from centernet2.utils.output_directory import claim_directory

VOC = build_voc()
CSV = "filename,class,xmin,ymin,xmax,ymax\na.png,cell,8,8,28,28\n"


def get_image_names(source):
    return {
        name: [os.path.relpath(record["file_name"], source) for record in split.records]
        for name, split in load_valid_splits(source).items()
    }


def load_training_data(source):
    return TrainingData.from_source(source, model_zoo.get_config("CenterNet2_demo"))


LAYOUTS = {
    "voc subdirectories": (
        {"Annotations/a.xml": VOC, "Annotations/day2/a.xml": VOC},
        {"all": ["JPEGImages/a.png", "JPEGImages/day2/a.png"]},
    ),
    "voc lists with subdirectories": (
        {"x/Annotations/a.xml": VOC, "x/Annotations/b/a.xml": VOC}
        | {"x/ImageSets/Main/train.txt": "# Day 2\nb/a\nc", "x/ImageSets/Main/val.txt": "a"},
        {"train": ["x/JPEGImages/c.png", "x/JPEGImages/b/a.png"], "val": ["x/JPEGImages/a.png"]},
    ),
    "voc negatives": ({"a.xml": VOC}, {"all": ["a.png", "empty1.png", "empty2.png"]}),
    "voc annots": ({"annots/a.xml": VOC}, {"all": ["images/a.png"]}),
    "voc unconventional directories": ({"xml/a.xml": VOC}, {"all": ["photos/a.png"]}),
    "voc below images": (
        {"images/train/a.xml": VOC, "images/test/a.xml": VOC},
        {"train": ["images/train/a.png"], "test": ["images/test/a.png"]},
    ),
    "labelme negatives": ({"a.json": build_labelme()}, {"all": ["a.png", "empty.png"]}),
    "roboflow csv negatives": ({"train/_a.csv": CSV}, {"train": ["train/a.png", "train/b.png"]}),
    "coco in a subdirectory": (
        {f"export/v1/{name}/c.json": build_coco() for name in ("train", "valid")},
        {"train": ["export/v1/train/a.png"], "valid": ["export/v1/valid/a.png"]},
    ),
    "coco unconventional directory": ({"c.json": build_coco()}, {"all": ["photos/2024/a.png"]}),
    "darknet obj.data": (
        {"obj.data": "train = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names"}
        | {"obj.names": "cell", "train.txt": "data/obj/a.png", "test.txt": "data\\obj\\b.png"}
        | {"obj/a.txt": YOLO_LINE, "obj/b.txt": YOLO_LINE},
        {"train": ["obj/a.png"], "valid": ["obj/b.png"]},
    ),
    "darknet windows and old mac files": (
        {"obj.data": "classes = 1\rtrain = a.lst\rnames = OBJ.NAMES", "OBJ.NAMES": "cell"}
        | {"a.lst": "Images/a.png", "Annotations/a.txt": YOLO_LINE},
        {"train": ["Images/a.png"]},
    ),
    "voc default subset of cvat": (
        {"Annotations/a.xml": VOC, "Annotations/b.xml": VOC}
        | {"ImageSets/Main/default.txt": "a", "ImageSets/Main/Val.TXT": "b"},
        {"all": ["JPEGImages/a.png"], "val": ["JPEGImages/b.png"]},
    ),
    "yolo in a subdirectory": (
        {"set/data.yaml": "path: C:\\set\ntrain: images\ntest:\nnames: {0: cell}"}
        | {"set/labels/a.txt": YOLO_LINE},
        {"train": ["set/images/a.png"]},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_yields_its_images_and_no_issues(name, root):
    files, expected = LAYOUTS[name]
    write_files(root, files | {image: IMAGE for images in expected.values() for image in images})
    assert get_image_names(root) == expected
    assert get_issues(root) == []


def test_relative_source_yields_the_same_images(root, monkeypatch):
    write_files(
        root, {"Annotations/a.xml": VOC, "JPEGImages/a.png": IMAGE, "JPEGImages/b.png": IMAGE}
    )
    monkeypatch.chdir(root)
    assert get_image_names(".") == {"all": ["JPEGImages/a.png", "JPEGImages/b.png"]}
    monkeypatch.chdir(root / "Annotations")
    assert get_image_names(".") == {"all": ["../JPEGImages/a.png"]}


def test_symbolic_links_are_followed_and_cycles_end(root):
    for stem in ("set/day1/a", "store/b", "store/c", "unrelated/d"):
        write_files(root, {f"{stem}.png": IMAGE, f"{stem}.json": build_labelme()})
    for link, target in {"set/day2": "../store", "store/back": "../set", "set/up": ".."}.items():
        (root / link).symlink_to(target)
    expected = ["day1/a.png", "day2/b.png", "day2/c.png"]
    assert get_image_names(root / "set") == {"all": expected}
    assert list_files(root / "set", [".png"]) == [root / "set" / name for name in expected]


def test_missing_image_is_not_replaced_by_that_of_another_split(root):
    files = {f"annotations/{name}.json": build_coco() for name in ("train", "val")}
    write_files(root, files | {"train/a.png": IMAGE})
    with pytest.raises(DataError, match="the image is missing"):
        load_valid_splits(root)


@pytest.mark.parametrize(
    "annotation_files",
    [
        {"one/c.json": build_coco(), "two/c.json": build_coco()},
        {"one/Annotations/a.xml": VOC, "two/Annotations/a.xml": VOC},
        {"one/c.json": build_coco(), "two/a.xml": VOC},
        {
            "one/c.json": build_coco({}, {"bbox": [1, 1, 5, 5]}, images=["../two/a.png"]),
            "two/a.xml": VOC,
        },
    ],
)
def test_several_datasets_are_listed_in_an_error(annotation_files, root):
    write_files(root, annotation_files | {"one/a.png": IMAGE, "two/a.png": IMAGE})
    with pytest.raises(DataError, match=r"several datasets: .*one.*, .*two"):
        load_valid_splits(root)


def test_unrelated_files_are_listed_and_change_no_annotations(root):
    files = {
        "classes.txt": "cell",
        "README.txt": "Exported in 2024",
        **{f"images/{stem}.png": IMAGE for stem in "abc"},
        **{f"labels/{stem}.txt": YOLO_LINE for stem in ("a", "b", "orphan")},
        "images/c.json": build_labelme(),
        "images/.ipynb_checkpoints/a.png": IMAGE,
        "predictions/a.png": IMAGE,
        "predictions/model_labelled.json": build_coco({}, {}, {}, images=["../images/a.png"]),
    }
    assert get_objects(load_split(write_files(root, files))) == [[("cell", BOX)]] * 2
    assert get_issues(root) == [
        f"{root}: read as YOLO; skipped 1 boxes in LabelMe files",
        "images/c.png: skipped: the image is annotated, but not in YOLO format",
        "images/c.json: unused file: it is not part of the YOLO dataset",
        "labels/orphan.txt: unused file: it is not part of the YOLO dataset",
        "predictions/a.png: unused image: it is in no split of the YOLO dataset",
        "predictions/model_labelled.json: unused file: it is not part of the YOLO dataset",
    ]
    assert len(load_split(root / "predictions").records) == 1


REAL_LABELS = {
    "yolo": {"a.txt": YOLO_LINE, "data.yaml": "train: .\nnames: [cell]"},
    "voc": {"a.xml": VOC},
    "labelme": {"a.json": build_labelme()},
    "coco": {"c.json": build_coco()},
}


@pytest.mark.parametrize("directory", [".", "runs/predict"])
@pytest.mark.parametrize("format", ["coco", "yolo", "voc", "cvat", "label-studio"])
@pytest.mark.parametrize("name", REAL_LABELS)
def test_pseudo_labels_never_replace_real_labels(name, format, directory, root, tmp_path):
    detections = build_coco({"bbox": [1, 1, 5, 5]}, {"bbox": [9, 9, 5, 5]})
    source = write_files(tmp_path / "source", {"a.png": IMAGE, "c.json": detections})
    with claim_directory(root / directory, "predict") as output:
        output.reserve(["dataset", "drawn.png"])
        FORMATS[format].write(load_dataset(source), (output.path / "dataset"))
        write_files(output.path, {"drawn.png": IMAGE})
    assert load_split(root).count_objects_per_class() == {"cell": 2}
    write_files(root, {"a.png": IMAGE, **REAL_LABELS[name]})
    assert get_objects(load_split(root)) == [[("cell", BOX)]]
    assert "Skipped the outputs of centernet2 commands" in load_dataset(root).notes[-1]


@pytest.mark.parametrize("name", REAL_LABELS)
def test_renamed_pseudo_labels_are_recognized_by_their_scores(name, root):
    detections = build_coco({"score": 0.9}, {"score": 0.5, "bbox": [9, 9, 5, 5]})
    write_files(root, {"a.png": IMAGE, "auto.json": detections, **REAL_LABELS[name]})
    assert get_objects(load_split(root)) == [[("cell", BOX)]]
    assert [issue[:22] for issue in get_issues(root)] == ["auto.json: unused file"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lvis_v1_train", r"lvis/lvis_v1_train\.json.* https://www\.lvisdataset\.org"),
        ("voc_2007_test", r"VOC2007/ImageSets/Main/test\.txt.* from http"),
    ],
)
def test_check_of_an_absent_benchmark_names_its_path_and_origin(
    name, message, root, monkeypatch, capsys
):
    monkeypatch.chdir(root)
    with pytest.raises(SystemExit, match="1"):
        main(["check", name])
    error = capsys.readouterr().err
    assert re.search(message, error) and "--data" not in error


def test_check_groups_many_unused_images_in_its_text_output(root, capsys):
    images = {f"{index:02d}.png": IMAGE for index in range(12)}
    write_files(root, {"c.json": build_coco(), "a.png": IMAGE, **images})
    assert len(get_issues(root / "c.json")) == 12
    main(["check", str(root), "--sheet", str(root.parent / "samples.jpg")])
    assert f"12 files in {root} (00.png, 01.png" in capsys.readouterr().out


def test_yolo_label_without_an_image_is_listed_for_a_yaml_source(root):
    files = {"images/a.png": IMAGE, "labels/a.txt": YOLO_LINE, "labels/orphan.txt": YOLO_LINE}
    write_files(root, files | {"data.yaml": "train: images\nnames: [cell]"})
    (issue,) = get_issues(root / "data.yaml")
    assert "orphan.txt: unused file" in issue


def test_yaml_paths_are_relative_to_a_copied_dataset(root):
    for name in ("original/train", "copy/train", "valid"):
        write_files(root, {f"{name}/images/a.png": IMAGE, f"{name}/labels/a.txt": YOLO_LINE})
    splits = "train: ../train/images\nVal: ../valid/images"
    write_files(root, {"copy/data.yaml": f"path: {root / 'original'}\n{splits}\nnames: [010, no]"})
    assert get_image_names(root / "copy") == {"train": ["train/images/a.png"]}
    assert load_split(root / "copy").classes.names == ("010", "no")


def test_errors_in_an_unused_split_do_not_block_training(root):
    files = {"Annotations/a.xml": VOC, "JPEGImages/a.png": IMAGE, "JPEGImages/b.png": IMAGE}
    lists = {"ImageSets/Main/train.txt": "a", "ImageSets/Main/test.txt": "b\nabsent"}
    assert len(load_training_data(write_files(root, files | lists)).train.records) == 1
    with pytest.raises(DataError, match="'absent' has neither an XML file nor an image"):
        load_evaluation_split(root, "test")


def test_copies_of_validation_images_are_not_trained_on(root):
    seeds = {f"train/{seed}.png": seed for seed in range(4)} | {"val/x.png": 0, "val/y.bmp": 1}
    for name, seed in seeds.items():
        write_files(root, {name: build_noise_image(seed), f"{name[:-4]}.xml": VOC})
    data = load_training_data(root)
    assert [record["image_id"] for record in data.train.records] == ["2", "3"]
    assert len(data.tests[0].records) == 2


def test_validation_split_that_contains_all_training_images_is_discarded(root):
    files = {"images/a.png": IMAGE, "images/train/b.png": IMAGE, "labels/train/b.txt": YOLO_LINE}
    write_files(root, files | {"data.yaml": "train: images/train\nval: images\nnames: [cell]"})
    data = load_training_data(root)
    assert data.tests == [] and len(data.train.records) == 1


def test_held_out_images_are_stable_and_have_no_copies_in_training():
    def hold_out_hashes(count):
        records = [{"file_name": f"{n}.jpg", "content_hash": n % 80} for n in range(count)]
        splits = hold_out(Split("all", records, None))
        return [{record["content_hash"] for record in split.records} for split in splits]

    train, validation = hold_out_hashes(100)
    assert train.isdisjoint(validation) and len(train | validation) == 80
    assert len(hold_out_hashes(101)[1] - validation) <= 1
