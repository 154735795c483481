"""`Detector`'s inputs, records, drawing and pickling, and masks that are pasted on demand."""

import copy
import io
import json
import multiprocessing
import os
import pickle
from multiprocessing.reduction import ForkingPickler

import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import Instances
from PIL import Image
from pycocotools import mask as mask_codec
from small_models import build_small_detector, make_image
from torchvision.transforms.functional import pil_to_tensor

from centernet2 import Detector, model_zoo, predict
from centernet2.data.image_io import read_image
from centernet2.errors import DataError
from centernet2.inference.reading import decode_for_model
from centernet2.ops.lazy_masks import LazyMasks


@pytest.fixture(scope="module")
def reference_directory(sample_data):
    return sample_data.parent / "reference/format-1"


@pytest.fixture(scope="module")
def image_path(reference_directory):
    return reference_directory / "scenes/train/0000.png"


@pytest.fixture(scope="module")
def detector(reference_directory):
    return Detector.load(reference_directory / "run", device="cpu")


def build_masks(image_size=(40, 50), count=5):
    generator = torch.Generator().manual_seed(0)
    starts = torch.rand(count, 2, generator=generator) * (min(image_size) - 20)
    boxes = torch.cat([starts, starts + 19], 1)
    return LazyMasks(torch.rand(count, 28, 28, generator=generator), boxes, image_size)


def test_bytes_and_tensors_give_the_same_detections_as_a_path(detector, image_path):
    encoded, array = image_path.read_bytes(), cv2.imread(str(image_path))
    rgb_tensor = pil_to_tensor(Image.open(image_path))
    images = [encoded, bytearray(encoded), rgb_tensor, torch.from_numpy(array)]
    expected = detector.to_records(detector(image_path))
    assert expected
    for instances in detector.predict(images, batch_size=1):
        assert detector.to_records(instances) == expected
    with pytest.raises(TypeError, match="several images"):
        detector.predict(encoded)
    for invalid in (b"", b"<html>", encoded[:200]):
        with pytest.raises(DataError, match=f"^{len(invalid)} bytes: "):
            detector(invalid)


def test_bytes_are_decoded_like_the_file(tmp_path):
    cv2.imwrite(str(tmp_path / "deep.png"), make_image().astype(np.uint16) * 16)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(make_image()).save(tmp_path / "rotated.jpg", exif=exif)
    for path in tmp_path.iterdir():
        assert np.array_equal(read_image(path.read_bytes()), read_image(path))


def test_records_hold_the_instances_as_json(detector, image_path):
    instances = detector(image_path)
    records = json.loads(json.dumps(detector.to_records(instances)))
    assert not instances.pred_masks.is_pasted
    assert list(records[0]) == ["class_name", "category_id", "score", "box", "mask"]
    assert records[0]["class_name"] == detector.class_names[instances.pred_classes[0]]
    assert records[0]["box"] == pytest.approx(instances.pred_boxes.tensor[0].tolist(), abs=0.01)
    decoded = np.stack([mask_codec.decode(record["mask"]) for record in records])
    assert decoded.any() and np.array_equal(decoded, instances.pred_masks.numpy())
    assert detector.to_records(instances) == records
    instances.pred_masks[0] = False
    assert not mask_codec.decode(detector.to_records(instances)[0]["mask"]).any()
    assert detector.to_records(instances[:0]) == []


def test_draw_returns_an_annotated_copy_of_the_same_size(detector, image_path):
    image = cv2.imread(str(image_path))
    instances = detector(image)[:2]
    visualization = detector.draw(image, instances)
    assert visualization.shape == image.shape and np.array_equal(image, read_image(image_path))
    assert np.array_equal(detector.draw(image_path, instances[:0]), image)
    instances.pred_masks = instances.pred_masks.clone()
    assert np.array_equal(detector.draw(image, instances), visualization)
    instances.remove("pred_masks")
    assert not np.array_equal(detector.draw(image, instances), visualization)
    with pytest.raises(DataError, match="height, width"):
        detector.draw(image[1:], instances)


def test_pool_maps_a_checkpoint_and_an_export(detector, reference_directory):
    paths = sorted((reference_directory / "scenes/valid").glob("*.png"))
    exported = Detector.load(reference_directory / "model.onnx", device="cpu")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for model in (detector, exported):
            expected = [model(path) for path in paths]
            for actual, instances in zip(pool.map(model, paths, 3), expected, strict=True):
                assert len(actual) > 0
                torch.testing.assert_close(actual.scores, instances.scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["CenterNet2", "RFCN", "KeypointTriplets", "DoubleAnchorRCNN"])
def test_detector_and_results_are_sent_without_file_descriptors(name):
    detector, image = build_small_detector(name), make_image()
    expected = detector(image, 0)
    descriptor_count = len(os.listdir("/dev/fd"))
    unpickled, instances = pickle.loads(ForkingPickler.dumps((detector, expected)))
    assert len(os.listdir("/dev/fd")) == descriptor_count
    assert unpickled.to_records(unpickled(image, 0)) == detector.to_records(instances) != []
    assert copy.copy(detector).model is detector.model


