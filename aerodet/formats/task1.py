"""DOTA's results: one text file per class.

`Task1_<class>.txt` has `id score x1 y1 ... x4 y4` on each line. `Task2_<class>.txt`, for horizontal
boxes, has `id score xmin ymin xmax ymax`.
"""

import io
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from sys import intern
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from aerodet.checksums import TASK_FILE
from aerodet.errors import AerodetError
from aerodet.files import MAX_BYTES, check_size, file_size
from aerodet.formats import limits, problems
from aerodet.formats.class_names import checked_name
from aerodet.formats.detection_set import Detections, by_image
from aerodet.geometry.boxes import Floats, envelopes, envelopes_to_corners
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import untangle
from aerodet.outputs import writing_all

logger = logging.getLogger(__name__)

_COLUMNS = {False: "id score x1 y1 x2 y2 x3 y3 x4 y4", True: "id score xmin ymin xmax ymax"}
# The characters that a file name cannot hold are written as in a URL.
_ESCAPES = {ord(char): f"%{ord(char):02X}" for char in '%/\\:*?"<>|'}
# Characters parsed at a time. No line may be longer.
_BLOCK = 1_000_000
_LINES_PER_WRITE = 100_000


class File(NamedTuple):
    """A file on the disk or in a zip, with its size in bytes."""

    path: Path
    size: int
    open: Callable[[], IO[Any]]


def file_name(class_name: str, upright: bool = False) -> str:
    return f"Task{2 if upright else 1}_{class_name.translate(_ESCAPES)}.txt"


def format_lines(image: str, objects: Objects, upright: bool) -> Iterator[tuple[str, str]]:
    """Yield each detection's class and line. Scores are not rounded, so that their order holds."""
    values = envelopes(objects.corners) if upright else objects.corners.reshape(-1, 8)
    layout = "%s %r" + " %.2f" * values.shape[1] + "\n"
    rows = zip(objects.classes.tolist(), objects.scores.tolist(), values.tolist(), strict=True)
    return ((name, layout % (image, score, *row)) for name, score, row in rows)


def write_detections(
    folder: Path,
    detections: Iterable[tuple[str, Objects]],
    classes: Sequence[str],
    upright: bool = False,
    *,
    overwrite: bool = False,
) -> int:
    """Write one file per class, as the images come, and return the number of detections.

    Earlier files stay as they are until all the new ones are complete.
    """
    paths = [folder / file_name(name, upright) for name in classes]
    if strays := sorted(set(files_in(folder)) - set(paths)):
        raise AerodetError(
            f"{strays[0]} belongs to other results and would be read with the new files. "
            "Choose another folder."
        )
    count = written = 0
    waiting: dict[str, list[str]] = {name: [] for name in classes}
    with writing_all(paths, overwrite=overwrite) as partials:

        def flush() -> None:
            # One file at a time: there may be more classes than a process may have open files.
            for name, path in zip(classes, partials, strict=True):
                with path.open("a", encoding="utf-8", newline="\n") as file:
                    file.writelines(waiting[name])
                waiting[name].clear()

        for image, objects in detections:
            count += len(objects)
            for name, line in format_lines(image, objects, upright):
                waiting[name].append(line)
            if count - written >= _LINES_PER_WRITE:
                flush()
                written = count
        flush()
    return count


def files_in(folder: Path) -> list[Path]:
    """Return the results files in a folder."""
    return sorted(path for path in folder.glob("*") if TASK_FILE.fullmatch(path.name))


def read_paths(paths: Iterable[Path], source: Path) -> Detections:
    """Read those of `paths`, the contents of `source`, that are named like results."""
    named = (path for path in paths if TASK_FILE.fullmatch(path.name))
    return read_files((File(p, file_size(p), partial(p.open, "rb")) for p in named), source)


