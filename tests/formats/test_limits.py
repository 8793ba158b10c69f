"""Files that are too large, too deep or damaged in odd ways get one short message."""

import json
import os
import zipfile

import numpy as np
import pytest
import shapely

from aerodet.data.checking import check
from aerodet.data.layouts import read_labels
from aerodet.errors import AerodetError
from aerodet.formats import limits, task1
from aerodet.formats.detections import read_detections
from aerodet.formats.patches import patches_from_names, read_manifest
from tests import fuzz
from tests.miniatures import bndbox, write, write_geotiff, xml

BOX = "10 10 50 10 50 30 10 30"
LINE = f"a 0.9 {BOX}\n"
ALIASES = "names: [a]\nx0: &x0 [a]\n" + "".join(
    f"x{n + 1}: &x{n + 1} [*x{n}, *x{n}]\n" for n in range(40)
)


def read(target, folder, name=None, old=None, new=""):
    """Read a target's valid sample, with `old` or else the whole of one file replaced by `new`."""
    files = fuzz.prepare(fuzz.TARGETS[target], folder)
    if name:
        write(folder / name, files[name].decode().replace(old, new) if old else new)
    fuzz.TARGETS[target].read(folder, True)


@pytest.mark.parametrize(
    ("name", "reader", "limit"),
    [
        ("labelTxt/a.txt", read_labels, 200_000_000),
        ("a.xml", read_labels, 200_000_000),
        ("a.json", read_labels, 10_000_000_000),
        ("a.geojson", read_labels, 10_000_000_000),
        ("a.json", read_detections, 10_000_000_000),
        ("Task1_a.txt", read_detections, 10_000_000_000),
        ("manifest.json", read_manifest, 10_000_000_000),
    ],
)
def test_a_file_over_its_size_is_not_read(tmp_path, name, reader, limit):
    path = write(tmp_path / name, "<annotation>")
    os.truncate(path, limit + 1)  # sparse
    with pytest.raises(AerodetError, match=f"{name}: .* the limit of {limit:,}"):
        reader(path)
    path.unlink()


@pytest.mark.parametrize(
    ("limit", "target", "message"),
    [
        ("OBJECTS", "dota", "a.txt: .* 1 lines"),
        ("OBJECTS", "voc", "a.xml: .* 1 objects"),
        ("OBJECTS", "coco", "a.json: .* 1 objects"),
        ("OBJECTS", "geojson", "a.geojson: .* 1 objects"),
        ("FEATURES", "geopackage", "a.gpkg: .* 1 features"),
        ("FEATURES", "shapefile", "a.shp: .* 1 features"),
        ("CLASSES", "dota", "a.txt: .* 1 classes"),
        ("CLASSES", "yolo", "classes.txt: .* 1 classes"),
        ("CLASSES", "coco", "a.json: .* 1 classes"),
        ("CLASSES", "zip", "a.zip: .* 1 classes"),
    ],
)
def test_counts(tmp_path, monkeypatch, limit, target, message):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(AerodetError, match=message):
        read(target, tmp_path)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("dota", "labelTxt/a.txt"),
        ("yolo", "classes.txt"),
        ("yolo-yaml", "data.yaml"),
        ("voc", "Annotations/a.xml"),
        ("coco", "a.json"),
        ("geojson", "a.geojson"),
        ("coco-results", "a.json"),
        ("geojson-results", "a.geojson"),
        ("manifest", "manifest.json"),
    ],
)
def test_the_length_of_a_class_name(tmp_path, target, name):
    read(target, tmp_path, name, "ship", "x" * 128)
    with pytest.raises(AerodetError, match=f"{name}.* limit of 128 characters"):
        read(target, tmp_path, name, "ship", "x" * 129)


