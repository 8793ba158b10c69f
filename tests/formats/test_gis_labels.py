"""Labels as people draw and correct them in a GIS."""

import sqlite3
import struct
from contextlib import closing

import numpy as np
import pyogrio.raw
import pyproj
import pytest
import rasterio
import rasterio.shutil
import shapely
from shapely import affinity

from aerodet.data.layouts import find_splits, scoring_split
from aerodet.errors import AerodetError
from aerodet.evaluation.file_scoring import score_files
from aerodet.formats.choices import LabelOptions
from aerodet.formats.detections import write_detections
from aerodet.formats.outlines import are_upright
from aerodet.formats.records import collect_images
from aerodet.geometry.objects import Objects
from aerodet.scenes.raster import Raster
from tests.formats.test_vector import SHIP, SHIP_IN_PIXELS, geojson
from tests.miniatures import QUADS, write, write_geotiff, write_image, write_split

FAR = rasterio.Affine(0.5, 0, 6e5, 0, -0.5, 4e6)
EVERYWHERE = shapely.box(4e5, 3.9e6, 7e5, 4.1e6)


def labels(path, **options):
    return scoring_split(path, options=LabelOptions(**options)).labels


def add_layer(path, shapes, crs="EPSG:32633", layer=None, append=False, **columns):
    values = [np.array(column, object) for column in columns.values()]
    options = {"layer": layer, "crs": crs, "geometry_type": "Unknown", "append": append}
    pyogrio.raw.write(path, shapely.to_wkb(shapes), values, list(columns), **options)


def reprojected(shape, source, target):
    transformer = pyproj.Transformer.from_crs(source, target, always_xy=True)
    return shapely.transform(shape, lambda p: np.column_stack(transformer.transform(*p.T)))


def write_found(path, rasters):
    places = {}
    for name, file in rasters.items():
        with Raster(file) as raster:
            places[name] = raster.georeference
    found = [(name, Objects.from_corners(QUADS, "ship", 0.9)) for name in rasters]
    write_detections(path, found, ["ship"], georeferences=places)
    return path


@pytest.mark.parametrize(
    ("crs", "grid", "sides"),
    [
        ("EPSG:32633", rasterio.Affine(0.5, 0, 5e5, 0, -0.5, 4e6), (20, 20)),
        ("EPSG:2263", rasterio.Affine(1, 0, 1e6, 0, -1, 2e5), (32.81, 32.81)),  # in feet
        ("EPSG:4326", rasterio.Affine(1e-5, 0, 10, 0, -1e-5, 60), (17.92, 8.98)),
    ],
)
def test_points_get_their_size_on_the_ground(tmp_path, crs, grid, sides):
    write_geotiff(tmp_path / "a.tif", crs, grid)
    centres = shapely.MultiPoint([grid @ (100, 50), grid @ (30, 30)])
    add_layer(tmp_path / "seals.gpkg", [centres], crs)
    corners = labels(tmp_path, point_size=10)["a"].corners
    np.testing.assert_allclose(corners.mean(1), [[100, 50], [30, 30]])
    np.testing.assert_allclose(corners[:, 2] - corners[:, 0], [sides] * 2, atol=0.02)


@pytest.mark.parametrize("sign", [1, -1])
def test_points_on_a_plain_image_are_in_pixels(tmp_path, sign):
    write_image(tmp_path / "a.png")
    points = ((shapely.Point(x, sign * 50), {}) for x in (20, 90))
    write(tmp_path / "x.geojson", geojson(*points, epsg=None))
    assert labels(tmp_path, point_size=6)["a"].boxes.tolist() == [
        [20, 50, 6, 6, 0],
        [90, 50, 6, 6, 0],
    ]


def test_layer_and_class_field(tmp_path):
    write_geotiff(tmp_path / "a.tif")
    add_layer(file := tmp_path / "x.gpkg", [SHIP], layer="ships", Art=["yacht"], label=["no"])
    add_layer(file, [EVERYWHERE], layer="study_area")
    assert labels(tmp_path, class_field="art")["a"].classes.tolist() == ["yacht"]
    add_layer(file, [SHIP.centroid] * 2, layer="buoys")
    assert len(labels(tmp_path, layer="Buoys", point_size=1)["a"]) == 2
    with pytest.raises(AerodetError, match=r"no layer 'cars'. Its layers are: .*ships"):
        labels(tmp_path, layer="cars")
    with pytest.raises(AerodetError, match="--class-field 'kind'"):
        labels(tmp_path, layer="ships", class_field="kind")


