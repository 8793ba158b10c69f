"""Projecting the labels of a vector file into each raster's pixels."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import shapely
from rasterio import Affine
from rasterio.crs import CRS

from aerodet.errors import AerodetError
from aerodet.formats import outlines, problems
from aerodet.formats.choices import current_options
from aerodet.formats.features import Shapes, projected
from aerodet.formats.headings import HeadingAttribute
from aerodet.formats.layers import Labels, read_labels
from aerodet.formats.points import boxes_around, point_size
from aerodet.formats.records import LabelledImage, labelled
from aerodet.geometry.boxes import Floats, Indices
from aerodet.geometry.fronts import facing, front_angles
from aerodet.scenes.georeference import Georeference
from aerodet.scenes.neighbours import group_scenes
from aerodet.scenes.raster import Raster
from aerodet.scenes.scene import Header

# Boxes count as drawn horizontal if this fraction of them is horizontal in some CRS.
_NEARLY_ALL = 0.9
# So do this many at one angle that grid convergence can explain, within half a degree.
_MANY, _CONVERGENCE = 5, np.radians(4)
_PIXELS = CRS.from_wkt('LOCAL_CS["pixels",UNIT["metre",1]]')


class _Grid(NamedTuple):
    georeference: Georeference
    width: int
    height: int


def lay_over(file: Path, rasters: Mapping[str, Path]) -> list[LabelledImage]:
    """Return the georeferenced rasters, each with the labels that lie on it."""
    labels = read_labels(file)
    if (points := shapely.get_dimensions(labels.shapes) == 0).any():
        with problems.at(labels.rows[points.argmax()].location):
            point_size()
    images, seen = [], np.zeros(len(labels.rows), bool)
    trees: dict[CRS, shapely.STRtree] = {}
    grids, attribute = _grids(rasters, labels, file), HeadingAttribute(file)
    scene_of = _scenes({name: rasters[name] for name in grids}, labels)
    for name, grid in grids.items():
        crs = grid.georeference.crs
        if crs not in trees:
            trees[crs] = shapely.STRtree(
                projected(labels.shapes, labels.crs, crs) if crs is not _PIXELS else labels.shapes
            )
        near, pixels = _on_grid(trees[crs], grid)
        if scene_of:
            scene = scene_of[name]
            in_scene = np.array(
                [scene_of.get(labels.images[n], scene) == scene for n in near], bool
            )
            near, pixels = near[in_scene], pixels[in_scene]
        shapes = _corners(labels.shapes[near], pixels, grid)
        # A map of the world holds every label, each in less than a pixel.
        if shapes and len(grids) > 1 and not any(map(_fills_a_pixel, shapes)):
            problems.warning(f"{rasters[name]}: its pixels are larger than the labels. Left out.")
            continue
        rows = [labels.rows[n]._replace(corners=s) for n, s in zip(near, shapes, strict=True)]
        squaring = grid.georeference.squaring(grid.width, grid.height)
        image = labelled(name, rasters[name], file, rows, squaring=squaring)
        if labels.headings:
            headings = np.array(
                [labels.headings.get(location, np.nan) for location in image.locations]
            )
            objects = attribute.apply(image.objects, headings, grid.georeference)
            image = replace(image, objects=objects)
        images.append(image)
        seen[near] = True
    attribute.check()
    if labels.rows and not seen.any():
        question = (
            f"Are its coordinates really in {labels.crs.to_string():.200}?"
            if labels.crs
            else "It names no coordinate system. Save it with one; a Shapefile needs its .prj file."
        )
        raise AerodetError(
            f"{file}: none of its labels lies on the rasters, such as {rasters[min(grids)]}. "
            + (_advice(labels) if any(labels.images) else question)
        )
    if not seen.all():
        problems.note(
            f"{file}: {(~seen).sum()} of {len(seen)} labels lie off these rasters and are left "
            f"out, such as {labels.rows[seen.argmin()].location.removeprefix(f'{file}, ')}."
        )
    return images


def _advice(labels: Labels) -> str:
    """A map names the rasters that it was predicted on, and is often saved elsewhere."""
    named = next((f", '{name:.200}'" for name in labels.images if name), "")
    return f"To check it or train on it as labels, put it in the folder of its raster{named}."


def _scenes(rasters: Mapping[str, Path], labels: Labels) -> dict[str, int]:
    """Number the scenes, by raster id, if the labels name their rasters as our maps do.

    A detection on one date is not a label for the same ground on another date.
    """
    stems = Counter(PurePosixPath(name).name for name in rasters)
    ids = {
        PurePosixPath(name).name: name for name in rasters if stems[PurePosixPath(name).name] == 1
    }
    named = {n: n if n in rasters else ids.get(PurePosixPath(n).name) for n in set(labels.images)}
    if len(rasters) < 2 or not any(named.values()):
        return {}
    scenes = group_scenes({name: Header.read(path) for name, path in rasters.items()})
    numbers = {name: number for number, scene in enumerate(scenes) for name in scene.members}
    return numbers | {written: numbers[name] for written, name in named.items() if name}


def _fills_a_pixel(shape: list[float]) -> bool:
    return (max(shape[::2]) - min(shape[::2])) * (max(shape[1::2]) - min(shape[1::2])) >= 1


def _grids(rasters: Mapping[str, Path], labels: Labels, file: Path) -> dict[str, _Grid]:
    """Return each raster's georeference and size, and skip any that has no georeference."""
    grids, faults = {}, []
    for name, path in rasters.items():
        try:
            with Raster(path) as raster:
                georeference = raster.georeference or (
                    _in_pixels(labels.shapes, raster) if len(rasters) == 1 else None
                )
                if georeference is None:
                    raise AerodetError(f"{path}: has no georeference, which {file.name} needs.")
                grids[name] = _Grid(georeference, raster.width, raster.height)
        except AerodetError as error:
            faults.append(error)
    if not grids:
        raise (
            faults[0]
            if faults
            else AerodetError(f"{file}: no raster is beside it or in images/. {_advice(labels)}")
        )
    for fault in faults:
        problems.warning(f"{fault} It is left out.")
    return grids


