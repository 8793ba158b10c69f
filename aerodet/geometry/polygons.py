"""Exact areas and overlaps of quadrilaterals, convex or not, in float64."""

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from aerodet.geometry.boxes import (
    Floats,
    Indices,
    box_axes,
    envelopes,
    envelopes_to_corners,
)
from aerodet.geometry.fronts import front_boxes

_NEXT = [1, 2, 3, 0]
# Pairs per pass: few enough that the temporary arrays stay in the cache.
_CHUNK = 2048
# Larger than any coordinate in pixels or in metres.
_MAX_COORDINATE = 1e8
# Up to this many pairs, comparing them all costs less than building a tree.
_ALL_PAIRS = 1 << 18
# A side this close to a bound, in pixels, lies on it.
_TOLERANCE = 1e-9


def _cross(a: Floats, b: Floats) -> Floats:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _signed_areas(corners: Floats) -> Floats:
    return _cross(corners[:, 2] - corners[:, 0], corners[:, 3] - corners[:, 1]) / 2


def areas(corners: Floats) -> Floats:
    """Return the areas of (N, 4, 2) corners."""
    return np.abs(_signed_areas(corners))


def untangle(corners: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Reorder the vertices of quadrilaterals whose sides cross. Also return which ones did."""
    sides = corners[:, _NEXT] - corners
    turns = np.sign(_cross(sides, sides[:, _NEXT]))
    # A convex outline turns one way four times, a concave one three times, a bow tie twice.
    crossed = ((turns > 0).sum(1) == 2) & ((turns < 0).sum(1) == 2)
    if not crossed.any():
        return corners, crossed
    offsets = corners - corners.mean(1, keepdims=True)
    order = np.arctan2(offsets[..., 1], offsets[..., 0]).argsort(1)
    around = np.take_along_axis(corners, order[..., None], 1)
    return np.where(crossed[:, None, None], around, corners), crossed


def _signed_intersections(a: Floats, b: Floats) -> Floats:
    """Sum, over all pairs of one side of `a` and one of `b`, the area between the two sides.

    A polygon is the signed sum of the regions under its sides. Two such regions share the area
    under min(f, g) = (f + g - |f - g|) / 2, and the terms f + g cancel around a closed outline.
    No step asks whether two sides cross or coincide, so there is no degenerate case to get wrong.
    """
    origin = a[:, :1]
    ax, ay = np.ascontiguousarray((a - origin).T)[:, :, None]  # each (4, 1, N)
    bx, by = np.ascontiguousarray((b - origin).T)[:, None]  # each (1, 4, N)
    ax1, ay1, bx1, by1 = ax[_NEXT], ay[_NEXT], bx[:, _NEXT], by[:, _NEXT]
    left = np.maximum(np.minimum(ax, ax1), np.minimum(bx, bx1))
    right = np.minimum(np.maximum(ax, ax1), np.maximum(bx, bx1))
    a_slope = (ay1 - ay) / np.where(ax1 == ax, 1, ax1 - ax)
    b_slope = (by1 - by) / np.where(bx1 == bx, 1, bx1 - bx)
    gap0, gap1 = ((ay + a_slope * (x - ax)) - (by + b_slope * (x - bx)) for x in (left, right))
    span = np.abs(gap0) + np.abs(gap1)
    mean_gap = span / 2 + np.minimum(gap0 * gap1, 0) / np.maximum(span, 1e-300)
    signs = np.sign(ax1 - ax) * np.sign(bx1 - bx)
    return -(signs * np.maximum(right - left, 0) * mean_gap).sum((0, 1)) / 2


def intersection_areas(a: Floats, b: Floats) -> Floats:
    """Return the intersection area of each pair a[i], b[i] of (N, 4, 2) corners."""
    shared = np.empty(len(a))
    for start in range(0, len(a), _CHUNK):
        part = slice(start, start + _CHUNK)
        shared[part] = np.abs(_signed_intersections(a[part], b[part]))
    smaller = np.minimum(areas(a), areas(b))
    # Rounding must not make separate polygons overlap.
    return np.where(shared > 1e-11 * smaller, np.minimum(shared, smaller), 0)


def polygon_iou(a: Floats, b: Floats) -> Floats:
    """Return the IoU of each pair a[i], b[i] of (N, 4, 2) corners."""
    shared = intersection_areas(a, b)
    return shared / np.maximum(areas(a) + areas(b) - shared, 1e-300)


def touching_pairs(
    a: Floats, b: Floats, groups: tuple[NDArray, NDArray] | None = None
) -> tuple[Indices, Indices]:
    """Find the pairs (i, j) for which the envelopes of a[i] and b[j] touch or overlap.

    `groups` gives each polygon of `a` and of `b` a value, such as its class; only polygons with
    equal values are paired. The pairs come sorted by i.
    """
    if not len(a) or not len(b):
        return np.zeros(0, np.intp), np.zeros(0, np.intp)
    if len(a) * len(b) <= _ALL_PAIRS:
        (ax0, ay0, ax1, ay1), (bx0, by0, bx1, by1) = envelopes(a).T[..., None], envelopes(b).T
        meet = (ax0 <= bx1) & (bx0 <= ax1) & (ay0 <= by1) & (by0 <= ay1)
        i, j = np.divmod(np.flatnonzero(meet), len(b))
        same = slice(None) if groups is None else groups[0][i] == groups[1][j]
        return i[same], j[same]
    # An envelope's diagonal has the same bounds and is the cheapest geometry to build.
    diagonals = envelopes(np.concatenate([a, b])).reshape(-1, 2, 2)
    if groups is not None:
        codes = np.unique(np.concatenate(groups), return_inverse=True)[1]
        # Each group gets a cell of its own on a grid, so that one tree serves them all.
        cells = np.column_stack(np.divmod(codes, int(codes.max() ** 0.5) + 1))
        # Clipping keeps one extreme coordinate from using up the precision of all the others.
        diagonals = (
            diagonals.clip(-_MAX_COORDINATE, _MAX_COORDINATE) + cells[:, None] * 4 * _MAX_COORDINATE
        )
    lines = shapely.linestrings(diagonals)
    i, j = shapely.STRtree(lines[len(a) :]).query(lines[: len(a)])
    return i, j


def overlapping_pairs(
    a: Floats, b: Floats, groups: tuple[NDArray, NDArray] | None = None
) -> tuple[Indices, Indices, Floats]:
    """Return i, j and the IoU for all pairs a[i], b[j] that overlap, within their `groups`."""
    i, j = touching_pairs(a, b, groups)
    overlap = polygon_iou(a[i], b[j])
    return i[overlap > 0], j[overlap > 0], overlap[overlap > 0]


def visible_fractions(corners: Floats, bounds: ArrayLike) -> Floats:
    """Return each polygon's fraction of area inside `bounds`: x0, y0, x1, y1, once or per row."""
    limits, extent = np.broadcast_arrays(np.asarray(bounds, np.float64), envelopes(corners))
    inner = np.hstack(
        [np.maximum(limits[:, :2], extent[:, :2]), np.minimum(limits[:, 2:], extent[:, 2:])]
    )
    whole = (inner == extent).all(1)
    cut = ~whole & (inner[:, 2:] > inner[:, :2]).all(1)
    fractions = whole.astype(np.float64)
    if cut.any():
        shared = intersection_areas(corners[cut], envelopes_to_corners(inner[cut]))
        fractions[cut] = shared / np.maximum(areas(corners[cut]), 1e-300)
    return fractions


def clip(corners: Floats, bounds: ArrayLike) -> tuple[Floats, Floats]:
    """Cut polygons to `bounds` and fit a rectangle, at the polygon's own angle, to what is left.

    Return the new corners and the visible fractions. A polygon that lies wholly inside or wholly
    outside keeps its corners. A piece's first side faces the same way as its polygon's.
    """
    fractions = visible_fractions(corners, bounds)
    cut = np.flatnonzero((fractions > 0) & (fractions < 1))
    result = corners.copy()
    if len(cut):
        limits = np.broadcast_to(np.asarray(bounds, np.float64), (len(corners), 4))[cut]
        points, valid = _vertices_within(corners[cut], limits)
        axes = box_axes(front_boxes(corners[cut])[:, 4])
        along = axes @ points.swapaxes(1, 2)
        low = along.min(2, where=valid[:, None], initial=np.inf)
        high = along.max(2, where=valid[:, None], initial=-np.inf)
        left = valid.any(1)
        result[cut[left]] = envelopes_to_corners(np.hstack([low, high])[left]) @ axes[left]
    return result, fractions


def _vertices_within(corners: Floats, bounds: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Return 12 candidate vertices of each clipped polygon, and a mask of the real ones.

    They are the ends of what is left of each side, and the bounds' corners inside the polygon.
    """
    sides, low, high = corners[:, _NEXT] - corners, bounds[:, None, :2], bounds[:, None, 2:]
    # How far along each side it crosses each bound. A side parallel to one never does.
    steps = np.where(np.abs(sides) < 1e-100, 1e-100, sides)
    first, second = (low - _TOLERANCE - corners) / steps, (high + _TOLERANCE - corners) / steps
    enter = np.minimum(first, second).max(2).clip(0, 2)
    leave = np.maximum(first, second).min(2).clip(-1, 1)
    ends = [(corners + share[..., None] * sides).clip(low, high) for share in (enter, leave)]

    frame = envelopes_to_corners(bounds)
    offsets = frame[:, :, None] - corners[:, None]
    below = offsets[..., 1] >= 0
    # A point is inside if a ray from it to the right crosses an odd number of sides.
    crosses = (below != below[..., _NEXT]) & ((_cross(sides[:, None], offsets) > 0) == below)
    valid = [enter <= leave, enter <= leave, crosses.sum(2) % 2 == 1]
    return np.concatenate([*ends, frame], 1), np.concatenate(valid, 1)
