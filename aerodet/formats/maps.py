"""Detections on a map: GeoPackage in the rasters' own coordinates, and GeoJSON by RFC 7946."""

import json
import logging
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS

from aerodet.checksums import open_unchanging
from aerodet.errors import AerodetError
from aerodet.formats import limits, values
from aerodet.formats.class_names import checked_name
from aerodet.formats.detection_set import Detections
from aerodet.formats.features import Features, projected, read_layers
from aerodet.geometry.boxes import Floats
from aerodet.geometry.objects import Objects
from aerodet.outputs import writing
from aerodet.scenes.georeference import Georeference
from aerodet.scenes.raster import Raster

logger = logging.getLogger(__name__)

SUFFIXES = (".gpkg", ".geojson")

Places = Mapping[str, Georeference]
"""The georeference of each image, by id."""

_LAYER = "detections"
_NEEDED = ("class", "image", "score")
_HEADER = '{"type": "FeatureCollection", "features": ['
# Opening a GeoPackage takes as long as writing a thousand rows, so small images wait for others.
_ROWS_PER_WRITE = 20_000


def check_place(path: Path, raster: Raster) -> Georeference:
    """Return the georeference by which a raster can go on the map `path`, or say why it cannot."""
    if raster.georeference is None:
        raise AerodetError(
            f"{raster.path}: has no georeference, so its objects cannot go on a map. Give it one, "
            "or write pixel coordinates: --out with a folder or a .json file."
        )
    if path.suffix.lower() == ".geojson" and raster.resolution is None:
        raise AerodetError(
            f"{raster.path}: its centre has no longitude and latitude. Write a .gpkg file."
        )
    return raster.georeference


def holds_only_detections(path: Path) -> bool:
    """Whether an existing map is one that `write_map` wrote, with or without later edits."""
    if path.suffix.lower() == ".geojson":
        with path.open("rb") as file:
            header, first = file.readline(100), file.readline(10_000)
        return header.strip() == _HEADER.encode() and (b'"length_m"' in first or first == b"]}\n")
    try:
        with closing(open_unchanging(path)) as file:
            tables = file.execute("SELECT table_name FROM gpkg_contents").fetchall()
    except (sqlite3.Error, UnicodeError):
        return False
    return all(re.fullmatch(rf"{_LAYER}(_\d+)?", str(name)) for (name,) in tables)


def write_map(
    path: Path,
    detections: Iterable[tuple[str, Objects]],
    places: Places,
    upright: bool,
    *,
    overwrite: bool = False,
) -> int:
    """Write the detections as the images come, and return their number."""
    write = _write_geopackage if path.suffix.lower() == ".gpkg" else _write_geojson
    with writing(path, overwrite=overwrite) as partial:
        return write(partial, detections, places, upright)


def _attributes(
    image: str, found: Objects, place: Georeference, upright: bool
) -> dict[str, NDArray]:
    length, width, heading = place.measure(found.corners)
    return {
        "class": found.classes.astype(object),
        "score": found.scores.round(6),
        "length_m": length.round(3),
        "width_m": width.round(3),
        # An upright box says nothing about where its object points.
        "heading": np.full(len(found), np.nan) if upright else heading.round(2) % 180,
        "image": np.full(len(found), image, object),
    }


def _write_geopackage(
    path: Path, detections: Iterable[tuple[str, Objects]], places: Places, upright: bool
) -> int:
    import pyogrio.raw  # only here, as it is slow to import

    systems = list(dict.fromkeys(place.crs for place in places.values()))
    layers = {
        crs: f"{_LAYER}_{n}" if len(systems) > 1 else _LAYER for n, crs in enumerate(systems, 1)
    }
    if len(systems) > 1:
        logger.info("The rasters have %d coordinate systems. Each gets a layer.", len(systems))
    waiting: dict[CRS, list[dict[str, NDArray]]] = defaultdict(list)
    begun: set[CRS] = set()

    def flush() -> None:
        for crs, parts in waiting.items():
            columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            shapes = shapely.to_wkb(columns.pop("shape"))
            try:
                pyogrio.raw.write(
                    *(path, shapes, list(columns.values()), list(columns)),
                    layer=layers[crs],
                    driver="GPKG",
                    geometry_type="Polygon",
                    crs=crs.to_wkt(),
                    append=crs in begun,
                )
            except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
                raise AerodetError(f"The GeoPackage could not be written: {error}") from None
            begun.add(crs)
        waiting.clear()

    count = written = 0
    for image, found in detections:
        place = places[image]
        shapes = shapely.orient_polygons(shapely.polygons(place.to_map(found.corners)))
        waiting[place.crs].append({"shape": shapes} | _attributes(image, found, place, upright))
        count += len(found)
        if count - written >= _ROWS_PER_WRITE:
            flush()
            written = count
    flush()
    return count


