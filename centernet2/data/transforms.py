"""Geometric augmentations, and the training and test transforms of a config."""

from collections.abc import Sequence

import cv2
import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from PIL import Image

from centernet2.data.color_jitter import ColorJitter
from centernet2.errors import ConfigError

ImageShape = tuple[int, int]
"""(height, width)"""

LARGE_SCALE_JITTER = "LargeScaleJitter"
_CROPS_TO_SQUARE = {"EfficientDetResizeCrop": True, "ScaleJitter": False}
_CROP_BORDER = 128


class _CropTransform(T.CropTransform):
    """A crop that shifts polygons without cutting them, as rasterizing does that anyway."""

    def apply_polygons(self, polygons: list[np.ndarray]) -> list[np.ndarray]:
        return [self.apply_coords(polygon) for polygon in polygons]


class _RandomCrop(T.RandomCrop):
    def get_transform(self, image: np.ndarray) -> T.Transform:
        crop = super().get_transform(image)
        return _CropTransform(crop.x0, crop.y0, crop.w, crop.h)


class ResizeCrop(T.Augmentation):
    """Fit the image into a square of `size`, scale it by a random factor, and crop it at random."""

    def __init__(self, size: int, scale_range: Sequence[float], crop_to_square: bool) -> None:
        """
        Args:
            size: the side of the square in pixels.
            scale_range: the bounds of the uniformly distributed scale.
            crop_to_square: crop to the square, and not to the size before the random scaling.
                The latter leaves less padding in a batch.
        """
        self.size, self.scale_range, self.crop_to_square = size, scale_range, crop_to_square

    def get_transform(self, image: np.ndarray) -> T.Transform:
        shape = np.array(image.shape[:2])
        factor = np.random.uniform(min(self.scale_range), max(self.scale_range))
        scaled = _fit_to_square(shape, factor * self.size)
        window = np.minimum(
            scaled, self.size if self.crop_to_square else _fit_to_square(shape, self.size)
        )
        top, left = (np.random.uniform(size=2) * (scaled - window)).astype(int).tolist()
        scale = T.ResizeTransform(*shape.tolist(), *scaled.tolist(), Image.Resampling.BILINEAR)
        return T.TransformList([scale, _CropTransform(left, top, *window[::-1].tolist())])


def _fit_to_square(shape: np.ndarray, side: float) -> np.ndarray:
    """Scale `shape` to fit a square of `side`, truncating as the official code does."""
    return np.maximum((shape * (side / shape).min()).astype(int), 1)


