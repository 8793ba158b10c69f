"""Which rasters share ground, and which of those form one scene.

Adjacent rasters of one survey are one scene, so that an object on a border is found once. Surveys
of the same ground on different dates are not, since each has its own objects.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely

from aerodet.errors import AerodetError
from aerodet.geometry.boxes import Floats, envelopes_to_corners
from aerodet.geometry.polygons import touching_pairs
from aerodet.scenes.raster import Pixels, Raster, spread
from aerodet.scenes.scene import Header, Scene, is_blank, paint
from aerodet.scenes.tiles import Window, tile_grid

logger = logging.getLogger(__name__)

Pair = tuple[int, int]

MOSAIC_MODES = ("auto", "folder", "all", "none")

# Rasters this many pixels apart still touch.
_GAP = 1.5
# Neighbours overlap by up to this fraction of the smaller one. Beyond it, their pixels must agree.
_SIDELAP = 0.25
# The limit is this instead if the rasters' folders, names or tags suggest different dates.
_SLIVER = 1e-3
# Two rasters that each cover this fraction of the other are two dates, whatever their pixels show.
_SAME_FOOTPRINT = 0.9
# Rasters whose pixel sizes differ by more than this factor are different products.
_MAX_ZOOM = 4
# More rasters than this with one footprint are a time series. They are not compared in pairs.
_TIME_SERIES = 16
# A raster that differs from this many others is not compared with any more.
_MAX_DISAGREEMENTS = 12
# A pixel has changed if it differs by this many levels of 255, after matching the brightness.
_CHANGED = 32
_EARTH_RADIUS = 6_371_000
# In a file's name: a year, perhaps with a month and a day on either side, or the name of a month.
_DATE = re.compile(
    r"(?<!\d)(\d\d[-_.]?\d\d[-_.]?)??(19[3-9]|20[0-5])\d([-_.]?(0[1-9]|1[0-2])([-_.]?[0-3]\d)?)?(?!\d)"
    r"|(?<![a-z])(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?)(?![a-z])"
)


def shared_ground[Name: Hashable](paths: Mapping[Name, Path]) -> list[list[Name]]:
    """Group rasters that touch or overlap, whatever their dates. Each is in exactly one group."""
    names, headers = list(paths), [Header.read(path) for path in paths.values()]
    groups = _Groups(len(names))
    stacks = _stacks(headers)
    for first, *others in stacks:
        for other in others:
            groups.join(first, other)
    for pair in _overlaps(headers, [stack[0] for stack in stacks]):
        groups.join(*pair)
    return [[names[number] for number in group] for group in groups]


def group_scenes(
    headers: Mapping[Any, Header], mode: str = "auto", bands: Sequence[int] = ()
) -> list[Scene]:
    """Return the scenes that rasters form. Each raster is in exactly one.

    `auto` joins rasters that touch, but keeps apart those that look like different dates.
    `folder` joins those that touch and share a folder, `all` all that touch, and `none` none.
    """
    if mode not in MOSAIC_MODES:
        raise AerodetError(f"Unknown mosaic '{mode}'. Choose from: {', '.join(MOSAIC_MODES)}.")
    names, rasters = list(headers), list(headers.values())
    groups, sets = _Groups(len(names)), defaultdict(list)
    for stack in _stacks(rasters) if mode != "none" and len(names) > 1 else []:
        for number in stack if mode != "auto" or len(stack) <= _TIME_SERIES else []:
            sets[Path(rasters[number].path).parent if mode == "folder" else ""].append(number)
    shares = {
        pair: share
        for numbers in sets.values()
        for pair, share in _overlaps(rasters, numbers).items()
        if _alike_in_scale(rasters[pair[0]], rasters[pair[1]])
    }
    if mode == "auto":
        _join_by_date(groups, rasters, shares, bands)
    else:
        for pair in shares:
            groups.join(*pair)
    scenes = [Scene({names[n]: rasters[n] for n in group}) for group in groups]
    if joined := [len(scene.members) for scene in scenes if len(scene.members) > 1]:
        logger.info(
            "%d rasters touch or overlap, and are predicted as %d mosaic%s with one box per object."
            " If they are from different dates, use --mosaic folder or --mosaic none.",
            *(sum(joined), len(joined), "s" * (len(joined) > 1)),
        )
    return scenes


class _Groups:
    """The numbers below `count`, in groups that can be joined."""

    def __init__(self, count: int) -> None:
        self.of = [{number} for number in range(count)]

    def join(self, a: int, b: int) -> None:
        small, large = sorted((self.of[a], self.of[b]), key=len)
        if small is not large:
            large |= small
            for number in small:
                self.of[number] = large

    def __iter__(self) -> Iterator[list[int]]:
        return map(sorted, {id(group): group for group in self.of}.values())


def _stacks(headers: Sequence[Header]) -> list[list[int]]:
    """Return the numbers of the georeferenced rasters, grouped by identical footprint."""
    stacks = defaultdict(list)
    for number, header in enumerate(headers):
        if georeference := header.georeference:
            stacks[georeference.to_map(header.outline).tobytes(), georeference.wkt].append(number)
    return list(stacks.values())


def _overlaps(headers: Sequence[Header], numbers: Iterable[int]) -> dict[Pair, float]:
    """Return the pairs that touch, with the overlap as a fraction of the smaller raster."""
    numbers, shares = sorted(numbers), {}
    if len(numbers) < 2:
        return {}
    boxes = np.array([_bounds_in_space(headers[number]) for number in numbers])
    from_above = envelopes_to_corners(boxes[..., :2])
    i, j = touching_pairs(from_above, from_above)
    near = (i < j) & (boxes[i, 0, 2] <= boxes[j, 1, 2]) & (boxes[j, 0, 2] <= boxes[i, 1, 2])
    for first, second in sorted(zip(i[near].tolist(), j[near].tolist(), strict=True)):
        pair = numbers[first], numbers[second]
        frame, other = _footprints(*_larger_first(headers[pair[0]], headers[pair[1]]))
        if other.area and frame.dwithin(other, _GAP):
            shares[pair] = frame.intersection(other).area / min(frame.area, other.area)
    return shares


def _bounds_in_space(header: Header) -> Floats:
    """Return two corners of a 3D box in metres around a raster. It does not wrap at 180°."""
    assert header.georeference
    grid = np.mgrid[-_GAP : header.width + _GAP : 5j, -_GAP : header.height + _GAP : 5j]
    pixels = grid.reshape(2, -1).T
    with np.errstate(invalid="ignore"):
        lon, lat = np.radians(header.georeference.to_lonlat(pixels)).T
        points = np.column_stack(
            [np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)]
        )
    points = _EARTH_RADIUS * points[np.isfinite(points).all(1)]
    if not len(points):  # a local site grid
        points = np.pad(np.nan_to_num(header.georeference.to_map(pixels)), ((0, 0), (0, 1)))
    return np.array([points.min(0), points.max(0)])


def _larger_first(a: Header, b: Header) -> list[Header]:
    return sorted((a, b), key=_ground_area, reverse=True)


def _ground_area(header: Header) -> float:
    assert header.georeference
    squaring = header.georeference.squaring(header.width, header.height)
    return header.width * header.height * np.linalg.det(squaring) * (header.resolution or 1) ** 2


def _footprints(base: Header, other: Header) -> tuple[shapely.Geometry, shapely.Geometry]:
    """Return two rasters' outlines in the first one's pixels."""
    outline = other.transfer(other.outline, base)
    shape = shapely.Polygon(outline if np.isfinite(outline).all() else None)
    return shapely.box(0, 0, base.width, base.height), shapely.make_valid(shape)


def _alike_in_scale(a: Header, b: Header) -> bool:
    return 1 / _MAX_ZOOM <= (a.resolution or 1) / (b.resolution or 1) <= _MAX_ZOOM


def _join_by_date(
    groups: _Groups, rasters: Sequence[Header], shares: Mapping[Pair, float], bands: Sequence[int]
) -> None:
    """Join the pairs, likeliest first, unless that would put two dates of one place in a scene."""
    disagreements: Counter[int] = Counter()
    changed: dict[Pair, float] = {}

    def compare(pairs: Iterable[Pair]) -> None:
        for pair in pairs:
            large, small = _larger_first(rasters[pair[0]], rasters[pair[1]])
            same_footprint = shares[pair] * _ground_area(small) > _SAME_FOOTPRINT * _ground_area(
                large
            )
            if (
                same_footprint
                or max(disagreements[number] for number in pair) >= _MAX_DISAGREEMENTS
            ):
                changed[pair] = 1
            else:
                changed[pair] = _difference(large, small, bands)
                disagreements.update(pair if changed[pair] else ())

    @cache
    def clues(number: int) -> tuple[str, ...]:
        return _date_clues(rasters[number])

    def dated_apart(pair: Pair) -> bool:
        return any(a and b and a != b for a, b in zip(*map(clues, pair), strict=True))

    def dissimilarity(pair: Pair) -> tuple[bool, float]:
        a, b = (Path(rasters[number].path).stem for number in pair)
        return dated_apart(pair), -SequenceMatcher(None, a, b).ratio()

    pairs, other_dates = sorted(shares, key=dissimilarity), defaultdict(set)
    allowed = {pair: _SLIVER if dated_apart(pair) else _SIDELAP for pair in pairs}
    compare(pair for pair in pairs if shares[pair] > allowed[pair])
    for (a, b), difference in changed.items():
        if difference * shares[a, b] > allowed[a, b]:
            other_dates[a].add(b)
            other_dates[b].add(a)
    if other_dates:
        first = min(other_dates)
        logger.info(
            "%s and %s look like two dates of the same ground. All %d such rasters keep "
            "their own objects. For one box per object over all of them, use --mosaic all.",
            *(rasters[first].path, rasters[min(other_dates[first])].path, len(other_dates)),
        )
        # Now a raster has neighbours of several dates. Those of its date match it in the overlap.
        disagreements.clear()
        compare(pair for pair in pairs if _SLIVER < shares[pair] <= allowed[pair])
        pairs.sort(key=lambda pair: changed.get(pair, 0.5))
    for a, b in pairs:
        small, large = sorted((groups.of[a], groups.of[b]), key=len)
        if small is not large and all(large.isdisjoint(other_dates.get(n, ())) for n in small):
            groups.join(a, b)


def _date_clues(header: Header) -> tuple[str, str, str]:
    """Return a raster's folder, the dates in its name and the day in its tags.

    None is proof of a date: a number may be a coordinate, and a tag the day of an export.
    """
    path, day = Path(header.path), ""
    with suppress(AerodetError), Raster(header.source) as raster:  # predicting will report it
        day = raster.day
    named = " ".join(match[0] for match in _DATE.finditer(path.stem.lower()))
    return str(path.absolute().parent), named, day


def _difference(a: Header, b: Header, bands: Sequence[int]) -> float:
    """Return 0 if two rasters show the same picture where they overlap.

    Otherwise return the fraction of the overlap's data that both have. Nodata borders make it less
    than 1.
    """
    coarse, fine = sorted((a, b), key=lambda header: -(header.resolution or 1))
    shared = shapely.intersection(*_footprints(coarse, fine))
    if not shared.area:
        return 0
    x0, y0, x1, y1 = np.round(shared.bounds).astype(int).tolist()
    counts, differs = np.zeros(3), False
    try:
        with (
            Raster(coarse.source, bands) as first,
            Raster(fine.source, bands, first.value_range) as second,
        ):
            for part in spread(tile_grid(max(1, x1 - x0), max(1, y1 - y0), 512, 0), 13):
                window = Window(part.x0 + x0, part.y0 + y0, part.x1 + x0, part.y1 + y0)
                pixels = first.read(window)
                other = np.zeros_like(pixels)
                paint(other, window, second, partial(coarse.transfer, other=fine))
                shown, other_shown = is_blank(pixels) == 0, is_blank(other) == 0
                counts += shown.sum(), other_shown.sum(), (shown & other_shown).sum()
                differs = differs or _has_changed(pixels, other, shown & other_shown)
    except AerodetError:  # predicting will report it
        return 1
    return float(differs * counts[2] / max(1, counts[:2].min()))


def _has_changed(a: Pixels, b: Pixels, both: Any) -> bool:
    """Whether anything differs but brightness, contrast, compression and resampling."""
    inner = cv2.erode(both.astype(np.uint8), np.ones((9, 9))) > 0
    if not inner.any():
        return False
    x, y = (cv2.blur(pixels, (5, 5))[inner].astype(np.float32) for pixels in (a, b))
    x, y = x - x.mean(0), y - y.mean(0)
    gain = (x.std(0) + 1) / (y.std(0) + 1)
    residuals = np.abs(x - y * gain) / np.sqrt(gain)
    unrelated = residuals.mean() > 2 + 0.3 * np.sqrt(x.std() * y.std())
    return bool(unrelated or (residuals.max(1) > _CHANGED).sum() >= 10)
