import json
import sqlite3
from contextlib import closing

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import rasterio.features
import rasterio.warp
import shapely

from aerodet.data.layouts import read_labels, scoring_split, training_splits
from aerodet.errors import AerodetError
from aerodet.formats.detections import check_destination
from aerodet.formats.features import read_layers
from tests.miniatures import write, write_geotiff, write_image

SHIP = shapely.box(500040, 3999970, 500060, 3999980)
SHIP_IN_PIXELS = [[100, 50, 40, 20, 0]]


def geojson(*features, epsg=32633):
    """Return a collection of (shape, properties); without `epsg`, in longitude and latitude."""
    crs = {"crs": {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{epsg}"}}}
    items = [
        {"type": "Feature", "geometry": shape.__geo_interface__, "properties": properties}
        for shape, properties in features
    ]
    return json.dumps({"type": "FeatureCollection", "features": items} | (crs if epsg else {}))


def write_layer(path, crs="EPSG:32633", **options):
    shape = shapely.geometry.shape(rasterio.warp.transform_geom("EPSG:32633", crs, SHIP))
    columns = [np.array(["storage tank é"], object), np.array([1])]
    options |= {"crs": crs, "geometry_type": "Polygon"}
    pyogrio.raw.write(path, shapely.to_wkb([shape]), columns, ["CLASS", "difficult"], **options)


def around(x, y):
    return shapely.box(x - 1e-4, y - 1e-4, x + 1e-4, y + 1e-4)


def test_longitude_and_latitude_land_on_the_right_pixel(tmp_path, caplog):
    caplog.set_level("INFO")
    write_geotiff(tmp_path / "scene.tif")
    shapes = around(15.00055578, 36.14449270), around(15.1, 36.1), around(15, 136)
    write(tmp_path / "labels.geojson", geojson(*((shape, {}) for shape in shapes), epsg=None))
    train, val = training_splits(tmp_path)
    np.testing.assert_allclose(train.labels["scene"].boxes[:, :2], [[100, 50]], atol=0.01)
    assert (train.classes, val) == (("object",), None)
    assert "2 of 3 labels lie off these rasters and are left out, such as feature 2" in caplog.text


def test_a_rotated_raster(tmp_path):
    write_geotiff(tmp_path / "a.tif", transform=rasterio.Affine(0.4, 0.3, 5e5, 0.3, -0.4, 4e6))
    ring = [(500044, 4000008), (500060, 4000020), (500066, 4000012), (500050, 4000000)]
    write(tmp_path / "x.geojson", geojson((shapely.Polygon(ring), {"type": "ship"})))
    objects = read_labels(tmp_path / "a.tif")["a"]
    np.testing.assert_allclose(objects.boxes, SHIP_IN_PIXELS, atol=1e-6)
    assert objects.classes.tolist() == ["ship"]


@pytest.mark.parametrize("suffix", [".gpkg", ".shp", ".geojson"])
@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857"])
def test_files_that_gdal_wrote(tmp_path, suffix, crs):
    write_geotiff(tmp_path / "images" / "a.tif")
    write_layer(tmp_path / f"labels{suffix}", crs)
    objects = scoring_split(tmp_path).labels["a"]
    np.testing.assert_allclose(objects.boxes, SHIP_IN_PIXELS, atol=0.05)
    assert (objects.classes.tolist(), objects.difficult.tolist()) == (["storage tank é"], [1])


def test_one_file_for_all_rasters_or_one_for_each(tmp_path):
    write_geotiff(tmp_path / "a.tif")
    write_geotiff(tmp_path / "b.tif", transform=rasterio.Affine(0.5, 0, 6e5, 0, -0.5, 4e6))
    file = write(tmp_path / "all.geojson", geojson((SHIP, {})))
    assert {k: len(v) for k, v in read_labels(tmp_path).items()} == {"a": 1}
    assert list(read_labels(file)) == ["a"]
    write(tmp_path / "b.geojson", geojson())
    with pytest.raises(AerodetError, match="'all' is not named after a raster"):
        read_labels(tmp_path)
    file.rename(tmp_path / "a.geojson")
    assert {k: len(v) for k, v in read_labels(tmp_path).items()} == {"a": 1, "b": 0}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("x.geojson", geojson((around(3, 4), {}), epsg=None), "none of its .*EPSG:4326"),
        ("x.geojson", geojson((SHIP.centroid, {})), "feature 1: is a point.*--point-size"),
        ("x.geojson", geojson((SHIP.exterior, {})), "feature 1: expected a closed polygon"),
        (
            "x.geojson",
            geojson((SHIP, {"class": "a"}), (SHIP, {}), (SHIP, {"class": "b"})),
            "feature 2: its class is empty",
        ),
        ("x.geojson", "[1]", "expected a GeoJSON FeatureCollection"),
        ("x.gpkg", "<OGRVRTDataSource/>", "not that of a .gpkg file"),
    ],
)
def test_faults_are_named(tmp_path, name, text, message):
    write_geotiff(tmp_path / "a.tif")
    with pytest.raises(AerodetError, match=message):
        read_labels(write(tmp_path / name, text))


