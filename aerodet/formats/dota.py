"""DOTA's labels: one text file per image, with `x1 y1 ... x4 y4 class difficulty` on each line."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from aerodet.errors import AerodetError
from aerodet.files import write_text
from aerodet.formats import problems, values
from aerodet.formats.folders import Pairing, child, find_pairings
from aerodet.formats.records import LabelledImage, Row, Split, find_images, labelled, renamed
from aerodet.formats.sources import ORIENTED, Source
from aerodet.formats.ucas_aod import is_ucas_aod
from aerodet.formats.yolo_lines import is_yolo, sample_lines
from aerodet.geometry.objects import Objects

LABEL_FOLDERS = ("labelTxt", "annfiles")

_SHARED_FOLDERS = ("labels", "annotations")
_HEADER = re.compile(r"[A-Za-z][\w ]*:")
_CORNERS = re.compile(r'(?:[\s,;"]*+[^\s,;"]++){8}')
_EMPTY_CELL = re.compile(r"([\t,;])\1[^\t,;]+$")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_LAYOUT = "Expected 'x1 y1 x2 y2 x3 y3 x4 y4 class difficulty'."


def find(path: Path) -> list[Source]:
    pairings = find_pairings(path, (*LABEL_FOLDERS, *_SHARED_FOLDERS), ".txt")
    if not any(map(_holds_dota, pairings)):
        return []
    return [Source(p.labels, ORIENTED, partial(p.read, read_image), p.split) for p in pairings]


def _holds_dota(pairing: Pairing) -> bool:
    """Decide by the first object or, if the files have none that can be read, by their path."""
    for text in pairing.samples():
        for line in text.split("\n"):
            fields = values.fields(line)
            if values.are_fractions(fields) or any(map(is_yolo, sample_lines([line]))):
                return False
            numbers = [bool(_NUMBER.fullmatch(field)) for field in fields]
            if is_ucas_aod(fields):
                return False
            # Nine numbers could as well be a class and its corners.
            if len(fields) > 8 and all(numbers[:8]) and numbers[8:] != [True]:
                return True
    folders = {part.lower() for part in pairing.labels.parts[-2:]}
    return pairing.labels.is_file() or any(name.lower() in folders for name in LABEL_FOLDERS)


def read_labels(path: Path, classes: Sequence[str] | None = None) -> Objects:
    """Read one label file. With `classes`, any other class name is an error."""
    image = read_image(path.stem, path, path)
    return image.objects if classes is None else renamed(image.objects, image.locations, classes)[0]


def read_image(name: str, image: Path, file: Path) -> LabelledImage:
    rows = []
    for location, line in values.lines(file):
        if not _HEADER.match(line):
            try:
                rows.append(Row(location, *parse_line(line)))
            except AerodetError as error:
                problems.error(f"{location}: {error} {_LAYOUT}")
    return labelled(name, image, file, rows)


def parse_line(line: str) -> tuple[list[float], str, int]:
    """Return an object's corners, class and difficulty."""
    fields = values.fields(line)
    if len(fields) < 9:
        raise AerodetError(f"only {len(fields)} fields.")
    if values.are_fractions(fields):
        raise AerodetError("the numbers are fractions of the image, as in YOLO's labels.")
    corners, words, difficult = values.numbers(fields[:8]), fields[8:], 0
    if len(words) > 1 and _NUMBER.fullmatch(words[-1]):
        difficult = values.difficulty(words.pop())
    if _NUMBER.fullmatch(words[0]):
        if len(words) > 1:
            raise AerodetError(
                "more than 8 numbers before the class name. Use decimal points, not commas, and "
                "join a number that starts a name to it, as in 20-ft."
            )
        if len(fields) == 9 and _EMPTY_CELL.search(line):
            raise AerodetError("the class is empty.")
    name = words[0]
    if len(words) > 1:  # the name keeps its own punctuation
        rest = _CORNERS.sub("", line, count=1)
        if len(fields) > 8 + len(words):
            rest = rest[: rest.rindex(fields[-1])]
        name = rest[rest.index(words[0]) : rest.rindex(words[-1])] + words[-1]
    return corners, name, difficult


def write_labels(path: Path, objects: Objects) -> None:
    write_text(path, as_text(objects))


def as_text(objects: Objects) -> str:
    rows = zip(objects.corners.reshape(-1, 8), objects.classes, objects.difficult, strict=True)
    lines = (
        f"{' '.join(map(str, corners.round(4).tolist()))} {name} {difficult}\n"
        for corners, name, difficult in rows
    )
    return "".join(lines)


def read_split(folder: Path, classes: Sequence[str] | None = None) -> Split:
    """Read `folder/images` and its labels. An image without a label file has no objects."""
    images = child(folder, "images") or folder / "images"
    if not find_images(images):
        raise AerodetError(f"{images}: no images found.")
    pairing = Pairing(child(folder, *LABEL_FOLDERS) or folder / LABEL_FOLDERS[0], ".txt", images)
    return Source(folder, ORIENTED, partial(pairing.read, read_image)).read(classes)
