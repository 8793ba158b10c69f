"""Conversions between boxes and corners, in float64."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_UNIT_SQUARE = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])
# A label with an aspect ratio below this has no reliable long side.
_NEARLY_SQUARE = 1.1


def box_axes(degrees: Floats) -> Floats:
    """Return (..., 2, 2): the unit vectors along a box's width and along its height."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.stack([cos, -sin, sin, cos], -1).reshape(*degrees.shape, 2, 2)


def boxes_to_corners(boxes: ArrayLike) -> Floats:
    """Convert (N, 5) boxes to (N, 4, 2) corners, clockwise on screen."""
    values = np.asarray(boxes, np.float64)
    if values.size and values.shape[-1] != 5:
        raise ValueError(f"Boxes must be (N, 5): cx, cy, w, h, degrees. Got {values.shape}.")
    values = values.reshape(-1, 5)
    return values[:, None, :2] + (_UNIT_SQUARE * values[:, None, 2:4]) @ box_axes(values[:, 4])


def corners_to_boxes(corners: ArrayLike) -> Floats:
    """Fit the minimum-area rectangle to (N, K, 2) points given in any order; K is usually 4.

    The result is normalised: w >= h and an angle in [-90, 90), or in [-45, 45) for a square.
    """
    points = np.asarray(corners, np.float64)
    if not points.size:
        return np.zeros((0, 5))
    if points.ndim != 3 or points.shape[-1] != 2:
        raise ValueError(f"Corners must be (N, 4, 2). Got {points.shape}.")
    origin = points.mean(1)
    points = points - origin[:, None]

    # The best rectangle lies along an edge of the convex hull, which joins two of the points.
    first, second = np.triu_indices(points.shape[1], 1)
    chords = points[:, second] - points[:, first]
    # Rounding makes a right angle exactly 90°, so that it wraps predictably.
    degrees = np.degrees(np.arctan2(-chords[..., 1], chords[..., 0])).round(11)
    degrees = (degrees + 45) % 90 - 45
    axes = box_axes(degrees)
    along = axes @ points[:, None].swapaxes(-1, -2)
    low, high = along.min(-1), along.max(-1)
    best = np.arange(len(points)), (high - low).prod(-1).argmin(1)

    centres = origin + (((low + high)[best] / 2)[:, None] @ axes[best])[:, 0]
    sizes, degrees = (high - low)[best], degrees[best]
    tall = sizes[:, 1] > sizes[:, 0] * (1 + 1e-9)
    sizes = np.where(tall[:, None], sizes[:, ::-1], sizes)
    degrees = np.where(tall, degrees % 180 - 90, degrees)
    return np.column_stack([centres, sizes, degrees])


def envelopes(corners: Floats) -> Floats:
    """Return the (N, 4) envelopes of (N, 4, 2) corners: x0, y0, x1, y1."""
    a, b, c, d = corners.transpose(1, 0, 2)
    low = np.minimum(np.minimum(a, b), np.minimum(c, d))
    high = np.maximum(np.maximum(a, b), np.maximum(c, d))
    return np.concatenate([low, high], 1)


def envelopes_to_corners(bounds: ArrayLike) -> Floats:
    """Convert (N, 4) envelopes x0, y0, x1, y1 to (N, 4, 2) corners, clockwise on screen."""
    return np.asarray(bounds, np.float64).reshape(-1, 4)[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]


def upright_corners(corners: Floats, inclusive: bool = False) -> Floats:
    """Return the corners of the envelopes of (N, 4, 2) corners.

    `inclusive` makes them a pixel wider and higher, as DOTA's Task 2 does before it takes an IoU.
    """
    return envelopes_to_corners(envelopes(corners) + np.array([0, 0, inclusive, inclusive]))


def angle_error(predicted: Floats, truth: Floats) -> Floats:
    """Return the angle in degrees between the long sides of paired (N, 4, 2) corners.

    It is at most 90, and at most 45 where the truth is nearly square and so has no long side.
    """
    a, b = corners_to_boxes(predicted), corners_to_boxes(truth)
    period = np.where(b[:, 2] < _NEARLY_SQUARE * b[:, 3], 90, 180)
    return np.abs((a[:, 4] - b[:, 4] + period / 2) % period - period / 2)
