"""Reading the features of a GeoJSON, GeoPackage or Shapefile, and reprojecting them."""

import json
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyproj
import rasterio
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS

from aerodet.errors import AerodetError
from aerodet.files import read_json, reading
from aerodet.formats import limits
from aerodet.geometry.boxes import Floats

Shapes = NDArray[np.object_]

# GDAL picks its driver by content, and some drivers open other files or URLs. They look for
# their text up to the first zero byte.
_FIRST_BYTES = {".gpkg": b"SQLite format 3\0", ".shp": b"\0\0\x27\x0a"}
SUFFIXES = (".geojson", *_FIRST_BYTES)
FOOTPRINT = "aerodet_footprint"
"""Under this key, a map's metadata has the ground that was predicted, as WKT in WGS 84 degrees."""
_POLYGONS = (shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON)
_POINTS = (shapely.GeometryType.POINT, shapely.GeometryType.MULTIPOINT)
_GEOJSON = re.compile(rb'"type"\s*:\s*"Feature(Collection)?"|"features"\s*:\s*\[\s*\{')


class Features(NamedTuple):
    """Shapely polygons (None for anything else), and their attributes by lower-case name.

    `crs` is empty if the file names none and its numbers are not longitudes and latitudes.
    `footprint` is the file's entry `FOOTPRINT`, if it has one.
    """

    shapes: Shapes
    attributes: dict[str, list[Any]]
    crs: CRS
    footprint: str = ""


