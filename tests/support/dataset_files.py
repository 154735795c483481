"""Builders of small annotation files, and accessors for what the readers make of them."""

import base64
import io
import json
import zlib

import numpy as np
from PIL import Image

import centernet2
from centernet2.data import load_dataset
from centernet2.data.options import DatasetOptions

WIDTH, HEIGHT = 64, 48
BOX = [8, 8, 28, 28]
YOLO_LINE = f"0 {18 / WIDTH} {18 / HEIGHT} {20 / WIDTH} {20 / HEIGHT}"
IMAGE = object()
"""As a value in `write_files`, a noise image that depends on the file's name."""


def write_files(root, files):
    """Write each value (`IMAGE`, a PIL image, bytes, text or JSON content) to its relative path."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is IMAGE:
            content = build_noise_image(zlib.crc32(name.encode()))
        if isinstance(content, Image.Image):
            content.save(path, exif=content.getexif() or b"")
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return root


def build_noise_image(seed=0, width=WIDTH, height=HEIGHT, orientation=None):
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(0, 256, (height, width, 3), dtype=np.uint8))
    if orientation:
        image.getexif()[0x112] = orientation
    return image


def encode_png(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def build_coco(*annotations, images=("a.png",), size=(WIDTH, HEIGHT), **fields):
    """Each of `annotations` overrides the fields of one annotation of `BOX` in the first image."""
    default = {"image_id": 1, "category_id": 1, "bbox": [8, 8, 20, 20]}
    return {
        "images": [
            {"id": image_id, "file_name": name, "width": size[0], "height": size[1]}
            for image_id, name in enumerate(images, 1)
        ],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [
            {"id": index, **default, **entry} for index, entry in enumerate(annotations or [{}], 1)
        ],
        **fields,
    }


def build_voc_object(name="cell", box=BOX, extra=""):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
    return f"<object><name>{name}</name><bndbox>{corners}</bndbox>{extra}</object>\n"


def build_voc(*objects):
    return f"<annotation>\n{''.join(objects or [build_voc_object()])}</annotation>"


def build_cvat_box(name="cell", box=BOX, attributes="", children=""):
    corners = 'xtl="{}" ytl="{}" xbr="{}" ybr="{}"'.format(*box)
    return f'<box label="{name}" {corners} {attributes}>{children}</box>'


def build_cvat(*shapes, name="a.png", labels=""):
    image = f'<image name="{name}" width="{WIDTH}" height="{HEIGHT}">'
    body = "".join(shapes or [build_cvat_box()])
    meta = f"<meta><task><labels>{labels}</labels></task></meta>"
    return f"<annotations>{meta}{image}{body}</image></annotations>"


def build_labelme(*shapes, **fields):
    """Each of `shapes` overrides the fields of one rectangle at `BOX`."""
    default = {"label": "cell", "shape_type": "rectangle", "points": [BOX[:2], BOX[2:]]}
    return {"shapes": [default | shape for shape in shapes or [{}]], **fields}


def load_valid_splits(source, **options):
    dataset = load_dataset(source, DatasetOptions(**options))
    dataset.raise_on_errors()
    return dataset.splits


def load_split(source, **options):
    (split,) = load_valid_splits(source, **options).values()
    return split


def get_objects(split):
    """Return (class name, box) for the objects of each image, without ignore regions."""
    return [
        [
            (split.classes.names[entry["category_id"]], np.round(entry["bbox"], 4).tolist())
            for entry in record["annotations"]
            if not entry["iscrowd"]
        ]
        for record in split.records
    ]


def get_issues(source):
    """Return the issues of `check` as strings, with paths relative to `source`."""
    issues = centernet2.check(source)["problems"]
    return [f"{entry['file']}: {entry['message']}".replace(f"{source}/", "") for entry in issues]
