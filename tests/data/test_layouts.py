import json
import logging
import subprocess
import sys
from pathlib import Path

import pytest

from aerodet.data.holdout import hold_out
from aerodet.data.layouts import find_splits, read_labels, scoring_split, training_splits
from aerodet.errors import AerodetError
from aerodet.formats.choices import LabelOptions
from aerodet.formats.records import collect_images
from aerodet.formats.sources import without_unlabelled
from tests.miniatures import write, write_geotiff, write_image, write_split

SHIP = "10 10 50 10 50 30 10 30 ship 0"


def ships(*names):
    return dict.fromkeys(names, ("ship",))


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("{}/images", "{}/labelTxt"),
        ("{}/Images/Images", "{}/labeltxt/labeltxt"),
        ("images/{}", "labels/{}"),
        ("images", "labelTxt/{}"),
        ("{}", "{}"),
        ("{}/images", "{}/images"),
    ],
)
def test_arrangements_of_folders(tmp_path, images, labels):
    for split in "Train", "valid":
        write_image(tmp_path / images.format(split) / f"{split}.png")
        write_image(tmp_path / images.format(split) / ".ipynb_checkpoints" / "x.png")
        write(tmp_path / labels.format(split) / f"{split}.txt", SHIP)
        write(tmp_path / labels.format(split) / "README.txt", "Some notes")
    found = [{k: len(v) for k, v in split.labels.items()} for split in training_splits(tmp_path)]
    assert found == [{"Train": 1}, {"valid": 1}]


def test_paths_relative_to_the_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(write_split(tmp_path, ships("a")) / "labelTxt")
    for path in ".", "a.txt", "..":
        assert len(scoring_split(Path(path)).labels["a"]) == 1


def test_five_scenes_keep_their_own_labels(tmp_path):
    files = ["a.v1.tif", "a.v2.tif", "b__1__0___0.png", "north/c.png", "south/c.png"]
    for x, file in enumerate(files):
        write_image(tmp_path / "images" / file)
        write(tmp_path / "labelTxt" / f"{file[:-4]}.txt", f"{x} 0 50 0 50 9 {x} 9 ship")
    for labels in scoring_split(tmp_path).labels, read_labels(tmp_path / "labelTxt"):
        found = {name: objects.corners[:, 0, 0].tolist() for name, objects in labels.items()}
        assert found == {file[:-4]: [x] for x, file in enumerate(files)}


def test_the_labels_that_suit_are_taken(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    write_split(tmp_path, ships("a"))
    document = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "x"}]}
    write(tmp_path / "coco.json", json.dumps(document))
    assert scoring_split(tmp_path).classes == ("ship",)
    assert "using the oriented dota labels, not the horizontal coco ones" in caplog.text
    assert scoring_split(tmp_path, kind="horizontal").classes == ("x",)
    assert scoring_split(tmp_path, options=LabelOptions("coco")).classes == ("x",)
    write(tmp_path / "old.json", json.dumps(document))
    with pytest.raises(AerodetError, match=r"Both .*coco.json and .*old.json"):
        find_splits(tmp_path, options=LabelOptions("coco"))
    with pytest.raises(AerodetError, match="no labels found"):
        find_splits(tmp_path, options=LabelOptions("voc"))


@pytest.mark.parametrize("part", ["__1024__{}___0", "__0.5__0___{}", "_jpg.rf.a{}f"])
def test_whole_scenes_are_held_out(tmp_path, caplog, part):
    caplog.set_level(logging.INFO)
    write_split(tmp_path, ships(*(f"P{s}{part.format(n)}" for s in range(7) for n in range(3))))
    train, val = (
        {name[:2] for name in split.labels} for split in hold_out(scoring_split(tmp_path))
    )
    assert (len(train), len(val), train & val) == (6, 1, set())
    assert "holding out 1 of 7 whole scenes" in caplog.text


def test_the_hold_out_has_objects_and_leaves_every_class_to_learn(tmp_path):
    scenes = {f"rare{n}": [f"class{n}"] for n in range(3)} | {f"empty{n}": [] for n in range(3)}
    train, val = hold_out(scoring_split(write_split(tmp_path, scenes | ships("a", "b"))))
    assert list(val.labels) in (["a"], ["b"]) and len(train.images) == 7


