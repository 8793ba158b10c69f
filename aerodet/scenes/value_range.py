"""Choosing the values of 16-bit or float data that become black and white.

The range must show the ground and its objects in the same way, whatever else is in the scene. So
cloud and fill (nodata that is not tagged as such) are left out, and open water is not stretched
until its noise looks like objects.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from aerodet.geometry.boxes import Floats

ValueRange = tuple[float, float]
Mask = NDArray[np.bool_]

# Fill that is brighter than the data has a value such as 9999, 32767 or 65535.
_HIGH_FILL = 9999
# A cloud covers at least this many pixels of a sample.
_CLOUD_PIXELS = 500
# This many bright pixels may be an object. Fewer are treated as sensor faults.
_OBJECT_PIXELS = 10
# Rare bright values raise the range to at most this multiple of the median, so glints stay out.
_HEADROOM = 5
# The range is extended downwards by this fraction.
_FOOTROOM = 0.12


class Sample(NamedTuple):
    """A raster at a reduced size: rows x columns x bands, and which pixels hold data."""

    values: NDArray
    valid: Mask


class Levels(NamedTuple):
    """A scene's guessed range, with its 10th percentile, median and brightest object."""

    value_range: ValueRange
    dark: float
    median: float
    peak: float

    def fit(self, value_range: ValueRange, may_be_black: bool = False) -> bool:
        """Whether a range shows the scene. One meant for other units leaves it black or white."""
        low, high = value_range
        black = not may_be_black and self.peak < min(low + (high - low) / 32, high / 6)
        white = self.dark > high and self.median > high + 3 * (high - low)
        return not (black or white)


def is_for_bytes(value_range: ValueRange) -> bool:
    """Whether a range is meant for 8-bit data too, unlike one of reflectances or temperatures."""
    low, high = value_range
    return 0 <= low < low + 1 < high <= 255 and low % 1 == high % 1 == 0


def bright_fill(values: NDArray, value_range: ValueRange) -> Mask | None:
    """Return where rows x columns x bands hold untagged fill that would show as white, if at all.

    Fill is one value, far above the range, over more pixels than a glint covers.
    """
    low, high = value_range
    top = np.fmax.reduce(values, None)
    if not top >= max(_HIGH_FILL, high + 2 * (high - low)):
        return None
    flat = cv2.erode((values == top).all(2).astype(np.uint8), np.ones((5, 5))) > 0
    return _grown(flat, 3)


def measure_levels(sample: Sample) -> Levels:
    """Return the levels of a scene's ground."""
    return _levels(sample.values[ground_only(sample).valid])


def ground_only(sample: Sample) -> Sample:
    """Mark untagged fill and cloud as nodata."""
    values, valid = sample.values.astype(np.float64), sample.valid
    for _ in range(2):  # a mosaic can have more than one fill value
        valid = _without_fill(values, valid)
    return Sample(values, _without_cloud(values, valid) if valid.any() else valid)


def pool(samples: Sequence[Sample], may_be_black: bool = False) -> Sample:
    """Join the ground of several rasters, without any whose units differ from those of most."""
    parts = [part for part in map(ground_only, samples) if part.valid.any()]
    if not parts:
        return samples[0]
    levels = [_levels(part.values[part.valid]) for part in parts]
    usual = sorted(level.value_range[::-1] for level in levels)[len(levels) // 2][::-1]
    parts = list(compress(parts, (level.fit(usual, may_be_black) for level in levels))) or parts
    width, bands = np.max([part.values.shape[1:] for part in parts], 0)
    values, valid = [], []
    for part in parts:
        margins = (0, 0), (0, width - part.valid.shape[1])
        values.append(np.pad(part.values, (*margins, (0, bands - part.values.shape[2])), "edge"))
        valid.append(np.pad(part.valid, margins))
    return Sample(np.concatenate(values), np.concatenate(valid))


def _levels(pixels: Floats) -> Levels:
    """Measure (N, bands) pixels."""
    if not pixels.size:
        return Levels((0, 1), 0, 0, 0)
    low, dark, median, high = np.percentile(pixels, [0.5, 10, 50, 99.5]).tolist()
    peak = _peak(pixels.max(1))
    # Percentiles miss objects as rare as ships at sea.
    high = max(high, min(peak, _HEADROOM * median))
    if pixels.shape[1] > 1 and _is_featureless(pixels):
        # In colour imagery zero is dark, so the level of empty water says how bright things can be.
        high = max(high, 3 * median)
    if high <= low:
        low, high = float(pixels.min()), float(pixels.max())
    # Shadows keep some tone, as they do in 8-bit imagery.
    low = max(low - _FOOTROOM * (high - low), 0 if low >= 0 else -np.inf)
    return Levels((low, high if high > low else low + 1), dark, median, peak)


def _peak(values: Floats) -> float:
    rank = len(values) - 1 - min(_OBJECT_PIXELS, len(values) // 1000)
    return float(np.partition(values, rank)[rank])


def _is_featureless(pixels: Floats) -> bool:
    """Whether nothing stands out of the noise, and the noise is small beside the brightness."""
    brightness = pixels.mean(1)
    median = np.median(brightness)
    deviations = np.abs(brightness - median)
    return bool(_peak(deviations) <= min(10 * np.median(deviations), 0.45 * median))


def _without_fill(values: Floats, valid: Mask) -> Mask:
    if not valid.any():
        return valid
    lowest, highest = values[valid].min(), values[valid].max()
    fill = (values == lowest).any(2) & (lowest <= 0)
    fill |= (values == highest).all(2) & (highest >= _HIGH_FILL)
    rest = valid & ~_grown(fill & valid, 1)  # resampling blends fill into the next pixel
    return rest if rest.any() and np.ptp(values[rest]) > 0 else valid


def _without_cloud(values: Floats, valid: Mask) -> Mask:
    """Cloud is large, smooth, the brightest thing in the scene, and far above all the rest."""
    ground, level, top = np.percentile(values[valid].mean(1), [25, 99.5, 99.98])
    if level <= ground or top - level > 0.5 * (level - ground):
        return valid
    # Brightness from 0 on dark ground to 1 in the supposed cloud.
    height = np.zeros(valid.shape, np.float32)
    height[valid] = ((values[valid].mean(1) - ground) / (level - ground)).clip(-2, 2)
    smooth = cv2.blur(np.abs(height - cv2.blur(height, (5, 5))), (3, 3)) < 0.07
    # Thin cloud around it goes with it.
    _, regions = cv2.connectedComponents((smooth & (height > 0.3)).astype(np.uint8))
    cloud = np.isin(regions, np.unique(regions[smooth & (height > 0.6)]))
    rest = valid & ~_grown(cloud, 8)
    if cloud.sum() < _CLOUD_PIXELS or not rest.any() or _is_featureless(values[rest]):
        return valid  # it may be the only land in a sea, or the objects themselves
    median, high = np.percentile(values[rest].mean(1), [50, 99.7])
    if level - ground < 1.5 * (max(high, 2 * median) - ground):
        return valid
    return rest & ~_grown(height > 0.6, 2)


def _grown(mask: Mask, pixels: int) -> Mask:
    return np.asarray(cv2.dilate(mask.astype(np.uint8), np.ones((2 * pixels + 1,) * 2)), bool)
