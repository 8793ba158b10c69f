"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with regions in percent."""

import cmath
import math
import re
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from aerodet.checksums import is_unchanged
from aerodet.errors import AerodetError
from aerodet.files import read_json
from aerodet.formats import problems, values
from aerodet.formats.folders import samples
from aerodet.formats.image_paths import ImageFinder, files_near, image_folders, split_of
from aerodet.formats.points import PointBoxes
from aerodet.formats.records import LabelledImage, Row, Split, labelled
from aerodet.formats.sources import ORIENTED, Source
from aerodet.scenes.raster import is_image

Entry = dict[str, Any]

DIFFICULT = "difficult"
"""The choice that marks a region as difficult."""
ORIGINAL = "original_image"
"""The key of a task's original image, where the task shows a copy that browsers can open."""

_EXPORT = re.compile(r'\s*\[\s*\{(?s:.*)("original_width"|"result"\s*:\s*\[\s*\])')
# An uploaded file gets a random prefix.
_UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")


def find(path: Path) -> list[Source]:
    files = [f for f in files_near(path, ".json") if any(map(_EXPORT.match, samples([f])))]
    # An export from Label Studio takes priority over the tasks that aerodet wrote beside it.
    files = [file for file in files if not is_unchanged(file)] or files
    return [
        Source(file, ORIENTED, partial(read, file), split_of(file) if len(files) > 1 else "all")
        for file in files
    ]


def read(file: Path) -> Split:
    """Read the tasks that someone has submitted or, if there are none, their predictions."""
    tasks = list(values.entries({"tasks": read_json(file)}, "tasks", file))
    section = "annotations" if any(task.get("annotations") for _, task in tasks) else "predictions"
    finder, unlabelled = ImageFinder(image_folders(file)), {}
    images: dict[str, LabelledImage] = {}
    for location, task in tasks:
        with problems.skippable():
            with problems.at(location):
                name, path = _image(task, finder)
            if (regions := _regions(task, section, location)) is None:
                unlabelled[name] = path
                continue
            if name in images:
                raise AerodetError(f"{location}: the image '{name}' is listed twice.")
            rows, size, points = [], None, PointBoxes(path)
            for inner_location, region in regions:
                with problems.skippable(inner_location):
                    size = values.stated_size(
                        *map(region.get, ("original_width", "original_height"))
                    )
                    flag = isinstance(c := region.get("choices"), list) and DIFFICULT in c
                    row = Row(inner_location, _corners(region, size, points), _class(region), flag)
                    rows.append(row._replace(score=values.label_score(region.get("score"))))
            images[name] = labelled(name, path, file, rows, size)
    if unlabelled:
        problems.note(f"{file}: {len(unlabelled)} tasks are skipped or not yet labelled. Left out.")
    return Split(
        list(images.values()), unlabelled={n: p for n, p in unlabelled.items() if n not in images}
    )


def _image(task: Entry, finder: ImageFinder) -> tuple[str, Path]:
    data = task["data"] if isinstance(task.get("data"), dict) else task
    for key, value in [(ORIGINAL, data.get(ORIGINAL)), *data.items()]:
        # Local storage is served as /data/local-files/?d=PATH. Any other query is a signature.
        written = unquote(values.text(value).rpartition("?d=")[2].partition("?")[0])
        if is_image(Path(written)) or (written and key == "image"):
            name, path = finder.locate(written)
            return (
                (name, path) if path.is_file() else finder.locate(_UPLOAD_PREFIX.sub("", written))
            )
    raise AerodetError("the task names no image file.")


def _regions(task: Entry, section: str, location: str) -> list[tuple[str, Entry]] | None:
    """Return a task's regions as JSON-MIN has them, or None if nobody has labelled it."""
    if "data" not in task:
        lists = [key for key, value in task.items() if isinstance(value, list)]
        listed = [pair for key in lists for pair in values.entries(task, key, location)]
        return listed if listed or task.get("annotation_id") else None
    submitted = [
        pair for pair in values.entries(task, section, location) if not pair[1].get("was_cancelled")
    ]
    if not submitted:
        return None
    # Of several people's work, that marked as the ground truth counts, or else the last.
    inner_location, annotation = max(
        reversed(submitted), key=lambda pair: bool(pair[1].get("ground_truth"))
    )
    regions: dict[str, tuple[str, Entry]] = {}
    for result_location, result in values.entries(annotation, "result", inner_location):
        if isinstance(value := result.get("value"), dict):
            # A region's shape and its class can be two results with one id.
            regions.setdefault(
                values.text(result.get("id")) or result_location, (result_location, {})
            )[1].update(result | value)
    return [pair for pair in regions.values() if {"x", "points", "rle"} & pair[1].keys()]


def _class(region: Entry) -> str:
    for key in *(key for key in region if key.endswith("labels")), "choices":
        match region.get(key):
            case [name, *_]:
                return values.text(name)
    raise AerodetError("the region has no label.")


def _corners(region: Entry, size: tuple[float, float] | None, points: PointBoxes) -> list[float]:
    if size is None:
        raise AerodetError("'original_width' and 'original_height' are needed to read percents.")

    def pixels(*keys: str) -> list[float]:
        return scaled([values.number(values.member(region, key)) for key in keys])

    def scaled(percents: list[float]) -> list[float]:
        return [value * size[index % 2] / 100 for index, value in enumerate(percents)]

    clockwise = values.number(region.get("rotation") or 0)
    if len(outline := values.pairs(region.get("points", []))) >= 6:
        return scaled(outline)
    if "radiusX" in region:
        x, y, rx, ry = pixels("x", "y", "radiusX", "radiusY")
        return values.rotated(x, y, 2 * rx, 2 * ry, -clockwise)
    if "height" in region:
        x, y, width, height = pixels("x", "y", "width", "height")
        # The box rotates about its first corner.
        centre = complex(x, y) + complex(width, height) * cmath.rect(0.5, math.radians(clockwise))
        return values.rotated(centre.real, centre.imag, width, height, -clockwise)
    if "x" in region:
        return points.around(*pixels("x", "y"))
    raise AerodetError("expected a rectangle, an ellipse, a polygon or a point, not a brush mask.")