def _in_pixels(shapes: Shapes, raster: Raster) -> Georeference | None:
    """Return a georeference for labels in a plain image's pixels, which QGIS draws at y < 0."""
    points = shapely.get_coordinates(shapes)
    if not len(points):
        return Georeference(_PIXELS, Affine.identity())
    sign = -1 if np.median(points[:, 1]) < 0 else 1
    inside = (points * (1, sign) >= 0) & (points * (1, sign) <= (raster.width, raster.height))
    # Longitudes and latitudes can be within an image's size too, but lie close together.
    if inside.all(1).mean() >= 0.5 and np.ptp(points, axis=0).max() >= 2:
        return Georeference(_PIXELS, Affine.scale(1, sign))
    return None


def _on_grid(tree: shapely.STRtree, grid: _Grid) -> tuple[Indices, Shapes]:
    """Return the indices of the shapes that lie on a raster, and those shapes in its pixels."""
    georeference = grid.georeference
    frame = shapely.box(0, 0, grid.width, grid.height).segmentize(max(grid[1:]) / 8)
    footprint = shapely.transform(frame, georeference.to_map)
    # Longitudes that are 360° apart are the same.
    shifts = np.array([[0, 0], [360, 0], [-360, 0]])[: 3 if georeference.crs.is_geographic else 1]
    footprints = [shapely.transform(footprint, shift.__add__) for shift in shifts]
    near = np.unique(tree.query(footprints, "intersects")[1])
    return near, shapely.transform(tree.geometries[near], georeference.to_pixels)


def _corners(written: Shapes, pixels: Shapes, grid: _Grid) -> list[list[float]]:
    """Return x1 y1 x2 y2 ... of each shape, given as its file has it and in pixels."""
    counts, points = shapely.get_num_coordinates(pixels), shapely.get_coordinates(pixels)
    boxes = (counts == 5).repeat(counts)
    if boxes.any():
        drawn = shapely.get_coordinates(written[counts == 5]).reshape(-1, 5, 2)[:, :4]
        corners = _straighten(points[boxes].reshape(-1, 5, 2)[:, :4], drawn, grid.georeference)
        points[boxes] = corners[:, [0, 1, 2, 3, 0]].reshape(-1, 2)
    flat, ends = points.ravel().tolist(), (2 * counts.cumsum()).tolist()
    shapes = [flat[end - 2 * count : end] for count, end in zip(counts.tolist(), ends, strict=True)]
    if (single := np.flatnonzero(counts == 1)).size:
        around = boxes_around(shapely.get_coordinates(pixels[single]), grid.georeference)
        for row, box in zip(single, around, strict=True):
            shapes[row] = box
    return shapes


def _straighten(corners: Floats, drawn: Floats, georeference: Georeference) -> Floats:
    """Straighten boxes that were drawn horizontal in a CRS whose north is not the raster's."""
    pixel = georeference.to_map(np.array([[[0, 0], [1, 0], [1, 1], [0, 1.0]]]))
    if not outlines.are_upright(pixel).all():
        return corners  # the raster itself is rotated
    sides = (np.roll(corners, -1, 1) - corners) @ [1, 1j]
    angles = (np.angle(sides) + np.pi / 4) % (np.pi / 2) - np.pi / 4
    slanted = (np.abs(angles) > 1e-6).any(1)
    if not slanted.any():
        return corners
    usual = np.median(angles)
    horizontal = (np.abs(angles - usual) < np.radians(0.5)).all(1)
    horizontal &= len(corners) >= _MANY and abs(usual) < _CONVERGENCE
    for points in corners, drawn, georeference.to_lonlat(corners):
        with np.errstate(invalid="ignore"):  # a corner may lie beyond the Earth's edge
            horizontal |= outlines.are_upright(points)
    # A box that is horizontal already keeps the order of its corners.
    to_straighten = horizontal & slanted & (horizontal.mean() >= _NEARLY_ALL)
    straight = outlines.straightened(corners)
    if current_options().heading:
        straight = facing(straight, front_angles(corners))
    return np.where(to_straighten[:, None, None], straight, corners)
