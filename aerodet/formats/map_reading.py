"""Reading a map of detections, as aerodet wrote it or as someone has corrected it since."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS

from aerodet.errors import AerodetError
from aerodet.formats import limits, maps, problems, spreadsheets, values
from aerodet.formats.class_names import checked_name, distinct_names, name_key
from aerodet.formats.detection_set import Detections
from aerodet.formats.features import Features, Shapes, projected, read_layers
from aerodet.formats.outlines import rectangles
from aerodet.geometry.boxes import Floats
from aerodet.geometry.objects import Objects
from aerodet.scenes.georeference import Georeference
from aerodet.scenes.raster import Raster

logger = logging.getLogger(__name__)

NO_CLASS = "(no class)"

_ATTRIBUTES = ("class", "score", "image", "heading")


class MapLayer(NamedTuple):
    """The objects of one coordinate system. The arrays have one entry per object.

    Attributes:
        shapes: polygons, or points where someone added an object with one click.
        scores: 1 for an object that someone added without a score.
        images: the id of the raster that it was found in, or "".
    """

    shapes: Shapes
    crs: CRS
    classes: NDArray[np.object_]
    scores: Floats
    images: NDArray[np.object_]
    upright: bool


def read_objects(path: Path) -> list[MapLayer]:
    """Return a map's layers of detections. Other layers that were added beside them are skipped."""
    if path.suffix.lower() == ".csv":
        layers = [_layer(path, *_read_csv(path))]
    else:
        named = read_layers(path, _ATTRIBUTES, points=True)
        ours = [layer for name, layer in named.items() if maps.LAYER_NAME.fullmatch(name)]
        layers = [
            _layer(path, layer, lambda row: f"{path}, feature {row + 1}")
            for layer in ours or named.values()
            if len(layer.shapes)
        ]
    spelling = _spelling(path, sum((Counter(layer.classes) for layer in layers), Counter()))
    return [
        layer._replace(classes=np.array([spelling[name] for name in layer.classes], object))
        for layer in layers
    ]


def _spelling(path: Path, counts: Counter[str]) -> dict[str, str]:
    """Return the class of each name, which may have been typed in another way or left empty."""
    unnamed = counts.pop("", 0)
    limits.check(path, len(counts), limits.CLASSES, "classes")
    with problems.at(path):
        classes = {name_key(checked_name(name)): name for name in distinct_names(counts)}
    only = next(iter(classes.values())) if len(classes) == 1 else NO_CLASS
    if unnamed:
        logger.info("%s: objects without a class count as '%s': %d.", path, only, unnamed)
    return {name: classes[name_key(name)] for name in counts} | {"": only}


def _layer(path: Path, features: Features, place: Callable[[int], str]) -> MapLayer:
    attributes, empty = features.attributes, [None] * len(features.shapes)
    if "class" not in attributes:
        raise AerodetError(f"{path}: has no attribute 'class', so it holds no detections.")
    if len(missing := np.flatnonzero(shapely.is_missing(features.shapes))):
        logger.warning(
            "%s: is neither a polygon nor a point. Such features are left out: %d.",
            *(place(int(missing[0])), len(missing)),
        )
    shapes, rows = _parts(features.shapes)
    classes, images = (_texts(attributes.get(name, empty))[rows] for name in ("class", "image"))
    scores = _numbers(attributes.get("score", empty), place)[rows]
    upright = all(value in (None, "") or value != value for value in attributes.get("heading", [0]))
    return MapLayer(shapes, features.crs, classes, np.nan_to_num(scores, nan=1), images, upright)


def _parts(shapes: Shapes) -> tuple[Shapes, NDArray[np.intp]]:
    """Return each part of each feature, which is one object, and the feature's index."""
    if (shapely.get_type_id(shapes) > shapely.GeometryType.POLYGON).any():
        return shapely.get_parts(shapes, return_index=True)
    rows = np.flatnonzero(~shapely.is_missing(shapes))  # saves copying them all
    return shapes[rows], rows


def _texts(column: Sequence[Any]) -> NDArray[np.object_]:
    return np.array([values.text(value) for value in column], object)


def _numbers(column: Sequence[Any], place: Callable[[int], str]) -> Floats:
    """Return NaN where a value is missing. Text may have a decimal comma."""
    numbers = np.full(len(column), np.nan)
    for row, value in enumerate(column):
        if value not in (None, "") and value == value:
            try:
                text = value.replace(",", ".") if isinstance(value, str) else value
                numbers[row] = values.number(text, limits.DETECTED_COORDINATE)
            except AerodetError as error:
                raise AerodetError(f"{place(row)}: {error}") from None
    return numbers


