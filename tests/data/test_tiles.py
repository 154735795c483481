"""Tiled training: when it is on, the tiles' records, and reading their pixels."""

import gc
from pathlib import Path

import cv2
import numpy as np
import pytest
from config_opts import TINY_BACKBONE
from pycocotools import mask as mask_codec

import centernet2
from centernet2 import Detector, model_zoo
from centernet2.classes import Classes
from centernet2.data import Split, load_dataset
from centernet2.data.dataset_mapper import read_record_image
from centernet2.data.tile_cache import TileCache
from centernet2.data.tiles import compute_tile_overrides, split_into_tiles
from centernet2.errors import ConfigError
from centernet2.inference.backends.export_metadata import ExportMetadata
from centernet2.inference.tiling import compute_tiles
from centernet2.ops.masks import decode_run_lengths
from centernet2.schemas.geometry import encode_rle


def build_split(boxes, width=4000, height=3000, labels=None, file_name="a.png"):
    annotations = [
        {"bbox": list(box), "category_id": label, "iscrowd": 0}
        for box, label in zip(boxes, labels or [0] * len(boxes), strict=True)
    ]
    record = {"file_name": file_name, "width": width, "height": height, "annotations": annotations}
    return Split("train", [record], Classes.from_count(2))


def sample_boxes(side, count, width=4000, height=3000):
    starts = np.random.default_rng(side).integers((width - side, height - side), size=(count, 2))
    return np.hstack([starts, starts + side]).tolist()


def compute_overrides(split, opts=()):
    cfg = model_zoo.get_config("CenterNet2_R18_small", opts)
    return compute_tile_overrides(cfg, split, set(opts[::2]))


@pytest.mark.parametrize(
    ("side", "width", "opts", "tile_size"),
    [
        (12, 4000, (), 240),
        (8, 4000, (), 160),
        (40, 8000, (), 800),
        (100, 4000, (), 0),
        (6, 640, (), 0),
        (12, 4000, ("INPUT.TRAIN_SIZE", 640), 480),
        (12, 4000, ("INPUT.TRAIN_SIZE", 4000), 0),
    ],
)
def test_tiles_are_used_only_if_objects_would_shrink_too_far(side, width, opts, tile_size):
    overrides = compute_overrides(build_split(sample_boxes(side, 9, width, 480), width, 480), opts)
    assert overrides["INPUT.TILE_SIZE"] == overrides.get("TEST.TILE.SIZE", 0) == tile_size
    assert overrides["TEST.TILE.ENABLED"] == (tile_size > 0)


def test_tile_size_of_the_user_is_kept():
    split = build_split(sample_boxes(12, 9))
    assert not compute_overrides(split, ("INPUT.TILE_SIZE", 0))["TEST.TILE.ENABLED"]
    assert compute_overrides(split, ("INPUT.TILE_SIZE", 500))["TEST.TILE.SIZE"] == 500
    with pytest.raises(ConfigError, match=r"INPUT\.TILE_SIZE"):
        compute_overrides(split, ("INPUT.TILE_SIZE", 5))


def test_rare_small_class_turns_tiles_on_but_a_stray_box_does_not():
    boxes = sample_boxes(200, 95) + sample_boxes(12, 5)
    assert compute_overrides(build_split(boxes, labels=[0] * 95 + [1] * 5))["INPUT.TILE_SIZE"]
    assert not compute_overrides(build_split(boxes))["INPUT.TILE_SIZE"]


def test_every_object_is_a_target_at_a_visible_size_in_a_tile_that_inference_runs():
    boxes = [*sample_boxes(12, 200), *sample_boxes(50, 5), *sample_boxes(230, 2), [9, 9, 2009, 909]]
    split = build_split(boxes)
    overrides = compute_overrides(split)
    cfg = model_zoo.get_config("CenterNet2_R18_small", [*sum(overrides.items(), ())])
    tiles = split_into_tiles(split, cfg.INPUT.TILE_SIZE).records
    assert tiles == split_into_tiles(split, cfg.INPUT.TILE_SIZE).records
    assert split == build_split(boxes)
    windows, targets = compute_tiles((3000, 4000), cfg), []
    for tile in tiles:
        x1, y1, x2, _ = tile["window"]
        assert list(tile["window"]) in windows and tile["width"] <= 2 * cfg.INPUT.TILE_SIZE
        for item in tile["annotations"]:
            box = np.array(item["bbox"])
            assert (box >= 0).all() and (box[2:] <= (tile["width"], tile["height"])).all()
            if not item["iscrowd"] and (box[2] - box[0]) / tile["width"] >= 1 / 20.1:
                targets.append(box * (x2 - x1) / tile["width"] + (x1, y1, x1, y1))
    assert abs(np.array(boxes)[:, None] - targets).max(2).min(1).max() < 1


def test_share_of_background_tiles_is_bounded():
    tiles = split_into_tiles(build_split(sample_boxes(12, 30)), 240).records
    assert 0.15 < np.mean([not tile["annotations"] for tile in tiles]) <= 0.25
    assert len(split_into_tiles(build_split([]), 240).records) == 1


