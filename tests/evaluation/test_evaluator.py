"""The Detectron2 evaluator, fed with known boxes in place of a model's."""

import json
import zipfile

import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances, RotatedBoxes
from pytest import approx

from aerodet.data.catalog import load_dataset, record_objects, register, register_dota
from aerodet.data.layouts import scoring_split
from aerodet.errors import AerodetError
from aerodet.evaluation.evaluator import SceneEvaluator
from aerodet.formats import dota
from aerodet.geometry import Objects, envelopes

BOXES = [(900, 500, 40, 20, 30), (300, 300, 40, 20, 0)]


@pytest.fixture
def scene(tmp_path):
    folder = tmp_path / "scene"
    (folder / "images").mkdir(parents=True)
    cv2.imwrite(str(folder / "images/a.png"), np.zeros((1024, 1848), np.uint8))
    dota.write_labels(folder / "labelTxt/a.txt", Objects.from_boxes(BOXES, "ship"))
    return folder


def output(boxes, classes=None, size=(1024, 1024)):
    values = torch.tensor(np.array(boxes), dtype=torch.float32)
    found = Instances(size, pred_boxes=(Boxes if values.shape[1] == 4 else RotatedBoxes)(values))
    found.scores = torch.ones(len(values))
    found.pred_classes = torch.tensor(classes or [0] * len(values), dtype=torch.int64)
    return {"instances": found}


def echo_labels(folder, options=None, **metadata):
    """Evaluate a detector that returns each image's own labels."""
    register_dota("echo", folder, **metadata)
    evaluator = SceneEvaluator("echo", **(options or {}))
    for record in load_dataset("echo")[0]:
        labels = record_objects(record, evaluator.classes)
        boxes = envelopes(labels.corners) if evaluator.upright else labels.boxes
        classes = [evaluator.classes.index(name) for name in labels.classes]
        evaluator.process([record], [output(boxes, classes, (record["height"], record["width"]))])
    evaluator.evaluate()
    return evaluator.report


def test_an_object_in_two_tiles_counts_once(scene):
    register_dota("scene", scene)
    evaluator = SceneEvaluator("scene")
    tiles = [{"image_id": "a", "window": (x, 0, x + 1024, 1024)} for x in (0, 824)]
    evaluator.process(tiles, [output([BOXES[0]]), output([(76, 500, 40, 20, 30)])])
    assert evaluator.evaluate()["default"]["AP50"] == 50
    ship = evaluator.report.classes["ship"]
    assert (ship.objects, ship.detections) == (2, 1)


def test_upright_detector_under_coco(scene, tmp_path, aerodet_command):
    out = tmp_path / "results.val"
    report = echo_labels(scene, {"upright": True, "protocol": "coco", "output_dir": out})
    assert (report.mean("ap"), report.mean("angle_error")) == (1, None)
    for written in out, out / "coco_results.json":
        assert str(report) in aerodet_command("score", scene, written, "--protocol", "coco")


def test_coco_labels_keep_their_ids_and_areas(scene, tmp_path):
    box = {"image_id": 42, "category_id": 7, "bbox": [10, 10, 40, 40]}
    content = {
        "images": [{"id": 42, "file_name": "a.png"}],
        "categories": [{"id": 7, "name": "ship"}],
        "annotations": [box | {"id": 1, "area": 900}],
    }
    (scene / "coco.json").write_text(json.dumps(content))
    register("coco", lambda: scoring_split(scene / "coco.json"), protocol="coco")
    evaluator = SceneEvaluator("coco", upright=True, output_dir=tmp_path / "out")
    evaluator.process([{"image_id": "a"}], [output([(10, 10, 50, 50)])])
    metrics = evaluator.evaluate()["coco"]
    assert (metrics["AP_small"], metrics.get("AP_medium")) == (100, None)
    [written] = json.loads((tmp_path / "out/coco_results.json").read_text())
    assert written.items() >= box.items()


def test_split_without_labels_leaves_a_submission(scene, tmp_path):
    (scene / "labelTxt/a.txt").unlink()
    register_dota("test", scene, ["ship"], protocol="dota-v1.0")
    evaluator = SceneEvaluator("test", output_dir=tmp_path / "out")
    evaluator.process([{"image_id": "a"}], [output(BOXES)])
    assert evaluator.evaluate() == {}
    with zipfile.ZipFile(tmp_path / "out/submission.zip") as archive:
        assert len(archive.namelist()) == 15
        assert len(archive.read("Task1_ship.txt").splitlines()) == 2


def test_patches_are_merged_only_if_declared(scene, tmp_path, aerodet_command):
    patches = tmp_path / "patches"
    aerodet_command("split", scene, "--out", patches)

    def summary(**metadata):
        report = echo_labels(patches, **metadata)
        return report.images, report.classes["ship"].objects, report.mean("ap")

    assert summary() == (1, 2, 1)
    (patches / "manifest.json").write_text(json.dumps({"made by": "another tool"}))
    assert summary() == (2, 3, 1)
    assert summary(patch_names="mmrotate", scene_labels=scene) == (1, 2, 1)
    with pytest.raises(AerodetError, match="scene_labels"):
        summary(patch_names="mmrotate")


@pytest.mark.parametrize("options", [[], ["--overlap", 500, "--scales", "0.5,1,1.5"]])
def test_real_labels_survive_split_and_merge(real_data, tmp_path, aerodet_command, options):
    aerodet_command("split", real_data / "dota/scenes", "--out", tmp_path, *options)
    for protocol in "default", "dota-v1.0":
        report = echo_labels(tmp_path, protocol=protocol)
        assert report.images == 6
        assert [row.ap for row in report.classes.values() if row.objects] == approx(
            [1 for row in report.classes.values() if row.objects]
        )
