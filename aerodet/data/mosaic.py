"""Mosaic augmentation: pieces of several tiles in one sample.

Aerial tiles are mostly empty. A mosaic of the parts with objects teaches more for the same pixels.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise, product

import numpy as np

from aerodet.data.cutting import Tile, keep_visible
from aerodet.geometry.boxes import Floats
from aerodet.geometry.objects import Objects
from aerodet.scenes.raster import Pixels

# A side is cut into two or three parts, of about this many pixels where it can be.
_PART, _MAX_PARTS = 200, 3
MAX_PIECES = _MAX_PARTS**2


def partner_chances(tiles: Sequence[Tile]) -> Floats:
    """Return each tile's sampling probability, which rises with more objects and rarer classes."""
    counts = Counter(name for tile in tiles for name in tile.objects.classes.tolist())
    weights = np.sqrt([sum(1 / counts[n] for n in t.objects.classes.tolist()) for t in tiles])
    return weights / weights.sum() if counts else np.full(len(tiles), 1 / len(tiles))


def mosaic(samples: Iterator[tuple[Pixels, Objects]], rule: str) -> tuple[Pixels, Objects]:
    """Fill an image of the first sample's size with a piece of each of as many samples as it takes.

    Each piece holds one of its sample's objects, if that has any. Cut labels follow `rule`.
    """
    first = next(samples)
    canvas, labels = np.zeros_like(first[0]), []
    cells = list(product(_parts(canvas.shape[1]), _parts(canvas.shape[0])))
    for number, cell in enumerate(np.random.permutation(cells)):
        (x0, x1), (y0, y1) = cell
        pixels, objects = next(samples) if number else first
        whole = np.array(pixels.shape[1::-1])
        width, height = extent = np.minimum([x1 - x0, y1 - y0], whole)
        left, top = origin = _origin(objects, whole, extent)
        canvas[y0 : y0 + height, x0 : x0 + width] = pixels[top : top + height, left : left + width]
        if extent.all():
            shown = keep_visible(objects, [*origin, *(origin + extent)], rule)
            labels.append(shown.with_corners(shown.corners - origin + (x0, y0)))
    return canvas, Objects.concatenate(labels)


def _parts(side: int) -> list[tuple[int, int]]:
    count = min(max(2, round(side / _PART)), _MAX_PARTS)
    cuts = (np.arange(1, count) + np.random.uniform(-0.3, 0.3, count - 1)) * side / count
    return list(pairwise([0, *cuts.astype(int).tolist(), side]))


def _origin(objects: Objects, whole: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Pick a random corner for a piece, so that an object shows whole, or as much of it as fits."""
    low, high = np.zeros(2), whole - extent
    if len(objects):
        corners = objects.corners[np.random.randint(len(objects))]
        low, high = corners.max(0) - extent, corners.min(0)
    return (low + (high - low) * np.random.rand(2)).round().clip(0, whole - extent).astype(int)
