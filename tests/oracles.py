"""Slow, obvious references that the tests compare with."""

import numpy as np
import shapely

from aerodet.geometry import boxes_to_corners


def shapely_iou(a, b):
    """The IoU of paired corners. Without a grid, GEOS itself fails on coinciding sides."""
    a, b = shapely.polygons(a), shapely.polygons(b)
    shared = shapely.area(shapely.intersection(a, b, grid_size=1e-11))
    return shared / (shapely.area(a) + shapely.area(b) - shared)


def random_boxes(rng, count, spread=30):
    centres, sides = rng.uniform(0, spread, (count, 2)), rng.uniform(2, 40, (count, 2))
    return np.column_stack([centres, sides, rng.uniform(-360, 360, count)])


def assert_same_boxes(corners, boxes, tolerance=1e-6):
    """Compare as polygons, so that the spelling does not matter."""
    expected = boxes_to_corners(boxes)
    assert len(corners) == len(expected)
    np.testing.assert_allclose(shapely_iou(corners, expected), 1, atol=tolerance)
