"""Labels through every writer and back, and what each format's files say."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely
import yaml
from pycocotools.coco import COCO

from aerodet.conversion.converting import convert
from aerodet.data.layouts import find_splits, training_splits
from aerodet.errors import AerodetError
from aerodet.formats import dota
from aerodet.formats.registry import WRITTEN_FORMATS
from aerodet.geometry.objects import Objects
from aerodet.scenes.raster import Raster
from tests.miniatures import QUADS, UTM, write, write_geotiff, write_image, write_split

CLASSES = ["=1+1", '<b>&"x', "no", "007", "船"]


def objects():
    """Rectangles that face every way, one listed counter-clockwise, and one that is none."""
    boxes = Objects.from_boxes([[30 + 17 * n, 50, 12, 30, 47 * n] for n in range(8)], "").corners
    others = [[[60, 10], [20, 10], [20, 20], [60, 20]], [[110, 5], [150, 8], [140, 25], [112, 18]]]
    return Objects.from_corners([*boxes, *others], CLASSES * 2, difficult=[0, 1] * 5)


def add_raster(folder, name, labels, east):
    place = UTM[1] @ rasterio.Affine.translation(east, 0)
    write_geotiff(folder / "images" / f"{name}.tif", transform=place)
    dota.write_labels(folder / "labelTxt" / f"{name}.txt", labels)


@pytest.fixture
def data(tmp_path):
    for number, split in enumerate(["train", "val", "test"]):
        add_raster(tmp_path / "data" / split, "north/a b.1", objects(), 2000 * number)
        add_raster(tmp_path / "data" / split, "empty", Objects.empty(), 2000 * number + 1000)
    return tmp_path / "data"


def read(root):
    return {name: source.read() for name, source in find_splits(root).items()}


def ious(a, b):
    a, b = shapely.polygons(a.corners), shapely.polygons(b.corners)
    shared = shapely.area(shapely.intersection(a, b, grid_size=1e-6))
    return shared / (shapely.area(a) + shapely.area(b) - shared)


@pytest.mark.parametrize("to", WRITTEN_FORMATS)
def test_splits_boxes_classes_and_flags_come_back(data, tmp_path, aerodet_command, to):
    said = aerodet_command("convert", data, "--to", to, "--out", tmp_path / "out")
    assert "val: 10 objects in 2 images" in said
    splits = read((tmp_path / "out").rename(tmp_path / "moved"))
    assert list(splits) == ["train", "val", "test"]
    for name, split in splits.items():
        assert {key: len(part) for key, part in split.labels.items()} == {
            "north/a b.1": 10,
            "empty": 0,
        }
        back = split.labels["north/a b.1"]
        assert back.classes.tolist() == CLASSES * 2
        assert ious(back, objects()).min() > 0.999
        np.testing.assert_allclose(back.corners[:8], objects().corners[:8], atol=1e-3)
        first_sides = back.corners[:, :2].mean(1), objects().corners[:, :2].mean(1)
        np.testing.assert_allclose(*first_sides, atol=1e-3)
        assert back.difficult.tolist() == ([0] * 10 if to == "yolo" else [0, 1] * 5)
        for image in split.images:
            assert image.path.samefile(data / name / "images" / f"{image.id}.tif")
    assert ("15 difficult objects become ordinary" in said) == (to == "yolo")


@pytest.mark.parametrize("to", WRITTEN_FORMATS)
def test_real_labels_come_back(real_data, tmp_path, to):
    source = real_data / ("few_labels/marina/labelled" if to == "gpkg" else "dota/scenes")
    convert(source, tmp_path, to)
    (before,), (after,) = read(source).values(), read(tmp_path).values()
    for name, labels in before.labels.items():
        assert after.labels[name].classes.tolist() == labels.classes.tolist()
        assert (ious(after.labels[name], labels) > 0.99).all()


def test_the_files_hold_a_box_as_worked_by_hand(tmp_path):
    """The second box is 40 by 10 about (79, 62), turned by 36.87° counter-clockwise."""
    data = write_split(tmp_path / "data", {"a": ["car", "big ship"]})
    for to in set(WRITTEN_FORMATS) - {"gpkg"}:
        convert(data, tmp_path / to, to)

    box = ElementTree.parse(tmp_path / "cvat/annotations.xml").findall("image/box")[1]
    numbers = [float(box.get(key)) for key in ("xtl", "ytl", "xbr", "ybr", "rotation")]
    assert numbers == pytest.approx([59, 57, 99, 67, 323.13], abs=1e-3)

    (task,) = json.loads((tmp_path / "label-studio/tasks.json").read_text())
    assert task["data"] == {"image": "/data/local-files/?d=label-studio/images/a.png"}
    value = task["annotations"][0]["result"][1]["value"]
    numbers = [value[key] for key in ("x", "y", "width", "height", "rotation")]
    assert numbers == pytest.approx([30, 70, 20, 10, 323.13], abs=1e-3)

    coco = COCO(tmp_path / "coco/annotations/instances_default.json")
    entry = coco.anns[2]
    assert (entry["bbox"], entry["segmentation"]) == ([60, 46, 38, 32], [QUADS[1]])
    assert coco.cats[entry["category_id"]]["name"] == "big ship"
    assert entry["area"] == 400

    described = yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())
    assert described == {"train": "images", "val": "images", "names": {0: "big ship", 1: "car"}}
    line = np.loadtxt(tmp_path / "yolo/labels/a.txt")[1]
    assert line == pytest.approx([0, 0.3, 0.7, 0.46, 0.46, 0.49, 0.54, 0.33, 0.78])
    assert training_splits(tmp_path / "yolo")[1] is None

    assert (tmp_path / "dota/labelTxt/a.txt").read_text().split()[18] == "big-ship"


@pytest.mark.parametrize("to", ["yolo", "coco", "labelme"])
def test_upright_labels_stay_upright(tmp_path, to):
    write_image(tmp_path / "data/a.png")
    write(tmp_path / "data/a.csv", "filename,xmin,ymin,xmax,ymax,class\na.png,10,10,50,30,car\n")
    convert(tmp_path / "data", tmp_path / "out", to)
    (source,) = find_splits(tmp_path / "out").values()
    assert source.read().labels["a"].corners.ravel() == pytest.approx(QUADS[0])
    assert source.kind == "horizontal" or '"rectangle"' in (source.path / "a.json").read_text()


def test_yolo_cuts_only_the_boxes_for_which_ultralytics_would_drop_the_image(tmp_path):
    boxes = [[5, 50, 20, 10, 0], [-5, 50, 20, 10, 0], [-50, 50, 20, 10, 0]]
    add_raster(tmp_path / "data", "a", Objects.from_boxes(boxes, "car"), 0)
    convert(tmp_path / "data", tmp_path / "out", "yolo")
    xs = np.loadtxt(tmp_path / "out/labels/a.txt")[:, 1:5:2] * 200
    np.testing.assert_allclose(xs, [[-5, 15], [0, 5]])


def test_unlabelled_images_do_not_become_background_nor_shared_ones_a_leak(tmp_path):
    train = write_split(tmp_path / "data/train", {"a": ["car"], "b": ["car"]})
    for name in "cde":
        write_image(train / "images" / f"{name}.png")
    write(tmp_path / "data/val/labelTxt/b.txt", "")
    (tmp_path / "data/val/images").mkdir()
    (tmp_path / "data/val/images/b.png").symlink_to(train / "images/b.png")
    assert convert(tmp_path / "data", tmp_path / "out", "coco").images == {"train": 1, "val": 1}


def test_a_geopackage_has_an_object_of_two_rasters_once(tmp_path):
    for name, east in ("a", 0), ("b", 150):
        add_raster(
            tmp_path / "data", name, Objects.from_boxes([175 - east, 50, 20, 9, 30], "car"), east
        )
    convert(tmp_path / "data", tmp_path / "out", "gpkg")
    assert list(map(len, read(tmp_path / "out")["all"].labels.values())) == [1, 1]


def test_a_geopackage_alone_is_read_beside_its_rasters(data):
    convert(data / "val", data / "val/boxes.gpkg", "gpkg")
    assert len(read(data / "val/boxes.gpkg")["all"].labels["north/a b.1"]) == 10


def test_an_export_from_label_studio_takes_the_place_of_the_tasks(data, tmp_path):
    convert(data / "val", tmp_path / "out", "label-studio")
    tasks = json.loads((tmp_path / "out/tasks.json").read_text())
    assert all((tmp_path / "out/previews" / f"{n}.jpg").is_file() for n in ("empty", "north/a b.1"))
    for task in tasks:
        del task["annotations"][0]["result"][1:]
    write(tmp_path / "out/project-1-at-2025-01-01.json", json.dumps(tasks))
    images = read(tmp_path / "out")["all"].images
    assert sorted((i.path.suffix, len(i.objects)) for i in images) == [(".tif", 0), (".tif", 1)]


@pytest.mark.parametrize(("to", "suffix"), [("dota", ".vrt"), ("cvat", ".tif")])
def test_vrts_and_world_files_keep_their_pixels_and_place(tmp_path, to, suffix):
    data = write_split(tmp_path / "data", {"a": ["car"]})
    write(data / "images/a.pgw", "0.5\n0\n0\n-0.5\n500000\n4000000\n")
    write(data / "images/a.prj", rasterio.CRS.from_string(UTM[0]).to_wkt())
    rasterio.shutil.copy(write_geotiff(tmp_path / "b.tif"), data / "images/b.vrt", driver="VRT")
    write(data / "labelTxt/b.txt", "")
    convert(data, tmp_path / "deep/out", to)
    with Raster(tmp_path / "deep/out/images/a.png") as a:
        assert a.resolution == pytest.approx(0.5, rel=0.01)
    with Raster(tmp_path / f"deep/out/images/b{suffix}") as b:
        assert b.georeference and (b.read() == 90).all()


def test_images_are_linked_or_copied_as_the_drive_allows(data, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError

    for method, is_link in ("hardlink_to", True), ("symlink_to", False):
        monkeypatch.setattr(Path, method, refuse)
        convert(data / "val", tmp_path / "out", "dota")
        image = tmp_path / "out/images/empty.tif"
        assert image.is_symlink() == is_link
        assert image.read_bytes() == (data / "val/images/empty.tif").read_bytes()


def test_what_cannot_be_written_is_refused_and_leaves_nothing(data, tmp_path):
    plain = write_split(tmp_path / "plain", {"a": ["car"]})
    odd = write_image(tmp_path / "odd/a.png").parent
    write(odd / "a.csv", "filename,xmin,ymin,xmax,ymax,class\na.png,10,10,50,30,car;\n")
    wide = write_split(tmp_path / "wide", {"a": ["car"]})
    write_image(wide / "images/a.png", 33_000, 1)
    for source, out, to, cause in [
        (plain, "out", "gpkg", "no georeference"),
        (plain, "out.json", "coco", "writes a folder"),
        (plain, "out", "voc", "Choose from"),
        (data, "out.gpkg", "gpkg", "cannot hold the splits"),
        (odd, "out", "dota", "cannot hold the class"),
        (odd, "odd/out", "yolo", "there twice"),
        (wide, "out", "labelme", "too large"),
    ]:
        with pytest.raises(AerodetError, match=cause):
            convert(source, tmp_path / out, to)
        assert not (tmp_path / out).exists()


def test_converting_needs_no_pytorch(data, tmp_path):
    script = (
        "import sys; from aerodet import api\n"
        f"for to in {WRITTEN_FORMATS}: api.convert(*sys.argv[1:], to)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, data, tmp_path / "out"], check=True)
    assert sorted(path.name for path in (tmp_path / "out/val").iterdir()) == [
        "images",
        "labels.gpkg",
    ]
