"""Splitting a tile that has more objects than the model has queries into smaller parts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aerodet.geometry.boxes import Floats, envelopes
from aerodet.geometry.nms import polygon_nms
from aerodet.geometry.polygons import areas
from aerodet.scenes.tiles import Window

# Each round's parts have 5/8 of the previous side, so four rounds allow 40 times the objects.
_STEP, _MAX_ROUNDS = 5 / 8, 4
# Parts overlap by a third more than their objects' size, within these shares of their side.
_MIN_OVERLAP, _MAX_OVERLAP = 0.25, 0.7
# Some queries always go to clutter, and crowding lowers the scores. So a tile may be full when only
# some are confident, if most are busy: they score at least half the threshold.
_SOME_SHARE, _BUSY_SHARE = 0.25, 0.6
# Spare queries give duplicates. Boxes that overlap by more than this IoU count as one.
_SAME_OBJECT = 0.3
# With this share of the queries confident, objects are missed even if neighbours' boxes overlap.
_FULL_SHARE, _SAME_BOX = 0.9, 0.6


class Crowd(NamedTuple):
    """The confident boxes of a view that may have more objects, and whether it surely has."""

    corners: Floats
    full: bool


def is_busy(relative_scores: Floats, capacity: int) -> bool:
    """Whether many queries are in use. The scores are divided by their thresholds."""
    confident, busy = ((relative_scores > limit).sum() / capacity for limit in (1, 0.5))
    return bool(confident >= _SOME_SHARE and busy >= _BUSY_SHARE)


def find_crowd(
    corners: Floats, relative_scores: Floats, view: Window, capacity: int
) -> Crowd | None:
    """Return a view's confident boxes, if it may have more objects than the model has reported.

    Needless subdivision costs time and adds false positives, so duplicates must not count.
    """
    confident = corners[relative_scores > 1]
    if (
        len(polygon_nms(confident, relative_scores[relative_scores > 1], _SAME_BOX))
        >= _FULL_SHARE * capacity
    ):
        return Crowd(confident, True)
    if not is_busy(relative_scores[polygon_nms(corners, relative_scores, _SAME_OBJECT)], capacity):
        return None
    has_room = np.median(areas(confident)) * capacity < view.width * view.height
    return Crowd(confident, False) if has_room else None


def extents(corners: Floats) -> Floats:
    """Return the longer side of each box's envelope."""
    bounds = envelopes(corners)
    return (bounds[:, 2:] - bounds[:, :2]).max(1)


def subdivide(
    tile: Window,
    crowded: Sequence[Window],
    extent: float,
    round_number: int,
    full: bool,
    side: float,
) -> tuple[list[Window], int]:
    """Return smaller parts of a tile that cover its `crowded` windows, and the parts' overlap.

    All parts of a round lie on one grid, so no area is predicted more often than needed. There
    are none after the last round, or if objects of the given extent would not fit in them.
    But if a window is `full`, joining cut objects is better than missing them. The parts of a
    tile that is larger than `side` are as small as those of a tile of that side.
    """
    side = min(side, max(tile.width, tile.height))
    size = int(np.ceil(side * _STEP**round_number))
    wanted = max(extent * 4 / 3, _MIN_OVERLAP * size)
    if full and wanted > _MAX_OVERLAP * size:
        wanted = size / 2
    if round_number > _MAX_ROUNDS or wanted > _MAX_OVERLAP * size or not 1 < size < side:
        return [], 0
    (xs, x_cores), (ys, y_cores) = (_axis(*ends, size, wanted) for ends in (tile[::2], tile[1::2]))
    needed = np.zeros((len(ys), len(xs)), bool)
    for x0, y0, x1, y1 in crowded:
        columns = (x_cores[:-1] < x1) & (x_cores[1:] > x0)
        needed |= columns & ((y_cores[:-1] < y1) & (y_cores[1:] > y0))[:, None]
    parts = [
        Window(xs[i], ys[j], min(xs[i] + size, tile.x1), min(ys[j] + size, tile.y1))
        for j, i in np.argwhere(needed)
    ]
    return parts, size - int(np.concatenate([np.diff(xs), np.diff(ys)]).max())


def belongs_to_neighbour(
    corners: Floats, part: Window, tile: Window, overlap: int
) -> NDArray[np.bool_]:
    """Say which of a part's boxes are centred near a seam and lie wholly in the next part.

    Each repeated detection of an object can be wrong, most often where it is cut or nearly cut.
    """
    bounds, size = envelopes(corners), np.array([part.width, part.height])
    near = np.hstack([bounds[:, :2], size - bounds[:, 2:]])
    far = np.hstack([bounds[:, 2:], size - bounds[:, :2]])
    return (np.not_equal(part, tile) & (near + far < overlap / 2)).any(1)


def _axis(start: int, end: int, size: int, overlap: float) -> tuple[list[int], Floats]:
    """Return where evenly spread parts start, and the middles of their overlaps, with both ends."""
    last = max(start, end - size)
    starts = np.linspace(start, last, int(np.ceil((last - start) / (size - overlap))) + 1).round()
    return starts.astype(int).tolist(), np.r_[start, (starts[1:] + starts[:-1] + size) / 2, end]
