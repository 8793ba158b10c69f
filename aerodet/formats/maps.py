"""Writing detections as a map.

A GeoPackage or Shapefile is in the rasters' CRS. GeoJSON (by RFC 7946) and CSV are in
longitude and latitude. If the detections have fronts, each polygon's first side is the front.
"""

import json
import logging
import re
import sqlite3
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS

from aerodet.checksums import open_unchanging
from aerodet.errors import AerodetError
from aerodet.formats import spreadsheets
from aerodet.formats.features import FOOTPRINT, Shapes
from aerodet.geometry.boxes import Floats
from aerodet.geometry.objects import Objects
from aerodet.outputs import writing
from aerodet.scenes.georeference import Georeference
from aerodet.scenes.raster import ArrayRaster, Raster

logger = logging.getLogger(__name__)

SUFFIXES = (".gpkg", ".geojson", ".shp", ".csv")
LONLAT = CRS.from_epsg(4326)
LAYER_NAME = re.compile(r"detections(_\d+)?")
"""The names of the layers that `write_map` writes into a GeoPackage."""

Columns = dict[str, NDArray[Any]]
Georeferences = Mapping[str, Georeference]
"""The georeference of each image, by id."""

Footprints = Callable[[], Iterable[shapely.Geometry]]
"""Gives the `footprint` of each image that was predicted. It is called after the last one."""

_Images = Iterable[tuple[str, Floats, Columns]]
"""Each image's id, with the pixel corners and the attributes of its detections."""

_LAYER = "detections"
_ATTRIBUTES = ("class", "score", "length_m", "width_m", "heading", "image")
# A temporary column among the attributes, which the writers remove.
_FRONT = "has_front"
_DBF_BYTES = 254
_HEADER = '{"type": "FeatureCollection", "features": ['
# Opening a GeoPackage takes as long as writing a thousand rows, so rows are written in batches.
_ROWS_PER_WRITE = 20_000


def check_georeference(path: Path, raster: Raster | ArrayRaster) -> Georeference:
    """Return a raster's georeference. Raise if it has none that suits the map `path`."""
    if raster.georeference is None:
        raise AerodetError(
            f"{raster.path}: has no georeference, so its objects cannot go on a map. Give it one, "
            "or write pixel coordinates: --out with a folder or a .json file."
        )
    if path.suffix.lower() in (".geojson", ".csv") and raster.resolution is None:
        raise AerodetError(
            f"{raster.path}: its centre has no longitude and latitude. Write a .gpkg file."
        )
    return raster.georeference


def holds_only_detections(path: Path) -> bool:
    """Whether an existing map is one that `write_map` wrote, with or without later edits."""
    if path.suffix.lower() == ".geojson":
        with path.open("rb") as file:
            header, first = file.readline(100), file.readline(10_000)
        return header.strip() == _HEADER.encode() and (b'"length_m"' in first or first[:1] == b"]")
    if path.suffix.lower() in (".shp", ".csv"):
        table = path.with_suffix(".dbf") if path.suffix.lower() == ".shp" else path
        if not table.is_file():
            return False
        with table.open("rb") as file:
            header = file.read(300)
        return all(name.encode() in header for name in _ATTRIBUTES)
    try:
        with closing(open_unchanging(path)) as file:
            tables = file.execute("SELECT table_name FROM gpkg_contents").fetchall()
    except (sqlite3.Error, UnicodeError):
        return False
    return all(LAYER_NAME.fullmatch(str(name)) for (name,) in tables)


def write_map(
    path: Path,
    detections: Iterable[tuple[str, Objects]],
    classes: Sequence[str],
    georeferences: Georeferences,
    upright: bool,
    *,
    mosaics: Mapping[str, str] | None = None,
    footprints: Footprints = list,
    overwrite: bool = False,
) -> int:
    """Write the detections as the images come, and return their number.

    `mosaics` names the mosaic of each image that was predicted as part of one. Only a GeoPackage
    and GeoJSON have room for the `footprints`.
    """
    suffix = path.suffix.lower()
    if suffix == ".shp" and (
        long := [n for n in (*classes, *georeferences) if len(n.encode()) > _DBF_BYTES]
    ):
        raise AerodetError(
            f"{path}: a Shapefile cannot hold a name as long as '{long[0]}'. Write a .gpkg file."
        )
    images = (
        (
            image,
            objects.corners,
            _attributes(image, objects, georeferences[image], upright, mosaics),
        )
        for image, objects in detections
    )
    with writing(path, overwrite=overwrite) as partial:
        if suffix == ".geojson":
            return _write_geojson(partial, _in_lonlat(images, georeferences), footprints)
        if suffix == ".csv":
            header = [
                *_ATTRIBUTES,
                *(["mosaic"] if mosaics else []),
                "longitude",
                "latitude",
                "WKT",
            ]
            return _write_csv(
                partial, _in_lonlat(images, georeferences), header, [*classes, *georeferences]
            )
        return _write_layers(partial, images, georeferences, footprints)


