"""The outlines of run-length encoded masks, computed without building the masks."""

from collections.abc import Sequence

import numpy as np
import shapely

from aerodet.errors import AerodetError
from aerodet.geometry.boxes import Floats


def unpacked(text: str) -> list[float]:
    """Return the run lengths in COCO's compressed form: five bits a character, lowest first."""
    runs: list[float] = []
    value = shift = 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or shift > 50:
            raise AerodetError("the mask's 'counts' are not run lengths.")
        value, shift = value + ((code % 32) << shift), shift + 5
        if code < 32:  # the number's last character, whose top bit is its sign
            value -= (code >= 16) << shift
            # From the fourth on, each is stored as its difference from the run two before it.
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def hull(runs: Sequence[float], length: float) -> Floats:
    """Return the (K, 2) convex outline of a mask, as (position along a line, line).

    The runs alternate between background and object, along lines of `length` pixels.
    """
    if length < 1 or min(runs, default=0) < 0 or not any(runs[1::2]):
        raise AerodetError("the mask is empty, or has a negative size.")
    edges = np.cumsum(runs[: len(runs) // 2 * 2]).reshape(-1, 2)
    edges = edges[edges[:, 1] > edges[:, 0]] - (0, 1)
    lines, along = np.divmod(edges, length)
    # A run that goes on in the next line also has the end of its first and the start of its last.
    first, last = lines[lines[:, 0] < lines[:, 1]].T
    pixels = np.concatenate(
        [
            np.column_stack([along.ravel(), lines.ravel()]),
            *(np.column_stack([np.zeros_like(y), y]) for y in (first + 1, last)),
            *(np.column_stack([np.full_like(y, length - 1), y]) for y in (first, last - 1)),
        ]
    )
    corners = pixels[:, None] + np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    return shapely.get_coordinates(shapely.linestrings(corners.reshape(-1, 2)).convex_hull)