def test_patches_of_one_scene_are_all_trained_on(tmp_path):
    train, val = hold_out(
        scoring_split(write_split(tmp_path, ships("a__1__0___0", "a__1__824___0")))
    )
    assert (len(train.images), val) == (2, None)


def test_classes_agree_between_splits(tmp_path, caplog):
    write_split(tmp_path / "train", {"a": ["ship", "ship"], "b": ["Ship"]})
    write_split(tmp_path / "val", {"c": ["SHIP", "boat"]})
    train, val = training_splits(tmp_path)
    assert train.classes == val.classes == ("ship", "boat")
    assert [*train.labels["b"].classes, *val.labels["c"].classes] == ["ship", "ship", "boat"]
    assert "val split has objects of boat, but the train split has none" in caplog.text


def test_a_val_split_that_is_the_train_split_is_dropped(tmp_path):
    for name in "abc":
        write_image(tmp_path / "images" / f"{name}.png")
        write(tmp_path / "labels" / f"{name}.txt", "0 0.5 0.5 0.2 0.2")
    write(tmp_path / "data.yaml", "train: images\nval: images\nnc: 1")
    train, val = training_splits(tmp_path)
    assert sorted(train.labels) == list("abc") and val is None


def test_one_geotiff_with_one_vector_file_trains(tmp_path, aerodet_command):
    write_geotiff(tmp_path / "data" / "scene.tif")
    ring = [[15.0004, 36.1444], [15.0006, 36.1444], [15.0006, 36.1445], [15.0004, 36.1444]]
    feature = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}
    write(tmp_path / "data" / "ships.geojson", json.dumps(feature))
    settings = "MODEL.TIMM.WEIGHTS", "", "SOLVER.MAX_ITER", 1, "DATALOADER.NUM_WORKERS", 0
    options = "--model", "igoformer-tiny", "--format", "vector", "--device", "cpu", "--batch", 1
    output = aerodet_command(
        "train", tmp_path / "data", "--out", tmp_path / "run", *options, *settings
    )
    assert "not scored" in output and (tmp_path / "run" / "model.safetensors").is_file()


def test_real_labels_without_images(real_data):
    labels = read_labels(real_data / "dota" / "val_labels").values()
    flags = [flag for objects in labels for flag in objects.difficult]
    assert (len(labels), len(flags), sum(map(int, flags))) == (458, 28853, 1909)


def test_checking_needs_neither_torch_nor_detectron2(tmp_path):
    code = (
        "import sys; from aerodet.data.checking import check; check(sys.argv[1]);"
        "assert not {'torch', 'detectron2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, write_split(tmp_path, ships("a"))], check=True)


def test_a_label_folder_of_any_name(tmp_path):
    labels = write_split(tmp_path, ships("a")).joinpath("labelTxt").rename(tmp_path / "checked v2")
    write(tmp_path / "found/Task1_ship.txt", "a 0.9 10 10 50 10 50 30 10 30")
    assert [len(scoring_split(path).labels["a"]) for path in (tmp_path, labels)] == [1, 1]


def test_no_labels_found_names_the_files(tmp_path):
    for name in "images/a.png", "images/b.png", "export.zip":
        write(tmp_path / name, "")
    with pytest.raises(AerodetError, match=r"images/a.png and 1 more. Unpack export.zip first"):
        find_splits(tmp_path)


@pytest.mark.parametrize(("bare", "kept"), [(2, 4), (3, 2)])
def test_a_majority_without_label_files_is_not_background(tmp_path, bare, kept):
    write_split(tmp_path, {"a": ["ship"], "empty": []})
    for number in range(bare):
        write_image(tmp_path / "images" / f"{number}.png")
    assert len(without_unlabelled(scoring_split(tmp_path)).images) == kept


def test_urls_get_ids_without_their_tokens(tmp_path):
    urls = ["https://h.test/x/a.tif?token=1", "https://h.test/b.tif"]
    images = collect_images([write_image(tmp_path / "a.png"), *urls])
    assert images == {"a": tmp_path / "a.png", "h.test/x/a": urls[0], "b": urls[1]}
