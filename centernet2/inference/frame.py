"""The decoded input of `predict`: an image, a page or a video frame."""

from dataclasses import dataclass
from fractions import Fraction

from centernet2.data.image_io import BgrImage
from centernet2.inference.reading import DecodedImage


@dataclass(frozen=True)
class FrameTiming:
    """When and how a video frame is displayed.

    Attributes:
        seconds: its presentation time, from the start of the video.
        rate: the video's nominal frames per second.
        time_base: the unit of the video's timestamps, in seconds.
        pixel_aspect_ratio: a pixel's width divided by its height.
    """

    seconds: Fraction
    rate: Fraction
    time_base: Fraction
    pixel_aspect_ratio: Fraction = Fraction(1)


@dataclass(frozen=True)
class Frame:
    """Decoded pixels, and their position in their source.

    Attributes:
        pixels: at the source's size; or those of `reduced`, if nothing is drawn.
        index: of a page or a video frame, from 0. None for a single image.
        timing: None unless the source is a video.
        reduced: the model's input, if the image is a JPEG file that is decoded at a fraction.
    """

    pixels: BgrImage
    index: int | None = None
    timing: FrameTiming | None = None
    reduced: DecodedImage | None = None

    @property
    def model_input(self) -> DecodedImage:
        return self.reduced or DecodedImage(self.pixels)
