"""Close-ups of a report's misses and false positives."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from aerodet.errors import AerodetError
from aerodet.evaluation.diagnosis import Diagnosis, Mistake
from aerodet.formats.patches import Patch
from aerodet.geometry.boxes import Floats, upright_corners
from aerodet.geometry.objects import Objects
from aerodet.scenes.bands import rgb
from aerodet.scenes.raster import Pixels, Raster
from aerodet.scenes.tiles import Window
from aerodet.visualization.drawing import WHITE, Colour, draw_objects

logger = logging.getLogger(__name__)

SIDE = 168
DETECTION: Colour = (70, 200, 255)


def square_around(corners: Floats, margin: float = 2, min_side: float = 40) -> tuple[Floats, float]:
    """Return the top left corner and the side of a square `margin` times as large as `corners`."""
    low, high = corners.reshape(-1, 2).min(0), corners.reshape(-1, 2).max(0)
    side = max(margin * float((high - low).max()), min_side)
    return (low + high - side) / 2, side


def draw_mistake(
    diagnosis: Diagnosis, mistake: Mistake, colour: Colour, **raster_options: Any
) -> Pixels | None:
    """Draw a mistake among the labels and kept detections; None if its image cannot be read."""
    report, matcher = diagnosis.report, diagnosis.matcher
    origin, side = square_around(mistake.box.corners)
    try:
        picture = _read_square(
            list(report.files.values())[mistake.image], origin, side, raster_options
        )
    except AerodetError as error:
        logger.warning("The report lacks a crop: %s", error)
        return None
    kept = (matcher.detection_images == mistake.image) & (
        matcher.detections.scores >= diagnosis.threshold
    )
    layers: list[tuple[Objects, Colour, int]] = [
        (matcher.truth[matcher.truth_images == mistake.image], WHITE, 1),
        (matcher.detections[kept], DETECTION, 1),
        (mistake.box, colour, 2),
    ]
    for objects, layer_colour, thickness in layers:
        corners = upright_corners(objects.corners) if report.upright else objects.corners
        in_crop = objects.with_corners((corners - origin) * SIDE / side)
        colours = dict.fromkeys(report.classes, layer_colour)
        picture = draw_objects(picture, in_crop, colours, thickness=thickness)
    return picture


def _read_square(
    files: Sequence[tuple[Path, Patch]], origin: Floats, side: float, raster_options: dict[str, Any]
) -> Pixels:
    """Read from the patch that starts closest before the square. What it lacks stays black."""

    def distance(file: tuple[Path, Patch]) -> tuple[bool, float]:
        inside = origin.clip(0) - np.divide((file[1].x, file[1].y), file[1].zoom)
        return bool(inside.min() < 0), float(np.abs(inside).sum())

    path, patch = min(files, key=distance)
    start, side = origin * patch.zoom - (patch.x, patch.y), side * patch.zoom
    with Raster(path, **raster_options) as raster:
        size = np.array([raster.width, raster.height])
        low = np.floor(start).clip(0, size - 1).astype(int)
        high = np.ceil(start + side).clip(low + 1, size).astype(int)
        pixels = raster.read(Window(*low.tolist(), *high.tolist()), shrink=max(1, side / SIDE / 2))
    scale = (high - low) / pixels.shape[1::-1] * SIDE / side
    # OpenCV maps pixel centres; our coordinates are at pixel corners.
    shift = (low - start) * SIDE / side + (scale - 1) / 2
    warp = np.column_stack([np.diag(scale), shift])
    return np.asarray(cv2.warpAffine(rgb(pixels), warp, (SIDE, SIDE)), np.uint8)
