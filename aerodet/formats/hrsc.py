"""HRSC2016's labels: one XML file per image. As in the usual benchmark, every object is a ship."""

from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from aerodet.formats import problems, values
from aerodet.formats.folders import find_marked
from aerodet.formats.records import LabelledImage, Row, labelled
from aerodet.formats.sources import Source
from aerodet.formats.xml_tree import child_numbers, location_of, read_xml

_BOX = ("mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang")
_BOW = ("header_x", "header_y")


def find(path: Path) -> list[Source]:
    return find_marked(path, ("Annotations", "labels"), ".xml", ["<HRSC_Image"], read_image)


def read_image(name: str, image: Path, file: Path) -> LabelledImage:
    root, rows = read_xml(file, "HRSC_Image"), []
    for ship in root.iter("hrsc_object"):
        with problems.skippable(location := location_of(ship, file)):
            corners = _bow_first(values.rotated_by_radians(*child_numbers(ship, _BOX)), ship)
            rows.append(
                Row(location, corners, "ship", values.difficulty(ship.findtext("difficult")))
            )
    size = values.stated_size(root.findtext("img_sizewidth"), root.findtext("img_sizeheight"))
    return labelled(name, image, file, rows, size)


def _bow_first(corners: list[float], ship: Element) -> list[float]:
    """Start the corners at the end of the ship that is marked as its bow, if one is."""
    if not all(ship.findtext(tag, "").strip() for tag in _BOW):
        return corners
    points = np.reshape(corners, (4, 2))
    towards_bow = child_numbers(ship, _BOW) - points.mean(0)
    start = 1 if towards_bow @ (points[1] - points[0]) > 0 else 3
    return np.roll(points, -start, 0).ravel().tolist()
