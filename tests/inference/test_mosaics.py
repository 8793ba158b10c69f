"""Several rasters on one map, and pixels that are not square."""

import numpy as np
import pyogrio.raw
import pytest
import shapely
from rasterio import Affine

from aerodet import api
from aerodet.formats import dota
from aerodet.geometry import Objects
from aerodet.geometry.boxes import envelopes_to_corners
from aerodet.scenes.tiles import tile_grid
from tests.models import Blobs, stand_in
from tests.rasters import at, write_raster

GROUND = np.full((400, 400), 40, np.uint8)
BOXES = [(x, y, x + 40, y + 10) for x in (20, 100, 185, 300) for y in (30, 120, 195, 330)]
for x0, y0, x1, y1 in BOXES:
    GROUND[y0:y1, x0:x1] = 250


def cut(folder, overlap=0, pixels=GROUND):
    return [
        write_raster(folder / f"{n}.tif", pixels[y0:y1, x0:x1], at(x0, y0))
        for n, (x0, y0, x1, y1) in enumerate(tile_grid(400, 400, 200 + overlap // 2, overlap))
    ]


def boxes_on(path):
    west, south, east, north = shapely.bounds(shapely.from_wkb(pyogrio.raw.read(path)[2])).T
    bounds = np.column_stack([*~at() @ (west, north), *~at() @ (east, south)])
    return sorted(map(tuple, bounds.round(3).tolist()))


@pytest.mark.parametrize("overlap", [0, 20, 96])
def test_neighbours_give_each_object_once_and_whole(tmp_path, overlap):
    outcome = api.predict(stand_in(Blobs()), cut(tmp_path, overlap), tmp_path / "found.gpkg")
    assert boxes_on(outcome.path) == BOXES
    assert outcome.counts == {"a": 16}


def test_pixel_outputs_and_mosaic_none_keep_each_rasters_own_objects(tmp_path):
    predictor, paths = stand_in(Blobs()), cut(tmp_path)
    assert api.predict(predictor, paths, tmp_path / "found.json").detections == 25
    assert api.predict(predictor, paths, tmp_path / "found.gpkg", mosaic="none").detections == 25


def test_two_dates_each_keep_their_objects(tmp_path):
    paths = cut(tmp_path / "may", 20) + cut(tmp_path / "june", 20, GROUND - 20)
    outcome = api.predict(stand_in(Blobs()), paths, tmp_path / "found.gpkg")
    assert boxes_on(outcome.path) == sorted(2 * BOXES)


def test_an_area_spans_rasters(tmp_path):
    area = tmp_path / "area.gpkg"
    shape = shapely.to_wkb([shapely.box(*at() @ (150, 100), *at() @ (400, 250))])
    pyogrio.raw.write(area, shape, [], [], geometry_type="Polygon", crs="EPSG:32633")
    outcome = api.predict(stand_in(Blobs()), cut(tmp_path), tmp_path / "found.gpkg", area=area)
    assert boxes_on(outcome.path) == [box for box in BOXES if box[0] > 150 and 100 < box[1] < 250]


def test_a_broken_raster_is_left_out_of_its_mosaic_until_it_is_mended(tmp_path):
    paths, out = cut(tmp_path / "in"), tmp_path / "found.gpkg"
    api.predict(stand_in(Blobs()), paths, out)
    small = {"TILES__SIZE": 128, "TEST__BATCH": 1}
    intact = paths[3].read_bytes()
    paths[3].write_bytes(intact[:9000])
    outcome = api.predict(stand_in(Blobs(), **small), paths, out)
    assert (list(outcome.failures), outcome.path.name) == (["3"], "found_incomplete.gpkg")
    assert {box for box in BOXES if min(box[:2]) < 150} <= set(boxes_on(outcome.path))
    paths[3].write_bytes(intact)
    model = Blobs()
    assert boxes_on(api.predict(stand_in(model, **small), paths, out).path) == BOXES
    assert len(model.seen) == 9  # of 16 tiles


def test_a_raster_in_degrees_is_seen_square_and_reported_in_its_own_pixels(tmp_path):
    transform = Affine(3e-6, 0, 20, 0, -3e-6, 60.083)  # a pixel is half as wide as high
    path = write_raster(tmp_path / "images/a.tif", GROUND.repeat(2, 1), transform, "EPSG:4326")
    stored = np.multiply(BOXES, (2, 1, 2, 1))
    model = Blobs()
    found = stand_in(model).predict(path)
    assert model.seen == [(256, 256)] * 4
    bounds = sorted(shapely.bounds(shapely.polygons(found.corners)).round().tolist())
    np.testing.assert_allclose(bounds, stored, atol=1)
    labels = Objects.from_corners(envelopes_to_corners(stored), "a")
    dota.write_labels(tmp_path / "labelTxt/a.txt", labels)
    assert "100.0" in str(api.evaluate(stand_in(model), tmp_path))
