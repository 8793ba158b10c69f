"""DOTA's Task 1 results: `Task1_<class>.txt`, with `id score x1 y1 ... x4 y4` on each line."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from aerodet.errors import AerodetError
from aerodet.files import read_text, replacing
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import untangle

_PREFIX = "Task1_"
# The characters that a file name cannot hold are written as in a URL.
_ESCAPES = {ord(char): f"%{ord(char):02X}" for char in '%/\\:*?"<>|'}


def file_name(class_name: str) -> str:
    return f"{_PREFIX}{class_name.translate(_ESCAPES)}.txt"


def write_detections(
    folder: Path, detections: Iterable[tuple[str, Objects]], classes: Sequence[str]
) -> int:
    """Write one file per class, as the images come, and return the number of detections.

    Earlier files stay as they are until all the new ones are complete.
    """
    count = 0
    ours = {folder / file_name(name): name for name in classes}
    for path in sorted(set(folder.glob(f"{_PREFIX}*.txt")) - ours.keys()):
        raise AerodetError(
            f"{path} belongs to other classes and would be read with the new files. "
            "Choose another folder."
        )
    with ExitStack() as renames, ExitStack() as handles:
        files = {
            name: handles.enter_context(
                renames.enter_context(replacing(path)).open("w", encoding="utf-8")
            )
            for path, name in ours.items()
        }
        for image, found in detections:
            count += len(found)
            corners = found.corners.reshape(-1, 8).tolist()
            for name, score, row in zip(found.classes, found.scores, corners, strict=True):
                files[name].write(f"{image} {score:.9g} {' '.join(f'{v:.2f}' for v in row)}\n")
    return count


def read_detections(folder: Path) -> dict[str, Objects]:
    """Read a folder of Task 1 files, by image id."""
    paths = sorted(folder.glob(f"{_PREFIX}*.txt"))
    if not paths:
        raise AerodetError(f"{folder}: no {_PREFIX}<class>.txt files found.")
    rows_of: dict[str, list[int]] = defaultdict(list)
    names, values = [], []
    for path in paths:
        name = unquote(path.stem.removeprefix(_PREFIX))
        for number, line in enumerate(read_text(path).split("\n"), 1):
            if line.strip():
                image, numbers = _parse(line, path, number)
                rows_of[image].append(len(values))
                names.append(name)
                values.append(numbers)
    table = np.array(values).reshape(-1, 9)
    corners, _ = untangle(table[:, 1:].reshape(-1, 4, 2))
    found = Objects.from_corners(corners, names, table[:, 0])
    return {image: found[np.array(rows)] for image, rows in rows_of.items()}


def _parse(line: str, path: Path, number: int) -> tuple[str, list[float]]:
    # Splitting from the right lets an id hold spaces.
    image, *fields = line.strip().rsplit(None, 9)
    try:
        numbers = [float(field) for field in fields]
    except ValueError:
        numbers = []
    if len(numbers) != 9 or not np.isfinite(sum(numbers)):
        raise AerodetError(f"{path}:{number}: expected 'id score x1 y1 x2 y2 x3 y3 x4 y4'.")
    return image, numbers