def read_files(files: Iterable[File], source: Path) -> Detections:
    tasks: dict[bool, dict[str, File]] = {False: {}, True: {}}
    for file in sorted(files, key=lambda file: str(file.path)):
        if match := TASK_FILE.fullmatch(file.path.name):
            with problems.at(file.path):
                name = checked_name(unquote(match[2]))
            if (other := tasks[match[1] == "2"].setdefault(name, file)) is not file:
                raise AerodetError(f"{other.path} and {file.path} both hold the class '{name}'.")
    if not any(tasks.values()):
        raise AerodetError(f"{source}: no Task1_<class>.txt or Task2_<class>.txt files found.")
    if all(tasks.values()):
        logger.info("%s holds both tasks. Using its Task 1 files.", source)
    upright = not tasks[False]
    limits.check(source, len(tasks[upright]), limits.CLASSES, "classes")
    check_size(source, sum(file.size for file in tasks[upright].values()), MAX_BYTES)

    ids: list[str] = []
    parts = []
    for name, file in tasks[upright].items():
        for first, lines in _blocks(file):
            images, table = _read_table(lines, file.path, first, upright)
            boxes = table[:, 1:]
            corners = (
                envelopes_to_corners(boxes) if upright else untangle(boxes.reshape(-1, 4, 2))[0]
            )
            parts.append(Objects.from_corners(corners, name, table[:, 0]))
            ids += map(intern, images)
    objects = Objects.concatenate(parts)
    parts.clear()  # makes room for the sorted copy
    return Detections(by_image(ids, objects), tuple(tasks[upright]), upright)


def _blocks(file: File) -> Iterator[tuple[int, list[str]]]:
    """Yield a file's lines in blocks, each with the number of its first. Blank ones are skipped."""
    first = 1
    try:
        with io.TextIOWrapper(file.open(), "utf-8-sig") as text:
            while block := text.read(_BLOCK):
                rest = text.readline(_BLOCK + 1)
                limits.check(file.path, len(rest), _BLOCK, "characters in a line")
                if not (block := block + rest).isspace():
                    yield first, block.split("\n")
                first += block.count("\n")
    except UnicodeDecodeError:
        raise AerodetError(f"{file.path}: not UTF-8 text. Save the file as UTF-8.") from None


def _read_table(
    lines: list[str], path: Path, first: int, upright: bool
) -> tuple[list[str], Floats]:
    """Return each line's image id, and its score and coordinates."""
    count = 5 if upright else 9
    # NumPy's parser is the faster one, but it cannot say what is wrong, or take spaces in an id.
    with suppress(ValueError):
        rows = np.loadtxt(lines, [("id", object), ("v", float, count)], comments=None, ndmin=1)
        table = rows["v"]
        inverted = upright and (table[:, 3:] < table[:, 1:3]).any()
        if (np.abs(table) < limits.DETECTED_COORDINATE).all() and not inverted:
            return rows["id"].tolist(), table
    parsed = list(_parse(lines, path, first, count))
    return [image for image, _ in parsed], np.array([row for _, row in parsed]).reshape(-1, count)


def _parse(
    lines: list[str], path: Path, first: int, count: int
) -> Iterator[tuple[str, list[float]]]:
    upright = count == 5
    for number, text in enumerate(lines, first):
        if not (line := text.strip()):
            continue
        # Splitting from the right lets an id hold spaces.
        image, *fields = line.rsplit(None, count)
        try:
            values = list(map(float, fields))
        except ValueError:
            values = []
        if len(values) != count or not all(abs(v) < limits.DETECTED_COORDINATE for v in values):
            raise AerodetError(
                f"{path}:{number}: expected '{_COLUMNS[upright]}', with spaces between them and "
                f"numbers within the limit of {limits.DETECTED_COORDINATE:g}, not {line[:100]!r}."
            )
        if upright and (values[3] < values[1] or values[4] < values[2]):
            raise AerodetError(
                f"{path}:{number}: the box ends before it starts. Expected '{_COLUMNS[upright]}', "
                "not a width and a height."
            )
        yield image, values
