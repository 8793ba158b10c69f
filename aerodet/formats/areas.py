"""Polygons on the ground, in any CRS: the file that `--area` names, or a map's footprint."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import shapely

from aerodet.errors import AerodetError
from aerodet.formats.features import SUFFIXES, Features, is_vector_file, projected, read_layers
from aerodet.formats.layers import area_likeness
from aerodet.scenes.raster import ArrayRaster, Raster


class Area:
    """The union of all the polygons in a GeoJSON file, GeoPackage or Shapefile."""

    def __init__(self, path: Path, layers: Sequence[Features] = ()) -> None:
        """Read a file, unless `layers` has its polygons already."""
        self.path, self._layers = path, layers or _read(path)

    def on(self, raster: Raster | ArrayRaster) -> shapely.Geometry:
        """Return the part that lies on a raster, in its pixels. It may be empty."""
        if (georeference := raster.georeference) is None:
            raise AerodetError(f"{raster.path}: has no georeference, which {self.path} needs.")
        parts = [
            shapely.make_valid(shapely.transform(shape, georeference.to_pixels))
            for layer in self._layers
            for shape in projected(layer.shapes, layer.crs, georeference.crs)
            if shape is not None
        ]
        frame = shapely.box(0, 0, raster.width, raster.height)
        return shapely.union_all(parts).intersection(frame).buffer(0)


def _read(path: Path) -> list[Features]:
    if not is_vector_file(path):
        raise AerodetError(f"{path}: an area must be a {', '.join(SUFFIXES)} file.")
    layers = read_layers(path, ())
    # One GeoPackage often holds both the labels and the area.
    used = [layer for name, layer in layers.items() if area_likeness(name)]
    used = used or list(layers.values())
    if not any((shapely.area(layer.shapes) > 0).any() for layer in used):
        raise AerodetError(f"{path}: holds no polygon, so it marks no area.")
    return used


def known_part(
    image: Path, area: Area | None, footprint: Area | None = None
) -> shapely.Geometry | None:
    """Return the pixels of an image within an area and a map's footprint, or None for all of it."""
    parts = []
    if area:
        with Raster(image) as raster:
            parts.append(area.on(raster))
    if footprint:
        # An image that is missing or has no georeference has no boxes on the map either.
        with suppress(AerodetError), Raster(image) as raster:
            part, frame = footprint.on(raster), shapely.box(0, 0, raster.width, raster.height)
            # Projecting to degrees and back moves an outline by a fraction of a pixel.
            if not frame.difference(part).buffer(-0.5).is_empty or part.is_empty:
                parts.append(part)
    return shapely.intersection_all(parts) if parts else None