@pytest.mark.parametrize("part", ["dbf", "shx"])
def test_a_shapefile_with_a_part_missing(tmp_path, part):
    write_geotiff(tmp_path / "a.tif")
    write_layer(tmp_path / "x.shp")
    (tmp_path / f"x.{part}").unlink()
    with pytest.raises(AerodetError, match=rf"x.shp: .*\.{part}"):
        read_labels(tmp_path)


def test_layers_and_georeference_are_not_guessed(tmp_path):
    write_image(tmp_path / "a.png")
    write_layer(tmp_path / "x.gpkg", layer="ships")
    with pytest.raises(AerodetError, match=r"a.png: has no georeference"):
        read_labels(tmp_path)
    write_layer(tmp_path / "x.gpkg", layer="cars")
    with pytest.raises(AerodetError, match=r"2 layers.*--layer"):
        read_labels(tmp_path)


def test_a_vrt_cannot_pass_for_a_geopackage(tmp_path):
    write_layer(tmp_path / "other.shp")
    layer = f'<OGRVRTLayer name="other"><SrcDataSource>{tmp_path}/other.shp</SrcDataSource>'
    text = f"SQLite format 3<OGRVRTDataSource>{layer}</OGRVRTLayer></OGRVRTDataSource>"
    with pytest.raises(AerodetError, match=r"not that of a \.gpkg file"):
        read_layers(write(tmp_path / "x.gpkg", text), ["class"])


def test_a_geopackage_cannot_take_its_classes_from_another_file(tmp_path):
    other = write(tmp_path / "other.csv", "a,b\nprivate,2\n")
    write_layer(tmp_path / "x.gpkg", layer="ships", layer_options={"SPATIAL_INDEX": "NO"})
    table = f"CREATE VIRTUAL TABLE o USING VirtualText('{other}','UTF-8',1,POINT,DOUBLEQUOTE,',')"
    with closing(sqlite3.connect(tmp_path / "x.gpkg")) as file, file:
        file.executescript("ALTER TABLE ships RENAME TO base; PRAGMA writable_schema = 1")
        file.execute("INSERT INTO sqlite_master VALUES ('table', 'o', 'o', 0, ?)", [table])
        file.execute("CREATE VIEW ships AS SELECT fid, geom, o.a AS class FROM base, o")
    with pytest.raises(AerodetError, match="no such module"):
        read_layers(tmp_path / "x.gpkg", ["class"])


def test_a_geopackage_with_a_damaged_schema(tmp_path):
    write_geotiff(tmp_path / "a.tif")
    write_layer(file := tmp_path / "x.gpkg")
    write(file, file.read_bytes().replace(b"CREATE TABLE", b"CREATE TAB\xffE"))
    with pytest.raises(AerodetError, match=r"x.gpkg: cannot be read"):
        read_labels(tmp_path)


@pytest.mark.parametrize("name", ["ships!/x.gpkg", "x;1.gpkg"])
def test_a_path_that_gdal_would_take_for_another_is_refused(tmp_path, name):
    path = write(tmp_path / name, "")
    with pytest.raises(AerodetError, match="Rename it"):
        read_layers(path, ["class"])
    with pytest.raises(AerodetError, match="Rename it"):
        check_destination(path, on_map=True)


def test_only_the_attributes_that_are_used_are_kept(tmp_path):
    features = [(SHIP, {f"tag{n}": n} | ({"Class": "a"} if n else {})) for n in range(3)]
    file = write(tmp_path / "x.geojson", geojson(*features))
    assert read_layers(file, ["class", "type"])["x"].attributes == {"class": [None, "a", "a"]}


def test_real_boxes_cover_the_outlines_that_gdal_burns(real_data):
    file = real_data / "rasters" / "geotiff_labels.geojson"
    (image,) = scoring_split(file).images
    outlines = [feature["geometry"] for feature in json.loads(file.read_text())["features"]]
    with rasterio.open(image.path) as raster:
        burnt = rasterio.features.rasterize(outlines, raster.shape, transform=raster.transform)
    boxes = rasterio.features.rasterize(shapely.polygons(image.objects.corners), burnt.shape)
    assert len(image.objects) == 43
    assert (boxes >= burnt).all() and burnt.sum() > 0.75 * boxes.sum()