def write_layer(
    path: Path,
    name: str,
    shapes: Shapes | None,
    crs: CRS | None,
    columns: Columns,
    *,
    kind: str = "Polygon",
    append: bool = False,
    metadata: dict[str, str] | None = None,
) -> None:
    """Write a layer of a GeoPackage, or a Shapefile. Without shapes it is a plain table."""
    import pyogrio.raw  # only here, as it is slow to import

    try:
        with warnings.catch_warnings(action="ignore"):  # about wider fields and a missing CRS
            pyogrio.raw.write(
                path,
                None if shapes is None else shapely.to_wkb(shapes),
                [np.ma.getdata(column) for column in columns.values()],
                list(columns),
                field_mask=[getattr(column, "mask", None) for column in columns.values()],
                layer=name,
                driver="GPKG" if path.suffix.lower() == ".gpkg" else "ESRI Shapefile",
                geometry_type=None if shapes is None else kind,
                promote_to_multi=kind.startswith("Multi"),
                crs=crs.to_wkt() if crs else None,
                encoding="UTF-8",
                append=append,
                layer_metadata=metadata or None,
            )
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise AerodetError(f"{path.name}: could not be written: {error}") from None


def front_headings(objects: Objects, georeference: Georeference) -> Floats:
    """Return the attribute `heading` of objects that have a front, and NaN for any others."""
    headings = georeference.side_headings(objects.corners)[:, 0].round(2) % 360
    return np.where(objects.has_front, headings, np.nan)


def _polygons(points: Floats, fronts: NDArray[np.bool_], clockwise: bool = False) -> Shapes:
    """Return (N, 4, 2) map points as rings of one winding. Those with a front still start there."""
    shapes = shapely.orient_polygons(shapely.polygons(points))
    if fronts.any():
        with_front = points[fronts]
        wrong = shapely.is_ccw(shapely.linearrings(with_front)) == clockwise
        with_front[wrong] = with_front[wrong][:, [1, 0, 3, 2]]
        shapes[fronts] = shapely.polygons(with_front)
    return shapes


def _attributes(
    image: str,
    objects: Objects,
    georeference: Georeference,
    upright: bool,
    mosaics: Mapping[str, str] | None,
) -> Columns:
    length, width, axis = georeference.measure(objects.corners)
    # A horizontal box says nothing about where its object points.
    heading = np.full(len(objects), np.nan) if upright else axis.round(2) % 180
    if objects.has_front.any():
        heading = np.where(objects.has_front, front_headings(objects, georeference), heading)
    return {
        "class": objects.classes.astype(object),
        "score": objects.scores.round(6),
        "length_m": length.round(3),
        "width_m": width.round(3),
        "heading": heading,
        "image": np.full(len(objects), image, object),
        _FRONT: objects.has_front,
    } | ({"mosaic": np.full(len(objects), mosaics.get(image), object)} if mosaics else {})


def _metadata(footprints: Footprints) -> dict[str, str]:
    ground = shapely.union_all(list(footprints()))
    return {FOOTPRINT: shapely.to_wkt(ground, 10)} if ground.area else {}