def save_and_load(masks):
    torch.save(masks, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def edit_in_place(masks):
    masks[0] = True
    masks[1][:9] = True
    masks[2] &= masks[3]
    for mask in masks:
        mask[:, 20] = False
    return masks.logical_not_()


LAZY_OPERATIONS = {
    "slice": lambda masks: masks[1::2],
    "indices": lambda masks: masks[torch.tensor([3, 0])],
    "filter": lambda masks: masks[np.array([True, False, True, False, False])],
    "empty": lambda masks: masks[:0],
    "cat": lambda masks: torch.cat([masks, masks[:2]]),
    "areas": lambda masks: masks.sum(dim=(-1, -2)),
    "total": lambda masks: masks.sum(),
    "union": lambda masks: masks.any(0),
    "pickle": lambda masks: pickle.loads(pickle.dumps(masks)),
    "save": save_and_load,
    "deepcopy": copy.deepcopy,
    "cpu": lambda masks: Instances((40, 50), masks=masks).to("cpu").masks.cpu(),
}
PASTING_OPERATIONS = {
    "row": lambda masks: masks[torch.tensor(-1), 3:],
    "columns": lambda masks: masks[:, None, 5:],
    "pixels": lambda masks: masks[masks],
    "float": lambda masks: masks.float().mean(0),
    "keepdim": lambda masks: masks.sum((1, 2), True),
    "numpy": lambda masks: torch.from_numpy(masks.detach().cpu().numpy()),
    "array": lambda masks: torch.from_numpy(np.asarray(masks)),
    "list": lambda masks: torch.tensor(masks.tolist()),
    "dlpack": lambda masks: torch.from_numpy(np.from_dlpack(masks)),
    "as_index": lambda masks: torch.arange(10_000).view(5, 40, 50)[masks],
    "cat_columns": lambda masks: torch.cat([masks, masks], 2),
    "edit": edit_in_place,
}


@pytest.mark.parametrize("name", [*LAZY_OPERATIONS, *PASTING_OPERATIONS])
def test_lazy_masks_behave_like_a_tensor(name):
    operation = (LAZY_OPERATIONS | PASTING_OPERATIONS)[name]
    masks, dense = build_masks(), build_masks().paste()
    actual, expected = operation(masks), operation(dense)
    assert masks.is_pasted == (name in PASTING_OPERATIONS)
    assert actual.dtype == expected.dtype and torch.equal(actual, expected)
    assert torch.equal(masks, dense)


def test_masks_of_a_large_image_are_pasted_one_at_a_time():
    masks = build_masks((10_000, 10_000), count=2_000)
    areas = masks.sum((1, 2))
    assert masks.shape == (2_000, 10_000, 10_000) and areas.min() > 0
    assert masks[-1].count_nonzero() == areas[-1] and next(iter(masks)).shape == (10_000, 10_000)
    assert not masks.is_pasted


@pytest.mark.parametrize("orientation", [1, 6])
def test_large_jpeg_is_decoded_at_a_fraction_of_its_size(
    orientation, detector, image_path, tmp_path
):
    path, exif = tmp_path / "large.jpg", Image.Exif()
    exif[0x0112] = orientation
    image = Image.open(image_path).resize((2000, 1600))
    image.rotate(90 * (orientation == 6), expand=True).save(path, exif=exif, quality=95)
    assert decode_for_model(path, detector.cfg).pixels.shape == (200, 250, 3)
    expected = detector(read_image(path))[:3]
    for actual in (detector(path), *detector.predict([path.read_bytes()], batch_size=2)):
        assert actual.pred_masks.shape[1:] == actual.image_size == (1600, 2000)
        assert (actual.pred_boxes.tensor[:3] - expected.pred_boxes.tensor).abs().max() < 4
        torch.testing.assert_close(actual.scores[:3], expected.scores, atol=0.02, rtol=0)
    records = detector.to_records(detector(path, 0.1))
    for pictures in (False, True):
        output = tmp_path / f"pictures-{pictures}"
        predict(detector, path, output=output, threshold=0.1, pictures=pictures)
        entries = json.loads((output / "predictions.json").read_text())
        assert records and entries == [{"file": str(path), **record} for record in records]
    assert Image.open(output / "pictures/large.jpg").size == (2000, 1600)
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(DataError, match=r"large\.jpg: .*truncated"):
        detector(path)


@pytest.mark.parametrize(
    ("name", "opts", "width"),
    [
        ("CenterNet2_R50_1x", ["INPUT.MIN_SIZE_TEST", 64], 2000),
        ("CenterNet2_R18_small", ["TEST.TILE.ENABLED", True], 2000),
        ("CenterNet2_R18_small", ["INPUT.MIN_SIZE_TEST", 0], 2000),
        ("CenterNet2_R18_small", [], 2001),
    ],
)
def test_jpeg_is_decoded_in_full_where_a_fraction_would_change_results(name, opts, width, tmp_path):
    Image.new("RGB", (width, 400)).save(tmp_path / "a.jpg")
    decoded = decode_for_model(tmp_path / "a.jpg", model_zoo.get_config(name, opts))
    assert decoded.pixels.shape == (400, width, 3)
