"""VisDrone's labels: `x,y,w,h,score,category,truncation,occlusion` on each line of a text file."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import shapely

from aerodet.errors import AerodetError
from aerodet.formats import problems, values
from aerodet.formats.folders import find_pairings
from aerodet.formats.records import LabelledImage, Row, labelled
from aerodet.formats.sources import HORIZONTAL, Source
from aerodet.scenes.raster import Raster

# The categories from 1. The others are regions to ignore (0) and other objects (11).
_CLASSES = (
    *("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle"),
    *("bus", "motor"),
)
_LINE = re.compile(r"(-?\d+ ){4}[01] (\d|1[01]) [012] [012]")
_SPLIT_FOLDER = re.compile(r"visdrone.*-(train|val|test)(-dev)?", re.IGNORECASE)


def find(path: Path) -> list[Source]:
    matches = (_SPLIT_FOLDER.fullmatch(folder.name) for folder in sorted(path.glob("*/")))
    folders = {path / match[0]: match[1].lower() for match in matches if match} or {path: ""}
    return [
        Source(p.labels, HORIZONTAL, partial(p.read, read_image), split or p.split)
        for folder, split in folders.items()
        for p in find_pairings(folder, ("annotations",), ".txt")
        if any(_LINE.fullmatch(" ".join(values.first_fields(text))) for text in p.samples())
    ]


def read_image(name: str, image: Path, file: Path) -> LabelledImage:
    rows, ignored = [], []
    for location, line in values.lines(file):
        with problems.skippable(location):
            numbers = values.numbers(values.fields(line))
            if len(numbers) != 8 or numbers[5] not in range(12):
                raise AerodetError(
                    "expected x,y,w,h,score,category (0 to 11),truncation,occlusion."
                )
            x, y, width, height, is_scored, category = numbers[:6]
            if 0 < category <= len(_CLASSES):
                label = _CLASSES[int(category) - 1]
                rows.append(
                    Row(location, values.upright(x, y, width, height), label, int(not is_scored))
                )
            elif category == 0:
                ignored.append(shapely.box(x, y, x + width, y + height))
    result = labelled(name, image, file, rows)
    if not (ignored and image.is_file()):
        return result
    with Raster(image) as raster:
        frame = shapely.box(0, 0, raster.width, raster.height)
    return replace(result, area=frame.difference(shapely.union_all(ignored)))
