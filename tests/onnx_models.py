"""Small ONNX files built by hand, in the layouts of other exporters."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def write_model(path, outputs, metadata, shape=(1, 3, 64, 64)):
    """Write a network whose outputs are constants times the red value of its first input pixel."""
    constants = {"zeros": [0, 0, 0], "ones": [1, 1, 1], "axes": [1, 2, 3], "last": [3]}
    tensors = [numpy_helper.from_array(np.array(v, np.int64), k) for k, v in constants.items()]
    nodes = [
        helper.make_node("Slice", ["images", "zeros", "ones", "axes"], ["pixel"]),
        helper.make_node("Squeeze", ["pixel", "last"], ["red"]),
    ]
    declared = []
    for name, values in outputs.items():
        values = np.array(values, np.float32)
        tensors.append(numpy_helper.from_array(values[None], f"{name}_values"))
        nodes.append(helper.make_node("Mul", ["red", f"{name}_values"], [name]))
        declared.append(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [shape[0], *values.shape])
        )
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, shape)
    graph = helper.make_graph(nodes, "constant", [images], declared, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def write_yolo(path, output, task="obb", shape=(1, 3, 64, 64), **metadata):
    """With a red image, the network gives `output`."""
    usual = {"task": task, "imgsz": "[64, 64]", "names": "{0: 'ship', 1: 'storage tank'}"}
    return write_model(path, {"output0": output}, usual | metadata, shape)


def write_first_export(path, boxes, scores):
    """As aerodet 0.3 wrote it. With a red image, the network gives `boxes` and `scores`."""
    outputs = {"boxes": np.divide(boxes, 255), "scores": np.divide(scores, 255)}
    metadata = {"classes": json.dumps(["a", "b"]), "boxes": "as in the docs"}
    return write_model(path, outputs, metadata, ("batch", 3, 64, 64))
