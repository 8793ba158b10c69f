"""Densities are over the ground that was predicted. The cases are worked by hand."""

import numpy as np
import pytest
import shapely
from pytest import approx
from rasterio import Affine

from aerodet import api
from aerodet.counting import count
from aerodet.formats.maps import holds_only_detections
from tests.models import Blobs, stand_in
from tests.rasters import UTM, at, write_raster
from tests.test_counting import write_shapes

GROUND = np.full((200, 200), 40, np.uint8)
GROUND[20:30, 20:40] = GROUND[60:70, 20:40] = 250
HECTARES = abs(at().determinant) * GROUND.size / 10_000 / 0.9996**2


def on_map(x0, y0, x1, y1):
    return shapely.box(*at() @ (x0, y0), *at() @ (x1, y1))


def rows(found, crs=UTM):
    shapes = [on_map(-100, -100, 300, 300), on_map(10, 10, 50, 50), on_map(400, 0, 500, 99)]
    zones = write_shapes(found.with_name("zones.gpkg"), shapes, crs, UTM)
    return list(count(found, zones).rows())


@pytest.mark.parametrize(("name", "crs"), [("f.gpkg", "EPSG:4326"), ("f.geojson", "EPSG:3857")])
def test_zones_that_reach_beyond_the_imagery(tmp_path, name, crs):
    paths = [write_raster(tmp_path / f"{x}.tif", GROUND[:, x : x + 100], at(x)) for x in (0, 100)]
    around, inside, beside = rows(api.predict(stand_in(Blobs()), paths, tmp_path / name).path, crs)
    assert (around["area_ha"], around["covered_ha"]) == approx((4 * HECTARES, HECTARES), rel=1e-3)
    assert around["per_ha"] == approx(2 / HECTARES, rel=1e-3)
    assert inside["covered_ha"] == inside["area_ha"]
    assert (beside["count"], beside["covered_ha"], beside["per_ha"]) == (0, 0, None)


@pytest.mark.parametrize(("fill", "options"), [(0, {}), (255, {}), (7, {"nodata": 7})])
def test_a_collar_is_not_covered(tmp_path, fill, options):
    y, x = np.mgrid[:200, :200]
    pixels = np.where(x + y >= 300, fill, GROUND).astype(np.uint8)
    path = write_raster(tmp_path / "a.tif", pixels, **options)
    found = api.predict(stand_in(Blobs()), [path], tmp_path / "f.gpkg").path
    assert rows(found)[0]["covered_ha"] == approx(HECTARES * 7 / 8, rel=0.005)


def test_only_the_area_is_covered(tmp_path):
    predictor, path = stand_in(Blobs()), write_raster(tmp_path / "a.tif", GROUND)
    area = write_shapes(tmp_path / "area.gpkg", [on_map(-50, -50, 100, 50)])
    for found in (
        api.predict(predictor, [path], tmp_path / "f.gpkg", area=area).path,
        predictor.predict(path, area=area).save(tmp_path / "f.geojson"),
    ):
        assert rows(found)[0]["per_ha"] == approx(8 / HECTARES, rel=1e-3)


@pytest.mark.parametrize("name", ["f.gpkg", "f.geojson"])
def test_a_map_without_objects_has_a_footprint(tmp_path, name):
    path = write_raster(tmp_path / "a.tif", np.full_like(GROUND, 40))
    found = api.predict(stand_in(Blobs()), [path], tmp_path / name).path
    assert [row["per_ha"] for row in rows(found)] == [0, 0, None]
    assert holds_only_detections(found)


def test_the_footprint_is_stored_after_many_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("aerodet.formats.maps._ROWS_PER_WRITE", 1)
    paths = [write_raster(tmp_path / f"{x}.tif", GROUND, at(x)) for x in (0, 900)]
    found = api.predict(stand_in(Blobs()), paths, tmp_path / "f.gpkg").path
    assert rows(found)[0]["covered_ha"] == approx(HECTARES, rel=1e-3)


def test_imagery_across_the_antimeridian(tmp_path):
    degrees = Affine(1e-5, 0, 179.999, 0, -1e-5, 0.002)
    path = write_raster(tmp_path / "a.tif", GROUND, degrees, "EPSG:4326")
    found = api.predict(stand_in(Blobs()), [path], tmp_path / "f.gpkg").path
    zones = write_shapes(tmp_path / "z.gpkg", [shapely.box(-180, 0, -179.998, 0.002)], "EPSG:4326")
    counts = count(found, zones)
    assert counts.covered == approx(counts.hectares / 2, rel=1e-4)
    assert "covered_ha" in str(counts)
