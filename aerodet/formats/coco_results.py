"""COCO's results: a JSON list with an `image_id`, `category_id`, `bbox` and `score` per detection.

`bbox` is x, y, w, h from the top left, or Detectron2's cx, cy, w, h, degrees counter-clockwise. An
oriented box is written as its envelope, which any COCO tool reads, with its corners as
`segmentation`.
"""

import itertools
import json
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aerodet.errors import AerodetError
from aerodet.files import read_json
from aerodet.formats import limits, values
from aerodet.formats.class_names import checked_name, listing
from aerodet.formats.detection_set import Detections, by_image
from aerodet.geometry.boxes import boxes_to_corners, envelopes
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import untangle
from aerodet.outputs import writing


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
"""Returns the labels' ids. Its argument says whether the detections are horizontal boxes."""


def write_results(
    path: Path,
    detections: Iterable[tuple[str, Objects]],
    classes: Sequence[str],
    upright: bool,
    ids: CocoIds | None = None,
    *,
    overwrite: bool = False,
) -> int:
    """Write the detections as the images come, and return their number.

    Without `ids`, an image's `image_id` is its name, and the classes count from 1. Either way
    `image_name` and `category_name` let the file be read without the labels.
    """
    ids = ids or CocoIds()
    categories = dict(ids.classes)
    taken = set(categories.values())
    unused = (number for number in itertools.count(1) if number not in taken)
    categories |= {name: next(unused) for name in classes if name not in categories}
    count = 0
    with writing(path, overwrite=overwrite) as partial, partial.open("w", encoding="utf-8") as file:
        file.write("[")
        for image, objects in detections:
            boxes = envelopes(objects.corners)
            boxes[:, 2:] -= boxes[:, :2]
            columns = objects.classes, objects.scores, boxes, objects.corners.reshape(-1, 1, 8)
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


def read_results(
    path: Path, read_ids: ReadIds | None = None, ids_as_names: bool = False
) -> Detections:
    """Read results. Those that give only numbers for classes need `read_ids` or `ids_as_names`."""
    entries = read_json(path)
    if not isinstance(entries, list):
        raise AerodetError(f"{path}: COCO results are a list of detections. Is this a label file?")
    upright = not any(map(_is_oriented, entries))
    ids = read_ids(upright) if read_ids else CocoIds()
    images, categories = ({values.text(key): name for name, key in part.items()} for part in ids)
    names, classes, rows, oriented_rows, boxes = [], [], array("d"), [], array("d")
    for row, entry in enumerate(entries):
        try:
            if not isinstance(entry, dict):
                raise AerodetError("expected an object with keys.")
            names.append(_image(entry, images))
            classes.append(_category(entry, categories, ids_as_names))
            box = values.numbers(entry["bbox"], limits.DETECTED_COORDINATE)
            outline = values.numbers(_outline(entry), limits.DETECTED_COORDINATE)
            score = values.number(entry["score"], limits.DETECTED_COORDINATE)
            if len(box) not in (4, 5) or min(box[2:4]) < 0:
                raise AerodetError("bbox needs 4 or 5 numbers, and no negative width or height.")
        except KeyError as error:
            raise AerodetError(f"{path}, detection {row + 1}: {error} is missing.") from None
        except AerodetError as error:
            raise AerodetError(f"{path}, detection {row + 1}: {error}") from None
        x, y, w, h = box[:4]
        rows.extend(outline or values.upright(x, y, w, h))
        rows.extend((score, w * h if upright else np.nan))
        if len(box) == 5 and not outline:
            oriented_rows.append(row)
            boxes.extend(box)
    distinct = tuple(dict.fromkeys(classes))
    limits.check(path, len(distinct), limits.CLASSES, "classes")
    table = np.reshape(rows, (-1, 10))
    points = table[:, :8].reshape(-1, 4, 2).copy()
    points[oriented_rows] = boxes_to_corners(np.reshape(boxes, (-1, 5)))
    objects = Objects.from_corners(untangle(points)[0], classes, table[:, 8], 0, table[:, 9])
    return Detections(by_image(names, objects), distinct, upright)


def _image(entry: dict[str, Any], known: Mapping[str, str]) -> str:
    image = values.member(entry, "image_id")
    if not known or entry["image_id"] == entry.get("image_name"):
        return values.member(entry, "image_name") if "image_name" in entry else image
    if image not in known and not isinstance(entry["image_id"], str):
        raise AerodetError(f"the labels have no image_id {image:.100}.")
    return known.get(image, image)


def _category(entry: dict[str, Any], known: Mapping[str, str], ids_as_names: bool) -> str:
    if "category_name" in entry:
        return checked_name(values.member(entry, "category_name"))
    number = values.member(entry, "category_id")
    if number in known:
        return known[number]
    if ids_as_names:
        return checked_name(number)
    if known:
        raise AerodetError(
            f"the labels have no category_id {number:.100}, only {listing(known, len(known))}."
        )
    raise AerodetError(
        f"only the COCO label file can say which class category_id {number:.100} is. Give that "
        "as the labels, or add a category_name."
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
