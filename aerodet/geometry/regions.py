"""Objects and areas of any shape. An area is a Shapely polygon or multipolygon, in pixels."""

import numpy as np
import shapely
from numpy.typing import NDArray

from aerodet.geometry.boxes import Floats


def centred_in(corners: Floats, area: shapely.Geometry | None) -> NDArray[np.bool_]:
    """Return a mask of the boxes whose centre is in an area. None stands for everywhere."""
    if area is None:
        return np.ones(len(corners), bool)
    shapely.prepare(area)
    return shapely.intersects_xy(area, *corners.mean(1).T)
