"""Four tiles in one sample. Aerial tiles are mostly empty, and this shows more objects per step."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from aerodet.data.cutting import keep_visible
from aerodet.geometry.objects import Objects
from aerodet.scenes.raster import Pixels

PIECES = 4


def mosaic(samples: Sequence[tuple[Pixels, Objects]], rule: str) -> tuple[Pixels, Objects]:
    """Fill an image of the first sample's size with a piece of each of the four samples.

    Each piece holds one of its sample's objects, if that has any. Cut labels follow `rule`.
    """
    canvas, labels = np.zeros_like(samples[0][0]), []
    size = np.array(canvas.shape[1::-1])
    x, y = (size * np.random.uniform(0.35, 0.65, 2)).astype(int)
    quarters = product([(0, x), (x, size[0])], [(0, y), (y, size[1])])
    for (pixels, objects), ((x0, x1), (y0, y1)) in zip(samples, quarters, strict=True):
        whole = np.array(pixels.shape[1::-1])
        width, height = extent = np.minimum([x1 - x0, y1 - y0], whole)
        left, top = origin = _origin(objects, whole, extent)
        canvas[y0 : y0 + height, x0 : x0 + width] = pixels[top : top + height, left : left + width]
        shown = keep_visible(objects, [*origin, *(origin + extent)], rule)
        labels.append(shown.with_corners(shown.corners - origin + (x0, y0)))
    return canvas, Objects.concatenate(labels)


def _origin(objects: Objects, whole: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Draw the corner of a piece so that an object shows whole, or as much of it as fits."""
    low, high = np.zeros(2), whole - extent
    if len(objects):
        corners = objects.corners[np.random.randint(len(objects))]
        low, high = corners.max(0) - extent, corners.min(0)
    return (low + (high - low) * np.random.rand(2)).round().clip(0, whole - extent).astype(int)
