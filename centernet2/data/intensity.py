"""Mapping the values of 16-bit and float images to 8 bits. NaN means no data."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

IntensityRange = Sequence[float]
"""The values that become 0 and 255. If it is empty, each image gets a range of its own."""

# After the median filter, a group of up to this many extreme pixels is still an outlier.
_MAX_OUTLIER_PIXELS = 32
_MAX_OUTLIER_PIXEL_FRACTION = 0.005
_MAX_OUTLIER_IMAGE_FRACTION = 0.1
_SATURATED_VALUES = (2**15 - 1, 2**16 - 1)
# Raster tools write the extremes of float32 where there is no data.
_MAX_MAGNITUDE = 1e30


def convert_to_uint8(pixels: np.ndarray, intensity_range: IntensityRange = ()) -> NDArray[np.uint8]:
    """Map `pixels` [H, W, C] linearly from `intensity_range` to 0 to 255, clipping other values.

    8-bit pixels are returned unchanged, and NaN becomes 0.
    """
    if pixels.dtype == np.uint8:
        return pixels
    low, high = intensity_range or _infer_nominal_range(pixels)
    values = pixels.astype(np.result_type(pixels, np.float32))
    np.fmin(np.fmax(values, low, out=values), high, out=values)
    values -= low
    values *= 255 / (high - low or 1)
    return np.rint(values, out=values).astype(np.uint8)


def measure_intensity_range(pixels: np.ndarray) -> tuple[float, ...]:
    """Return the range of `pixels` [H, W, C] without outliers and fill values, or () if none."""
    if not (bounds := _measure_bounds(pixels)):
        return ()
    low, high = bounds
    # Padding, missing data and saturation are regions of one value, far from all other values.
    is_low_fill, is_high_fill = low <= 0, high in _SATURATED_VALUES
    if is_low_fill or is_high_fill:
        is_fill = (pixels == low) & is_low_fill | (pixels == high) & is_high_fill
        inner_low, inner_high = _measure_bounds(np.where(is_fill, np.nan, pixels)) or bounds
        # The margin keeps the fill distinct from the other values, since it may be background.
        if margin := (inner_high - inner_low) / 2:
            low = inner_low - margin if inner_low - low > 4 * margin else low
            high = inner_high + margin if high - inner_high > 4 * margin else high
    return low, high


def merge_intensity_ranges(ranges: Iterable[IntensityRange]) -> tuple[float, ...]:
    """Return the range that covers the non-empty `ranges` of images, except for a few outliers."""
    bounds = np.array([entry for entry in ranges if entry], float).reshape(-1, 2)
    if not len(bounds):
        return ()
    if (has_contrast := bounds[:, 0] < bounds[:, 1]).any():
        bounds = bounds[has_contrast]
    lows, highs = np.sort(bounds, axis=0).T
    count = int(_MAX_OUTLIER_IMAGE_FRACTION * len(bounds))
    low, high = _extend_to_inliers(bounds, lows[count], highs[-1 - count])
    return low, high if high > low else low + 1


def _infer_nominal_range(pixels: np.ndarray) -> tuple[float, ...]:
    """Return the smallest of 0 to 1, or 8, 10, 12, ... bits, that contains all but outliers."""
    unit = 1 if pixels.dtype.kind in "fb" else 255
    if pixels.min() >= 0 and pixels.max() <= unit:
        return 0, unit
    low, high = _measure_bounds(pixels) or (0, 0)
    if low < 0:
        return measure_intensity_range(pixels)
    bits = max(8, int(high).bit_length())
    return 0, unit if high <= unit else 2 ** (bits + bits % 2) - 1


def _measure_bounds(pixels: np.ndarray) -> tuple[float, ...]:
    """Return the extremes without hot pixels, dead lines and small groups of outliers."""
    values = np.ascontiguousarray(pixels, np.float32)
    is_valid = np.abs(values) < _MAX_MAGNITUDE
    if not len(valid_values := values[is_valid]):
        return ()
    if valid_values.size < values.size:
        values = np.where(is_valid, values, np.median(valid_values))
    filtered = cv2.medianBlur(values, 3).ravel()
    channel_count = values.size // (values.shape[0] * values.shape[1])
    count = min(
        _MAX_OUTLIER_PIXELS * channel_count, int(_MAX_OUTLIER_PIXEL_FRACTION * filtered.size)
    )
    filtered.partition([count, -1 - count])
    return _extend_to_inliers(valid_values, filtered[count], filtered[-1 - count])


def _extend_to_inliers(values: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """Extend the range to the `values` that are no farther from it than its length."""
    inliers = values[(values >= low - (high - low)) & (values <= high + (high - low))]
    return float(inliers.min(initial=low)), float(inliers.max(initial=high))
