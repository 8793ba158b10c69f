"""Objects that have a front.

The front of a quadrilateral is its first side, from corner 1 to corner 2, whichever way the corners
run. The front of a box is the side that is on top at an angle of 0, so its angle runs over the full
circle.
"""

import numpy as np

from aerodet.geometry.boxes import Floats, Indices, corners_to_boxes


def front_angles(corners: Floats) -> Floats:
    """Return the direction that (N, 4, 2) corners face, in degrees counter-clockwise from up."""
    a, b, c, d = (corners @ [1, 1j]).T
    forward, normal = a + b - c - d, (b - a + c - d) * 1j
    normal = np.where((normal * forward.conj()).real < 0, -normal, normal)
    # In a rectangle the two are parallel. In a hand-drawn label, the longer one is more reliable.
    return -np.angle((forward * abs(forward) + normal * abs(normal)) * 1j, deg=True)


def angle_between(first: Floats, second: Floats) -> Floats:
    """Return how far apart two directions are, from 0 to 180 degrees."""
    return np.abs((first - second + 180) % 360 - 180)


def quarter_turns(degrees: Floats, wanted: Floats) -> Indices:
    """Return how many right angles, added to `degrees`, come nearest to `wanted`."""
    return np.round((wanted - degrees) / 90).astype(np.intp)


def with_quarter_turns(boxes: Floats, turns: Indices) -> Floats:
    """Return the same (N, 5) rectangles, with `turns` times 90° added to their angles."""
    sides = np.where(turns[:, None] % 2, boxes[:, [3, 2]], boxes[:, 2:4])
    return np.column_stack([boxes[:, :2], sides, boxes[:, 4] + 90 * turns])


def front_boxes(corners: Floats) -> Floats:
    """Fit the minimum-area rectangles to (N, 4, 2) corners, and keep their fronts."""
    boxes = corners_to_boxes(corners)
    return with_quarter_turns(boxes, quarter_turns(boxes[:, 4], front_angles(corners)))


def starting_at(corners: Floats, sides: Indices) -> Floats:
    """Return (N, 4, 2) corners with the given side of each, from 0 to 3, as its first."""
    return np.take_along_axis(corners, (sides[:, None, None] + np.arange(4)[:, None]) % 4, 1)


def facing(corners: Floats, degrees: Floats) -> Floats:
    """Reorder (N, 4, 2) corners so that their `front_angles` are nearest to `degrees`."""
    angles = np.column_stack([front_angles(np.roll(corners, -side, 1)) for side in range(4)])
    return starting_at(corners, angle_between(angles, degrees[:, None]).argmin(1))
