"""Rendering of textured, overlapping shapes with instance masks."""

import colorsys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from centernet2.schemas.geometry import compute_mask_box, convert_xyxy_to_xywh, encode_rle

SIZE = (160, 128)  # (width, height)


def _build_star(points: int, inner_radius: float) -> np.ndarray:
    angles = np.arange(2 * points) * np.pi / points
    return np.tile([1, inner_radius], points) * np.exp(1j * angles)


def _build_regular_polygon(sides: int) -> np.ndarray:
    return np.exp(2j * np.pi * np.arange(sides) / sides)


# Vertices within the unit circle, as complex numbers.
SHAPE_POLYGONS = {
    "disc": _build_regular_polygon(32),
    "square": _build_regular_polygon(4),
    "triangle": _build_regular_polygon(3),
    "star": _build_star(5, 0.5),
    "pill": _build_regular_polygon(32).real + 0.5j * _build_regular_polygon(32).imag,
    "gear": _build_star(9, 0.72),
}


class Scene:
    """An image to which objects are added back to front.

    Attributes:
        pixels: uint8 [H, W, 3], RGB.
        objects: the label and the visible mask, boolean [H, W], of each object.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._amodal_areas: list[int] = []
        self.pixels = render_texture(rng, rng.uniform(), saturation=0.15)
        self.objects: list[tuple[int, np.ndarray]] = []

    def sample_pose(self, radii: tuple[float, float]) -> Callable[[np.ndarray], np.ndarray]:
        """Sample a position, a rotation and a radius in the range `radii`, in pixels.

        Returns:
            A function from complex vertices in the unit circle to a boolean mask [H, W].
        """
        radius = self._rng.uniform(*radii)
        center = complex(*self._rng.uniform(0.7 * radius, np.array(SIZE) - 0.7 * radius))
        rotation = np.exp(2j * np.pi * self._rng.uniform())

        def rasterize(polygon: np.ndarray) -> np.ndarray:
            canvas = Image.new("1", SIZE)
            points = center + radius * polygon * rotation
            ImageDraw.Draw(canvas).polygon([(point.real, point.imag) for point in points], fill=1)
            return np.array(canvas)

        return rasterize

    def can_add(self, mask: np.ndarray, min_visibility: float) -> bool:
        """Return whether `mask` leaves at least `min_visibility` of each object's area."""
        pairs = zip(self.objects, self._amodal_areas, strict=True)
        return all((visible & ~mask).sum() >= min_visibility * area for (_, visible), area in pairs)

    def add(self, label: int, mask: np.ndarray, hue: float) -> None:
        """Paint an object of class `label` over the boolean `mask` [H, W], with `hue` in [0, 1]."""
        self.pixels[mask] = render_texture(self._rng, hue, saturation=0.75)[mask]
        self.objects = [
            *((other, visible & ~mask) for other, visible in self.objects),
            (label, mask),
        ]
        self._amodal_areas.append(int(mask.sum()))

    def save(self, path: Path) -> None:
        Image.fromarray(self.pixels).save(path, compress_level=1)


def render_texture(
    rng: np.random.Generator, hue: float, saturation: float, size: tuple[int, int] = SIZE
) -> np.ndarray:
    """Render one color, modulated by stripes and noise.

    Args:
        rng: the source of randomness.
        hue: in [0, 1], cyclic.
        saturation: in [0, 1].
        size: (width, height).

    Returns:
        uint8 [height, width, 3], RGB.
    """
    rows, columns = np.mgrid[: size[1], : size[0]]
    x_frequency, y_frequency = rng.uniform(-0.8, 0.8, size=2)
    coarse_noise = Image.fromarray(rng.normal(size=(8, 10)).astype(np.float32)).resize(size)
    shade = (
        1
        + 0.12 * np.sin(x_frequency * columns + y_frequency * rows)
        + 0.12 * np.asarray(coarse_noise)
    )
    color = np.array(colorsys.hsv_to_rgb(hue % 1, saturation, rng.uniform(0.45, 0.9)))
    fine_noise = rng.normal(0, 6, size=(*shade.shape, 1))
    return (255 * shade[..., None] * color + fine_noise).clip(0, 255).astype(np.uint8)


def build_coco_fields(mask: np.ndarray) -> dict[str, Any]:
    """Return the fields of a COCO annotation, except for its ids, for a boolean `mask` [H, W]."""
    rle = encode_rle(mask)
    return {
        "bbox": convert_xyxy_to_xywh(compute_mask_box(rle)),
        "area": int(mask.sum()),
        "iscrowd": 0,
        "segmentation": rle,
    }
