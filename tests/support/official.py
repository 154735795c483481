"""The official code's recorded outputs, and the seeded weights that gave them."""

import functools
import json
import math
import zlib
from pathlib import Path

import numpy as np
import torch
from detectron2.config import get_cfg

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
OFFICIAL_MODEL_NAMES = sorted(
    path.stem for path in REFERENCE_DIRECTORY.glob("*CenterNet*_*x*.json")
)


def load_reference(name):
    return json.loads((REFERENCE_DIRECTORY / f"{name}.json").read_text())


@functools.lru_cache(maxsize=1)
def make_seeded_weights(name):
    recorded, weights = load_reference(name), {}
    for key, (shape, mean, std) in recorded["weights"].items():
        if key.endswith("relative_position_index"):
            values = np.zeros(shape)  # A constant, which the model must not load.
        elif mean is None:
            config_key = key.upper()
            values = recorded["settings"].get(f"MODEL.{config_key}", get_cfg().MODEL[config_key])
        else:
            draw = _draw_shared_noise if math.prod(shape) >= 100_000 else _draw_noise
            values = draw(key, tuple(shape)) * std + mean
        weights[key] = torch.as_tensor(values, dtype=torch.float32).view(shape)
    return weights


def _draw_noise(key, shape):
    noise = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    return torch.tensor(noise, dtype=torch.float32)


# Consecutive models have the same names and shapes for most of their large tensors.
_draw_shared_noise = functools.lru_cache(maxsize=256)(_draw_noise)


def clear_weight_caches():
    make_seeded_weights.cache_clear()
    _draw_shared_noise.cache_clear()


def assert_matches(expected, boxes, scores, classes=None):
    close = (torch.tensor(expected["boxes"])[:, None] - boxes).abs().amax(2) <= 0.1
    close &= (torch.tensor(expected["scores"])[:, None] - scores).abs() <= 1e-3
    if classes is not None:
        close &= torch.tensor(expected["classes"])[:, None] == classes
        assert len(boxes) == len(expected["boxes"])
    assert close.any(1).float().mean() >= 0.98
