"""A detector without a network, and generated inputs, for tests of `centernet2.predict`."""

import json
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from centernet2 import Detector
from centernet2.classes import Classes
from centernet2.config import get_default_config


class FakeDetector(Detector):
    """Returns `compute(image)`: by default one object, whose score is the image's brightness.

    Attributes:
        calls: the mean level of each image so far. Copies of the detector share it.
        on_call: called with each image first.
    """

    def __init__(self, compute=None, names=("thing",), threshold=-1.0):
        self.model, self.cfg = torch.nn.Identity(), get_default_config()
        self.classes = Classes(tuple(names), tuple(range(7, 7 + len(names))))
        self.thresholds = torch.full((len(names),), threshold)
        self.compute = compute or (lambda image: [[1, 1, 9, 9, image.mean() / 255, 0]])
        self.calls, self.on_call, self.has_masks = [], lambda image: None, False

    def get_batch_size(self, requested=None):
        return 1

    def detect_all(self, images, threshold, batch_size=None):
        return map(lambda image: self.detect(image, threshold), images)  # noqa: C417

    def detect(self, image, threshold):
        self.calls.append(image.mean())
        self.on_call(image)
        rows = torch.tensor(np.array(self.compute(image)), dtype=torch.float32).view(-1, 6)
        instances = Instances(
            image.shape[:2],
            pred_boxes=Boxes(rows[:, :4]),
            scores=rows[:, 4],
            pred_classes=rows[:, 5].long(),
        )
        if self.has_masks:  # The left half of each box.
            instances.box_masks = (torch.arange(28) < 14).float().expand(len(rows), 28, 28)
        return instances[instances.scores > threshold[instances.pred_classes]]


def make_gray_image(level, width=640):
    return np.full((32, width, 3), level, np.uint8)


def write_images(directory, count):
    directory.mkdir(exist_ok=True, parents=True)
    for index in range(count):
        cv2.imwrite(str(directory / f"{index:02d}.png"), make_gray_image(5 * index))
    return directory


def write_video(path, frames, codec="mjpeg", rate=10, times=None, rotation=0, **kwargs):
    """Write `frames` (BGR or 16-bit gray), or that many ever brighter ones. `times` are in ms."""
    if isinstance(frames, int):
        frames = [make_gray_image(5 * index) for index in range(frames)]
    with av.open(str(path), "w", **kwargs) as container:
        stream = container.add_stream(codec, rate)
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt = {"mjpeg": "yuvj420p", "ffv1": "bgr0"}.get(codec, "yuv420p")
        if is_gray := frames[0].ndim == 2:
            context.pix_fmt = "gray16le"
        context.gop_size = 10
        if times:
            context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "gray16le" if is_gray else "bgr24")
            if times:
                frame.pts, frame.time_base = times[index], context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def read_entries(directory):
    return json.loads((directory / "predictions.json").read_text())


def read_tree(directory):
    """Return the content of each file below `directory`, by relative path."""
    paths = filter(Path.is_file, directory.rglob("*"))
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}