class SquareCrop(T.Augmentation):
    """CornerNet's crop: a square of the unresized image, black beyond its edges, resized to `size`.

    The square's side is `size` times a factor from `scale_range`, in steps of 0.1.
    """

    def __init__(self, size: int, scale_range: Sequence[float]) -> None:
        self.size = size
        self.factors = np.arange(min(scale_range), max(scale_range) + 0.01, 0.1).round(6)

    def get_transform(self, image: np.ndarray) -> T.Transform:
        side = max(int(self.size * np.random.choice(self.factors)), 1)
        height, width = image.shape[:2]
        top, left = (self._sample_center(length) - side // 2 for length in (height, width))
        before = max(-left, 0), max(-top, 0)
        after = max(left + side - width, 0), max(top + side - height, 0)
        return T.TransformList(
            [
                T.PadTransform(*before, *after, pad_value=0),
                _CropTransform(max(left, 0), max(top, 0), side, side),
                T.ResizeTransform(side, side, self.size, self.size, Image.Resampling.BILINEAR),
            ]
        )

    @staticmethod
    def _sample_center(length: int) -> int:
        border = _CROP_BORDER
        while length <= 2 * border:
            border //= 2
        return np.random.randint(border, length - border)


class ScaleJitterCrop(T.Augmentation):
    """Large-scale jitter: resize the long side to a random multiple of `size`, then crop.

    The output is at most `crop_shape`, and is not padded.
    """

    def __init__(
        self,
        size: int,
        scale_range: Sequence[float],
        aspect_ratio_jitter: float,
        crop_shape: ImageShape,
    ) -> None:
        """
        Args:
            size: the long side in pixels at scale 1.
            scale_range: the bounds of the uniformly distributed scale.
            aspect_ratio_jitter: the aspect ratio is multiplied or divided by up to this factor.
            crop_shape: the maximum (height, width) of the output.
        """
        self.size, self.scale_range = size, scale_range
        self.aspect_ratio_jitter, self.crop_shape = aspect_ratio_jitter, crop_shape

    def get_transform(self, image: np.ndarray) -> T.Transform:
        shape = np.array(image.shape[:2])
        scale = np.random.uniform(min(self.scale_range), max(self.scale_range))
        stretch = self.aspect_ratio_jitter ** (np.random.uniform(-1, 1) * np.array([0.5, -0.5]))
        scaled = np.rint(shape * stretch * scale * self.size / shape.max()).astype(int).clip(min=1)
        crop = np.minimum(scaled, self.crop_shape)
        top, left = np.random.randint(scaled - crop + 1).tolist()
        return T.TransformList(
            [
                _OpenCvResizeTransform(*shape.tolist(), *scaled.tolist()),
                _ClippingCropTransform(left, top, *crop[::-1].tolist()),
            ]
        )


class _OpenCvResizeTransform(T.ResizeTransform):
    """Several times faster than Pillow's resize. Downscaling is antialiased, as it is there."""

    def apply_image(self, image: np.ndarray, interp: int | None = None) -> np.ndarray:
        interpolation = cv2.INTER_AREA if self.new_h < self.h else cv2.INTER_LINEAR
        return cv2.resize(image, (self.new_w, self.new_h), interpolation=interpolation)

    def apply_segmentation(self, segmentation: np.ndarray) -> np.ndarray:
        size = (self.new_w, self.new_h)
        return cv2.resize(segmentation, size, interpolation=cv2.INTER_NEAREST_EXACT)


class _ClippingCropTransform(T.CropTransform):
    """A crop that clips polygons, which would otherwise extend into a mosaic's other images.

    Detectron2's crop needs Shapely, and rejects self-intersecting polygons.
    """

    def apply_polygons(self, polygons: list[np.ndarray]) -> list[np.ndarray]:
        clipped = (clip_polygon(self.apply_coords(p), self.w, self.h) for p in polygons)
        return [polygon for polygon in clipped if len(polygon) >= 3]


def clip_polygon(points: np.ndarray, width: int, height: int) -> np.ndarray:
    """Clip the polygon `points` [P, 2] to [0, width] x [0, height], by Sutherland-Hodgman."""
    for axis, sign, bound in ((0, 1, 0), (0, -1, width), (1, 1, 0), (1, -1, height)):
        distances = sign * (points[:, axis] - bound)
        if (is_inside := distances >= 0).all():
            continue
        crosses = is_inside != np.roll(is_inside, -1)
        fractions = distances / np.where(crosses, distances - np.roll(distances, -1), 1)
        intersections = points + fractions[:, None] * (np.roll(points, -1, 0) - points)
        points = np.stack([points, intersections], 1)[np.stack([is_inside, crosses], 1)]
    return points


class RandomQuarterRotation(T.Augmentation):
    """With probability `prob`, rotate by 90, 180 or 270 degrees, which keeps boxes tight."""

    def __init__(self, prob: float) -> None:
        self.prob = prob

    def get_transform(self, image: np.ndarray) -> T.Transform:
        if np.random.uniform() >= self.prob:
            return T.NoOpTransform()
        height, width = image.shape[:2]
        rotations = [
            [_TransposeTransform(), T.HFlipTransform(height)],
            [T.HFlipTransform(width), T.VFlipTransform(height)],
            [_TransposeTransform(), T.VFlipTransform(width)],
        ]
        return T.TransformList(rotations[np.random.randint(len(rotations))])


class _TransposeTransform(T.Transform):
    def apply_image(self, image: np.ndarray) -> np.ndarray:
        return cv2.transpose(image)

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        return coords[:, ::-1].copy()


class _RandomFlip(T.RandomFlip):
    """Detectron2's flip returns a reversed view, which later transforms copy slowly."""

    def get_transform(self, image: np.ndarray) -> T.Transform:
        transform = super().get_transform(image)
        return (
            _HFlipTransform(transform.width) if type(transform) is T.HFlipTransform else transform
        )


class _HFlipTransform(T.HFlipTransform):
    def apply_image(self, image: np.ndarray) -> np.ndarray:
        return cv2.flip(image, 1)


def build_training_augmentations(
    cfg: CfgNode, tile_shape: ImageShape | None = None
) -> T.AugmentationList:
    """Build the single-image augmentations of `cfg.INPUT`.

    Args:
        cfg: the config.
        tile_shape: for an image of a mosaic, the (height, width) available to it.
    """
    input_cfg = cfg.INPUT
    augmentations: list[T.Augmentation] = []
    if input_cfg.CROP.ENABLED:
        augmentations.append(_RandomCrop(input_cfg.CROP.TYPE, input_cfg.CROP.SIZE))
    if input_cfg.ROTATION_PROB:
        augmentations.append(RandomQuarterRotation(input_cfg.ROTATION_PROB))
    augmentations.append(_build_resize(input_cfg, tile_shape))
    if input_cfg.RANDOM_FLIP != "none":
        horizontal, vertical = (
            name == input_cfg.RANDOM_FLIP for name in ("horizontal", "vertical")
        )
        augmentations.append(_RandomFlip(horizontal=horizontal, vertical=vertical))
    if input_cfg.VERTICAL_FLIP_PROB:
        augmentations.append(
            _RandomFlip(input_cfg.VERTICAL_FLIP_PROB, horizontal=False, vertical=True)
        )
    if input_cfg.COLOUR_JITTER or input_cfg.LIGHTING or input_cfg.HUE_JITTER:
        augmentations.append(
            ColorJitter(
                input_cfg.COLOUR_JITTER,
                input_cfg.LIGHTING,
                input_cfg.CLIP_COLOURS,
                input_cfg.HUE_JITTER,
            )
        )
    return T.AugmentationList(augmentations)


def _build_resize(input_cfg: CfgNode, tile_shape: ImageShape | None) -> T.Augmentation:
    name, size, scale_range = input_cfg.CUSTOM_AUG, input_cfg.TRAIN_SIZE, input_cfg.SCALE_RANGE
    if name == LARGE_SCALE_JITTER:
        scale_range = input_cfg.MOSAIC_SCALE_RANGE if tile_shape else scale_range
        crop_shape = tile_shape or (size, size)
        return ScaleJitterCrop(size, scale_range, input_cfg.ASPECT_RATIO_JITTER, crop_shape)
    if name == "SquareCrop":
        return SquareCrop(size, scale_range)
    if name in _CROPS_TO_SQUARE:
        return ResizeCrop(size, scale_range, _CROPS_TO_SQUARE[name])
    if name:
        names = [*_CROPS_TO_SQUARE, "SquareCrop", LARGE_SCALE_JITTER]
        raise ConfigError(f"INPUT.CUSTOM_AUG must be empty or one of {names}.")
    return T.ResizeShortestEdge(
        input_cfg.MIN_SIZE_TRAIN, input_cfg.MAX_SIZE_TRAIN, input_cfg.MIN_SIZE_TRAIN_SAMPLING
    )


def validate_augmentation_config(input_cfg: CfgNode) -> None:
    """Raise `ConfigError` if a key of `input_cfg` is out of range, or would have no effect."""
    for key in ("MOSAIC_PROB", "COPY_PASTE_PROB", "VERTICAL_FLIP_PROB", "ROTATION_PROB"):
        if not 0 <= input_cfg[key] <= 1:
            raise ConfigError(f"INPUT.{key} must be in [0, 1], not {input_cfg[key]}.")
    if (jitter := input_cfg.ASPECT_RATIO_JITTER) < 1:
        raise ConfigError(f"INPUT.ASPECT_RATIO_JITTER must be at least 1, not {jitter}.")
    for key, default in (("MOSAIC_PROB", 0), ("COPY_PASTE_PROB", 0), ("ASPECT_RATIO_JITTER", 1)):
        if input_cfg[key] != default and input_cfg.CUSTOM_AUG != LARGE_SCALE_JITTER:
            raise ConfigError(
                f"INPUT.{key} {input_cfg[key]} requires INPUT.CUSTOM_AUG {LARGE_SCALE_JITTER}; "
                f"set that, or set INPUT.{key} to {default}."
            )


def compute_test_shape(original: ImageShape, cfg: CfgNode) -> ImageShape:
    """Return the (height, width) at which `cfg` runs inference on an image of shape `original`."""
    input_cfg = cfg.INPUT
    if input_cfg.TEST_INPUT_TYPE not in ("default", "square"):
        raise ConfigError("INPUT.TEST_INPUT_TYPE must be 'default' or 'square'.")
    if input_cfg.MIN_SIZE_TEST == 0:
        return original
    if input_cfg.TEST_INPUT_TYPE == "square":
        return tuple(_fit_to_square(np.array(original), input_cfg.TEST_SIZE).tolist())
    return compute_shortest_edge_shape(original, input_cfg.MIN_SIZE_TEST, input_cfg.MAX_SIZE_TEST)


def compute_shortest_edge_shape(original: ImageShape, short_side: int, max_size: int) -> ImageShape:
    """Return `original` scaled to `short_side`, or less if needed to stay within `max_size`."""
    height, width = T.ResizeShortestEdge.get_output_shape(*original, short_side, max_size)
    return max(height, 1), max(width, 1)


def resize(image: np.ndarray, shape: ImageShape) -> np.ndarray:
    """Return `image` [H, W, C] resized to `shape` with Pillow's bilinear filter."""
    if image.shape[:2] == shape:
        return image
    return T.ResizeTransform(*image.shape[:2], *shape, Image.Resampling.BILINEAR).apply_image(image)
