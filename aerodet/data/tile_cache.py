"""Decoded tiles in a temporary file, which the data loader's forked workers share.

A mosaic reads up to nine tiles, and a window of a large PNG or JPEG must be decoded from the top.
"""

import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from aerodet.data.cutting import Tile
from aerodet.scenes.raster import Pixels
from aerodet.scenes.tiles import Window

_MAX_BYTES, _SHARE_OF_FREE_SPACE = 50 << 30, 0.25


class TileCache:
    """Caches as many of `tiles` as fit, in their order. The file is deleted on exit."""

    def __init__(self, tiles: Iterable[Tile], scale: float = 1, channels: int = 3) -> None:
        self._shrink, self._channels = 1 / scale, channels
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        room = min(_MAX_BYTES, _SHARE_OF_FREE_SPACE * shutil.disk_usage(tempfile.gettempdir()).free)
        self._slots: dict[tuple[str, Window], tuple[int, int]] = {}
        end, page = 0, mmap.ALLOCATIONGRANULARITY
        for number, (name, window, *_) in enumerate(tiles):
            height, width = window.shape(self._shrink)
            start, end = end, end + -(-channels * width * height // page) * page
            if end > room:
                break
            self._slots[name, window] = number, start
        self._ready = mmap.mmap(-1, max((n for n, _ in self._slots.values()), default=0) + 1)

    def get(self, tile: Tile, read: Callable[[Tile], Pixels]) -> Pixels:
        if (slot := self._slots.get((tile.file_name, tile.window))) is None:
            return read(tile)
        (number, start), (height, width) = slot, tile.window.shape(self._shrink)
        if self._ready[number]:
            size = self._channels * height * width
            kept = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_COPY, offset=start)
            return np.frombuffer(kept, np.uint8).reshape(height, width, self._channels)
        pixels = read(tile)
        with suppress(OSError):  # on a full disk, the tile is read again next time
            self._ready[number] = os.pwrite(self._file.fileno(), pixels.data, start) == pixels.size
        return pixels
