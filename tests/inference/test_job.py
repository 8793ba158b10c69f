"""From rasters to outputs: places on the map, resampling, bad scenes and stopped jobs."""

import json
import os
import sqlite3
import subprocess
import sys

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import rasterio.shutil
import rasterio.transform
import rasterio.warp
import shapely
from PIL import Image
from rasterio import Affine

from aerodet import api
from aerodet.data import layouts
from aerodet.data.catalog import register
from aerodet.engine.model_file import ModelFile, save_model
from aerodet.engine.trainer import Trainer
from aerodet.errors import AerodetError
from aerodet.formats.detections import read_detections, write_detections
from aerodet.geometry import Objects
from aerodet.inference.journal import Journal
from aerodet.scenes.raster import Raster
from tests.models import Blobs, stand_in, tiny_config, tiny_model
from tests.oracles import assert_same_boxes

NORTH_UP, BOX = Affine(0.5, 0, 500000, 0, -0.5, 4000000), (100, 50, 40, 20, 0)


def write_scene(path, transform=NORTH_UP, crs="EPSG:32633", size=(100, 200), ground=40, **options):
    """Write a grey GeoTIFF that shows BOX."""
    pixels = np.full((1, *size), ground, np.uint8)
    pixels[0, 40:60, 80:120] = 255
    path.parent.mkdir(exist_ok=True)
    with rasterio.open(
        path, "w", "GTiff", *size[::-1], 1, crs, transform, "uint8", **options
    ) as file:
        file.write(pixels)
    return path


def read_with_gdal(path, **options):
    meta, _, shapes, columns = pyogrio.raw.read(path, **options)
    return shapely.from_wkb(shapes), dict(zip(meta["fields"], columns, strict=True)), meta["crs"]


def mapped(tmp_path, out, *scene, **options):
    api.predict(
        stand_in(Blobs(), **options), [write_scene(tmp_path / "a.tif", *scene)], tmp_path / out
    )
    return read_with_gdal(tmp_path / out)