def test_sliver_of_an_object_is_an_ignore_region():
    split = build_split([[10, 10, 30, 30], [97, 40, 117, 60]], 175, 100)
    first, second = split_into_tiles(split, 100).records
    assert [item["iscrowd"] for item in first["annotations"]] == [0, 1]
    assert [item["bbox"] for item in second["annotations"]] == [[22, 40, 42, 60]]


@pytest.mark.parametrize("is_rle", [False, True])
def test_masks_and_boxes_match_the_pixels_of_their_tiles(is_rle, tmp_path):
    triangle, image = np.array([[20, 20], [580, 60], [90, 380]]), np.zeros((400, 600), np.uint8)
    cv2.imwrite(str(tmp_path / "a.png"), cv2.fillPoly(image, [triangle], 255))
    boxes = [[20, 20, 580, 380], *sample_boxes(8, 40, 600, 400)]
    split = build_split(boxes, 600, 400, [1] + [0] * 40, tmp_path / "a.png")
    mask = encode_rle(image > 0) if is_rle else [triangle.ravel().tolist()]
    split.records[0]["annotations"][0]["segmentation"] = mask
    scales = set()
    for tile in split_into_tiles(split, 100).records:
        expected = read_record_image(tile)[:, :, 0] > 127
        for item in tile["annotations"]:
            if rle := item.get("segmentation"):
                if not is_rle:
                    (rle,) = mask_codec.frPyObjects(rle, tile["height"], tile["width"])
                assert (mask_codec.decode(rle) != expected).mean() < 0.02
                x, y, width, height = mask_codec.toBbox(rle)
                assert item["bbox"] == pytest.approx([x, y, x + width, y + height], abs=8)
                scales.add(tile["width"] / (tile["window"][2] - tile["window"][0]))
    assert len(scales) > 1


def test_run_lengths_are_decoded():
    runs = [0, 5, 70_000, 3, 1, 900, 31, 32, 1_000_000, 16, 15]
    rle = mask_codec.frPyObjects({"size": [sum(runs), 1], "counts": runs}, sum(runs), 1)
    assert decode_run_lengths(rle["counts"].decode()).tolist() == runs


def test_cache_decodes_an_image_once_and_removes_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    cv2.imwrite(str(tmp_path / "a.png"), np.random.randint(256, size=(300, 400, 3), dtype=np.uint8))
    boxes = [*sample_boxes(8, 20, 400, 300), [0, 0, 300, 300]]
    tiles = split_into_tiles(build_split(boxes, 400, 300, None, tmp_path / "a.png"), 64).records
    decoded = []
    cache = TileCache(tiles, lambda record: decoded.append(record) or read_record_image(record))
    for tile in tiles * 2:
        assert np.array_equal(cache.read(tile), read_record_image(tile))
    assert len(decoded) == 1 and len(tiles) > 10
    del cache
    gc.collect()
    assert list(tmp_path.iterdir()) == [tmp_path / "a.png"]


def test_cache_removes_the_directory_of_a_killed_process_but_not_a_live_one(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (stale_directory := tmp_path / "centernet2-tiles-killed").mkdir()
    (stale_directory / "lock").touch()
    tiles = split_into_tiles(build_split([[0, 0, 9, 9]], 400, 300), 64).records
    caches = [TileCache(tiles, read_record_image) for _ in range(2)]
    assert not stale_directory.exists() and len(list(tmp_path.iterdir())) == len(caches)


def test_tiny_objects_case_is_trained_on_tiles(sample_data):
    (split,) = load_dataset(sample_data.parent / "cases/tiny-objects").splits.values()
    overrides = compute_overrides(split)
    tiles = split_into_tiles(split, overrides["INPUT.TILE_SIZE"]).records
    sides = [item["bbox"][2] - item["bbox"][0] for tile in tiles for item in tile["annotations"]]
    scale = overrides["INPUT.TRAIN_SIZE"] / overrides["INPUT.TILE_SIZE"]
    assert overrides["TEST.TILE.ENABLED"] and np.array(sides) * scale == pytest.approx([16] * 4)


def test_model_trained_on_tiles_predicts_on_tiles(tmp_path):
    for index, name in enumerate(("train/a", "train/b", "valid/c")):
        path = tmp_path / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(f"{path}.png", np.full((100, 200), 50 * index, np.uint8))
        Path(f"{path}.txt").write_text("0 0.5 0.5 0.04 0.08\n")
    (tmp_path / "data/classes.txt").write_text("speck\n")
    opts = [*TINY_BACKBONE, "INPUT.FIT_SIZE_RANGE", (128, 128), "SOLVER.MAX_ITER", 2]
    run = centernet2.train(
        tmp_path / "data", "CenterNet2_R18_small", output=tmp_path / "run", opts=opts
    )
    for config in (None, "CenterNet2_R18_small"):
        detector = Detector.load(run, config, TINY_BACKBONE if config else ())
        assert dict(detector.cfg.TEST.TILE) == {"ENABLED": True, "SIZE": 64, "LEVELS": 1}
        assert detector.cfg.INPUT.MAX_SIZE_TEST == 128
    metadata = ExportMetadata.from_config(detector.cfg, detector.classes, [0.5], None)
    assert metadata.tile_size == 64
    assert centernet2.config.restore_config(metadata.config).TEST.TILE == detector.cfg.TEST.TILE
    assert not Detector.load(run, opts=["TEST.TILE.ENABLED", False]).cfg.TEST.TILE.ENABLED
