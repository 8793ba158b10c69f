"""Reading an array of pixels as if it were an image file."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from aerodet.errors import AerodetError
from aerodet.scenes.bands import channel_count, listed
from aerodet.scenes.pixels import Pixels, resized
from aerodet.scenes.tiles import Window


class ArrayRaster:
    """An image in memory, with the interface of `Raster`.

    It holds what the model is to see: a picture or, for extra channels, each of `bands` in turn.
    """

    striped = deep = False
    path, georeference, resolution = "The array", None, None

    def __init__(self, pixels: NDArray, bands: Sequence[int] = ()) -> None:
        if pixels.ndim == 2:
            pixels = pixels[..., None]
        channels = channel_count(bands)
        if channels > 3:
            if pixels.dtype != np.uint8 or pixels.shape[2:] != (len(bands),) or not pixels.size:
                raise AerodetError(
                    f"For the bands {listed(bands)}, an image array must be uint8, rows x columns "
                    f"x {len(bands)}. Got {pixels.dtype} {pixels.shape}. Give values of other "
                    "types as a file or an open rasterio data set."
                )
            pixels = pixels[..., [0, 0, 0, 1]] if len(bands) == 2 else pixels
        elif (
            pixels.dtype != np.uint8
            or pixels.shape[2:] not in ((1,), (3,), (4,))
            or not pixels.size
        ):
            raise AerodetError(
                "An image array must be uint8, rows x columns (grey), rows x columns x 3 (RGB) "
                f"or rows x columns x 4 (RGBA). Got {pixels.dtype} {pixels.shape}."
            )
        self.height, self.width = pixels.shape[:2]
        self._pixels = np.broadcast_to(pixels[..., :channels], (self.height, self.width, channels))
        self._alpha = pixels[..., channels:]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass

    def read(self, window: Window | None = None, shrink: float = 1) -> Pixels:
        window = window or Window(0, 0, self.width, self.height)
        part = np.s_[window.y0 : window.y1, window.x0 : window.x1]
        pixels = self._pixels[part].copy()
        if self._alpha.size:
            pixels *= self._alpha[part] > 0
        return resized(pixels, window.shape(shrink))
