"""COCO's results: a JSON list with an `image_id`, `category_id`, `bbox` and `score` per detection.

`bbox` is x, y, w, h from the top left, or Detectron2's cx, cy, w, h, degrees counter-clockwise. An
oriented box is written as its extent, which any COCO tool reads, with its corners as
`segmentation`.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aerodet.errors import AerodetError
from aerodet.files import read_json, replacing
from aerodet.formats.found import Detections, by_image
from aerodet.geometry.boxes import boxes_to_corners, envelopes
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import untangle


class CocoIds(NamedTuple):
    """The numbers that a COCO label file gives to its images and classes."""

    images: Mapping[str, int]
    classes: Mapping[str, int]


def write_results(
    path: Path,
    detections: Iterable[tuple[str, Objects]],
    classes: Sequence[str],
    upright: bool,
    ids: CocoIds | None = None,
) -> int:
    """Write the detections as the images come, and return their number.

    Without `ids`, an image goes by its id as text and the classes count from 1. Either way
    `image_name` and `category_name` let the file be read without the labels.
    """
    ids = ids or CocoIds({}, {})
    categories = dict(ids.classes)
    for name in classes:
        categories.setdefault(name, max(categories.values(), default=0) + 1)
    count = 0
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write("[")
        for image, found in detections:
            boxes = envelopes(found.corners)
            boxes[:, 2:] -= boxes[:, :2]
            columns = found.classes, found.scores, boxes, found.corners.reshape(-1, 1, 8)
            for name, score, box, outline in zip(*(c.tolist() for c in columns), strict=True):
                entry = {
                    "image_id": ids.images.get(image, image),
                    "category_id": categories[name],
                    "bbox": box,
                    "score": score,
                    "image_name": image,
                    "category_name": name,
                } | ({} if upright else {"segmentation": outline})
                file.write((",\n" if count else "\n") + json.dumps(entry))
                count += 1
        file.write("\n]\n")
    return count


def read_results(path: Path, ids: CocoIds | None = None) -> Detections:
    """Read results. Those that give only numbers for images and classes need the labels' `ids`."""
    entries = read_json(path)
    if not isinstance(entries, list):
        raise AerodetError(f"{path}: COCO results are a list of detections. Is this a label file?")
    ids = ids or CocoIds({}, {})
    images, categories = ({number: name for name, number in part.items()} for part in ids)
    names, classes, rows, rotated, upright = [], [], [], {}, True
    for row, entry in enumerate(entries):
        try:
            names.append(_image(entry, images))
            classes.append(_category(entry, categories))
            box, outline = [float(value) for value in entry["bbox"]], _outline(entry)
            if len(box) not in (4, 5) or min(box[2:4]) < 0:
                raise ValueError("bbox needs 4 or 5 numbers, and no negative width or height")
            x, y, w, h = box[:4]
            oriented = bool(outline) or len(box) == 5
            corners = outline or [x, y, x + w, y, x + w, y + h, x, y + h]
            rows.append([*corners, float(entry["score"]), np.nan if oriented else w * h])
            if not isfinite(sum(box) + sum(rows[-1][:9])):
                raise ValueError("a number is not finite")
        except KeyError as error:
            raise AerodetError(f"{path}, detection {row + 1}: {error} is missing.") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise AerodetError(f"{path}, detection {row + 1}: {error}.") from None
        upright &= not oriented
        if len(box) == 5 and not outline:
            rotated[row] = box
    table = np.array(rows).reshape(-1, 10)
    points = table[:, :8].reshape(-1, 4, 2).copy()
    points[list(rotated)] = boxes_to_corners(list(rotated.values()))
    found = Objects.from_corners(untangle(points)[0], classes, table[:, 8], 0, table[:, 9])
    return Detections(by_image(names, found), tuple(dict.fromkeys(classes)), upright)


def _image(entry: dict[str, Any], known: Mapping[int, str]) -> str:
    image = entry["image_id"]
    if known and not isinstance(image, str):
        if image not in known:
            raise ValueError(f"the labels have no image_id {image}")
        return known[image]
    return str(entry.get("image_name", image))


def _category(entry: dict[str, Any], known: Mapping[int, str]) -> str:
    if "category_name" in entry:
        return str(entry["category_name"])
    number = entry["category_id"]
    if number in known:
        return known[number]
    if known:
        listed = ", ".join(map(str, known))
        raise ValueError(f"the labels have no category_id {number!r}, only {listed}")
    raise ValueError(
        f"only the COCO label file can say which class category_id {number!r} is. Give that as "
        "the labels, or add a category_name"
    )


def _outline(entry: dict[str, Any]) -> list[float] | None:
    """Return a `segmentation` that is one quadrilateral. A mask says nothing about the box."""
    match entry.get("segmentation"):
        case [list(points)] if len(points) == 8:
            return [float(value) for value in points]
    return None
