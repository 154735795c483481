"""Rendering Gaussians into heatmaps, with one program per Gaussian and no host-device sync."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def render_gaussians(
    heatmap: Tensor, shapes: Tensor, windows: Tensor, num_channels: int, min_value: float
) -> None:
    """Raise `heatmap` in place to the values of W Gaussians. Coordinates are the map's.

    Args:
        heatmap: non-negative float32 [locations * num_channels].
        shapes: float32 [W, 3]: center x, center y, and twice the variance.
        windows: int64 [W, 9]: left, top, width and height of the window to render; x and y of the
            location that gets exactly 1; the map's start index and width; and the channel.
        min_value: smaller values are not rendered.
    """
    with torch.cuda.device_of(heatmap):
        _render_kernel[(len(shapes),)](heatmap, shapes, windows, num_channels, min_value, BLOCK=256)


@triton.jit(do_not_specialize=["num_channels"])
def _render_kernel(
    heatmap: tl.tensor,
    shapes: tl.tensor,
    windows: tl.tensor,
    num_channels: tl.tensor,
    min_value: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    shape, window = shapes + 3 * tl.program_id(0), windows + 9 * tl.program_id(0)
    center_x, center_y, two_sigma_squared = tl.load(shape), tl.load(shape + 1), tl.load(shape + 2)
    left, top = tl.load(window), tl.load(window + 1)
    width, height = tl.load(window + 2).to(tl.int32), tl.load(window + 3).to(tl.int32)
    peak_x, peak_y = tl.load(window + 4), tl.load(window + 5)
    map_start, map_width, channel = tl.load(window + 6), tl.load(window + 7), tl.load(window + 8)
    for start in range(0, width * height, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        x, y = left + offsets % width, top + offsets // width
        dx, dy = x - center_x, y - center_y
        values = tl.exp(-(dx * dx + dy * dy) / two_sigma_squared)
        values = tl.where((x == peak_x) & (y == peak_y), 1.0, values)
        pointers = heatmap + (map_start + y * map_width + x) * num_channels + channel
        mask = (offsets < width * height) & (values >= min_value)
        tl.atomic_max(pointers, values, mask=mask, sem="relaxed")
