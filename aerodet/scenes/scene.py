"""A scene: one raster, or several that touch, on one grid whose pixels are square on the ground.

A model sees scenes. Labels and detections in files refer to the rasters' stored pixels, and
`Scene` converts between the two. For a single raster with square pixels they are the same.
"""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import shapely

from aerodet.errors import AerodetError
from aerodet.geometry.boxes import Floats, envelopes_to_corners
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import touching_pairs
from aerodet.scenes.bands import Ranges, channel_count, joined, rgb
from aerodet.scenes.georeference import Georeference
from aerodet.scenes.raster import ArrayRaster, Pixels, Raster, open_raster, sample_side, spread
from aerodet.scenes.tiles import Window, check_tile_count, tile_grid, tile_origins
from aerodet.scenes.value_range import Sample, measure_levels, pool

# How many of a scene's rasters one reader keeps open.
_OPEN_RASTERS = 12
# Edges this close to a pixel's edge, in pixels, are taken to lie on it.
_SNAP = 0.01
_GUESSING = threading.Lock()


@dataclass(frozen=True, eq=False)
class Header:
    """What is known of a raster without reading its pixels. It holds no open file."""

    source: Any
    path: Path | str
    width: int
    height: int
    georeference: Georeference | None
    resolution: float | None
    striped: bool
    deep: bool

    @classmethod
    def read(cls, source: Any, bands: Sequence[int] = ()) -> Self:
        """`source` is anything that `open_raster` takes."""
        with open_raster(source, bands) as raster:
            return cls.of(source, raster)

    @classmethod
    def of(cls, source: Any, raster: Raster | ArrayRaster) -> Self:
        if isinstance(raster, Raster):
            raster.check_alpha()
        facts = raster.georeference, raster.resolution, raster.striped, raster.deep
        return cls(source, raster.path, raster.width, raster.height, *facts)

    @property
    def outline(self) -> Floats:
        """Points around the raster's edge, which may be curved in another raster's pixels."""
        corners = envelopes_to_corners([0, 0, self.width, self.height])[0]
        return np.linspace(corners, np.roll(corners, -1, 0), 4, False, axis=1).reshape(-1, 2)

    def transfer(self, pixels: Floats, other: "Header") -> Floats:
        """Return where these pixels lie in another raster."""
        if other is self or not (self.georeference and other.georeference):
            return pixels
        return self.georeference.transfer(pixels, other.georeference)


