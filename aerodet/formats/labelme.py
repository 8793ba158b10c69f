"""The labels of labelme and X-AnyLabeling: one JSON file per image, with a list of shapes."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from aerodet.errors import AerodetError
from aerodet.files import read_json
from aerodet.formats import problems, values
from aerodet.formats.folders import find_marked
from aerodet.formats.points import PointBoxes
from aerodet.formats.records import LabelledImage, Row, labelled
from aerodet.formats.sources import Source

# X-AnyLabeling gives an ellipse as the corners of its box.
_OUTLINES = ("polygon", "rotation", "oriented_rectangle", "quadrilateral", "rectangle", "ellipse")


def find(path: Path) -> list[Source]:
    search = partial(find_marked, path, ("labels", "annotations"), ".json", parse=read_image)
    # After thousands of shapes, the image's path lies beyond the sampled start of the file.
    return search(['"shapes"', '"imagePath"']) or search(['"shapes"', '"shape_type"'])


def read_image(name: str, image: Path, file: Path) -> LabelledImage:
    document, points = read_json(file), PointBoxes(image)
    if not isinstance(document, dict) or "shapes" not in document:
        raise AerodetError(f"{file}: a labelme file needs the list 'shapes'.")
    rows: dict[object, Row] = {}
    for location, shape in values.entries(document, "shapes", file):
        with problems.skippable(location):
            label, group = values.member(shape, "label"), values.text(shape.get("group_id"))
            flag = values.difficulty(shape.get("difficult"))
            score = values.label_score(shape.get("score"))
            row = Row(location, _corners(shape, points), label, flag, score=score)
            # Polygons of one label and group are the pieces of one object.
            key = (label, group) if group and shape.get("shape_type") == "polygon" else location
            if key in rows:
                row = rows[key]._replace(corners=[*rows[key].corners, *row.corners])
            if label != "__ignore__":  # labelme's mark for pixels that belong to no class
                rows[key] = row
    size = values.stated_size(document.get("imageWidth"), document.get("imageHeight"))
    return labelled(name, image, file, list(rows.values()), size)


def _corners(shape: dict[str, Any], points: PointBoxes) -> list[float]:
    kind, numbers = shape.get("shape_type") or "polygon", values.pairs(shape.get("points"))
    match kind, numbers:
        case "rectangle" | "mask", [_, _, _, _]:  # a mask's points are its bounds
            return values.between(numbers)
        case "circle", [x, y, *rim] if len(rim) == 2:
            radius = math.dist((x, y), rim)
            return values.upright(x - radius, y - radius, 2 * radius, 2 * radius)
        case "point", [x, y]:
            return points.around(x, y)
    if kind in _OUTLINES and len(numbers) >= 6:
        return numbers
    raise AerodetError(f"a {values.shown(kind)} of {len(numbers) // 2} points outlines no object.")
