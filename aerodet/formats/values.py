"""The numbers, flags and outlines inside label files."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from aerodet.errors import AerodetError
from aerodet.files import read_text
from aerodet.geometry.boxes import boxes_to_corners

_FLAGS = {"": 0, "0": 0, "1": 1, "2": 2, "false": 0, "true": 1, "no": 0, "yes": 1, "none": 0}
# Beyond any image, and far enough from overflow that areas can be computed.
_LARGEST = 1e15


def lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the place, such as `a.txt:3`, and the text of each line that is not blank."""
    for index, text in enumerate(read_text(path).split("\n"), 1):
        if line := text.strip(" \t,;\xa0\f"):
            yield f"{path}:{index}", line


def fields(line: str) -> list[str]:
    """Split at spaces, tabs, commas or semicolons, and drop a spreadsheet's quotes."""
    return line.replace(",", " ").replace(";", " ").replace('"', " ").split()


def number(value: Any) -> float:
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not abs(result) < _LARGEST:
        raise AerodetError(f"'{value}' is not a number.")
    return result


def difficulty(value: Any) -> int:
    flag = _FLAGS.get(str(value).strip().lower().removesuffix(".0"))
    if flag is None:
        raise AerodetError(f"the difficulty '{value}' is not 0, 1 or 2.")
    return flag


def stated_size(width: Any, height: Any) -> tuple[float, float] | None:
    """Return an image's size as its labels give it, unless they leave it out or write zeros."""
    try:
        size = number(width), number(height)
    except AerodetError:
        return None
    return size if min(size) > 0 else None


def are_fractions(line: Sequence[str | float]) -> bool:
    """Whether a line is a class number followed by fractions of the image's sides, as in YOLO."""
    try:
        return len(line) > 4 and all(-1 <= float(field) <= 2 for field in line[1:])
    except ValueError:
        return False


def upright(x0: float, y0: float, w: float, h: float) -> list[float]:
    """Return the eight coordinates of a horizontal box, given its top left corner."""
    _check_sides(w, h)
    x1, y1 = x0 + w, y0 + h
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def rotated(cx: float, cy: float, w: float, h: float, degrees: float) -> list[float]:
    """Return the eight coordinates of a box that is turned counter-clockwise."""
    _check_sides(w, h)
    return boxes_to_corners([cx, cy, w, h, degrees]).ravel().tolist()


def turned_as_in_cvat(x0: float, y0: float, w: float, h: float, clockwise: Any) -> list[float]:
    """CVAT exports a turned box upright, with an attribute `rotation` about its centre."""
    degrees = number(clockwise or 0)
    return rotated(x0 + w / 2, y0 + h / 2, w, h, -degrees) if degrees else upright(x0, y0, w, h)


def _check_sides(width: float, height: float) -> None:
    if width < 0 or height < 0:
        raise AerodetError(f"the box has a negative size, {width:g} by {height:g}.")


def outline(coordinates: Sequence[float]) -> list[float]:
    """Return `outlines` of one polygon, given as x1 y1 x2 y2 ..."""
    if len(coordinates) == 8:
        return list(coordinates)
    return outlines(shapely.linestrings(np.reshape(coordinates, (1, -1, 2))))[0]


def outlines(shapes: NDArray[np.object_]) -> list[list[float]]:
    """Return a quadrilateral's own corners, and any other shape's minimum-area rectangle."""
    counts, points = shapely.get_num_coordinates(shapes), shapely.get_coordinates(shapes)
    ends = counts.cumsum()
    other = (counts != 5) | (points[ends - counts] != points[ends - 1]).any(1)
    # GEOS, because `corners_to_boxes` would cost the cube of an outline's length.
    shapes = shapes.copy()
    shapes[other] = shapely.oriented_envelope(shapes[other])
    counts, points = shapely.get_num_coordinates(shapes), shapely.get_coordinates(shapes)
    # A shape without area has become a line or a point, whose ends are repeated.
    rows = (counts.cumsum() - counts)[:, None] + np.arange(4) % counts[:, None]
    return points[rows].reshape(-1, 8).tolist()
