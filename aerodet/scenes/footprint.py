"""The ground that a prediction has covered. A density is only right over that ground."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio import Affine
from rasterio.features import shapes, sieve

from aerodet.errors import AerodetError
from aerodet.scenes.raster import Raster
from aerodet.scenes.scene import Header
from aerodet.scenes.tiles import Window
from aerodet.scenes.value_range import Sample

# The data's outline is traced on a grid of this many cells a side. Specks of few cells are ignored.
_CELLS, _SPECK = 512, 8
# An outline gets about this many points, since its straight edges are curved in degrees.
_POINTS = 64
# Those that move it by less than this many pixels are dropped again, which keeps the map small.
_TOLERANCE = 0.02


def footprint(
    header: Header, bands: Sequence[int], area: shapely.Geometry | None
) -> shapely.Geometry:
    """Return where a raster has data within `area`, which is in its pixels, in WGS 84 degrees.

    Across the antimeridian, longitudes run past ±180. It is empty if the raster has no usable
    georeference or no data there.
    """
    georeference, frame = header.georeference, shapely.box(0, 0, header.width, header.height)
    shown = frame if area is None else frame.intersection(shapely.make_valid(area))
    if georeference is None or not shown.area:
        return shapely.Polygon()
    x0, y0, x1, y1 = shown.bounds
    window = Window(int(x0), int(y0), int(np.ceil(x1)), int(np.ceil(y1)))
    # A raster that is damaged outside the area, or is gone by now, must not cost its detections.
    with suppress(AerodetError), Raster(header.source, bands) as raster:
        if _has_nodata_border(raster, window):
            shown = shown.intersection(_data_outline(raster, window))
    if not shown.area:
        return shapely.Polygon()
    shown = shown.segmentize(2 * (window.width + window.height) / _POINTS)
    points = georeference.to_lonlat(shapely.get_coordinates(shown))
    if not np.isfinite(points).all():
        return shapely.Polygon()
    first = (points[0, 0] + 180) % 360 - 180
    points[:, 0] = first + (points[:, 0] - first + 180) % 360 - 180
    pixels, shown = shown.area, shapely.set_coordinates(shown, points)
    shown = shapely.make_valid(shown, method="structure", keep_collapsed=False)
    return shown.simplify(_TOLERANCE * np.sqrt(shown.area / pixels))


def _has_nodata_border(raster: Raster, window: Window) -> bool:
    """Whether a corner is nodata or fill. Checking this saves most rasters a second full read."""
    corners = [(x, y) for y in (window.y0, window.y1 - 1) for x in (window.x0, window.x1 - 1)]
    samples = (raster.sample(1, Window(x, y, x + 1, y + 1)) for x, y in corners)
    return any((_is_fill(sample) | ~sample.valid).all() for sample in samples)


def _is_fill(sample: Sample) -> NDArray[np.bool_]:
    """Return a mask of the pixels that may be an untagged nodata border: 0, or the maximum."""
    values = sample.values
    highest = np.iinfo(values.dtype).max if values.dtype.kind in "iu" else 0
    return np.asarray((values == 0).all(2) | (values == highest).all(2))


def _data_outline(raster: Raster, window: Window) -> shapely.Geometry:
    """Return the window without nodata, and without the fill that reaches its edge."""
    sample = raster.sample(_CELLS, window)
    cell = np.divide((window.width, window.height), sample.valid.shape[::-1])
    grid = Affine(cell[0], 0, window.x0, 0, cell[1], window.y0)

    def polygons(mask: NDArray[np.bool_]) -> list[shapely.Geometry]:
        cells = sieve(mask.astype(np.uint8), _SPECK) if mask.size > _SPECK else np.uint8(mask)
        traced = shapes(cells, cells > 0, transform=grid)
        return [shapely.geometry.shape(shape) for shape, _ in traced]

    edge = shapely.box(*window).exterior
    blank = polygons(_is_fill(sample) | ~sample.valid)
    borders = [shape for shape in blank if shape.dwithin(edge, cell.min() / 2)]
    gaps = shapely.union_all([*borders, *polygons(~sample.valid)])
    return shapely.box(*window).difference(gaps).simplify(cell.max() / 2)