def test_a_circle_drawn_as_a_curve(tmp_path):
    write_geotiff(tmp_path / "a.tif")
    ring = [500045, 3999975, 500055, 3999975, 500045, 3999975]
    curve = np.array([struct.pack("<BIIBII6d", 1, 10, 1, 1, 8, 3, *ring)], object)
    pyogrio.raw.write(tmp_path / "x.gpkg", curve, [], [], crs="EPSG:32633", geometry_type="Unknown")
    corners = labels(tmp_path)["a"].corners
    np.testing.assert_allclose(corners[0], [[90, 40], [110, 40], [110, 60], [90, 60]], atol=0.02)


@pytest.mark.parametrize("suffix", [".gpkg", ".shp", ".geojson"])
def test_a_corrected_map_is_labels(tmp_path, suffix):
    file = write_found(tmp_path / f"found{suffix}", {"a": write_geotiff(tmp_path / "a.tif")})
    info = pyogrio.read_info(file)
    added = reprojected(SHIP, "EPSG:32633", info["crs"])
    add_layer(file, [added, None], info["crs"], info["layer_name"], append=True)
    if suffix == ".gpkg":
        with closing(sqlite3.connect(file)) as database:
            database.executescript(
                "CREATE TABLE layer_styles (id INTEGER PRIMARY KEY, styleQML TEXT);"
                "INSERT INTO gpkg_contents (table_name, data_type) "
                "VALUES ('layer_styles', 'attributes')"
            )
    write(tmp_path / "labelled_area.geojson", geojson((EVERYWHERE, {})))
    objects = labels(tmp_path)["a"]
    assert objects.classes.tolist() == ["ship"] * 3
    expected = [[30, 20, 40, 20, 0], [79, 62, 40, 10, 36.87], *SHIP_IN_PIXELS]
    np.testing.assert_allclose(objects.boxes, expected, atol=0.05)


def test_a_map_of_two_dates_keeps_them_apart(tmp_path):
    rasters = {name: write_geotiff(tmp_path / f"{name}.tif") for name in ("may", "june")}
    for path in rasters.values():
        with rasterio.open(path, "r+") as file:
            file.write(
                np.random.default_rng(len(path.name)).integers(1, 255, (3, 100, 200), "uint8")
            )
    write_found(tmp_path / "found.gpkg", rasters)
    assert {name: len(found) for name, found in labels(tmp_path).items()} == {"may": 2, "june": 2}


@pytest.mark.parametrize(("drawn_in", "saved_in"), [(4326, 4326), (3857, 32633), (3035, 3035)])
def test_grid_convergence_turns_no_box(tmp_path, drawn_in, saved_in):
    grid = rasterio.Affine(0.5, 0, 660000, 0, -0.5, 6650000)
    write_geotiff(tmp_path / "a.tif", transform=grid)
    centre = reprojected(shapely.Point(grid @ (100, 50)), 32633, drawn_in)
    box = centre.buffer(1e-4 if drawn_in == 4326 else 5).envelope
    for turn in 0, 20:
        shape = reprojected(affinity.rotate(box, turn), drawn_in, saved_in)
        write(tmp_path / "x.geojson", geojson((shape, {}), epsg=saved_in))
        corners = labels(tmp_path)["a"].corners
        assert are_upright(corners).tolist() == [turn == 0]
        area = reprojected(box, drawn_in, 32633).area / 0.25
        assert shapely.area(shapely.polygons(corners[0])) == pytest.approx(area, rel=0.01)


@pytest.mark.parametrize("name", ["labelled_area", "AOI", "zones", "plots", "area north", "done"])
def test_an_area_is_not_labels(tmp_path, name):
    write_geotiff(tmp_path / "a.tif")
    write(tmp_path / "ships.json", geojson((SHIP, {})))
    area = write(tmp_path / f"{name}.geojson", geojson((EVERYWHERE, {})))
    found = labels(tmp_path, area=area if name == "done" else None)
    np.testing.assert_allclose(found["a"].boxes, SHIP_IN_PIXELS)


