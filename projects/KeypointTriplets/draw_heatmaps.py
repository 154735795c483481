"""Draw a keypoint-triplet model's three heatmaps, and its boxes with their central regions."""

import argparse
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from centernet2 import Detector
from centernet2.data.image_io import BgrImage, ImageLike, read_image
from centernet2.data.transforms import compute_test_shape
from centernet2.errors import ConfigError, exit_on_error
from centernet2.inference.views import TestTimeTransform
from centernet2.modeling.triplets import KeypointTriplets
from centernet2.modeling.triplets.branch import BOTTOM_RIGHT, CENTER, TOP_LEFT
from centernet2.modeling.triplets.decode import compute_central_regions

_TITLES = {TOP_LEFT: "Top-left", BOTTOM_RIGHT: "Bottom-right", CENTER: "Center"}
_BOX_COLOR, _REGION_COLOR = "#00b050", "#ff3030"


@dataclass
class KeypointTrace:
    """The intermediate values for one image. Boxes are (x1, y1, x2, y2) in the image's pixels.

    Attributes:
        heatmaps: per keypoint type, [H, W], the maximum probability over classes.
        extent: the box that the heatmaps cover, including the padding around the image.
        boxes, regions: [D, 4], the detections and their central regions.
    """

    image: BgrImage
    heatmaps: dict[str, np.ndarray]
    extent: list[float]
    boxes: np.ndarray
    regions: np.ndarray


@torch.no_grad()
def trace_keypoints(detector: Detector, image: ImageLike, threshold: float) -> KeypointTrace:
    """Run a keypoint-triplet `detector` on `image`, keeping boxes that score above `threshold`."""
    model = detector.model
    pixels = read_image(image, intensity_range=detector.cfg.INPUT.INTENSITY_RANGE)
    if not isinstance(model, KeypointTriplets):
        raise ConfigError("Only keypoint-triplet models have corner and center heatmaps.")
    view = TestTimeTransform(pixels.shape[:2], compute_test_shape(pixels.shape[:2], detector.cfg))
    padded = model.pad_images(
        [view.apply_image(pixels, detector.cfg, model.device).permute(2, 0, 1)]
    )
    x = model.extract_features(padded.tensor)[-1]
    heatmaps = {
        keypoint_type: branch(x)[0][0].amax(0).sigmoid().cpu().numpy()
        for keypoint_type, branch in model.keypoint_heads[-1].items()
    }
    scales = view.apply_boxes(torch.ones(1, 4))[0]
    height, width = padded.tensor.shape[2:]
    extent = (torch.tensor([0, 0, width, height]) - padded.origins[0].cpu().repeat(2)) / scales
    boxes = detector.detect(pixels, threshold).pred_boxes.tensor
    regions = compute_central_regions(boxes * scales) / scales
    return KeypointTrace(pixels, heatmaps, extent.tolist(), boxes.numpy(), regions.numpy())


def draw_heatmaps(trace: KeypointTrace) -> Figure:
    """Return a 2x2 figure of `trace`: a heatmap per keypoint type, and the detections."""
    height, width = trace.image.shape[:2]
    left, top, right, bottom = trace.extent
    figure = Figure(figsize=(12, 1 + 11 * min(height / width, 1.5)), layout="constrained")
    *heatmap_axes, image_axes = figure.subplots(2, 2).flat
    for axes in (*heatmap_axes, image_axes):
        axes.set_axis_off()
    for axes, (keypoint_type, heatmap) in zip(heatmap_axes, trace.heatmaps.items(), strict=False):
        axes.imshow(trace.image.mean(2), cmap="gray", extent=(0, width, height, 0))
        mappable = axes.imshow(
            heatmap, cmap="inferno", alpha=0.75, vmin=0, vmax=1, extent=(left, right, bottom, top)
        )
        axes.set(title=_TITLES[keypoint_type], xlim=(0, width), ylim=(height, 0))
    figure.colorbar(
        mappable, ax=[*heatmap_axes, image_axes], shrink=0.5, label="probability of any class"
    )

    image_axes.imshow(trace.image[:, :, ::-1], extent=(0, width, height, 0))
    image_axes.set_title("Boxes and their central regions")
    for boxes, color in ((trace.boxes, _BOX_COLOR), (trace.regions, _REGION_COLOR)):
        for x1, y1, x2, y2 in boxes:
            image_axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=color))
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("image")
    parser.add_argument("--threshold", type=float, default=0.3, help="default: %(default)s")
    parser.add_argument("--config", help="for a checkpoint that does not carry its own")
    parser.add_argument("--output", default="heatmaps.png", help="default: %(default)s")
    args = parser.parse_args()
    trace = trace_keypoints(Detector.load(args.model, args.config), args.image, args.threshold)
    draw_heatmaps(trace).savefig(args.output)
    print(f"{len(trace.boxes)} boxes: see {args.output}")


if __name__ == "__main__":
    with exit_on_error():
        main()
