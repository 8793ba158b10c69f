"""The ONNX Runtime back end. A subclass says what a kind of network takes and gives."""

import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from aerodet.errors import AerodetError
from aerodet.inference import openvino_runtime
from aerodet.inference.backend import Backend, RawDetections, file_state
from aerodet.inference.settings import Settings
from aerodet.scenes.bands import EXTRA_MEAN
from aerodet.scenes.raster import Pixels

logger = logging.getLogger(__name__)

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# Best first. TensorRT and Core ML are left out: they take minutes to compile, or lower precision.
_PROVIDERS = _CUDA, "MIGraphXExecutionProvider", "DmlExecutionProvider", _CPU
_NUMBER_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_FATAL_ONLY = 4
# Trying OpenVINO costs a few seconds. It is tried if a job has this many seconds left, and is
# kept if it is this many times as fast.
_LONG_JOB, _CLEARLY_FASTER = 60, 1.1


class Network:
    """An ONNX file that takes a batch of images, open on a device.

    `batch`, `channels`, `height` and `width` are None where the graph takes any size.
    """

    def __init__(self, path: Path, device: str | None = None) -> None:
        if not path.is_file():
            raise AerodetError(f"{path}: no such model file.")
        self.device, self.runtime = device, "ONNX Runtime"
        device = "cpu" if device == "openvino" else device
        options, providers = onnxruntime.SessionOptions(), _providers(device)
        options.log_severity_level = _FATAL_ONLY  # errors are raised, so need no printing too
        # As PyTorch does, so that one variable limits both back ends.
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            options.intra_op_num_threads = int(threads)
        try:
            self.session = onnxruntime.InferenceSession(
                path, options, providers, enable_fallback=False
            )
            self.metadata: dict[str, str] = self.session.get_modelmeta().custom_metadata_map
        except Exception as error:  # ONNX Runtime's errors share no narrower base class
            raise AerodetError(
                f"{path} is not an ONNX model that ONNX Runtime can load, or is damaged: "
                f"{_cause(error)}"
            ) from None
        self.path, self.provider = path, self.session.get_providers()[0]
        if device not in (None, "cpu") and self.provider != _CUDA:
            raise AerodetError(f"ONNX Runtime could not start on '{device}'. Check its CUDA setup.")
        inputs = self.session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _NUMBER_TYPES:
            raise unknown_model(path)
        self.number_type = _NUMBER_TYPES[inputs[0].type]
        self._threads = options.intra_op_num_threads
        session, name = self.session, inputs[0].name
        self._run: openvino_runtime.Run = lambda images: session.run(None, {name: images})
        sizes = (size if isinstance(size, int) else None for size in inputs[0].shape)
        self.batch, self.channels, self.height, self.width = sizes

    def use_openvino(self, if_faster_on: NDArray | None = None) -> None:
        """Run with OpenVINO from now on; given images, only if it is clearly faster on them."""
        if not openvino_runtime.is_installed():
            raise AerodetError("OpenVINO is not installed. Run: pip install openvino")
        try:
            run = openvino_runtime.compile_network(self.path, self._threads)
            if if_faster_on is not None:
                run(if_faster_on)  # the first run of a shape builds its kernels
                speed = openvino_runtime.speed_ratio(run, self._run, if_faster_on, 3)
                if speed < _CLEARLY_FASTER:
                    return
                logger.info("Using OpenVINO, which is %.1f times as fast here.", speed)
        except (RuntimeError, ImportError) as error:
            raise AerodetError(f"OpenVINO cannot run {self.path}: {_cause(error)}") from None
        self._run, self.runtime = run, "OpenVINO"

    def run(self, images: NDArray) -> list[NDArray]:
        try:
            return self._run(images)
        except Exception as error:
            raise AerodetError(
                f"{self.path} failed on {len(images)} tiles of {images.shape[3]} x "
                f"{images.shape[2]} px: {_cause(error)}"
            ) from None


def unknown_model(path: Path) -> AerodetError:
    return AerodetError(
        f"{path} is not a detector that aerodet can run. It runs ONNX files from `aerodet export` "
        "(without --for), and YOLO detect and OBB models exported by Ultralytics."
    )


def _cause(error: Exception) -> str:
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).partition("\n")[0][:300]


