"""COCO's labels: one JSON file per split, with boxes of 4 or 5 values or with polygons."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

from aerodet.errors import AerodetError
from aerodet.files import checked_path, read_json, read_text
from aerodet.formats import limits, problems, values
from aerodet.formats.class_names import tidy
from aerodet.formats.folders import IMAGE_FOLDERS, child, folded
from aerodet.formats.records import Row, Split, labelled
from aerodet.formats.sources import HORIZONTAL, ORIENTED, SPLIT_NAMES, Source

Entry = dict[str, Any]

_ANGLE = re.compile(r'"(bbox"\s*:\s*\[([^][,]*+,){4}|rotation"\s*:[-\s0.]*[1-9])')
_POLYGON = re.compile(r'"segmentation"\s*:\s*\[[\s[]*[-\d"]')
# This many turned boxes, none by more than 2π, are taken for radians.
_TELLING_ANGLES = 5
# The folders of an image's path that are compared, from its end.
_PATH_DEPTH = 32


def find(path: Path) -> list[Source]:
    folders = [path, child(path, "annotations"), child(path, "labels")]
    files = [path] if path.is_file() else [f for d in folders if d for f in sorted(d.glob("*"))]
    kinds = {
        file: found
        for file in files
        if file.suffix.lower() == ".json" and file.name[0] != "." and (found := _kinds(file))
    }
    return [
        Source(file, kind, partial(read, file, kind), split_of(file) if len(kinds) > 1 else "all")
        for file, found in kinds.items()
        for kind in found
    ]


def _kinds(file: Path) -> list[str]:
    """Return the kinds of box in a COCO file, and none for any other, without parsing it."""
    text = read_text(file)
    if '"file_name"' not in text and not ('"annotations"' in text and '"categories"' in text):
        return []
    if _ANGLE.search(text):
        return [ORIENTED]
    return [ORIENTED, HORIZONTAL] if _POLYGON.search(text) else [HORIZONTAL]


def split_of(file: Path) -> str:
    """Return the split that a name such as `instances_val2017.json` mentions, or `all`."""
    words = re.findall("[a-z]+", file.stem.lower())
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "all")


def read(file: Path, kind: str = ORIENTED, folders: Sequence[Path] = ()) -> Split:
    """Read a COCO file whose images are in one of `folders`; by default, in the usual places.

    For oriented labels a polygon is preferred to a `bbox` of 4 values.
    """
    document = read_json(file)
    if not isinstance(document, dict) or "images" not in document:
        raise AerodetError(f"{file}: a COCO file needs the list 'images'.")
    classes = _categories(document, file)
    images = _images(document, file, folders or _image_folders(file))
    rows: dict[str, list[Row]] = {key: [] for key in images}
    angles = []
    for place, entry in _entries(document, "annotations", file):
        with problems.skippable(place):
            image, category = values.member(entry, "image_id"), values.member(entry, "category_id")
            if image not in rows:
                raise AerodetError(f"image_id {image:.100} is not in 'images'.")
            if category not in classes:
                raise AerodetError(f"category_id {category:.100} is not in 'categories'.")
            box = values.numbers(entry.get("bbox") or [])
            flag = values.difficulty(entry.get("iscrowd") or entry.get("difficult", 0))
            corners = _corners(box, entry, kind)
            area = values.number(entry["area"]) if entry.get("area") else math.nan
            rows[image].append(Row(place, corners, classes[category]["name"], flag, area))
            angles += box[4:]
    turned = [abs(angle) for angle in angles if angle]
    if len(turned) >= _TELLING_ANGLES and max(turned) <= 2 * math.pi:
        problems.error(
            f"{file}: no angle is above {max(turned):.2f}, so they may be radians. 5 values mean "
            "cx, cy, w, h, degrees counter-clockwise. Convert them, or give polygons instead."
        )
    return Split(
        [labelled(e["name"], e["path"], file, rows[key], e["size"]) for key, e in images.items()],
        tuple(dict.fromkeys(entry["name"] for entry in classes.values())),
        {entry["name"]: entry["id"] for entry in images.values()},
        {entry["name"]: entry["id"] for entry in classes.values()},
    )


def _entries(document: Entry, section: str, file: Path) -> Iterator[tuple[str, Entry]]:
    entries = document.get(section) or []
    if not isinstance(entries, list):
        raise AerodetError(f"{file}: '{section}' must be a list.")
    for index, entry in enumerate(entries):
        place = f"{file}, {section}[{index}]"
        if isinstance(entry, dict):
            yield place, entry
        else:
            problems.error(f"{place}: expected an object with keys.")


def _categories(document: Entry, file: Path) -> dict[str, Entry]:
    classes: dict[str, Entry] = {}
    for place, entry in _entries(document, "categories", file):
        with problems.skippable(place):
            key, name = values.member(entry, "id"), tidy(values.member(entry, "name"))
            if classes.setdefault(key, {"id": entry["id"], "name": name})["name"] != name:
                raise AerodetError(f"its id is already that of '{classes[key]['name']}'.")
    limits.check(file, len(classes), limits.CLASSES, "classes")
    return dict(sorted(classes.items(), key=lambda item: (len(item[0]), item[0])))


def _images(document: Entry, file: Path, folders: Sequence[Path]) -> dict[str, Entry]:
    """Return the entries by their key, with our id as `name`, the `path` and the stated `size`."""

    @cache
    def listing(folder: Path) -> dict[str, Path]:
        paths = list(folder.glob("*"))
        return {folded(path.name): path for path in paths} | {path.name: path for path in paths}

    def locate(parts: tuple[str, ...]) -> tuple[tuple[str, ...], Path]:
        # A path from another computer is shortened until it names a file here.
        for start in range(len(parts))[-_PATH_DEPTH:]:
            for folder in folders:
                present = listing(folder.joinpath(*parts[start:-1]))
                if path := present.get(parts[-1]) or present.get(folded(parts[-1])):
                    return (*parts[start:-1], path.stem), path
        return (*parts[:-1], PurePosixPath(parts[-1]).stem), folders[0].joinpath(*parts)

    images: dict[str, Entry] = {}
    names = set()
    for place, entry in _entries(document, "images", file):
        with problems.skippable(place):
            key = values.member(entry, "id")
            written = re.split(r"[\\/]", checked_path(values.member(entry, "file_name")))
            parts, path = locate(tuple(p for p in written if p not in ("", ".", "..")) or ("?",))
            name = "/".join(parts).removeprefix("images/")
            if key in images or name in names:
                raise AerodetError(f"the id {key:.100} or the image '{name}' is listed twice.")
            names.add(name)
            size = values.stated_size(entry.get("width"), entry.get("height"))
            images[key] = {"id": entry["id"], "name": name, "path": path, "size": size}
    return images


def _image_folders(file: Path) -> list[Path]:
    """Return where a file's images may be, those of its own split first."""
    split, file = split_of(file), file.absolute()
    roots = [file.parent]
    if file.parent.name.lower() in ("annotations", "labels"):
        roots.append(file.parent.parent)
    names = [file.stem.rpartition("_")[2], *(n for n, s in SPLIT_NAMES.items() if s == split)]
    shared = [folder for root in roots for folder in (child(root, *IMAGE_FOLDERS), root) if folder]
    own = [child(folder, *names) for folder in shared]
    own = [child(folder, *IMAGE_FOLDERS) or folder for folder in own if folder]
    return [folder for folder in (*own, *shared, child(file.parent, "data")) if folder]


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
    if len(box) != 4:
        raise AerodetError(f"'bbox' has {len(box)} values. Expected x, y, w, h or 5 with an angle.")
    x, y, width, height = box
    turn = attributes.get("rotation") if isinstance(attributes, dict) else 0
    return values.turned_as_in_cvat(x, y, width, height, turn)
