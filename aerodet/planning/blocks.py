"""Holding out blocks of a scene, where there are too few scenes to hold out a whole one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely

from aerodet.formats.records import LabelledImage
from aerodet.geometry.boxes import Floats
from aerodet.geometry.objects import Objects
from aerodet.geometry.regions import centred_in
from aerodet.scenes.raster import Raster

# Smaller blocks would be mostly border.
_MIN_LABELS, _MAX_BLOCKS = 6, 64


def outline(image: LabelledImage) -> shapely.Geometry:
    """Return the part of an image in which its labels are complete, in its pixels."""
    if image.area is not None:
        return image.area
    with Raster(image.path) as raster:
        return shapely.box(0, 0, raster.width, raster.height)


def moved(shapes: np.ndarray, source: LabelledImage, target: LabelledImage) -> np.ndarray:
    """Convert shapes from the pixels of one image of a scene to those of another."""
    if source is target:
        return shapes
    with Raster(source.path) as first, Raster(target.path) as second:
        here, there = first.georeference, second.georeference
    assert here and there  # or they would not be one scene
    return shapely.transform(shapes, lambda points: here.transfer(points, there))


def scene_labels(scene: Sequence[LabelledImage]) -> tuple[Floats, Objects, Floats]:
    """Return the centres of a scene's used labels, those labels, and the bounds of its areas.

    The centres and the bounds are in the first image's pixels.
    """
    centres, labels, frames = [], [], []
    for image in scene:
        labels.append(image.objects[centred_in(image.objects.corners, image.area)])
        shapes = np.append(shapely.points(labels[-1].corners.mean(1)), outline(image))
        *points, frame = moved(shapes, image, scene[0])
        centres.append(shapely.get_coordinates(points))
        frames.append(frame)
    return np.concatenate(centres), Objects.concatenate(labels), shapely.total_bounds(frames)


def cut_blocks(scene: Sequence[LabelledImage]) -> list[tuple[shapely.Geometry, list[str]]]:
    """Cut a scene into rectangles with about equal numbers of labels.

    Return each rectangle, in the first image's pixels, with the classes of its labels. Neighbours
    are listed together.
    """
    points, labels, frame = scene_labels(scene)
    blocks = [(frame, np.arange(len(points)))]
    while len(blocks) < _MAX_BLOCKS and len(points) >= 2 * _MIN_LABELS * len(blocks):
        blocks = [half for bounds, rows in blocks for half in _halves(bounds, rows, points)]
    return [(shapely.box(*bounds), labels.classes[rows].tolist()) for bounds, rows in blocks]


def _halves(bounds: Floats, rows: np.ndarray, points: Floats) -> list[tuple[Floats, np.ndarray]]:
    """Cut across the labels' longer extent, in the widest gap near their median."""
    axis = int(np.ptp(points[rows], axis=0).argmax())
    rows = rows[np.argsort(points[rows, axis], kind="stable")]
    along = points[rows, axis]
    cuts = np.arange(max(1, round(0.4 * len(rows))), int(0.6 * len(rows)) + 1)
    if not len(cuts):
        return [(bounds, rows)]
    cut = cuts[(along[cuts] - along[cuts - 1]).argmax()]
    first, second = bounds.copy(), bounds.copy()
    first[axis + 2] = second[axis] = (along[cut - 1] + along[cut]) / 2
    return [(first, rows[:cut]), (second, rows[cut:])]


def split_at(
    scene: Sequence[LabelledImage], blocks: Sequence[shapely.Geometry]
) -> tuple[list[LabelledImage], list[LabelledImage]]:
    """Return a scene's images with their areas outside the blocks, and with those inside."""
    if not blocks:
        return list(scene), []
    held = np.array([shapely.union_all(blocks)])
    train, val = list[LabelledImage](), list[LabelledImage]()
    for image in scene:
        whole, (held_here,) = outline(image), moved(held, scene[0], image)
        for images, area in (
            (train, whole.difference(held_here)),
            (val, whole.intersection(held_here)),
        ):
            if area.area >= 1:
                images.append(replace(image, area=area.buffer(0)))
    return train, val
