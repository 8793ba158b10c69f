import shutil

import numpy as np
import onnx
import pytest
import shapely
from onnx import TensorProto, helper, numpy_helper

import aerodet.api
from aerodet.data import provenance
from aerodet.data.generated import write_scenes
from aerodet.data.layouts import scoring_split
from aerodet.engine import quantization
from aerodet.errors import AerodetError
from aerodet.formats.choices import LabelOptions
from aerodet.inference import onnx_file
from aerodet.inference.settings import Settings
from aerodet.planning.blocks import outline
from aerodet.planning.calibration_data import calibration_tiles, divide
from aerodet.planning.validation import set_aside

CLASSES = "boat", "truck", "wagon"


@pytest.fixture
def exported(tmp_path):
    """Two convolutions, the second with a norm still to fold, and then a "decoder"."""
    random = np.random.default_rng(0)
    values = {
        "first": random.normal(0, 0.01, (8, 3, 3, 3)),
        "raw": random.normal(0, 0.1, (8, 8, 3, 3)),
        "norm": random.uniform(0.1, 2, (8, 1, 1, 1)),
        "offset": [[[60, 60, 20, 10, 0, 0, 0, 0]]],
    }
    tensors = [numpy_helper.from_array(np.float32(v), name) for name, v in values.items()]
    integers = {"shape": [-1, 1, 8], "sizes": [5, 3]}
    tensors += [numpy_helper.from_array(np.int64(v), name) for name, v in integers.items()]
    steps = [
        ("Conv", "images first", "a"),
        ("Relu", "a", "b"),
        ("Mul", "raw norm", "second"),
        ("Conv", "b second", "c"),
        ("GlobalAveragePool", "c", "d"),
        ("Reshape", "d shape", "e"),
        ("Add", "e offset", "f"),
    ]
    nodes = [helper.make_node(op, given.split(), [out], out) for op, given, out in steps]
    nodes += [helper.make_node("Split", ["f", "sizes"], ["boxes", "logits"], axis=2)]
    nodes += [helper.make_node("Sigmoid", ["logits"], ["scores"])]
    shapes = {"images": ["n", 3, "h", "w"], "boxes": ["n", 1, 5], "scores": ["n", 1, 3]}
    ends = [helper.make_tensor_value_info(k, TensorProto.FLOAT, v) for k, v in shapes.items()]
    graph = helper.make_graph(nodes, "small", ends[:1], ends[1:], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    stored = onnx_file.metadata(Settings(tile=128, overlap=32, subdivide=False), CLASSES)
    helper.set_model_props(model, onnx_file.with_size(stored, 0))
    onnx.save(model, path := tmp_path / "fp32.onnx")
    return path


def test_int8_has_7_bit_weights_and_is_scored_as_evaluate_does(
    exported, scenes, tmp_path, monkeypatch, aerodet_command
):
    load = aerodet.api.load
    monkeypatch.setattr("aerodet.api.load", lambda *_: load(exported))
    monkeypatch.setattr(
        "aerodet.engine.export.export_onnx", lambda _, to: shutil.copy(exported, to)
    )
    printed = aerodet_command(
        "export", "run", "--out", path := tmp_path / "a.onnx", "--int8", scenes
    )
    assert "Calibrated on 4 tiles" in printed
    count = aerodet.api.evaluate(load(path), scenes).count
    assert f"{count.true} labels" in printed

    arrays = [numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]
    weights = [array for array in arrays if array.ndim == 4]
    assert {array.dtype for array in weights} == {np.dtype("int8")}
    # Each channel has its own scale, and no two products can overflow 16 bits.
    assert all((np.abs(array).max((1, 2, 3)) == 64).all() for array in weights)
    image = next((scenes / "val/images").iterdir())
    found, expected = (load(file).predict(image, 0) for file in (path, exported))
    np.testing.assert_allclose(found.corners, expected.corners, atol=0.3)

    data = bytearray(path.read_bytes())
    data[data.index(weights[0].tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(AerodetError, match="is damaged"):
        load(path)


def test_the_decoder_is_not_quantised(exported):
    assert sorted(quantization._between_convolutions(onnx.load(exported).graph.node)) == [*"abc"]


def test_a_copy_of_a_scored_image_is_not_calibrated_on(exported, scenes, tmp_path):
    shutil.copytree(scenes, data := tmp_path / "data")
    for kind in "images", "labelTxt":
        file = min((data / "val" / kind).iterdir())
        shutil.copy(file, data / "train" / kind / f"copy{file.suffix}")
    calibration, scored = divide(aerodet.load(exported), data, LabelOptions())
    assert (len(calibration.images), len(scored.images)) == (4, 2)
    assert "copy" not in [image.id for image in calibration.images]


@pytest.mark.parametrize("trained_on", [False, True])
def test_one_image_is_divided_and_its_scored_ground_is_black(exported, tmp_path, trained_on):
    write_scenes(data := tmp_path / "one", 1, seed=0, size=320, count=30)
    model, whole = aerodet.load(exported), scoring_split(data)
    if trained_on:
        record = provenance.describe(*set_aside(whole))
        digest = provenance.labels_digest(whole.images)
        model = model.with_settings(provenance=record, held_out_from=digest)
    calibration, scored = divide(model, data, LabelOptions())
    (own,), (other,) = calibration.images, scored.images
    assert outline(own).intersection(outline(other)).area == 0 < outline(other).area
    (tile,) = calibration_tiles(model.with_settings(tile=320), calibration)
    y, x = np.mgrid[:320, :320] + 0.5
    assert (tile.any(2) == ~shapely.contains_xy(other.area, x, y)).all()
