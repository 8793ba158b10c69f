"""The features of a GeoJSON, GeoPackage or Shapefile, in the file's own coordinates."""

import json
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS

from aerodet.errors import AerodetError
from aerodet.files import read_json

# GDAL picks its driver by content, and some drivers open other files or addresses.
_FIRST_BYTES = {".gpkg": b"SQLite format 3", ".shp": b"\0\0\x27\x0a"}
SUFFIXES = (".geojson", *_FIRST_BYTES)


class Features(NamedTuple):
    """Shapely geometries (None where there is none), and their attributes by lower-case name."""

    shapes: NDArray[np.object_]
    attributes: dict[str, list[Any]]
    crs: CRS


def read_features(file: Path) -> Features:
    """Return the one layer of a label file."""
    layers = read_layers(file)
    if len(layers) != 1:
        raise AerodetError(
            f"{file}: has {len(layers)} layers ({', '.join(layers)}). Save the labels as one "
            "layer, with an attribute 'class'."
        )
    return next(iter(layers.values()))


def read_layers(file: Path) -> dict[str, Features]:
    binary = file.suffix.lower() in _FIRST_BYTES
    return _read_with_gdal(file) if binary else {file.stem: _read_geojson(file)}


def _read_geojson(file: Path) -> Features:
    document = read_json(file)
    try:
        features = [document] if document["type"] == "Feature" else document["features"]
        texts = [json.dumps(feature["geometry"]) for feature in features]
        rows = [{k.lower(): v for k, v in (f.get("properties") or {}).items()} for f in features]
    except (KeyError, TypeError, AttributeError):
        raise AerodetError(f"{file}: expected a GeoJSON FeatureCollection.") from None
    names = dict.fromkeys(name for row in rows for name in row)
    return Features(
        shapely.from_geojson(np.array(texts, object), on_invalid="ignore"),
        {name: [row.get(name) for row in rows] for name in names},
        _geojson_crs(document.get("crs"), file),
    )


def _geojson_crs(member: Any, file: Path) -> CRS:
    """Longitude and latitude, unless the file names another system as QGIS does."""
    text = json.dumps(member)
    if member is None or "CRS84" in text.upper():
        return CRS.from_epsg(4326)
    try:
        return CRS.from_authority(*re.findall(r"(EPSG|ESRI)\W.*?(\d{4,6})\b", text.upper())[0])
    except (IndexError, ValueError):
        raise AerodetError(f"{file}: the crs {text} is not a known EPSG code.") from None


def _read_with_gdal(file: Path) -> dict[str, Features]:
    import pyogrio.raw  # only here, as it is slow to import
    from pyogrio.errors import DataLayerError, DataSourceError

    with file.open("rb") as stream:
        if not stream.read(16).startswith(_FIRST_BYTES[file.suffix.lower()]):
            raise AerodetError(f"{file}: its content is not that of a {file.suffix} file.")
    try:
        layers = [name for name, geometry in pyogrio.list_layers(file) if geometry]
        with warnings.catch_warnings(action="ignore"):  # about heights, which do not matter
            tables = {name: pyogrio.raw.read(file, layer=name, force_2d=True) for name in layers}
    except (DataSourceError, DataLayerError, UnicodeError) as error:
        raise AerodetError(f"{file}: cannot be read: {error}") from None
    return {name: _features(file, table[0], *table[2:]) for name, table in tables.items()}


def _features(
    file: Path, meta: dict[str, Any], shapes: NDArray, columns: list[NDArray]
) -> Features:
    if not meta["crs"]:
        raise AerodetError(f"{file}: has no coordinate system. A Shapefile needs its .prj file.")
    if file.suffix.lower() == ".shp" and not len(columns):
        raise AerodetError(f"{file}: its .dbf file, which holds the classes, is missing.")
    attributes = {n.lower(): c.tolist() for n, c in zip(meta["fields"], columns, strict=True)}
    shapes = shapely.from_wkb(shapes, on_invalid="ignore")
    return Features(shapes, attributes, CRS.from_user_input(meta["crs"]))
