"""Auto-configuration turns flips off if, and only if, they would swap two classes."""

import cv2
import numpy as np
import pytest

from centernet2 import model_zoo
from centernet2.api.train import build_auto_config
from centernet2.engine.auto_config import TrainingDuration

RIGHT_ARROW = np.array([[0, 3], [6, 3], [6, 0], [10, 5], [6, 10], [6, 7], [0, 7]]) / 10
SHAPES = {
    "right": RIGHT_ARROW,
    "left": RIGHT_ARROW * [-1, 1] + [1, 0],
    "down": RIGHT_ARROW[:, ::-1],
    "up": RIGHT_ARROW[:, ::-1] * [1, -1] + [0, 1],
}


def write_arrows(directory, shape_names, image_count, is_position_fixed=False):
    """Write a YOLO dataset in which each image has one arrow of each class, in a random color."""
    rng = np.random.default_rng(0)
    (directory / "classes.txt").write_text("\n".join("abcd"[: len(shape_names)]))
    for index in range(image_count):
        image, lines = rng.integers(90, 140, (64, 256, 3), dtype=np.uint8), []
        columns = range(len(shape_names)) if is_position_fixed else rng.permutation(4)
        for label, (name, column) in enumerate(zip(shape_names, columns, strict=False)):
            size = rng.uniform(24, 48, 2)
            corner = rng.uniform(0, 64 - size) + np.array(
                [64 * column * (1 + 2 * is_position_fixed), 0]
            )
            points = (SHAPES[name] * size + corner).round().astype(np.int32)
            cv2.fillPoly(image, [points], rng.choice([20, 230], 3).tolist())
            lines.append(
                " ".join(map(str, [label, *(corner + size / 2) / (256, 64), *size / (256, 64)]))
            )
        cv2.imwrite(str(directory / f"{index}.png"), image)
        (directory / f"{index}.txt").write_text("\n".join(lines))


def get_flips(directory, opts=()):
    base_cfg = model_zoo.get_config("CenterNet2_R18_small")
    cfg, _ = build_auto_config(base_cfg, opts, directory, TrainingDuration())
    return cfg.INPUT.RANDOM_FLIP != "none", cfg.TEST.AUG.FLIP, cfg.MODEL.TRIPLETS.FLIP_TEST


@pytest.mark.parametrize(
    ("shape_names", "image_count", "is_position_fixed", "keeps_flips"),
    [
        (["left", "right"], 30, False, False),
        (["left", "right"], 4, False, False),
        (["up", "left", "down", "right"], 30, False, False),
        (["up", "up"], 30, True, False),
        (["up", "down"], 30, True, True),
        (["up", "down", "right"], 30, False, True),
    ],
)
def test_flips_are_kept_unless_they_swap_classes(
    tmp_path, shape_names, image_count, is_position_fixed, keeps_flips
):
    write_arrows(tmp_path, shape_names, image_count, is_position_fixed)
    assert get_flips(tmp_path) == (keeps_flips,) * 3


def test_second_start_decodes_nothing_and_keeps_an_explicit_flip(tmp_path, monkeypatch):
    write_arrows(tmp_path, ["left", "right"], 12)
    get_flips(tmp_path)
    monkeypatch.setattr("centernet2.data.mirror_classes.read_record_image", None)
    assert get_flips(tmp_path, ["INPUT.RANDOM_FLIP", "horizontal"]) == (True, False, False)