def _providers(device: str | None) -> list[Any]:
    present = onnxruntime.get_available_providers()
    if device is None:
        return [name for name in _PROVIDERS if name in present]
    if device == "cpu":
        return [_CPU]
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        raise AerodetError(f"There is no device '{device}'. Choose cpu, openvino, cuda or cuda:N.")
    if _CUDA not in present:
        raise AerodetError("For CUDA, replace the package onnxruntime with onnxruntime-gpu.")
    return [(_CUDA, {"device_id": int(match[1] or 0)}), _CPU]


class OnnxBackend(Backend):
    """Pads tiles to the network's input and runs them in batches that it takes."""

    padding: tuple[int, int, int]
    """The colour that fills an input to the right of and below a smaller tile."""
    white = 255
    """The input value of a pixel of 255."""
    stride = 1
    """A dynamic height or width must be a multiple of this."""

    def __init__(self, network: Network, settings: Settings, class_count: int) -> None:
        tile = max(settings.tile, settings.max_tile)
        limit = min(network.height or tile, network.width or tile)
        if tile > limit:
            raise AerodetError(
                f"{network.path} takes tiles of at most {limit} px, not {tile}. Export it "
                "again for larger ones."
            )
        self.network, self.settings, self.path = network, settings, network.path
        self.class_count, self.on_cpu = class_count, network.provider == _CPU
        self.channels = network.channels or 3
        self._state = file_state(network.path)
        # The predictor postprocesses one batch while this thread runs the next.
        self._runner = ThreadPoolExecutor(1)
        if network.device == "openvino":
            if not self.suits_openvino():
                raise AerodetError(f"{network.path} is too old for OpenVINO. Export it again.")
            network.use_openvino()
        # A device that the user chose is never changed.
        self._may_switch = self.on_cpu and network.device is None and self.suits_openvino()
        self._tiles_left = 0

    def suits_openvino(self) -> bool:
        return True

    def expect(self, tiles: int) -> None:
        self._tiles_left = tiles

    def decode(self, *outputs: NDArray) -> RawDetections:
        """Turn the network's outputs for one tile into detections."""
        raise NotImplementedError

    def identity(self) -> dict[str, Any]:
        return {"The model file": self._state, "The precision": self.network.provider}

    def input_shape(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = (-(-side // self.stride) * self.stride for side in (height, width))
        return self.network.height or rows, self.network.width or columns

    def start(self, tiles: Sequence[Pixels]) -> Callable[[], list[RawDetections]]:
        running = self._runner.submit(self._run, tiles)
        return lambda: [self.decode(*outputs) for outputs in running.result()]

    def _run(self, tiles: Sequence[Pixels]) -> list[tuple[NDArray, ...]]:
        """Return each tile's outputs. The parts of a crowded tile may differ in shape."""
        shapes = [self.input_shape(*tile.shape[:2]) for tile in tiles]
        size, outputs = self.network.batch or len(tiles), dict[int, tuple[NDArray, ...]]()
        for shape in dict.fromkeys(shapes):
            same_shape = [n for n, other in enumerate(shapes) if other == shape]
            for rows in (
                same_shape[start : start + size] for start in range(0, len(same_shape), size)
            ):
                results = self._timed(self.as_input([tiles[n] for n in rows], shape))
                outputs.update(zip(rows, zip(*results, strict=False), strict=False))
        if len(outputs) < len(tiles):
            raise unknown_model(self.network.path)
        return [outputs[n] for n in range(len(tiles))]

    def _timed(self, images: NDArray) -> list[NDArray]:
        """Run a batch. Try OpenVINO once, if the rest of the job is long enough to be worth it."""
        began = time.perf_counter()
        outputs = self.network.run(images)
        self._tiles_left -= len(images)
        seconds_left = (time.perf_counter() - began) * self._tiles_left / len(images)
        if self._may_switch and seconds_left > _LONG_JOB:
            self._may_switch = False
            with suppress(AerodetError):  # it is not installed, or lacks an operator
                self.network.use_openvino(if_faster_on=images)
        return outputs

    def as_input(self, tiles: Sequence[Pixels], shape: tuple[int, int]) -> NDArray:
        count = self.network.batch or len(tiles)
        images = np.empty((count, tiles[0].shape[2], *shape), self.network.number_type)
        if count > len(tiles) or any(tile.shape[:2] != shape for tile in tiles):
            images[:, :3], images[:, 3:] = np.reshape(self.padding, (3, 1, 1)), EXTRA_MEAN
        for image, tile in zip(images, tiles, strict=False):
            image[:, : tile.shape[0], : tile.shape[1]] = tile.transpose(2, 0, 1)
        if self.white != 255:
            images /= 255 / self.white
        return images
