"""Draws detections on an image.

Detectron2's `Visualizer` is slower than the small model, and parses `$` in a name as math text.
OpenCV draws the shapes because it releases the GIL. Pillow only renders the text.
"""

import colorsys
import functools
from collections.abc import Sequence

import cv2
import numpy as np
from detectron2.structures import Boxes, Instances
from PIL import Image

from centernet2.ops.lazy_masks import iterate_mask_windows
from centernet2.visualization.fonts import get_class_label, render_text

Color = tuple[int, ...]
"""(blue, green, red)"""

_MIN_LONG_SIDE = 640  # Smaller images are upscaled, so that the labels fit.
_GOLDEN_RATIO = 0.618034
_MASK_OPACITY = 0.45


def draw_detections(
    image: np.ndarray, detections: Instances, class_names: Sequence[str]
) -> Image.Image:
    """As `draw_instances`, but return an RGB PIL image."""
    return Image.fromarray(draw_instances(image, detections, class_names)[:, :, ::-1])


def draw_instances(
    image: np.ndarray, detections: Instances, class_names: Sequence[str], upscale: bool = True
) -> np.ndarray:
    """Draw boxes, masks, head boxes and labels on a copy of an image.

    Args:
        image: uint8 BGR [H, W, 3].
        detections: `pred_boxes` and `pred_classes` on the CPU, by descending score, and optionally
            `scores`, `box_masks` or `pred_masks`, `pred_head_boxes`, and `track_ids`, which are
            negative for untracked detections.
        class_names: indexed by `pred_classes`.
        upscale: enlarge an image whose long side is at most 320 pixels by an integer factor.

    Returns:
        A uint8 BGR array.
    """
    labels, canvas = detections.pred_classes.tolist(), image.copy()
    is_paired = detections.has("pred_head_boxes")
    track_ids = detections.track_ids.tolist() if detections.has("track_ids") else None
    # Tracks and head-body pairs are colored by instance instead of by class.
    colors = list(map(_get_color, track_ids or (range(len(labels)) if is_paired else labels)))
    if (windows := iterate_mask_windows(detections)) is not None:
        for (window, mask), color in zip(windows, colors, strict=True):
            _blend_mask(canvas[window], mask, color)
    scale = max(_MIN_LONG_SIDE // max(image.shape[:2]), 1) if upscale else 1
    if scale > 1:
        canvas = cv2.resize(canvas, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)

    font_size = max(round(max(canvas.shape[:2]) / 60), 11)
    thickness = max(max(canvas.shape[:2]) // 400, 1)
    boxes = _to_pixel_coordinates(detections.pred_boxes, scale)
    for box, color in zip(boxes, colors, strict=True):
        cv2.rectangle(canvas, box[:2], box[2:], color, thickness)
    if is_paired:
        heads = _to_pixel_coordinates(detections.pred_head_boxes, scale)
        for head, body, color in zip(heads, boxes, colors, strict=True):
            _draw_head(canvas, head, body, color, thickness)
    # Names and scores are rendered separately, so that both hit the cache.
    texts = [[f" {get_class_label(label, class_names)} "] for label in labels]
    for strings, track_id in zip(texts, track_ids or (), strict=False):
        if track_id >= 0:
            strings.append(f"#{track_id} ")
    if detections.has("scores"):
        for strings, score in zip(texts, detections.scores.tolist(), strict=True):
            strings.append(f"{score:.2f} ")
    # The highest scores are drawn last, so that their labels are on top.
    for box, strings, color in reversed(list(zip(boxes, texts, colors, strict=True))):
        text_mask = np.concatenate([render_text(string, font_size) for string in strings], axis=1)
        # A pair's label is at the bottom, where it occludes no head.
        _draw_label(canvas, text_mask, box[0], box[3] if is_paired else box[1], color)
    return canvas


def _to_pixel_coordinates(boxes: Boxes, scale: int) -> list[list[int]]:
    return (boxes.tensor.numpy(force=True) * scale).astype(int).tolist()


def _blend_mask(window: np.ndarray, mask: np.ndarray, color: Color) -> None:
    if mask.size:
        transform = np.column_stack(
            [np.eye(3) * (1 - _MASK_OPACITY), np.array(color) * _MASK_OPACITY]
        )
        # The mask is column-major, and OpenCV transposes it faster than NumPy.
        cv2.copyTo(cv2.transform(window, transform), cv2.transpose(mask.T.view(np.uint8)), window)


def _draw_head(
    canvas: np.ndarray, head: list[int], body: list[int], color: Color, thickness: int
) -> None:
    """Draw the `head` box, and a line from its bottom edge to the center of the `body` box."""
    center = (body[0] + body[2]) // 2, (body[1] + body[3]) // 2
    cv2.rectangle(canvas, head[:2], head[2:], color, thickness)
    cv2.line(canvas, ((head[0] + head[2]) // 2, head[3]), center, color, thickness)
    cv2.circle(canvas, center, 2 * thickness, color, cv2.FILLED)


def _draw_label(
    canvas: np.ndarray, text_mask: np.ndarray, left: int, bottom: int, color: Color
) -> None:
    """Draw black text on `color`, shifted into the canvas and cropped if it is larger."""
    text_mask = text_mask[: canvas.shape[0], : canvas.shape[1]]
    height, width = text_mask.shape
    left = max(min(left, canvas.shape[1] - width), 0)
    top = max(min(bottom, canvas.shape[0]) - height, 0)
    canvas[top : top + height, left : left + width] = _build_color_ramp(color).take(
        text_mask, axis=0
    )


@functools.lru_cache(2048)
def _get_color(label: int) -> Color:
    """Return a light color whose hue is far from those of adjacent labels."""
    rgb = colorsys.hsv_to_rgb((0.15 + label * _GOLDEN_RATIO) % 1, 0.65, 1)
    return tuple(round(255 * channel) for channel in reversed(rgb))


@functools.lru_cache(2048)
def _build_color_ramp(color: Color) -> np.ndarray:
    """Return [256, 3], interpolated from `color` to black."""
    return np.linspace(color, 0, 256).astype(np.uint8)
