"""The mapping of 16-bit and float images to 8 bits."""

import json

import cv2
import numpy as np
import pytest
from config_opts import TINY_RUN
from dataset_files import BOX, HEIGHT, WIDTH, build_voc, load_split, write_files
from PIL import Image, ImageOps

import centernet2
from centernet2.config import restore_config
from centernet2.data import image_io
from centernet2.data.dataset_mapper import TrainingMapper, map_test_record
from centernet2.data.image_io import inspect_image, read_image, read_pixels
from centernet2.data.intensity import convert_to_uint8
from centernet2.data.statistics import compute_intensity_range
from centernet2.inference.backends.export_metadata import ExportMetadata


def build_thermal_image(background=7600, foreground=8100, dtype=np.uint16, noise=0):
    pixels = np.full((HEIGHT, WIDTH), background, float)
    pixels[BOX[1] : BOX[3], BOX[0] : BOX[2]] = foreground
    return (pixels + np.random.default_rng(0).uniform(-noise, noise, pixels.shape)).astype(dtype)


def write_images(root, *images, **options):
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(root / f"{index}.tif", **options)
        write_files(root, {f"{index}.xml": build_voc()})
    return root


def set_pixels(pixels, index, value):
    pixels[index] = value
    return pixels


OUTLIERS = {
    "none": (np.s_[:0], 0),
    "hot pixel": (np.s_[40, 40], 65535),
    "hot cluster": (np.s_[40:43, 40:43], 60000),
    "scattered hot pixels": (np.s_[::5, ::5], 30000),
    "dead column": (np.s_[:, 50], 0),
}


@pytest.mark.parametrize("name", OUTLIERS)
def test_outliers_change_neither_the_dataset_range_nor_other_pixels(name, root):
    index, value = OUTLIERS[name]
    pixels = set_pixels(build_thermal_image(), index, value)
    assert compute_intensity_range(load_split(write_images(root, pixels))) == (7600, 8100)
    for intensity_range, levels in (((7600, 8100), (0, 255)), ((), (118, 126))):
        actual = read_image(root / "0.tif", intensity_range=intensity_range)[:, :, 0].copy()
        expected = build_thermal_image(*levels, np.uint8)
        assert np.array_equal(set_pixels(actual, index, 0), set_pixels(expected, index, 0))


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.float32, np.float64])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_negative_values_are_read(dtype, channel_count, root):
    pixels = np.dstack([build_thermal_image(-1000, 400, dtype)] * channel_count)
    cv2.imwrite(str(write_files(root, {"a.xml": build_voc()}) / "a.tif"), pixels)
    assert compute_intensity_range(load_split(root)) == (-1000, 400)
    for intensity_range in ((-1000, 400), ()):
        actual = read_image(root / "a.tif", intensity_range=intensity_range)
        assert np.array_equal(actual[:, :, 0], build_thermal_image(0, 255, np.uint8))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("value", "tags"), [(np.nan, {}), (-np.inf, {}), (-3.4e38, {}), (9999, {42113: "9999"})]
)
def test_missing_data_is_black_and_outside_the_range(value, tags, root):
    pixels = set_pixels(build_thermal_image(-5, 20, np.float32), np.s_[:, 30:], value)
    write_images(root, pixels, np.full_like(pixels, value), tiffinfo=tags)
    assert compute_intensity_range(load_split(root)) == (-5, 20)
    actual = read_image(root / "0.tif", intensity_range=(-5, 20))
    assert np.array_equal(actual[:, :, 0], build_thermal_image(0, 255, np.uint8))
    assert not read_image(root / "1.tif").any()


@pytest.mark.parametrize(("fill", "expected"), [(0, (7350, 8100)), (65535, (7600, 8350))])
def test_padding_and_saturation_leave_the_contrast(fill, expected, root):
    write_images(root, set_pixels(build_thermal_image(), np.s_[:, 40:], fill))
    assert compute_intensity_range(load_split(root)) == expected


def test_range_covers_all_images_except_outliers_which_are_listed(root):
    images = [build_thermal_image(7600 - 10 * index, 8100 + 10 * index) for index in range(11)]
    notes = centernet2.check(write_images(root, *images, build_thermal_image(50000, 51000)))[
        "notes"
    ]
    assert "more than 8 bits: 7500 to 8200." in notes[0]
    assert "blank in that range" in notes[1] and notes[1].endswith("/11.tif.")