def _read_csv(path: Path) -> tuple[Features, Callable[[int], str]]:
    """A row's shape is its WKT, or else the point at its longitude and latitude."""
    position = ("longitude", "latitude")
    columns, lines = spreadsheets.read_columns(path, (*_ATTRIBUTES, *position, "wkt"), "class")
    if "wkt" not in columns and not columns.keys() >= set(position):
        raise AerodetError(f"{path}: needs a column 'WKT', or 'longitude' and 'latitude'.")

    def place(row: int) -> str:
        return f"{path}:{lines[row]}"

    empty = [""] * len(lines)
    texts = np.array(columns.pop("wkt", empty), object)
    # GEOS reads nested collections by recursion, without a limit.
    flat = np.array(["COLLECTION" not in text.upper() for text in texts], bool)
    with np.errstate(all="ignore"):
        shapes = shapely.from_wkt(np.where(flat, texts, None), on_invalid="ignore")
    if (blank := texts == "").any():
        points = np.column_stack([_numbers(columns.get(name, empty), place) for name in position])
        shapes[blank] = shapely.points(points[blank])
    on_earth = (np.abs(shapely.bounds(shapes)) <= [360, 90, 360, 90]).all(1)
    if not (usable := on_earth & (shapely.get_dimensions(shapes) != 1)).all():
        raise AerodetError(
            f"{place(int(usable.argmin()))}: expected a polygon or a point, in degrees of "
            "longitude and latitude."
        )
    for name in columns.keys() & {"class", "image"}:
        columns[name] = list(map(spreadsheets.as_written, columns[name]))
    return Features(shapes, dict(columns), maps.LONLAT), place


def read_map(path: Path, images: Mapping[str, Path]) -> Detections:
    """Read a map's boxes on the given images, back into their pixels."""
    layers = read_objects(path)
    owners = _owners(path, {name for layer in layers for name in layer.images}, images)
    parts = defaultdict(list)
    for layer in layers:
        boxes = shapely.get_dimensions(layer.shapes) == 2
        if not boxes.all():
            logger.warning("%s: points have no size and are left out: %d.", path, (~boxes).sum())
        rows_named, rows_on = defaultdict(list), defaultdict(list)
        for row in np.flatnonzero(boxes).tolist():
            rows_named[layer.images[row]].append(row)
        for name, rows in rows_named.items():
            for image in owners[name]:
                rows_on[image] += rows
        for image, rows in rows_on.items():
            parts[image].append(_in_pixels(path, layer, np.sort(rows), image, images[image]))
    found = {image: Objects.concatenate(objects) for image, objects in parts.items()}
    classes = tuple(dict.fromkeys(name for layer in layers for name in layer.classes))
    upright = any(layer.upright and len(layer.shapes) > 0 for layer in layers)
    return Detections({n: objects for n, objects in found.items() if objects}, classes, upright)


def _owners(path: Path, names: set[str], images: Mapping[str, Path]) -> dict[str, list[str]]:
    """Return the images that the boxes with each `image` attribute may lie on.

    An id depends on the folder that a command was given: `images/a` and `a` can be one raster. A
    box that someone added names no raster, so only its location tells.
    """
    by_stem = defaultdict(list)
    for image in images.keys() - names:
        by_stem[image.rpartition("/")[2]].append(image)
    owners = {
        name: [name] if name in images else by_stem[name.rpartition("/")[2]]
        for name in names - {""}
    }
    if owners and not any(owners.values()):
        logger.info("%s names other rasters, so its boxes are placed by their location.", path)
        owners = {name: list(images) for name in owners}
    return owners | {"": list(images)}


def _in_pixels(
    path: Path, layer: MapLayer, rows: NDArray[np.intp], image: str, file: Path
) -> Objects:
    """Return those of the rows that name this image, or whose centre lies on it."""
    named = layer.images[rows] == image
    try:
        with Raster(file) as raster:
            place, size = maps.check_place(path, raster), (raster.width, raster.height)
    except AerodetError:
        if named.any():
            raise
        return Objects.empty()
    shapes = projected(layer.shapes[rows], layer.crs, place.crs)
    if ((lost := shapely.is_missing(shapes)) & named).any():
        raise AerodetError(f"{path}: a box has no place in the coordinate system of {file}.")
    if lost.all():
        return Objects.empty()
    rows, named = rows[~lost], named[~lost]
    corners = _corners(shapes[~lost], place, size)
    centres = corners.mean(1)
    kept = named | ((centres >= 0) & (centres < size)).all(1)
    return Objects.from_corners(corners, layer.classes[rows], layer.scores[rows])[kept]


def _corners(shapes: Shapes, place: Georeference, size: tuple[int, int]) -> Floats:
    """Return a quadrilateral's own corners, and any other polygon's minimum-area rectangle."""
    points = shapely.get_coordinates(shapes)
    if place.crs.is_geographic:  # the map and the raster may lie on two sides of the antimeridian
        middle = place.to_map(np.divide([size], 2))[0, 0]
        points[:, 0] -= 360 * np.round((points[:, 0] - middle) / 360)
    points, counts = place.to_pixels(points), shapely.get_num_coordinates(shapes)
    corners = points[(counts.cumsum() - counts)[:, None] + np.arange(4)]
    other = counts != 5
    corners[other] = rectangles(
        shapely.set_coordinates(shapes[other], points[other.repeat(counts)])
    )
    return corners
