"""`Backend`: the interface through which `Detector` runs a PyTorch model or an export."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from detectron2.structures import Instances
from torch import Tensor

from centernet2.data.image_io import BgrImage
from centernet2.inference.views import TestTimeTransform


@dataclass(frozen=True, kw_only=True)
class InferenceOptions:
    """Per-call overrides of the model's test-time attributes.

    Attributes:
        thresholds: [K], the score to exceed per class; None for the model's.
        max_detections: per image; negative for no limit, None for the model's.
        masks: whether to predict masks.
        applies_nms: False leaves NMS and `max_detections` to the caller.
        is_tta: whether the call is part of test-time augmentation.
        centers: for keypoint triplets, [M, 3] rows of x, y and class in the image's pixels.
    """

    thresholds: Tensor | None
    max_detections: int | None
    masks: bool
    applies_nms: bool
    is_tta: bool
    centers: Tensor | None


class ViewInput(NamedTuple):
    """One forward pass: an image, how to resize and flip it, and the inference options."""

    image: BgrImage
    view: TestTimeTransform
    options: InferenceOptions


class Backend(ABC):
    """Runs a model on views of images. The defaults are those of a backend without batches."""

    @abstractmethod
    def inference(
        self, image: BgrImage, view: TestTimeTransform, options: InferenceOptions
    ) -> Instances:
        """Return detections on the CPU, in the view's pixels, with any masks as `box_masks`."""

    @abstractmethod
    def segment(self, image: BgrImage, view: TestTimeTransform, instances: Instances) -> Tensor:
        """Return `box_masks` [D, M, M] for `instances`, whose boxes are in the image's pixels."""

    def resolve_batch_size(self, requested: int) -> int:
        """Return the batch size to use for `requested`, where 0 asks for the default."""
        return 1

    def get_input_shape(self, view: TestTimeTransform) -> tuple[int, int]:
        """Return the padded (height, width). Views that agree in it can share a batch."""
        return view.shape

    def launch(self, batch: Sequence[ViewInput]) -> list[Callable[[], Instances]]:
        """Queue inputs that share their options and input shape.

        Returns:
            Per input, a function that waits for the device and returns what `inference` would.
        """
        return [functools.partial(self.inference, *item) for item in batch]
