"""DOTA's labels: one text file per image, with `x1 y1 ... x4 y4 class difficulty` on each line."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from aerodet.errors import AerodetError
from aerodet.files import read_text, write_text
from aerodet.formats.records import LabelledImage, Split, checked, find_images
from aerodet.geometry.objects import Objects

logger = logging.getLogger(__name__)

LABEL_FOLDERS = ("labelTxt", "annfiles")

_HEADER = re.compile(r"[A-Za-z][\w ]*:")
_SEPARATOR = re.compile(r"[\s,]+")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_LAYOUT = "Expected 'x1 y1 x2 y2 x3 y3 x4 y4 class difficulty'."


def read_labels(path: Path, classes: Sequence[str] | None = None) -> Objects:
    """Read one label file. With `classes`, any other class name is an error."""
    rows, places = [], []
    for number, text in enumerate(read_text(path).split("\n"), 1):
        line = text.strip()
        if line and not _HEADER.match(line):
            places.append(f"{path}:{number}")
            rows.append(_parse(line, places[-1]))
    if not rows:
        return Objects.empty()
    corners, names, difficult = zip(*rows, strict=True)
    return checked(Objects.from_corners(corners, names, difficult=difficult), places, classes)


def _parse(line: str, place: str) -> tuple[list[float], str, int]:
    fields = _SEPARATOR.split(line.strip(","))
    if len(fields) < 9:
        raise AerodetError(f"{place}: only {len(fields)} fields. {_LAYOUT}")
    for field in fields[:8]:
        if not _NUMBER.fullmatch(field):
            raise AerodetError(f"{place}: '{field}' is not a number. {_LAYOUT}")
    words, difficult = fields[8:], 0
    if len(words) > 1 and _NUMBER.fullmatch(words[-1]):
        flag = words.pop()
        if float(flag) not in (0, 1, 2):
            raise AerodetError(f"{place}: the difficulty '{flag}' is not 0, 1 or 2. {_LAYOUT}")
        difficult = int(float(flag))
    if len(words) > 1 and _NUMBER.fullmatch(words[0]):
        raise AerodetError(f"{place}: more than 8 numbers before the class name. {_LAYOUT}")
    return [float(field) for field in fields[:8]], " ".join(words), difficult


def write_labels(path: Path, objects: Objects) -> None:
    rows = zip(objects.corners.reshape(-1, 8), objects.classes, objects.difficult, strict=True)
    lines = (
        f"{' '.join(map(str, corners.round(4).tolist()))} {name} {difficult}\n"
        for corners, name, difficult in rows
    )
    write_text(path, "".join(lines))


def label_folder(split: Path) -> Path | None:
    """Return where the folder of a split keeps its label files."""
    return next((split / name for name in LABEL_FOLDERS if (split / name).is_dir()), None)


def read_split(folder: Path, classes: Sequence[str] | None = None) -> Split:
    """Read `folder/images` and its labels. An image without a label file has no objects."""
    images = find_images(folder / "images")
    if not images:
        raise AerodetError(f"{folder / 'images'}: no images found.")
    labels = label_folder(folder)
    files = {} if labels is None else find_label_files(labels)
    for name in sorted(files.keys() - images.keys()):
        raise AerodetError(f"{files[name]}: its image is missing from {folder / 'images'}.")
    if labels is not None and (bare := sorted(images.keys() - files.keys())):
        logger.warning(
            "%s: %d of %d images have no label file and count as empty, such as %s.",
            *(folder, len(bare), len(images), images[bare[0]].name),
        )
    items = [
        LabelledImage(
            name, path, read_labels(files[name], classes) if name in files else Objects.empty()
        )
        for name, path in images.items()
    ]
    found = sorted({name for item in items for name in item.objects.classes.tolist()})
    return Split(items, tuple(found if classes is None else classes))


def find_label_files(folder: Path) -> dict[str, Path]:
    """Return the label files in and below `folder`, by the id of their image."""
    return {
        path.relative_to(folder).with_suffix("").as_posix(): path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() == ".txt" and not path.name.startswith(".")
    }
