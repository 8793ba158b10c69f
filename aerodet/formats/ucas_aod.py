"""UCAS-AOD's labels: `x1 y1 ... x4 y4 theta x y w h` on each line, after a class or without one."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from aerodet.errors import AerodetError
from aerodet.formats import problems, values
from aerodet.formats.folders import find_pairings
from aerodet.formats.records import LabelledImage, Row, labelled
from aerodet.formats.sources import ORIENTED, Source


def find(path: Path) -> list[Source]:
    return [
        Source(p.labels, ORIENTED, partial(p.read, read_image), p.split)
        for p in find_pairings(path, ("Annotations", "labels", "labelTxt"), ".txt")
        if any(is_ucas_aod(values.first_fields(text)) for text in p.samples())
    ]


def is_ucas_aod(fields: Sequence[str]) -> bool:
    """Whether a line has 13 numbers in pixels, or a class and then those or the first 8."""
    named = bool(fields) and fields[0][0].isalpha()
    try:
        numbers = values.numbers(list(fields[named:]))
    except AerodetError:
        return False
    return len(numbers) in ((8, 13) if named else (13,)) and max(numbers[1:5]) > 2


def read_image(name: str, image: Path, file: Path) -> LabelledImage:
    # The original release has no names, but the folders CAR and PLANE.
    folder = file.absolute().parent.name.lower()
    rows, default_class = [], folder if folder in ("car", "plane") else "object"
    for location, line in values.lines(file):
        with problems.skippable(location):
            fields = values.fields(line) or ["?"]
            label = fields.pop(0) if fields[0][0].isalpha() else default_class
            if len(fields) not in (8, 13):
                raise AerodetError("expected 'class x1 y1 ... x4 y4 theta x y w h'.")
            rows.append(Row(location, values.numbers(fields)[:8], label))
    return labelled(name, image, file, rows)
