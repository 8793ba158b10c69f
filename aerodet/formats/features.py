"""The features of a GeoJSON, GeoPackage or Shapefile, and their way to other coordinates."""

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
from aerodet.formats.class_names import listing
from aerodet.geometry.boxes import Floats

Shapes = NDArray[np.object_]

# GDAL picks its driver by content, and some drivers open other files or addresses. They look for
# their text up to the first zero byte.
_FIRST_BYTES = {".gpkg": b"SQLite format 3\0", ".shp": b"\0\0\x27\x0a"}
SUFFIXES = (".geojson", *_FIRST_BYTES)
_POLYGONS = (shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON)
_POINTS = (shapely.GeometryType.POINT, shapely.GeometryType.MULTIPOINT)


class Features(NamedTuple):
    """Shapely polygons (None for anything else), and their attributes by lower-case name."""

    shapes: Shapes
    attributes: dict[str, list[Any]]
    crs: CRS


def read_features(file: Path, attributes: Collection[str]) -> Features:
    """Return the one layer of a label file."""
    layers = read_layers(file, attributes)
    if len(layers) != 1:
        raise AerodetError(
            f"{file}: has {len(layers)} layers ({listing(layers, len(layers))}). Save the labels "
            "as one layer, with an attribute 'class'."
        )
    return next(iter(layers.values()))


def read_layers(
    file: Path, attributes: Collection[str] | None, *, points: bool = False
) -> dict[str, Features]:
    """Return the layers by name, each with those of `attributes` that it has.

    None asks for all the attributes, under their names as written. `points` keeps points too.
    """
    if file.suffix.lower() in _FIRST_BYTES:
        layers = _read_with_gdal(file, attributes)
    else:
        layers = {file.stem: _read_geojson(file, attributes)}
    kinds = _POLYGONS + _POINTS if points else _POLYGONS
    return {name: f._replace(shapes=_only(kinds, f.shapes)) for name, f in layers.items()}


def _key(name: str, attributes: Collection[str] | None) -> str | None:
    """Return the name under which an attribute is kept, or None if it is not wanted."""
    if attributes is None:
        return name
    return name.lower() if name.lower() in attributes else None


def projected(shapes: Shapes, source: CRS, target: CRS) -> Shapes:
    """Return the shapes in `target`, with None for any that cannot be expressed in it."""
    if source == target or not (points := shapely.get_coordinates(shapes)).size:
        return shapes
    try:
        transformer = _transformer(*(crs.to_wkt(version="WKT2_2019") for crs in (source, target)))
    except pyproj.exceptions.ProjError:  # a site's own grid, or another planet
        return np.full(len(shapes), None)
    return moved(shapes, np.column_stack(transformer.transform(*points.T)))


@lru_cache(maxsize=128)
def _transformer(source: str, target: str) -> pyproj.Transformer:
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


def moved(shapes: Shapes, points: Floats) -> Shapes:
    """Return the shapes with new vertices, and None for any that is then out of range."""
    owners = np.arange(len(shapes)).repeat(shapely.get_num_coordinates(shapes))
    kept = np.ones(len(shapes), bool)
    kept[owners[~(np.abs(points) < limits.COORDINATE).all(1)]] = False
    shapes = shapes.copy()
    shapes[~kept] = None
    return shapely.set_coordinates(shapes, points[kept[owners]])


def _only(kinds: tuple[int, ...], shapes: Shapes) -> Shapes:
    shapes[~np.isin(shapely.get_type_id(shapes), kinds) | shapely.is_empty(shapes)] = None
    return moved(shapes, shapely.get_coordinates(shapes))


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
    return Features(shapes, columns, crs)


def _geometry_text(geometry: Any) -> str | None:
    """GEOS gets nothing else: it reads nested collections by recursion, without a limit."""
    match geometry:
        case {
            "type": "Polygon" | "MultiPolygon" | "Point" | "MultiPoint" as kind,
            "coordinates": rings,
        }:
            return json.dumps({"type": kind, "coordinates": rings})
    return None


def _geojson_crs(member: Any, file: Path) -> CRS:
    """Longitude and latitude, unless the file names another system as QGIS does."""
    text = json.dumps(member)[:1000]
    if member is None or "CRS84" in text.upper():
        return CRS.from_epsg(4326)
    try:
        with rasterio.Env():  # or else GDAL prints the error too
            return CRS.from_authority(*re.findall(r"(EPSG|ESRI)\W.*?(\d{4,6})\b", text.upper())[0])
    except (IndexError, ValueError):
        raise AerodetError(f"{file}: the crs {text} is not a known EPSG code.") from None


def check_gdal_path(file: Path) -> None:
    """Refuse a path that pyogrio would take for an address or for a file in an archive."""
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


def _read_layer(
    file: Path, name: str, info: dict[str, Any], wanted: Collection[str] | None
) -> Features:
    import pyogrio.raw

    if not info["crs"]:
        raise AerodetError(f"{file}: has no coordinate system. A Shapefile needs its .prj file.")
    if file.suffix.lower() == ".shp" and not len(info["fields"]):
        raise AerodetError(f"{file}: its .dbf file, which holds the classes, is missing.")
    fields = {field: key for field in info["fields"] if (key := _key(field, wanted))}
    meta, _, shapes, columns = pyogrio.raw.read(file, name, columns=list(fields), force_2d=True)
    return Features(
        shapely.from_wkb(shapes, on_invalid="ignore"),
        {fields[field]: c.tolist() for field, c in zip(meta["fields"], columns, strict=True)},
        CRS.from_user_input(info["crs"]),
    )
