"""Cutting labelled scenes into tiles."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike

from aerodet.geometry.boxes import envelopes_to_corners
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import areas, clip, touching_pairs, visible_fractions
from aerodet.geometry.regions import centred_in
from aerodet.scenes.tiles import Window, tile_grid

RULES = ("clip", "mmrotate")

# A piece is worth learning if it is this fraction of its object, or this many square pixels.
_MIN_VISIBLE, _LARGE_PIECE = 0.2, 24**2
_MMROTATE_VISIBLE = 0.7


class Tile(NamedTuple):
    """A window of an image file, with its labels in the window's pixels.

    The loader adds `partners` when the sample is to be a mosaic. If only a part of the window may
    be trained on, `area` is that part, in the same pixels.
    """

    file_name: str
    window: Window
    objects: Objects
    partners: tuple["Tile", ...] = ()
    area: shapely.Geometry | None = None


def keep_visible(objects: Objects, bounds: ArrayLike, rule: str) -> Objects:
    """Return the objects that show inside `bounds`: x0, y0, x1, y1, once or per object.

    `clip` refits a cut object to its piece, at the same angle. `mmrotate` keeps the whole box if
    70% of it shows, and flags it with difficulty 2.
    """
    if rule == "mmrotate":
        shown = visible_fractions(objects.corners, bounds)
        flags = np.where(shown < 1, 2, objects.difficult).astype(np.uint8)
        return replace(objects, difficult=flags)[shown >= _MMROTATE_VISIBLE]
    corners, shown = clip(objects.corners, bounds)
    large = shown * areas(objects.corners) >= _LARGE_PIECE
    return objects.with_corners(corners)[(shown >= _MIN_VISIBLE) | large]


def cut_scene(
    file_name: str,
    size: Sequence[int],
    objects: Objects,
    tile: int,
    overlap: int,
    rule: str,
    area: shapely.Geometry | None = None,
) -> list[Tile]:
    """Return the tiles of a scene whose `size` is (width, height), or those of an area in it."""
    width, height = size
    objects = objects[visible_fractions(objects.corners, (0, 0, width, height)) > 0]
    if area is None:
        windows = tile_grid(width, height, tile, overlap, file_name)
    else:
        # An object on the area's border is shown whole or not at all, as its centre decides.
        inside, outlines = centred_in(objects.corners, area), shapely.polygons(objects.corners)
        crossing = shapely.intersects(area, outlines) & ~shapely.contains(area, outlines)
        area = area.union(shapely.union_all(outlines[crossing & inside]))
        area = area.difference(shapely.union_all(outlines[crossing & ~inside]))
        parts = shapely.STRtree(shapely.get_parts(area.buffer(0)))
        objects, windows = objects[inside], _windows_over(parts, size, tile, overlap)
    if not windows:
        return []
    # MMRotate pads its windows.
    frames = np.array(windows, float)
    frames[:, 2:] = frames[:, :2] + tile if rule == "mmrotate" else frames[:, 2:]
    owners, rows = touching_pairs(envelopes_to_corners(frames), objects.corners)
    order = np.lexsort((rows, owners))
    nearby = np.split(rows[order], np.searchsorted(owners[order], np.arange(1, len(windows))))
    if rule == "clip":
        # Where a label leaves the scene itself, it is not clipped.
        frames = np.where(frames == (0, 0, width, height), [-1e9, -1e9, 1e9, 1e9], frames)
    tiles = []
    for window, frame, near in zip(windows, frames, nearby, strict=True):
        shown = keep_visible(objects[near], frame, rule) if len(near) else objects[near]
        shown = shown.with_corners(shown.corners - window[:2])
        tiles.append(
            Tile(file_name, window, shown, area=None if area is None else _part_in(parts, window))
        )
    return tiles


def _windows_over(
    parts: shapely.STRtree, size: Sequence[int], tile: int, overlap: int
) -> list[Window]:
    """Lay a grid over each group of an area's parts, and keep the windows that touch the area."""
    grown = shapely.buffer(shapely.envelope(parts.geometries), tile / 4, join_style="mitre")
    windows = []
    for group in shapely.get_parts(shapely.union_all(grown)):
        bounds = shapely.total_bounds(parts.geometries[parts.query(group, "intersects")])
        x0, y0 = np.floor(bounds[:2]).clip(0).astype(int).tolist()
        x1, y1 = np.ceil(bounds[2:]).clip(max=size).astype(int).tolist()
        if x1 > x0 and y1 > y0:
            grid = np.add(tile_grid(x1 - x0, y1 - y0, tile, overlap), (x0, y0, x0, y0))
            touching = np.unique(parts.query(shapely.box(*grid.T), "intersects")[0])
            windows += [Window(*edges) for edges in grid[touching].tolist()]
    return windows


def _part_in(parts: shapely.STRtree, window: Window) -> shapely.Geometry | None:
    """Return an area in a window's pixels, or None if it covers the window."""
    frame = shapely.box(*window)
    part = shapely.union_all(shapely.intersection(parts.geometries[parts.query(frame)], frame))
    return (
        None if part.covers(frame) else shapely.transform(part, lambda points: points - window[:2])
    )
