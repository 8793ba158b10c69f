"""Tables of horizontal boxes, one per row: Roboflow's two kinds of CSV, and DeepForest's."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from aerodet.errors import AerodetError
from aerodet.formats import problems, values
from aerodet.formats.choices import current_options
from aerodet.formats.folders import samples
from aerodet.formats.image_paths import ImageFinder, files_near, image_folders, split_of
from aerodet.formats.records import LabelledImage, Row, Split, labelled
from aerodet.formats.sources import HORIZONTAL, Source
from aerodet.formats.spreadsheets import as_written, read_columns

_BOX = ("xmin", "ymin", "xmax", "ymax")
_SIZE = ("width", "height")
_IMAGE = (
    *("filename", "file_name", "file name", "image_path", "image path", "image_name", "image_id"),
    *("image", "path", "file"),
)
_CLASS = ("class", "label", "class_name", "category", "name")
_HEADER = re.compile(r"^(?=.*y_?max)(?=.*x_?min)", re.IGNORECASE | re.MULTILINE)
# Keras RetinaNet's tables, which Roboflow also exports, have these columns and no header.
_RETINANET = ("filename", *_BOX, "class")
_RETINANET_ROW = re.compile(
    r'\s*+[^,;\t\n]+\.[A-Za-z]\w{2,3}"?([,;\t])(?:[-+\d.eE" ]*\1){4}[^,;\t\n]*\1?(?:\n|$)'
)


def find(path: Path) -> list[Source]:
    files = [f for f in files_near(path, ".csv") if any(map(_holds_boxes, samples([f])))]
    splits = defaultdict(list)
    for file in files:
        splits[split_of(file) if len(files) > 1 else "all"].append(file)
    return [Source(part[0], HORIZONTAL, partial(read, part), name) for name, part in splits.items()]


def _holds_boxes(text: str) -> bool:
    return bool(_RETINANET_ROW.match(text) or _HEADER.search(text))


def read(files: Sequence[Path]) -> Split:
    images: dict[str, LabelledImage] = {}
    for file in files:
        for image in _images(file):
            if (first := images.setdefault(image.id, image)) is not image:
                raise AerodetError(
                    f"Both {first.origin} and {file} label '{image.id}'. Give the path of one."
                )
    return Split(list(images.values()))


def _images(file: Path) -> list[LabelledImage]:
    finder, sizes = ImageFinder(image_folders(file)), {}
    rows: dict[tuple[str, Path], list[Row]] = {}
    for location, cells in _table(file):
        with problems.skippable(location):
            image = finder.locate(values.member(cells, "image"))
            image_rows = rows.setdefault(image, [])
            sizes[image] = values.stated_size(*map(cells.get, _SIZE))
            # A row of blanks or zeros lists an image without objects.
            if any(cells[key].strip("0.") for key in _BOX):
                box = [values.number(values.member(cells, key).replace(",", ".")) for key in _BOX]
                if max(box) <= 1 and not all(map(float.is_integer, box)):
                    raise AerodetError("the box is in fractions of the image. Expected pixels.")
                image_rows.append(Row(location, values.between(box), cells.get("class", "object")))
    return [labelled(*image, file, part, sizes[image]) for image, part in rows.items()]


def _table(file: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's location and its cells, by our names for the columns."""
    field = (current_options().class_field or "").lower()
    titles: dict[str, Sequence[str]] = {"image": _IMAGE, "class": (field,) if field else _CLASS}
    titles |= {key: (key, f"{key[0]}_{key[1:]}") for key in _BOX} | {key: (key,) for key in _SIZE}
    needed = "x_min" if any("x_min" in text.lower() for text in samples([file])) else "xmin"
    first_row = next(map(_RETINANET_ROW.match, samples([file])), None)
    wanted = {title for part in titles.values() for title in part}
    by_title, lines = read_columns(
        file, wanted, needed, (_RETINANET, first_row[1]) if first_row else None
    )
    columns = {}
    for key, names in titles.items():
        if title := next((name for name in names if name in by_title), None):
            columns[key] = by_title[title]
        elif key in ("image", *_BOX) or (key == "class" and field):
            raise AerodetError(f"{file}: has no column '{names[0]}'.")
        elif key == "class":
            problems.note(
                f"{file}: has no column 'class', so all objects are of the class 'object'."
            )
    for line, *cells in zip(lines, *columns.values(), strict=True):
        yield f"{file}:{line}", dict(zip(columns, map(as_written, cells), strict=True))
