"""Decoding, EXIF orientation and the cache of image properties."""

import base64
import struct
import zlib

import cv2
import numpy as np
import pytest
from dataset_files import (
    IMAGE,
    YOLO_LINE,
    build_coco,
    build_noise_image,
    build_voc,
    get_objects,
    load_split,
    write_files,
)
from PIL import Image, ImageOps, TiffImagePlugin, features

import centernet2
from centernet2.data import image_cache
from centernet2.data.dataset_mapper import read_record_image
from centernet2.data.image_io import inspect_image, read_image
from centernet2.engine.splits import TrainingData, load_evaluation_split
from centernet2.errors import DataError

PIXELS = np.asarray(build_noise_image())
YOLO_FILES = {"a.txt": YOLO_LINE, "classes.txt": "cell"}
# 64x48 pixels of RGB (200, 100, 0). The HEIC plugin has no encoder.
ORANGE_HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAX1tZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAA"
    "AAAAAAAAACJpbG9jAAAAAERAAAEAAQAAAAABoQABAAAAAAAAAB4AAAAjaWluZgAAAAAAAQAAABVpbmZlAgAAAAABAABo"
    "dmMxAAAAAA5waXRtAAAAAAABAAAA/WlwcnAAAADdaXBjbwAAAHZodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEA"
    "GEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQAqQgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbq5Ka5uAhoMCAAAAMDIAAA"
    "AwAhYgABAAZEAcFzwIkAAAATY29scm5jbHgAAQANAAaAAAAAFGlzcGUAAAAAAAAAQAAAAEAAAAAoY2xhcAAAAEAAAAAB"
    "AAAAMAAAAAEAAAAAAAAAAv////AAAAACAAAAEHBpeGkAAAAAAwgICAAAABhpcG1hAAAAAAAAAAEAAQWBAgMFhAAAACZt"
    "ZGF0AAAAGigBrwY4iS58L8qL///ytX9l/EKIzNTCc4z8"
)


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "1"])
def test_color_modes_equal_their_rgb_conversion(root, mode):
    image = Image.fromarray(PIXELS).convert(mode)
    image.save(root / "a.tiff")
    expected = np.asarray(image.convert("RGB"))[:, :, ::-1]
    assert np.array_equal(read_image(root / "a.tiff"), expected)


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[:, :, :1]])
def test_twelve_bit_images_keep_their_contrast(root, pixels):
    cv2.imwrite(str(root / "a.png"), np.rint(pixels * (4095 / 255)).astype(np.uint16))
    assert np.array_equal(read_image(root / "a.png"), np.broadcast_to(pixels, PIXELS.shape))


@pytest.mark.parametrize("suffix", [".jp2", ".avif", ".heic"])
def test_additional_image_formats_are_read_or_listed(suffix, root):
    write_files(root, YOLO_FILES | {f"a{suffix}": b"corrupt"})
    with pytest.raises(DataError, match=f"a{suffix}: the"):
        load_split(root)
    image = Image.new("RGB", (64, 48), (200, 100, 0))
    if suffix == ".heic":
        pytest.importorskip("pi_heif")
        image = ORANGE_HEIC
    elif suffix == ".avif" and not features.check("avif"):
        pytest.skip("Pillow was built without AVIF")
    pixels = read_record_image(load_split(write_files(root, {f"a{suffix}": image})).records[0])
    assert pixels[0, 0].tolist() == pytest.approx([0, 100, 200], abs=3)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [("a.png", "RGB", {}), ("a.tif", "L", {}), ("a.tif", "RGB", {"compression": "tiff_lzw"})],
)
def test_orientation_is_applied_exactly_once(orientation, name, mode, options, root):
    stored = Image.fromarray(PIXELS).convert(mode)
    stored.getexif()[0x112] = orientation
    stored.save(path := root / name, exif=stored.getexif(), **options)
    oriented, info = ImageOps.exif_transpose(stored), inspect_image(path)
    assert (info.stored_size, info.oriented_size) == (stored.size[::-1], oriented.size[::-1])
    for is_applied, expected in ((True, oriented), (False, stored)):
        actual = read_image(path, is_applied)[:, :, ::-1]
        assert np.array_equal(actual, expected.convert("RGB"))


def test_normalized_boxes_refer_to_the_oriented_tiff(root):
    image = build_noise_image(width=80, height=60, orientation=6)
    write_files(root, YOLO_FILES | {"a.tif": image, "a.txt": f"0 0.25 0.25 {1 / 3} 0.25"})
    split = load_split(root)
    assert (split.records[0]["width"], split.records[0]["height"]) == (60, 80)
    assert get_objects(split) == [[("cell", [5, 10, 25, 30])]]


STORED, ORIENTED = (48, 64), (64, 48)
FITS_BOTH, FITS_STORED, FITS_ORIENTED = [8, 8, 20, 20], [8, 40, 20, 20], [40, 8, 20, 20]


def write_rotated_splits(root, train, val):
    for name, (size, box) in {"train": train, "val": val}.items():
        image = build_noise_image(0, *STORED, orientation=6)
        content = build_coco({"bbox": box}, size=size)
        write_files(root, {f"{name}/a.png": image, f"{name}/c.json": content})


