"""Rendering Gaussians into heatmaps, and extracting heatmap peaks."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from centernet2.ops.kernels import can_use_triton
from centernet2.ops.kernels.sparse import enumerate_window_locations
from centernet2.ops.static_shapes import PADDING_SCORE, select_topk


@dataclass(frozen=True, kw_only=True)
class Gaussians:
    """W Gaussians exp(-distance² / (2 sigma²)), in feature map coordinates.

    The feature maps are flattened in row-major order and concatenated.

    Attributes:
        centers: [W, 2], (x, y).
        peaks: [W, 2], (column, row) of the location that is set to exactly 1.
        two_sigma_squared: [W], twice the variance.
        radii: [W], the half-width of the rendered window around the peak; -1 renders nothing.
        map_starts: [W], the flat index of the first location of each Gaussian's feature map.
        map_sizes: [W, 2], (width, height) of that feature map.
        channels: [W], the heatmap channel of each Gaussian.
    """

    centers: Tensor
    peaks: Tensor
    two_sigma_squared: Tensor
    radii: Tensor
    map_starts: Tensor
    map_sizes: Tensor
    channels: Tensor

    def draw(self, num_locations: int, num_channels: int, min_value: float = 0.0) -> Tensor:
        """Render the elementwise maximum of the Gaussians.

        Args:
            num_locations: the total number of locations in all feature maps.
            num_channels: the number of heatmap channels.
            min_value: smaller values become zero.

        Returns:
            The heatmap [num_locations, num_channels].
        """
        top_left = (self.peaks - self.radii[:, None]).clamp(min=0)
        bottom_right = torch.minimum(self.peaks + self.radii[:, None], self.map_sizes - 1)
        window_sizes = (bottom_right - top_left + 1).clamp(min=0)
        heatmap = self.centers.new_zeros(num_locations * num_channels)
        if can_use_triton(self.centers):
            from centernet2.ops.kernels.triton_heatmaps import render_gaussians

            shapes = torch.column_stack([self.centers, self.two_sigma_squared]).float()
            map_columns = self.map_starts, self.map_sizes[:, 0], self.channels
            windows = torch.column_stack([top_left, window_sizes, self.peaks, *map_columns])
            render_gaussians(heatmap, shapes, windows, num_channels, min_value)
            return heatmap.view(num_locations, num_channels)
        gaussian, row, column = enumerate_window_locations(window_sizes[:, 1], window_sizes[:, 0])
        x, y = top_left[gaussian].unbind(-1)
        x, y = x + column, y + row
        center_x, center_y = self.centers[gaussian].unbind(-1)
        peak_x, peak_y = self.peaks[gaussian].unbind(-1)
        squared_distance = (x - center_x).square() + (y - center_y).square()
        values = torch.exp(squared_distance / -self.two_sigma_squared[gaussian])
        values.masked_fill_((x == peak_x) & (y == peak_y), 1)
        values.masked_fill_(values < min_value, 0)
        location = self.map_starts[gaussian] + y * self.map_sizes[:, 0][gaussian] + x
        index = self.channels[gaussian].add(location, alpha=num_channels)
        return heatmap.scatter_reduce_(0, index, values, "amax").view(num_locations, num_channels)


def keep_peaks(heatmap: Tensor) -> Tensor:
    """Return `heatmap` [N, K, H, W] with zeros wherever it is not a 3x3 local maximum."""
    return heatmap * (heatmap == F.max_pool2d(heatmap, 3, stride=1, padding=1))


def select_topk_entries(heatmap: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Select the `count` highest entries of `heatmap` [N, L, K], for L locations and K classes.

    They lie in the `count` locations with the highest maxima, so only those are ranked in full.

    Returns:
        Scores, location indices and classes, each [N, count], in descending order of score.
    """
    num_classes = heatmap.shape[2]
    maxima, locations = select_topk(heatmap.amax(2), count)
    if num_classes == 1:
        return maxima, locations, torch.zeros_like(locations)
    class_scores = heatmap.gather(1, locations[..., None].expand(-1, -1, num_classes))
    values, index = select_topk(
        class_scores.where(maxima[..., None] > PADDING_SCORE, PADDING_SCORE).flatten(1), count
    )
    return values, locations.gather(1, index // num_classes), index % num_classes
