"""ONNX files from elsewhere: Ultralytics', older ones of ours, and those that are no detector."""

import math
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import aerodet
from aerodet.errors import AerodetError
from aerodet.geometry import envelopes
from aerodet.inference import onnx_backend, openvino_runtime
from tests.onnx_models import write_first_export, write_model, write_yolo
from tests.oracles import assert_same_boxes

RED = np.full((64, 64, 3), (255, 0, 0), np.uint8)
TURN = math.radians(30)


@pytest.mark.parametrize(
    "metadata", [{"end2end": "True"}, {"args": "{'nms': True}"}, {}], ids=["free", "nms", "old"]
)
def test_a_list_of_oriented_detections(tmp_path, metadata):
    rows = [[30, 20, 24, 8, 0.6, 1, TURN], [40, 50, 10, 4, 0.9, 0, 0], *[[0] * 7] * 3]
    found = aerodet.load(write_yolo(tmp_path / "m.onnx", rows, **metadata)).predict(RED)
    assert found.classes.tolist() == ["ship", "storage tank"]
    assert_same_boxes(found.corners, [(40, 50, 10, 4, 0), (30, 20, 24, 8, -30)], 1e-4)


def test_a_list_of_upright_detections(tmp_path):
    rows = [[10, 20, 30, 26, 0.6, 1], [0] * 6, [0] * 6]
    model = aerodet.load(write_yolo(tmp_path / "m.onnx", rows, "detect", end2end="True"))
    assert not model.settings.oriented
    np.testing.assert_allclose(envelopes(model.predict(RED).corners), [[10, 20, 30, 26]])


def test_plain_oriented_output_is_suppressed_by_probiou(tmp_path):
    # Equal boxes of width w, d apart along it, have a ProbIoU of 1 - sqrt(1 - exp(-1.5 (d/w)²)).
    # That is 0.7 at d = 5.01 for w = 20, where the plain IoU is only 0.6.
    anchors = [
        [20, 10, 20, 8, 0.9, 0, 0],
        [24.9, 10, 20, 8, 0.8, 0, 0],
        [14.8, 10, 20, 8, 0.7, 0, 0],
        [20, 10, 20, 8, 0.1, 0.6, 0],
        [30, 40, 20, 8, 0.5, 0, TURN],
    ]
    found = aerodet.load(write_yolo(tmp_path / "m.onnx", np.transpose(anchors))).predict(RED)
    assert found.scores == pytest.approx([0.9, 0.7, 0.6, 0.5])
    assert found.classes.tolist() == ["ship", "ship", "storage tank", "ship"]
    assert_same_boxes(found.corners[3:], [(30, 40, 20, 8, -30)], 1e-4)


def test_plain_upright_output_is_suppressed_by_iou(tmp_path):
    anchors = [[20, 10, 20, 8, 0.9, 0], [23, 10, 20, 8, 0.8, 0], [16, 10, 20, 8, 0.7, 0]]
    path = write_yolo(tmp_path / "m.onnx", np.transpose(anchors), "detect")
    found = aerodet.load(path).predict(RED)
    np.testing.assert_allclose(envelopes(found.corners), [[10, 6, 30, 14], [6, 6, 26, 14]])


@pytest.mark.parametrize("shape", [(1, 3, 64, 64), (3, 3, 64, 96), ("batch", 3, "h", "w")])
def test_any_input_shape_takes_any_images(tmp_path, shape):
    rows = [[9, 9, 8, 4, 0.9, 0, 0], *[[0] * 7] * 3]
    model = aerodet.load(write_yolo(tmp_path / "m.onnx", rows, shape=shape))
    images = [RED, RED[:20, :33], RED, RED, np.full((64, 116, 3), (255, 0, 0), np.uint8)]
    assert [len(found) for found in model.predict_many(images)] == [1, 1, 1, 1, 2]


def test_a_file_without_settings_still_loads(tmp_path):
    boxes = [[30, 20, 24, 8, 30], [9, 9, 4, 4, 0], [9, 9, 4, 4, 0]]
    path = write_first_export(tmp_path / "m.onnx", boxes, [[0.1, 0.8], [0.2, 0], [0, 0]])
    found = aerodet.load(path).predict(RED[:40])
    assert found.classes.tolist() == ["b"]
    assert_same_boxes(found.corners, boxes[:1], 1e-4)
    with pytest.raises(AerodetError, match="at most 64 px, not 128"):
        aerodet.load(path, overrides=["TILES.SIZE", 128])
    with pytest.raises(AerodetError, match="at most 64 px, not 256"):
        aerodet.load(path, overrides=["TEST.MAX_TILE", 256])
    with pytest.raises(AerodetError, match="For the ONNX model"):
        aerodet.load(path, overrides=["MODEL.PRECISION", "fp16"])


