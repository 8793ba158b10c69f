"""No command replaces an input or someone's work, and each can be run twice."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio

from aerodet.data.generated import generate_scene
from aerodet.engine.model_file import save_model
from aerodet.engine.run_folder import RunFolder
from tests.miniatures import UTM, write
from tests.models import tiny_config, tiny_model
from tests.test_outputs import contents, sql

BOX = "1 1 9 1 9 9 1 9"
PREDICT = "predict model.safetensors scene.tif --min-score 0 --out"
# Each command with the file that it writes.
COMMANDS = [
    (f"{PREDICT} found.gpkg", "found.gpkg"),
    (f"{PREDICT} found.shp", "found.prj"),
    (f"{PREDICT} data.zip", "data.zip"),
    (f"{PREDICT} tasks.json", "tasks.json"),
    (f"{PREDICT} out", "out/Task1_boat.txt"),
    ("check data --json out.json", "out.json"),
    ("evaluate model.safetensors data --json out.json", "out.json"),
    ("score data found --json out.json", "out.json"),
    ("score data found --report out", "out/report.html"),
    ("merge patches --names devkit --out out.json", "out.json"),
    ("count found --out out.csv", "out.csv"),
    ("visualize data/images --detections found --out out", "out/scene000.png"),
]


@pytest.fixture(scope="module")
def files(tmp_path_factory, scenes):
    root = tmp_path_factory.mktemp("overwrite")
    shutil.copytree(scenes / "train", root / "data")
    write(root / "found/Task1_boat.txt", f"scene000 0.9 {BOX}")
    write(root / "patches/Task1_boat.txt", f"a__1__5___5 0.9 {BOX}")
    layout = {"width": 64, "height": 64, "count": 3, "dtype": "uint8"}
    with rasterio.open(root / "scene.tif", "w", crs=UTM[0], transform=UTM[1], **layout) as file:
        file.write(generate_scene(np.random.default_rng(0), 64, 64, 1)[0].transpose(2, 0, 1))
    cfg = tiny_config("igoformer")
    save_model(root / "model.safetensors", tiny_model("igoformer"), cfg, ["boat", "truck", "wagon"])
    return root


@pytest.fixture(autouse=True)
def run(files, tmp_path, monkeypatch, aerodet_command):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return lambda command, status=0: aerodet_command(*command.split(), status=status)


def refusal(run, command):
    before = contents(Path())
    printed = run(command, status=1)
    assert contents(Path()) == before
    return printed


@pytest.mark.parametrize(("command", "output"), COMMANDS)
def test_a_users_file_needs_overwrite_and_an_unchanged_output_does_not(run, command, output):
    mine = write(Path(output), '[{"my": "work"}]').read_bytes()
    assert "--overwrite" in refusal(run, command)
    run(f"{command} --overwrite")
    assert Path(output).read_bytes() != mine
    run(command)


def test_export_keeps_a_users_file(run):
    write(Path("model.onnx"), "mine")
    assert "--overwrite" in refusal(run, "export model.safetensors --out model.onnx")


@pytest.mark.parametrize("name", ["config.yaml", "metrics.json"])
@pytest.mark.parametrize(
    "command", ["train data --model igoformer-tiny --out run", "demo --out run"]
)
def test_training_keeps_a_users_file(run, command, name):
    write(Path("run", name), "mine: 1")
    assert name in refusal(run, command)


def test_a_second_run_stays_out_of_the_folder(run):
    with RunFolder(Path("run")).locked():
        assert "another run" in run("train data --model igoformer-tiny --out run", status=1)


def test_a_corrected_map_is_kept(run):
    run(f"{PREDICT} found.gpkg")
    sql("found.gpkg", "DELETE FROM detections WHERE fid = 1")
    assert "changed" in refusal(run, f"{PREDICT} found.gpkg")


def test_a_zip_of_images_is_kept(run):
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.write("scene.tif")
    assert "not aerodet's" in refusal(run, f"{PREDICT} data.zip")


@pytest.mark.parametrize(
    "command",
    [
        "check data --json data/labelTxt/scene000.txt",
        "evaluate model.safetensors data --json model.safetensors",
        "score data found.json --json found.json",
        "score data found --json data/labelTxt/scene000.txt",
        "merge found.json --names devkit --out found.json",
        "count found.gpkg --out found.gpkg",
        "predict model.safetensors scene.tif --area found.gpkg --out found.gpkg",
        "visualize data/images/scene000.png --detections found --out data/images",
    ],
)
def test_an_input_is_kept_even_with_overwrite(run, command):
    for name in "found.json", "found.gpkg":
        if name in command:
            run(f"{PREDICT} {name}")
    if ".png" in command:
        shutil.copy("scene.tif", "data/images/scene000.png")
    assert "Choose another" in refusal(run, f"{command} --overwrite")


def test_a_link_stays_and_its_target_is_written(run):
    Path("latest.json").symlink_to("may.json")
    for command in f"{PREDICT} latest.json", "score data found --json latest.json --overwrite":
        run(command)
    assert Path("latest.json").is_symlink() and "mAP" in json.loads(Path("may.json").read_text())
