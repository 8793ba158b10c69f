"""The file behind `--area`: polygons on the ground, in any coordinate system."""

from pathlib import Path

import shapely

from aerodet.errors import AerodetError
from aerodet.formats.features import SUFFIXES, is_vector_file, projected, read_layers
from aerodet.formats.layers import LABEL_NEXT, area_likeness
from aerodet.scenes.raster import ArrayRaster, Raster


class Area:
    """The union of all the polygons in a GeoJSON file, GeoPackage or Shapefile."""

    def __init__(self, path: Path) -> None:
        if not is_vector_file(path):
            raise AerodetError(f"{path}: an area must be a {', '.join(SUFFIXES)} file.")
        layers = read_layers(path, ())
        # One GeoPackage often holds both the labels and the area.
        named = [layer for name, layer in layers.items() if area_likeness(name)]
        named = named or [layer for name, layer in layers.items() if name == LABEL_NEXT]
        self.path, self._layers = path, named or list(layers.values())
        if not any((shapely.area(layer.shapes) > 0).any() for layer in self._layers):
            raise AerodetError(f"{path}: holds no polygon, so it marks no area.")

    def on(self, raster: Raster | ArrayRaster) -> shapely.Geometry:
        """Return the part that lies on a raster, in its pixels. It may be empty."""
        if (place := raster.georeference) is None:
            raise AerodetError(f"{raster.path}: has no georeference to place {self.path} by.")
        parts = [
            shapely.make_valid(shapely.transform(shape, place.to_pixels))
            for layer in self._layers
            for shape in projected(layer.shapes, layer.crs, place.crs)
            if shape is not None
        ]
        frame = shapely.box(0, 0, raster.width, raster.height)
        return shapely.union_all(parts).intersection(frame).buffer(0)
