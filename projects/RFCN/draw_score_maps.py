"""Draw an R-FCN model's k x k score maps of one class, and their vote for one box."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from detectron2.structures import Boxes
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from centernet2 import Detector
from centernet2.data.image_io import BgrImage, ImageLike, read_image
from centernet2.data.transforms import compute_test_shape
from centernet2.errors import ConfigError, exit_on_error, format_truncated_list
from centernet2.inference.views import TestTimeTransform
from centernet2.modeling.rfcn import PositionSensitiveROIHeads

_OUTLINE_COLOR = "#00a040"


@dataclass
class Vote:
    """The intermediate values of one class's score for one box.

    Attributes:
        box: (x1, y1, x2, y2) in the image's pixels.
        score_maps: [k, k, H, W], the class's score maps.
        extent: the (width, height) in the image's pixels that a map covers, including padding.
        bins: [k, k], each map pooled over its own bin. Their mean is the class's logit.
        probability: of the class, from all classes' logits.
    """

    image: BgrImage
    class_name: str
    box: list[float]
    score_maps: np.ndarray
    extent: tuple[float, float]
    bins: np.ndarray
    probability: float


@torch.no_grad()
def compute_vote(
    detector: Detector, image: ImageLike, class_name: str, box: Sequence[float] | None = None
) -> Vote:
    """Run an R-FCN `detector` on `image`, and return the vote of `class_name` for `box`.

    Args:
        box: (x1, y1, x2, y2) in pixels; by default the class's highest-scoring detection.
    """
    model = detector.model
    pixels = read_image(image, intensity_range=detector.cfg.INPUT.INTENSITY_RANGE)
    heads = getattr(model, "roi_heads", None)
    if not isinstance(heads, PositionSensitiveROIHeads):
        raise ConfigError("Only R-FCN models have position-sensitive score maps.")
    if class_name not in detector.class_names:
        available = format_truncated_list(detector.class_names, 20)
        raise ConfigError(f"Unknown class '{class_name}'. Available classes: {available}.")
    label = detector.class_names.index(class_name)
    box = list(_detect_top_box(detector, pixels, label) if box is None else box)
    height, width = pixels.shape[:2]
    if len(box) != 4 or not (0 <= box[0] < box[2] <= width and 0 <= box[1] < box[3] <= height):
        raise ConfigError(f"--box {box} is not (x1, y1, x2, y2) within the {width}x{height} image.")

    view = TestTimeTransform((height, width), compute_test_shape((height, width), detector.cfg))
    resized = view.apply_image(pixels, detector.cfg, model.device).permute(2, 0, 1)
    inputs = model.preprocess_image([{"image": resized}])
    features = heads.reduce_channels(model.backbone(inputs.tensor))
    rois = [Boxes(view.apply_boxes(torch.tensor([box], dtype=torch.float32))).to(model.device)]
    pooler, layer = heads.box_pooler, heads.box_predictor.cls_score
    (logits,) = pooler(features, rois, [layer])
    channels = slice(label * pooler.grid_size**2, (label + 1) * pooler.grid_size**2)
    score_maps = [
        torch.conv2d(level, layer.weight[channels], layer.bias[channels]) for level in features
    ]
    level = int(pooler.assign_levels(rois))
    rows, columns = (side / pooler.scales[level] for side in score_maps[level].shape[2:])
    return Vote(
        pixels,
        class_name,
        box,
        score_maps=score_maps[level][0]
        .unflatten(0, (pooler.grid_size, pooler.grid_size))
        .cpu()
        .numpy(),
        extent=(columns * width / view.shape[1], rows * height / view.shape[0]),
        bins=pooler.pool_score_maps(score_maps, rois)[0, 0].cpu().numpy(),
        probability=float(heads.box_predictor.class_loss.probabilities(logits)[0, label]),
    )


def _detect_top_box(detector: Detector, image: BgrImage, label: int) -> list[float]:
    # A threshold of 1 excludes the other classes.
    thresholds = torch.ones(len(detector.classes)).index_fill(0, torch.tensor(label), 0)
    detections = detector.detect(image, thresholds, max_detections=1, masks=False)
    if not len(detections):
        raise ConfigError(f"No '{detector.class_names[label]}' was detected. Pass --box.")
    return detections.pred_boxes.tensor[0].tolist()


def draw_score_maps(vote: Vote) -> Figure:
    """Return a figure with score map (i, j) in row i and column j, all on one color scale."""
    grid_size = len(vote.bins)
    height, width = vote.image.shape[:2]
    x1, y1, x2, y2 = vote.box
    bin_width, bin_height = (x2 - x1) / grid_size, (y2 - y1) / grid_size
    max_magnitude = max(np.percentile(np.abs(vote.score_maps), 99), np.abs(vote.bins).max())
    color_scale = {"vmin": -max_magnitude, "vmax": max_magnitude, "cmap": "RdBu_r"}
    figure = Figure(figsize=(16, 1 + 8 * min(height / width, 1.5)), layout="constrained")
    image_axes, score_map_axes, bins_axes = figure.subplots(1, 3, width_ratios=[4, 8, 3])

    image_axes.imshow(vote.image[:, :, ::-1], extent=(0, width, height, 0))
    image_axes.set_title("Image and box")
    _draw_rectangle(image_axes, x1, y1, x2 - x1, y2 - y1)

    score_map_axes.set_title(f"Score maps of {vote.class_name}", parse_math=False)
    for row, column in np.ndindex(grid_size, grid_size):
        corner = (column + 0.02) / grid_size, (grid_size - 1 - row + 0.02) / grid_size
        map_axes = score_map_axes.inset_axes((*corner, 0.96 / grid_size, 0.96 / grid_size))
        map_axes.imshow(vote.score_maps[row, column], extent=(0, *vote.extent, 0), **color_scale)
        map_axes.set(xlim=(0, width), ylim=(height, 0))
        map_axes.set_axis_off()
        _draw_rectangle(
            map_axes, x1 + column * bin_width, y1 + row * bin_height, bin_width, bin_height
        )

    figure.colorbar(bins_axes.imshow(vote.bins, **color_scale), location="bottom", label="logit")
    bins_axes.set_title(f"Bins: vote {vote.bins.mean():.2f}\nprobability {vote.probability:.2f}")
    for axes in (image_axes, score_map_axes, bins_axes):
        axes.set_axis_off()
    return figure


def _draw_rectangle(axes: Axes, left: float, top: float, width: float, height: float) -> None:
    axes.add_patch(
        Rectangle((left, top), width, height, fill=False, color=_OUTLINE_COLOR, linewidth=1)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("image")
    parser.add_argument("class_name", metavar="class")
    parser.add_argument(
        "--box",
        nargs=4,
        type=float,
        metavar=("X1", "Y1", "X2", "Y2"),
        help="default: the class's best detection",
    )
    parser.add_argument("--config", help="for a checkpoint that does not carry its own")
    parser.add_argument("--output", default="score_maps.png", help="default: %(default)s")
    args = parser.parse_args()
    vote = compute_vote(
        Detector.load(args.model, args.config), args.image, args.class_name, args.box
    )
    draw_score_maps(vote).savefig(args.output)
    print(f"Vote {vote.bins.mean():.2f}, probability {vote.probability:.2f}: see {args.output}")


if __name__ == "__main__":
    with exit_on_error():
        main()