@pytest.mark.parametrize(
    ("target", "name", "old", "new", "message"),
    [
        ("dota", "labelTxt/a.txt", "ship", "\x01", "the class is empty"),
        ("dota", "labelTxt/a.txt", "60", "1e15", r"within the limit of 1e\+15"),
        ("dota", "labelTxt/a.txt", "60", "1" * 200_000 + "x", "is not a number"),
        ("yolo-yaml", "data.yaml", None, ALIASES, "aliases written out.* 1,000,000"),
        ("yolo-yaml", "data.yaml", None, "names: &a [*a]", "limit of 100 levels"),
        ("yolo-yaml", "data.yaml", None, "names:\n" + "- " * 2000, "limit of 100 levels"),
        ("yolo-yaml", "data.yaml", None, "nc: 1" + "\n" * 10**6, "limit of 1,000,000"),
        ("yolo-yaml", "data.yaml", None, "nc: 10001", "limit of 10,000 classes"),
        ("yolo-yaml", "data.yaml", "0:", f"? {'9' * 5000}\n  :", "'names' must be"),
        ("yolo-yaml", "data.yaml", "ship", r'"\UFFFFFFFF"', "not valid YAML"),
        ("yolo-yaml", "data.yaml", "images", "x" * 256, "255 for a name"),
        ("yolo-yaml", "list.txt", "images", "x/" * 3000, "limit of 1,000 bytes"),
        ("voc", "Annotations/a.xml", "<size>", "<a>" * 100, "limit of 100 levels"),
        ("coco", "a.json", "200", "[" * 200_000, "nested deeper"),
        ("coco", "a.json", "200", "9" * 5000, "more digits"),
        ("coco", "a.json", None, '"file_name"' + '"bbox":[' * 100_000, "not JSON"),
        ("coco", "a.json", "old", r"\u0000", "is not a path"),
        ("coco", "a.json", "ship", r"\ud800", "is not text"),
        ("geojson", "a.geojson", "15.0006", "1e308", "expected a closed polygon"),
        ("geojson", "a.geojson", "15.0006", "1e400", "expected a closed polygon"),
        ("geojson", "a.geojson", "15.0006", "9" * 400, "expected a closed polygon"),
        ("shapefile", "a.prj", None, b'LOCAL_CS["\xff"]', "not UTF-8"),
        ("task1", "Task1_a.txt", "60", "1e308", r"limit of 1e\+39"),
        ("task1", "Task1_a.txt", None, "a" * 3_000_000, "1,000,000 characters in a line"),
        ("task1", "Task1_a.txt", None, b"\xff", "not UTF-8"),
        ("coco-results", "a.json", "60", "1e308", r"limit of 1e\+39"),
        ("geojson-results", "a.geojson", "0.9", '"high"', "'high' is not a number"),
        ("geojson-results", "a.geojson", "36.1445", "136", "cannot be projected"),
        ("manifest", "manifest.json", "60", "NaN", "nan is not a number"),
        ("manifest", "manifest.json", "1.0", "0", "bad offset or scale"),
        ("manifest", "manifest.json", '"car"', '["car"]', "damaged"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_odd_content_is_refused(tmp_path, target, name, old, new, message):
    name_in_message = "a.shp" if name == "a.prj" else name
    with pytest.raises(AerodetError, match=f"{name_in_message}.*{message}") as caught:
        read(target, tmp_path, name, old, new)
    assert len(str(caught.value)) < 500


def test_xml_declares_and_loads_nothing(tmp_path):
    other = write(tmp_path / "other.dtd", '<!ENTITY e "boat">').as_uri()
    labels = xml([("ship&e;", bndbox(1, 1, 9, 9), 0)])
    for inside in f'<!ENTITY e SYSTEM "{other}">', '<!ATTLIST object a CDATA "x">':
        with pytest.raises(AerodetError, match="may not declare"):
            read_labels(write(tmp_path / "a.xml", f"<!DOCTYPE annotation [{inside}]>{labels}"))
    file = write(tmp_path / "a.xml", f'<!DOCTYPE annotation SYSTEM "{other}">{labels}')
    assert read_labels(file)["a"].classes.tolist() == ["ship"]


def test_a_zip_is_measured_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(task1, "MAX_BYTES", 5000)
    for method, message in (zipfile.ZIP_DEFLATED, "limit of 5,000"), (zipfile.ZIP_BZIP2, "Deflate"):
        with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
            for name in "ab" if method == zipfile.ZIP_DEFLATED else "a":
                archive.writestr(f"Task1_{name}.txt", LINE * 100)
        with pytest.raises(AerodetError, match=f"a.zip: .*{message}"):
            read_detections(tmp_path / "a.zip")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_are_counted_across_blocks(tmp_path, monkeypatch, end):
    monkeypatch.setattr(task1, "_BLOCK", 50)
    text = (LINE * 7 + "\n" * 120 + f"my scene 0.5 {BOX}\n" + LINE).replace("\n", end)
    found = read_detections(write(tmp_path / "Task1_a.txt", text)).images
    assert {image: len(objects) for image, objects in found.items()} == {"a": 8, "my scene": 1}
    with pytest.raises(AerodetError, match=r"Task1_a.txt:130: "):
        read_detections(write(tmp_path / "Task1_a.txt", text + "x"))


def test_a_diverged_detectors_boxes_are_still_read(tmp_path):
    file = write(tmp_path / "Task1_a.txt", LINE + LINE.replace("50", "3e38"))
    assert len(read_detections(file).images["a"]) == 2


def test_a_patch_name_with_endless_digits_is_none():
    with pytest.raises(AerodetError, match="not named like a patch"):
        patches_from_names([f"a__1__{'9' * 5000}___0"], "devkit")


def test_a_repeated_error_does_not_list_every_class(tmp_path):
    write_geotiff(tmp_path / "images/a.tif")
    write(tmp_path / "labels/a.txt", "10000 0.5 0.5 0.2 0.2")
    write(tmp_path / "data.yaml", "val: images\nnc: 10000")
    [error] = check(tmp_path).messages("error")
    assert error.endswith("99 class_99 and 9900 more.")


def test_a_polygon_may_have_any_number_of_vertices(tmp_path):
    ring = shapely.get_coordinates(shapely.Point(100, 50).buffer(20, quad_segs=10_000))
    document = json.loads(fuzz.coco_sample()["a.json"])
    document["annotations"] = [
        {"image_id": 17, "category_id": 1, "segmentation": [ring.ravel().tolist()]}
    ]
    [objects] = read_labels(write(tmp_path / "a.json", json.dumps(document))).values()
    np.testing.assert_allclose(objects.boxes[:, :4], [[100, 50, 40, 40]], atol=1e-3)
