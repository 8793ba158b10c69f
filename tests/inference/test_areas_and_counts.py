"""Settings that training fits, and predicting and scoring in a part of a scene."""

import json
from dataclasses import replace

import numpy as np
import pyogrio.raw
import pytest
import shapely

from aerodet import api
from aerodet.errors import AerodetError
from aerodet.formats.records import LabelledImage, Split
from aerodet.geometry import Objects
from aerodet.inference import Backend, Predictor, RawDetections, Settings
from aerodet.inference.validation import predict_split
from aerodet.scenes.tiles import Window
from tests.inference.test_job import BOX, NORTH_UP, read_with_gdal, write_scene
from tests.models import Blobs, stand_in
from tests.oracles import assert_same_boxes


class Fixed(Backend):
    """Gives the same detections, each (x, score, class), for every tile."""

    def __init__(self, *rows):
        x, scores, classes = np.transpose(rows)
        boxes = np.column_stack([x, *np.tile([[20], [10], [4], [0]], len(x))])
        self.detections, self.shapes = RawDetections(boxes, scores, classes.astype(int)), []

    def start(self, tiles):
        self.shapes += [tile.shape[:2] for tile in tiles]
        return lambda: [self.detections] * len(tiles)

    def identity(self):
        return {}


def write_polygons(path, *bounds, **columns):
    """Write rectangles that are given in the pixels of `write_scene`."""
    shapes = [shapely.box(*NORTH_UP @ box[:2], *NORTH_UP @ box[2:]) for box in bounds]
    values = [np.array(column, object) for column in columns.values()]
    place = {"geometry_type": "Polygon", "crs": "EPSG:32633"}
    pyogrio.raw.write(path, shapely.to_wkb(shapes), values, list(columns), **place)
    return path


def test_the_defaults_are_the_configs():
    from_config = Settings.from_config(api.default_config())
    assert replace(from_config, workers=0) == Settings()
    fitted = Settings(thresholds=(0.2, 0.5), scale=2.0, bands=(3, 2, 1))
    assert Settings.from_config(json.loads(json.dumps(fitted.stored()))) == fitted


def test_each_class_has_its_own_threshold(tmp_path, aerodet_command, monkeypatch):
    backend = Fixed((10, 0.25, 0), (30, 0.15, 0), (50, 0.55, 1), (70, 0.65, 1), (90, 0.7, 1))
    model = Predictor(backend, Settings(thresholds=(0.2, 0.6), count_error=(-0.5, 0.5)), "ab")
    scene = write_scene(tmp_path / "a.tif")
    assert model.predict(scene).scores.tolist() == [0.7, 0.65, 0.25]
    assert len(model.predict(scene, 0.1)) == 5
    assert model.with_settings(thresholds=()).predict(scene).counts == {"b": 3}
    with pytest.raises(AerodetError, match="one for each"):
        model.with_settings(thresholds=(0.5,))

    monkeypatch.setattr(api, "load", lambda *_: model)
    printed = aerodet_command("predict", "m", scene, "--out", out := tmp_path / "found.gpkg")
    assert len(read_with_gdal(out)[0]) == 3
    assert "thresholds): 3\n  a: 1\n  b: 2\nThe true total is probably between 2 and 6" in printed
    assert "probably" not in aerodet_command(
        "predict", "m", scene, "--out", out, "--min-score", 0.5
    )


def test_detections_near_the_threshold_widen_the_counts_interval(tmp_path):
    settings = Settings(thresholds=(0.4,), count_error=(-0.1, 0.1), threshold_range=(0.5, 1.5))
    scene, out = write_scene(tmp_path / "a.tif"), tmp_path / "found.gpkg"
    for scores, expected in (
        ([0.9, 0.9, 0.9, 0.1, 0.1], (2, 4)),
        ([0.9, 0.5, 0.5, 0.3, 0.3], (1, 5)),
    ):
        backend = Fixed(*((10 + 20 * n, score, 0) for n, score in enumerate(scores)))
        outcome = api.predict(Predictor(backend, settings, "a"), [scene], out)
        assert outcome.likely_total == expected
        assert outcome.detections == len(read_with_gdal(out)[0]) == 3


