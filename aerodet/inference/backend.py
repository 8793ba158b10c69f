"""What the predictor needs from a network: boxes and scores for a batch of tiles."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from aerodet.scenes.raster import Pixels


class RawDetections(NamedTuple):
    """A network's output for one tile, in the pixels that it was given.

    Attributes:
        boxes: (N, 5) as cx, cy, w, h, degrees counter-clockwise, or (N, 4) as x0, y0, x1, y1.
        scores: (N,) confidences.
        classes: (N,) class numbers.
    """

    boxes: NDArray[np.floating]
    scores: NDArray[np.floating]
    classes: NDArray[np.integer]


class Backend(Protocol):
    """Runs a network. Tiling, merging and thresholds are the predictor's job.

    A subclass needs only `start` and `identity`.
    """

    on_cpu: bool = True
    channels: int | None = None
    """How many channels a tile must have, if that is fixed."""
    path: Path | None = None
    """The model's file, which no output may replace."""

    def start(self, tiles: Sequence[Any]) -> Callable[[], list[RawDetections]]:
        """Begin a batch of staged tiles, and return a function that waits for its detections."""

    def identity(self) -> dict[str, Any]:
        """Return all that decides the detections, as JSON. A job resumes only if it is equal."""

    def stage(self, pixels: Pixels) -> Any:
        """Put a tile in the form that `start` takes. The reading threads call this."""
        return pixels

    def input_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the shape that a tile is padded to. Only tiles of one shape share a batch."""
        return height, width

    def expect(self, tiles: int) -> None:
        """Receive the number of tiles to come, to decide whether compiling is worth its time."""
        return


def file_state(path: Path) -> list[Any]:
    """Return a file's name, size and time, which show whether it has changed."""
    status = path.stat()
    return [path.name, status.st_size, status.st_mtime_ns]
