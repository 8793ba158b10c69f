"""Writing georeferenced test rasters."""

import numpy as np
import rasterio
from rasterio import Affine
from rasterio.enums import ColorInterp

UTM = "EPSG:32633"


def at(x=0.0, y=0.0, size=0.5):
    """The transform of a north-up raster that starts x, y half-metre pixels from one origin."""
    return Affine(size, 0, 500000 + x / 2, 0, -size, 4000000 - y / 2)


def write_raster(path, pixels, transform=None, crs=UTM, colours=None, **options):
    planes = np.atleast_3d(pixels).transpose(2, 0, 1)
    count, height, width = planes.shape
    if not options.keys() & {"gcps", "rpcs"}:
        transform = transform or at()
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(
        path, "w", "GTiff", width, height, count, crs, transform, planes.dtype, **options
    ) as file:
        if colours:
            file.colorinterp = [ColorInterp[name] for name in colours]
        file.write(planes)
    return path
