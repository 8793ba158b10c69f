import json

import numpy as np
import pytest
import torch

from aerodet.data.mapper import to_tensor
from aerodet.engine.model_file import save_model
from tests.models import tiny_config, tiny_model

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("name", ["igoformer-small", "qodetr-small"])
def test_plain_onnx_runtime_gives_pytorchs_detections(
    aerodet_command, tmp_path, name, pytestconfig
):
    model, path = tiny_model(name, shaken=True).eval(), tmp_path / "model.onnx"
    save_model(tmp_path / "model.safetensors", model, tiny_config(name), ["a", '<b>&"x', "c"])
    assert "on 4 of 4" in aerodet_command("export", tmp_path, "--out", path, "--tile", 256)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert str(pytestconfig.rootpath).encode() not in path.read_bytes()

    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])[1] == '<b>&"x'
    image = to_tensor(np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8))
    (boxes,), (scores,) = session.run(None, {"images": image[None].float().numpy()})
    with torch.no_grad():
        expected = model([{"image": image}])[0]["instances"]
    np.testing.assert_allclose(np.sort(scores.max(1))[::-1], expected.scores, atol=1e-4)
    np.testing.assert_allclose(
        boxes[scores.max(1).argmax()], expected.pred_boxes.tensor[0], atol=0.01
    )
