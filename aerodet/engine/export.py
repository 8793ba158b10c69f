"""Exporting a model to ONNX, with standard operators only, and checking it against PyTorch.

`aerodet.inference.onnx_file` describes the file.
"""

import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aerodet.data.generated import generate_scene
from aerodet.data.mapper import to_tensor
from aerodet.engine import deepness
from aerodet.engine.torch_backend import TorchBackend
from aerodet.errors import AerodetError
from aerodet.geometry.boxes import boxes_to_corners
from aerodet.inference import onnx_file
from aerodet.inference.onnx_backend import Network
from aerodet.inference.predictor import Predictor
from aerodet.modeling.detector import QueryDetector, padded
from aerodet.outputs import writing

OPSET = 20
MAX_PIXEL_GAP, MAX_SCORE_GAP = 0.01, 1e-4
TEST_IMAGES = 4
_NOISY_LOGGERS = "torch.onnx", "torch.fx.experimental.symbolic_shapes"


class Agreement(NamedTuple):
    """The largest differences between ONNX Runtime and PyTorch, over `images` test images."""

    pixels: float
    score: float
    images: int = 1


class _Network(nn.Module):
    def __init__(self, model: QueryDetector) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        batch, _, height, width = images.shape
        sizes = torch.cat([images.new_full((batch, 1), side) for side in (width, height)], 1)
        normalised = (images - self.model.pixel_mean) / self.model.pixel_std
        normalised = F.pad(normalised, (0, padded(width) - width, 0, padded(height) - height))
        logits, boxes = self.model.all_stages(normalised, sizes).stages(-1)
        return boxes, logits.sigmoid()


def export_onnx(
    predictor: Predictor, path: Path, *, for_deepness: bool = False, overwrite: bool = False
) -> Agreement:
    """Write `path`, if the graph agrees with PyTorch.

    The model must be on the CPU, on the fast path and in fp32.
    """
    if not find_spec("onnxscript"):
        raise AerodetError("Export needs: pip install onnx onnxscript")
    model = TorchBackend.of(predictor).model
    if not isinstance(model, QueryDetector):
        raise AerodetError("Only IGOFormer and QO-DETR models can be exported.")

    network, size = _Network(model).eval(), padded(predictor.settings.tile)
    # The check uses other images than the trace does, and another batch size.
    scenes = [
        to_tensor(generate_scene(np.random.default_rng(n), size, size, size // 16)[0])
        for n in range(TEST_IMAGES - 1)
    ]
    images = torch.stack([*scenes, torch.zeros(3, size, size)]).float().contiguous()
    channels = len(model.pixel_mean)
    images = images[:, torch.arange(channels) % 3]
    with torch.no_grad():
        network(images[:1])  # folds the norms, which must not happen within a trace
    if for_deepness:
        return _export_for_deepness(network, predictor, images, path, overwrite)

    batches, names = [images], ["boxes", "scores"]
    settings = predictor.settings
    # Swin's windows take other branches for other sizes, which a graph cannot follow.
    if any("Swin" in type(part).__name__ for part in model.modules()):
        graph = _trace(network, (2, channels, size, size), {0: "batch"}, names)
        settings = replace(settings, max_tile=0)
    else:
        free = {0: "batch", 2: "height", 3: "width"}
        graph = _trace(network, (2, channels, 250, 310), free, names)
        batches = [images[2:], images[:2, :, : size * 5 // 8, : size - 7].contiguous()]
    stored = onnx_file.metadata(settings, predictor.classes)
    with writing(path, overwrite=overwrite) as partial:
        graph.model.metadata_props.update(onnx_file.with_size(stored, 0))
        graph.model.metadata_props.update(onnx_file.with_size(stored, graph.model_proto.ByteSize()))
        graph.save(partial, external_data=False)
        return _check(network, partial, batches, path)


def _export_for_deepness(
    network: nn.Module, predictor: Predictor, images: Tensor, path: Path, overwrite: bool
) -> Agreement:
    network = deepness.DeepnessNetwork(network, predictor).eval()
    graph = _trace(network, (1, *images.shape[1:]), {}, ["detections"])
    graph.model.ir_version = deepness.IR_VERSION
    graph.model.metadata_props.update(deepness.deepness_metadata(predictor, images.shape[2]))
    classes = len(predictor.classes)

    def split(output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = output.transpose(0, 2, 1)
        boxes = np.concatenate([rows[..., :4], np.degrees(rows[..., 4 + classes :])], -1)
        return boxes, rows[..., 4 : 4 + classes]

    with writing(path, overwrite=overwrite) as partial:
        graph.save(partial, external_data=False)
        return _check(network, partial, (images / 255).split(1), path, split)


def _trace(
    network: nn.Module, shape: Sequence[int], free_axes: dict[int, str], outputs: list[str]
) -> Any:
    with ExitStack() as stack, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, _NOISY_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        graph: Any = torch.onnx.export(
            network,
            (torch.full(shape, 0.5),),
            input_names=["images"],
            output_names=outputs,
            dynamic_shapes=(free_axes,) if free_axes else None,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    # The exporter stores each node's stack trace, with the paths of this machine.
    for node in graph.model.graph.all_nodes():
        node.metadata_props.clear()
    return graph


def _check(
    network: nn.Module,
    file: Path,
    batches: Sequence[Tensor],
    path: Path,
    boxes_and_scores: Callable[..., Sequence[np.ndarray]] = lambda *outputs: outputs,
) -> Agreement:
    """Compare `file` with the network that it was traced from, before it becomes `path`."""
    exported, gaps, finite = Network(file, "cpu"), [], True
    for images in batches:
        with torch.no_grad():
            outputs = network(images)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        expected = boxes_and_scores(*(part.numpy() for part in outputs))
        actual = boxes_and_scores(*exported.run(images.numpy()))
        gaps += [_agreement(*image) for image in zip(*actual, *expected, strict=True)]
        finite &= all(np.isfinite(part).all() for part in actual)
    close = [gap for gap in gaps if gap.pixels <= MAX_PIXEL_GAP and gap.score <= MAX_SCORE_GAP]
    # Where two proposals tie, as on a blank image, rounding decides which query gets which, and
    # neither runtime is wrong. That is rare, whereas a faulty graph shows on every image.
    if len(close) < TEST_IMAGES - 1 or not finite:
        raise AerodetError(
            f"{path} was not written: ONNX Runtime differs from PyTorch by "
            f"{max(gaps).pixels:.2g} px and {max(gap.score for gap in gaps):.2g} in score."
        )
    return Agreement(max(close).pixels, max(gap.score for gap in close), len(close))


def _agreement(
    boxes: np.ndarray, scores: np.ndarray, true_boxes: np.ndarray, true_scores: np.ndarray
) -> Agreement:
    """Compare each box of one image with the nearest expected one, as their order may differ."""
    if boxes.shape[1] == 5:
        boxes, true_boxes = (boxes_to_corners(b).reshape(-1, 8) for b in (boxes, true_boxes))
    distance = np.abs(boxes[:, None] - true_boxes).max(-1)
    gap = np.abs(scores - true_scores[distance.argmin(1)]).max()
    return Agreement(float(distance.min(1).max()), float(gap))
