"""Random datasets, written in every supported layout, read back and converted to other formats."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pycocotools.mask as mask_utils
import pytest
from dataset_files import (
    IMAGE,
    build_coco,
    build_cvat_box,
    build_noise_image,
    build_voc,
    build_voc_object,
    encode_png,
    get_issues,
    load_split,
    load_valid_splits,
    write_files,
)
from PIL import Image
from pycocotools.coco import COCO

from centernet2.api.convert import convert
from centernet2.cli import main
from centernet2.data.dataset_mapper import read_record_image
from centernet2.errors import ConfigError, DataError

CLASS_NAMES = ["dog", "café", "traffic light"]
CELL_SIZE = 16
WRITABLE_FORMATS = ["coco", "yolo", "voc", "cvat", "label-studio"]


@dataclass
class Instance:
    name: str
    polygon: np.ndarray
    mask: np.ndarray
    box: list


@dataclass
class Sample:
    split: str
    stem: str
    image: Image.Image
    instances: list


def rasterize(segmentation, height, width):
    if isinstance(segmentation, list):
        segmentation = mask_utils.merge(mask_utils.frPyObjects(segmentation, height, width))
    return mask_utils.decode(segmentation).astype(bool)


def generate_samples(seed):
    """Objects are disjoint L shapes, whose pixels span exactly the box around their vertices."""
    rng, samples = np.random.default_rng(seed), []
    for split, index in itertools.product(("train", "val"), range(3)):
        width, height = rng.integers(2 * CELL_SIZE, 4 * CELL_SIZE, 2).tolist()
        instances = []
        for cell in rng.permutation(4)[: rng.integers(index == 0, 5)]:
            offsets = np.sort([rng.choice(CELL_SIZE, 3, replace=False) for _ in "xy"])
            (x1, x2, x3), (y1, y2, y3) = (
                offsets + CELL_SIZE * np.c_[[cell % 2, cell // 2]]
            ).tolist()
            polygon = np.array([[x1, y1], [x2, y1], [x2, y2], [x3, y2], [x3, y3], [x1, y3]])
            mask = rasterize([polygon.ravel().tolist()], height, width)
            instances.append(
                Instance(str(rng.choice(CLASS_NAMES)), polygon, mask, [x1, y1, x3, y3])
            )
        image = build_noise_image(rng.integers(2**32), width, height)
        samples.append(Sample(split, f"{split[0]} {index}.é", image, instances))
    return samples


def group_by_split(samples):
    return [(key, list(group)) for key, group in itertools.groupby(samples, lambda s: s.split)]


def convert_to_xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def crop_mask(instance):
    x1, y1, x2, y2 = instance.box
    return instance.mask[y1:y2, x1:x2]


def serialize_coco(samples, use_rle=False):
    images, annotations = [], []
    for image_id, sample in enumerate(samples):
        images.append({"id": image_id, "file_name": f"{sample.stem}.png"})
        for instance in sample.instances:
            rle = mask_utils.encode(np.asfortranarray(instance.mask, np.uint8))
            rle["counts"] = rle["counts"].decode()
            entry = {"image_id": image_id, "category_id": 7 * CLASS_NAMES.index(instance.name)}
            entry["segmentation"] = rle if use_rle else [instance.polygon.ravel().tolist()]
            annotations.append(entry | {"bbox": convert_to_xywh(instance.box)})
    categories = [{"id": 7 * label, "name": name} for label, name in enumerate(CLASS_NAMES)]
    return {"images": images, "annotations": annotations, "categories": categories}


def serialize_odgt(samples):
    lines = (
        {
            "ID": sample.stem,
            "gtboxes": [
                {"tag": "person", "fbox": convert_to_xywh(i.box)} for i in sample.instances
            ],
        }
        for sample in samples
    )
    return "\n".join(map(json.dumps, lines))


def serialize_csv(samples):
    rows = [["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]]
    for sample in samples:
        objects = [[instance.name, *instance.box] for instance in sample.instances]
        rows += [[f"{sample.stem}.png", *sample.image.size, *row] for row in objects or [[""] * 5]]
    return "\n".join(",".join(map(str, row)) for row in rows)


def serialize_cvat(samples, shape_type):
    def serialize_shape(instance):
        if shape_type == "box":
            return build_cvat_box(instance.name, instance.box)
        if shape_type == "polygon":
            points = ";".join(f"{x},{y}" for x, y in instance.polygon)
            return f'<polygon label="{instance.name}" points="{points}"/>'
        runs = [len(list(run)) for _, run in itertools.groupby([0, *crop_mask(instance).flat])]
        counts = ", ".join(map(str, [runs[0] - 1, *runs[1:]]))
        window = 'left="{}" top="{}" width="{}" height="{}"'.format(*convert_to_xywh(instance.box))
        return f'<mask label="{instance.name}" rle="{counts}" {window}/>'

    images = (
        f'<image name="{sample.stem}.png" subset="{sample.split.title()}">'
        f"{''.join(map(serialize_shape, sample.instances))}</image>"
        for sample in samples
    )
    return f"<annotations>{''.join(images)}</annotations>"


def serialize_voc(sample):
    return build_voc("", *(build_voc_object(entry.name, entry.box) for entry in sample.instances))


def serialize_labelme(sample, shape_type):
    shapes = []
    for instance in sample.instances:
        points = instance.polygon if shape_type == "polygon" else np.reshape(instance.box, (2, 2))
        shapes.append({"label": instance.name, "shape_type": shape_type, "points": points.tolist()})
        if shape_type == "mask":
            shapes[-1]["mask"] = encode_png(Image.fromarray(crop_mask(instance)))
    return {"shapes": shapes, "imagePath": f"{sample.stem}.png"}


def serialize_yolo(sample, use_polygons=False):
    lines = []
    for instance in sample.instances:
        corners = np.reshape(instance.box, (2, 2))
        points = instance.polygon if use_polygons else [corners.mean(0), corners[1] - corners[0]]
        values = np.divide(points, sample.image.size).ravel()
        lines.append(" ".join(map(str, [CLASS_NAMES.index(instance.name), *values])))
    return "\r\n".join(lines)


def serialize_png_mask(sample):
    ids = np.zeros(sample.image.size[::-1], np.uint8)
    for instance_id, instance in enumerate(sample.instances, 1):
        ids[instance.mask] = instance_id
    return Image.fromarray(ids)


def serialize_label_studio(samples):
    def serialize_result(instance, size):
        value = {
            "points": (100 * instance.polygon / size).tolist(),
            "polygonlabels": [instance.name],
        }
        return {"original_width": size[0], "original_height": size[1], "value": value}

    return [
        {
            "data": {"img": f"/data/upload/3/0a1b2c3d-{quote(sample.stem)}.png"},
            "annotations": [
                {
                    "result": [
                        serialize_result(entry, sample.image.size) for entry in sample.instances
                    ]
                }
            ],
        }
        for sample in samples
    ]


def list_images(template):
    return lambda samples: "\n".join(template.format(**vars(sample)) for sample in samples)


YAML_NAMES = f"names: {json.dumps(CLASS_NAMES)}"
# For each layout: the image directory, whether it stores masks, and the annotation files. A file's
# serializer takes one sample if its path has {stem}, and otherwise the samples that it covers.
LAYOUTS = {
    "coco roboflow": ("{split}", True, {"{split}/_annotations.coco.json": serialize_coco}),
    "coco published": (
        "{split}2017",
        True,
        {"annotations/instances_{split}2017.json": lambda samples: serialize_coco(samples, True)},
    ),
    "crowdhuman": ("Images", False, {"annotation_{split}.odgt": serialize_odgt}),
    "csv roboflow": ("{split}", False, {"{split}/_annotations.csv": serialize_csv}),
    "csv tensorflow": ("images", False, {"data/{split}_labels.csv": serialize_csv}),
    "voc flat": ("{split}", False, {"{split}/{stem}.xml": serialize_voc}),
    "voc devkit": (
        "VOC2007/JPEGImages",
        False,
        {
            "VOC2007/Annotations/{stem}.xml": serialize_voc,
            "VOC2007/ImageSets/Main/{split}.txt": list_images("{stem}"),
        },
    ),
    **{
        f"cvat {shape_type}": (
            "images/{title}",
            shape_type != "box",
            {"annotations.xml": lambda samples, tag=shape_type: serialize_cvat(samples, tag)},
        )
        for shape_type in ("box", "polygon", "mask")
    },
    **{
        f"labelme {shape_type}": (
            "{split}",
            shape_type != "rectangle",
            {"{split}/{stem}.json": lambda sample, tag=shape_type: serialize_labelme(sample, tag)},
        )
        for shape_type in ("rectangle", "polygon", "mask")
    },
    "label studio": ("images", True, {"{split}.json": serialize_label_studio}),
    "yolo ultralytics": (
        "images/{split}",
        True,
        {
            "labels/{split}/{stem}.txt": lambda sample: serialize_yolo(sample, True),
            "data.yaml": lambda _: f"train: images/train\nval: images/val\n{YAML_NAMES}",
        },
    ),
    "yolo roboflow": (
        "{split}/images",
        False,
        {
            "{split}/labels/{stem}.txt": serialize_yolo,
            "data.yaml": lambda _: f"train: ../train/images\nval: ../val/images\n{YAML_NAMES}",
        },
    ),
    "yolo darknet": (
        "obj",
        False,
        {
            "obj/{stem}.txt": serialize_yolo,
            "obj.names": lambda _: "\n".join(CLASS_NAMES),
            "{split}.txt": list_images("data/obj/{stem}.png"),
        },
    ),
    "yolo labelimg": (
        "{split}",
        False,
        {
            "{split}/{stem}.txt": serialize_yolo,
            "{split}/classes.txt": lambda _: "\n".join(CLASS_NAMES),
        },
    ),
    "masks penn-fudan": (
        "{split}/PNGImages",
        True,
        {"{split}/PedMasks/{stem}_mask.png": serialize_png_mask},
    ),
    "masks directory": ("images/{split}", True, {"masks/{split}/{stem}.png": serialize_png_mask}),
}
SINGLE_CLASS_NAMES = {"crowdhuman": "person", "masks": "object"}


def write_layout(root, layout, samples):
    image_directory, _, serializers = LAYOUTS[layout]
    files = {
        f"{image_directory.format(split=s.split, title=s.split.title())}/{s.stem}.png": s.image
        for s in samples
    }
    for template, serialize in serializers.items():
        if "{stem}" in template:
            files |= {template.format(**vars(sample)): serialize(sample) for sample in samples}
        else:
            groups = group_by_split(samples) if "{split}" in template else [("", samples)]
            files |= {template.format(split=split): serialize(group) for split, group in groups}
    return write_files(root, files)


def assert_dataset_equals(source, samples, layout):
    splits = load_valid_splits(source)
    records = {
        (name, Path(record["file_name"]).stem): record
        for name, split in splits.items()
        for record in split.records
    }
    assert sum(len(split.records) for split in splits.values()) == len(samples)
    assert get_issues(source) == []
    for sample in samples:
        record = records[sample.split, sample.stem]
        assert np.array_equal(read_record_image(record)[:, :, ::-1], sample.image)
        for actual, expected in zip(record["annotations"], sample.instances, strict=True):
            name = splits[sample.split].classes.names[actual["category_id"]]
            assert name == SINGLE_CLASS_NAMES.get(layout.split()[0], expected.name)
            assert actual["bbox"] == pytest.approx(expected.box, abs=1e-9)
            assert ("segmentation" in actual) == LAYOUTS[layout][1]
            if "segmentation" in actual:
                mask = rasterize(actual["segmentation"], record["height"], record["width"])
                assert np.array_equal(mask, expected.mask)


@pytest.mark.parametrize(("seed", "format"), list(enumerate(WRITABLE_FORMATS)))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_dataset_survives_reading_and_conversion(layout, seed, format, root, tmp_path):
    samples = generate_samples(seed)
    assert_dataset_equals(write_layout(root, layout, samples), samples, layout)
    assert_dataset_equals(convert(root, output=tmp_path / "out", format=format), samples, layout)


def test_convert_command_writes_files_that_pycocotools_reads(root, tmp_path):
    samples = generate_samples(0)
    write_layout(root, "labelme mask", samples)
    main(["convert", str(root), "--format", "coco", "--output", str(tmp_path / "out")])
    coco = COCO(tmp_path / "out/train/_annotations.coco.json")
    assert min(coco.cats) == 1
    instances = [entry for sample in samples[:3] for entry in sample.instances]
    for entry, expected in zip(coco.anns.values(), instances, strict=True):
        assert np.array_equal(coco.annToMask(entry), expected.mask)
        assert (entry["area"], entry["iscrowd"]) == (expected.mask.sum(), 0)
        assert coco.cats[entry["category_id"]]["name"] == expected.name


def test_convert_keeps_flags_and_images_with_equal_names(root, tmp_path):
    difficult = build_voc(build_voc_object(extra="<difficult>1</difficult>"))
    rotated = build_noise_image(orientation=3)
    write_files(root, {"x/a.png": IMAGE, "x/a.xml": difficult, "y/A.jpg": rotated})
    write_files(root, {"y/A.xml": build_voc(build_voc_object(), build_voc_object("__ignore__"))})
    expected = load_split(root, exif="ignore").records
    actual = load_split(convert(root, output=tmp_path / "out", exif="ignore")).records
    flags = [[(a["iscrowd"], "difficult" in a) for a in entry["annotations"]] for entry in actual]
    assert flags == [[(0, True)], [(0, False), (1, False)]]
    for records in zip(actual, expected, strict=True):
        assert np.array_equal(*map(read_record_image, records))


def test_convert_overwrites_nothing_and_writes_nothing_on_failure(root, tmp_path, monkeypatch):
    write_files(root, {"a.png": IMAGE, "c.json": build_coco()})
    for output in (root, root / "c.json"):
        with pytest.raises(ConfigError, match=r"new or empty directory|is a file"):
            convert(root, output=output)
    assert json.loads((root / "c.json").read_text()) == build_coco()
    with pytest.raises(ConfigError, match="must be one of: coco"):
        convert(root, output=tmp_path / "out", format="tfrecord")

    def fail_to_copy(*paths):
        raise OSError("No space left on device")

    monkeypatch.setattr("shutil.copyfile", fail_to_copy)
    with pytest.raises(OSError, match="No space"):
        convert(root, output=tmp_path / "out")
    (root / "a.png").unlink()
    with pytest.raises(DataError, match="the image is missing"):
        convert(root, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_conversion_killed_between_two_splits_is_an_error_until_it_is_repeated(root, tmp_path):
    samples = generate_samples(0)
    output = convert(write_layout(root, "voc flat", samples), output=tmp_path / "out")
    (output / ".convert.partial").mkdir()
    (output / "val").rename(output / ".convert.partial/val")
    with pytest.raises(DataError, match="was interrupted"):
        load_valid_splits(output)
    assert_dataset_equals(convert(root, output=output), samples, "voc flat")
    assert not (output / ".convert.partial").exists()
