"""Writing and reading detections in each format."""

import json
import zipfile

import numpy as np
import pytest
from pytest import approx

from aerodet.errors import AerodetError
from aerodet.formats.detections import read_detections, write_detections
from aerodet.geometry import Objects, envelopes

SHIP = Objects.from_boxes([(100, 50, 40, 20, 30)], "ship", 0.9)
LINE = "a.v1 0.9 77.68 51.34 112.32 31.34 122.32 48.66 87.68 68.66\n"
OUTPUTS = ["found", "found_v1.5", "found.zip", "found.JSON"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fields(line):
    image, *numbers = line.split(" ")
    return [image, *map(float, numbers)]


def test_task_files(tmp_path):
    write_detections(tmp_path / "1", [("a.v1", SHIP)], ["ship", "car"])
    assert fields((tmp_path / "1/Task1_ship.txt").read_text()) == fields(LINE)
    assert (tmp_path / "1/Task1_car.txt").read_text() == ""
    write_detections(tmp_path / "2", [("a.v1", SHIP)], ["ship"], upright=True)
    upright = fields((tmp_path / "2/Task2_ship.txt").read_text())
    assert upright == ["a.v1", 0.9, 77.68, 31.34, 122.32, 68.66]


@pytest.mark.parametrize("name", ["found", "found.json"])
def test_no_detections(tmp_path, name):
    assert write_detections(tmp_path / name, [("a", Objects.empty())], ["ship"]) == 0
    assert read_detections(tmp_path / name).images == {}


@pytest.mark.parametrize("upright", [False, True])
@pytest.mark.parametrize("name", OUTPUTS)
def test_round_trip(tmp_path, name, upright):
    classes = ["storage tank", "车/bus"]
    boxes = [(100, 50, 40, 20, 30), (9, 9, 4, 2, 0)]
    found = Objects.from_boxes(boxes, classes, [0.123456789012345, 1e-7])
    assert write_detections(tmp_path / name, [("007", found)], classes, upright=upright) == 2
    read = read_detections(tmp_path / name)
    back = read.images["007"]
    assert (read.upright, back.classes.tolist()) == (upright, classes)
    assert back.scores.tolist() == found.scores.tolist()
    shape = envelopes if upright else np.asarray
    assert shape(back.corners) == approx(shape(found.corners), abs=0.005)


@pytest.mark.parametrize("name", OUTPUTS)
def test_failed_run_keeps_the_earlier_output(tmp_path, name):
    def failing():
        yield "b", SHIP
        raise KeyboardInterrupt

    write_detections(tmp_path / name, [("a", SHIP)], ["ship"])
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        write_detections(tmp_path / name, failing(), ["ship"])
    assert contents(tmp_path) == before


def test_other_results_in_the_folder_are_refused(tmp_path):
    write_detections(tmp_path, [("a", SHIP)], ["ship"])
    with pytest.raises(AerodetError, match="Task1_ship"):
        write_detections(tmp_path, [("a", SHIP)], ["ship"], upright=True)


@pytest.mark.parametrize("name", ["found.gpkg", "found.geojson", "found.kml"])
def test_other_formats_are_refused(tmp_path, name):
    with pytest.raises(AerodetError, match=r"not supported|rasters that a map needs"):
        write_detections(tmp_path / name, [("a", SHIP)], ["ship"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("extra", "files"), [("Storage Tank", 15), ("helipad", 18)])
def test_submission_has_every_class_and_no_empty_file(tmp_path, extra, files):
    write_detections(tmp_path / "a.zip", [("a.v1", SHIP)], ["ship", extra])
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        texts = {name: archive.read(name).decode() for name in archive.namelist()}
    assert (len(texts), texts["Task1_ship.txt"]) == (files, LINE)
    assert "Task1_storage-tank.txt" in texts
    assert all(len(text.split(" ")) == 10 for text in texts.values())
    assert len(read_detections(tmp_path / "a.zip").images["a.v1"]) == 1


@pytest.mark.parametrize(
    "detections",
    [
        [("my scene", SHIP)],
        [("north/c", SHIP)],
        [("P1__1024__0___0", SHIP)],
        [("a", SHIP.with_corners(SHIP.corners * np.nan))],
        [],
    ],
)
def test_submission_that_the_server_would_reject(tmp_path, detections):
    with pytest.raises(AerodetError):
        write_detections(tmp_path / "a.zip", detections, ["ship"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    ["\ufeff" + LINE, LINE.replace("\n", "\r\n"), LINE.replace(" ", "\t"), f"\n {LINE[:-1]}  \n\n"],
)
def test_task_files_as_people_save_them(tmp_path, text):
    (tmp_path / "task1_ship.TXT").write_bytes(text.encode())
    (tmp_path / "._Task1_ship.txt").write_bytes(b"\xff")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("results/Task1_ship.txt", text)
        archive.writestr("__MACOSX/results/._Task1_ship.txt", b"\xff")
    for path in tmp_path, tmp_path / "task1_ship.TXT", tmp_path / "a.zip":
        assert read_detections(path).images["a.v1"].corners == approx(SHIP.corners, abs=0.005)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("Task1_a.txt", LINE + "a 0.9 1 2 3 4", r"Task1_a.txt:2: expected"),
        ("Task1_a.txt", LINE.replace("0.9", "nan"), r"Task1_a.txt:1: expected"),
        ("Task2_a.txt", "a 0.9 100 100 20 20", r"Task2_a.txt:1: .* not a width"),
        ("Task2_a.txt", LINE, r"Task2_a.txt:1: .*xmin"),
        ("a.zip", LINE, "cannot be read as a zip"),
        ("a.json", "[\n{", r"a.json:2: "),
        ("a.json", '{"images": []}', "label file"),
        ("a.json", "[3]", "detection 1"),
        ("a.json", '[{"image_id": 1, "category_id": 1}]', "which class category_id 1"),
        ("a.json", '[{"image_id": 1, "category_name": "a"}]', "'bbox' is missing"),
    ],
)
def test_broken_files_name_the_place(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(AerodetError, match=message):
        read_detections(tmp_path / name)


def test_coco_results_with_five_values(tmp_path):
    entry = {"image_id": "a", "category_name": "ship", "bbox": [100, 50, 40, 20, 30], "score": 0.9}
    (tmp_path / "a.json").write_text(json.dumps([entry]))
    read = read_detections(tmp_path / "a.json")
    assert not read.upright
    assert read.images["a"].corners.ravel() == approx(np.array(LINE.split()[2:], float), abs=0.005)
