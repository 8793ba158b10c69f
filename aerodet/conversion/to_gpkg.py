"""Writing labels as a GeoPackage: `labels.gpkg` and `images/` for each split, or the file alone.

The layer `labels` has the polygons, in the first raster's coordinate system. The table
`background` lists the rasters without objects, which would otherwise count as unlabelled.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from aerodet.conversion.dataset import Dataset, Item
from aerodet.errors import AerodetError
from aerodet.formats.features import Shapes, projected
from aerodet.formats.maps import front_headings, write_layer
from aerodet.formats.vector import BACKGROUND
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import overlapping_pairs
from aerodet.scenes.neighbours import group_scenes

# Two rasters' labels of one object overlap by more than this IoU.
_SAME_OBJECT = 0.7


def write(data: Dataset) -> None:
    for split, items in data.splits.items():
        for item in items:
            data.add_image(item, data.folder_of(split) / "images")
        write_file(data.folder_of(split) / "labels.gpkg", items, data.predicted)


def write_file(path: Path, items: Sequence[Item], predicted: bool) -> None:
    background = np.array([item.name for item in items if not len(item.objects)], object)
    items = items if predicted else _each_object_once(items)
    parts, crs = _on_map(items)
    objects = Objects.concatenate(item.objects for item in items)
    columns = {
        "class": objects.classes.astype(object),
        "difficult": objects.difficult.astype(np.int32),
        "image": np.array([item.name for item in items], object).repeat(list(map(len, parts))),
    } | ({"score": objects.scores.round(6)} if predicted or objects.model_made.any() else {})
    if objects.has_front.any():
        pairs = ((item.objects, item.header.georeference) for item in items)
        columns["heading"] = np.concatenate([front_headings(o, at) for o, at in pairs if at])
    write_layer(path, "labels", np.concatenate(parts), crs, columns)
    if len(background):
        write_layer(path, BACKGROUND, None, None, {"image": background})


def _on_map(items: Sequence[Item]) -> tuple[list[Shapes], CRS | None]:
    """Return each raster's boxes as polygons in the first raster's CRS, and that CRS."""
    parts, crs = [], None
    for item in items:
        header, corners = item.header, item.objects.corners
        georeference = header.georeference
        assert georeference is not None
        crs = crs or georeference.crs
        # The rings are not reoriented, so that each box keeps its first side.
        parts.append(
            projected(shapely.polygons(georeference.to_map(corners)), georeference.crs, crs)
        )
        if shapely.is_missing(parts[-1]).any():
            raise AerodetError(
                f"{header.path}: cannot be projected to the CRS of {items[0].header.path}. "
                "Choose a format in pixels, such as dota."
            )
    return parts, crs


def _each_object_once(items: Sequence[Item]) -> list[Item]:
    """Where the rasters of a mosaic overlap, keep only the first one's label of an object."""
    result = list(items)
    for scene in group_scenes({number: item.header for number, item in enumerate(items)}):
        if len(scene.members) > 1:
            parts = {number: items[number].objects for number in scene.members}
            corners = np.concatenate([scene.from_raster(p.corners, n) for n, p in parts.items()])
            classes = np.concatenate([part.classes for part in parts.values()])
            counts = list(map(len, parts.values()))
            owners = np.repeat(list(parts), counts)
            i, j, iou = overlapping_pairs(corners, corners, (classes, classes))
            kept = np.ones(len(corners), bool)
            kept[j[(owners[i] < owners[j]) & (iou > _SAME_OBJECT)]] = False
            for number, rows in zip(parts, np.split(kept, np.cumsum(counts)[:-1]), strict=True):
                result[number] = items[number]._replace(objects=parts[number][rows])
    return result
