"""Whole runs of a shrunken model. Where a verdict is needed, a stand-in finds the white boxes."""

import json
import logging

import numpy as np
import pytest
import shapely

import aerodet
from aerodet import api
from aerodet.engine import trainer as trainers
from aerodet.engine.calibrating_trainer import CalibratingTrainer
from aerodet.engine.model_file import ModelFile
from aerodet.engine.run_folder import RunFolder
from aerodet.errors import AerodetError
from aerodet.geometry import Objects
from tests.models import Blobs, stand_in, tiny_settings
from tests.planning.ground import by_model, lattice, write_area, write_site

SMALL = {"TILES__SIZE": 128, "SOLVER__IMS_PER_BATCH": 1, "MODEL__IGOFORMER__ROI_SIZE": 2}
BRIEF = tiny_settings(SOLVER__MAX_ITER=10, SOLVER__CHECKPOINT_PERIOD=2, **SMALL)


def upright(objects):
    return Objects.from_boxes(objects.boxes * [1, 1, 1, 1, 0], "ship")


LABELS = upright(lattice(0, 0, 300, 300, 50, (24, 16)))


@pytest.fixture
def seeing(monkeypatch):
    build = trainers.build_predictor
    monkeypatch.setattr(trainers, "build_predictor", lambda cfg, _, c: build(cfg, Blobs(), c))


def train(site, out, overrides=BRIEF, **options):
    return api.train(site, out, "igoformer-small", overrides=overrides, **options)


def stop_at(step):
    def progress(what, done, total):
        if what.startswith("Training") and done == step:
            raise KeyboardInterrupt

    return progress


def trained_area(run):
    (text,) = json.loads(ModelFile.open(run).config["TEST.PROVENANCE"])["trained"].values()
    return shapely.from_wkt(text)


def test_unlabelled_objects_keep_their_ground_out_of_training(tmp_path, seeing, caplog):
    caplog.set_level(logging.INFO)
    others = upright(lattice(400, 0, 700, 700, 50, (24, 16)))
    site = write_site(tmp_path / "site", 700, LABELS, Objects.concatenate([LABELS, others]))
    report = train(site, tmp_path / "run")
    assert "taken as partly labelled" in caplog.text
    assert trained_area(tmp_path / "run").bounds[2] < 350
    assert "recall 100%" in str(report) and report.count.true == report.count.found
    assert aerodet.load(tmp_path / "run").thresholds() == {"ship": pytest.approx(0.45, abs=0.1)}


def test_empty_ground_becomes_background_and_the_run_resumes_exactly(tmp_path, seeing):
    stray = Objects.from_boxes([(600, 600, 24, 16, 0)], "ship")
    site = write_site(tmp_path / "site", 700, LABELS, Objects.concatenate([LABELS, stray]))
    train(site, tmp_path / "whole")
    area = trained_area(tmp_path / "whole")
    assert area.area > 0.6 * 700**2 and not area.intersects(shapely.Polygon(stray.corners[0]))

    for step in 3, 5, 8:  # before the survey, in its step and after it
        with pytest.raises(KeyboardInterrupt):
            train(site, tmp_path / "run", resume=True, progress=stop_at(step))
    train(site, tmp_path / "run", resume=True)
    first, second = (tmp_path / name / "model.safetensors" for name in ("whole", "run"))
    assert first.read_bytes() == second.read_bytes()


def test_a_box_that_was_deleted_from_a_map_becomes_background(tmp_path, seeing):
    deleted = Objects.from_boxes([(600, 600, 24, 16, 0)], "ship")
    shown = Objects.concatenate([LABELS, deleted])
    train(write_site(tmp_path / "site", 700, by_model(LABELS), shown), tmp_path / "run")
    assert trained_area(tmp_path / "run").contains(shapely.Polygon(deleted.corners[0]))


