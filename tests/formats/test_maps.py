"""Maps in each format: opened by GDAL, read back, and read after people have edited them."""

import pyogrio.raw
import pyproj
import pytest
import shapely
from pytest import approx
from rasterio import Affine

from aerodet.errors import AerodetError
from aerodet.formats import maps
from aerodet.formats.detections import read_detections, write_detections
from aerodet.geometry import Objects
from aerodet.scenes.raster import Raster
from tests.miniatures import write_geotiff

MAPS = ["found.gpkg", "found.geojson", "found.shp", "found.csv"]
BOXES = [(100, 50, 40, 20, 30), (30, 30, 9, 4, 0), (160, 70, 9, 4, 80)]
FOUND = Objects.from_boxes(BOXES, ["=1+1", '\'=车, "x"', "a" * 128], [0.9, 0.5, 0.25])
NORTH = ("EPSG:32633", Affine(0.5, 0, 500_000, 0, -0.5, 4_000_000))
_X, _Y = pyproj.Transformer.from_crs(4326, 32660, always_xy=True).transform(180, 10)
ON_180 = [
    ("EPSG:32660", Affine(0.5, 0, _X - 50, 0, -0.5, _Y)),
    ("EPSG:4326", Affine(1e-5, 0, 179.999, 0, -1e-5, 0)),
    ("EPSG:4326", Affine(1e-5, 0, -180.001, 0, -1e-5, 0)),
]


def mapped(path, mosaics=None, **grids):
    """Write FOUND on each raster, and return the rasters by id."""
    images, places = {}, {}
    for name, (crs, transform) in grids.items():
        images[name] = write_geotiff(path.parent / f"{name}.tif", crs=crs, transform=transform)
        with Raster(images[name]) as raster:
            places[name] = raster.georeference
    write_detections(
        path,
        [(name, FOUND) for name in grids],
        FOUND.classes,
        georeferences=places,
        mosaics=mosaics,
    )
    return images


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("grid", [NORTH, *ON_180])
def test_round_trip(tmp_path, monkeypatch, name, grid):
    monkeypatch.setattr(maps, "_ROWS_PER_WRITE", 1)
    images = mapped(tmp_path / name, a=NORTH, b=grid)
    read = read_detections(tmp_path / name, images=images)
    assert (list(read.images), read.upright) == (["a", "b"], False)
    for back in read.images.values():
        assert back.classes.tolist() == FOUND.classes.tolist()
        assert back.scores.tolist() == FOUND.scores.tolist()
        assert back.boxes == approx(FOUND.boxes, abs=1e-3)
    assert maps.holds_only_detections(tmp_path / name)


@pytest.mark.parametrize("name", ["found.shp", "found.csv"])
def test_gdal_opens_it(tmp_path, name):
    mapped(tmp_path / name, a=NORTH)
    meta, _, shapes, columns = pyogrio.raw.read(tmp_path / name)
    row = {field: column[0] for field, column in zip(meta["fields"], columns, strict=True)}
    centre = 500_050, 3_999_975
    if name == "found.csv":
        centre = pyproj.Transformer.from_crs(32633, 4326, always_xy=True).transform(*centre)
        assert (float(row["longitude"]), float(row["latitude"])) == approx(centre, abs=1e-8)
        assert row["class"] == "'=1+1"
    else:
        assert (meta["crs"], row["class"]) == ("EPSG:32633", "=1+1")
    assert shapely.from_wkb(shapes[0]).centroid.coords[0] == approx(centre, abs=1e-7)
    assert float(row["length_m"]) == approx(20 / 0.9996, abs=1e-3)


def test_added_shapes_are_placed_by_their_location(tmp_path):
    far = ("EPSG:32633", Affine(0.5, 0, 600_000, 0, -0.5, 4_000_000))
    images = mapped(path := tmp_path / "found.gpkg", a=NORTH, b=far)
    outline = shapely.box(600_010, 3_999_980, 600_020, 3_999_985).segmentize(2)
    added = shapely.to_wkb([outline, None])
    options = {"layer": "detections", "geometry_type": "Polygon", "crs": far[0], "append": True}
    pyogrio.raw.write(path, added, [], [], **options)
    read = read_detections(path, images=images).images
    assert (len(read["a"]), len(read["b"])) == (3, 4)
    assert (read["b"].classes[3], read["b"].scores[3]) == ("(no class)", 1)
    assert read["b"].boxes[3] == approx([30, 35, 20, 10, 0], abs=1e-6)


@pytest.mark.parametrize("image", ["images/a", "renamed"])
def test_a_raster_under_another_id(tmp_path, image):
    images = mapped(tmp_path / "found.gpkg", a=NORTH)
    read = read_detections(tmp_path / "found.gpkg", images={image: images["a"]})
    assert len(read.images[image]) == 3


def test_another_date_of_the_same_ground_keeps_its_own_boxes(tmp_path):
    images = mapped(tmp_path / "found.gpkg", may=NORTH, june=NORTH)
    read = read_detections(tmp_path / "found.gpkg", images={"may": images["may"]})
    assert {name: len(found) for name, found in read.images.items()} == {"may": 3}


@pytest.mark.parametrize("name", MAPS)
def test_a_raster_gets_the_boxes_of_its_mosaic_that_show_on_it(tmp_path, name):
    east = (NORTH[0], NORTH[1] @ Affine.translation(130, 0))
    images = mapped(tmp_path / name, {"a": "a", "b": "a"}, a=NORTH, b=east, june=NORTH)
    read = read_detections(tmp_path / name, images=images).images
    assert {image: len(found) for image, found in read.items()} == {"a": 4, "b": 4, "june": 3}
    alone = read_detections(tmp_path / name, images={"b": images["b"]}).images["b"]
    assert alone.boxes[0] == approx([30, 70, 9, 4, 80], abs=1e-3)


def test_a_csv_as_a_german_spreadsheet_saves_it(tmp_path):
    image = write_geotiff(tmp_path / "a.tif", crs="EPSG:4326", transform=Affine.scale(0.01, 0.01))
    box = shapely.box(0.1, 0.1, 0.5, 0.3)
    text = f"\ufeffShips;;\r\nClass;Score;WKT\r\n;;\r\nship;0,5;{box}\r\n"
    (tmp_path / "a.csv").write_bytes(text.encode())
    found = read_detections(tmp_path / "a.csv", images={"a": image}).images["a"]
    assert found.scores.tolist() == [0.5]
    assert found.boxes[0] == approx([30, 20, 40, 20, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "no column 'class'"),
        ("class,count\nship,2", "needs a column 'WKT'"),
        ("class,score,WKT\n\nship,high,POINT (1 2)", r"a.csv:3: 'high' is not a number"),
        ("class,WKT\nship,POINT (500000 4000000)", r"a.csv:2: .* degrees"),
        ("class,WKT\nship,POLYGON ((0 0, 1 0, 1 1, 0 0))", r"a.csv:2: has 5 cells"),
        ("class,longitude,latitude\nship,1,", r"a.csv:2: expected"),
    ],
)
def test_a_broken_csv_names_the_place(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(AerodetError, match=message):
        read_detections(tmp_path / "a.csv", images={})
