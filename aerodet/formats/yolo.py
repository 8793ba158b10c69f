"""YOLO's labels: a text file per image, in fractions of its size, and `data.yaml` for the rest.

A line is `class cx cy w h`, or `class x1 y1 x2 y2 ...` for an oriented box or a polygon.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from aerodet.errors import AerodetError
from aerodet.files import MAX_YAML_BYTES, checked_path, read_text
from aerodet.formats import problems, values
from aerodet.formats.class_names import listing
from aerodet.formats.folders import Pairing, child, find_pairings, read_pairs, samples
from aerodet.formats.records import LabelledImage, Row, Split, collect_images, labelled
from aerodet.formats.sources import HORIZONTAL, ORIENTED, SPLIT_NAMES, Source
from aerodet.formats.yolo_lines import LAYOUT, LineForm, is_yolo, line_form, sample_lines
from aerodet.formats.yolo_names import Names, data_file, listed_names, load, names_near
from aerodet.scenes.raster import Raster

_SETTING = re.compile(r"^[ \t]*(\w+)[ \t]*=(.*)$", re.MULTILINE)


def find(path: Path) -> list[Source]:
    if file := data_file(path):
        document = load(file)
        if sources := _listed_splits(file, document, listed_names(document, file)):
            return sources
    if sources := _darknet_splits(path):
        return sources
    pairings = find_pairings(path, ("labels",), ".txt")
    if not any(is_yolo(line) for p in pairings for line in sample_lines(p.samples())):
        return []
    return [Source(p.labels, _kind([p]), partial(_read_without_yaml, p), p.split) for p in pairings]


def _kind(pairings: Sequence[Pairing], keypoint_values: int = 0) -> str:
    lines = sample_lines(text for pairing in pairings for text in pairing.samples())
    return HORIZONTAL if line_form(lines, keypoint_values).upright else ORIENTED


def _darknet_splits(path: Path) -> list[Source]:
    """Return the splits of Darknet's `obj.data`, if it lists several."""
    for file in sorted(path.glob("[!.]*.data")):
        settings = _SETTING.findall(read_text(file, MAX_YAML_BYTES))
        document = {key.lower(): value.strip() for key, value in settings}
        if len(document.keys() & SPLIT_NAMES) > 1:
            return _listed_splits(file, document, names_near(path.absolute()))
    return []


def _keypoint_values(document: dict[str, Any], file: Path) -> int:
    """Return how many numbers follow each box in a data set of poses."""
    with problems.at(f"{file}: 'kpt_shape'"):
        shape = values.numbers(document.get("kpt_shape") or [0])
    return max(0, int(math.prod(shape[:2])))


def _listed_splits(file: Path, document: dict[str, Any], names: Names) -> list[Source]:
    """Return the splits that a `data.yaml` lists."""
    sources, extra = [], _keypoint_values(document, file)
    for key in filter(document.get, SPLIT_NAMES):
        # Ultralytics needs a val split, so a data set without one names its train split again.
        if key == "val" and document[key] == document.get("train"):
            continue
        entries = document[key] if isinstance(document[key], list) else [document[key]]
        root = document.get("path", "")
        if not all(isinstance(entry, str) for entry in (root, *entries)):
            raise AerodetError(f"{file}: 'path' and '{key}' must name folders or files.")
        with problems.at(file):
            paths = [_locate(file, root, entry) for entry in dict.fromkeys(entries)]
        if key != "test" or paths[0].exists():  # exports list a test split even without one
            kind = _kind([_pairing(path) for path in paths if path.is_dir()], extra)
            read = partial(_read_listed_split, file, paths, names, extra)
            sources.append(Source(file, kind, read, SPLIT_NAMES[key]))
    return sources


def _path(written: str) -> str:
    return checked_path(written).replace("\\", "/")


def _locate(file: Path, root: str, entry: str) -> Path:
    """Find an entry below the stated root or, as data sets get moved, beside the file itself."""
    root, entry = _path(root), _path(entry)
    roots = file.parent / root, file.parent, file.absolute().parent.parent / root
    paths = [base / name for base in roots for name in (entry.removeprefix("../"), entry)]
    # Darknet's paths start at the program's own folder, as in `data/train.txt`.
    paths += _shortened(file.parent, entry) if entry.lower().endswith(".txt") else []
    return next((path for path in paths if path.exists()), file.parent / entry)


