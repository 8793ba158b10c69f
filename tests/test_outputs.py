"""Which files an output may replace, and that other programs still read what has a checksum."""

import json
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import shapely
import yaml
from PIL import Image
from rasterio.crs import CRS

from aerodet.errors import AerodetError
from aerodet.formats.detections import check_destination, read_detections, write_detections
from aerodet.geometry import Objects
from aerodet.outputs import check_output, write_output, writing
from aerodet.scenes.georeference import Georeference
from tests.miniatures import UTM, write

SHIPS = Objects.from_boxes([(100, 50, 40, 20, 30), (9, 9, 4, 2, 0)], "ship", 0.75)
PLACES = {"a": Georeference(CRS.from_user_input(UTM[0]), UTM[1])}
DETECTIONS = ["f.gpkg", "f.geojson", "f.shp", "f.csv", "f.json", "f.zip", "f"]


def predict(path, scenes=(("a", SHIPS),), **options):
    write_detections(path, scenes, ["ship", "plane"], georeferences=PLACES, **options)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def sql(path, script):
    with closing(sqlite3.connect(path)) as database:
        for name in "IsEmpty", "MinX", "MaxX", "MinY", "MaxY":  # GDAL's triggers call them
            database.create_function(f"ST_{name}", 1, lambda _: 0)
        database.executescript(script)


def edit(path):
    """Change one thing, as a user would."""
    if path.suffix == ".gpkg":
        sql(path, "DELETE FROM detections WHERE fid = 1")
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("notes.txt", "mine")
    else:
        file = {".shp": path.with_suffix(".dbf"), "": path / "Task1_ship.txt"}.get(
            path.suffix, path
        )
        file.write_bytes(file.read_bytes().replace(b"0.75", b"0.95", 1))


@pytest.mark.parametrize("name", DETECTIONS)
def test_only_an_unchanged_output_is_replaced(tmp_path, name):
    predict(path := predict(tmp_path / name))
    edit(path)
    before = contents(tmp_path)
    with pytest.raises(AerodetError, match="--overwrite"):
        check_destination(path, on_map=True)
    with pytest.raises(AerodetError, match="--overwrite"):
        predict(path)
    assert contents(tmp_path) == before
    predict(predict(path, overwrite=True))
    hidden = [file.name for file in tmp_path.rglob(".*")]
    assert hidden == ([".f.csv.checksum"] if name == "f.csv" else [])


@pytest.mark.parametrize("name", [name for name in DETECTIONS if name != "f.csv"])
def test_a_renamed_copy_is_still_known(tmp_path, name):
    predict(tmp_path / "here" / name)
    for path in (tmp_path / "here").iterdir():
        copy = shutil.copytree if path.is_dir() else shutil.copyfile
        copy(path, tmp_path / f"copy{path.suffix}")
    predict(tmp_path / f"copy{Path(name).suffix}")


@pytest.mark.parametrize(
    "script",
    [
        "UPDATE detections SET class = 'boat' WHERE fid = 2",
        "UPDATE detections SET geom = (SELECT geom FROM detections WHERE fid = 1)",
        "INSERT INTO detections (geom) SELECT geom FROM detections",
        "ALTER TABLE detections ADD COLUMN checked TEXT",
        "CREATE TABLE layer_styles (styleQML TEXT)",
        "UPDATE gpkg_geometry_columns SET srs_id = 4326",
        "UPDATE gpkg_contents SET description = 'Checked in May'",
    ],
)
def test_any_edit_of_a_geopackage_is_noticed(tmp_path, script):
    sql(path := predict(tmp_path / "f.gpkg"), script)
    with pytest.raises(AerodetError, match="changed"):
        predict(path)


def test_opening_a_geopackage_is_no_edit(tmp_path):
    path = predict(tmp_path / "f.gpkg")
    before = path.read_bytes()
    sql(path, "PRAGMA journal_mode = WAL; UPDATE gpkg_contents SET min_x = 0; VACUUM")
    options = {"layer": "detections", "geometry_type": "Polygon", "crs": UTM[0], "append": True}
    pyogrio.raw.write(path, shapely.to_wkb(np.empty(0, object)), [], [], **options)
    assert path.read_bytes() != before
    predict(path)


def test_an_empty_log_counts_only_while_the_file_is_open(tmp_path):
    sql(path := predict(tmp_path / "f.gpkg"), "PRAGMA journal_mode = WAL")
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as viewer:
        viewer.execute("SELECT * FROM detections").fetchall()
        with pytest.raises(AerodetError, match="open"):
            predict(path)
    assert list(tmp_path.iterdir()) != [path]
    assert [predict(path)] == list(tmp_path.iterdir())


def test_pending_edits_are_kept_and_never_reach_a_new_file(tmp_path):
    path, crashed = predict(tmp_path / "open/f.gpkg"), tmp_path / "crashed/f.gpkg"
    with closing(sqlite3.connect(path)) as qgis:
        qgis.executescript("PRAGMA journal_mode = WAL; DELETE FROM detections")
        for ending in "", "-wal":
            write(Path(f"{crashed}{ending}"), Path(f"{path}{ending}").read_bytes())
        for file in path, crashed:
            with pytest.raises(AerodetError, match="pending"):
                predict(file)
    assert len(pyogrio.raw.read(predict(crashed, overwrite=True))[2]) == 2


