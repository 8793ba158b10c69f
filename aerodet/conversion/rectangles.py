"""Boxes as the labelling tools hold them: a rotated rectangle, or else a polygon."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from aerodet.geometry.boxes import boxes_to_corners
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import polygon_iou

# Four corners are written as a rectangle if that overlaps them by this IoU.
_SAME_SHAPE = 0.992


class Rectangle(NamedTuple):
    """Before it is rotated about its centre, its top side is the first side of its corners."""

    x: float
    y: float
    width: float
    height: float
    clockwise: float
    """Degrees, from 0 to 360."""


class Shape(NamedTuple):
    """One object. `rectangle` is None if its corners form none."""

    corners: list[list[float]]
    rectangle: Rectangle | None
    name: str
    difficult: bool
    score: float


def shapes_of(objects: Objects) -> Iterator[Shape]:
    a, b, c, d = (objects.corners @ [1, 1j]).T
    along, across = (b - a + c - d) / 2, (d - a + c - b) / 2j
    # If the corners run counter-clockwise, the first side is on top when read from its other end.
    along = np.where((across * along.conj()).real < 0, -along, along)
    # The longer sides tell the angle best.
    radians = np.angle(along * abs(along) + across * abs(across))
    width, height = ((side * np.exp(-1j * radians)).real for side in (along, across))
    degrees = np.degrees(radians).round(4) % 360
    boxes = np.column_stack([objects.corners.mean(1), width, height, degrees])
    fits = polygon_iou(objects.corners, boxes_to_corners(boxes * [1, 1, 1, 1, -1])) >= _SAME_SHAPE
    return map(
        Shape,
        objects.corners.round(4).tolist(),
        (Rectangle(*box) if fit else None for box, fit in zip(boxes.tolist(), fits, strict=True)),
        objects.classes.tolist(),
        (objects.difficult > 0).tolist(),
        objects.scores.round(4).tolist(),
    )