def _write_layers(
    path: Path, images: _Images, georeferences: Georeferences, footprints: Footprints
) -> int:
    systems = list(dict.fromkeys(georeference.crs for georeference in georeferences.values()))
    is_shapefile = path.suffix == ".shp"
    to_lonlat = is_shapefile and len(systems) > 1
    if len(systems) > 1:
        outcome = "The Shapefile gets longitude and latitude" if to_lonlat else "Each gets a layer"
        logger.info("The rasters have %d coordinate systems. %s.", len(systems), outcome)
    waiting: dict[CRS, list[Columns]] = defaultdict(list)
    begun: set[CRS] = set()

    def flush(metadata: dict[str, str] | None = None) -> None:
        for crs, parts in waiting.items():
            columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            if is_shapefile:
                name = path.stem
            else:
                name = f"{_LAYER}_{systems.index(crs) + 1}" if len(systems) > 1 else _LAYER
            shapes = columns.pop("shape")
            write_layer(path, name, shapes, crs, columns, append=crs in begun, metadata=metadata)
            begun.add(crs)
        waiting.clear()

    in_raster_crs = (
        (georeferences[n].crs, georeferences[n].to_map(corners), c) for n, corners, c in images
    )
    in_lonlat = ((LONLAT, *part) for part in _in_lonlat(images, georeferences))
    count = written = 0
    for crs, points, columns in in_lonlat if to_lonlat else in_raster_crs:
        if count - written >= _ROWS_PER_WRITE:
            flush()
            written = count
        # GDAL would reverse a Shapefile's rings, unless they are clockwise already.
        shapes = _polygons(points, columns.pop(_FRONT), clockwise=is_shapefile)
        waiting[crs].append({"shape": shapes} | columns)
        count += len(points)
    flush(None if is_shapefile else _metadata(footprints))
    if not begun:
        raise AerodetError(f"{path.name}: a map needs at least one raster.")
    return count


def _in_lonlat(images: _Images, georeferences: Georeferences) -> Iterator[tuple[Floats, Columns]]:
    """Yield each image's corners and attributes. A box on the antimeridian reaches past ±180°."""
    for image, corners, columns in images:
        points = georeferences[image].to_lonlat(corners)
        # A view from space can have corners beyond the Earth's edge.
        if not (on_earth := np.isfinite(points).all((1, 2))).all():
            logger.warning(
                "%s: boxes without a longitude and latitude are left out: %d. A .gpkg keeps them.",
                *(image, (~on_earth).sum()),
            )
        points = points[on_earth]
        first = (points[:, :1, 0] + 180) % 360 - 180
        points[..., 0] = first + (points[..., 0] - first + 180) % 360 - 180
        yield points.round(11), {name: column[on_earth] for name, column in columns.items()}


def _write_csv(
    path: Path, parts: Iterable[tuple[Floats, Columns]], header: Sequence[str], names: Sequence[str]
) -> int:
    count = 0
    with spreadsheets.writing_rows(path, header, names) as write:
        for points, columns in parts:
            longitude, latitude = points.mean(1).T
            columns |= {
                "longitude": ((longitude + 180) % 360 - 180).round(9),
                "latitude": latitude.round(9),
                "WKT": shapely.to_wkt(_polygons(points, columns.pop(_FRONT)), 11),
            }
            write(zip(*(columns[name].tolist() for name in header), strict=True))
            count += len(points)
    return count


def _write_geojson(
    path: Path, parts: Iterable[tuple[Floats, Columns]], footprints: Footprints
) -> int:
    count = 0
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write(_HEADER)
        for points, columns in parts:
            shapes = shapely.to_geojson(_on_the_globe(points, columns.pop(_FRONT)))
            lists = (column.tolist() for column in columns.values())
            for shape, *row in zip(shapes, *lists, strict=True):
                known = {name: v if v == v else None for name, v in zip(columns, row, strict=True)}
                feature = (
                    f'"geometry": {shape}, "properties": {json.dumps(known, ensure_ascii=False)}'
                )
                file.write(f'{"," if count else ""}\n{{"type": "Feature", {feature}}}')
                count += 1
        members = (f', "{key}": "{text}"' for key, text in _metadata(footprints).items())
        file.write("\n]" + "".join(members) + "}\n")
    return count


def _on_the_globe(points: Floats, fronts: NDArray[np.bool_]) -> NDArray[np.object_]:
    """Return counter-clockwise polygons within ±180°, cut in two where they cross that meridian."""
    shapes = _polygons(points, fronts)
    for row in np.flatnonzero(np.abs(points[..., 0]).max(1, initial=0) > 180):
        copies = (
            shapely.transform(shapes[row], lambda p, x=x: p + x)
            for x in ([0, 0], [360, 0], [-360, 0])
        )
        parts = (shapely.clip_by_rect(shape, -180, -90, 180, 90) for shape in copies)
        shapes[row] = shapely.orient_polygons(shapely.multipolygons([p for p in parts if p.area]))
    return shapes
