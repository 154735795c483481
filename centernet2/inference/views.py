"""Test-time resizing and flipping: the views of an image that a model is run on."""

from dataclasses import dataclass

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.config.defaults import _C as DETECTRON2_DEFAULTS
from torch import Tensor

from centernet2.config import is_rgb
from centernet2.data.image_io import BgrImage
from centernet2.data.transforms import (
    ImageShape,
    compute_shortest_edge_shape,
    compute_test_shape,
    resize,
)
from centernet2.errors import ConfigError
from centernet2.modeling.spec import get_detector_spec
from centernet2.ops.host_sync import copy_to_device_async
from centernet2.ops.resize import resize_like_pillow

# Detectron2's TTA sizes suit a short side of 800. Other models use these multiples of their size.
_TTA_SCALES = (0.8, 1.0, 1.25)
# Larger images are resized on the CPU, since the int32 intermediates would fill a small GPU.
_MAX_GPU_RESIZE_VALUES = 2**27


@dataclass(frozen=True)
class TestTimeTransform:
    """An image of `original` (height, width), resized to `shape` and flipped if `hflip`."""

    original: ImageShape
    shape: ImageShape
    hflip: bool = False

    def apply_image(self, image: BgrImage, cfg: CfgNode, device: torch.device) -> Tensor:
        """Transform a BGR `image` to uint8 [H, W, 3] on `device`, in the model's channel order."""
        image = np.require(image[:, ::-1] if self.hflip else image, requirements="C")
        if device.type == "cpu" or image.size > _MAX_GPU_RESIZE_VALUES:
            image = resize(image, self.shape)
        pixels = copy_to_device_async(torch.from_numpy(np.require(image, requirements="W")), device)
        pixels = resize_like_pillow(pixels, *self.shape)
        return pixels.flip(2) if is_rgb(cfg) else pixels

    def apply_boxes(self, boxes: Tensor) -> Tensor:
        """Transform XYXY `boxes` [D, 4] from the original's pixels to the view's."""
        scales = [new / old for new, old in zip(self.shape, self.original, strict=True)]
        return self.flip_boxes(boxes) * boxes.new_tensor(scales[::-1] * 2)

    def flip_boxes(self, boxes: Tensor) -> Tensor:
        """Apply or undo the flip alone, for XYXY `boxes` [D, 4] in the original's pixels."""
        if not self.hflip:
            return boxes
        x1, y1, x2, y2 = boxes.unbind(1)
        return torch.stack([self.original[1] - x2, y1, self.original[1] - x1, y2], dim=1)


def build_views(original: ImageShape, cfg: CfgNode) -> list[TestTimeTransform]:
    """Return one view, or with TEST.AUG.ENABLED one per size and flip, of an `original` shape."""
    aug_cfg = cfg.TEST.AUG
    height, width = compute_test_shape(original, cfg)
    if not aug_cfg.ENABLED or get_detector_spec(cfg).has_builtin_tta:
        return [TestTimeTransform(original, (height, width))]
    if not aug_cfg.MIN_SIZES or min(*aug_cfg.MIN_SIZES, aug_cfg.MAX_SIZE) <= 0:
        raise ConfigError("TEST.AUG.MIN_SIZES and MAX_SIZE must be positive sizes.")
    if _uses_configured_sizes(cfg):
        shapes = [
            compute_shortest_edge_shape(original, side, aug_cfg.MAX_SIZE)
            for side in aug_cfg.MIN_SIZES
        ]
    else:
        shapes = [
            (max(round(height * scale), 1), max(round(width * scale), 1)) for scale in _TTA_SCALES
        ]
    flips = (False, True) if aug_cfg.FLIP else (False,)
    return [TestTimeTransform(original, shape, hflip) for shape in shapes for hflip in flips]


def estimate_passes_per_image(cfg: CfgNode) -> float:
    """Return the cost of predicting one image, in forward passes at the test size."""
    if not get_detector_spec(cfg).has_builtin_tta:
        return len(build_views((1, 1), cfg))
    triplet_cfg = cfg.MODEL.TRIPLETS
    scales = triplet_cfg.AUG_SCALES if cfg.TEST.AUG.ENABLED else [1]
    return (1 + triplet_cfg.FLIP_TEST) * sum(scale**2 for scale in scales)


def _uses_configured_sizes(cfg: CfgNode) -> bool:
    """Whether the user set TEST.AUG.MIN_SIZES, or the model has the size that its default suits."""
    input_cfg, defaults = cfg.INPUT, DETECTRON2_DEFAULTS
    has_default_size = input_cfg.MIN_SIZE_TEST == defaults.INPUT.MIN_SIZE_TEST
    has_default_size &= input_cfg.TEST_INPUT_TYPE == "default" and not input_cfg.FIT_SIZE_RANGE
    return has_default_size or tuple(cfg.TEST.AUG.MIN_SIZES) != tuple(defaults.TEST.AUG.MIN_SIZES)
