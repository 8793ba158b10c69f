import json

import numpy as np
import pytest
import torch

import aerodet
from aerodet.data.generated import generate_scene
from aerodet.data.mapper import to_tensor
from aerodet.engine.model_file import save_model
from aerodet.errors import AerodetError
from aerodet.geometry import boxes_to_corners
from aerodet.inference import openvino_runtime
from aerodet.modeling.dense import _stable_topk
from tests.models import tiny_config, tiny_model

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("name", ["igoformer-nano", "qodetr-small"])
def test_plain_onnx_runtime_gives_pytorchs_detections(
    aerodet_command, tmp_path, name, pytestconfig
):
    more, channels = {}, [0, 1, 2]
    if "igoformer" in name:  # with every option that changes the graph
        more = {"TEST__QUERY_TILE": 160, "MODEL__HEADING": True, "INPUT__BANDS": (1, 2, 3, 4)}
        more |= {"MODEL__PIXEL_MEAN": [114.0] * 4, "MODEL__PIXEL_STD": [57.5] * 4}
        channels = [0, 1, 2, 1]
    model, path = tiny_model(name, shaken=True, **more).eval(), tmp_path / "model.onnx"
    fitted = {"TEST__THRESHOLDS": [0.1, 0.2, 0.3], "INPUT__SCALE": 1.5, "TILES__OVERLAP": 64}
    cfg = tiny_config(name, TEST__MIN_SCORE=0, **fitted | more)
    save_model(tmp_path / "model.safetensors", model, cfg, ["a", '<b>&"x', "c"])
    assert "on 4 of 4" in aerodet_command("export", tmp_path, "--out", path, "--tile", 256)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert str(pytestconfig.rootpath).encode() not in path.read_bytes()

    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])[1] == '<b>&"x'
    image = to_tensor(np.random.default_rng(0).integers(0, 256, (256, 256, len(channels)), "u1"))
    (boxes,), (scores,) = session.run(None, {"images": image[None].float().numpy()})
    assert len(boxes) == 51 or not more  # 20 queries for each 160 x 160 pixels
    with torch.no_grad():
        expected = model([{"image": image}])[0]["instances"]
    np.testing.assert_allclose(np.sort(scores.max(1))[::-1], expected.scores, atol=1e-4)
    np.testing.assert_allclose(
        boxes[scores.max(1).argmax()], expected.pred_boxes.tensor[0], atol=0.01
    )

    # Whole scenes, with a side that is shorter than the tile and no multiple of 32.
    exported = aerodet.load(path)
    original = aerodet.load(tmp_path, "cpu", ["MODEL.PRECISION", "fp32", "TILES.SIZE", 256])
    assert exported.settings.stored() == original.settings.stored()
    scene = generate_scene(np.random.default_rng(0), 300, 101, 9)[0][..., channels]
    found, expected = exported.predict(scene, 0), original.predict(scene, 0)
    assert len(found) == len(expected) > 10
    assert found.has_front.all() == bool(more)
    assert gap(found.corners, expected.corners) < 0.05

    if openvino_runtime.is_installed():
        found = aerodet.load(path, "openvino").predict(scene, 0)
        assert len(found) == len(expected)
        assert gap(found.corners, expected.corners) < 0.05

    data = bytearray(path.read_bytes())
    weights = max(onnx.load(path).graph.initializer, key=lambda tensor: len(tensor.raw_data))
    data[data.index(weights.raw_data)] ^= 1
    (tmp_path / "damaged.onnx").write_bytes(data)
    with pytest.raises(AerodetError, match="is damaged"):
        aerodet.load(tmp_path / "damaged.onnx")
    onnx.helper.set_metadata_props(
        edited := onnx.load(path), session.get_modelmeta().custom_metadata_map | {"note": "mine"}
    )
    onnx.save(edited, tmp_path / "edited.onnx")
    assert aerodet.load(tmp_path / "edited.onnx").classes == exported.classes


def gap(corners, others):
    """The furthest that any corner is from its like."""
    return np.abs(corners[:, None] - others).max((2, 3)).min(1).max()


def test_deepness_gets_the_layout_and_metadata_of_a_yolo(aerodet_command, tmp_path):
    name, path = "igoformer-small", tmp_path / "model.onnx"
    fitted = {"TEST__THRESHOLDS": [0.5, 0.2, 0.5], "INPUT__RESOLUTION": [0.3], "INPUT__SCALE": 2}
    cfg = tiny_config(name, TILES__SIZE=128, TILES__OVERLAP=32, **fitted)
    save_model(tmp_path / "model.safetensors", model := tiny_model(name, True).eval(), cfg, "abc")
    aerodet_command("export", tmp_path, "--out", path, "--for", "deepness")

    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    assert {key: json.loads(text) for key, text in metadata.items() if "aerodet" not in key} == {
        "model_type": "Detector",
        "det_type": "YOLO_Ultralytics_obb",
        "class_names": {"0": "a", "1": "b", "2": "c"},
        "det_conf": 0.5,
        "det_iou_thresh": 0.5,
        "tile_size": 128,
        "tiles_overlap": 25,
        "resolution": pytest.approx(15),
    }
    assert session.get_inputs()[0].shape == [1, 3, 128, 128]
    image = to_tensor(generate_scene(np.random.default_rng(0), 128, 128, 5)[0])
    ((output,),) = session.run(None, {"images": image[None].float().numpy() / 255})
    with torch.no_grad():
        expected = model([{"image": image}])[0]["instances"]
    corners = boxes_to_corners(np.column_stack([output[:4].T, -np.degrees(output[7])]))
    assert gap(corners, boxes_to_corners(expected.pred_boxes.tensor.numpy())) < 0.01
    # The odds of class b are raised from 1:4 at its threshold to 1:1.
    odds = expected.scores / (1 - expected.scores) * torch.tensor([1, 4, 1])[expected.pred_classes]
    np.testing.assert_allclose(np.sort(output[4:7].max(0)), np.sort(odds / (1 + odds)), atol=1e-4)


@pytest.mark.parametrize("count", [1, 17, 200])
def test_an_exports_choice_of_queries_is_a_stable_sort(count):
    rank = torch.randint(-9, 9, (3, 200), generator=torch.Generator().manual_seed(0)).float()
    expected = rank.sort(descending=True, stable=True).indices[:, :count]
    assert torch.equal(_stable_topk(rank, count), expected)
