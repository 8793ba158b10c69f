"""From scenes to patches, and from the patches' detections to a score."""

import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest

from aerodet.formats import dota
from aerodet.geometry import Objects

SQUARE = "10 10 50 10 50 30 10 30"


@pytest.fixture
def scenes(tmp_path):
    """Scenes of 100 x 300 pixels, with names that invite confusion and one ship each."""
    pixels = np.random.default_rng(0).integers(0, 256, (100, 300, 3), np.uint8)
    for name in "a.v1", "a.v2", "b__1__0___0", "north/c", "south/c":
        path = tmp_path / "scenes/images" / f"{name}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), pixels)
        ship = Objects.from_boxes([(200, 50, 30, 10, 30)], "ship")
        dota.write_labels(tmp_path / "scenes/labelTxt" / f"{name}.txt", ship)
    return tmp_path / "scenes"


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("size_1024_overlap_200", ""),
        ("size_512_overlap_100", "--size 512 --overlap 100"),
        ("size_1024_overlap_500_scales_0.5_1_1.5", "--overlap 500 --scales 0.5,1,1.5"),
    ],
)
def test_split_equals_mmrotates(real_data, tmp_path, aerodet_command, key, options):
    expected = json.loads((real_data / "dota/scenes/expected_split.json").read_text())[key]
    aerodet_command("split", real_data / "dota/scenes", "--out", tmp_path, *options.split())
    counts = {}
    for path in (tmp_path / "labelTxt").iterdir():
        flags = [line.split()[-1] for line in path.read_text().splitlines()]
        counts[path.stem] = {"objects": len(flags), "truncated": flags.count("2")}
    assert counts == expected
    assert {path.stem for path in (tmp_path / "images").iterdir()} == expected.keys()


def test_patches_hold_the_scenes_pixels_and_padding(scenes, tmp_path, aerodet_command):
    out = tmp_path / "patches"
    aerodet_command("split", scenes, "--out", out, "--size", 128, "--overlap", 32)
    patch = cv2.imread(str(out / "images/north/c__128__172___0.png"))
    assert (patch[:100] == cv2.imread(str(scenes / "images/north/c.png"))[:, 172:]).all()
    assert patch[100:].tolist() == [[[104, 116, 124]] * 128] * 28
    entry = json.loads((out / "manifest.json").read_text())["patches"]["north/c__128__172___0"]
    assert entry == {"scene": "north/c", "offset": [172, 0], "scale": 1}


@pytest.mark.parametrize("merged", ["merged", "merged.json"])
@pytest.mark.parametrize("how", ["--manifest", "--names"])
def test_split_merge_score(scenes, tmp_path, aerodet_command, how, merged):
    patches, found, result = tmp_path / "patches", tmp_path / "found", tmp_path / "score.json"
    aerodet_command("split", scenes, "--out", patches, "--size", 128, "--overlap", 32)
    lines = [
        f"{path.relative_to(patches / 'labelTxt').with_suffix('')} 0.9 {line.rsplit(' ', 2)[0]}"
        for path in patches.rglob("*.txt")
        for line in path.read_text().splitlines()
    ]
    found.mkdir()
    (found / "Task1_Ship.txt").write_text("\n".join(lines))
    assert "aerodet merge" in aerodet_command("score", scenes, found, status=1)
    where = patches / "manifest.json" if how == "--manifest" else "mmrotate"
    printed = aerodet_command("merge", found, how, where, "--out", tmp_path / merged)
    assert "Kept 5 of 10" in printed
    aerodet_command("score", scenes, tmp_path / merged, "--json", result)
    saved = json.loads(result.read_text())
    assert (saved["images"], saved["per_class"], saved["AP50:95"]) == (5, {"ship": 1}, 1)


def test_images_without_labels_give_patches_without_labels(scenes, tmp_path, aerodet_command):
    aerodet_command("split", scenes / "images/north", "--out", tmp_path / "out")
    written = sorted(path.name for path in (tmp_path / "out").rglob("*"))
    assert written == ["c__1024__0___0.png", "images", "manifest.json"]


def test_split_never_replaces_or_half_writes(scenes, tmp_path, aerodet_command):
    assert "not empty" in aerodet_command("split", scenes, "--out", scenes, status=1)
    out, image = tmp_path / "out", scenes / "images/south/c.png"
    assert "above 0" in aerodet_command("split", scenes, "--out", out, "--scales", "0", status=2)
    image.write_bytes(image.read_bytes()[:20_000])
    assert "c.png" in aerodet_command("split", scenes, "--out", out, "--size", 256, status=1)
    assert not list(out.glob("*"))


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        ("a__1__0___0", [], "--manifest or --names"),
        ("a__1024__0___0", ["--names", "devkit"], "mmrotate's"),
        ("a__0.5__0___0", ["--names", "mmrotate"], "devkit's"),
        ("a", ["--names", "devkit"], "not named like a patch"),
    ],
)
def test_merge_does_not_guess(tmp_path, aerodet_command, image, options, message):
    (tmp_path / "Task1_ship.txt").write_text(f"{image} 0.9 {SQUARE}")
    command = "merge", tmp_path, "--out", tmp_path / "out", *options
    assert message in aerodet_command(*command, status=1 if options else 2)


def test_merge_keeps_its_input(tmp_path, aerodet_command):
    (tmp_path / "Task1_ship.txt").write_text(f"a__1__5___5 0.9 {SQUARE}")
    for source in tmp_path, tmp_path / "Task1_ship.txt":
        aerodet_command(
            "merge", source, "--names", "devkit", "--out", tmp_path, "--overwrite", status=1
        )


def test_score_refuses_classes_that_share_nothing(scenes, tmp_path, aerodet_command):
    (tmp_path / "Task1_0.txt").write_text(f"a.v1 0.9 {SQUARE}")
    assert "only ship" in aerodet_command("score", scenes, tmp_path, status=1)


def test_benchmark_name_brings_its_protocol_and_classes(tmp_path, aerodet_command, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    (tmp_path / "DOTA/val/labelTxt").mkdir(parents=True)
    (tmp_path / "DOTA/val/labelTxt/P1.txt").write_text(f"{SQUARE} ship 0")
    (tmp_path / "Task1_ship.txt").write_text(f"P1 0.9 {SQUARE}")
    aerodet_command("score", "dota_v1_val", tmp_path, "--json", tmp_path / "score.json")
    saved = json.loads((tmp_path / "score.json").read_text())
    assert (saved["protocol"], saved["mAP"]) == ("dota-v1.0", pytest.approx(1 / 15))


def test_split_of_a_data_set_keeps_its_splits(scenes, tmp_path, aerodet_command):
    for split in "train", "val":
        shutil.copytree(scenes, tmp_path / "data" / split)
    aerodet_command("split", tmp_path / "data", "--out", tmp_path / "out", "--size", 320)
    assert [p.parent.name for p in sorted(tmp_path.glob("out/*/manifest.json"))] == ["train", "val"]


def test_the_commands_need_no_torch(scenes, tmp_path):
    (tmp_path / "Task1_ship.txt").write_text(f"a.v1__1024__0___0 0.9 {SQUARE}")
    script = """
import sys
from aerodet.cli import main
for line in "split scenes --out p", "merge . --manifest p --out m.zip", "score scenes m.zip":
    main(line.split(), standalone_mode=False)
assert not {"torch", "detectron2"} & sys.modules.keys()
"""
    script = f"import os, aerodet; os.chdir({str(tmp_path)!r})\n{script}"
    subprocess.run([sys.executable, "-c", script], check=True)
