"""Labelled rasters for the tests of planning."""

import json
from dataclasses import replace

import numpy as np
import rasterio.features
import shapely

from aerodet.geometry import Objects
from tests.miniatures import UTM, write


def lattice(x0, y0, x1, y1, step=40, size=(20, 8), name="ship"):
    """Boxes at random angles on a slightly irregular grid."""
    rng = np.random.default_rng(0)
    x, y = (part.ravel() for part in np.mgrid[x0 + step / 2 : x1 : step, y0 + step / 2 : y1 : step])
    centres = np.column_stack([x, y]) + rng.uniform(-2, 2, (len(x), 2))
    sides, angles = np.tile(size, (len(x), 1)), rng.uniform(-90, 90, len(x))
    return Objects.from_boxes(np.column_stack([centres, sides, angles]), name)


def write_polygons(path, corners, classes=None, scores=None):
    a, _, x, _, e, y = UTM[1][:6]
    features = [
        {
            "type": "Feature",
            "properties": {"class": "area" if classes is None else str(classes[row])}
            | ({} if scores is None else {"score": scores[row] if scores[row] < 1 else None}),
            "geometry": shapely.Polygon(np.asarray(points) * (a, e) + (x, y)).__geo_interface__,
        }
        for row, points in enumerate(corners)
    ]
    crs = {"type": "name", "properties": {"name": UTM[0]}}
    return write(path, json.dumps({"type": "FeatureCollection", "crs": crs, "features": features}))


def write_area(path, x0, y0, x1, y1):
    return write_polygons(path, [[(x0, y0), (x1, y0), (x1, y1), (x0, y1)]])


def write_raster(path, size, painted=None, left=0):
    """Write dark ground with `painted` in white. Without those, the file is sparse and empty."""
    path.parent.mkdir(parents=True, exist_ok=True)
    transform = UTM[1] @ rasterio.Affine.translation(left, 0)
    layout = {"width": size, "height": size, "count": 1, "dtype": "uint8", "tiled": True}
    with rasterio.open(
        path, "w", crs=UTM[0], transform=transform, sparse_ok=True, **layout
    ) as file:
        if painted is not None:
            shapes = [(shape, 250) for shape in shapely.polygons(painted.corners - (left, 0))]
            file.write(rasterio.features.rasterize(shapes, (size, size), 60, dtype="uint8"), 1)


def write_site(folder, size, labels, painted=None):
    write_raster(folder / "ortho.tif", size, painted)
    write_polygons(folder / "labels.geojson", labels.corners, labels.classes, labels.scores)
    return folder


def by_model(labels, rows=True):
    """Give labels the confidence that those of a corrected map have."""
    return replace(labels, scores=np.where(rows, 0.8, labels.scores))
