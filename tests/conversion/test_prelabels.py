"""`predict --to`: detections as a data set to correct and train on."""

import json

import numpy as np
import pytest
import rasterio

from aerodet import api
from aerodet.conversion.label_output import LabelOutput
from aerodet.data.layouts import training_splits
from aerodet.errors import AerodetError
from aerodet.formats.registry import WRITTEN_FORMATS
from aerodet.geometry.objects import Objects
from aerodet.inference import Predictor, Settings
from aerodet.scenes.scene import Header
from tests.inference.test_areas_and_counts import Fixed
from tests.miniatures import write, write_geotiff


@pytest.fixture
def model():
    backend = Fixed((10, 0.25, 0), (30, 0.15, 0), (50, 0.55, 1), (70, 0.65, 1))
    return Predictor(backend, Settings(thresholds=(0.2, 0.6)), ["=1+1", '<b>&"x'])


@pytest.fixture
def images(tmp_path):
    return write_geotiff(tmp_path / "new/images/a.tif").parents[1]


@pytest.mark.parametrize("to", WRITTEN_FORMATS)
def test_train_reads_the_detections_above_the_models_thresholds(
    model, images, tmp_path, aerodet_command, monkeypatch, to
):
    monkeypatch.setattr(api, "load", lambda *_: model)
    for _ in range(2):  # an unchanged output is replaced
        said = aerodet_command("predict", "model", images, "--to", to, "--out", tmp_path / "pre.v2")
    assert "Wrote 2 detections" in said
    (image,) = training_splits(tmp_path / "pre.v2")[0].images
    assert image.id == "a" and image.path.samefile(images / "images/a.tif")
    assert image.objects.classes.tolist() == ['<b>&"x', "=1+1"]
    np.testing.assert_allclose(image.objects.corners, model.predict(image.path).corners, atol=1e-3)


def test_label_studio_gets_predictions_with_their_scores(model, images, tmp_path):
    api.predict(model, images, tmp_path / "pre", to="label-studio", min_score=0.5)
    (task,) = json.loads((tmp_path / "pre/tasks.json").read_text())
    assert "annotations" not in task
    assert [region["score"] for region in task["predictions"][0]["result"]] == [0.65, 0.55]


def test_corrections_are_not_replaced_and_the_model_does_not_run(model, images, tmp_path):
    api.predict(model, images, tmp_path / "pre", to="dota")
    corrected = write(tmp_path / "pre/labelTxt/a.txt", "")
    model.backend.shapes.clear()
    with pytest.raises(AerodetError, match=r"a\.txt: was changed"):
        api.predict(model, images, tmp_path / "pre", to="dota")
    with pytest.raises(AerodetError, match="holds the input"):
        api.predict(model, tmp_path / "pre/images", tmp_path / "pre", to="dota", overwrite=True)
    assert not corrected.read_text() and not model.backend.shapes


def test_an_incomplete_run_goes_beside_the_earlier_output(model, images, tmp_path):
    api.predict(model, images, tmp_path / "pre", to="coco")
    write(images / "images/b.tif", "no image")
    outcome = api.predict(model, images, tmp_path / "pre", to="coco")
    assert outcome.path == tmp_path / "pre_incomplete"
    assert list(training_splits(outcome.path)[0].labels) == ["a"]


def test_options_that_would_spoil_the_labels_are_refused(model, images, tmp_path):
    with pytest.raises(AerodetError, match="--mosaic"):
        api.predict(model, images, tmp_path / "pre", to="yolo", mosaic="all")
    with pytest.raises(AerodetError, match="there twice"):
        api.predict(model, images, images / "pre", to="yolo")


def test_label_studio_gets_no_prediction_that_it_would_refuse(images, tmp_path):
    boxes = Objects.from_boxes([[198, 50, 20, 10, 180], [100, 50, 20, 10, 180]], "car")
    output = LabelOutput(tmp_path / "pre", "label-studio", predicted=True)
    output.write({"all": {"a": (Header.read(images / "images/a.tif"), boxes)}}, ["car"], True)
    (task,) = json.loads((tmp_path / "pre/tasks.json").read_text())
    cut, whole = (region["value"] for region in task["predictions"][0]["result"])
    assert cut["points"] == [[100, 55], [94, 55], [94, 45], [100, 45]]
    assert (whole["x"], whole["rotation"]) == (55, 180)


def test_a_prediction_saves_what_the_command_writes(tmp_path):
    model = Predictor(Fixed((10, 0.7, 0), (30, 0.3, 0)), Settings(thresholds=(0.4,)), ["=1+1"])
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
