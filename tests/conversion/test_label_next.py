"""The list of what to label next."""

import csv

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely

from aerodet import api
from aerodet.conversion.label_next import Candidate, candidates, shortlist, uncertainty
from aerodet.data.layouts import training_splits
from aerodet.errors import AerodetError
from aerodet.formats.areas import Area
from aerodet.formats.map_reading import read_objects
from aerodet.geometry.objects import Objects
from aerodet.inference import Predictor, Settings
from aerodet.scenes.raster import Raster
from tests.inference.test_areas_and_counts import Fixed
from tests.miniatures import write_geotiff


def test_uncertainty_peaks_at_the_threshold():
    scores = np.array([0.1, 0.2, 0.3, 0.4, 0.7, 1])
    assert uncertainty(scores, np.full(6, 0.4)) == pytest.approx([0, 0, 0.5, 1, 0.5, 0])
    assert np.isfinite([uncertainty(scores, np.full(6, end)) for end in (0, 1)]).all()


def test_an_area_sums_the_uncertainty_of_the_detections_centred_in_it():
    boxes = [[x, 40, 8, 4, 0] for x in (10, 60, 70, 150, 305)]
    found = Objects.from_boxes(boxes, list("aabab"), [0.4, 0.7, 0.2, 1, 0.6])
    first, last = candidates("x", (300, 90), found, {"a": 0.4, "b": 0.2}, 110)
    assert (first.window, last.window) == ((0, 0, 100, 90), (200, 0, 300, 90))
    assert [*first.uncertainty, *last.uncertainty] == pytest.approx([1.5, 1, 0, 0.5])
    assert candidates("x", (300, 90), found[:0], {"a": 0.4}) == shortlist([]) == []


def test_a_common_class_does_not_fill_the_list():
    sums = {"cars": [9, 0], "more cars": [10, 0], "few cars": [1, 0], "a ship": [0, 2]}
    ranked = shortlist([Candidate(name, None, np.array(own)) for name, own in sums.items()], 3)
    assert [entry.image for entry in ranked] == ["more cars", "a ship", "cars"]


@pytest.fixture
def model():
    backend = Fixed((10, 0.7, 0), (30, 0.3, 0))
    return Predictor(backend, Settings(thresholds=(0.4,)), ["=1+1"])


def test_the_table_counts_near_misses_and_keeps_names_as_text(model, tmp_path):
    image = write_geotiff(tmp_path / "new/=a.tif")
    outcome = api.predict(model, image, tmp_path / "pre", to="yolo")
    assert (outcome.detections, outcome.label_next) == (1, ("=a",))
    with (tmp_path / "pre/label_next.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert row == {"rank": "1", "image": "'=a", "uncertainty": "1.0", "main_class": "'=1+1"}


def test_the_layer_serves_as_an_area_and_is_never_taken_for_objects(model, tmp_path):
    image = write_geotiff(tmp_path / "a.tif")
    out = api.predict(model, image, tmp_path / "pre.gpkg", to="gpkg").path
    _, _, shapes, columns = pyogrio.raw.read(out, "label_next")
    assert [column.tolist() for column in columns] == [[1], ["a"], [1], ["=1+1"]]
    assert shapely.from_wkb(shapes[0]).contains(
        shapely.from_wkb(pyogrio.raw.read(out, "labels")[2][0])
    )
    with Raster(image) as raster:
        assert Area(out).on(raster).area == pytest.approx(raster.width * raster.height)
    assert len(training_splits(tmp_path)[0].labels["a"]) == 1
    assert len(read_objects(out)[0]) == 1


def test_a_prediction_saves_what_the_command_writes(model, tmp_path):
    image = write_geotiff(tmp_path / "new/a.tif")
    for to, name in ("cvat", "annotations.xml"), ("coco", "annotations/instances_default.json"):
        whole = api.predict(model, image, tmp_path / f"all_{to}", to=to).path
        with rasterio.open(image) as file:
            one = model.predict(file).save(tmp_path / to, to=to)
        assert (one / name).read_text() == (whole / name).read_text()
    with pytest.raises(AerodetError, match="only in memory"):
        model.predict(np.full((99, 99), 9, np.uint8)).save(tmp_path / "array", to="dota")
    (tmp_path / "cvat/annotations.xml").write_text("corrected")
    with pytest.raises(AerodetError, match="--overwrite"):
        model.predict(image).save(tmp_path / "cvat", to="cvat")
