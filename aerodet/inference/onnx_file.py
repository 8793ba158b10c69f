"""The ONNX file that `aerodet export` writes, and opening any ONNX model.

Input `images`: (batch, channels, height, width) float32 from 0 to 255: RGB, then any extra bands.
Outputs `boxes` (batch, N, 5 or 4) and `scores` (batch, N, K), for all N queries and K classes. The
metadata has `classes`, a JSON list; `boxes`, their layout in words; and `aerodet`, a JSON object
with `format_version`, `config` (the dotted keys of `Settings`) and `size` (the file's bytes before
its checksum, as digits). Files from 0.3 lack `aerodet`, and take square images of one size.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aerodet.checksums import is_unchanged
from aerodet.errors import AerodetError
from aerodet.formats.class_names import checked_name
from aerodet.inference import ultralytics_file
from aerodet.inference.backend import RawDetections
from aerodet.inference.onnx_backend import Network, OnnxBackend, unknown_model
from aerodet.inference.predictor import Predictor
from aerodet.inference.settings import Settings

FORMAT_VERSION = 1

_CHECKSUM_BYTES = 38


def metadata(settings: Settings, classes: Sequence[str]) -> dict[str, str]:
    """Return an export's metadata, without the file's size."""
    header = {"format_version": FORMAT_VERSION, "config": settings.stored()}
    layout = "cx, cy, w, h, degrees counter-clockwise" if settings.oriented else "x0, y0, x1, y1"
    return {"classes": json.dumps(list(classes)), "boxes": layout, "aerodet": json.dumps(header)}


def with_size(stored: Mapping[str, str], size: int) -> dict[str, str]:
    """Return metadata that records the file's size. Its length is the same for any size."""
    header = json.loads(stored["aerodet"]) | {"size": f"{size:012}"}
    return {key: stored[key] for key in ("classes", "boxes")} | {"aerodet": json.dumps(header)}


def load_onnx(path: Path, device: str | None = None, overrides: Sequence[Any] = ()) -> Predictor:
    """Return the predictor of an ONNX file from aerodet or from Ultralytics."""
    network = Network(path, device)
    backend: type[OnnxBackend]
    if {"classes", "boxes"} <= network.metadata.keys():
        backend, describe = QueryBackend, _describe
    elif {"task", "names", "imgsz"} <= network.metadata.keys():
        backend, describe = ultralytics_file.YoloBackend, ultralytics_file.describe
    else:
        raise unknown_model(path)
    try:
        with _error_prefix(f"{path}:"):
            settings, classes = describe(network)
            if not classes or len({checked_name(name) for name in classes}) < len(classes):
                raise AerodetError("its classes are missing, or two have the same name.")
        with _error_prefix(f"For the ONNX model {path}:"):
            settings = settings.with_overrides(overrides)
        return Predictor(backend(network, settings, len(classes)), settings, classes)
    except (ValueError, TypeError, LookupError, SyntaxError, AttributeError, RecursionError):
        raise AerodetError(f"{path}: its metadata is damaged. Export the model again.") from None


@contextmanager
def _error_prefix(prefix: str) -> Iterator[None]:
    try:
        yield
    except AerodetError as error:
        raise AerodetError(f"{prefix} {error}") from None


def _describe(network: Network) -> tuple[Settings, list[str]]:
    classes = list(json.loads(network.metadata["classes"]))
    (_, queries, values), (*_, count) = (out.shape for out in network.session.get_outputs())
    if values not in (4, 5) or count != len(classes):
        raise AerodetError("its outputs do not fit the classes and boxes that its metadata names.")
    if "aerodet" not in network.metadata:
        tile = int(network.height or 0)
        return Settings(
            tile=tile, overlap=tile // 5, oriented=values == 5, queries=int(queries)
        ), classes
    header = json.loads(network.metadata["aerodet"])
    if header["format_version"] > FORMAT_VERSION:
        raise AerodetError(
            f"has format version {header['format_version']}, but this aerodet reads up to "
            f"{FORMAT_VERSION}. Upgrade aerodet."
        )
    # A file of another size was rewritten on purpose, as by a quantiser.
    as_exported = network.path.stat().st_size == int(header["size"]) + _CHECKSUM_BYTES
    if as_exported and not is_unchanged(network.path):
        raise AerodetError("is damaged: it is not what was exported. Copy or export it again.")
    known = Settings().stored()
    pairs = [(key, value) for key, value in header["config"].items() if key in known]
    return Settings().with_overrides([part for pair in pairs for part in pair]), classes


class QueryBackend(OnnxBackend):
    """IGOFormer or QO-DETR."""

    padding = 124, 116, 104

    def suits_openvino(self) -> bool:
        """Files from 0.3 rank their proposals in 64-bit integers, which OpenVINO lacks."""
        return "aerodet" in self.network.metadata

    def decode(self, *outputs: NDArray) -> RawDetections:
        """Take the best pairs of a query and a class, as `QueryDetector.select` does."""
        boxes, scores = outputs
        if self.settings.best_class_only:
            queries, classes = np.arange(len(scores)), scores.argmax(1)
        else:
            queries, classes = np.divmod(np.arange(scores.size), scores.shape[1])
        scores = scores[queries, classes]
        best = np.argsort(-scores, kind="stable")[: self.settings.max_detections]
        return RawDetections(boxes[queries[best]], scores[best], classes[best])