def _shortened(folder: Path, written: str) -> list[Path]:
    """Return candidates for a path in `folder`, dropping its leading folders one by one."""
    parts = [part for part in written.split("/") if part not in ("", ".", "..")]
    return [folder.joinpath(*parts[start:]) for start in range(len(parts))]


def _pairing(images: Path) -> Pairing:
    """The labels of a folder of images are where its last `images` is changed to `labels`."""
    for folder in (images, *images.parents):
        if folder.name.lower() == "images" and (labels := child(folder.parent, "labels")):
            return Pairing(labels / images.relative_to(folder), ".txt", images)
    return Pairing(child(images, "labels") or images, ".txt", child(images, "images") or images)


def _read_listed_split(file: Path, paths: Sequence[Path], names: Names, extra: int) -> Split:
    for path in paths:
        if not path.exists():
            raise AerodetError(f"{file}: it lists {path}, which does not exist.")
    if len(paths) == 1 and paths[0].is_dir():
        return _read_pairing(_pairing(paths[0]), names, extra)
    inputs = [
        image_path
        for path in paths
        for image_path in ([_pairing(path).images] if path.is_dir() else _listed(path, file))
    ]
    images = collect_images(inputs)
    labels = {folder: _pairing(folder).labels for folder in {p.parent for p in images.values()}}
    files = {name: labels[path.parent] / f"{path.stem}.txt" for name, path in images.items()}
    present = {name: path for name, path in files.items() if path.is_file()}
    parse = partial(_read_image, names, line_form(sample_lines(samples(present.values())), extra))
    return _with_names(read_pairs(images, present, parse, file.parent), names)


def _listed(list_file: Path, file: Path) -> list[Path]:
    images = []
    for location, line in values.lines(list_file):
        with problems.skippable(location):
            bases = list_file.parent, file.parent
            paths = [base / _path(line) for base in bases]
            paths += [path for base in bases for path in _shortened(base, _path(line))]
            if not (path := next(filter(Path.is_file, paths), None)):
                raise AerodetError(f"the image {paths[0]} is missing.")
            images.append(path)
    return images


def _read_without_yaml(pairing: Pairing) -> Split:
    return _read_pairing(pairing, names_near(pairing.labels.absolute()))


def _read_pairing(pairing: Pairing, names: Names, extra: int = 0) -> Split:
    form = line_form(sample_lines(pairing.samples()), extra)
    return _with_names(pairing.read(partial(_read_image, names, form)), names)


def _with_names(split: Split, names: Names) -> Split:
    return replace(split, classes=tuple(dict.fromkeys(names.values())))


def _read_image(names: Names, form: LineForm, name: str, image: Path, file: Path) -> LabelledImage:
    lines = list(values.lines(file))
    if not lines:
        return labelled(name, image, file, [])
    if not image.is_file():
        raise AerodetError(
            f"{file}: its image is missing from {image.parent}. YOLO's labels need its size."
        )
    with Raster(image) as raster:
        size = raster.width, raster.height
    rows: dict[tuple[float, ...], Row] = {}
    for location, line in lines:
        with problems.skippable(location):
            numbers = tuple(values.numbers(values.fields(line)))
            row = Row(location, form.corners(numbers[1:], size), _class(numbers[0], names))
            rows.setdefault(numbers, row)  # as in YOLO, a repeated line is one object
    return labelled(name, image, file, list(rows.values()))


def _class(index: float, names: Names) -> str:
    if index < 0 or not index.is_integer():
        raise AerodetError(f"'{index:g}' is not a class number. {LAYOUT}")
    if names and index not in names:
        known = listing((f"{number} {name}" for number, name in names.items()), len(names))
        raise AerodetError(f"unknown class {index:g}. The known classes are: {known}.")
    return names.get(int(index), f"class_{index:.0f}")
