"""FAIR1M's labels: one XML file per image, with each object's corners as `x,y` points."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from aerodet.errors import AerodetError
from aerodet.formats import problems, values
from aerodet.formats.folders import find_marked
from aerodet.formats.records import LabelledImage, Row, Split, labelled
from aerodet.formats.sources import ORIENTED, Source
from aerodet.formats.xml_tree import location_of, read_xml

MARK = "<possibleresult"


def find(path: Path) -> list[Source]:
    # The train split is published in the folders part1 and part2.
    parts = {
        part.name: sources[0]
        for part in sorted(path.glob("part[0-9]/"))
        if (sources := _find_in(part))
    }
    return [Source(path, ORIENTED, partial(_read_parts, parts))] if parts else _find_in(path)


def _find_in(path: Path) -> list[Source]:
    return find_marked(path, ("labelXml", "labelXmls", "labels"), ".xml", [MARK], read_image)


def _read_parts(parts: Mapping[str, Source]) -> Split:
    images = ((name, image) for name, part in parts.items() for image in part.parse().images)
    return Split([replace(image, id=f"{name}/{image.id}") for name, image in images])


def read_image(name: str, image: Path, file: Path) -> LabelledImage:
    root, rows = read_xml(file, "annotation"), []
    for element in root.iter("object"):
        with problems.skippable(location := location_of(element, file)):
            if (unit := element.findtext("coordinate", "pixel").strip()) != "pixel":
                raise AerodetError(f"the coordinates are {values.shown(unit)}, not 'pixel'.")
            points = [values.fields(point.text or "") for point in element.findall("points/point")]
            if len(points) < 3:
                raise AerodetError("the object needs three or more <point>s.")
            label = element.findtext("possibleresult/name", "")
            rows.append(Row(location, values.pairs(points), label))
    size = values.stated_size(root.findtext("size/width"), root.findtext("size/height"))
    return labelled(name, image, file, rows, size)
