"""GIS labels: polygons in any coordinate system, laid over georeferenced rasters."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from aerodet.errors import AerodetError
from aerodet.formats import problems, values
from aerodet.formats.features import SUFFIXES, Features, projected, read_features
from aerodet.formats.folders import child, folded, images_beside, read_pairs
from aerodet.formats.maps import holds_only_detections
from aerodet.formats.records import LabelledImage, Row, Split, find_images, labelled
from aerodet.formats.sources import ORIENTED, Source
from aerodet.scenes.georeference import Georeference
from aerodet.scenes.raster import Raster, is_image

logger = logging.getLogger(__name__)

_LABEL_FOLDERS = ("labels", "annotations")
_CLASS_ATTRIBUTES = ("class", "class_name", "classname", "label", "category")
# These hold the class only if every feature has a value and the values are few or repeat.
_LIKELY_ATTRIBUTES = ("type", "name", "species", "class_id", "category_id", "type_id")
_FEW = 10


def find(path: Path) -> list[Source]:
    if path.is_file() and path.suffix.lower() in SUFFIXES:
        return [Source(path, ORIENTED, partial(_read_file, path))]
    one_image = path.is_file() and is_image(path)
    folder = path.parent if one_image else path
    files = [
        file
        for labels in (folder, child(folder, *_LABEL_FOLDERS))
        for file in (sorted(labels.glob("[!.]*")) if labels else [])
        if file.suffix.lower() in SUFFIXES
    ]
    if not files:
        return []
    # A map that `predict` wrote into this folder is no label file, unless there is no other.
    files = [file for file in files if not holds_only_detections(file)] or files
    if one_image:
        files = [file for file in files if folded(file.stem) == folded(path.stem)] or files
    images = path if one_image else images_beside(files[0].parent, _LABEL_FOLDERS)
    return [Source(files[0].parent, ORIENTED, partial(_read_folder, files, images))]


def _rasters(path: Path) -> dict[str, Path]:
    return {path.stem: path} if path.is_file() else find_images(path)


def _read_file(file: Path) -> Split:
    """Read a file over the raster of its name, or else over those that it has labels on."""
    rasters = find_images(images_beside(file.parent, _LABEL_FOLDERS), below=False)
    own = {name: path for name, path in rasters.items() if folded(name) == folded(file.stem)}
    return Split(_lay_over(file, own or rasters, sift=not own))


def _read_folder(files: Sequence[Path], images: Path) -> Split:
    """Read one file over all the rasters, or several, each over the raster of its name."""
    rasters = _rasters(images)
    strays = {folded(file.stem) for file in files} - set(map(folded, rasters))
    if len(files) == 1 and strays:
        return Split(_lay_over(files[0], rasters))
    if strays:
        raise AerodetError(
            f"{files[0].parent}: of its {len(files)} vector files, '{min(strays)}' is not named "
            "after a raster. Give the path of the right one, or name each after its raster."
        )
    named = {file.stem: file for file in files}
    if len(named) < len(files):
        raise AerodetError(f"{files[0].parent}: two vector files share a name. Keep one.")
    return read_pairs(rasters, named, lambda n, path, file: _lay_over(file, {n: path})[0], images)


def _lay_over(
    file: Path, rasters: Mapping[str, Path], *, sift: bool = False
) -> list[LabelledImage]:
    """Return the rasters with their labels; with `sift`, only those on which a label shows."""
    features = read_features(file, (*_CLASS_ATTRIBUTES, *_LIKELY_ATTRIBUTES, "difficult"))
    rows = _usable_rows(features, file)
    shapes = features.shapes[list(rows)]
    found, images, seen = list(rows.values()), [], np.zeros(len(rows), bool)
    trees: dict[CRS, shapely.STRtree] = {}
    grids = _grids(rasters, file)
    for name, (place, size) in grids.items():
        crs = place.crs
        if crs not in trees:
            trees[crs] = shapely.STRtree(projected(shapes, features.crs, crs))
        footprint = shapely.transform(shapely.box(0, 0, *size), place.to_map)
        near = np.sort(trees[crs].query(footprint, "intersects"))
        pixels = shapely.transform(trees[crs].geometries[near], place.to_pixels)
        # A map of the world holds every label, each in less than a pixel.
        if not (shapely.area(shapely.envelope(pixels)) >= 1).any() and (
            sift or (len(near) and len(grids) > 1)
        ):
            if not sift:
                problems.warning(
                    f"{rasters[name]}: its pixels are larger than the labels. Left out."
                )
            continue
        here = [
            found[row]._replace(corners=corners)
            for row, corners in zip(near.tolist(), values.outlines(pixels), strict=True)
        ]
        images.append(labelled(name, rasters[name], file, here))
        seen[near] = True
    if found and not seen.any():
        raise AerodetError(
            f"{file}: none of its labels lies on the rasters, such as {rasters[min(grids)]}. "
            f"Are its coordinates really in {features.crs.to_string():.200}?"
        )
    for row in np.flatnonzero(~seen):
        problems.warning(f"{found[row].place}: lies wholly off the raster and is left out.")
    return images


def _usable_rows(features: Features, file: Path) -> dict[int, Row]:
    """Return the polygons that have a class, by their index and as yet without corners."""
    names, rows = _classes(features, file), {}
    for index, flag in enumerate(features.attributes.get("difficult", [0] * len(names))):
        place = f"{file}, feature {index + 1}"
        with problems.skippable(place):
            if features.shapes[index] is None:
                raise AerodetError("expected a closed polygon of numbers, not a point or a line.")
            if not names[index]:
                raise AerodetError("its class is empty.")
            rows[index] = Row(place, (), names[index], values.difficulty(flag))
    return rows


def _grids(
    rasters: Mapping[str, Path], file: Path
) -> dict[str, tuple[Georeference, tuple[int, int]]]:
    """Return each raster's georeference and size, less any that has none."""
    grids, faults = {}, []
    for name, path in rasters.items():
        try:
            with Raster(path) as raster:
                if raster.georeference is None:
                    raise AerodetError(f"{path}: has no georeference to place {file.name} by.")
                grids[name] = raster.georeference, (raster.width, raster.height)
        except AerodetError as error:
            faults.append(error)
    if not grids:
        raise (
            faults[0] if faults else AerodetError(f"{file}: no raster is beside it or in images/.")
        )
    for fault in faults:
        problems.warning(f"{fault} It is left out.")
    return grids


def _classes(features: Features, file: Path) -> list[str]:
    for attribute in (*_CLASS_ATTRIBUTES, *_LIKELY_ATTRIBUTES):
        names = list(map(values.text, features.attributes.get(attribute, [])))
        if any(names) and attribute in _CLASS_ATTRIBUTES:
            return names
        if names and all(names) and len(set(names)) <= max(_FEW, len(names) // 2):
            logger.info("%s: taking the classes from the attribute '%s'.", file, attribute)
            return names
    if len(features.shapes):
        logger.info(
            "%s: has no attribute 'class', so all its labels are of the class 'object'.", file
        )
    return ["object"] * len(features.shapes)
