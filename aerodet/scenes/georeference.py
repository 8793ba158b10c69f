"""Where a raster's pixels lie on the Earth. Points are (..., 2) as x and y, always in float64."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
from rasterio import Affine
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.io import DatasetReader
from rasterio.rpc import RPC
from rasterio.transform import GCPTransformer, RPCTransformer

from aerodet.errors import AerodetError
from aerodet.files import read_text
from aerodet.geometry.boxes import Floats

_EARTH = pyproj.Geod(ellps="WGS84")
# Pixels this close to square are not resampled. If their aspect ratio is above the second value,
# the georeference is assumed to be wrong.
_NEARLY_SQUARE, _MAX_STRETCH = 0.02, 30


@cache
def _transformer(source: str, target: str = "EPSG:4326") -> pyproj.Transformer | None:
    try:
        return pyproj.Transformer.from_crs(source, target, always_xy=True)
    except pyproj.exceptions.ProjError:  # a local site grid, or another planet
        return None


@cache
def _x_period(wkt: str) -> float | None:
    """Return the period of x, in a CRS that wraps at the antimeridian."""
    crs = pyproj.CRS(wkt)
    if crs.is_geographic:
        return round(2 * np.pi / crs.axis_info[0].unit_conversion_factor, 6)
    method = crs.coordinate_operation.method_name if crs.coordinate_operation else ""
    return 2 * np.pi * _EARTH.a if "Pseudo Mercator" in method else None


class Georeference:
    """A CRS with an affine transform from pixels, ground control points or RPCs.

    Map coordinates run on across the antimeridian, so a longitude may exceed 180. `centre` is the
    raster's middle, in pixels.
    """

    def __init__(
        self,
        crs: CRS,
        placement: Affine | Sequence[GroundControlPoint] | RPC,
        centre: tuple[float, float] = (0, 0),
    ) -> None:
        self.crs, self.wkt, self._centre = crs, crs.to_wkt(), np.array(centre, float)
        if not isinstance(placement, Affine | RPC):
            xs = self._near(np.array([point.x for point in placement]), placement[0].x)
            placement = [
                GroundControlPoint(point.row, point.col, x, point.y, point.z)
                for point, x in zip(placement, xs.tolist(), strict=True)
            ]
        self._placement = placement

    def to_map(self, pixels: Floats) -> Floats:
        x, y = pixels.reshape(-1, 2).T
        if isinstance(self._placement, Affine):
            return _joined(self._placement @ (x, y), pixels)
        if not pixels.size:
            return pixels
        with self._model() as model:
            x, y = model.xy(y, x, self._heights(len(x)), offset="ul")
        if isinstance(self._placement, RPC):
            x = self._near(x, self._placement.long_off)
        return _joined((x, y), pixels)

    def to_pixels(self, points: Floats) -> Floats:
        x, y = self.unwrap(points).reshape(-1, 2).T
        if isinstance(self._placement, Affine):
            return _joined(~self._placement @ (x, y), points)
        if not points.size:
            return points
        with self._model() as model:
            return _joined(model.rowcol(x, y, self._heights(len(x)), op=np.positive)[::-1], points)

    def unwrap(self, points: Floats) -> Floats:
        """Move map points by multiples of 360°, to the raster's side of the antimeridian."""
        if not _x_period(self.wkt):
            return points
        x = self._near(points[..., 0], self.to_map(self._centre)[0])
        return np.stack([x, points[..., 1]], -1)

    def transfer(self, pixels: Floats, other: "Georeference") -> Floats:
        """Return where these pixels lie in another raster; not finite if projecting fails."""
        points = self.to_map(pixels)
        if self.wkt != other.wkt:
            if (transformer := _transformer(self.wkt, other.wkt)) is None:
                return np.full(pixels.shape, np.nan)
            x, y = points.reshape(-1, 2).T.tolist()
            points = _joined(transformer.transform(x, y), pixels)
        with np.errstate(invalid="ignore"):
            return other.to_pixels(points)

    def to_lonlat(self, pixels: Floats) -> Floats:
        """Return WGS 84 longitudes and latitudes, which are not finite where there are none."""
        if (transformer := _transformer(self.wkt)) is None:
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

    def side_headings(self, corners: Floats) -> Floats:
        """Return (N, 4): where each side faces, in degrees clockwise from true north."""
        midpoints = self.to_lonlat((corners + np.roll(corners, -1, 1)) / 2)
        opposite = np.roll(midpoints, 2, 1)
        headings, _, _ = _EARTH.inv(*opposite.reshape(-1, 2).T, *midpoints.reshape(-1, 2).T)
        return headings.reshape(-1, 4).round(6) % 360

    def resolution(self, width: int, height: int) -> float | None:
        """Return the side, in metres, of the square pixels in which a model sees the raster."""
        if (sides := self._pixel_sides(width, height)) is None:
            return None
        return float(np.sqrt(abs(np.linalg.det(sides) / np.linalg.det(self._squaring(sides)))))

    def squaring(self, width: int, height: int) -> Floats:
        """Return the 2 x 2 matrix that takes pixels to a grid that is square on the ground.

        Rows stay rows and nothing is mirrored. It is the identity if the pixels are square already.
        """
        if (sides := self._pixel_sides(width, height)) is None:
            if self.crs.is_geographic:
                return np.eye(2)
            corners = self.to_map(np.add([[0, 0], [1, 0], [0, 1]], (width // 2, height // 2)))
            sides = (corners[1:] - corners[0]).T
        return self._squaring(sides)

    def _squaring(self, sides: Floats) -> Floats:
        upper = np.linalg.qr(sides).R
        upper *= np.sign(upper.diagonal())[:, None]
        if not (np.isfinite(upper).all() and np.linalg.cond(upper) < _MAX_STRETCH):
            return np.eye(2)
        # A grid in degrees is oversampled from west to east, so it can shrink. Others are enlarged.
        in_degrees = self.crs.is_geographic and isinstance(self._placement, Affine)
        matrix = upper / (max if in_degrees else min)(upper.diagonal())
        return np.eye(2) if np.abs(matrix - np.eye(2)).max() < _NEARLY_SQUARE else matrix

    def _pixel_sides(self, width: int, height: int) -> Floats | None:
        """Return the central pixel's two sides as columns, in metres to the east and north."""
        ends = np.add([[0, 0], [0, 0], [1, 0], [0, 1]], (width // 2, height // 2))
        start, end = self.to_lonlat(ends).reshape(2, 2, 2)
        headings, _, lengths = _EARTH.inv(*start.T, *end.T)
        sides = lengths * np.array([np.sin(np.radians(headings)), np.cos(np.radians(headings))])
        return sides if np.isfinite(sides).all() and np.linalg.det(sides) else None

    def _near(self, x: Floats, middle: float) -> Floats:
        period = _x_period(self.wkt)
        return x - period * np.round((x - middle) / period) if period else x

    def _model(self) -> GCPTransformer | RPCTransformer:
        if isinstance(self._placement, RPC):
            return RPCTransformer(self._placement, RPC_PIXEL_ERROR_THRESHOLD=1e-4)
        return GCPTransformer(self._placement)

    def _heights(self, count: int) -> Floats:
        """Without a terrain model, RPCs place the image at the mean height that they state."""
        return np.full(count, self._placement.height_off if isinstance(self._placement, RPC) else 0)


def read_georeference(file: DatasetReader) -> Georeference | None:
    """Return an open raster's georeference, if it has one that can be used."""
    centre = file.width / 2, file.height / 2
    if not (file.transform.is_identity or file.transform.is_degenerate):
        # GDAL reads a world file beside an image, but not the .prj that comes with it.
        projection = Path(file.name).with_suffix(".prj")
        if file.crs or projection.is_file():
            return Georeference(file.crs or _read_prj(projection), file.transform, centre)
    points, crs = file.gcps
    spread = np.linalg.matrix_rank([(p.col, p.row, 1) for p in points]) if points else 0
    # Control points or RPCs that GDAL cannot solve give no georeference.
    with suppress(KeyError, ValueError, IndexError, CPLE_BaseError):
        if crs and spread == 3:
            model = Georeference(crs, points, centre)
        elif file.rpcs:
            model = Georeference(CRS.from_epsg(4326), file.rpcs, centre)
        else:
            return None
        return model if np.isfinite(model.to_map(np.array(centre))).all() else None
    return None


def _read_prj(path: Path) -> CRS:
    try:
        return CRS.from_wkt(read_text(path))
    except CRSError:
        raise AerodetError(f"{path}: holds no coordinate system. Repair or delete it.") from None


def _joined(columns: Any, like: Floats) -> Floats:
    return np.column_stack(columns).astype(np.float64).reshape(like.shape)
