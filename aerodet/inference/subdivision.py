"""Looking again, in parts, at a tile that has more objects than the model has queries."""

import numpy as np
from numpy.typing import NDArray

from aerodet.geometry.boxes import Floats, envelopes
from aerodet.scenes.tiles import Window, tile_grid

# Four rounds make room for 40 times the objects.
MAX_ROUNDS = 4
# Some queries always go to duplicates and clutter, so a tile is full well before all are confident.
_FULL_SHARE = 0.5
# Crowding also lowers the scores. Then few queries are confident, but hardly any is idle.
_SOME_SHARE, _BUSY_SHARE = 0.25, 0.7


def is_crowded(scores: NDArray, thresholds: NDArray, capacity: int) -> bool:
    """Whether a tile may have more objects than the model has reported."""
    confident, busy = ((scores > thresholds * part).sum() / capacity for part in (1, 0.5))
    return bool(confident >= _FULL_SHARE or (confident >= _SOME_SHARE and busy >= _BUSY_SHARE))


def extents(corners: Floats) -> Floats:
    """Return the longer side of each box's envelope."""
    bounds = envelopes(corners)
    return (bounds[:, 2:] - bounds[:, :2]).max(1)


def subdivide(width: int, height: int, extent: float) -> tuple[list[Window], int]:
    """Return a tile's parts, each 5/8 of its longer side, and their overlap.

    There are 2 x 2, or 3 x 3 if objects of the given extent need more overlap to show whole in
    one of them. There are none if even that is too little.
    """
    side = max(width, height)
    size = -(-side * 5 // 8)
    for steps, room in (1, 0.75), (2, ROOM):
        overlap = size - max(1, -(-(side - size) // steps))
        if extent <= room * overlap:
            return tile_grid(width, height, size, overlap), overlap
    return [], 0
ROOM=1