@pytest.mark.parametrize("name", DETECTIONS)
def test_an_edit_during_the_job_loses_neither_file(tmp_path, name):
    path, edited = predict(tmp_path / name), {}

    def scenes():
        yield "a", SHIPS
        edit(path)
        edited.update(
            {f: data for f, data in contents(tmp_path).items() if ".partial" not in str(f)}
        )

    with pytest.raises(AerodetError, match=r"new output is in .*_new"):
        predict(path, scenes())
    assert edited.items() <= contents(tmp_path).items()
    [kept] = tmp_path.rglob("*_new")
    assert (kept / (name if path.suffix else "Task1_ship.txt")).stat().st_size


@pytest.mark.parametrize("name", DETECTIONS)
@pytest.mark.parametrize("stored", ["g{}", "0123abcd"])
def test_a_link_is_written_through(tmp_path, name, stored):
    link, target = tmp_path / name, tmp_path / "store" / stored.format(Path(name).suffix)
    link.symlink_to(target)
    before = contents(predict(link).parent / "store")
    predict(link, [("a", SHIPS[:1])])
    assert link.is_symlink() and target.exists() and contents(target.parent) != before


def test_an_input_is_never_replaced(tmp_path):
    labels, empty = write(tmp_path / "data/val.json", "[]"), write(tmp_path / "data/a.txt", "")
    (link := tmp_path / "link.json").symlink_to(labels)
    (hard := tmp_path / "hard.json").hardlink_to(labels)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/val").symlink_to(labels.parent)
    scene = write(tmp_path / "scene.png", "pixels")
    write(tmp_path / "scene.prj", "system")
    vrt = write(
        tmp_path / "all.vrt", '<SourceFilename relativeToVRT="1">scene.png</SourceFilename>'
    )
    found = predict(tmp_path / "f.json")
    for out, source in [
        *((labels, labels), (link, labels), (labels, link), (hard, labels), (found, found)),
        *((labels, labels.parent), (empty, labels.parent), (labels, tmp_path / "linked")),
        *((tmp_path / "scene.shp", scene), (scene, vrt)),
    ]:
        with pytest.raises(AerodetError, match="never replaced"):
            check_output(out, [None, "dota_v1_val", source], overwrite=True)


@pytest.mark.parametrize("name", DETECTIONS)
def test_an_output_may_lie_in_the_input_folder(tmp_path, name):
    check_destination(predict(tmp_path / name), on_map=True, inputs=[tmp_path])


def test_a_place_that_cannot_be_written_is_refused_at_once(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for path in write(tmp_path / "file", "") / "a.json", tmp_path, tmp_path / "loop":
        with pytest.raises(AerodetError):
            check_output(path, overwrite=True)


def test_other_programs_ignore_the_checksum(tmp_path):
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    for _ in range(2):
        for name in "a.json", "a.yaml", "a.html", "a":
            write_output(tmp_path / name, '{"a": 1}\n')
        with writing(tmp_path / "a.png") as partial:
            Image.fromarray(pixels).save(partial)
    assert json.loads((tmp_path / "a.json").read_text()) == {"a": 1}
    assert yaml.safe_load((tmp_path / "a.yaml").read_text()) == {"a": 1}
    Image.open(tmp_path / "a.png").verify()
    assert (np.array(Image.open(tmp_path / "a.png")) == pixels).all()
    assert zipfile.ZipFile(predict(tmp_path / "f.zip")).testzip() is None
    with pytest.raises(AerodetError, match="is text"):
        write_output(tmp_path / "a.gpkg", "{}")


def test_dotas_devkit_reads_the_same_numbers_from_task_files_and_a_zip(tmp_path):
    def parsed(text):  # as the devkit does: by single spaces, and with no blank line
        return [[*map(float, line.strip().split(" ")[1:])] for line in text.splitlines()]

    folder = predict(tmp_path / "f")
    assert {path.name for path in folder.iterdir()} == {"Task1_ship.txt", "Task1_plane.txt"}
    zipped = zipfile.ZipFile(predict(tmp_path / "f.zip")).read("Task1_ship.txt").decode()
    expected = [[0.75, *corners] for corners in SHIPS.corners.reshape(-1, 8).round(2).tolist()]
    assert parsed((folder / "Task1_ship.txt").read_text()) == parsed(zipped) == expected


def test_onnx_reads_the_checksum_as_metadata(tmp_path):
    onnx = pytest.importorskip("onnx")
    for _ in range(2):
        with writing(tmp_path / "a.onnx") as partial:
            onnx.save(onnx.ModelProto(metadata_props=[{"key": "classes", "value": "a"}]), partial)
    keys = [entry.key for entry in onnx.load(tmp_path / "a.onnx").metadata_props]
    assert keys == ["classes", "aerodet checksum"]


def test_more_classes_than_open_files(tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr("aerodet.formats.task1._LINES_PER_WRITE", 1)
    classes = [f"c{n}" for n in range(1200)]
    found = Objects.from_boxes([(9, 9, 4, 2, 0)] * 1200, classes)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, limits[0]), limits[1]))
    try:
        write_detections(tmp_path, [("a", found), ("b", found)], classes)
        read = read_detections(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [sorted(part.classes) for part in read.images.values()] == [sorted(classes)] * 2
