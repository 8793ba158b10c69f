"""YOLO's labels: a text file per image, in fractions of its size, and `data.yaml` for the rest.

A line is `class cx cy w h`, or `class x1 y1 x2 y2 ...` for an oriented box or a polygon.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from aerodet.errors import AerodetError
from aerodet.files import MAX_YAML_BYTES, checked_path, parse_yaml, read_text
from aerodet.formats import limits, problems, values
from aerodet.formats.class_names import listing, tidy
from aerodet.formats.folders import Pairing, child, find_pairings, read_pairs
from aerodet.formats.records import LabelledImage, Row, Split, collect_images, labelled
from aerodet.formats.sources import HORIZONTAL, ORIENTED, SPLIT_NAMES, Source
from aerodet.scenes.raster import Raster

Names = dict[int, str]

_NAMES_KEY = re.compile(r"""^[ \t"']*+(names|nc)["']?[ \t]*:""", re.MULTILINE | re.IGNORECASE)
_INDEX = r"\d{1,18}"
_LAYOUT = "Expected 'class cx cy w h' or 'class x1 y1 ... x4 y4', in fractions of the image."


def find(path: Path) -> list[Source]:
    if (file := _data_file(path)) and (sources := _described(file)):
        return sources
    pairings = find_pairings(path, ("labels",), ".txt")
    if not any(values.are_fractions(fields) for p in pairings for fields in _first_lines(p)):
        return []
    return [Source(p.labels, _kind([p]), partial(_read_undescribed, p), p.split) for p in pairings]


def _first_lines(pairing: Pairing) -> list[list[str]]:
    return [values.fields(text.strip().partition("\n")[0]) for text in pairing.samples()]


def _kind(pairings: Sequence[Pairing]) -> str:
    lines = [fields for pairing in pairings for fields in _first_lines(pairing)]
    return HORIZONTAL if lines and max(map(len, lines)) <= 5 else ORIENTED


def _data_file(path: Path) -> Path | None:
    files = [
        file
        for file in ([path] if path.is_file() else sorted(path.glob("[!.]*")))
        if file.suffix.lower() in (".yaml", ".yml")
        and _NAMES_KEY.search(read_text(file, limits.LABEL_BYTES))
    ]
    files = [file for file in files if file.stem.lower() == "data"] or files
    if len(files) > 1:
        raise AerodetError(f"Both {files[0]} and {files[1]} list classes. Give the path of one.")
    return files[0] if files else None


def _load(file: Path) -> dict[str, Any]:
    # Untyped, so that `no` and `007` stay names.
    document = parse_yaml(read_text(file, MAX_YAML_BYTES).expandtabs(2), file, typed=False)
    if not isinstance(document, dict):
        raise AerodetError(f"{file}: expected the keys train, val and names.")
    return {key.lower(): value for key, value in document.items() if value not in ("null", "~")}


def _names(document: dict[str, Any], file: Path) -> Names:
    listed, count = document.get("names"), document.get("nc")
    if count and not (isinstance(count, str) and re.fullmatch(_INDEX, count)):
        raise AerodetError(f"{file}: 'nc' must be the number of classes.")
    limits.check(file, int(count or 0), limits.CLASSES, "classes")
    if not listed:
        return {index: f"class_{index}" for index in range(int(count or 0))}
    if isinstance(listed, list):
        listed = {str(index): name for index, name in enumerate(listed)}
    if not isinstance(listed, dict) or not all(
        re.fullmatch(_INDEX, key) and isinstance(name, str) for key, name in listed.items()
    ):
        raise AerodetError(f"{file}: 'names' must be a list, or a map from 0, 1, ... to names.")
    if count and int(count) != len(listed):
        raise AerodetError(f"{file}: 'nc' is {count}, but 'names' has {len(listed)} classes.")
    return _tidied({int(key): name for key, name in listed.items()}, file)


def _tidied(names: Names, file: Path) -> Names:
    limits.check(file, len(names), limits.CLASSES, "classes")
    with problems.at(file):
        return {index: tidy(names[index]) for index in sorted(names)}


def _described(file: Path) -> list[Source]:
    """Return the splits that a `data.yaml` lists."""
    document, sources = _load(file), []
    names = _names(document, file)
    for key in filter(document.get, SPLIT_NAMES):
        entries = document[key] if isinstance(document[key], list) else [document[key]]
        root = document.get("path", "")
        if not all(isinstance(entry, str) for entry in (root, *entries)):
            raise AerodetError(f"{file}: 'path' and '{key}' must name folders or files.")
        with problems.at(file):
            paths = [_locate(file, root, entry) for entry in dict.fromkeys(entries)]
        if key != "test" or paths[0].exists():  # exports list a test split even without one
            kind = _kind([_pairing(path) for path in paths if path.is_dir()])
            read = partial(_read_described, file, paths, names)
            sources.append(Source(file, kind, read, SPLIT_NAMES[key]))
    return sources


def _path(written: str) -> str:
    return checked_path(written).replace("\\", "/")


def _locate(file: Path, root: str, entry: str) -> Path:
    """Find an entry below the stated root or, as data sets get moved, beside the file itself."""
    root, entry = _path(root), _path(entry)
    roots = file.parent / root, file.parent, file.absolute().parent.parent / root
    paths = [base / name for base in roots for name in (entry.removeprefix("../"), entry)]
    return next((path for path in paths if path.exists()), file.parent / entry)


def _pairing(images: Path) -> Pairing:
    """The labels of a folder of images are where its last `images` is changed to `labels`."""
    for folder in (images, *images.parents):
        if folder.name.lower() == "images" and (labels := child(folder.parent, "labels")):
            return Pairing(labels / images.relative_to(folder), ".txt", images)
    return Pairing(child(images, "labels") or images, ".txt", child(images, "images") or images)


def _read_described(file: Path, paths: Sequence[Path], names: Names) -> Split:
    parse = partial(_read_image, names)
    for path in paths:
        if not path.exists():
            raise AerodetError(f"{file}: it lists {path}, which does not exist.")
    if len(paths) == 1 and paths[0].is_dir():
        return _with_names(_pairing(paths[0]).read(parse), names)
    inputs = [
        found
        for path in paths
        for found in ([_pairing(path).images] if path.is_dir() else _listed(path, file))
    ]
    images = collect_images(inputs)
    labels = {folder: _pairing(folder).labels for folder in {p.parent for p in images.values()}}
    files = {name: labels[path.parent] / f"{path.stem}.txt" for name, path in images.items()}
    present = {name: path for name, path in files.items() if path.is_file()}
    return _with_names(read_pairs(images, present, parse, file.parent), names)


def _listed(list_file: Path, file: Path) -> list[Path]:
    images = []
    for place, line in values.lines(list_file):
        with problems.skippable(place):
            paths = [base / _path(line) for base in (list_file.parent, file.parent)]
            if not (path := next(filter(Path.is_file, paths), None)):
                raise AerodetError(f"the image {paths[0]} is missing.")
            images.append(path)
    return images


def _read_undescribed(pairing: Pairing) -> Split:
    names = _names_near(pairing.labels.absolute())
    return _with_names(pairing.read(partial(_read_image, names)), names)


def _names_near(labels: Path) -> Names:
    """Look for `data.yaml` or `classes.txt` from the labels up to the top of their data set."""
    for folder in (labels, *labels.parents)[labels.is_file() :]:
        if file := _data_file(folder):
            return _names(_load(file), file)
        for file in folder.glob("[Cc]lasses.txt"):
            return _tidied(dict(enumerate(line for _, line in values.lines(file))), file)
        if folder.name.lower() not in ("labels", "images", *SPLIT_NAMES):
            break
    return {}


def _with_names(split: Split, names: Names) -> Split:
    return replace(split, classes=tuple(dict.fromkeys(names.values())))


def _read_image(names: Names, name: str, image: Path, file: Path) -> LabelledImage:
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
    for place, line in lines:
        with problems.skippable(place):
            numbers = tuple(values.numbers(values.fields(line)))
            row = Row(place, _corners(numbers[1:], size), _class(numbers[0], names))
            rows.setdefault(numbers, row)  # as in YOLO, a repeated line is one object
    return labelled(name, image, file, list(rows.values()))


def _class(index: float, names: Names) -> str:
    if index < 0 or not index.is_integer():
        raise AerodetError(f"'{index:g}' is not a class number. {_LAYOUT}")
    if names and index not in names:
        known = listing((f"{number} {name}" for number, name in names.items()), len(names))
        raise AerodetError(f"unknown class {index:g}. The known classes are: {known}.")
    return names.get(int(index), f"class_{index:.0f}")


def _corners(numbers: Sequence[float], size: tuple[int, int]) -> list[float]:
    if len(numbers) < 4 or len(numbers) % 2:
        raise AerodetError(f"{len(numbers) + 1} fields. {_LAYOUT}")
    if not values.are_fractions([0, *numbers]):
        raise AerodetError(f"{max(numbers, key=abs):g} is far outside the image. {_LAYOUT}")
    pixels = [value * size[index % 2] for index, value in enumerate(numbers)]
    if len(pixels) > 4:
        return pixels
    x, y, width, height = pixels
    return values.upright(x - width / 2, y - height / 2, width, height)