@pytest.mark.parametrize(
    ("train", "val", "expected_size"),
    [
        ((ORIENTED, FITS_BOTH), (ORIENTED, FITS_BOTH), ORIENTED),
        ((STORED, FITS_BOTH), (STORED, FITS_BOTH), STORED),
        ((STORED, FITS_ORIENTED), (STORED, FITS_BOTH), ORIENTED),
        (((0, 0), FITS_STORED), ((0, 0), FITS_BOTH), STORED),
    ],
)
def test_one_exif_decision_covers_all_splits(train, val, expected_size, root):
    write_rotated_splits(root, train, val)
    for name in ("train", "val"):
        (record,) = load_evaluation_split(root, name).records
        assert (record["width"], record["height"]) == expected_size
        assert read_record_image(record).shape[1::-1] == expected_size


def test_contradictory_exif_evidence_is_an_error(root):
    write_rotated_splits(root, (STORED, FITS_ORIENTED), (STORED, FITS_STORED))
    with pytest.raises(DataError, match=r"ambiguous: .*train/a\.png .*val/a\.png .*--exif"):
        load_evaluation_split(root)


def test_check_names_the_option_that_ignores_exif(root):
    write_files(root, {"a.png": build_noise_image(orientation=3), "a.xml": build_voc()})
    note = centernet2.check(root)["notes"][-1]
    assert "which is applied: 1." in note and "--exif ignore" in note
    for mode, expected in (("auto", PIXELS[::-1, ::-1]), ("ignore", PIXELS)):
        actual = read_record_image(load_split(root, exif=mode).records[0])
        assert np.array_equal(actual[:, :, ::-1], expected)


def test_config_overrides_the_exif_decision_in_training(root):
    write_files(root, {"a.png": build_noise_image(orientation=3), "a.xml": build_voc()})
    cfg = centernet2.model_zoo.get_config("CenterNet2_demo", ["DATASETS.EXIF", "ignore"])
    (record,) = TrainingData.from_source(root, cfg).train.records
    assert np.array_equal(read_record_image(record)[:, :, ::-1], PIXELS)


def test_tiff_pages_are_an_error_but_thumbnails_are_not(root):
    write_files(root, YOLO_FILES)
    image = build_noise_image()
    image.save(root / "a.tif", save_all=True, append_images=[image] * 3)
    with pytest.raises(DataError, match=r"a\.tif: the image has 4 pages"):
        load_split(root)
    image.save(root / "a.tif", save_all=True, append_images=[image.reduce(4)])
    assert load_split(root).records[0]["width"] == image.width


def test_unsupported_band_count_is_named(root):
    build_noise_image().save(path := root / "a.tif")
    three_bands, five_bands = (struct.pack("<HHIH", 277, 3, 1, count) for count in (3, 5))
    path.write_bytes(path.read_bytes().replace(three_bands, five_bands))
    with pytest.raises(DataError, match=r"a\.tif: the TIFF has 5 bands"):
        read_image(path)


@pytest.mark.parametrize(
    ("bands", "photometric", "bits", "is_planar"),
    [(5, 1, 8, True), (3, 1, 16, True), (3, 2, 16, True), (6, 2, 8, False)],
)
def test_tiff_whose_bands_would_be_dropped_or_scrambled_is_rejected(
    bands, photometric, bits, is_planar, root
):
    strip_count = bands if is_planar else 1
    strip = zlib.compress(bytes(16 * bands // strip_count * bits // 8))
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: 4, 257: 4, 258: (bits,) * bands, 259: 8, 262: photometric, 277: bands})
    tags.update({273: (0,) * strip_count, 279: (len(strip),) * strip_count, 284: 1 + is_planar})
    if extra_count := bands - (3 if photometric == 2 else 1):
        tags[338] = (0,) * extra_count
    with (root / "a.tif").open("wb") as file:
        tags.save(file)
        file.write(strip)
    with pytest.raises(DataError, match=f"has {bands} bands of {bits} bits"):
        read_image(root / "a.tif")


def test_only_changed_images_are_decoded_again(root, monkeypatch):
    write_files(root, YOLO_FILES | {"a.png": IMAGE, "b.jpg": IMAGE})
    expected = load_split(root).records
    decoded = []

    def record_inspection(path):
        decoded.append(path)
        return inspect_image(path)

    monkeypatch.setattr(image_cache, "inspect_image", record_inspection)
    assert load_split(root).records == expected and not decoded
    (path := root / "b.jpg").write_bytes(path.read_bytes()[:-400])
    with pytest.raises(DataError, match=r"b\.jpg: the image cannot be read"):
        load_split(root)
    assert decoded == [str(path)]


def test_unusable_cache_directory_is_not_an_error(root, monkeypatch):
    write_files(root, YOLO_FILES | {"a.png": IMAGE})
    monkeypatch.setenv("CENTERNET2_CACHE", str(root / "classes.txt"))
    assert load_split(root).count_objects_per_class() == {"cell": 1}


def test_image_above_the_pixel_limit_is_rejected(root, monkeypatch):
    monkeypatch.setattr("centernet2.data.image_io.MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(DataError, match="more than 1,000 pixels"):
        load_split(write_files(root, YOLO_FILES | {"a.png": IMAGE}))
