"""From outlines to boxes: the minimum-area rectangle, or a horizontal box for a round shape."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from aerodet.geometry.boxes import Floats, envelopes, envelopes_to_corners

Flags = NDArray[np.bool_]

# A shape's *gain* is the area of its box when rotated by 45° from the best angle, divided by the
# minimum area: 1 for a circle, 1.25 for an ellipse of 2:1, and at least 2 for a rectangle.
_CIRCLE_GAIN, _ROUND_GAIN, _ORIENTED_GAIN = 1.15, 1.35, 1.6
_ROUND_ASPECT = 1.6
# A class with more clearly oriented shapes than this is a mixture, such as tanks and ships.
_MOST_ORIENTED = 0.2
# The slope of a side that counts as parallel to an axis, about half a degree.
_AXIS_SLOPE = 0.01


class Outlines(NamedTuple):
    """Measurements of N shapes, kept until all the shapes of their class have been read."""

    bounds: Floats
    """(N, 4): x0, y0, x1, y1."""
    gain: Floats
    """NaN for a horizontal box, which says nothing about its object's shape."""
    aspect: Floats

    def take(self, rows: Flags) -> "Outlines":
        return Outlines(*(column[rows] for column in self))


def is_quadrilateral(shape: Sequence[float]) -> bool:
    """Whether x1 y1 x2 y2 ... are four corners, with or without the first again at the end."""
    return len(shape) == 8 or (len(shape) == 10 and list(shape[:2]) == list(shape[8:]))


def fit(
    shapes: Sequence[Sequence[float]], squaring: Floats | None = None
) -> tuple[Floats, Outlines | None]:
    """Return (N, 4, 2) corners for shapes given as x1 y1 x2 y2 ..., and their `Outlines`.

    Four corners stay as they are, and if all shapes have four there are no `Outlines`. Any other
    shape gets its minimum-area rectangle, on the ground if `squaring` gives the matrix that makes
    the pixels square there.
    """
    shapes = [s[:8] if len(s) == 10 and is_quadrilateral(s) else s for s in shapes]
    other = np.array([len(shape) != 8 for shape in shapes], bool)
    corners = np.array([s if len(s) == 8 else [0] * 8 for s in shapes], float).reshape(-1, 4, 2)
    if not other.any():
        return corners, None
    polygons = [shape for shape in shapes if len(shape) != 8]
    counts = np.array([len(polygon) // 2 for polygon in polygons])
    points, owners = np.concatenate(polygons).reshape(-1, 2), np.arange(len(counts)).repeat(counts)
    bounds, gain, aspect = of_boxes(corners)
    bounds[other] = shapely.bounds(shapely.linestrings(points, indices=owners))
    squaring = np.eye(2) if squaring is None else squaring
    points = points @ squaring.T
    fitted = rectangles(shapely.linestrings(points, indices=owners))
    corners[other] = fitted @ np.linalg.inv(squaring).T

    sides = np.diff(fitted[:, :3], axis=1) @ [1, 1j]
    rotated = (points @ [1, 1j]) * np.exp(1j * (np.pi / 4 - np.angle(sides[owners, 0])))
    xy, starts = np.column_stack([rotated.real, rotated.imag]), counts.cumsum() - counts
    extent = np.maximum.reduceat(xy, starts) - np.minimum.reduceat(xy, starts)
    lengths = np.abs(sides).clip(1e-9)
    gain[other], aspect[other] = extent.prod(1) / lengths.prod(1), lengths.max(1) / lengths.min(1)
    return corners, Outlines(bounds, gain, aspect)


def rectangles(shapes: NDArray[np.object_]) -> Floats:
    """Return the (N, 4, 2) corners of Shapely shapes' minimum-area rectangles."""
    # GEOS, because `corners_to_boxes` takes cubic time in the number of vertices.
    boxes = shapely.oriented_envelope(shapes)
    counts, points = shapely.get_num_coordinates(boxes), shapely.get_coordinates(boxes)
    # A shape without area has become a line or a point, whose ends are repeated.
    return points[(counts.cumsum() - counts)[:, None] + np.arange(4) % counts[:, None]]


def of_boxes(corners: Floats) -> Outlines:
    """Return the `Outlines` of labels that were drawn with four corners."""
    gain = np.where(are_upright(corners), np.nan, 2.0)
    return Outlines(envelopes(corners), gain, np.ones(len(corners)))


def are_round(outlines: Outlines, classes: NDArray[np.str_]) -> Flags:
    """Return which shapes get a horizontal box: all of a round class, and circles in any class."""
    _, owners = np.unique(classes, return_inverse=True)
    gain, compact = outlines.gain, outlines.aspect < _ROUND_ASPECT
    voters = np.bincount(owners, ~np.isnan(gain))
    mostly_round = np.bincount(owners, compact & (gain < _ROUND_GAIN)) > voters / 2
    unmixed = np.bincount(owners, gain > _ORIENTED_GAIN) <= _MOST_ORIENTED * voters
    whole_class = (mostly_round & unmixed)[owners] & ~np.isnan(gain)
    return whole_class | (compact & (gain < _CIRCLE_GAIN))


def are_upright(corners: Floats) -> Flags:
    """Return which of (N, 4, 2) corners have every side along an axis."""
    sides = np.abs(corners - np.roll(corners, 1, 1))
    return (sides.min(2) <= _AXIS_SLOPE * sides.max(2)).all(1)


def straightened(corners: Floats) -> Floats:
    """Return horizontal boxes around the ellipses that fit into (N, 4, 2) rectangles.

    Unlike its envelope, this does not enlarge a box that was rotated a little.
    """
    half = np.hypot(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 1]) / 2
    centres = corners.mean(1)
    return envelopes_to_corners(np.hstack([centres - half, centres + half]))