ROWS = np.zeros((3, 7))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda p: None, "no such model file"),
        (lambda p: p.write_bytes(b""), "or is damaged"),
        (lambda p: p.write_text("version https://git-lfs.github.com/spec/v1"), "or is damaged"),
        (lambda p: p.write_bytes(write_yolo(p, ROWS).read_bytes()[:200]), "or is damaged"),
        (lambda p: write_model(p, {"logits": ROWS}, {}), "not a detector that aerodet can run"),
        (lambda p: write_yolo(p, np.zeros((9, 20))), "not a detector that aerodet can run"),
        (lambda p: write_yolo(p, [[9, 9, 4, 4, 1, 5, 0]]), "not a detector that aerodet can run"),
        (lambda p: write_yolo(p, ROWS, "segment"), "Only detect and obb"),
        (lambda p: write_yolo(p, ROWS, head="RTDETRDecoder"), "RT-DETR"),
        (lambda p: write_yolo(p, ROWS, shape=(1, 1, 64, 64)), "Only RGB"),
        (lambda p: write_yolo(p, ROWS, names="print(1)"), "metadata is damaged"),
        (lambda p: write_yolo(p, ROWS, args="{'nms': True}", batch="x"), "metadata is damaged"),
        (lambda p: write_yolo(p, ROWS, names="{0: 'a', 1: 'a'}"), "same name"),
    ],
)
def test_a_bad_file_gets_one_message(tmp_path, aerodet_command, capfd, write, message):
    write(path := tmp_path / "m.onnx")
    Image.fromarray(RED).save(image := tmp_path / "a.png")
    printed = aerodet_command("predict", path, image, "--out", tmp_path / "a.json", status=1)
    assert message in printed
    assert "m.onnx" in printed
    assert (printed.count("\n"), capfd.readouterr().err) == (1, "")


def test_a_model_comes_from_the_hubs_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--ships"
    (snapshot := repository / "snapshots" / ("1" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    write_yolo(snapshot / "model.onnx", ROWS)
    write_yolo(snapshot / "other.onnx", ROWS, names="{0: 'boat'}")
    assert aerodet.load("hf://someone/ships").classes == ["ship", "storage tank"]
    assert aerodet.load("hf://someone/ships@main/other.onnx").classes == ["boat"]
    for address, message in ("someone", "write hf://OWNER/NAME"), ("a/b", "not be downloaded"):
        with pytest.raises(AerodetError, match=message):
            aerodet.load(f"hf://{address}")


def test_an_onnx_model_runs_without_importing_pytorch(tmp_path, scenes):
    path = write_yolo(tmp_path / "m.onnx", ROWS, names="{0: 'boat', 1: 'truck', 2: 'wagon'}")
    code = f"""
import sys
from aerodet import api
model = api.load({str(path)!r})
assert api.evaluate(model, {str(scenes)!r}).count.found == 0
api.predict(model, {str(scenes / "val/images")!r}, {str(tmp_path / "found.json")!r})
assert not {{"torch", "detectron2", "scipy", "matplotlib"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


FAKE_OPENVINO = """
try:
    import openvino_telemetry
except ImportError:
    pass
"""


def test_no_runtime_gets_to_send_telemetry(tmp_path, monkeypatch):
    (tmp_path / "openvino.py").write_text(FAKE_OPENVINO)
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('sent')")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    code = """
import os
from aerodet.inference import openvino_runtime
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
assert openvino_runtime._import_without_telemetry().__file__.endswith("openvino.py")
"""
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path[:0] = [{str(tmp_path)!r}]{code}"], check=True
    )


@pytest.mark.parametrize(
    ("device", "long_job", "speed", "runtime"),
    [
        (None, 0, 2, "OpenVINO"),
        (None, 0, 1, "ONNX Runtime"),
        (None, 1e9, 2, "ONNX Runtime"),
        ("cpu", 0, 2, "ONNX Runtime"),
        ("openvino", 1e9, 1, "OpenVINO"),
    ],
)
def test_openvino_takes_over_a_long_job_if_it_is_faster(
    tmp_path, monkeypatch, device, long_job, speed, runtime
):
    path = write_yolo(tmp_path / "m.onnx", [[9, 9, 8, 4, 0.9, 0, 0], *[[0] * 7] * 3])
    stand_in = onnx_backend.Network(path, "cpu").run
    monkeypatch.setattr(onnx_backend, "_LONG_JOB", long_job)
    monkeypatch.setattr(openvino_runtime, "is_installed", lambda: True)
    monkeypatch.setattr(openvino_runtime, "compile_network", lambda *_: stand_in)
    monkeypatch.setattr(openvino_runtime, "speed_ratio", lambda *_: speed)
    model = aerodet.load(path, device)
    assert [len(found) for found in model.predict_many([RED] * 3)] == [1, 1, 1]
    assert model.backend.network.runtime == runtime


def test_openvino_is_refused_an_export_whose_integers_it_would_overflow(tmp_path):
    path = write_first_export(tmp_path / "m.onnx", [[9, 9, 4, 4, 0]], [[0.1, 0.8]])
    with pytest.raises(AerodetError, match="too old for OpenVINO"):
        aerodet.load(path, "openvino")
