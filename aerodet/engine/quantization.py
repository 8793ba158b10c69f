"""Static int8 quantisation of an ONNX export, calibrated and scored on separate data.

The backbone and the neck become int8, as QuantizeLinear and DequantizeLinear pairs. The decoder
stays in fp32, since 8 bits cannot hold a box's coordinates. Nothing here needs PyTorch.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray
from onnxruntime import quantization
from tabulate import tabulate

from aerodet.evaluation.report import Report, cell
from aerodet.formats.records import Split
from aerodet.inference import onnx_file
from aerodet.inference.openvino_runtime import speed_ratio
from aerodet.inference.validation import predict_split
from aerodet.outputs import writing
from aerodet.planning.calibration_data import calibration_tiles
from aerodet.progress import Progress, quietly

_OPERATORS = "Conv", "Relu", "Clip", "Add", "MaxPool", "Resize"
_TIMED_RUNS = 9


@dataclass(frozen=True)
class Comparison:
    """Both precisions' scores on the same images, and how many times as fast int8 is."""

    fp32: Report
    int8: Report
    speed: float
    tiles: int

    @property
    def loss(self) -> float:
        """In points of AP50."""
        return 100 * ((self.fp32.mean("ap50") or 0) - (self.int8.mean("ap50") or 0))

    def __str__(self) -> str:
        rows = [
            [name, *(cell(r.mean(f)) for f in ("ap50", "ap75")), r.count and r.count.found]
            for name, r in (("fp32", self.fp32), ("int8", self.int8))
        ]
        labels = sum(row.objects for row in self.fp32.classes.values())
        return (
            f"Calibrated on {self.tiles} tiles, and scored on other data with {labels} labels:\n"
            f"{tabulate(rows, ['', 'AP50', 'AP75', 'Count'], 'plain', disable_numparse=True)}\n"
            f"int8 {'gains' if self.loss < 0 else 'loses'} {abs(self.loss):.1f} AP50. On this "
            f"CPU its network runs at {self.speed:.2f} times fp32's speed."
        )


class _Inputs(quantization.CalibrationDataReader):
    def __init__(self, images: Iterator[NDArray]) -> None:
        self.images = images

    def get_next(self) -> Any:
        return next(({"images": image} for image in self.images), None)


def export_int8(
    source: Path,
    path: Path,
    calibration: Split,
    scored: Split,
    progress: Progress = quietly,
    *,
    overwrite: bool = False,
) -> Comparison:
    """Write the fp32 export `source` as `path`. The splits are those of `divide`."""
    original = onnx_file.load_onnx(source, "cpu")
    backend: Any = original.backend
    tiles = calibration_tiles(original, calibration)
    inputs = [backend.as_input([tile], backend.input_shape(*tile.shape[:2])) for tile in tiles]
    with writing(path, overwrite=overwrite) as partial:
        quantize(source, partial, inputs)
        quantised = onnx_file.load_onnx(partial, "cpu")
        other: Any = quantised.backend
        fp32, int8 = (predict_split(p, scored, progress).score() for p in (original, quantised))
        speed = speed_ratio(other.network.run, backend.network.run, inputs[0], _TIMED_RUNS)
    return Comparison(fp32, int8, speed, len(tiles))


def quantize(source: Path, path: Path, inputs: Sequence[NDArray]) -> None:
    """Write `source` in int8, with the ranges that its activations have on `inputs`."""
    # Norms are folded into the weights first. The quantiser would take a product for an activation.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    model = onnx.load(path)
    stored = {entry.key: entry.value for entry in model.metadata_props}
    logging.disable(logging.WARNING)  # the quantiser gives advice on the root logger
    try:
        quantization.quantize_static(
            model,
            path,
            _Inputs(iter(inputs)),
            op_types_to_quantize=list(_OPERATORS),
            nodes_to_quantize=_between_convolutions(model.graph.node),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            # Without VNNI, x86 adds two products of 8 bits in 16, so weights must keep to 7 bits.
            reduce_range=True,
            # The mean of the tiles' extremes, so that one outlier does not coarsen every step.
            extra_options={"CalibMovingAverage": True},
        )
    finally:
        logging.disable(logging.NOTSET)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, onnx_file.with_size(stored, 0))
    onnx.helper.set_model_props(model, onnx_file.with_size(stored, model.ByteSize()))
    onnx.save(model, path)


def _between_convolutions(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """Return the names of the convolutions, and of the nodes on a path from one to another."""
    after, before = set[str](), set[str]()
    for node in nodes:
        if node.op_type == "Conv" or after.intersection(node.input):
            after.update(node.output)
    names = []
    for node in reversed(nodes):
        if node.op_type == "Conv" or before.intersection(node.output):
            before.update(node.input)
            names += [node.name] if after.intersection(node.output) else []
    return names
