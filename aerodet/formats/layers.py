"""Which vector files and layers hold the labels, and which attribute holds their classes."""

import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from rasterio.crs import CRS

from aerodet.checksums import is_unchanged
from aerodet.errors import AerodetError
from aerodet.formats import outlines, problems, values
from aerodet.formats.choices import current_options
from aerodet.formats.class_names import listing, name_key
from aerodet.formats.features import Features, Shapes, projected, read_layers
from aerodet.formats.folders import folded
from aerodet.formats.maps import holds_only_detections
from aerodet.formats.records import Row

logger = logging.getLogger(__name__)

_CLASS_ATTRIBUTES = ("class", "class_name", "classname", "label", "category")
# These hold the class only if every feature has a value and the values are few or repeat.
_LIKELY_ATTRIBUTES = ("type", "name", "species", "class_id", "category_id", "type_id")
_FEW = 10
_AREA_NAME = re.compile(r"(areas?|(^|[\W_])(aois?|rois?|zones?|plots|boundary|extent|counts))$")
_PART_OF_AREA_NAME = re.compile(r"area|(^|[\W_])(aoi|zones|plots)[\W\d_]")
# `predict` writes one of these for each CRS.
_OUR_LAYER = re.compile(r"detections_\d+")
# A partly hidden object has at most this many pieces, closer than this fraction of its width.
_MOST_PIECES, _PIECE_GAP = 3, 0.25


class Labels(NamedTuple):
    """One point or outline for each row. The rows have no corners yet.

    `images` has the id of the raster that `predict` detected each object in, or "". `headings` has,
    by a row's location, the attribute `heading`, if that was asked for and is filled in.
    """

    shapes: Shapes
    rows: list[Row]
    images: list[str]
    crs: CRS
    headings: dict[str, float]


def label_files(files: Sequence[Path], rasters: Collection[str]) -> list[Path]:
    """Return the files that may be labels, without marked areas and aerodet's own outputs."""
    if len(files) == 1:
        return list(files)
    options, stems = current_options(), set(map(folded, rasters))

    def doubt(file: Path) -> int:
        """Rank a file: the higher, the less likely it is to hold the labels."""
        if options.layer and folded(options.layer) == folded(file.stem):
            return -1
        if options.area and options.area.resolve() == file.resolve():
            return 4
        by_name = 0 if folded(file.stem) in stems else area_likeness(file.stem)
        return max(by_name, 2 * (holds_only_detections(file) or is_unchanged(file)))

    doubts = {file: doubt(file) for file in files}
    least = min(doubts.values())
    if others := [file.name for file in files if doubts[file] > least]:
        logger.info("%s: not used as labels: %s.", files[0].parent, listing(others, len(others)))
    return [file for file in files if doubts[file] == least]


def area_likeness(name: str) -> int:
    """Return 3 for a name like `study_area`, 1 for one like `area_north`, and else 0."""
    return 3 if _AREA_NAME.search(folded(name)) else bool(_PART_OF_AREA_NAME.search(folded(name)))


def read_labels(file: Path) -> Labels:
    """Return the objects of a vector file."""
    field = (current_options().class_field or "").lower()
    # A Shapefile cuts its attributes' names to ten characters.
    field = field[:10] if file.suffix.lower() == ".shp" else field
    known = "difficult", "image", "heading", "score"
    wanted = (field, *_CLASS_ATTRIBUTES, *_LIKELY_ATTRIBUTES, *known)
    layers = _label_layers(file, read_layers(file, wanted, points=True, empty=True))
    shapes, rows, images, crs = [], [], [], next(iter(layers.values())).crs
    headings: dict[str, float] = {}
    for name, layer in layers.items():
        source = f"{file}, layer {name}" if len(layers) > 1 else str(file)
        classes = _classes(layer, source, field)
        layer_shapes, layer_rows, layer_images, layer_headings = _objects(layer, classes, source)
        shapes.append(projected(layer_shapes, layer.crs, crs))
        rows += layer_rows
        images += layer_images
        headings |= layer_headings
    return Labels(np.concatenate(shapes), rows, images, crs, headings)


