"""Counts per class and zone, against cases worked by hand and against Shapely."""

import csv
import json
import sqlite3

import numpy as np
import pyogrio.raw
import pyproj
import pytest
import shapely
from pytest import approx
from rasterio import Affine
from rasterio.crs import CRS

from aerodet.counting import count
from aerodet.errors import AerodetError
from aerodet.formats.detections import write_detections
from aerodet.geometry import Objects
from aerodet.scenes.georeference import Georeference

UTM, X, Y = "EPSG:32633", 500_000, 4_000_000
MAPS = ["found.gpkg", "found.geojson", "found.shp", "found.csv"]


def write_map(path, centres, classes="ship", scores=0.9, crs=UTM, corner=(X, Y), pixel=1):
    """Centres are in pixels to the east and north of `corner`."""
    found = Objects.from_boxes([(x, -y, 4, 2, 30) for x, y in centres], classes, scores)
    transform = Affine(pixel, 0, corner[0], 0, -pixel, corner[1])
    places = {"a": Georeference(CRS.from_user_input(crs), transform)}
    write_detections(path, [("a", found)], sorted(set(found.classes)), georeferences=places)
    return path


def square(x, y, side=100):
    return shapely.box(X + x, Y + y, X + x + side, Y + y + side)


def write_shapes(path, shapes, crs=UTM, source=None, options=None, **columns):
    if source:
        move = pyproj.Transformer.from_crs(source, crs, always_xy=True).transform
        shapes = shapely.transform(shapes, move, interleaved=False)
    values = [np.array(c, object if isinstance(c[0], str) else None) for c in columns.values()]
    options = {"crs": crs, "geometry_type": "Unknown"} | (options or {})
    pyogrio.raw.write(path, shapely.to_wkb(shapes), values, list(columns), **options)
    return path


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize(
    ("zones", "crs"), [("z.gpkg", UTM), ("z.geojson", "EPSG:4326"), ("z.shp", "EPSG:3857")]
)
def test_counts_and_densities_by_hand(tmp_path, aerodet_command, name, zones, crs):
    centres, classes = [(10, 10), (99, 50), (101, 50), (900, 900)], ["ship", "ship", "car", "car"]
    found = write_map(tmp_path / name, centres, classes)
    shapes = [square(0, 0), square(100, 0, 200), square(0, 500)]
    write_shapes(tmp_path / zones, shapes, crs, UTM, Name=["Süd", "007", "c"], count=[7, 8, 9])
    out = tmp_path / "counts.csv"
    printed = aerodet_command("count", found, "--zones", tmp_path / zones, "--out", out)
    rows = read_csv(out)
    assert [(row["zone"], row["class"], row["count"]) for row in rows] == [
        *(("Süd", "car", "0"), ("Süd", "ship", "2"), ("007", "car", "1"), ("007", "ship", "0")),
        *(("c", "car", "0"), ("c", "ship", "0")),
        *(("(no zone)", "car", "1"), ("(no zone)", "ship", "0")),
    ]  # fmt: skip
    assert (rows[2]["Name"], rows[2]["zone_count"], rows[-1]["per_ha"]) == ("007", "8", "")
    # On its central meridian, UTM draws lengths at 0.9996 of their size.
    assert float(rows[2]["area_ha"]) == approx(4 / 0.9996**2, rel=1e-5)
    assert float(rows[1]["per_ha"]) == approx(2 * 0.9996**2, rel=1e-5)
    assert "007" in printed and "In a zone: 3. In no zone: 1." in printed


