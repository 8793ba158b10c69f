"""Labels that are points, which become horizontal boxes of the size that `--point-size` gives."""

from functools import cached_property
from pathlib import Path

import numpy as np

from aerodet.errors import AerodetError
from aerodet.formats.choices import current_options
from aerodet.geometry.boxes import Floats, envelopes_to_corners
from aerodet.scenes.georeference import Georeference
from aerodet.scenes.raster import Raster


def point_size() -> float:
    if (size := current_options().point_size) is None:
        raise AerodetError(
            "is a point. Give the objects' size with --point-size, in metres on a georeferenced "
            "raster and else in pixels."
        )
    return size


def boxes_around(centres: Floats, georeference: Georeference | None) -> list[list[float]]:
    """Return the eight coordinates of a box around each of (N, 2) points in pixels."""
    half = np.full(centres.shape, point_size() / 2)
    if georeference:
        half /= _pixel_sizes(centres, georeference)
    return envelopes_to_corners(np.hstack([centres - half, centres + half])).reshape(-1, 8).tolist()


def _pixel_sizes(centres: Floats, georeference: Georeference) -> Floats:
    """Return the (N, 2) width and height of a pixel on the ground."""
    sizes = []
    for stretch in (1, 1e-3), (1e-3, 1):
        sliver = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * stretch
        metres = georeference.measure(centres[:, None] + sliver)[0]
        # A local site grid is not tied to the Earth, so its units are assumed to be metres.
        units = np.hypot(
            *(georeference.to_map(centres + np.floor(stretch)) - georeference.to_map(centres)).T
        )
        sizes.append(np.where(np.isfinite(metres), metres, units))
    return np.column_stack(sizes)


class PointBoxes:
    """Boxes for the points on one image, which is opened only if there are any."""

    def __init__(self, image: Path) -> None:
        self._image = image

    def around(self, x: float, y: float) -> list[float]:
        point_size()
        return boxes_around(np.array([[x, y]]), self._georeference)[0]

    @cached_property
    def _georeference(self) -> Georeference | None:
        with Raster(self._image) as raster:
            return raster.georeference
