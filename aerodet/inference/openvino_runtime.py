"""Running an ONNX file with OpenVINO, which is optional, on a CPU."""

import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from numpy.typing import NDArray

Run = Callable[[NDArray], list[NDArray]]
"""Takes a batch of images, and returns the network's outputs."""


def is_installed() -> bool:
    return find_spec("openvino") is not None


def compile_network(path: Path, threads: int) -> Run:
    """Compile for the CPU, on `threads` threads or, with 0, on all cores."""
    # By default a CPU that has bf16 would compute in it, and round boxes by several pixels.
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    core = _import_without_telemetry().Core()
    # Pinned threads would compete for their cores with those that read and merge.
    network = core.compile_model(
        core.read_model(path), "CPU", config | {"ENABLE_CPU_PINNING": False}
    )
    return lambda images: list(network(images).to_tuple())


def speed_ratio(run: Run, baseline: Run, images: NDArray, rounds: int) -> float:
    """Return how many times as fast as `baseline` a network is, timing the two alternately."""

    def seconds(timed: Run) -> float:
        began = time.perf_counter()
        timed(images)
        return time.perf_counter() - began

    return median(seconds(baseline) / seconds(run) for _ in range(rounds))


def _import_without_telemetry() -> Any:
    """Importing OpenVINO sends a usage report, unless its telemetry package cannot be imported."""
    modules: dict[str, Any] = sys.modules
    telemetry, modules["openvino_telemetry"] = modules.get("openvino_telemetry"), None
    try:
        import openvino
    finally:
        del modules["openvino_telemetry"]
        if telemetry:
            modules["openvino_telemetry"] = telemetry
    return openvino
