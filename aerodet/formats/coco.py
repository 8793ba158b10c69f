"""COCO's labels: one JSON file per split, with boxes of 4 or 5 values or with polygons."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from aerodet.errors import AerodetError
from aerodet.files import read_json, read_text
from aerodet.formats import limits, masks, problems, values
from aerodet.formats.class_names import tidy
from aerodet.formats.image_paths import ImageFinder, files_near, image_folders, split_of
from aerodet.formats.records import Row, Split, labelled
from aerodet.formats.sources import HORIZONTAL, ORIENTED, Source

Entry = dict[str, Any]

_ANGLE = re.compile(r'"(bbox"\s*:\s*\[([^][,]*+,){4}|rotation"\s*:[-\s0.]*[1-9])')
_POLYGON = re.compile(r'"segmentation"\s*:\s*\[[\s[]*[-\d"]|"counts"\s*:')
# With this many non-zero angles and none above 2π, the angles are suspected to be radians.
_MIN_ANGLES_FOR_RADIANS = 5


def find(path: Path) -> list[Source]:
    kinds_of = {file: kinds for file in files_near(path, ".json") if (kinds := _kinds(file))}
    return [
        Source(
            file, kind, partial(read, file, kind), split_of(file) if len(kinds_of) > 1 else "all"
        )
        for file, kinds in kinds_of.items()
        for kind in kinds
    ]


def _kinds(file: Path) -> list[str]:
    """Return the kinds of box in a COCO file, and none for any other, without parsing it."""
    text = read_text(file)
    if '"file_name"' not in text and not ('"annotations"' in text and '"categories"' in text):
        return []
    if _ANGLE.search(text):
        return [ORIENTED]
    return [ORIENTED, HORIZONTAL] if _POLYGON.search(text) else [HORIZONTAL]


def read(file: Path, kind: str = ORIENTED, folders: Sequence[Path] = ()) -> Split:
    """Read a COCO file whose images are in one of `folders`; by default, in the usual places.

    For oriented labels a polygon or a mask is preferred to a `bbox` of 4 values.
    """
    document = read_json(file)
    if not isinstance(document, dict) or "images" not in document:
        raise AerodetError(f"{file}: a COCO file needs the list 'images'.")
    classes = _categories(document, file)
    images = _images(document, file, folders or image_folders(file))
    rows: dict[str, list[Row]] = {key: [] for key in images}
    angles, entries = [], list(values.entries(document, "annotations", file))
    all_crowds = all(entry.get("iscrowd") for _, entry in entries)
    for location, entry in entries:
        with problems.skippable(location):
            image, category = values.member(entry, "image_id"), values.member(entry, "category_id")
            if image not in rows:
                raise AerodetError(f"image_id {image:.100} is not in 'images'.")
            if category not in classes:
                raise AerodetError(f"category_id {category:.100} is not in 'categories'.")
            box = values.numbers(entry.get("bbox") or [])
            crowd = entry.get("iscrowd") if not (all_crowds or _is_cvat_mask(entry)) else 0
            flag = values.difficulty(crowd or entry.get("difficult", 0))
            corners = _corners(box, entry, kind)
            area = values.number(entry["area"]) if entry.get("area") else math.nan
            score = values.label_score(entry.get("score"))
            rows[image].append(Row(location, corners, classes[category]["name"], flag, area, score))
            angles += box[4:]
    nonzero = [abs(angle) for angle in angles if angle]
    if len(nonzero) >= _MIN_ANGLES_FOR_RADIANS and max(nonzero) <= 2 * math.pi:
        problems.error(
            f"{file}: no angle is above {max(nonzero):.2f}, so they may be radians. 5 values mean "
            "cx, cy, w, h, degrees counter-clockwise. Convert them, or give polygons instead."
        )
    classes = _without_parents(classes, {row.name for part in rows.values() for row in part})
    return Split(
        [labelled(e["name"], e["path"], file, rows[key], e["size"]) for key, e in images.items()],
        tuple(dict.fromkeys(entry["name"] for entry in classes.values())),
        {entry["name"]: entry["id"] for entry in images.values()},
        {entry["name"]: entry["id"] for entry in classes.values()},
    )


def _is_cvat_mask(entry: Entry) -> bool:
    """CVAT marks every mask as a crowd, since COCO encodes only crowds by run lengths."""
    match entry:
        case {"segmentation": {"counts": _}, "attributes": {"occluded": _}}:
            return True
    return False


def _without_parents(classes: dict[str, Entry], used: set[str]) -> dict[str, Entry]:
    """Leave out a category that only groups others, as Roboflow's project name does."""
    parents = {
        parent
        for entry in classes.values()
        if (parent := values.text(entry.get("supercategory"))) != entry["name"]
    }
    return {key: e for key, e in classes.items() if e["name"] in used or e["name"] not in parents}


def _categories(document: Entry, file: Path) -> dict[str, Entry]:
    classes: dict[str, Entry] = {}
    for location, entry in values.entries(document, "categories", file):
        with problems.skippable(location):
            key, name = values.member(entry, "id"), tidy(values.member(entry, "name"))
            if classes.setdefault(key, entry | {"name": name})["name"] != name:
                raise AerodetError(f"its id is already that of '{classes[key]['name']}'.")
    limits.check(file, len(classes), limits.CLASSES, "classes")
    return dict(sorted(classes.items(), key=lambda item: (len(item[0]), item[0])))


def _images(document: Entry, file: Path, folders: Sequence[Path]) -> dict[str, Entry]:
    """Return the entries by their key, with our id as `name`, the `path` and the stated `size`."""

    images: dict[str, Entry] = {}
    names, finder = set(), ImageFinder(folders)
    for location, entry in values.entries(document, "images", file):
        with problems.skippable(location):
            key = values.member(entry, "id")
            written = (
                "filename" if "filename" in entry and "file_name" not in entry else "file_name"
            )
            name, path = finder.locate(values.member(entry, written))
            if key in images or name in names:
                raise AerodetError(f"the id {key:.100} or the image '{name}' is listed twice.")
            names.add(name)
            size = values.stated_size(entry.get("width"), entry.get("height"))
            images[key] = {"id": entry["id"], "name": name, "path": path, "size": size}
    return images


def _corners(box: list[float], entry: Entry, kind: str) -> list[float]:
    segmentation, attributes = entry.get("segmentation"), entry.get("attributes")
    if len(box) == 5:
        return values.rotated(*box)
    if isinstance(segmentation, list) and any(segmentation) and (kind == ORIENTED or not box):
        rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
        points = [value for ring in rings for value in values.numbers(ring)]
        if any(len(ring) % 2 for ring in rings):
            raise AerodetError("a polygon has an odd number of coordinates.")
        if len(points) >= 6:
            return points
    match segmentation:
        case {"counts": counts, "size": [height, _]} if counts and (kind == ORIENTED or not box):
            runs = masks.unpacked(counts) if isinstance(counts, str) else values.numbers(counts)
            # The runs go down the columns.
            return masks.hull(runs, values.number(height))[:, ::-1].ravel().tolist()
    if len(box) != 4:
        raise AerodetError(f"'bbox' has {len(box)} values. Expected x, y, w, h or 5 with an angle.")
    x, y, width, height = box
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else 0
    return values.rotated_as_in_cvat(x, y, width, height, rotation)
