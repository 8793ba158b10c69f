"""CVAT for images 1.1: one XML file with the shapes of all the images."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from aerodet.errors import AerodetError
from aerodet.files import MAX_BYTES
from aerodet.formats import limits, masks, problems, values
from aerodet.formats.class_names import tidy
from aerodet.formats.folders import samples
from aerodet.formats.image_paths import ImageFinder, files_near, image_folders, split_of
from aerodet.formats.points import PointBoxes
from aerodet.formats.records import LabelledImage, Row, Split, labelled
from aerodet.formats.sources import ORIENTED, SPLIT_NAMES, Source
from aerodet.formats.xml_tree import location_of, read_xml

# A folder with more XML files than this has one for each image.
_MOST_FILES = 30


def find(path: Path) -> list[Source]:
    files = files_near(path, ".xml")
    files = files if len(files) <= _MOST_FILES else [f for f in files if f.stem == "annotations"]
    files = [file for file in files if any("<annotations>" in t for t in samples([file]))]
    sources = []
    for file in files:
        root, splits = read_xml(file, "annotations", MAX_BYTES), defaultdict(list)
        if root.find("track") is not None:
            raise AerodetError(f"{file}: has the tracks of a video. Export it as CVAT for images.")
        default_split = split_of(file) if len(files) > 1 else "all"
        for image in root.findall("image"):
            splits[SPLIT_NAMES.get(image.get("subset", "").lower(), default_split)].append(image)
        if "train" in splits:  # such as the tasks of a project that are in no subset
            splits["train"] += splits.pop("all", [])
        sources += [
            Source(file, ORIENTED, partial(_read, file, root, images), split)
            for split, images in splits.items()
        ]
    return sources


def _read(file: Path, root: Element, elements: Sequence[Element]) -> Split:
    subsets = {element.get("subset", "") for element in elements}
    finders = {subset: ImageFinder(image_folders(file, subset)) for subset in subsets}
    images: dict[str, LabelledImage] = {}
    for element in elements:
        subset = element.get("subset", "")
        with problems.skippable():
            with problems.at(location_of(element, file)):
                name, path = finders[subset].locate(values.member(element.attrib, "name"))
                name = f"{subset}/{name}" if len(subsets) > 1 else name
                if name in images:
                    raise AerodetError(f"the image '{name}' is listed twice.")
            size = values.stated_size(element.get("width"), element.get("height"))
            images[name] = labelled(name, path, file, _rows(element, file, path), size)
    labels = [e for e in root.findall("meta/*/labels/label") if e.findtext("type") != "tag"]
    limits.check(file, len(labels), limits.CLASSES, "classes")
    with problems.at(file):
        classes = dict.fromkeys(tidy(label.findtext("name", "")) for label in labels)
    return Split(list(images.values()), tuple(classes))


def _rows(image: Element, file: Path, path: Path) -> list[Row]:
    rows, points = [], PointBoxes(path)
    for shape in image:
        if shape.tag != "tag":  # a label of the whole image
            with problems.skippable(location := location_of(shape, file)):
                label = values.member(shape.attrib, "label")
                flag = values.difficulty(shape.findtext("attribute[@name='difficult']", ""))
                rows += [Row(location, corners, label, flag) for corners in _shapes(shape, points)]
    return rows


def _shapes(shape: Element, points: PointBoxes) -> list[list[float]]:
    def numbers(*keys: str) -> list[float]:
        return [values.number(values.member(shape.attrib, key)) for key in keys]

    listed = values.numbers(values.fields(shape.get("points") or shape.get("rle", "")))
    match shape.tag:
        case "box":
            return [values.between(numbers("xtl", "ytl", "xbr", "ybr"), shape.get("rotation"))]
        case "ellipse":
            x, y, rx, ry = numbers("cx", "cy", "rx", "ry")
            return [values.between([x - rx, y - ry, x + rx, y + ry], shape.get("rotation"))]
        case "mask":
            *corner, width = numbers("left", "top", "width")
            return [(masks.hull(listed, width) + corner).ravel().tolist()]
        case "polygon" if len(listed) >= 6 and len(listed) % 2 == 0:
            return [listed]
        case "points" if len(listed) % 2 == 0:
            return list(map(points.around, listed[::2], listed[1::2]))
    raise AerodetError(f"this <{shape.tag:.100}> outlines no object.")
