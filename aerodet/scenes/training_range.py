"""Learning one value range from a training set, for the model to keep."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import shapely

from aerodet.geometry.boxes import Floats, envelopes
from aerodet.scenes.raster import Raster, sample_side, spread
from aerodet.scenes.tiles import Window
from aerodet.scenes.value_range import Sample, ValueRange, measure_levels, pool

# How many labels' pixels are read, over all rasters.
_LABELS = 256


def learn_value_range(
    images: Iterable[tuple[Path | str, Floats, shapely.Geometry | None]], bands: Sequence[int] = ()
) -> ValueRange | None:
    """Return the range for a set's 16-bit and float rasters, or None if it has none.

    Each image is a file, its labels' (N, 4, 2) corners and its labelled area (None for all of it),
    both in the file's pixels. The range spans the labelled ground and the labelled objects.
    """
    deep = []
    for image in spread(list(images), 1024):
        with Raster(image[0], bands) as raster:
            deep += [image] * raster.deep
    if not (deep := spread(deep)):
        return None
    ground, objects = [], []
    for path, corners, area in deep:
        with Raster(path, bands) as raster:
            bounds = None if area is None or area.is_empty else _window(area.bounds, raster)
            ground.append(raster.sample(sample_side(len(deep)), bounds))
            for box in spread(list(envelopes(corners)), _LABELS // len(deep)):
                objects.append(raster.sample(16, _window(box, raster)))
    return _widened(measure_levels(pool(ground)).value_range, objects)


def _window(bounds: Sequence[float], raster: Raster) -> Window:
    size = np.array([raster.width, raster.height])
    start = np.floor(bounds[:2]).clip(0, size - 1)
    end = np.ceil(bounds[2:]).clip(start + 1, size)
    return Window(*np.concatenate([start, end]).astype(int).tolist())


def _widened(value_range: ValueRange, objects: Sequence[Sample]) -> ValueRange:
    """Make room for most objects, such as warm animals on cold ground, but not for fill."""
    low, high = value_range
    shown = [values[valid] for values, valid in objects if valid.any()]
    if not shown:
        return value_range
    darkest, brightest = np.array([np.percentile(values, [5, 95]) for values in shown]).T
    low = min(low, float(np.percentile(darkest, 25, method="higher")))
    return low, max(high, float(np.percentile(brightest, 75, method="lower")))