@pytest.mark.parametrize(
    ("dtype", "bounds"), [(np.int8, (-100, 20)), (np.uint32, (2**30, 3 * 2**30))]
)
def test_tiff_values_keep_their_sign(dtype, bounds, root):
    cv2.imwrite(str(root / "a.tif"), build_thermal_image(*bounds, dtype))
    assert inspect_image(root / "a.tif").intensity_range == bounds


def test_eight_bit_images_have_no_range_and_ignore_one(root):
    pixels = build_thermal_image(100, 110, np.uint8)
    assert compute_intensity_range(load_split(write_images(root, pixels))) == ()
    assert np.array_equal(read_image(pixels, intensity_range=(7600, 8100))[:, :, 0], pixels)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
def test_color_images_keep_their_low_bytes(suffix, root):
    images = [np.dstack([build_thermal_image(7700, value)] * 3) for value in (7710, 7720)]
    for index, pixels in enumerate(images):
        cv2.imwrite(str(path := root / f"{index}{suffix}"), pixels)
        assert np.array_equal(read_pixels(path), pixels)
    assert len({inspect_image(path).content_hash for path in root.iterdir()}) == 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_of_16_bit_color_is_applied_once(orientation, root):
    stored = build_thermal_image(100, 200, np.uint8, noise=50)
    (image := Image.fromarray(stored)).getexif()[0x112] = orientation
    exif = np.frombuffer(image.getexif().tobytes()[6:], np.uint8)
    pixels = np.dstack([stored.astype(np.uint16)] * 3)
    cv2.imwriteWithMetadata(str(root / "a.png"), pixels, [cv2.IMAGE_METADATA_EXIF], [exif])
    for is_applied, expected in ((True, ImageOps.exif_transpose(image)), (False, stored)):
        assert np.array_equal(read_pixels(root / "a.png", is_applied)[:, :, 0], expected)


def test_every_entry_point_applies_the_range_of_the_training_set(root, tmp_path, monkeypatch):
    images = [build_thermal_image(7600 + index, 8100 - index) for index in range(4)]
    for name, split_images in (("train", images[:2]), ("val", images[2:])):
        (root / name).mkdir()
        write_images(root / name, *split_images)
    ranges = []

    def record_range(pixels, intensity_range):
        if pixels.dtype != np.uint8:
            ranges.append(tuple(intensity_range))
        return convert_to_uint8(pixels, intensity_range)

    def assert_range_is_applied(*allowed):
        assert (7600, 8100) in ranges and set(ranges) <= {(7600, 8100), *allowed}
        ranges.clear()

    monkeypatch.setattr(image_io, "convert_to_uint8", record_range)
    opts = [*TINY_RUN, "SOLVER.MAX_ITER", 1]
    run = centernet2.train(root, "CenterNet2_demo", output=tmp_path / "run", opts=opts)
    # The report shows each image in its own range.
    assert_range_is_applied(*((7600 + index, 8100 - index) for index in range(4)))
    detector = centernet2.Detector.load(run, "CenterNet2_demo", TINY_RUN)
    metadata = ExportMetadata.from_config(detector.cfg, detector.classes, [0.5], None)
    assert json.loads(metadata.to_json())["intensity_range"] == [7600, 8100]
    assert tuple(restore_config(metadata.config).INPUT.INTENSITY_RANGE) == (7600, 8100)
    for call in (
        lambda: detector(images[3]),
        lambda: detector.draw(images[3], detector(np.zeros((HEIGHT, WIDTH), np.uint8))),
        lambda: list(detector.predict([images[3], root / "val/0.tif"], batch_size=2)),
        lambda: centernet2.evaluate(detector, root),
        lambda: centernet2.predict(detector, [root / "val"], output=tmp_path / "predictions"),
        lambda: map_test_record(detector.cfg, load_split(root / "val").records[0]),
        lambda: TrainingMapper(detector.cfg, None)(load_split(root / "val").records[0]),
    ):
        call()
        assert_range_is_applied()