def test_a_run_in_epochs_keeps_its_length_and_curve_past_the_survey(tmp_path, seeing, caplog):
    site = write_site(tmp_path / "site", 700, LABELS, LABELS)
    options = {"overrides": tiny_settings(SOLVER__CHECKPOINT_PERIOD=2, **SMALL), "epochs": 6}
    with pytest.raises(KeyboardInterrupt):
        train(site, tmp_path / "run", progress=stop_at(25), **options)
    stopped = ModelFile.open(tmp_path / "run/checkpoint.safetensors")
    steps, period = stopped.config["SOLVER.MAX_ITER"], stopped.state["eval_period"]
    assert stopped.state["background"] and (24 // period + 1) * period < steps
    area = write_area(tmp_path / "area.geojson", 0, 0, 300, 300)
    with pytest.raises(AerodetError, match="not those that it began with"):
        train(site, tmp_path / "run", resume=True, area=area, **options)
    caplog.set_level(logging.INFO)
    train(site, tmp_path / "run", resume=True, **options)
    assert (
        f"Step {(24 // period + 1) * period}: held-out" in caplog.text
        and f"Step {steps}: held-out" in caplog.text
    )


def test_a_timed_run_resumes_with_its_steps_and_fails_if_it_finds_nothing(tmp_path, monkeypatch):
    site = write_site(tmp_path / "site", 300, LABELS, LABELS)
    monkeypatch.setattr(trainers.Trainer, "seconds_per_step", lambda *_: 100)
    build = trainers.build_predictor
    monkeypatch.setattr(trainers, "build_predictor", lambda cfg, _, c: build(cfg, Blobs(0), c))
    options = {"overrides": tiny_settings(SOLVER__CHECKPOINT_PERIOD=2, **SMALL), "minutes": 12}
    with pytest.raises(KeyboardInterrupt):
        train(site, tmp_path / "run", progress=stop_at(3), **options)
    steps = ModelFile.open(tmp_path / "run/checkpoint.safetensors").config["SOLVER.MAX_ITER"]
    assert 4 <= steps <= 7
    monkeypatch.setattr(trainers.Trainer, "seconds_per_step", lambda *_: 1)
    with pytest.raises(AerodetError, match="is not usable"):
        train(site, tmp_path / "run", resume=True, **options)
    assert ModelFile.open(tmp_path / "run").config["SOLVER.MAX_ITER"] == steps


def test_a_clearly_better_earlier_model_is_the_one_kept(tmp_path, seeing, monkeypatch):
    site, kept = write_site(tmp_path / "site", 300, LABELS, LABELS), {}
    predict = CalibratingTrainer._predict

    def worse_at_the_end(self):
        predictions = predict(self)
        if self._steps_done not in kept:
            kept[self._steps_done] = {k: v.clone() for k, v in self.result.state_dict().items()}
            del predictions.tiles[: 100 * (self._steps_done == 10)]
        return predictions

    monkeypatch.setattr(CalibratingTrainer, "_predict", worse_at_the_end)
    train(site, tmp_path / "run", [*BRIEF, "TEST.EVAL_PERIOD", 4])
    saved = ModelFile.open(tmp_path / "run").tensors("model")
    same = {
        step: all(np.array_equal(saved[k], own[k]) for k in saved) for step, own in kept.items()
    }
    assert same == {4: False, 8: True, 10: False}
    assert (tmp_path / "run/validation.png").exists()


@pytest.mark.parametrize(("sees_up_to", "max_tile"), [(512, 512), (256, 0)])
def test_larger_tiles_are_kept_unless_they_lose_accuracy(
    tmp_path, monkeypatch, sees_up_to, max_tile
):
    class Limited(Blobs):
        def forward(self, inputs):
            images = [item["image"] for item in inputs]
            shown = [image * (max(image.shape) <= sees_up_to) for image in images]
            return super().forward([i | {"image": s} for i, s in zip(inputs, shown, strict=True)])

    build = trainers.build_predictor
    monkeypatch.setattr(trainers, "build_predictor", lambda cfg, _, c: build(cfg, Limited(), c))
    site = write_site(tmp_path / "site", 300, LABELS, LABELS)
    overrides = tiny_settings(SOLVER__MAX_ITER=1, SOLVER__IMS_PER_BATCH=1)
    assert "recall 100%" in str(train(site, tmp_path / "run", overrides))
    assert ModelFile.open(tmp_path / "run").config["TEST.MAX_TILE"] == max_tile


def test_a_folder_in_use_or_with_the_users_files_is_left_alone(tmp_path, scenes):
    with RunFolder(tmp_path / "busy").locked(), pytest.raises(AerodetError, match="another run"):
        train(scenes, tmp_path / "busy")
    for name in "config.yaml", "metrics.json":
        (file := tmp_path / name[0] / name).parent.mkdir()
        file.write_text("mine")
        with pytest.raises(AerodetError, match=name):
            train(scenes, file.parent)
        assert file.read_text() == "mine"


def test_overwrite_spares_the_weights_that_the_run_starts_from(tmp_path, scenes):
    (weights := tmp_path / "model_previous.safetensors").write_text("weights")
    with pytest.raises(AerodetError, match="is an input"):
        train(scenes, tmp_path, weights=weights, overwrite=True)


def test_few_upright_labels_get_igoformer_with_upright_boxes(tmp_path):
    site = write_site(tmp_path / "site", 300, LABELS, LABELS)
    report = api.train(site, tmp_path / "run", overrides=[*BRIEF, "SOLVER.MAX_ITER", 3])
    assert ModelFile.open(tmp_path / "run").config["RECIPE"] == "igoformer-small" and report.upright
    for upright_boxes in True, False:
        model = aerodet.load(tmp_path / "run", overrides=["TEST.UPRIGHT_BOXES", upright_boxes])
        angles = model.predict(site / "ortho.tif", 0).boxes[:, 4]
        assert np.allclose(np.sin(np.radians(2 * angles)), 0, atol=1e-6) == upright_boxes


def test_a_models_own_boxes_earn_no_accuracy_and_no_narrower_interval(tmp_path, seeing):
    steps = [*BRIEF, "SOLVER.MAX_ITER", 1]
    train(site := write_site(tmp_path / "site", 300, LABELS, LABELS), tmp_path / "a", steps)
    first = ModelFile.open(tmp_path / "a").config
    written = api.get_config(tmp_path / "a/config.yaml")
    assert list(written.TEST.THRESHOLDS) == first["TEST.THRESHOLDS"] != []
    assert trainers.Trainer(written, overwrite=True).cfg.TEST.THRESHOLDS == ()

    (site / "labels.geojson").unlink()
    api.predict(stand_in(Blobs(99), ["ship"]), site / "ortho.tif", site / "found.gpkg")
    report = train(site, tmp_path / "b", steps, weights=tmp_path / "a")
    assert report.to_json()["model_made_labels"] == report.count.true
    assert "not accuracy" in str(report) and "recall 100%" not in str(report)
    low, high = ModelFile.open(tmp_path / "b").config["TEST.COUNT_ERROR"]
    assert low < first["TEST.COUNT_ERROR"][0] and high > first["TEST.COUNT_ERROR"][1]

    assert "is unknown" in str(train(site, tmp_path / "c", steps))
    assert aerodet.load(tmp_path / "c").settings.count_error == ()
