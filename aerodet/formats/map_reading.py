"""Reading a map of detections, as aerodet wrote it or as someone has corrected it since."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
import shapely.affinity
from numpy.typing import NDArray
from rasterio.crs import CRS

from aerodet.errors import AerodetError
from aerodet.formats import limits, maps, problems, spreadsheets, values
from aerodet.formats.areas import Area
from aerodet.formats.choices import current_options
from aerodet.formats.class_names import checked_name, distinct_names, name_key
from aerodet.formats.detection_set import Detections
from aerodet.formats.features import Features, Shapes, projected, read_layers
from aerodet.formats.headings import HeadingAttribute
from aerodet.formats.outlines import rectangles
from aerodet.geometry.boxes import Floats
from aerodet.geometry.objects import Objects
from aerodet.scenes.georeference import Georeference
from aerodet.scenes.raster import Raster

logger = logging.getLogger(__name__)

NO_CLASS = "(no class)"

_TEXTS = ("class", "image", "mosaic")
_ATTRIBUTES = (*_TEXTS, "score", "heading")


class MapLayer(NamedTuple):
    """The objects in one CRS. The arrays have one entry per object.

    Attributes:
        shapes: polygons, or points where someone added an object with one click.
        scores: 1 for an object that someone added without a score.
        images: the id of the raster that it was detected in, or "".
        mosaics: the mosaic that its raster was predicted in, or "".
        headings: the attribute, if the option `heading` asks for it, or else NaN.
    """

    shapes: Shapes
    crs: CRS
    classes: NDArray[np.object_]
    scores: Floats
    images: NDArray[np.object_]
    mosaics: NDArray[np.object_]
    upright: bool
    headings: Floats


def read_objects(path: Path) -> tuple[list[MapLayer], shapely.Geometry | None]:
    """Return a map's layers of detections and, if it has one, its footprint in WGS 84 degrees.

    Other layers that were added beside the detections are skipped.
    """
    stored = ""
    if path.suffix.lower() == ".csv":
        layers = [_layer(path, *_read_csv(path))]
    else:
        named = read_layers(path, _ATTRIBUTES, points=True, empty=True)
        stored = max((layer.footprint for layer in named.values()), default="")
        ours = [layer for name, layer in named.items() if maps.LAYER_NAME.fullmatch(name)]
        layers = [
            _layer(path, layer, lambda row: f"{path}, feature {row + 1}")
            for layer in ours or named.values()
            if len(layer.shapes)
        ]
    spelling = class_spelling(path, sum((Counter(layer.classes) for layer in layers), Counter()))
    layers = [
        layer._replace(classes=np.array([spelling[name] for name in layer.classes], object))
        for layer in layers
    ]
    is_polygon = stored.startswith(("POLYGON", "MULTIPOLYGON"))
    return layers, shapely.from_wkt(stored, on_invalid="ignore") if is_polygon else None


def class_spelling(path: Path, counts: Counter[str]) -> dict[str, str]:
    """Return the class of each name, which may have been typed in another way or left empty."""
    unnamed = counts.pop("", 0)
    limits.check(path, len(counts), limits.CLASSES, "classes")
    with problems.at(path):
        classes = {name_key(checked_name(name)): name for name in distinct_names(counts)}
    only = next(iter(classes.values())) if len(classes) == 1 else NO_CLASS
    if unnamed:
        logger.info("%s: objects without a class count as '%s': %d.", path, only, unnamed)
    return {name: classes[name_key(name)] for name in counts} | {"": only}


def _layer(path: Path, features: Features, location: Callable[[int], str]) -> MapLayer:
    attributes, empty = features.attributes, [None] * len(features.shapes)
    if "class" not in attributes:
        raise AerodetError(f"{path}: has no attribute 'class', so it holds no detections.")
    if (damaged := shapely.is_missing(features.shapes)).any():
        raise AerodetError(
            f"{location(int(damaged.argmax()))}: expected a closed polygon or a point."
        )
    # QGIS keeps the row when all of a feature's vertices are deleted.
    if blank := shapely.is_empty(features.shapes).sum():
        logger.info("%s: features without a geometry are left out: %d.", path, blank)
    shapes, rows = _parts(features.shapes)
    classes, images, mosaics = (_texts(attributes.get(name, empty))[rows] for name in _TEXTS)
    scores = _numbers(attributes.get("score", empty), location)[rows]
    upright = all(value in (None, "") or value != value for value in attributes.get("heading", [0]))
    headings = _numbers(
        attributes.get("heading", empty) if current_options().heading else empty, location
    )
    scores = np.nan_to_num(scores, nan=1)
    return MapLayer(shapes, features.crs, classes, scores, images, mosaics, upright, headings[rows])


def _parts(shapes: Shapes) -> tuple[Shapes, NDArray[np.intp]]:
    """Return each part of each feature, which is one object, and the feature's index."""
    rows = np.arange(len(shapes))
    if (shapely.get_type_id(shapes) > shapely.GeometryType.POLYGON).any():  # saves a copy of all
        shapes, rows = shapely.get_parts(shapes, return_index=True)
    filled = ~shapely.is_empty(shapes)
    return shapes[filled], rows[filled]


