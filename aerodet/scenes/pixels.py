"""Pixels in memory, as the readers return them."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Bounds = tuple[float, float, float, float]
"""A window whose edges may lie within pixels: x0, y0, x1, y1."""

Pixels = NDArray[np.uint8]
"""Rows x columns x (red, green, blue, and any extra channels)."""


def resized(pixels: Pixels, shape: tuple[int, int], bounds: Bounds | None = None) -> Pixels:
    """Resize with the same bilinear filter as GDAL, so that an array gives what a file does."""
    if pixels.shape[:2] == shape and bounds in (None, (0, 0, *shape[::-1])):
        return pixels
    if pixels.shape[2:] > (3,):  # Pillow would take a fourth channel for alpha
        return np.dstack([resized(plane, shape, bounds) for plane in pixels.transpose(2, 0, 1)])
    return np.array(Image.fromarray(pixels).resize(shape[::-1], Image.Resampling.BILINEAR, bounds))
