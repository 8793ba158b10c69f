"""Predict, count, score and draw as a new user does, mistakes included."""

import json
import re

import numpy as np
import pytest
import shapely
from PIL import Image

from aerodet import api
from aerodet.errors import AerodetError
from aerodet.formats.detections import write_detections
from aerodet.geometry import Objects
from aerodet.inference import Backend, Predictor, RawDetections, Settings
from aerodet.visualization import scenes
from tests.planning.ground import write_area, write_site
from tests.test_counting import square, write_shapes

# Two ships on the left and one on the right.
BOXES = np.array([(30.0, 30, 20, 10, 0), (30, 70, 20, 10, 0), (100, 30, 20, 10, 0)])


class Faint(Backend):
    """Finds the ships at confidences under 0.3, and a fainter false positive."""

    def start(self, tiles):
        boxes, scores = np.vstack([BOXES, (30, 110, 9, 9, 0)]), np.array([0.25, 0.24, 0.23, 0.1])
        return lambda: [RawDetections(boxes, scores, np.zeros(4, int)) for _ in tiles]

    def identity(self):
        return {}


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A model with thresholds, in a working folder with `site/ortho.tif` and `left.geojson`."""
    monkeypatch.chdir(tmp_path)
    ships = Objects.from_boxes(BOXES, "ship")
    write_site(tmp_path / "site", 128, ships, ships)
    write_area(tmp_path / "left.geojson", 0, 0, 64, 128)
    return Predictor(Faint(), Settings(tile=128, overlap=0, thresholds=(0.2, 0.5)), ["ship", "car"])


@pytest.fixture
def legend(aerodet_command, monkeypatch):
    def draw(*arguments):
        texts = []
        monkeypatch.setattr(scenes, "add_legend", lambda image, own: texts.extend(own) or image)
        aerodet_command("visualize", "site/ortho.tif", "--out", "pictures", *arguments)
        return texts

    return draw


def test_an_output_replaces_only_its_own_kind(model, aerodet_command, tmp_path):
    for name in "found.gpkg", "keep.gpkg", "keep.csv", "keep.json":
        api.predict(model, "site/ortho.tif", name)
    for command, name in [
        ("count found.gpkg --out", "keep.gpkg"),
        ("count found.gpkg --out", "keep.csv"),
        ("convert site --to gpkg --out", "keep.gpkg"),
        ("score site found.gpkg --json", "keep.json"),
        ("check site --json", "keep.json"),
    ]:
        before = (tmp_path / name).read_bytes()
        assert "another kind" in aerodet_command(*command.split(), name, status=1)
        assert (tmp_path / name).read_bytes() == before
        aerodet_command(*command.split(), name, "--overwrite")
        aerodet_command(*command.split(), name)
        with pytest.raises(AerodetError, match="another kind"):
            api.predict(model, "site/ortho.tif", name)
        api.predict(model, "site/ortho.tif", name, overwrite=True)


@pytest.mark.parametrize(
    ("name", "predicted", "given"),
    [
        ("f.gpkg", "left.geojson", ()),
        ("f.geojson", "left.geojson", ()),
        ("f", None, ("--area", "left.geojson")),
    ],
)
def test_labels_on_other_ground_are_no_misses(
    model, aerodet_command, legend, tmp_path, name, predicted, given
):
    api.predict(model, "site/ortho.tif", name, area=predicted)
    assert "2 of 3 labels" in aerodet_command("score", "site", name, "--json", "s.json", *given)
    result = json.loads((tmp_path / "s.json").read_text())
    assert (result["AP50"], result["per_class_objects"]["ship"]) == (1, 2)
    outside, *judged = legend("--labels", "site", "--detections", name, *given)
    assert outside.startswith("outside") and judged == [
        "hits (2)",
        "misses (0)",
        "false positives (0)",
    ]
    write_area(tmp_path / "far.geojson", 500, 0, 600, 99)
    assert "none of the 3" in aerodet_command(
        "score", "site", name, "--area", "far.geojson", status=1
    )


@pytest.mark.parametrize("name", ["f.gpkg", "f.shp", "f", "f.json", "f.zip"])
def test_every_format_is_counted_and_drawn_at_the_models_thresholds(model, legend, name):
    outcome = api.predict(model, "site/ortho.tif", name)
    assert outcome.counts["ship"] == api.count(outcome).totals["ship"] == 3
    assert api.count(name, min_score=0.245).totals["ship"] == 1
    assert legend("--detections", name) == ["ship (3)"]


def test_thresholds_do_not_outlive_their_detections(model, tmp_path):
    api.predict(model, "site/ortho.tif", "f.json")
    write_detections(
        tmp_path / "g.json", [("a", Objects.from_boxes(BOXES, "ship", 0.25))], ["ship"]
    )
    (tmp_path / "g.json").replace(tmp_path / "f.json")
    assert api.count("f.json").totals == {"ship": 0}


def test_predict_prints_its_thresholds(model, aerodet_command, monkeypatch):
    monkeypatch.setattr(api, "load", lambda *_: model)
    printed = aerodet_command("predict", "run", "site/ortho.tif", "--out", "f.gpkg")
    assert "0.2 for ship, 0.5 for car" in printed
    assert api.predict("run", "site/ortho.tif", "f.gpkg").detections == 3
    assert api.evaluate("run", "site").count == (3, 3)


def test_a_folder_of_prelabels_is_counted_or_explained(model):
    api.predict(model, "site/ortho.tif", "pre", to="gpkg")
    assert api.count("pre").totals == {"ship": 3}
    api.predict(model, "site/ortho.tif", "pre", to="dota")
    with pytest.raises(AerodetError, match="aerodet check pre"):
        api.count("pre")


def test_zones_in_another_place_are_named(model, tmp_path, caplog):
    zones = write_shapes(tmp_path / "z.gpkg", [square(0, 0)], "EPSG:32634")
    places = r"lies at latitude .*longitude 15\.0.* zones at latitude .*longitude 21\.0"
    with pytest.raises(AerodetError, match=places):
        api.count(api.predict(model, "site/ortho.tif", "f.gpkg").path, zones)
    api.count(api.predict(model, "site/ortho.tif", "f.shp").path, zones)  # it has no footprint
    assert re.search(places, caplog.text)


def test_mistaken_arguments_are_explained(model, aerodet_command, tmp_path):
    for imagery in "site/ortho.tif", "site":
        printed = aerodet_command("predict", imagery, "run", "--out", "f.gpkg", status=1)
        assert "The model comes first" in printed
    (tmp_path / "run").mkdir()
    for name in "config.yaml", "checkpoint.safetensors", "validation.png":
        (tmp_path / "run" / name).touch()
    assert "--resume" in aerodet_command("predict", "run", "site", "--out", "f.gpkg", status=1)


def test_a_map_away_from_its_raster_is_explained(model, aerodet_command):
    api.predict(model, "site/ortho.tif", "maps/found.gpkg")
    printed = aerodet_command("check", "maps/found.gpkg", status=1)
    assert "in the folder of its raster, 'ortho'" in printed


def test_a_prediction_is_counted_and_saved_as_a_jpeg(model):
    found = model.predict("site/ortho.tif")
    assert api.count(found).totals == {"car": 0, "ship": 3}
    assert api.count(found, "left.geojson").in_zones.tolist() == [[2]]
    found.save("a.jpg")
    with Image.open(found.save("a.jpg")) as picture:
        assert (picture.format, np.array(picture).shape[1]) == ("JPEG", 128)


def test_mistaken_python_values_are_explained(model):
    for area in square(0, 0), shapely.box(15, 36, 15.01, 36.01), [0, 0, 9, 9]:
        with pytest.raises(AerodetError, match="in the image's pixels"):
            model.predict("site/ortho.tif", area=area)
    with pytest.raises(AerodetError, match="predict_many"):
        model.predict(["site/ortho.tif"])
    with pytest.raises(AerodetError, match="one Prediction, not list"):
        api.count([model.predict("site/ortho.tif")])
    with pytest.raises(AerodetError, match="a file of polygons, not as Polygon"):
        api.count(model.predict("site/ortho.tif"), square(0, 0))