def _texts(column: Sequence[Any]) -> NDArray[np.object_]:
    return np.array(["" if value is None else values.text(value) for value in column], object)


def _numbers(column: Sequence[Any], location: Callable[[int], str]) -> Floats:
    """Return NaN where a value is missing."""
    numbers = np.full(len(column), np.nan)
    for row, value in enumerate(column):
        try:
            if (number := values.optional_number(value)) is not None:
                numbers[row] = number
        except AerodetError as error:
            raise AerodetError(f"{location(row)}: {error}") from None
    return numbers


def _read_csv(path: Path) -> tuple[Features, Callable[[int], str]]:
    """A row's shape is its WKT, or else the point at its longitude and latitude."""
    position = ("longitude", "latitude")
    columns, lines = spreadsheets.read_columns(path, (*_ATTRIBUTES, *position, "wkt"), "class")
    if "wkt" not in columns and not columns.keys() >= set(position):
        raise AerodetError(f"{path}: needs a column 'WKT', or 'longitude' and 'latitude'.")

    def location(row: int) -> str:
        return f"{path}:{lines[row]}"

    empty = [""] * len(lines)
    texts = np.array(columns.pop("wkt", empty), object)
    # GEOS reads nested collections by recursion, without a limit.
    flat = np.array(["COLLECTION" not in text.upper() for text in texts], bool)
    with np.errstate(all="ignore"):
        shapes = shapely.from_wkt(np.where(flat, texts, np.array(None)), on_invalid="ignore")
    if (blank := texts == "").any():
        points = np.column_stack(
            [_numbers(columns.get(name, empty), location) for name in position]
        )
        shapes[blank] = shapely.points(points[blank])
    on_earth = (np.abs(shapely.bounds(shapes)) <= [360, 90, 360, 90]).all(1)
    if not (usable := on_earth & (shapely.get_dimensions(shapes) != 1)).all():
        raise AerodetError(
            f"{location(int(usable.argmin()))}: expected a polygon or a point, in degrees of "
            "longitude and latitude."
        )
    for name in columns.keys() & set(_TEXTS):
        columns[name] = list(map(spreadsheets.as_written, columns[name]))
    return Features(shapes, dict(columns), maps.LONLAT), location


def read_map(path: Path, images: Mapping[str, Path]) -> Detections:
    """Read a map's boxes on the given images, back into their pixels.

    An image gets the boxes that name it. Where they show on it, it also gets those of the other
    rasters of its mosaic, and those that someone added without naming a raster.
    """
    layers, ground = read_objects(path)
    if points := sum((shapely.get_dimensions(layer.shapes) == 0).sum() for layer in layers):
        logger.warning("%s: points have no size and are left out: %d.", path, points)
    mosaics = {n: m for layer in layers for n, m in zip(layer.images, layer.mosaics, strict=True)}
    names = _names_in_map(path, mosaics.keys() - {""}, images)
    all_mosaics = set(mosaics.values()) - {""}
    attribute = HeadingAttribute(path)
    indexes, detections = [_Index(layer, attribute) for layer in layers], {}
    for image, file in images.items():
        # An image that no box names may still be the empty edge of a mosaic.
        shared = {mosaics[name] for name in names[image]} - {""} if names[image] else all_mosaics
        candidates = {"", *names[image]}
        if not (shared or candidates & mosaics.keys()):
            continue
        try:
            with Raster(file) as raster:
                georeference, size = (
                    maps.check_georeference(path, raster),
                    (raster.width, raster.height),
                )
        except AerodetError:
            if image in mosaics:
                raise
            continue
        parts = (index.on(image, georeference, size, candidates, shared) for index in indexes)
        with problems.at(path):
            if objects := Objects.concatenate(parts):
                detections[image] = objects
    attribute.check()
    classes = tuple(dict.fromkeys(name for layer in layers for name in layer.classes))
    upright = any(layer.upright and len(layer.shapes) > 0 for layer in layers)
    footprint = ground and Area(path, [Features(shapely.get_parts(ground), {}, maps.LONLAT)])
    return Detections(
        detections, classes, upright, dict.fromkeys(classes, -np.inf), footprint or None
    )


