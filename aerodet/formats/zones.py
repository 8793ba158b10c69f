"""The polygons that objects are counted in, such as fields or car parks."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS

from aerodet.errors import AerodetError
from aerodet.formats import maps, values
from aerodet.formats.class_names import listing
from aerodet.formats.features import SUFFIXES, Shapes, is_vector_file, projected, read_layers
from aerodet.geometry.boxes import Floats

logger = logging.getLogger(__name__)

_NAME_ATTRIBUTES = ("zone", "name", "label", "id")
_EARTH = pyproj.Geod(ellps="WGS84")
# An edge is straight in the zones' CRS. To measure its area, an outline is cut into this many
# segments.
_PIECES = 100
# A point is tested about 0.1 mm off, in directions that borders are unlikely to have.
_NUDGE_METRES, _NUDGE_DEGREES = 1e-4, 1e-9
_DIRECTIONS = np.array([[0.92, 0.39], [-0.92, -0.39], [-0.39, 0.92], [0.39, -0.92]])


class Zones:
    """The features of one layer of a GeoJSON file, GeoPackage or Shapefile.

    Attributes:
        shapes: valid polygons in `crs`. A feature that has none gets an empty one.
        names: a different one for each zone.
        attributes: all the layer's columns, by their names.
    """

    def __init__(self, path: Path, layer: str | None, crs: CRS) -> None:
        """Read a layer, or the only one. `crs` is the map's, for a file that names none."""
        if not is_vector_file(path):
            raise AerodetError(f"{path}: zones must be a {', '.join(SUFFIXES)} file.")
        layers = read_layers(path, None, empty=True)
        # The zones may have been drawn into the map's own GeoPackage.
        others = [name for name in layers if not maps.LAYER_NAME.fullmatch(name)] or list(layers)
        if layer is None and len(others) == 1:
            layer = others[0]
        if layer not in layers:
            raise AerodetError(
                f"{path}: choose the zones with --layer, from: {listing(layers, len(layers))}."
            )
        features = layers[layer]
        if (other := shapely.is_missing(features.shapes)).any():
            raise AerodetError(f"{path}, feature {other.argmax() + 1}: expected a closed polygon.")
        self.crs, self.attributes = features.crs or crs, features.attributes
        if not features.crs:
            logger.info("%s: names no coordinate system, so the map's is assumed.", path)
        self.shapes = _repaired(features.shapes, self.crs.is_geographic)
        self.names = _names(self.attributes, len(self.shapes))
        if (empty := shapely.is_empty(self.shapes)).all():
            raise AerodetError(f"{path}: holds no polygon, so it has no zones.")
        if (
            self.crs.is_geographic
            and (np.abs(shapely.total_bounds(self.shapes)) > [360, 90] * 2).any()
        ):
            raise AerodetError(
                f"{path}: its coordinates are not longitudes and latitudes. Save it with its "
                "coordinate system."
            )
        if empty.any():
            names = (self.names[row] for row in np.flatnonzero(empty))
            logger.warning(
                "%s: these zones have no polygon: %s.", path, listing(names, empty.sum())
            )

    def hectares(self, footprint: shapely.Geometry | None = None) -> Floats:
        """Return the areas on the WGS 84 ellipsoid, or NaN where a zone cannot be projected to it.

        With a `footprint` in WGS 84 degrees, only each zone's part within it counts.
        """
        shapes = self.shapes if footprint is None else self._within(footprint)
        polygons, zones = shapely.get_parts(shapes, return_index=True)
        rings, owners = shapely.get_rings(polygons, return_index=True)
        if not self.crs:
            return np.full(len(self.shapes), np.nan)
        rings = shapely.segmentize(rings, shapely.length(rings) / _PIECES)
        areas = [
            np.nan
            if ring is None
            else _EARTH.polygon_area_perimeter(*shapely.get_coordinates(ring).T)[0]
            for ring in projected(rings, self.crs, maps.LONLAT)
        ]
        signs = np.where(np.diff(owners, prepend=-1), 1, -1)  # a polygon's later rings are holes
        return np.bincount(zones[owners], signs * np.abs(areas), len(self.shapes)) / 10_000

    def _within(self, footprint: shapely.Geometry) -> Shapes:
        parts = shapely.get_parts(footprint)
        parts = shapely.segmentize(parts, shapely.length(parts) / _PIECES)
        parts = projected(parts, maps.LONLAT, self.crs or maps.LONLAT)
        parts = _repaired(parts[~shapely.is_missing(parts)], self.crs.is_geographic)
        shifts = (0, 360, -360) if self.crs.is_geographic else (0,)
        copies = [shapely.transform(parts, np.array([shift, 0]).__add__) for shift in shifts]
        shapely.prepare(ground := shapely.union_all(np.concatenate(copies)))
        shapes, cut = self.shapes.copy(), ~shapely.contains(ground, self.shapes)
        shapes[cut] = shapely.intersection(shapes[cut], ground)
        return shapes

    def members(self, points: Floats) -> list[NDArray[np.intp]]:
        """Return the indices of the (N, 2) points, given in `crs`, that lie in each zone.

        Each point is moved very slightly, so that one on a shared border lies in exactly one zone,
        even if the two outlines differ by rounding. If it then lies in none, it is moved another
        way, so a point on an outer border counts too.
        """
        nudge = _NUDGE_DEGREES if self.crs.is_geographic else _NUDGE_METRES
        members: list[list[NDArray[np.intp]]] = [[] for _ in self.shapes]
        owners = np.flatnonzero(np.isfinite(points).all(1))
        if self.crs.is_geographic:  # either file may count longitudes past 180°
            west, _, east, _ = shapely.total_bounds(self.shapes)
            shifted = np.concatenate([points[owners] + (shift, 0) for shift in (0, 360, -360)])
            near = (west - nudge <= shifted[:, 0]) & (shifted[:, 0] <= east + nudge)
            positions, owners = shifted[near], np.tile(owners, 3)[near]
        else:
            positions = points[owners]
        tree, outside = shapely.STRtree(shapely.points(positions)), np.ones(len(points), bool)
        frames = shapely.box(*(shapely.bounds(self.shapes) + np.array([-1, -1, 1, 1]) * nudge).T)
        shapely.prepare(self.shapes)
        for direction in _DIRECTIONS:
            waiting = outside[owners]
            if not waiting.any():
                break
            for shape, frame, inside in zip(self.shapes, frames, members, strict=True):
                rows = tree.query(frame)
                rows = rows[waiting[rows]]
                hits = shapely.contains_xy(shape, positions[rows] + nudge * direction)
                inside.append(owners[rows[hits]])
                outside[inside[-1]] = False
        return [np.concatenate([owners[:0], *inside]) for inside in members]


def _repaired(shapes: Shapes, geographic: bool) -> Shapes:
    """Repair outlines that cross themselves, and those drawn across the antimeridian."""
    if geographic:
        west, _, east, _ = shapely.bounds(shapes).T
        for row in np.flatnonzero((east - west > 180) & (east - west < 360) & (east <= 180)):
            shifted = shapely.transform(shapes[row], lambda p: p + (p[:, :1] < 0) * [360, 0])
            if shifted.bounds[2] - shifted.bounds[0] < 180:
                shapes[row] = shifted
    invalid = ~shapely.is_valid(shapes)
    shapes[invalid] = shapely.make_valid(shapes[invalid], method="structure", keep_collapsed=False)
    return shapes


def _names(attributes: dict[str, list[Any]], count: int) -> list[str]:
    """Take the first attribute that tells all the zones apart, or else number them from 1."""
    likely = [key for name in _NAME_ATTRIBUTES for key in attributes if key.lower() == name]
    textual = [key for key, column in attributes.items() if isinstance(column[0], str)]
    for key in (*likely, *textual):
        names = list(map(values.text, attributes[key]))
        if all(names) and len(set(names)) == count:
            return names
    return [str(number) for number in range(1, count + 1)]
