"""Boxes, polygons and their overlaps.

Pixel coordinates have x to the right and y down, with (0, 0) at the outer corner of the first
pixel. A *box* is (cx, cy, w, h, degrees), counter-clockwise on screen, as in Detectron2.
*Corners* are the four (x, y) vertices of any simple quadrilateral, clockwise or counter-clockwise.
A *horizontal* box has its sides along the axes; names in the code call it `upright`. A polygon's
*envelope* is the smallest horizontal box around it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from aerodet.geometry.boxes import angle_error, boxes_to_corners, corners_to_boxes, envelopes
from aerodet.geometry.nms import polygon_nms
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import areas, clip, overlapping_pairs, polygon_iou, untangle

if TYPE_CHECKING:
    from aerodet.geometry.box_iou import iou, pairwise_iou

__all__ = [
    "Objects",
    "angle_error",
    "areas",
    "boxes_to_corners",
    "clip",
    "corners_to_boxes",
    "envelopes",
    "iou",
    "overlapping_pairs",
    "pairwise_iou",
    "polygon_iou",
    "polygon_nms",
    "untangle",
]


def __getattr__(name: str) -> Any:
    """Import PyTorch only for the two functions that need it."""
    if name in ("iou", "pairwise_iou"):
        return getattr(import_module("aerodet.geometry.box_iou"), name)
    raise AttributeError(f"module 'aerodet.geometry' has no attribute {name!r}")
