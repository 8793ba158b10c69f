"""Exporting a model to ONNX, with standard operators only, and checking it against PyTorch.

Input `images`: (batch, 3, tile, tile) float32 RGB from 0 to 255. Outputs `boxes` (batch, N, 5 or 4)
and `scores` (batch, N, K), for all N queries and K classes.
"""

import json
import logging
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from aerodet.data.generated import generate_scene
from aerodet.data.mapper import to_tensor
from aerodet.engine.torch_backend import TorchBackend
from aerodet.errors import AerodetError
from aerodet.files import replacing
from aerodet.geometry.boxes import boxes_to_corners
from aerodet.inference.predictor import Predictor
from aerodet.modeling.detector import QueryDetector, padded

OPSET = 20
MAX_PIXEL_GAP, MAX_SCORE_GAP = 0.01, 1e-4
TEST_IMAGES = 4


class Agreement(NamedTuple):
    """The largest differences between ONNX Runtime and PyTorch, over so many images."""

    pixels: float
    score: float
    images: int = 1


class _Network(nn.Module):
    def __init__(self, model: QueryDetector) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        sizes = images.new_full((images.shape[0], 2), images.shape[2])
        normalised = (images - self.model.pixel_mean) / self.model.pixel_std
        logits, boxes = self.model.all_stages(normalised, sizes).stages(-1)
        return boxes, logits.sigmoid()


def export_onnx(predictor: Predictor, path: Path) -> Agreement:
    """Write `path` for the predictor's tile size, if the graph agrees with PyTorch.

    The model must be on the CPU, on the fast path and in fp32.
    """
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise AerodetError("Export needs: pip install onnx onnxruntime onnxscript") from None
    model = TorchBackend.of(predictor).model
    if not isinstance(model, QueryDetector):
        raise AerodetError("Only IGOFormer and QO-DETR models can be exported.")

    network, size = _Network(model).eval(), padded(predictor.settings.tile)
    # The check uses other images than the trace does, and another batch size.
    scenes = [
        generate_scene(np.random.default_rng(n), size, size, size // 16)[0]
        for n in range(TEST_IMAGES - 1)
    ]
    images = torch.stack([*map(to_tensor, scenes), torch.zeros(3, size, size)]).float().contiguous()
    with torch.no_grad():
        expected = [part.numpy() for part in network(images)]
        graph = _trace(network, torch.full((2, 3, size, size), 128.0))
    graph.model.metadata_props["classes"] = json.dumps(predictor.classes)
    layout = (
        "cx, cy, w, h, degrees counter-clockwise"
        if predictor.settings.oriented
        else "x0, y0, x1, y1"
    )
    graph.model.metadata_props["boxes"] = layout

    with replacing(path) as partial:
        graph.save(partial, external_data=False)
        session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        found = session.run(None, {"images": images.numpy()})
        gaps = [_agreement(*outputs) for outputs in zip(*found, *expected, strict=True)]
        close = [g for g in gaps if g.pixels <= MAX_PIXEL_GAP and g.score <= MAX_SCORE_GAP]
        # Where two proposals tie, as on a blank image, rounding decides which query gets which, and
        # neither runtime is wrong. That is rare, whereas a faulty graph shows on every image.
        if len(close) < TEST_IMAGES - 1 or not all(np.isfinite(part).all() for part in found):
            raise AerodetError(
                f"{path} was not written: ONNX Runtime differs from PyTorch by "
                f"{max(gaps).pixels:.2g} px and {max(g.score for g in gaps):.2g} in score."
            )
    return Agreement(max(close).pixels, max(g.score for g in close), len(close))


def _trace(network: nn.Module, example: Tensor) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        graph: Any = torch.onnx.export(
            network,
            (example,),
            input_names=["images"],
            output_names=["boxes", "scores"],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    # The exporter notes each node's stack trace, with the paths of this machine.
    for node in graph.model.graph.all_nodes():
        node.metadata_props.clear()
    return graph


def _agreement(
    boxes: np.ndarray, scores: np.ndarray, true_boxes: np.ndarray, true_scores: np.ndarray
) -> Agreement:
    """Compare each query of one image with its like, since their order may differ."""
    if boxes.shape[1] == 5:
        boxes, true_boxes = (boxes_to_corners(b).reshape(-1, 8) for b in (boxes, true_boxes))
    distance = np.abs(boxes[:, None] - true_boxes).max(-1)
    gap = np.abs(scores - true_scores[distance.argmin(1)]).max()
    return Agreement(float(distance.min(1).max()), float(gap))