def test_the_layer_has_one_feature_per_zone(tmp_path):
    found = write_map(tmp_path / "found.gpkg", [(10, 10), (20, 20), (900, 0)], ["a", "b", "b"])
    zones = write_shapes(tmp_path / "z.geojson", [square(0, 0), square(100, 0)], fid=[5, 6])
    for _ in range(2):
        count(found, zones).save(tmp_path / "counts.gpkg")
    meta, _, shapes, columns = pyogrio.raw.read(tmp_path / "counts.gpkg")
    table = dict(zip(meta["fields"], columns, strict=True))
    assert (meta["crs"], table["zone"].tolist()) == (UTM, ["1", "2", "(no zone)"])
    assert [table[n].tolist() for n in ("count", "count_a", "count_b")] == [
        [2, 0, 1],
        [1, 0, 0],
        [1, 0, 1],
    ]
    assert table["zone_fid"] == approx([5, 6, np.nan], nan_ok=True)
    assert shapely.from_wkb(shapes[0]).equals(square(0, 0)) and shapes[2] is None


@pytest.mark.parametrize("crs", [UTM, "EPSG:4326"])
def test_objects_on_shared_borders_count_once(tmp_path, crs):
    steps = range(0, 201, 100) if crs != UTM else range(0, 201, 25)
    centres = [(x, y) for x in steps for y in steps]
    found = write_map(tmp_path / "found.gpkg", centres)
    lower = shapely.Polygon([(X, Y), (X + 100, Y), (X + 100, Y + 100)])
    shapes = [lower, square(0, 0) - lower, square(100, 0), square(0, 100), square(100, 100)]
    counts = count(found, write_shapes(tmp_path / "z.gpkg", shapes, crs, UTM))
    assert (counts.in_zones.sum(), counts.outside.sum()) == (len(centres), 0)


def test_overlapping_zones_with_holes_agree_with_shapely(tmp_path):
    random = np.random.default_rng(0)
    centres = random.uniform(0, 500, (2000, 2))
    middles = shapely.points(random.uniform(0, 500, (20, 2)) + np.array([X, Y]))
    rings = shapely.difference(shapely.buffer(middles, 80), shapely.buffer(middles, 30))
    shapes = [*rings, square(0, 0) | square(300, 300)]
    counts = count(
        write_map(tmp_path / "f.gpkg", centres), write_shapes(tmp_path / "z.gpkg", shapes)
    )
    inside = np.array([shapely.contains_xy(shape, centres + np.array([X, Y])) for shape in shapes])
    assert counts.in_zones[:, 0].tolist() == inside.sum(1).tolist()
    assert (counts.totals, counts.outside[0]) == ({"ship": 2000}, (~inside.any(0)).sum())
    assert counts.hectares == approx(shapely.area(shapes) / 0.9996**2 / 1e4, rel=1e-5)
    assert "overlap" in str(counts)


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize(
    "zone",
    [
        shapely.box(179, -1, 181, 1),
        shapely.box(179, -1, -179, 1),
        shapely.box(179, -1, 180, 1) | shapely.box(-180, -1, -179, 1),
    ],
)
def test_a_zone_across_the_antimeridian(tmp_path, name, zone):
    place = {"crs": "EPSG:4326", "corner": (180, 0), "pixel": 1e-5}
    found = write_map(tmp_path / name, [(-50, 0), (0, 0), (0.5, 9), (50, 0)], **place)
    counts = count(found, write_shapes(tmp_path / "z.geojson", [zone], "EPSG:4326"))
    assert counts.in_zones.tolist() == [[4]]
    assert counts.hectares == approx(222.64 * 221.14 * 100, rel=1e-3)


@pytest.mark.parametrize(
    ("classes", "totals"),
    [(["ship", "ship"], {"ship": 4}), (["ship", "car"], {"(no class)": 1, "car": 1, "ship": 2})],
)
def test_a_corrected_map_with_its_zones_in_it(tmp_path, classes, totals):
    found = write_map(tmp_path / "found.gpkg", [(10, 10), (20, 20)], classes)
    added, options = [square(30, 30, 4), square(40, 40, 4)], {"layer": "detections", "append": True}
    write_shapes(found, added, options=options, **{"class": ["ship ", None]})
    write_shapes(found, [square(0, 0, 35)], options={"layer": "fields"})
    counts = count(found, found, min_score=0.5)
    assert (counts.totals, counts.in_zones.sum()) == (totals, 3)
    assert sum(count(found, min_score=0.95).totals.values()) == 2


