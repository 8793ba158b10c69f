"""Where a raster's pixels lie on the Earth. Points are (..., 2) as x and y, always in float64."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.io import DatasetReader
from rasterio.transform import GCPTransformer

from aerodet.files import read_text
from aerodet.geometry.boxes import Floats

_EARTH = pyproj.Geod(ellps="WGS84")


@cache
def _to_wgs84(wkt: str) -> pyproj.Transformer | None:
    try:
        return pyproj.Transformer.from_crs(wkt, "EPSG:4326", always_xy=True)
    except pyproj.exceptions.ProjError:  # a site's own grid, or another planet
        return None


class Georeference:
    """A coordinate system with an affine transform from pixels, or with ground control points."""

    def __init__(self, crs: CRS, placement: Affine | Sequence[GroundControlPoint]) -> None:
        self.crs, self._placement = crs, placement

    def to_map(self, pixels: Floats) -> Floats:
        x, y = pixels.reshape(-1, 2).T
        if isinstance(self._placement, Affine):
            return _joined(self._placement @ (x, y), pixels)
        with GCPTransformer(self._placement) as transformer:
            return _joined(transformer.xy(y, x, offset="ul"), pixels)

    def to_pixels(self, points: Floats) -> Floats:
        x, y = points.reshape(-1, 2).T
        if isinstance(self._placement, Affine):
            return _joined(~self._placement @ (x, y), points)
        with GCPTransformer(self._placement) as transformer:
            return _joined(transformer.rowcol(x, y, op=np.positive)[::-1], points)

    def to_lonlat(self, pixels: Floats) -> Floats:
        """Return WGS 84 longitudes and latitudes, which are not finite where there are none."""
        if (transformer := _to_wgs84(self.crs.to_wkt())) is None:
            return np.full(pixels.shape, np.nan)
        x, y = self.to_map(pixels).reshape(-1, 2).T
        return _joined(transformer.transform(x.tolist(), y.tolist()), pixels)

    def measure(self, corners: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the length and width on the ground, in metres, of (N, 4, 2) pixel rectangles.

        Also return the long axis's heading: degrees clockwise from true north, in [0, 180).
        """
        midpoints = self.to_lonlat((corners + np.roll(corners, -1, 1)) / 2)
        starts, ends = midpoints[:, :2].reshape(-1, 2), midpoints[:, 2:].reshape(-1, 2)
        headings, _, sides = (part.reshape(-1, 2) for part in _EARTH.inv(*starts.T, *ends.T))
        heading = np.where(sides[:, 0] >= sides[:, 1], headings[:, 0], headings[:, 1])
        return sides.max(1), sides.min(1), heading.round(6) % 180

    def resolution(self, width: int, height: int) -> float | None:
        """Return the size on the ground, in metres, of the pixel at the centre of the raster."""
        pixel = np.array([[[0.0, 0], [1, 0], [1, 1], [0, 1]]]) + np.array([width // 2, height // 2])
        length, breadth, _ = self.measure(pixel)
        size = float(np.sqrt(length * breadth)[0])
        return size if 0 < size < np.inf else None


def read_georeference(file: DatasetReader) -> Georeference | None:
    """Return an open raster's georeference, if it has one that can be used."""
    if not (file.transform.is_identity or file.transform.is_degenerate):
        # GDAL reads a world file beside an image, but not the .prj that comes with it.
        projection = Path(file.name).with_suffix(".prj")
        if file.crs or projection.is_file():
            return Georeference(file.crs or CRS.from_wkt(read_text(projection)), file.transform)
    points, crs = file.gcps
    spread = np.linalg.matrix_rank([(p.col, p.row, 1) for p in points]) if points else 0
    return Georeference(crs, points) if crs and spread == 3 else None


def _joined(columns: Any, like: Floats) -> Floats:
    return np.column_stack(columns).astype(np.float64).reshape(like.shape)
