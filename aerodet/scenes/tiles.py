"""The grid of overlapping windows that covers a scene."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from aerodet.errors import AerodetError

MAX_TILES = 1_000_000
# Networks pad their input to a multiple of this.
_SIZE_STEP = 32


class Window(NamedTuple):
    """An axis-aligned part of a scene, in pixels. The far edges x1 and y1 are excluded."""

    x0: int
    y0: int
    x1: int
    y1: int

    @property
    def width(self) -> int:
        return self.x1 - self.x0

    @property
    def height(self) -> int:
        return self.y1 - self.y0

    def shape(self, shrink: float) -> tuple[int, int]:
        """Return the height and width at which it is read `shrink` times smaller."""
        return max(1, round(self.height / shrink)), max(1, round(self.width / shrink))


def check_tiling(size: int, overlap: int) -> None:
    if not 0 <= overlap < size:
        raise AerodetError(
            f"The overlap ({overlap}) must be at least 0 and smaller than the tile ({size}). "
            "Change --overlap, or the config key TILES.OVERLAP."
        )


def check_tile_count(width: int, height: int, size: int, overlap: int, name: Any) -> None:
    check_tiling(size, overlap)
    if max(1, width / (size - overlap)) * max(1, height / (size - overlap)) > MAX_TILES:
        raise AerodetError(
            f"{name}: {width} x {height} pixels make more than {MAX_TILES:,} tiles, the limit for "
            "one scene. Take it in parts, or use a smaller overlap."
        )


def tile_origins(length: int, size: int, overlap: int) -> list[int]:
    """Return where the tiles start along one axis. The last one slides back to the edge."""
    check_tiling(size, overlap)
    last = max(length - size, 0)
    return [*range(0, last, size - overlap), last]


def cheapest_tile(width: float, height: float, smallest: int, largest: int, overlap: int) -> int:
    """Return the tile size from `smallest` to `largest` whose grid has the fewest pixels."""

    def covered(length: float, size: int) -> float:
        return min(length, size) * max(1, math.ceil((length - overlap) / (size - overlap)))

    sizes = range(
        smallest, min(largest, math.ceil(max(width, height)) + _SIZE_STEP) + 1, _SIZE_STEP
    )
    return min(
        sizes, key=lambda size: covered(width, size) * covered(height, size), default=smallest
    )


def query_count(
    queries: int, query_tile: int, pixels: int, larger: Callable[[int, int], int] = max
) -> int:
    """Return the queries for a tile of so many pixels, under TEST.QUERY_TILE.

    During export the sizes are symbolic, and need their own function for the `larger` of two.
    """
    return larger(queries, queries * pixels // query_tile**2) if query_tile else queries


def tile_grid(
    width: int, height: int, size: int, overlap: int, name: Any = "A scene"
) -> list[Window]:
    """Return the windows row by row. They are smaller than `size` only if the scene is."""
    check_tile_count(width, height, size, overlap, name)
    columns, rows = (
        [(start, min(start + size, length)) for start in tile_origins(length, size, overlap)]
        for length in (width, height)
    )
    return [Window(x0, y0, x1, y1) for y0, y1 in rows for x0, x1 in columns]
