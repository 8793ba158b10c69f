"""Every reader gives the same result however an editor saved the file."""

import json
import re
import unicodedata

import numpy as np
import pytest

from aerodet.data.layouts import scoring_split
from tests.miniatures import bndbox, write, write_geotiff, xml

RING = [
    [500005, 3999995],
    [500025, 3999995],
    [500025, 3999985],
    [500005, 3999985],
    [500005, 3999995],
]
COCO = {
    "images": [{"id": 1, "file_name": "scene 1.tif"}],
    "categories": [{"id": 1, "name": "NAME"}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [10, 10, 40, 20]}],
}
GEOJSON = {
    "type": "Feature",
    "crs": {"type": "name", "properties": {"name": "EPSG:32633"}},
    "properties": {"class": "NAME"},
    "geometry": {"type": "Polygon", "coordinates": [RING]},
}
FILES = {
    "dota": {"labelTxt/scene 1.txt": "gsd:1\n10 10 50 10 50 30 10 30 NAME 0\n"},
    "yolo": {
        "labels/scene 1.txt": "0 0.15 0.2 0.2 0.2\n",
        "data.yaml": "train: images\nval: images\nnames:\n  0: NAME\n",
    },
    "voc": {"Annotations/scene 1.xml": xml([("NAME", bndbox(10, 10, 50, 30), 0)])},
    "coco": {"annotations/all.json": json.dumps(COCO, indent=1)},
    "vector": {"labels/all.geojson": json.dumps(GEOJSON, indent=1)},
}
SAVED = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "tabs": lambda text: re.sub(r"(?<=[\d:,]) |(?m:^ +)", "\t", text),
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
}


def read(root, files, classes=None):
    write_geotiff(root / "images" / "scene 1.tif")
    for path, text in files.items():
        write(root / path, text)
    objects = scoring_split(root, classes).labels["scene 1"]
    np.testing.assert_allclose(objects.boxes, [[30, 20, 40, 20, 0]], atol=1e-6)
    return objects.classes.tolist()


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("format", FILES)
def test_text_as_editors_save_it(tmp_path, format, saved):
    name = "réservoir 油罐"
    files = {path: SAVED[saved](text.replace("NAME", name)) for path, text in FILES[format].items()}
    assert read(tmp_path, files) == [name]


@pytest.mark.parametrize("format", FILES)
def test_letter_case_of_files_and_classes(tmp_path, format):
    files = {p.upper(): text.replace("NAME", "Storage Tank") for p, text in FILES[format].items()}
    assert read(tmp_path, files, ["storage-tank"]) == ["storage-tank"]