@pytest.mark.parametrize("name", ["found", "found.json", "found.zip"])
def test_pixel_formats_get_a_minimum_confidence(tmp_path, aerodet_command, name):
    found = write_map(tmp_path / name, [(0, 0)] * 3, "ship", [0.01, 0.3, 0.9])
    printed = aerodet_command("count", found, "--out", tmp_path / "counts.csv")
    assert "2 of 3 detections with a confidence of at least 0.3" in printed
    assert {"class": "ship", "count": "2"} in read_csv(tmp_path / "counts.csv")
    count(found, min_score=0).save(tmp_path / "counts.gpkg")
    rows = sqlite3.connect(tmp_path / "counts.gpkg").execute("SELECT class, count FROM counts")
    assert ("ship", 3) in rows.fetchall()
    with pytest.raises(AerodetError, match="in pixels"):
        count(found, write_shapes(tmp_path / "z.gpkg", [square(0, 0)]))


def test_coco_results_with_numbers_only(tmp_path):
    entry = {"image_id": 1, "category_id": 7, "bbox": [0, 0, 1, 1], "score": 0.5}
    (tmp_path / "a.json").write_text(json.dumps([entry]))
    assert count(tmp_path / "a.json").totals == {"7": 1}
    spellings = [entry | {"category_name": name} for name in ("car", "Car", "car")]
    (tmp_path / "a.json").write_text(json.dumps(spellings))
    assert count(tmp_path / "a.json").totals == {"car": 3}
    (tmp_path / "a.json").write_text(json.dumps([entry | {"image_id": "a__1024__0___0"}]))
    with pytest.raises(AerodetError, match="aerodet merge"):
        count(tmp_path / "a.json")


@pytest.mark.parametrize("name", MAPS)
def test_an_empty_map_lists_its_zones(tmp_path, name):
    zones = write_shapes(tmp_path / "z.gpkg", [square(0, 0), None])
    rows = count(write_map(tmp_path / name, []), zones).rows()
    assert [(row["zone"], row["count"], row["per_ha"]) for row in rows] == [
        ("1", 0, 0),
        ("2", 0, None),
    ]


def test_a_damaged_shape_is_refused_rather_than_left_uncounted(tmp_path):
    found = write_map(tmp_path / "found.geojson", [(10, 10), (20, 20)])
    document = json.loads(found.read_text())
    document["features"][1]["geometry"]["coordinates"][0].pop()
    found.write_text(json.dumps(document))
    with pytest.raises(AerodetError, match="feature 2: expected a closed polygon"):
        count(found)


def test_formulas_stay_text(tmp_path):
    found = write_map(tmp_path / "found.csv", [(10, 10)], "=1+1")
    zones = write_shapes(tmp_path / "z.gpkg", [square(0, 0)], **{"@name": ["-2+3"], "z": [-2]})
    count(found, zones).save(tmp_path / "counts.csv")
    [row] = read_csv(tmp_path / "counts.csv")
    assert [row[n] for n in ("zone", "'@name", "z", "class")] == ["'-2+3", "'-2+3", "-2", "'=1+1"]


def test_zones_that_cannot_be_used(tmp_path):
    found = write_map(tmp_path / "found.gpkg", [(10, 10)])
    with pytest.raises(AerodetError, match="feature 1: expected a closed polygon"):
        count(found, write_shapes(tmp_path / "points.gpkg", [shapely.Point(X, Y)]))
    for layer, x in ("north", 0), ("south", 500):
        zones = write_shapes(tmp_path / "z.gpkg", [square(x, 0)], options={"layer": layer})
    with pytest.raises(AerodetError, match="--layer, from: north, south"):
        count(found, zones)
    assert count(found, zones, layer="south").outside.tolist() == [1]
    with pytest.raises(AerodetError, match="no attribute 'class'"):
        count(zones, found)