def test_a_geopackage_is_in_the_rasters_coordinates_with_sizes_on_the_ground(tmp_path):
    (shape,), row, crs = mapped(tmp_path, "found.gpkg")
    assert (crs, shape.centroid.coords[0]) == ("EPSG:32633", (500050, 3999975))
    # On UTM's central meridian a metre of the grid is 1 / 0.9996 m on the ground.
    expected = {"class": "a", "score": 0.9, "length_m": 20.008, "width_m": 10.004, "heading": 90}
    assert {name: column[0] for name, column in row.items()} == expected | {"image": "a"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tif", "found.gpkg"]


def test_a_rotated_raster(tmp_path):
    (shape,), row, _ = mapped(tmp_path, "found.gpkg", Affine(0.4, 0.3, 500000, 0.3, -0.4, 4000000))
    corners = [(500044, 4000008), (500060, 4000020), (500066, 4000012), (500050, 4000000)]
    assert shapely.hausdorff_distance(shape, shapely.Polygon(corners)) < 1e-6
    assert row["heading"] == [53.13]


def test_a_raster_in_degrees(tmp_path):
    (shape,), row, _ = mapped(
        tmp_path, "found.gpkg", Affine(1e-5, 0, 10, 0, -1e-5, 60), "EPSG:4326"
    )
    assert shape.centroid.coords[0] == pytest.approx((10.001, 59.9995), abs=1e-9)
    assert [*row["length_m"], *row["width_m"]] == pytest.approx([22.32, 22.28], abs=0.005)


def test_geojson_follows_rfc_7946(tmp_path):
    (shape,), _, _ = mapped(tmp_path, "found.geojson")
    assert shape.centroid.coords[0] == pytest.approx((15.0005558, 36.1444927), abs=5e-8)
    document = json.loads((tmp_path / "found.geojson").read_text())
    (ring,) = document["features"][0]["geometry"]["coordinates"]
    assert (len(ring), ring[0], shapely.LinearRing(ring).is_ccw) == (5, ring[-1], True)
    assert "crs" not in document


def test_a_box_on_the_antimeridian_is_cut_in_two(tmp_path):
    (shape,), _, _ = mapped(
        tmp_path, "found.geojson", Affine(1e-5, 0, 179.999, 0, -1e-5, 0), "EPSG:4326"
    )
    sides = sorted(x for part in shape.geoms for x in part.bounds[::2])
    assert sides == pytest.approx([-180, -179.9998, 179.9998, 180], abs=1e-9)


@pytest.mark.parametrize("out", ["found.gpkg", "found.geojson"])
def test_no_detections_make_a_valid_empty_map(tmp_path, out):
    api.predict(stand_in(Blobs(limit=0)), [write_scene(tmp_path / "a.tif")], tmp_path / out)
    assert len(read_with_gdal(tmp_path / out)[0]) == 0


@pytest.mark.parametrize("out", ["found.gpkg", "found.geojson"])
def test_pixels_are_never_passed_off_as_a_map(tmp_path, out):
    Image.new("L", (9, 9)).save(tmp_path / "a.png")
    with pytest.raises(AerodetError, match="no georeference"):
        api.predict(stand_in(Blobs()), [tmp_path / "a.png"], tmp_path / out)
    assert [path.name for path in tmp_path.iterdir()] == ["a.png"]


@pytest.mark.parametrize("out", ["found.gpkg", "found.geojson", "found.json", "found"])
def test_every_output_reads_back_with_its_class_as_text(tmp_path, out):
    scene, name = write_scene(tmp_path / "a.v1.tif"), '<b>&"x'
    for _ in "first", "over the first":
        api.predict(stand_in(Blobs(), [name]), [scene], tmp_path / out)
    found = read_detections(tmp_path / out, images={"a.v1": scene}).images["a.v1"]
    assert found.classes.tolist() == [name]
    assert_same_boxes(found.corners, [BOX], 1e-5)


def test_each_coordinate_system_gets_its_own_layer(tmp_path):
    write_scene(tmp_path / "in" / "a.tif")
    write_scene(tmp_path / "in" / "b.tif", crs="EPSG:32634")
    api.predict(stand_in(Blobs()), [tmp_path / "in"], out := tmp_path / "found.gpkg")
    systems = [read_with_gdal(out, layer=layer)[2] for layer, _ in pyogrio.list_layers(out)]
    assert systems == ["EPSG:32633", "EPSG:32634"]
    found = read_detections(out, images={name: tmp_path / f"in/{name}.tif" for name in "ab"})
    assert_same_boxes(Objects.concatenate(found.images.values()).corners, [BOX, BOX])


def test_a_map_beside_the_labels_is_scored_and_is_no_label_file(tmp_path, aerodet_command):
    scene = write_scene(tmp_path / "a.tif")
    label = shapely.to_wkb([shapely.box(500040, 3999970, 500060, 3999980)])
    place = {"geometry_type": "Polygon", "crs": "EPSG:32633"}
    pyogrio.raw.write(
        tmp_path / "labels.gpkg", label, [np.array(["a"], object)], ["class"], **place
    )
    api.predict(stand_in(Blobs()), str(scene), tmp_path / "found.gpkg")
    aerodet_command("score", tmp_path, tmp_path / "found.gpkg", "--json", tmp_path / "score")
    assert json.loads((tmp_path / "score").read_text())["AP50:95"] == 1

    (tmp_path / "b.tif").write_text("not an image")
    sources = scene, tmp_path / "b.tif", "--detections", tmp_path / "found.gpkg"
    printed = aerodet_command("visualize", *sources, "--out", tmp_path / "pictures", status=1)
    assert "a.png" in printed
    assert "b.tif" in printed


@pytest.mark.parametrize("name", ["detections_reviewed.gpkg", "labels.geojson", "labels.json"])
def test_a_file_with_anything_else_is_not_replaced(tmp_path, name):
    point, driver = shapely.to_wkb([shapely.Point(0, 0)]), "GPKG" if "gpkg" in name else "GeoJSON"
    pyogrio.raw.write(
        tmp_path / name, point, [], [], geometry_type="Point", crs="EPSG:4326", driver=driver
    )
    with pytest.raises(AerodetError, match="--overwrite"):
        mapped(tmp_path, name)


@pytest.mark.parametrize("out", ["found.gpkg", "found.geojson"])
def test_real_rasters_are_placed_as_gdal_places_them(real_data, tmp_path, out):
    paths = sorted(set((real_data / "rasters").glob("*.tif")) - {real_data / "rasters/sar_hh.tif"})
    assert len(paths) == 8
    for path in paths:
        with Raster(path) as raster:
            found = Objects.from_boxes([(raster.width / 3, raster.height / 4, 30, 9, 25)], "a")
            write_detections(
                tmp_path / out, [("a", found)], ["a"], georeferences={"a": raster.georeference}
            )
        (shape,), _, crs = read_with_gdal(tmp_path / out)
        with rasterio.open(path) as file:
            x, y = rasterio.warp.transform(crs, file.crs or file.gcps[1], *shape.exterior.xy)
            placement = file.transform if file.crs else file.gcps[0]
            rows, columns = rasterio.transform.rowcol(placement, x, y, op=np.positive)
        back = shapely.Polygon(np.column_stack([columns, rows]))
        assert shapely.hausdorff_distance(back, shapely.Polygon(found.corners[0])) < 0.01, path


@pytest.mark.parametrize(
    ("learnt", "seen"), [([0.25], (200, 256)), ([1], (50, 100)), ([0.2, 0.48], (100, 200))]
)
def test_a_scene_is_resampled_to_what_the_model_has_learnt(tmp_path, learnt, seen):
    model = Blobs()
    found = stand_in(model, INPUT__RESOLUTION=learnt).predict(write_scene(tmp_path / "a.tif"))
    assert set(model.seen) == {seen}
    assert_same_boxes(found.corners, [BOX])


def test_a_scene_far_too_coarse_for_the_model_is_refused(tmp_path):
    with pytest.raises(AerodetError, match="no object would show"):
        stand_in(Blobs(), INPUT__RESOLUTION=[500]).predict(write_scene(tmp_path / "a.tif"))
    with pytest.raises(AerodetError, match=r"pixels of 0\.5 m, and the model learnt from 0\.01 m"):
        stand_in(Blobs(), INPUT__RESOLUTION=[0.01]).predict(write_scene(tmp_path / "a.tif"))


def test_training_records_the_resolution(tmp_path):
    for name, size in ("a", 0.5), ("b", 0.3):
        write_scene(tmp_path / "images" / f"{name}.tif", Affine(size, 0, 500000, 0, -size, 4000000))
    (tmp_path / "labelTxt").mkdir()
    for name in "ab":
        (tmp_path / "labelTxt" / f"{name}.txt").write_text("80 40 120 40 120 60 80 60 ship")
    register("two", lambda: layouts.scoring_split(tmp_path))
    settings = {"DATASETS__TRAIN": ["two"], "SOLVER__MAX_ITER": 1, "SOLVER__IMS_PER_BATCH": 1}
    Trainer(tiny_config("igoformer", OUTPUT_DIR=str(tmp_path / "run"), **settings)).train()
    assert ModelFile.open(tmp_path / "run").config["INPUT.RESOLUTION"] == pytest.approx(
        [0.3, 0.5], 1e-3
    )


def test_nothing_is_found_where_there_is_no_data(tmp_path):
    model = Blobs(extra=[(200, 200, 40, 20, 0)])
    scene = write_scene(tmp_path / "a.tif", size=(600, 600), ground=7, nodata=7)
    assert_same_boxes(stand_in(model).predict(scene).corners, [BOX])
    assert len(model.seen) == 1


def test_a_huge_scene_is_planned_without_being_read_and_a_larger_one_refused(tmp_path):
    def plan(side):
        profile = {"count": 3, "dtype": "uint8", "transform": NORTH_UP, "sparse_ok": True}
        rasterio.open(tmp_path / "a.tif", "w", "GTiff", side, side, **profile).close()
        return stand_in(None, TILES__SIZE=1024, TILES__OVERLAP=200).reader.plan(
            "a", tmp_path / "a.tif"
        )

    assert len(plan(40_000)) == 2401
    with pytest.raises(AerodetError, match="limit for one scene"):
        plan(900_000)


def test_bad_scenes_lose_nothing_and_are_made_up_for_later(tmp_path):
    for name in "abc":
        write_scene(tmp_path / "in" / f"{name}.tif", size=(600, 200))
    whole = (tmp_path / "in/b.tif").read_bytes()
    (tmp_path / "in/b.tif").write_bytes(whole[:80_000])
    (tmp_path / "in/d.tif").write_text("not an image")
    outcome = api.predict(stand_in(Blobs()), [tmp_path / "in"], out := tmp_path / "found.gpkg")
    assert sorted(outcome.failures) == ["b", "d"]
    assert read_with_gdal(out)[1]["image"].tolist() == ["a", "c"]

    (tmp_path / "in/b.tif").write_bytes(whole)
    (tmp_path / "in/d.tif").unlink()
    api.predict(stand_in(model := Blobs(), TEST__BATCH=1), [tmp_path / "in"], out)
    assert (read_with_gdal(out)[1]["image"].tolist(), len(model.seen)) == (["a", "b", "c"], 3)


@pytest.mark.parametrize(
    ("out", "beside"), [("found.gpkg", "found_incomplete.gpkg"), ("v1.5", "v1.5_incomplete")]
)
def test_an_incomplete_output_does_not_replace_an_earlier_one(tmp_path, out, beside):
    images = {name: write_scene(tmp_path / f"{name}.tif", size=(600, 200)) for name in "ab"}
    api.predict(stand_in(Blobs()), images.values(), tmp_path / out)
    images["b"].write_bytes(images["b"].read_bytes()[:80_000])
    assert api.predict(stand_in(Blobs()), images.values(), tmp_path / out).path.name == beside
    found = [list(read_detections(tmp_path / name, images=images).images) for name in (out, beside)]
    assert found == [["a", "b"], ["a"]]


def test_a_mosaic_beside_its_source_gives_each_object_once(tmp_path):
    rasterio.shutil.copy(write_scene(tmp_path / "in/a.tif"), tmp_path / "in/all.vrt", driver="VRT")
    api.predict(stand_in(Blobs()), [tmp_path / "in"], tmp_path / "found.gpkg")
    assert read_with_gdal(tmp_path / "found.gpkg")[1]["image"].tolist() == ["all"]


def test_a_world_file_with_its_projection_is_a_georeference(tmp_path):
    Image.open(write_scene(tmp_path / "a.tif")).save(tmp_path / "b.png")
    (tmp_path / "b.pgw").write_text("0.5\n0\n0\n-0.5\n500000.25\n3999999.75\n")
    (tmp_path / "b.prj").write_text(rasterio.CRS.from_epsg(32633).to_wkt(version="WKT1_ESRI"))
    api.predict(stand_in(Blobs()), [tmp_path / "b.png"], tmp_path / "found.gpkg")
    assert read_with_gdal(tmp_path / "found.gpkg")[0][0].centroid.coords[0] == (500050, 3999975)


@pytest.fixture
def job(tmp_path, scenes):
    """A model file and the arguments that predict 16 tiles with it."""
    name, path = "igoformer-small", tmp_path / "model.safetensors"
    cfg = tiny_config(name, TILES__SIZE=96, TILES__OVERLAP=32, TEST__MIN_SCORE=0)
    save_model(path, tiny_model(name, shaken=True), cfg, list("abc"))
    return ["predict", str(path), str(scenes / "train/images"), "--batch", "3", "--out"]


KILLED = """
import os, signal
from aerodet.cli import main
from aerodet.inference.journal import Journal
put, calls = Journal.put, []
def put_then_die(*arguments):
    calls.append(put(*arguments))
    if len(calls) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
Journal.put = put_then_die
main()
"""


def test_a_killed_job_continues_and_gives_the_same_result(job, tmp_path, aerodet_command):
    aerodet_command(*job, out := tmp_path / "out" / "found.json")
    expected = out.read_text()
    assert subprocess.run([sys.executable, "-c", KILLED, *job, out]).returncode == -9
    assert out.read_text() == expected
    assert "4 of 6 steps are done" in aerodet_command(*job, out)
    assert (out.read_text(), list(out.parent.iterdir())) == (expected, [out])


def test_two_processes_give_the_same_detections(job, tmp_path, aerodet_command):
    aerodet_command(*job, tmp_path / "one.json", "--set", "MODEL.PRECISION", "fp32")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    flags = ["--local-addr=127.0.0.1", "-m", "aerodet", *job, tmp_path / "two.json"]
    done = subprocess.run(
        [*launcher, *flags, "--set", "MODEL.PRECISION", "fp32"], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    one, two = (read_detections(tmp_path / f"{name}.json").images for name in ("one", "two"))
    assert len(one) == 4
    for name in one:
        np.testing.assert_allclose(one[name].corners, two[name].corners, atol=1e-3)


def test_progress_is_kept_only_for_the_same_settings_and_files(tmp_path):
    predictor, scene = stand_in(Blobs()), write_scene(tmp_path / "a.tif")
    views = predictor.reader.plan("a", scene)

    def remembers(settings):
        with Raster(scene) as raster:
            versions = {"a": raster.version}
        journal = Journal(tmp_path / "progress", settings, ["a"], versions)
        known = journal.has(views[0])
        journal.put(views, next(predictor.run([views], 0)))
        with pytest.raises(AerodetError, match="another job"):
            Journal(tmp_path / "progress", settings, ["a"], versions)
        journal.close(keep=True)
        return known

    assert [remembers(s) for s in ({"x": 1}, {"x": 1, "newer key": 0}, {"x": 2})] == [
        False,
        True,
        False,
    ]
    os.utime(scene, ns=(0, 0))
    assert not remembers({"x": 2})
    sqlite3.connect(tmp_path / "progress").execute("PRAGMA user_version = 2").connection.close()
    with pytest.raises(AerodetError, match="newer aerodet"):
        remembers({"x": 2})
