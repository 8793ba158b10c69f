"""The parts of multi-part features, each of which is one object."""

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS

from aerodet.formats.features import Shapes


def split_parts(shapes: Shapes, crs: CRS) -> tuple[Shapes, NDArray[np.intp]]:
    """Return every part, and the index of its feature.

    GeoJSON cuts a shape at the antimeridian. Such halves are joined again, east of 180°.
    """
    shapes = shapes.copy()
    multiple = np.flatnonzero(shapely.get_type_id(shapes) > shapely.GeometryType.POLYGON)
    if crs.is_geographic:
        west, _, east, _ = shapely.bounds(shapes[multiple]).T
        for row in multiple[(west == -180) & (east == 180)]:
            halves = shapely.get_parts(shapely.make_valid(east_of_greenwich(shapes[row])))
            # This drops the two vertices that the cut added, which are rounded.
            shapes[row] = shapely.simplify(shapely.union_all(halves), 1e-10)
    # Only these are taken apart, since `get_parts` copies what it is given.
    parts, owners = shapely.get_parts(shapes[multiple], return_index=True)
    shapes[multiple] = None
    single = np.flatnonzero(~shapely.is_missing(shapes))
    rows = np.concatenate([single, multiple[owners]])
    order = np.argsort(rows, kind="stable")
    return np.concatenate([shapes[single], parts])[order], rows[order]


def east_of_greenwich(shape: shapely.Geometry) -> shapely.Geometry:
    """Return a shape with longitudes from 0 to 360, in which the antimeridian is no border."""
    return shapely.transform(shape, lambda points: points + (points[:, :1] < 0) * [360, 0])
