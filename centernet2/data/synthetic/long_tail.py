"""A synthetic LVIS dataset with a long-tailed class distribution and federated labels.

A class is a color, a mark and a shape. As in LVIS, each class is annotated in only a fraction of
the images that contain it, smaller for frequent classes, and is verified absent from a few others.
"""

import itertools
import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from centernet2.data.synthetic.render import SHAPE_POLYGONS, SIZE, Scene, build_coco_fields

_COLORS = ("red", "yellow", "green", "cyan", "blue", "purple")
_DISC = SHAPE_POLYGONS["disc"]
# A polygon inside the shape, and its gray level.
_MARKS = {
    "plain": None,
    "black-eyed": (0.3 * _DISC, 20),
    "white-eyed": (0.3 * _DISC, 240),
    "slit": (0.7 * _DISC.real + 0.12j * _DISC.imag, 20),
}
# In order of frequency, which is independent of appearance.
_CLASSES = np.random.default_rng(0).permutation(
    list(itertools.product(_COLORS, _MARKS, SHAPE_POLYGONS))
)
_RANKS = np.arange(len(_CLASSES))
_TRAINING_WEIGHTS = np.exp(-_RANKS / 26)
# The probability that a class is annotated in an image that contains it.
_LABELING_PROBABILITIES = 0.3 + 0.6 * _RANKS / len(_RANKS)
_NEGATIVE_PROBABILITY = 0.1
_NOT_EXHAUSTIVE_PROBABILITY = 0.3


def get_frequency_group(training_images: int) -> str:
    """Return the LVIS group, "r", "c" or "f", of a class that is in `training_images` images."""
    return "rcf"[(training_images > 10) + (training_images > 100)]


def write_long_tail_dataset(root: Path, train: int = 2000, val: int = 500, seed: int = 0) -> None:
    """Write `lvis_train.json`, `lvis_val.json` and their image directories.

    Validation has a flatter tail, so that rare classes have enough objects for evaluation.

    Args:
        root: the output directory.
        train: the number of training images.
        val: the number of validation images.
        seed: the random seed.
    """
    rng = np.random.default_rng(seed)
    splits = {
        "train": _write_images(root / "train", train, _TRAINING_WEIGHTS, rng),
        "val": _write_images(root / "val", val, _TRAINING_WEIGHTS**0.25, rng),
    }
    pairs = {(entry["image_id"], entry["category_id"]) for entry in splits["train"]["annotations"]}
    counts = Counter(category_id for _, category_id in pairs)
    categories = [
        {
            "id": number,
            "name": " ".join(attributes),
            "image_count": counts[number],
            "frequency": get_frequency_group(counts[number]),
        }
        for number, attributes in enumerate(_CLASSES, 1)
    ]
    for name, content in splits.items():
        (root / f"lvis_{name}.json").write_text(json.dumps(content | {"categories": categories}))


def _write_images(
    directory: Path, count: int, class_weights: np.ndarray, rng: np.random.Generator
) -> dict[str, Any]:
    directory.mkdir(parents=True, exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(1, count + 1):
        scene = _render_scene(rng, class_weights / class_weights.sum())
        scene.save(directory / f"{image_id:05d}.png")
        labeled, absent, incomplete = _sample_federated_labels(scene, rng)
        images.append(
            {
                "id": image_id,
                "coco_url": f"{directory.name}/{image_id:05d}.png",
                "width": SIZE[0],
                "height": SIZE[1],
                "neg_category_ids": [label + 1 for label in absent],
                "not_exhaustive_category_ids": [label + 1 for label in incomplete],
            }
        )
        for label, mask in labeled:
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1}
            annotations.append(ids | build_coco_fields(mask))
    return {"images": images, "annotations": annotations}


def _render_scene(rng: np.random.Generator, class_weights: np.ndarray) -> Scene:
    scene = Scene(rng)
    labels = rng.choice(len(_CLASSES), 12, p=class_weights).tolist()
    # Some classes are repeated, so that they can be annotated non-exhaustively.
    for label in rng.permutation(labels + labels[:3]).tolist():
        color, mark, shape = _CLASSES[label]
        rasterize = scene.sample_pose(radii=(12, 20))
        mask = rasterize(SHAPE_POLYGONS[shape])
        if scene.can_add(mask, min_visibility=0.9):
            hue = (_COLORS.index(color) + rng.normal(0, 0.2)) / len(_COLORS)
            scene.add(label, mask, hue)
            if (inset := _MARKS[mark]) is not None:
                scene.pixels[rasterize(inset[0]) & mask] = inset[1]
    return scene


def _sample_federated_labels(
    scene: Scene, rng: np.random.Generator
) -> tuple[list[tuple[int, np.ndarray]], list[int], list[int]]:
    """Return the annotated objects, the negative classes and the non-exhaustive classes."""
    present = sorted({label for label, _ in scene.objects})
    labeled, incomplete = [], []
    for label in present:
        if rng.uniform() < _LABELING_PROBABILITIES[label]:
            group = [entry for entry in scene.objects if entry[0] == label]
            if len(group) > 1 and rng.uniform() < _NOT_EXHAUSTIVE_PROBABILITY:
                group.pop()
                incomplete.append(label)
            labeled += group
    checked = np.flatnonzero(rng.uniform(size=len(_CLASSES)) < _NEGATIVE_PROBABILITY)
    return labeled, np.setdiff1d(checked, present).tolist(), incomplete
