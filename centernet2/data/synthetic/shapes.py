"""A synthetic COCO dataset of textured, overlapping shapes with masks and imbalanced classes."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from centernet2.data.synthetic.render import SHAPE_POLYGONS, SIZE, Scene, build_coco_fields

_CLASS_WEIGHTS = 1 / np.arange(1, len(SHAPE_POLYGONS) + 1) ** 1.2


def write_shapes_dataset(root: Path, train: int = 600, valid: int = 100, seed: int = 0) -> None:
    """Write `root/train` and `root/valid`, each with its images and a COCO file.

    Args:
        root: the output directory.
        train: the number of training images.
        valid: the number of validation images.
        seed: the random seed.
    """
    rng = np.random.default_rng(seed)
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(SHAPE_POLYGONS)]
    for split, count in (("train", train), ("valid", valid)):
        directory = root / split
        directory.mkdir(parents=True, exist_ok=True)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for index in range(count):
            scene = render_scene(rng)
            name = f"{index:04d}.png"
            scene.save(directory / name)
            images.append({"id": index, "file_name": name, "width": SIZE[0], "height": SIZE[1]})
            for label, mask in scene.objects:
                ids = {"id": len(annotations) + 1, "image_id": index, "category_id": label + 1}
                annotations.append(ids | build_coco_fields(mask))
        content = {"images": images, "annotations": annotations, "categories": categories}
        (directory / "_annotations.coco.json").write_text(json.dumps(content))


def render_scene(rng: np.random.Generator) -> Scene:
    """Render an image with up to 7 random shapes."""
    scene = Scene(rng)
    count = rng.integers(2, 8)
    for label in rng.choice(
        len(SHAPE_POLYGONS), count, p=_CLASS_WEIGHTS / _CLASS_WEIGHTS.sum()
    ).tolist():
        mask = scene.sample_pose(radii=(13, 32))(list(SHAPE_POLYGONS.values())[label])
        if scene.can_add(mask, min_visibility=0.6):
            # The hue correlates with the class, but the hues of adjacent classes overlap.
            scene.add(label, mask, hue=(label + rng.normal(0, 0.4)) / len(SHAPE_POLYGONS))
    return scene
