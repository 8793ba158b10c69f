"""Reading windows of a very wide raster that is stored in strips of whole rows."""

import tempfile
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from aerodet.errors import AerodetError
from aerodet.scenes.tiles import Window

_PIXELS_PER_READ = 1 << 21


class RowCache:
    """Keeps a row of windows in a temporary file, so that each strip is decoded once.

    Memory does not grow with the raster's width. `size` is the rows, the raster's width and its
    channels. `read` returns a window's pixels.
    """

    def __init__(
        self, size: tuple[int, int, int], read: Callable[[Window], NDArray[np.uint8]]
    ) -> None:
        (self.rows, self._width, self._channels), self._read = size, read
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._held = np.full(self.rows, -1)  # row y of the raster is row y % rows of the file

    def close(self) -> None:
        self._file.close()

    def read(self, window: Window) -> NDArray[np.uint8]:
        """Return a window that is at most `rows` high."""
        pixels = np.empty((window.height, window.width, self._channels), np.uint8)
        for y, row in enumerate(pixels, window.y0):
            if self._held[y % self.rows] != y:
                self._load(y, min(window.y1, y + _PIXELS_PER_READ // self._width + 1))
            self._file.seek(self._channels * (y % self.rows * self._width + window.x0))
            self._file.readinto(row.data)
        return pixels

    def _load(self, start: int, end: int) -> None:
        for y, row in enumerate(self._read(Window(0, start, self._width, end)), start):
            self._file.seek(self._channels * (y % self.rows) * self._width)
            try:
                written = self._file.write(row.data)
            except OSError:
                written = 0
            if written != row.size:
                raise AerodetError(
                    f"{tempfile.gettempdir()} is full. Free some space, or set TMPDIR."
                )
            self._held[y % self.rows] = y
