"""The numbers, flags and outlines inside label files."""

import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from aerodet.errors import AerodetError
from aerodet.files import read_text
from aerodet.formats import limits, problems
from aerodet.geometry.boxes import boxes_to_corners

_FLAGS = {"": 0, "0": 0, "1": 1, "2": 2, "false": 0, "true": 1, "no": 0, "yes": 1, "none": 0}


def lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the location, such as `a.txt:3`, and the text of each line that is not blank."""
    content = read_text(path, limits.LABEL_BYTES)
    limits.check(path, content.count("\n"), limits.OBJECTS, "lines")
    for index, written in enumerate(content.split("\n"), 1):
        if line := written.strip(" \t,;\xa0\f"):
            yield f"{path}:{index}", line


def fields(line: str) -> list[str]:
    """Split at spaces, tabs, commas or semicolons, and drop a spreadsheet's quotes."""
    return line.replace(",", " ").replace(";", " ").replace('"', " ").split()


def first_fields(content: str) -> list[str]:
    """Return the `fields` of the first line that has any."""
    return next(filter(None, map(fields, content.split("\n"))), [])


def shown(value: Any) -> str:
    """Return a value for a message: on one line, and cut short if it is long or deep."""
    return repr(value[:100]) if isinstance(value, str) else reprlib.repr(value)


def number(value: Any, limit: float = limits.COORDINATE) -> float:
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not abs(result) < limit:
        within = "" if math.isnan(result) else f" within the limit of {limit:g}"
        raise AerodetError(f"{shown(value)} is not a number{within}.")
    return result


def numbers(items: Any, limit: float = limits.COORDINATE) -> list[float]:
    if not isinstance(items, list):
        raise AerodetError(f"expected a list of numbers, not {shown(items)}.")
    return [number(item, limit) for item in items]


def pairs(points: Any) -> list[float]:
    """Return x1 y1 x2 y2 ... of a list of [x, y]."""
    if not isinstance(points, list) or any(len(numbers(point)) != 2 for point in points):
        raise AerodetError(f"expected a list of points, each x and y, not {shown(points)}.")
    return [number(value) for point in points for value in point]


def text(value: Any) -> str:
    """Return an id or a name as text, so that 1, 1.0 and "1" are the same. Anything else is ""."""
    if isinstance(value, str):
        return value.strip()
    is_number = isinstance(value, int | float) and value == value
    return str(value).removesuffix(".0") if is_number else ""


def member(entry: Mapping[str, Any], key: str) -> str:
    """Return the `text` of an id or a name that a JSON object must have."""
    if not (result := text(entry.get(key))):
        raise AerodetError(f"'{key}' is missing.")
    return result


def entries(
    document: Mapping[str, Any], key: str, file: object
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the location and the content of each JSON object in a list, which may be missing."""
    items = document.get(key) or []
    if not isinstance(items, list):
        raise AerodetError(f"{file}: '{key}' must be a list.")
    for index, entry in enumerate(items):
        location = f"{file}, {key}[{index}]"
        if isinstance(entry, dict):
            yield location, entry
        else:
            problems.error(f"{location}: expected an object with keys.")


def difficulty(value: Any) -> int:
    flag = _FLAGS.get(text(value).lower().removesuffix(".0"))
    if flag is None or isinstance(value, list | dict):
        raise AerodetError(f"the difficulty {shown(value)} is not 0, 1 or 2.")
    return flag


def stated_size(width: Any, height: Any) -> tuple[float, float] | None:
    """Return an image's size as its labels give it, unless they leave it out or write zeros."""
    try:
        size = number(width), number(height)
    except AerodetError:
        return None
    return size if min(size) > 0 else None


def optional_number(value: Any) -> float | None:
    """Return a GIS attribute's number, or None if it is empty. Text may have a decimal comma."""
    if value in (None, "") or value != value:
        return None
    written = value.replace(",", ".") if isinstance(value, str) else value
    return number(written, limits.DETECTED_COORDINATE)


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
    """Return the eight coordinates of a box that is rotated counter-clockwise."""
    _check_sides(w, h)
    return boxes_to_corners([cx, cy, w, h, degrees]).ravel().tolist()


def rotated_as_in_cvat(x0: float, y0: float, w: float, h: float, clockwise: Any) -> list[float]:
    """CVAT exports an oriented box as a horizontal one and a `rotation` about its centre."""
    degrees = number(clockwise or 0)
    return rotated(x0 + w / 2, y0 + h / 2, w, h, -degrees) if degrees else upright(x0, y0, w, h)


def between(corners: Sequence[float], clockwise: Any = 0) -> list[float]:
    """Return the box with two opposite corners x0 y0 x1 y1, then `rotated_as_in_cvat`."""
    x0, y0, x1, y1 = corners
    return rotated_as_in_cvat(min(x0, x1), min(y0, y1), abs(x1 - x0), abs(y1 - y0), clockwise)


def rotated_by_radians(cx: float, cy: float, w: float, h: float, clockwise: float) -> list[float]:
    if abs(clockwise) > 2 * math.pi + 1e-3:
        raise AerodetError(f"the angle {clockwise:g} is not in radians, as this format's are.")
    return rotated(cx, cy, w, h, -math.degrees(clockwise))


def _check_sides(width: float, height: float) -> None:
    if width < 0 or height < 0:
        raise AerodetError(f"the box has a negative size, {width:g} by {height:g}.")


def label_score(value: Any) -> float:
    """Return a model-made label's confidence, or 1 if the value is not between 0 and 1."""
    with suppress(TypeError, ValueError, OverflowError):
        if 0 < float(value) < 1:
            return float(value)
    return 1.0