def _write_geojson(
    path: Path, detections: Iterable[tuple[str, Objects]], places: Places, upright: bool
) -> int:
    count = 0
    with path.open("w", encoding="utf-8") as file:
        file.write(_HEADER)
        for image, found in detections:
            points = places[image].to_lonlat(found.corners)
            # A view from space has corners that miss the Earth.
            on_earth = np.isfinite(points).all((1, 2))
            shapes = shapely.to_geojson(_on_the_globe(points[on_earth]))
            columns = _attributes(image, found[on_earth], places[image], upright)
            lists = (column.tolist() for column in columns.values())
            for shape, *row in zip(shapes, *lists, strict=True):
                known = {name: v if v == v else None for name, v in zip(columns, row, strict=True)}
                feature = (
                    f'"geometry": {shape}, "properties": {json.dumps(known, ensure_ascii=False)}'
                )
                file.write(f'{"," if count else ""}\n{{"type": "Feature", {feature}}}')
                count += 1
        file.write("\n]}\n")
    return count


def _on_the_globe(points: Floats) -> NDArray[np.object_]:
    """Return counter-clockwise polygons within ±180°, cut in two where they cross that meridian."""
    longitudes = points[..., 0]
    first = (longitudes[:, :1] + 180) % 360 - 180
    longitudes = first + (longitudes - first + 180) % 360 - 180
    shapes = shapely.polygons(np.stack([longitudes, points[..., 1]], -1).round(11))
    for row in np.flatnonzero(np.abs(longitudes).max(1, initial=0) > 180):
        turns = (
            shapely.transform(shapes[row], lambda p, x=x: p + x)
            for x in ([0, 0], [360, 0], [-360, 0])
        )
        parts = (shapely.clip_by_rect(shape, -180, -90, 180, 90) for shape in turns)
        shapes[row] = shapely.multipolygons([part for part in parts if part.area])
    return shapely.orient_polygons(shapes)


def read_map(path: Path, images: Mapping[str, Path]) -> Detections:
    """Read what `write_map` wrote about the given images, back into their pixels."""
    layers = read_layers(path, (*_NEEDED, "heading")).values()
    parts = [_read_layer(path, layer, images) for layer in layers if len(layer.shapes)]
    found = {image: objects for part in parts for image, objects in part.images.items()}
    classes = tuple(dict.fromkeys(name for part in parts for name in part.classes))
    limits.check(path, len(classes), limits.CLASSES, "classes")
    return Detections(found, classes, any(part.upright for part in parts))


def _read_layer(path: Path, layer: Features, images: Mapping[str, Path]) -> Detections:
    shapes, attributes, crs = layer
    if missing := [name for name in _NEEDED if name not in attributes]:
        raise AerodetError(f"{path}: has no attribute '{missing[0]}', so it holds no detections.")
    boxes = np.flatnonzero(shapely.get_num_coordinates(shapes) == 5).tolist()
    if len(boxes) < len(shapes):
        logger.warning(
            "%s: %d shapes are not boxes and are left out.", path, len(shapes) - len(boxes)
        )
    names, scores = np.empty(len(shapes), object), np.empty(len(shapes))
    rows_of = defaultdict(list)
    for row in boxes:
        try:
            names[row] = checked_name(values.text(attributes["class"][row]))
            scores[row] = values.number(attributes["score"][row], limits.DETECTED_COORDINATE)
        except AerodetError as error:
            raise AerodetError(f"{path}, feature {row + 1}: {error}") from None
        image = attributes["image"][row]
        rows_of[image if isinstance(image, str) else values.text(image)].append(row)
    found = {}
    for image, rows in rows_of.items():
        if image in images:
            with Raster(images[image]) as raster:
                place = check_place(path, raster)
            placed = projected(shapes[rows], crs, place.crs)
            if (lost := shapely.is_missing(placed)).any():
                raise AerodetError(
                    f"{path}, feature {rows[lost.argmax()] + 1}: has no place in the coordinate "
                    f"system of {images[image]}."
                )
            corners = place.to_pixels(shapely.get_coordinates(placed).reshape(-1, 5, 2)[:, :4])
            found[image] = Objects.from_corners(corners, names[rows], scores[rows])
    upright = all(value is None or value != value for value in attributes.get("heading", [0]))
    return Detections(found, tuple(dict.fromkeys(names[boxes])), upright)
