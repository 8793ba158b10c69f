"""XML labels, one file per image: Pascal VOC and DIOR, and the oriented roLabelImg and DIOR-R."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from aerodet.errors import AerodetError
from aerodet.files import MAX_DEPTH, reading, too_deep
from aerodet.formats import limits, problems, values
from aerodet.formats.folders import IMAGE_FOLDERS, Pairing, child, find_pairings, read_pairs
from aerodet.formats.records import LabelledImage, Row, Split, by_id, find_images, labelled
from aerodet.formats.sources import HORIZONTAL, ORIENTED, Source

DIOR_FOLDERS = {ORIENTED: "Oriented Bounding Boxes", HORIZONTAL: "Horizontal Bounding Boxes"}

_LABEL_FOLDERS = ("Annotations", "labels", "xml", "xmls")
_DIOR_CORNERS = [
    f"{axis}_{corner}"
    for corner in ("left_top", "right_top", "right_bottom", "left_bottom")
    for axis in "xy"
]
_ROOT = re.compile(r"<annotation[\s>/]", re.IGNORECASE)


def find(path: Path) -> list[Source]:
    annotations = child(path, "Annotations") or path
    pairings = [
        Pairing(labels, ".xml", child(path, *IMAGE_FOLDERS) or path)
        for name in DIOR_FOLDERS.values()
        if (labels := child(annotations, name))
    ] or find_pairings(path, _LABEL_FOLDERS, ".xml")
    sources = []
    for pairing in pairings:
        texts = list(pairing.samples())
        if texts and not any(map(_ROOT.search, texts)):
            continue
        kind = ORIENTED if any("<robndbox" in text.lower() for text in texts) else HORIZONTAL
        lists = image_sets(path) if pairing.split == "all" else {}
        sources += [
            Source(pairing.labels, kind, partial(read_listed, path, pairing.labels, file), split)
            for split, file in lists.items()
        ] or [Source(pairing.labels, kind, partial(pairing.read, read_image), pairing.split)]
    return sources


def image_sets(root: Path) -> dict[str, Path]:
    """Return the files that list the images of each split."""
    sets = child(root, "ImageSets") or root
    folder = child(sets, "Main") or sets
    files = {split: folder / f"{split}.txt" for split in ("train", "trainval", "val", "test")}
    return {split: file for split, file in files.items() if file.is_file() and folder != root}


def read_listed(root: Path, labels: Path, listing: Path) -> Split:
    """Read the images whose ids a file lists."""
    part = "JPEGImages-test" if listing.stem == "test" else "JPEGImages-trainval"
    folder = child(root, part, *IMAGE_FOLDERS) or root / part
    images, files = find_images(folder), by_id(Pairing(labels, ".xml", folder).files(), labels)
    listed = {}
    for place, name in values.lines(listing):
        if name in files:
            listed[name] = files[name]
        else:
            problems.error(f"{place}: {labels} has no {name:.255}.xml.")
    return read_pairs({n: images[n] for n in listed if n in images}, listed, read_image, folder)


def read_image(name: str, image: Path, file: Path) -> LabelledImage:
    root, rows = _parse(file), []
    if root.tag != "annotation":
        raise AerodetError(f"{file}: expected <annotation>, not <{root.tag:.100}>.")
    for element in root.iter("object"):
        place = f"{file}:{element.get('line')}"
        with problems.skippable(place):
            if not (label := element.findtext("name", "").strip()):
                raise AerodetError("the object has no <name>.")
            difficult = values.difficulty(element.findtext("difficult", ""))
            rows.append(Row(place, _corners(element), label, difficult))
    size = values.stated_size(root.findtext("size/width"), root.findtext("size/height"))
    return labelled(name, image, file, rows, size)


def _parse(file: Path) -> Element:
    """Return the tree, with its tags in lower case and the `line` of each object."""
    with reading(file, limits.LABEL_BYTES):
        data = file.read_bytes()  # XML states its own encoding
    skipped, depth = data.count(b"\n", 0, len(data) - len(data.lstrip())), 0
    builder, parser = TreeBuilder(), expat.ParserCreate()

    def start(tag: str, _: object) -> None:
        nonlocal depth
        if (depth := depth + 1) > MAX_DEPTH:
            raise too_deep(file)
        element = builder.start(tag.lower(), {})
        if element.tag == "object":
            element.set("line", str(parser.CurrentLineNumber + skipped))

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag.lower())

    def refuse(*_: object) -> None:
        """Entities can name other files, and both can make a small file expand without bound."""
        line = parser.CurrentLineNumber + skipped
        raise AerodetError(f"{file}:{line}: a label file may not declare entities or attributes.")

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.EntityDeclHandler = parser.AttlistDeclHandler = refuse
    parser.CharacterDataHandler, parser.buffer_text = builder.data, True
    try:
        parser.Parse(data.lstrip(), True)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        raise AerodetError(f"{file}:{error.lineno + skipped}: not valid XML: {cause}.") from None
    except (ValueError, LookupError) as error:
        raise AerodetError(f"{file}:1: {error!s:.100}. Save the file as UTF-8.") from None
    return builder.close()


def _numbers(box: Element, tags: Sequence[str]) -> list[float]:
    texts = {element.tag: element.text for element in box}
    if missing := [tag for tag in tags if not texts.get(tag)]:
        raise AerodetError(f"<{box.tag}> has no <{missing[0]}>.")
    return [values.number(texts[tag]) for tag in tags]


def _corners(element: Element) -> list[float]:
    if (box := element.find("robndbox")) is None:
        if (box := element.find("bndbox")) is None:
            raise AerodetError("the object has neither <bndbox> nor <robndbox>.")
        x0, y0, x1, y1 = _numbers(box, ("xmin", "ymin", "xmax", "ymax"))
        turn = element.findtext("attributes/attribute[name='rotation']/value")
        return values.turned_as_in_cvat(min(x0, x1), min(y0, y1), abs(x1 - x0), abs(y1 - y0), turn)
    if box.find("cx") is None:
        return _numbers(box, _DIOR_CORNERS)
    cx, cy, width, height, clockwise = _numbers(box, ("cx", "cy", "w", "h", "angle"))
    if abs(clockwise) > 2 * math.pi + 1e-3:
        raise AerodetError(f"the angle {clockwise:g} is not in radians, as roLabelImg's are.")
    return values.rotated(cx, cy, width, height, -math.degrees(clockwise))