def test_a_model_with_low_scores_still_subdivides_its_full_tiles(tmp_path):
    backend, scene = (
        Fixed((10, 0.2, 0), (30, 0.2, 0), (50, 0.2, 0)),
        write_scene(tmp_path / "a.tif"),
    )
    Predictor(backend, Settings(queries=4), "a").predict(scene)
    assert len(backend.shapes) == 1
    Predictor(backend, Settings(queries=4, thresholds=(0.1,)), "a").predict(scene)
    assert len(backend.shapes) > 2


def test_the_scale_multiplies_the_other_enlargements(tmp_path):
    model, scene = Blobs(), write_scene(tmp_path / "a.tif")
    settings = {"INPUT__SCALE": 4, "INPUT__RESOLUTION": [1], "TEST__SCALES": [0.25]}
    assert_same_boxes(stand_in(model, **settings).predict(scene).corners, [BOX])
    assert model.seen == [(50, 100)]


def test_only_the_area_is_read(tmp_path):
    write_scene(tmp_path / "in/a.tif", size=(1000, 1000))
    write_scene(tmp_path / "in/far.tif", NORTH_UP @ NORTH_UP.translation(9000, 0))
    # The second box reaches into the area, but its centre is outside.
    model, out = Blobs(extra=[(155, 50, 20, 8, 0)]), tmp_path / "found.gpkg"
    area = write_polygons(tmp_path / "area.gpkg", (50, 10, 150, 90))
    outcome = api.predict(stand_in(model), tmp_path / "in", out, area=area)
    assert (outcome.detections, outcome.failures, len(model.seen)) == (1, {}, 1)
    assert_same_boxes(stand_in(model).predict(tmp_path / "in/a.tif", area=area).corners, [BOX])
    with pytest.raises(AerodetError, match="outside the imagery"):
        api.predict(stand_in(model), tmp_path / "in/far.tif", out, area=area)
    with pytest.raises(AerodetError, match="is an input"):
        api.predict(stand_in(model), tmp_path / "in", area, area=area, overwrite=True)


def test_given_windows_are_predicted_apart(tmp_path):
    windows = [Window(60, 30, 160, 90), Window(0, 0, 50, 50)]
    first, second = stand_in(Blobs()).predict_windows(write_scene(tmp_path / "a.tif"), windows)
    assert_same_boxes(first.corners, [BOX])
    assert not len(second)


def test_only_the_area_is_scored(tmp_path, aerodet_command, monkeypatch):
    write_scene(tmp_path / "data/a.tif", size=(1000, 1000))
    labels = (80, 40, 120, 60), (700, 700, 740, 720)
    write_polygons(tmp_path / "data/labels.gpkg", *labels, **{"class": ["a", "a"]})
    area = write_polygons(tmp_path / "area.gpkg", (50, 10, 150, 90))
    model, score = Blobs(extra=[(200, 200, 20, 8, 0)]), tmp_path / "score.json"
    monkeypatch.setattr(api, "load", lambda *_: stand_in(model))
    printed = aerodet_command("evaluate", "m", tmp_path / "data", "--area", area, "--json", score)
    result = json.loads(score.read_text())
    assert (result["AP50"], result["count"], len(model.seen)) == (1, {"true": 1, "found": 1}, 1)
    assert "1 found, 1 labelled" in printed


def test_one_run_of_the_network_is_scored_under_several_duplicate_ious(tmp_path):
    backend = Fixed((10, 0.9, 0), (13, 0.8, 0), (10.5, 0.7, 0))  # IoUs of 7/13 and 19/21
    labels = Objects.from_boxes([(10, 20, 10, 4, 0)], "a")
    split = Split([LabelledImage("a", write_scene(tmp_path / "a.tif"), labels)], ("a",))
    predictions = predict_split(Predictor(backend, Settings(), "a"), split)
    assert [predictions.score(iou).count.found for iou in (0.5, None, 1)] == [1, 2, 3]
    assert len(backend.shapes) == 1
