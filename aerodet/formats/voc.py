"""XML labels, one file per image: Pascal VOC and DIOR, and the oriented roLabelImg and DIOR-R."""

import re
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from aerodet.errors import AerodetError
from aerodet.formats import fair1m, problems, values
from aerodet.formats.folders import IMAGE_FOLDERS, Pairing, child, find_pairings, read_pairs
from aerodet.formats.records import LabelledImage, Row, Split, by_id, find_images, labelled
from aerodet.formats.sources import HORIZONTAL, ORIENTED, SPLIT_NAMES, Source
from aerodet.formats.xml_tree import child_numbers, location_of, read_xml

DIOR_FOLDERS = {ORIENTED: "Oriented Bounding Boxes", HORIZONTAL: "Horizontal Bounding Boxes"}

_LABEL_FOLDERS = ("Annotations", "labels", "xml", "xmls")
_DIOR_CORNERS = [
    f"{axis}_{corner}"
    for corner in ("left_top", "right_top", "right_bottom", "left_bottom")
    for axis in "xy"
]
_ROOT = re.compile(r"<annotation[\s>/]", re.IGNORECASE)
_ORIENTED_SHAPE = re.compile(
    r"<(robndbox|rotated_bndbox|polygon|x3)\b|>rotation</name>\s*+<value>[-0.]*+[1-9]",
    re.IGNORECASE,
)
_SHAPES = ("robndbox", "rotated_bndbox", "polygon", "bndbox")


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
        if (texts and not any(map(_ROOT.search, texts))) or any(
            fair1m.MARK in text for text in texts
        ):
            continue
        kind = ORIENTED if any(map(_ORIENTED_SHAPE.search, texts)) else HORIZONTAL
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
    files: dict[str, Path] = {}
    for file in sorted(folder.glob("*")) if folder != root else ():
        split = SPLIT_NAMES.get(file.name.lower().removesuffix(".txt"))
        if split and file.is_file() and files.setdefault(split, file) != file:
            raise AerodetError(f"Both {files[split]} and {file} list a {split} split. Keep one.")
    return files


def read_listed(root: Path, labels: Path, listing: Path) -> Split:
    """Read the images whose ids a file lists."""
    part = "JPEGImages-test" if listing.stem == "test" else "JPEGImages-trainval"
    folder = child(root, part, *IMAGE_FOLDERS) or root / part
    images, files = find_images(folder), by_id(Pairing(labels, ".xml", folder).files(), labels)
    listed = {}
    for location, name in values.lines(listing):
        if name in files:
            listed[name] = files[name]
        else:
            problems.error(f"{location}: {labels} has no {name:.255}.xml.")
    return read_pairs({n: images[n] for n in listed if n in images}, listed, read_image, folder)


def read_image(name: str, image: Path, file: Path) -> LabelledImage:
    root, rows = read_xml(file, "annotation"), []
    for element in root.iter("object"):
        location = location_of(element, file)
        with problems.skippable(location):
            if not (label := element.findtext("name", "").strip()):
                raise AerodetError("the object has no <name>.")
            difficult = values.difficulty(element.findtext("difficult", ""))
            rows.append(Row(location, _corners(element), label, difficult))
    size = values.stated_size(root.findtext("size/width"), root.findtext("size/height"))
    return labelled(name, image, file, rows, size)


def _corners(element: Element) -> list[float]:
    """Return the object's most exact shape. Many files have a horizontal box beside another."""
    for shape in (shape for tag in _SHAPES for shape in element.findall(tag) if len(shape)):
        if points := _points(shape):
            return points
        match shape.tag:
            case "robndbox":
                return _robndbox(shape)
            case "rotated_bndbox":
                tags = [f"rotated_bbox_{part}" for part in ("cx", "cy", "w", "h", "theta")]
                cx, cy, width, height, clockwise = child_numbers(shape, tags)
                return values.rotated(cx, cy, width, height, -clockwise)
            case "bndbox":
                return _bndbox(shape, element)
        raise AerodetError("<polygon> needs three or more points, as <x1>, <y1> and so on.")
    raise AerodetError(f"the object has none of <{'>, <'.join(_SHAPES)}>.")


def _points(shape: Element) -> list[float]:
    """Return the corners given as <x1>, <y1>, ... or as LabelMe's <pt>, if there are three."""
    tags = [f"{axis}{e.tag[1:]}" for e in shape if re.fullmatch(r"x\d+", e.tag) for axis in "xy"]
    points = [value for point in shape.findall("pt") for value in child_numbers(point, "xy")]
    points = points or child_numbers(shape, tags)
    return points if len(points) >= 6 else []


def _bndbox(box: Element, element: Element) -> list[float]:
    for angle in (e for e in (*element, *box) if e.tag in ("angle", "theta", "rotation")):
        if (angle.text or "").strip(" \t\n-0."):
            raise AerodetError(
                f"<bndbox> comes with <{angle.tag}>, whose unit and direction differ between "
                "tools. Export the corners as <polygon>, or the labels in DOTA's format."
            )
    corners = child_numbers(box, ("xmin", "ymin", "xmax", "ymax"))
    return values.between(corners, element.findtext("attributes/attribute[name='rotation']/value"))


def _robndbox(box: Element) -> list[float]:
    if box.find("cx") is None:
        return child_numbers(box, _DIOR_CORNERS)
    return values.rotated_by_radians(*child_numbers(box, ("cx", "cy", "w", "h", "angle")))
