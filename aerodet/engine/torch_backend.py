"""The PyTorch back end: any Detectron2 model, on a CPU or a GPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.structures import Instances
from torch import Tensor, nn

from aerodet.compiling import compiled
from aerodet.config import choice
from aerodet.data.mapper import to_tensor
from aerodet.engine.devices import compiler_for
from aerodet.engine.memory import Passes
from aerodet.engine.model_file import stored_config, with_defaults
from aerodet.errors import AerodetError
from aerodet.inference.backend import Backend, RawDetections, file_state
from aerodet.inference.predictor import Predictor
from aerodet.inference.settings import Settings
from aerodet.modeling.detector import padded
from aerodet.scenes.raster import Pixels


def build_predictor(cfg: CfgNode, model: nn.Module, classes: Sequence[str]) -> Predictor:
    """Return the predictor of a model that was built from `cfg`."""
    choice("INPUT.FORMAT", cfg.INPUT.FORMAT, ("RGB", "BGR"))
    return Predictor(TorchBackend(cfg, model), Settings.from_config(cfg), classes)


class TorchBackend(Backend):
    def __init__(self, cfg: CfgNode, model: nn.Module) -> None:
        self.cfg, self.model, self.channels = cfg, model, len(cfg.MODEL.PIXEL_MEAN)
        self.on_cpu = cfg.MODEL.DEVICE == "cpu"
        self.path = Path(cfg.MODEL.WEIGHTS) if cfg.MODEL.WEIGHTS else None
        self._gpu = None if self.on_cpu else torch.cuda.current_device()
        self._tiles_expected, self._passes = 0, Passes(model)

    @staticmethod
    def of(predictor: Predictor) -> "TorchBackend":
        """Return a predictor's back end, for work that only a PyTorch model can do."""
        if not isinstance(predictor.backend, TorchBackend):
            raise AerodetError(
                "This needs a run folder or a .safetensors or .pth model, not an ONNX one."
            )
        return predictor.backend

    def start(self, tiles: Sequence[Tensor]) -> Callable[[], list[RawDetections]]:
        inputs = [
            {"image": t, "height": t.shape[1], "width": t.shape[2], "scaled": True} for t in tiles
        ]

        def run(size: int) -> list[Instances]:
            parts = (inputs[first : first + size] for first in range(0, len(inputs), size))
            return [output["instances"] for part in parts for output in self.model(part)]

        compiler = compiler_for(self.cfg, self._tiles_expected)
        mode = inference_context(self.model) if self.model.training else nullcontext()
        with self._on_model_gpu(), mode, torch.no_grad(), compiled(compiler):
            outputs = self._passes.run(run, len(inputs))
            done = None if self.on_cpu else torch.cuda.current_stream(self._gpu).record_event()
        return partial(self._fetch, outputs, done)

    def identity(self) -> dict[str, Any]:
        model = self.cfg.MODEL
        return with_defaults(stored_config(self.cfg)) | {
            "The model file": file_state(Path(model.WEIGHTS)),
            "The precision": [model.DEVICE.partition(":")[0], model.FAST_PATH, model.PRECISION],
        }

    def stage(self, pixels: Pixels) -> Tensor:
        """For a GPU, use pinned memory, which it can copy from without the host's help."""
        pixels = pixels[..., ::-1] if self.cfg.INPUT.FORMAT == "BGR" else pixels
        if self.on_cpu:
            return to_tensor(pixels)
        with self._on_model_gpu():
            return to_tensor(pixels).pin_memory()

    def input_shape(self, height: int, width: int) -> tuple[int, int]:
        return padded(height), padded(width)

    def expect(self, tiles: int) -> None:
        self._tiles_expected += tiles  # short jobs add up towards compiling

    def _on_model_gpu(self) -> AbstractContextManager[Any]:
        """Each thread starts on GPU 0, where even pinning memory would claim hundreds of MB."""
        return nullcontext() if self.on_cpu else torch.cuda.device(self._gpu)

    def _fetch(self, outputs: list[Instances], done: Any) -> list[RawDetections]:
        """Wait for one batch, but not for those behind it."""
        with ExitStack() as stack:
            if done is not None:
                stack.enter_context(self._on_model_gpu())
                (side_stream := torch.cuda.Stream(self._gpu)).wait_event(done)
                stack.enter_context(torch.cuda.stream(side_stream))
            on_host = [instances.to("cpu") for instances in outputs]
        return [
            RawDetections(
                i.pred_boxes.tensor.numpy(), i.scores.float().numpy(), i.pred_classes.numpy()
            )
            for i in on_host
        ]