class Scene:
    """The grid on which a model sees one or more rasters. It can be pickled if they are files.

    Where `name` is left out, the scene's first raster is meant.
    """

    def __init__(self, members: Mapping[Any, Header]) -> None:
        self.members = dict(members)
        by_size = sorted(self.members.values(), key=lambda member: member.resolution or 0)
        self._base = base = by_size[(len(by_size) - 1) // 2]
        self.path, self.resolution = next(iter(members.values())).path, base.resolution
        self.striped = any(member.striped for member in by_size)
        self._matrix, self._origin = np.eye(2), np.zeros(2)
        if base.georeference:
            self._matrix = base.georeference.squaring(base.width, base.height)
            # Whole numbers of pixels leave no sliver at the raster's edge.
            size = np.array([base.width, base.height])
            np.fill_diagonal(self._matrix, np.ceil(self._matrix.diagonal() * size - 0.5) / size)
        self.as_stored = len(members) == 1 and bool((self._matrix == np.eye(2)).all())
        """Whether the scene's pixels are those of its one raster."""
        outlines = np.array([self.from_raster(m.outline, name) for name, m in members.items()])
        self._origin = np.floor(outlines.min((0, 1)) + _SNAP)
        starts, ends = np.floor(outlines.min(1) + _SNAP), np.ceil(outlines.max(1) - _SNAP)
        self._bounds = (np.hstack([starts, ends]) - np.tile(self._origin, 2)).astype(int)
        self.width, self.height = np.maximum(1, self._bounds[:, 2:].max(0)).tolist()
        self._names = list(members)
        self._guesses: dict[tuple[int, ...], Ranges | None] = {}

    @classmethod
    def of(cls, source: Any, name: Any = None, bands: Sequence[int] = ()) -> Self:
        """Return the scene of one file, URL, open data set or array."""
        return cls({name: Header.read(source, bands)})

    def open(self, bands: Sequence[int] = (), value_range: Ranges | None = None) -> "Reader":
        return Reader(self, bands, value_range or self._guess_range(tuple(bands)))

    def from_raster(self, pixels: Floats, name: Any = None) -> Floats:
        """Map (..., 2) points from a raster's stored pixels to the scene's."""
        if self.as_stored:
            return pixels
        return self._member(name).transfer(pixels, self._base) @ self._matrix.T - self._origin

    def to_raster(self, points: Floats, name: Any = None) -> Floats:
        """Map (..., 2) points from the scene's pixels to a raster's stored ones."""
        if self.as_stored:
            return points
        pixels = (points + self._origin) @ np.linalg.inv(self._matrix).T
        return self._base.transfer(pixels, self._member(name))

    def area_from_raster(self, area: shapely.Geometry | None, name: Any = None) -> Any:
        """Map an area, or None, from a raster's stored pixels to the scene's."""
        return shapely.transform(area, partial(self.from_raster, name=name))

    def split(self, objects: Objects) -> dict[Any, Objects]:
        """Return each raster's objects in its stored pixels. An object goes to one raster only.

        That is the one in which its centre lies farthest from the edge.
        """
        if self.as_stored:
            return {self._names[0]: objects}
        owners = np.zeros(len(objects), int)
        if len(self.members) > 1:
            depths, centres = np.full(len(objects), -np.inf), objects.corners.mean(1)
            numbers, near = touching_pairs(envelopes_to_corners(self._bounds), objects.corners)
            for number, rows in enumerate(_by_number(near, numbers, len(self._names))):
                member = self.members[name := self._names[number]]
                inside = self.to_raster(centres[rows], name)
                depth = np.minimum(inside, (member.width, member.height) - inside).min(1)
                deeper = depth > depths[rows]
                depths[rows[deeper]], owners[rows[deeper]] = depth[deeper], number
        shares = _by_number(np.arange(len(objects)), owners, len(self._names))
        return {
            name: objects[rows].with_corners(self.to_raster(objects.corners[rows], name))
            for name, rows in zip(self._names, shares, strict=True)
        }

    def windows(self, size: int, overlap: int) -> list[Window]:
        """Return the tiles that show any raster: raster by raster, and row by row in each."""
        if len(self.members) == 1:
            return tile_grid(self.width, self.height, size, overlap, self.path)
        xs, ys = tile_origins(self.width, size, overlap), tile_origins(self.height, size, overlap)
        origins: dict[tuple[int, int], None] = {}
        for name, (x0, y0, x1, y1) in zip(self._names, self._bounds.tolist(), strict=True):
            check_tile_count(x1 - x0, y1 - y0, size, overlap, self.members[name].path)
            columns = xs[bisect_right(xs, x0 - size) : bisect_left(xs, x1)]
            rows = ys[bisect_right(ys, y0 - size) : bisect_left(ys, y1)]
            origins |= dict.fromkeys(product(rows, columns))
        return [
            Window(x, y, min(x + size, self.width), min(y + size, self.height)) for y, x in origins
        ]

    @cached_property
    def grid(self) -> list[Any]:
        """What decides where the scene's pixels lie, as JSON."""
        georeference = self._base.georeference
        corner = georeference.to_map(np.zeros(2)).tolist() if georeference else []
        return [*corner, *self._origin.tolist(), *self._matrix.ravel().tolist()]

    def members_in(self, window: Window) -> list[Any]:
        """Return the names of the rasters that may show in a window."""
        meets = (self._bounds[:, :2] < window[2:]) & (self._bounds[:, 2:] > window[:2])
        return [self._names[number] for number in np.flatnonzero(meets.all(1))]

    def _member(self, name: Any) -> Header:
        return next(iter(self.members.values())) if name is None else self.members[name]

    def _guess_range(self, bands: tuple[int, ...]) -> Ranges | None:
        """Return one range for all the rasters, so that no step in brightness runs between them."""
        if len(self.members) == 1:
            return None
        with _GUESSING:
            if bands not in self._guesses:
                sources = spread([m.source for m in self.members.values() if m.deep])
                self._guesses[bands] = _shared_range(sources, bands)
            return self._guesses[bands]


def _shared_range(sources: Sequence[Any], bands: Sequence[int]) -> Ranges | None:
    sizes, samples, side = list[int](), dict[int, list[Sample]](), sample_side(len(sources) or 1)
    for source in sources:
        # `read` reports a raster that is damaged.
        with suppress(AerodetError), Raster(source, bands) as raster:
            sizes = [len(part.bands) for part in raster.parts]
            for number, part in enumerate(raster.parts):
                if part.deep:
                    samples.setdefault(number, []).append(part.sample(side))
    ranges = {n: measure_levels(pool(group, n > 0)).value_range for n, group in samples.items()}
    return joined([(size, ranges.get(n)) for n, size in enumerate(sizes)]) if ranges else None


def _by_number(rows: Any, numbers: Any, count: int) -> list[Any]:
    """Return the rows that have each of the numbers below `count`."""
    order = np.argsort(numbers, kind="stable")
    return np.split(rows[order], np.searchsorted(numbers[order], np.arange(1, count)))


class Reader:
    """Reads windows of a scene as `Raster` reads a file's. Use it in a `with` block."""

    def __init__(self, scene: Scene, bands: Sequence[int], value_range: Ranges | None) -> None:
        self.scene, self.striped = scene, scene.striped
        self.width, self.height = scene.width, scene.height
        self._options = bands, value_range
        self._rasters: dict[Any, Any] = {}  # the most recently used is last
        self.failures: dict[Any, str] = {}
        """Why each raster that could not be read is missing. A scene of one raises the error."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._rasters:
            self._rasters.popitem()[1].close()

    def read(self, window: Window | None = None, shrink: float = 1) -> Pixels:
        """Return a window, by default the whole scene, `shrink` times smaller.

        Where rasters overlap, the first that has data shows.
        """
        scene, window = self.scene, window or Window(0, 0, self.width, self.height)
        if scene.as_stored:
            return self._raster(next(iter(scene.members))).read(window, shrink)
        pixels = np.zeros((*window.shape(shrink), channel_count(self._options[0])), np.uint8)
        for name in scene.members_in(window):
            try:
                if name not in self.failures:
                    paint(pixels, window, self._raster(name), partial(scene.to_raster, name=name))
            except AerodetError as error:
                if len(scene.members) == 1:
                    raise
                self.failures[name] = str(error)
        return pixels

    def _raster(self, name: Any) -> Any:
        raster: Raster | ArrayRaster | None = self._rasters.pop(name, None)
        if raster is None:
            if len(self._rasters) >= _OPEN_RASTERS:
                self._rasters.pop(next(iter(self._rasters))).close()
            raster = open_raster(self.scene.members[name].source, *self._options)
            if isinstance(raster, Raster):
                raster.sharing = min(4, len(self.scene.members))
        self._rasters[name] = raster
        return raster


def paint(
    canvas: Pixels, window: Window, raster: Raster, to_raster: Callable[[Floats], Floats]
) -> None:
    """Draw a raster into a window's canvas, where that is still blank.

    `to_raster` maps points from the window's grid to the raster's pixels. Within one window it is
    treated as affine.
    """
    size, extent = np.array(canvas.shape[1::-1]), np.array([raster.width, raster.height])
    a, b, c, d = to_raster(envelopes_to_corners(window)[0])
    matrix = np.column_stack([b - a + c - d, d - a + c - b]) / (2 * size)
    offset = (a + b + c + d) / 4 - matrix @ size / 2
    if not np.isfinite(matrix).all():
        return
    frame = (envelopes_to_corners([0, 0, *extent])[0] - offset) @ np.linalg.inv(matrix).T
    start, end = (np.round(edge).clip(0, size).astype(int) for edge in (frame.min(0), frame.max(0)))
    part = canvas[start[1] : end[1], start[0] : end[0]]
    if not part.size:
        return
    if (blank := is_blank(part)).any():
        pixels = _warped(raster, matrix, offset + matrix @ start, end - start)
        cv2.copyTo(pixels, blank & ~_is_grey_level(pixels, 0), part)


def is_blank(pixels: Pixels) -> Any:
    """Return a mask that is 255 on pure black and white, the colours of untagged nodata."""
    picture = pixels if pixels.shape[2] == 3 else rgb(pixels)
    return _is_grey_level(picture, 0) | _is_grey_level(picture, 255)


def _is_grey_level(pixels: Pixels, level: int) -> Any:
    if pixels.shape[2] > 3:  # OpenCV compares four channels at most
        return (pixels == level).all(2) * np.uint8(255)
    return cv2.inRange(pixels, np.full(3, level), np.full(3, level))


def _warped(raster: Raster, matrix: Floats, offset: Floats, size: Any) -> Pixels:
    """Return `size` (width, height) pixels, of which point p shows `matrix @ p + offset`."""
    extent = np.array([raster.width, raster.height])
    corners = envelopes_to_corners([0, 0, *size])[0] @ matrix.T + offset
    corners = np.where(np.abs(corners - corners.round()) < _SNAP, corners.round(), corners)
    if np.abs(matrix[[0, 1], [1, 0]]) @ size[::-1] < 0.1 and (matrix.diagonal() > 0).all():
        x0, y0, x1, y1 = corners[::2].clip(0, extent).ravel().tolist()
        if x0 < x1 and y0 < y1:
            return raster.resample((x0, y0, x1, y1), (int(size[1]), int(size[0])))
    start = np.floor(corners.min(0) - 1).clip(0, extent - 1)
    end = np.ceil(corners.max(0) + 1).clip(start + 1, extent)
    # Shrink first, with averaging, but leave small changes to the warp: each step blurs.
    steps = np.linalg.norm(matrix, axis=1)
    read = np.ceil((end - start) / np.where(steps > 1.25, steps, 1)).astype(int)
    pixels = raster.resample((*start.tolist(), *end.tolist()), (int(read[1]), int(read[0])))
    zoom = read / (end - start)
    # OpenCV counts from the centre of the first pixel.
    inverse = np.column_stack(
        [zoom[:, None] * matrix, zoom * (matrix @ [0.5, 0.5] + offset - start) - 0.5]
    )
    shape, backwards = tuple(size.tolist()), cv2.WARP_INVERSE_MAP
    has_data = cv2.warpAffine(~_is_grey_level(pixels, 0), inverse, shape, flags=backwards)
    smooth = cv2.warpAffine(
        pixels, inverse, shape, flags=backwards | cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    return np.asarray(cv2.bitwise_and(smooth, smooth, mask=has_data), np.uint8)