def _label_layers(file: Path, layers: dict[str, Features]) -> dict[str, Features]:
    names, wanted = listing(layers, len(layers)), current_options().layer
    if not layers:
        raise AerodetError(f"{file}: has no layer of shapes.")
    if wanted and (named := {n: f for n, f in layers.items() if folded(n) == folded(wanted)}):
        return named
    if wanted and folded(wanted) != folded(file.stem):
        raise AerodetError(f"{file}: has no layer '{wanted}'. Its layers are: {names}.")
    doubts = {name: area_likeness(name) if any(f.shapes) else 2 for name, f in layers.items()}
    likely = {name: f for name, f in layers.items() if doubts[name] == min(doubts.values())}
    if len(likely) > 1 and not all(map(_OUR_LAYER.fullmatch, likely)):
        raise AerodetError(
            f"{file}: has {len(layers)} layers ({names}). Name the one with the labels: --layer."
        )
    if len(likely) < len(layers):
        logger.info("%s: using the layer %s. --layer chooses another.", file, ", ".join(likely))
    return likely


def _classes(layer: Features, source: str, field: str) -> list[str]:
    if not len(layer.shapes):
        return []
    if field and not any(map(values.text, layer.attributes.get(field, []))):
        raise AerodetError(f"{source}: no feature has a value for --class-field '{field}'.")
    drawn = ~shapely.is_empty(layer.shapes)
    for attribute in [field] if field else (*_CLASS_ATTRIBUTES, *_LIKELY_ATTRIBUTES):
        names = list(map(values.text, layer.attributes.get(attribute, [])))
        given = [name for name, has_shape in zip(names, drawn, strict=False) if has_shape and name]
        if given and attribute in (field, *_CLASS_ATTRIBUTES):
            # A box that is added in a GIS has no class until one is typed.
            only = given[0] if len(set(map(name_key, given))) == 1 else ""
            return [name or only for name in names]
        if given and len(given) == drawn.sum() and len(set(given)) <= max(_FEW, len(given) // 2):
            logger.info(
                "%s: taking the classes from the attribute '%s'. --class-field names another.",
                *(source, attribute),
            )
            return names
    logger.info(
        "%s: has no attribute 'class', so all its labels are of the class 'object'. "
        "--class-field names the attribute that holds the classes.",
        source,
    )
    return ["object"] * len(layer.shapes)


def _objects(
    layer: Features, classes: list[str], source: str
) -> tuple[Shapes, list[Row], list[str], dict[str, float]]:
    shapes, rows, images, headings = [], [], [], dict[str, float]()
    empty, counts = shapely.is_empty(layer.shapes), shapely.get_num_geometries(layer.shapes)
    if empty.any():
        problems.warning(
            f"{source}: {empty.sum()} of {len(empty)} features have no geometry and are left out, "
            f"such as feature {empty.argmax() + 1}."
        )
    flags = layer.attributes.get("difficult", [0] * len(classes))
    scores = layer.attributes.get("score", [None] * len(classes))
    image_ids = layer.attributes.get("image", [""] * len(classes))
    written = layer.attributes.get("heading") if current_options().heading else None
    for index in np.flatnonzero(~empty).tolist():
        location, shape = f"{source}, feature {index + 1}", layer.shapes[index]
        with problems.skippable(location):
            if shape is None:
                raise AerodetError("expected a closed polygon or a point, of finite numbers.")
            if not classes[index]:
                raise AerodetError("its class is empty, and the others have several. Fill it in.")
            flag, score = values.difficulty(flags[index]), values.label_score(scores[index])
            row = Row(location, (), classes[index], flag, score=score)
            heading = values.optional_number(written[index]) if written else None
            parts = _separate(shape) if counts[index] > 1 else [shape]
            shapes += parts
            images += [values.text(image_ids[index])] * len(parts)
            rows += (
                [row]
                if len(parts) == 1
                else [row._replace(location=f"{location}, part {n + 1}") for n in range(len(parts))]
            )
            if heading is not None:
                headings |= {part.location: heading for part in rows[-len(parts) :]}
    return np.array(shapes, object), rows, images, headings


def _separate(shape: shapely.Geometry) -> list[shapely.Geometry]:
    """Return the objects in a multipart shape: each part, unless they are pieces of one."""
    parts = shapely.get_parts(shape)
    parts = parts[~shapely.is_empty(parts)]
    if len(parts) <= _MOST_PIECES and shape.area:
        largest = parts[[shapely.area(parts).argmax()]]
        width = np.hypot(*np.diff(outlines.rectangles(largest)[0, :3], axis=0).T).min()
        if (shapely.distance(largest, parts) < _PIECE_GAP * width).all():
            return [shape]
    return list(parts)
