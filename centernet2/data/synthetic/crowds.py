"""A synthetic CrowdHuman dataset of people whose full-body boxes overlap heavily."""

import colorsys
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from centernet2.data.synthetic.render import render_texture
from centernet2.schemas.geometry import compute_mask_box, convert_xyxy_to_xywh, encode_rle

SIZE = (224, 160)  # (width, height)
_HEIGHTS = (56, 116)
# The fractions of each person's head and body that must remain unoccluded.
_MIN_HEAD_VISIBILITY, _MIN_BODY_VISIBILITY = 0.5, 0.12
# People are drawn on a canvas with this padding, so that full-body boxes can leave the image.
_MARGIN = 128
_IMAGE_WINDOW = np.s_[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
_SKIN, _HAIR, _SHIRT, _TROUSERS = range(1, 5)


def write_crowds_dataset(root: Path, train: int = 1000, val: int = 300, seed: int = 0) -> None:
    """Write `root/Images`, `annotation_train.odgt` and `annotation_val.odgt`.

    Args:
        root: the output directory.
        train: the number of training images.
        val: the number of validation images.
        seed: the random seed.
    """
    (root / "Images").mkdir(parents=True, exist_ok=True)
    for number, (split, count) in enumerate((("train", train), ("val", val))):
        rng, lines = np.random.default_rng([seed, number]), []
        for index in range(count):
            crowd, name = _Crowd(rng), f"{split},{index:05d}"
            Image.fromarray(crowd.pixels).save(root / "Images" / f"{name}.jpg", quality=90)
            lines.append(json.dumps({"ID": name, "gtboxes": crowd.build_entries()}) + "\n")
        (root / f"annotation_{split}.odgt").write_text("".join(lines))


class _Person:
    """A human silhouette with a random pose.

    Attributes:
        region_map: [H, W], the body region at each pixel of the image, or 0.
        head, visible: boolean [H, W], the head, and the pixels that later people do not occlude.
    """

    def __init__(self, rng: np.random.Generator, top: np.ndarray, height: float) -> None:
        canvas = Image.new("L", (SIZE[0] + 2 * _MARGIN, SIZE[1] + 2 * _MARGIN))
        draw, lean = ImageDraw.Draw(canvas), rng.normal(0, 0.08)

        def map_to_canvas(x: float, y: float) -> tuple[float, float]:
            """Convert offsets from the top of the head, in units of `height`, to pixels."""
            return tuple(top + _MARGIN + height * np.array([x + lean * y, y]))

        chest = rng.uniform(0.11, 0.16)
        for side in (-1, 1):
            foot, hand = map_to_canvas(side * rng.uniform(0.04, 0.2), 1), rng.uniform(0.02, 0.15)
            draw.line([map_to_canvas(side * 0.06, 0.55), foot], _TROUSERS, round(0.11 * height))
            wrist = map_to_canvas(side * (chest + hand), rng.uniform(0.35, 0.58))
            draw.line([map_to_canvas(side * chest, 0.23), wrist], _SHIRT, round(0.07 * height))
        draw.polygon(
            [
                map_to_canvas(-chest, 0.2),
                map_to_canvas(chest, 0.2),
                map_to_canvas(0.11, 0.58),
                map_to_canvas(-0.11, 0.58),
            ],
            _SHIRT,
        )
        head = [map_to_canvas(-0.085, 0), map_to_canvas(0.085, 0.21)]
        draw.ellipse(head, _SKIN)
        fringe = rng.uniform(-20, 50)
        draw.chord(head, 180 - fringe, 360 + fringe, _HAIR)

        amodal_map = np.asarray(canvas)
        is_head = (amodal_map == _SKIN) | (amodal_map == _HAIR)
        self.full_box, self.head_box = (
            _compute_box(amodal_map > 0, _MARGIN),
            _compute_box(is_head, _MARGIN),
        )
        self.region_map, self.head, self.visible = (
            amodal_map[_IMAGE_WINDOW],
            is_head[_IMAGE_WINDOW],
            amodal_map[_IMAGE_WINDOW] > 0,
        )
        self._areas = is_head.sum(), (amodal_map > 0).sum()

    def remains_visible(self, occluder: np.ndarray | bool = False) -> bool:
        unoccluded = self.visible & np.logical_not(occluder)
        return bool(
            (unoccluded & self.head).sum() >= _MIN_HEAD_VISIBILITY * self._areas[0]
            and unoccluded.sum() >= _MIN_BODY_VISIBILITY * self._areas[1]
        )


class _Crowd:
    """An image with a few dense groups, and sometimes a distant group as an ignore region."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self.pixels = render_texture(rng, rng.uniform(), 0.2, SIZE)
        self._people: list[_Person] = []
        self._ignore_regions = [self._add_ignore_region() for _ in range(int(rng.uniform() < 0.3))]
        for height in np.sort(rng.uniform(*_HEIGHTS, rng.integers(2, 5))):
            top = rng.uniform((10, 0), (SIZE[0] - 10, SIZE[1] - 0.7 * height))
            hue = rng.uniform()
            # People lower in the image are nearer, so they are drawn later.
            offsets = rng.normal(0, (0.17, 0.08), (rng.integers(1, 8), 2))
            for offset in offsets[offsets[:, 1].argsort()]:
                size = height * rng.uniform(0.88, 1.12)
                self._add_person(_Person(rng, top + height * offset, size), hue)

    def _add_person(self, person: _Person, hue: float) -> None:
        if person.remains_visible() and all(
            other.remains_visible(person.visible) for other in self._people
        ):
            for earlier in self._people:
                earlier.visible &= ~person.visible
            self._people.append(person)
            self._paint_person(person, hue)

    def _add_ignore_region(self) -> list[int]:
        corner = self._rng.uniform((5, 2), (SIZE[0] - 65, 30))
        covered = np.zeros(SIZE[::-1], bool)
        for offset in self._rng.uniform(0, (55, 12), (10, 2)):
            person = _Person(self._rng, corner + offset, self._rng.uniform(36, 52))
            self._paint_person(person, self._rng.uniform())
            covered |= person.visible
        return _compute_box(covered)

    def _paint_person(self, person: _Person, hue: float) -> None:
        """The people of a group share a hue, so that color does not separate them."""
        uniform = self._rng.uniform
        colors = {
            _SKIN: (uniform(0.04, 0.1), uniform(0.25, 0.6), uniform(0.4, 0.95)),
            _HAIR: (uniform(0.02, 0.14), uniform(0.2, 0.8), uniform(0.1, 0.6)),
            _SHIRT: (hue + uniform(-0.15, 0.15), uniform(0.3, 0.9), uniform(0.3, 0.9)),
            _TROUSERS: (uniform(0.5, 0.75), uniform(0, 0.7), uniform(0.15, 0.6)),
        }
        for region, (region_hue, saturation, value) in colors.items():
            mask = person.region_map == region
            color = 255 * np.array(colorsys.hsv_to_rgb(region_hue % 1, saturation, value))
            noise = self._rng.normal(0, 8, (mask.sum(), 1))
            self.pixels[mask] = (color + noise).clip(0, 255)

    def build_entries(self) -> list[dict[str, Any]]:
        people = [
            {
                "tag": "person",
                "fbox": person.full_box,
                "vbox": _compute_box(person.visible),
                "hbox": person.head_box,
            }
            for person in self._people
        ]
        regions = [
            {"tag": "mask", "fbox": box, "vbox": box, "hbox": box, "extra": {"ignore": 1}}
            for box in self._ignore_regions
        ]
        return [*people, *regions]


def _compute_box(mask: np.ndarray, margin: int = 0) -> list[int]:
    """Return (x, y, width, height) around `mask`, which is padded by `margin` pixels."""
    box = compute_mask_box(encode_rle(mask))
    return list(map(int, convert_xyxy_to_xywh(value - margin for value in box)))