def test_rasters_without_labels_are_background_only_in_the_area(tmp_path):
    write_geotiff(tmp_path / "a.tif")
    write_geotiff(tmp_path / "b.tif", transform=FAR)
    write(tmp_path / "ships.geojson", geojson((SHIP, {})))
    for shape, kept in (SHIP, ["a"]), (EVERYWHERE, ["a", "b"]):
        area = write(tmp_path / "area.geojson", geojson((shape, {})))
        assert (list(labels(tmp_path)), list(labels(tmp_path, area=area))) == (["a"], kept)


def test_one_file_for_a_train_and_a_val_raster(tmp_path, caplog):
    write_geotiff(tmp_path / "train/a.tif")
    write_geotiff(tmp_path / "val/b.tif", transform=FAR)
    text = geojson((SHIP, {}), (affinity.translate(SHIP, 1e5), {}))
    for files in ["ships.geojson"], ["train/ships.geojson", "val/ships.geojson"]:
        for file in files:
            write(tmp_path / file, text)
        splits = {name: source.read().labels for name, source in find_splits(tmp_path).items()}
        assert (list(splits), len(splits["train"]["a"]), len(splits["val"]["b"])) == (
            ["train", "val"],
            1,
            1,
        )
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(("gap", "count"), [(1, 1), (5, 2), (30, 2)])
def test_parts_of_a_multipolygon(tmp_path, gap, count):
    write_geotiff(tmp_path / "a.tif")
    shape = shapely.MultiPolygon([SHIP, affinity.translate(SHIP, -20 - gap)])
    write(tmp_path / "x.geojson", geojson((shape, {})))
    assert len(labels(tmp_path)["a"]) == count


def test_files_without_a_coordinate_system_are_in_the_rasters(tmp_path):
    write_geotiff(tmp_path / "a.tif")
    add_layer(shapefile := tmp_path / "x.shp", [SHIP], name=["ship"])
    (tmp_path / "x.prj").unlink()
    for file in shapefile, write(tmp_path / "y.geojson", geojson((SHIP, {}), epsg=None)):
        np.testing.assert_allclose(labels(file)["a"].boxes, SHIP_IN_PIXELS)


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:32660"])
def test_our_boxes_that_are_cut_at_the_antimeridian(tmp_path, crs):
    step, meridian = (
        1e-5 if crs == "EPSG:4326" else 1,
        reprojected(shapely.Point(180, 5), 4326, crs),
    )
    grid = rasterio.Affine(step, 0, meridian.x - 30 * step, 0, -step, meridian.y)
    file = write_found(tmp_path / "x.geojson", {"a": write_geotiff(tmp_path / "a.tif", crs, grid)})
    assert "MultiPolygon" in file.read_text()
    expected = [[30, 20, 40, 20, 0], [79, 62, 40, 10, 36.87]]
    np.testing.assert_allclose(labels(tmp_path)["a"].boxes, expected, atol=0.01)


def test_a_vrt_and_its_source_are_used_once(tmp_path):
    source, vrt = write_geotiff(tmp_path / "a.tif"), tmp_path / "b.vrt"
    rasterio.shutil.copy(source, vrt, driver="VRT")
    write(tmp_path / "x.geojson", geojson((SHIP, {})))
    assert list(labels(tmp_path)) == list(collect_images([tmp_path])) == ["b"]
    write(vrt, vrt.read_text().replace('rasterXSize="200"', 'rasterXSize="120"'))
    assert list(labels(tmp_path)) == list(collect_images([tmp_path])) == ["a"]


@pytest.mark.parametrize("out", ["f.gpkg", "f.geojson", "f.shp", "f.csv", "f.json", "f"])
@pytest.mark.parametrize("name", ["images/s", "val/images/s", "s"])
def test_detections_are_scored_whichever_folder_was_predicted(tmp_path, out, name):
    folder = write_split(tmp_path / "val", {"s": ["ship", "ship"]})
    (folder / "images/s.png").unlink()
    found = write_found(tmp_path / out, {name: write_geotiff(folder / "images/s.tif")})
    assert score_files(folder, found).mean("ap") == pytest.approx(1)