def _names_in_map(path: Path, names: set[str], images: Iterable[str]) -> dict[str, Sequence[str]]:
    """Return the values of the attribute `image` that may stand for each image.

    An id depends on the folder that a command was given: `images/a` and `a` can be one raster.
    """
    by_stem = defaultdict(list)
    for name in names.difference(images):
        by_stem[name.rpartition("/")[2]].append(name)
    known: dict[str, Sequence[str]] = {
        image: [image] if image in names else by_stem[image.rpartition("/")[2]] for image in images
    }
    if names and not any(known.values()):
        logger.info("%s names other rasters, so its boxes are assigned by their coordinates.", path)
        return dict.fromkeys(known, tuple(names))
    return known


class _Index:
    """Finds a layer's boxes by their image and by their coordinates."""

    def __init__(self, layer: MapLayer, attribute: HeadingAttribute) -> None:
        self.layer, self._attribute, self._named = layer, attribute, defaultdict(list)
        self._boxes = np.where(
            shapely.get_dimensions(layer.shapes) == 2, layer.shapes, np.array(None)
        )
        for row in np.flatnonzero(~shapely.is_missing(self._boxes)).tolist():
            self._named[layer.images[row]].append(row)
        self._trees: dict[str, shapely.STRtree] = {}

    def on(
        self,
        image: str,
        georeference: Georeference,
        size: tuple[int, int],
        names: set[str],
        mosaics: set[str],
    ) -> Objects:
        """Return the boxes that name an image, and those of `names` or `mosaics` on it."""
        layer, rows = self.layer, set(self._named.get(image, ()))
        if mosaics or (names - {image}) & self._named.keys():
            near = self._near(georeference, size)
            rows.update(n for n in near if layer.images[n] in names or layer.mosaics[n] in mosaics)
        if not rows:
            return Objects.empty()
        order = sorted(rows)
        shapes = projected(layer.shapes[order], layer.crs, georeference.crs)
        if shapely.is_missing(shapes).any():
            raise AerodetError(f"a box cannot be projected to the coordinate system of '{image}'.")
        corners = _corners(shapes, georeference)
        objects = Objects.from_corners(corners, layer.classes[order], layer.scores[order])
        if np.isfinite(headings := layer.headings[order]).any():
            return self._attribute.apply(objects, headings, georeference)
        return objects

    def _near(self, georeference: Georeference, size: tuple[int, int]) -> list[int]:
        if georeference.wkt not in self._trees:
            self._trees[georeference.wkt] = shapely.STRtree(
                projected(self._boxes, self.layer.crs, georeference.crs)
            )
        frame = shapely.segmentize(shapely.box(0, 0, *size), max(size) / 8)
        footprint = shapely.transform(frame, georeference.to_map)
        shifts = (0, 360, -360) if georeference.crs.is_geographic else (0,)
        footprints = [shapely.affinity.translate(footprint, shift) for shift in shifts]
        return self._trees[georeference.wkt].query(footprints, "intersects")[1].tolist()


def _corners(shapes: Shapes, georeference: Georeference) -> Floats:
    """Return a quadrilateral's corners, and any other polygon's minimum-area rectangle."""
    points = georeference.to_pixels(shapely.get_coordinates(shapes))
    counts = shapely.get_num_coordinates(shapes)
    corners = points[(counts.cumsum() - counts)[:, None] + np.arange(4)]
    other = counts != 5
    corners[other] = rectangles(
        shapely.set_coordinates(shapes[other], points[other.repeat(counts)])
    )
    return corners
