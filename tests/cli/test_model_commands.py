"""Train, evaluate, predict and visualize, one after the other, as a user would."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import aerodet
from aerodet.formats.detections import read_detections
from tests.models import tiny_settings

QUICK = tiny_settings(TILES__SIZE=96, TILES__OVERLAP=32, TEST__MIN_SCORE=0)


@pytest.fixture(scope="module", params=["igoformer-small", "qodetr-small"])
def run(request, aerodet_command, scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    printed = aerodet_command(
        "train", scenes, "--out", folder, "--model", request.param, "--epochs", 1, *QUICK
    )
    assert f"Plan for {request.param}" in printed and "set by TILES.SIZE" in printed
    assert "Protocol default" in printed
    return folder


def test_training_leaves_the_model_the_logs_and_the_score(run):
    assert aerodet.load(run / "model.safetensors").classes == ["boat", "truck", "wagon"]
    assert "default/AP50" in (run / "metrics.json").read_text()
    assert list(run.glob("events.out.tfevents.*"))
    assert len(list(run.glob("inference/*/score.json"))) == 1


def test_evaluate_repeats_the_score_of_training(run, aerodet_command, scenes, tmp_path):
    arguments = (
        "evaluate",
        run,
        scenes,
        "MODEL.PRECISION",
        "fp32",
        "--json",
        tmp_path / "score.json",
    )
    aerodet_command(*arguments)
    (trained,) = run.glob("inference/*/score.json")
    assert json.loads((tmp_path / "score.json").read_text()) == json.loads(trained.read_text())
    assert "11-point" in aerodet_command(*arguments, "--protocol", "dota-v1.0", "--iou", 0.3)


def test_predict_writes_what_the_python_api_returns(run, aerodet_command, scenes, tmp_path):
    images = scenes / "val" / "images"
    aerodet_command("predict", run, images, "--out", tmp_path / "found")
    written = read_detections(tmp_path / "found").images
    expected = aerodet.load(run).predict(images / "scene001.tif", min_score=0)
    assert sorted(written) == ["scene000", "scene001"]
    np.testing.assert_allclose(
        np.sort(written["scene001"].scores), np.sort(expected.scores), atol=1e-4
    )

    sources = "--labels", scenes / "val", "--detections", tmp_path / "found", "--min-score", 0
    aerodet_command("visualize", images, *sources, "--out", tmp_path / "pictures")
    drawn, plain = (
        np.array(Image.open(p))
        for p in (tmp_path / "pictures/scene000.png", images / "scene000.tif")
    )
    assert 0.02 < (drawn[:128] != plain).any(-1).mean() < 1


def test_a_failed_prediction_keeps_the_earlier_files(run, aerodet_command, scenes, tmp_path):
    aerodet_command("predict", run, scenes / "val" / "images", "--out", tmp_path / "found")
    before = {path: path.read_bytes() for path in (tmp_path / "found").iterdir()}
    (tmp_path / "broken.png").write_text("not an image")
    printed = aerodet_command(
        "predict", run, tmp_path / "broken.png", "--out", tmp_path / "found", status=1
    )
    assert "broken.png" in printed
    assert {path: path.read_bytes() for path in (tmp_path / "found").iterdir()} == before


def test_mistakes_get_one_message_before_training_starts(run, aerodet_command, scenes, tmp_path):
    def refused(data, *more):
        arguments = "train", data, "--out", tmp_path / "out", "--model", "igoformer", *more, *QUICK
        lines = aerodet_command(*arguments, status=1).splitlines()
        assert not (tmp_path / "out").exists()
        assert [line.startswith("Error: ") for line in lines] == [True]
        return lines[0]

    assert "nowhere" in refused(tmp_path / "nowhere")
    assert "holds another model" in refused(scenes, "--weights", run)
    assert "no such model file" in refused(scenes, "--weights", tmp_path / "none.safetensors")
    assert "Did you mean" in refused(scenes, "SOLVER.LR", "1")
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "val/labelTxt/scene001.txt").write_text("gsd:1\n1 1 9 1 9 5 1 boat 0\n")
    assert "scene001.txt:2" in refused(data)
    (data / "train/images/scene002.tif").unlink()
    assert "scene002" in refused(data)


def test_a_folder_without_splits_is_scored_on_what_was_held_out(aerodet_command, scenes, tmp_path):
    aerodet_command("train", scenes / "train", "--out", tmp_path, "--epochs", 0.1, *QUICK)
    moved = shutil.copytree(scenes / "train", tmp_path / "moved")

    def images(data, *more):
        aerodet_command("evaluate", tmp_path, data, "--json", tmp_path / "score.json", *more)
        return json.loads((tmp_path / "score.json").read_text())["images"]

    assert [images(moved), images(moved, "TEST.HELD_OUT_FROM", ""), images(scenes)] == [1, 4, 2]


def test_the_demo_runs_through(aerodet_command, tmp_path, monkeypatch):
    demo = sys.modules["aerodet.cli.demo"]
    monkeypatch.setattr(demo, "_TRAIN_SCENES", 2)
    monkeypatch.setattr(demo, "_VAL_SCENES", 1)
    assert "AP50" in aerodet_command("demo", "--out", tmp_path, "SOLVER.MAX_ITER", 2)
    assert Image.open(tmp_path / "demo.png").width > 300
    assert "finished run" in aerodet_command("demo", "--out", tmp_path, status=1)


def test_without_detectron2_help_works_and_the_rest_says_how_to_get_it(tmp_path):
    def without(*arguments):
        code = (
            "import sys; sys.modules.update(detectron2=None); from aerodet.cli import main; main()"
        )
        return subprocess.run(
            [sys.executable, "-c", code, *arguments], capture_output=True, text=True
        )

    assert without("train", "--help").returncode == 0
    failed = without("train", "data", "--out", str(tmp_path))
    assert failed.returncode == 1
    assert "conda-forge detectron2" in failed.stderr
    assert "Traceback" not in failed.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["SOLVER.AVERAGE_OVER", "-1"], "SOLVER.AVERAGE_OVER must be from 0 to 1"),
        (["INPUT.MOSAIC", "5"], "INPUT.MOSAIC must be from 0 to 1"),
        (["--epoch", "3"], "'--epoch' is not a config key. Options (see --help)"),
    ],
)
def test_a_wrong_setting_is_named(scenes, tmp_path, aerodet_command, settings, message):
    command = "train", scenes, "--out", tmp_path, *tiny_settings(), *settings
    assert message in aerodet_command(*command, status=1)
