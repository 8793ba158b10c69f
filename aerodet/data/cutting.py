"""Cutting labelled scenes into tiles."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import areas, clip, visible_fractions
from aerodet.scenes.tiles import Window, tile_grid

RULES = ("clip", "mmrotate")

# A piece is worth learning if it is this share of its object, or this many square pixels.
_MIN_SHARE, _LARGE_PIECE = 0.2, 24**2
_MMROTATE_SHARE = 0.7


class Tile(NamedTuple):
    """A window of an image file, with its labels in the window's own pixels.

    The loader adds `partners` when the sample is to be a mosaic.
    """

    file_name: str
    window: Window
    objects: Objects
    partners: tuple["Tile", ...] = ()


def keep_visible(objects: Objects, bounds: ArrayLike, rule: str) -> Objects:
    """Return the objects that show inside `bounds`: x0, y0, x1, y1, once or per object.

    `clip` refits a cut object to its piece, at its own angle. `mmrotate` keeps the whole box if
    70% of it shows, and flags it with difficulty 2.
    """
    if rule == "mmrotate":
        shown = visible_fractions(objects.corners, bounds)
        flags = np.where(shown < 1, 2, objects.difficult).astype(np.uint8)
        return replace(objects, difficult=flags)[shown >= _MMROTATE_SHARE]
    corners, shown = clip(objects.corners, bounds)
    large = shown * areas(objects.corners) >= _LARGE_PIECE
    return objects.with_corners(corners)[(shown >= _MIN_SHARE) | large]


def cut_scene(
    file_name: str, size: Sequence[int], objects: Objects, tile: int, overlap: int, rule: str
) -> list[Tile]:
    """Return the tiles of a scene whose `size` is (width, height)."""
    width, height = size
    objects = objects[visible_fractions(objects.corners, (0, 0, width, height)) > 0]
    tiles = []
    for window in tile_grid(width, height, tile, overlap, file_name):
        if rule == "clip":
            # Where a label leaves the scene itself, it stays as its maker drew it.
            outer = np.equal(window, (0, 0, width, height))
            bounds = np.where(outer, [-1e9, -1e9, 1e9, 1e9], window)
        else:
            bounds = np.add(window[:2] * 2, (0, 0, tile, tile))  # MMRotate pads its windows
        shown = keep_visible(objects, bounds, rule)
        tiles.append(Tile(file_name, window, shown.with_corners(shown.corners - window[:2])))
    return tiles
