"""COCO's results: a JSON list with an `image_id`, `category_id`, `bbox` and `score` per detection.

`bbox` is x, y, w, h from the top left, or Detectron2's cx, cy, w, h, degrees counter-clockwise. An
oriented box is written as its extent, which any COCO tool reads, with its corners as
`segmentation`.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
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
    """The ids that a COCO label file gives to its images and classes."""

    images: Mapping[str, int | str] = {}
    classes: Mapping[str, int | str] = {}

    def in_order(self, labels: Mapping[str, Objects]) -> dict[str, Objects]:
        """Sort images by their ids, which is the order that COCO ranks equal scores in."""
        ids = {name: self.images.get(name, 0) for name in labels}
        order = sorted(labels, key=lambda name: (isinstance(ids[name], str), ids[name]))
        return {name: labels[name] for name in order}


ReadIds = Callable[[bool], CocoIds]
"""Returns the ids of the labels that suit upright detections, or else oriented ones."""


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
    ids = ids or CocoIds()
    categories = dict(ids.classes)
    unused = (number for number in itertools.count(1) if number not in ids.classes.values())
    categories |= {name: next(unused) for name in classes if name not in categories}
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


def read_results(path: Path, read_ids: ReadIds | None = None) -> Detections:
    """Read results. Those that give only numbers for images and classes need `read_ids`."""
    entries = read_json(path)
    if not isinstance(entries, list):
        raise AerodetError(f"{path}: COCO results are a list of detections. Is this a label file?")
    upright = not any(map(_is_oriented, entries))
    ids = read_ids(upright) if read_ids else CocoIds()
    images, categories = ({_text(key): name for name, key in part.items()} for part in ids)
    names, classes, rows, rotated = [], [], [], {}
    for row, entry in enumerate(entries):
        try:
            if not isinstance(entry, dict):
                raise ValueError("expected an object with keys")
            names.append(_image(entry, images))
            classes.append(_category(entry, categories))
            box, outline = (
                _numbers(entry["bbox"], "bbox"),
                _numbers(_outline(entry), "segmentation"),
            )
            [score] = _numbers([entry["score"]], "score")
            if len(box) not in (4, 5) or min(box[2:4]) < 0:
                raise ValueError("bbox needs 4 or 5 numbers, and no negative width or height")
            x, y, w, h = box[:4]
            corners = outline or [x, y, x + w, y, x + w, y + h, x, y + h]
            rows.append([*corners, score, w * h if upright else np.nan])
        except KeyError as error:
            raise AerodetError(f"{path}, detection {row + 1}: {error} is missing.") from None
        except ValueError as error:
            raise AerodetError(f"{path}, detection {row + 1}: {error}.") from None
        if len(box) == 5 and not outline:
            rotated[row] = box
    table = np.array(rows).reshape(-1, 10)
    points = table[:, :8].reshape(-1, 4, 2).copy()
    points[list(rotated)] = boxes_to_corners(list(rotated.values()))
    found = Objects.from_corners(untangle(points)[0], classes, table[:, 8], 0, table[:, 9])
    return Detections(by_image(names, found), tuple(dict.fromkeys(classes)), upright)


def _text(value: Any) -> str:
    """Return an id or a name as text, so that 1, 1.0 and "1" are the same."""
    if not isinstance(value, int | float | str) or value == "":
        raise ValueError(f"{json.dumps(value)} is no id or name")
    return value.strip() if isinstance(value, str) else str(value).removesuffix(".0")


def _numbers(values: Any, key: str) -> list[float]:
    with suppress(ValueError, TypeError, OverflowError):
        numbers = list(map(float, values))
        if isinstance(values, list) and isfinite(sum(numbers)):
            return numbers
    raise ValueError(f"{key} needs finite numbers, not {json.dumps(values)}")


def _image(entry: dict[str, Any], known: Mapping[str, str]) -> str:
    image = _text(entry["image_id"])
    if not known or entry["image_id"] == entry.get("image_name"):
        return _text(entry.get("image_name", image))
    if image not in known and not isinstance(entry["image_id"], str):
        raise ValueError(f"the labels have no image_id {image}")
    return known.get(image, image)


def _category(entry: dict[str, Any], known: Mapping[str, str]) -> str:
    if "category_name" in entry:
        return _text(entry["category_name"])
    number = _text(entry["category_id"])
    if number in known:
        return known[number]
    if known:
        raise ValueError(f"the labels have no category_id {number}, only {', '.join(known)}")
    raise ValueError(
        f"only the COCO label file can say which class category_id {number} is. Give that as "
        "the labels, or add a category_name"
    )


def _outline(entry: Any) -> list[Any]:
    """Return a `segmentation` that is one quadrilateral. A mask says nothing about the box."""
    match entry:
        case {"segmentation": [list(points)]} if len(points) == 8:
            return points
    return []


def _is_oriented(entry: Any) -> bool:
    match entry:
        case {"bbox": [_, _, _, _, _]}:
            return True
    return bool(_outline(entry))