def is_vector_file(path: Path) -> bool:
    """Whether a file is a GeoPackage, a Shapefile or GeoJSON, which is often named `.json`."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return path.suffix.lower() in SUFFIXES
    with reading(path), path.open("rb") as file:
        return bool(_GEOJSON.search(file.read(1 << 16)))


def read_layers(
    file: Path, attributes: Collection[str] | None, *, points: bool = False, empty: bool = False
) -> dict[str, Features]:
    """Return the layers by name, each with those of `attributes` that it has.

    None asks for all the attributes, under their names as written. `points` keeps points too.
    With `empty`, a feature without a geometry has an empty shape instead of None.
    """
    if file.suffix.lower() in _FIRST_BYTES:
        layers = _read_with_gdal(file, attributes)
    else:
        layers = {file.stem: _read_geojson(file, attributes)}
    kinds = _POLYGONS + _POINTS if points else _POLYGONS
    return {name: _usable(layer, kinds, empty) for name, layer in layers.items()}


def _key(name: str, attributes: Collection[str] | None) -> str | None:
    """Return the name under which an attribute is kept, or None if it is not wanted."""
    if attributes is None:
        return name
    return name.lower() if name.lower() in attributes else None


def projected(shapes: Shapes, source: CRS, target: CRS) -> Shapes:
    """Return the shapes in `target`, with None for any that cannot be expressed in it.

    Shapes without a CRS are taken to be in `target` already.
    """
    if not source or source == target or not (points := shapely.get_coordinates(shapes)).size:
        return shapes
    try:
        transformer = _transformer(*(crs.to_wkt(version="WKT2_2019") for crs in (source, target)))
    except pyproj.exceptions.ProjError:  # a local site grid, or another planet
        return np.full(len(shapes), None)
    return _with_vertices(shapes, np.column_stack(transformer.transform(*points.T)))


@lru_cache(maxsize=128)
def _transformer(source: str, target: str) -> pyproj.Transformer:
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


def _with_vertices(shapes: Shapes, points: Floats) -> Shapes:
    """Return the shapes with new vertices, and None for any that is then out of range."""
    owners = np.arange(len(shapes)).repeat(shapely.get_num_coordinates(shapes))
    kept = np.ones(len(shapes), bool)
    kept[owners[~(np.abs(points) < limits.COORDINATE).all(1)]] = False
    shapes = shapes.copy()
    shapes[~kept] = None
    return shapely.set_coordinates(shapes, points[kept[owners]])


def _usable(layer: Features, kinds: tuple[int, ...], empty: bool) -> Features:
    shapes, crs = layer.shapes, layer.crs
    kept = np.isin(shapely.get_type_id(shapes), kinds)
    # GEOS accepts a ring that only goes to a second point and back.
    few = np.flatnonzero(shapely.get_num_coordinates(shapes) != 5)  # saves copying every box
    parts, owners = shapely.get_parts(shapes[few], return_index=True)
    kept[few[owners[np.isin(shapely.get_num_coordinates(parts), (2, 3))]]] = False
    shapes[~(kept & (empty | ~shapely.is_empty(shapes)))] = None
    shapes = _with_vertices(shapes, shapely.get_coordinates(shapes))
    if not crs:
        in_range = (np.abs(shapely.get_coordinates(shapes)) <= (360, 90)).all(1)
        crs = CRS.from_epsg(4326) if 2 * in_range.sum() >= len(in_range) else crs
    shapes = _across_antimeridian(shapes) if crs.is_geographic else shapes
    return layer._replace(shapes=shapes, crs=crs)


def _across_antimeridian(shapes: Shapes) -> Shapes:
    """Join small polygons that are cut at 180°, or that jump there. They then reach past 180°."""
    bounds = shapely.bounds(shapes)
    for row in np.flatnonzero(bounds[:, 2] - bounds[:, 0] > 359):
        whole = shapely.transform(shapes[row], lambda p: p + (p[:, :1] < 0) * [360, 0])
        if whole.area and whole.bounds[2] - whole.bounds[0] < 1:
            parts = shapely.make_valid(shapely.get_parts(whole))
            # Simplifying drops the vertices that the cut added.
            shapes[row] = shapely.union_all(parts).simplify(1e-9)
    return shapes


def _read_geojson(file: Path, attributes: Collection[str] | None) -> Features:
    document = read_json(file)
    try:
        features = [document] if document["type"] == "Feature" else document["features"]
        texts = [_geometry_text(feature["geometry"]) for feature in features]
        columns: dict[str, list[Any]] = {}
        for row, feature in enumerate(features):
            for key, value in (feature.get("properties") or {}).items():
                if name := _key(key, attributes):
                    if name not in columns:
                        columns[name] = [None] * len(features)
                    columns[name][row] = str(value) if isinstance(value, list | dict) else value
        crs = _geojson_crs(document.get("crs"), file)
    except (KeyError, TypeError, AttributeError, RecursionError):
        raise AerodetError(f"{file}: expected a GeoJSON FeatureCollection.") from None
    with np.errstate(all="ignore"):  # shapes with numbers out of range are dropped below
        shapes = shapely.from_geojson(np.array(texts, object), on_invalid="ignore")
    return Features(shapes, columns, crs, str(document.get(FOOTPRINT) or ""))


def _geometry_text(geometry: Any) -> str | None:
    """GEOS gets nothing else: it reads nested collections by recursion, without a limit."""
    match geometry:
        case None:
            return '{"type": "Polygon", "coordinates": []}'
        case {
            "type": "Polygon" | "MultiPolygon" | "Point" | "MultiPoint" as kind,
            "coordinates": rings,
        }:
            return json.dumps({"type": kind, "coordinates": rings})
    return None


def _geojson_crs(member: Any, file: Path) -> CRS:
    """Return the CRS that the file names as QGIS does, or else an empty one."""
    if member is None:
        return CRS()
    text = json.dumps(member)[:1000]
    if "CRS84" in text.upper():
        return CRS.from_epsg(4326)
    try:
        with rasterio.Env():  # or else GDAL prints the error too
            return CRS.from_authority(*re.findall(r"(EPSG|ESRI)\W.*?(\d{4,6})\b", text.upper())[0])
    except (IndexError, ValueError):
        raise AerodetError(f"{file}: the crs {text} is not a known EPSG code.") from None


def check_gdal_path(file: Path) -> None:
    """Refuse a path that pyogrio would take for a URL or for a file in an archive."""
    from pyogrio.util import vsi_path  # only here, as it is slow to import

    if vsi_path(str(file)) != str(file):
        raise AerodetError(f"{file}: GDAL gives '!', ';' and ':' in a path a meaning. Rename it.")


@contextmanager
def _gdal_reading(file: Path) -> Iterator[None]:
    import pyogrio
    from pyogrio.errors import DataLayerError, DataSourceError

    # SpatiaLite's virtual tables would let a GeoPackage read other files.
    earlier = pyogrio.get_gdal_config_option("SPATIALITE_LOAD")
    pyogrio.set_gdal_config_options({"SPATIALITE_LOAD": False})
    try:
        with warnings.catch_warnings(action="ignore"):  # about heights, which do not matter
            yield
    except UnboundLocalError:  # how pyogrio fails to decode it
        raise AerodetError(f"{file}: its coordinate system is not UTF-8 text.") from None
    except (DataSourceError, DataLayerError, ValueError, LookupError) as error:
        raise AerodetError(f"{file}: cannot be read: {error!s:.500}") from None
    finally:
        pyogrio.set_gdal_config_options({"SPATIALITE_LOAD": earlier})


def _read_with_gdal(file: Path, attributes: Collection[str] | None) -> dict[str, Features]:
    import pyogrio

    check_gdal_path(file)
    with reading(file), file.open("rb") as stream:
        if not stream.read(16).startswith(_FIRST_BYTES[file.suffix.lower()]):
            raise AerodetError(f"{file}: its content is not that of a {file.suffix} file.")
    with _gdal_reading(file):
        names = [name for name, geometry in pyogrio.list_layers(file) if geometry]
        layers = {name: pyogrio.read_info(file, name, force_feature_count=True) for name in names}
        count = sum(info["features"] for info in layers.values())
        limits.check(file, count, limits.FEATURES, "features")
        return {name: _read_layer(file, name, info, attributes) for name, info in layers.items()}


def _is_defined_crs(text: str | None) -> bool:
    """Whether the text names a real CRS. A GeoPackage without one has one called Undefined."""
    return bool(text) and not re.match(r'\w+\["Undefined', str(text))


def _read_layer(
    file: Path, name: str, info: dict[str, Any], wanted: Collection[str] | None
) -> Features:
    import pyogrio.raw

    if file.suffix.lower() == ".shp" and not len(info["fields"]):
        raise AerodetError(f"{file}: its .dbf file, which holds the classes, is missing.")
    fields = {field: key for field in info["fields"] if (key := _key(field, wanted))}
    meta, _, shapes, columns = pyogrio.raw.read(file, name, columns=list(fields), force_2d=True)
    return Features(
        np.where(
            shapes.astype(bool), shapely.from_wkb(shapes, on_invalid="ignore"), shapely.Polygon()
        ),
        {fields[field]: c.tolist() for field, c in zip(meta["fields"], columns, strict=True)},
        CRS.from_user_input(info["crs"]) if _is_defined_crs(info["crs"]) else CRS(),
        (info["layer_metadata"] or {}).get(FOOTPRINT, ""),
    )
