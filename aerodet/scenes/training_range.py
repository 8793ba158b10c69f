"""Learning the bands' value ranges from a training set, for the model to keep."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import shapely

from aerodet.geometry.boxes import Floats, envelopes
from aerodet.scenes.bands import Ranges, joined
from aerodet.scenes.raster import Raster, sample_side, spread
from aerodet.scenes.tiles import Window
from aerodet.scenes.value_range import Sample, ValueRange, measure_levels, pool

# How many labels' pixels are read, over all rasters.
_LABELS = 256
# Three bands share a range only if each spans this fraction of it.
_LEAST_SPAN = 1 / 4

Image = tuple[Path | str, Floats, shapely.Geometry | None]


def learn_value_range(images: Iterable[Image], bands: Sequence[int] = ()) -> Ranges | None:
    """Return the ranges for a set's 16-bit and float rasters, or None if it has none.

    Each image is a file, its labels' (N, 4, 2) corners and its labelled area (None for all of it),
    both in the file's pixels. A range spans the labelled ground and the labelled objects.
    """
    deep = []
    for number, image in enumerate(spread(list(images), 1024)):
        with Raster(image[0], bands) as raster:
            deep += [image] * raster.deep
            if not number:
                raster.check_alpha()
    if not (deep := spread(deep)):
        return None
    # By each group's first position in `bands`, and its size.
    ground: dict[tuple[int, int], list[Sample]] = defaultdict(list)
    objects: dict[tuple[int, int], list[Sample]] = defaultdict(list)
    for path, corners, area in deep:
        with Raster(path, bands) as raster:
            bounds = None if area is None or area.is_empty else _window(area.bounds, raster)
            boxes, start = spread(list(envelopes(corners)), _LABELS // len(deep)), 0
            for part in raster.parts:
                group = start, len(part.bands) if bands else 1
                start += len(part.bands)
                if part.deep:
                    ground[group].append(part.sample(sample_side(len(deep)), bounds))
                    objects[group] += [part.sample(16, _window(box, raster)) for box in boxes]
    ranges: list[ValueRange | None] = [None] * max(1, len(bands))
    for group in ground:
        start, size = group
        ranges[start : start + size] = _ranges(ground[group], objects[group], size, start > 0)
    return ranges[0] if len(set(ranges)) == 1 else joined([(1, pair) for pair in ranges])


def _ranges(
    ground: Sequence[Sample], objects: Sequence[Sample], size: int, may_be_black: bool
) -> list[ValueRange]:
    """Return a range for each band of a group: shared for colours, separate for other units."""

    def learnt(bands: slice) -> ValueRange:
        flat, shown = ([Sample(v[..., bands], m) for v, m in group] for group in (ground, objects))
        return _widened(measure_levels(pool(flat, may_be_black)).value_range, shown)

    shared = learnt(slice(None))
    separate = [learnt(slice(n, n + 1)) for n in range(size)] if size > 1 else [shared]
    return [shared] * size if np.diff(separate).min() >= _LEAST_SPAN * np.ptp(shared) else separate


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
