"""The one image reader, for training, prediction and drawing alike."""

import logging
import math
from collections.abc import Sequence
from copy import copy
from functools import cached_property, lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from rasterio._io import DatasetReaderBase
from rasterio.enums import ColorInterp, MaskFlags, Resampling

from aerodet.errors import AerodetError
from aerodet.scenes.array_raster import ArrayRaster as ArrayRaster
from aerodet.scenes.bands import Ranges, band_groups, channel_count, check_bands, joined, listed
from aerodet.scenes.pixels import Bounds, resized
from aerodet.scenes.pixels import Pixels as Pixels
from aerodet.scenes.raster_file import RasterFile
from aerodet.scenes.raster_file import is_image as is_image
from aerodet.scenes.raster_file import spread as spread
from aerodet.scenes.strips import RowCache
from aerodet.scenes.tiles import Window
from aerodet.scenes.value_range import Sample, ValueRange, bright_fill, is_for_bytes, measure_levels

logger = logging.getLogger(__name__)

# Without this, GDAL would shrink a JPEG by decoding less of it, which filters and shifts it in
# another way.
_NO_OVERVIEWS = {"GDAL_OVERVIEW_OVERSAMPLING_THRESHOLD": 0}
_MIN_CACHE, _MAX_CACHE = 32 << 20, 2 << 30
# A row of windows that takes more bytes than this is kept on disk.
_MAX_ROW_IN_MEMORY = 256 << 20
_SAMPLE_SIDE = 1024
# Where GDAL must not smooth, up to this many times the wanted side is read and then shrunk.
_OVERSAMPLING = 4
_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)


def sample_side(rasters: int) -> int:
    """Return the side at which to sample each of several rasters."""
    return max(_SAMPLE_SIDE // 4, int(_SAMPLE_SIDE / rasters**0.5))


class Raster(RasterFile):
    """An image, read window by window as 8-bit pixels. Use it in a `with` block.

    A photo's EXIF orientation is applied, so windows and sizes are as it is displayed.

    Args:
        source: a file, an http(s) URL, or an open rasterio data set, which is left open.
        bands: the bands to read, counted from 1. `aerodet.scenes.bands` says what each becomes.
        value_range: the values of 16-bit or float data that become 0 and 255, for all bands or for
            each. It is guessed from the scene if it is not given, or if it would leave the scene
            black or white. 8-bit data stays as it is, unless the range is two whole numbers from 0
            to 255.
    """

    def __init__(
        self,
        source: Any,
        bands: Sequence[int] = (),
        value_range: Ranges | None = None,
    ) -> None:
        check_bands(bands, value_range or ())
        super().__init__(source)
        self.bands = self._all_bands = self._choose_bands(list(bands))
        self.channels = channel_count(self.bands)
        self._given_range: Any = value_range and tuple(value_range)
        self._rows: RowCache | None = None
        self._has_been_read = False
        self.sharing = 1
        """How many rasters are read in turn. They share GDAL's cache."""
        self._parts: list[Raster] = []
        groups = band_groups([self._file.dtypes[n - 1] for n in self.bands], self._given_range)
        if len(groups) > 1:
            self._parts = [self._part(*group) for group in groups]
        else:
            self._given_range = groups[0][1]
        self._alpha_is_data = self.channels > 3 and bool({*self._alpha_bands()} & {*self.bands})

    def close(self) -> None:
        if self._rows:
            self._rows.close()
        super().close()

    @property
    def parts(self) -> list["Raster"]:
        """A raster on the same open file for each group of bands that share a value range."""
        return self._parts or [self]

    @property
    def unused_bands(self) -> list[int]:
        """The bands that are neither read nor tagged as alpha."""
        return sorted({*self._file.indexes} - {*self.bands, *self._alpha_bands()})

    @property
    def deep(self) -> bool:
        """Whether any values have more than 8 bits, and so need a value range."""
        if self._parts:
            return any(part.deep for part in self._parts)
        return self._file.dtypes[self.bands[0] - 1] != "uint8" and not self._paletted

    @property
    def value_range(self) -> Ranges | None:
        """The values that `read` turns into 0 and 255; None if it leaves them as they are."""
        return joined([(len(p.bands), r) for p, r in zip(self.parts, self._ranges, strict=True)])

    @cached_property
    def _ranges(self) -> list[ValueRange | None]:
        if self._borrowed or not self.deep:
            return self._choose_ranges()
        if self._url:
            source, version = self._url, str(self.version)
        else:
            source, version = (
                str(Path(self.path).resolve()),
                str(Path(self.path).stat().st_mtime_ns),
            )
        return _remembered_ranges(source, tuple(self.bands), self._given_range, version)

    def read(self, window: Window | None = None, shrink: float = 1) -> Pixels:
        """Return a window, by default the whole image, `shrink` times smaller.

        Pixels without data are black.
        """
        window = window or Window(0, 0, self.width, self.height)
        return self.resample(window, window.shape(shrink))

    def resample(self, bounds: Bounds, shape: tuple[int, int]) -> Pixels:
        """Return a part of the image at the given height and width."""
        x0, y0, x1, y1 = bounds
        window = Window(math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1))
        # A single window is cheaper without a cache, and that is all that training reads at once.
        repeated, self._has_been_read = self._has_been_read, True
        inner = x0 - window.x0, y0 - window.y0, x1 - window.x0, y1 - window.y0
        if not (repeated and self._wants_row_cache(window)):
            if not self._alpha_is_data:
                return self._decode(bounds, shape)
            # GDAL's smoothing would weigh the other bands by that one.
            height, width = np.minimum(window.shape(1), np.multiply(shape, _OVERSAMPLING)).tolist()
            zoom = np.tile([width / window.width, height / window.height], 2)
            edges = np.minimum(zoom * inner, [width, height] * 2)
            return resized(self._decode(window, (height, width)), shape, (*edges.tolist(),))
        if self._rows is None or self._rows.rows < window.height:
            if self._rows:
                self._rows.close()
            rows = window.height + 2  # windows with fractional edges differ in height
            size = rows, self.width, self.channels
            self._rows = RowCache(size, lambda part: self._decode(part, part.shape(1)))
        return resized(self._rows.read(window), shape, inner)

    def sample(
        self, side: int = _SAMPLE_SIDE, window: Window | None = None, *, whole: bool = True
    ) -> Sample:
        """Return the raw values of a window, by default the whole image, at most `side` a side.

        They are those of the first of `parts`. A valid pixel has data in all of its bands or,
        without `whole`, in any.
        """
        window = window or Window(0, 0, self.width, self.height)
        size = min(window.height, side), min(window.width, side)
        values, valid = self.parts[0]._read_values(window, size)
        if valid is None:
            return Sample(values, np.ones(size, bool))
        return Sample(values, np.asarray(valid.all(2) if whole else valid.any(2)))

    def check_alpha(self) -> None:
        """Refuse a transparency mask in place of a band.

        The tag does not tell: GDAL gives it to the fourth of any four 8-bit bands.
        """
        tagged = [part for part in self._parts[1:] if part.bands[0] in self._alpha_bands()]
        for part in tagged if self._alpha_is_data else []:
            picture, alpha = (raster.sample(_SAMPLE_SIDE // 4).values for raster in (self, part))
            top = np.iinfo(alpha.dtype).max if alpha.dtype.kind == "u" else 255
            shown = alpha[picture.any(2) & (picture != top).any(2)]
            if shown.size and (shown == top).mean() > 0.99:
                raise AerodetError(
                    f"{self.path}: its band {part.bands[0]} is transparency (alpha), but the bands "
                    f"{listed(self.bands)} are needed as data. If it does hold data, remove the "
                    f"tag: gdal_edit -colorinterp_{part.bands[0]} undefined FILE."
                )

    def _part(self, bands: slice, value_range: ValueRange | None) -> "Raster":
        part = copy(self)
        part.bands, part._given_range, part._paletted = self.bands[bands], value_range, False
        return part

    def _decode(self, bounds: Bounds, shape: tuple[int, int]) -> Pixels:
        planes, smooth = [], not (self._paletted or self._alpha_is_data)
        for part, value_range in zip(self.parts, self._ranges, strict=True):
            part.sharing = self.sharing
            planes += list(part._as_bytes(bounds, shape, value_range, smooth).transpose(2, 0, 1))
        # OpenCV interleaves the bands several times as fast as NumPy does.
        return np.asarray(cv2.merge(planes[:1] * (self.channels - len(planes)) + planes), np.uint8)

    def _as_bytes(
        self, bounds: Bounds, shape: tuple[int, int], value_range: ValueRange | None, smooth: bool
    ) -> NDArray[np.uint8]:
        values, valid = self._read_values(bounds, shape, smooth)
        is_resampled = shape != (bounds[3] - bounds[1], bounds[2] - bounds[0])
        if is_resampled and values.dtype.kind == "f" and not np.isfinite(values).all():
            # Smoothing spreads each NaN over all the pixels that it is averaged into.
            nearest, valid = self._read_values(bounds, shape)
            values = np.where(np.isfinite(values), values, nearest)
        if self._paletted:
            values = self._palette[values[..., 0]]
        elif value_range:
            low, high = value_range
            scaled = (values.astype(np.float32).clip(low, high) - low) * (255 / (high - low))
            if (fill := bright_fill(values, value_range)) is not None:
                scaled[fill] = 0
            values = np.nan_to_num(scaled).round().astype(np.uint8)
        return values if valid is None else values * valid.any(2, keepdims=True)

    def _choose_bands(self, bands: list[int]) -> list[int]:
        file = self._file
        if not file.count or file.dtypes[0].startswith("complex"):
            raise AerodetError(
                f"{self.path}: holds no real-valued band. Convert complex radar data to amplitude, "
                "or extract one subdataset, first."
            )
        if not bands:
            if all(colour in file.colorinterp for colour in _RGB):
                return [file.colorinterp.index(colour) + 1 for colour in _RGB]
            shown = [n for n in file.indexes if n not in self._alpha_bands()] or [1]
            alike = len({file.dtypes[n - 1] for n in shown[:3]}) == 1
            return shown[:3] if len(shown) >= 3 and alike else shown[:1]
        if missing := [band for band in bands if not 1 <= band <= file.count]:
            raise AerodetError(
                f"{self.path}: has no band {missing[0]}, only bands 1 to {file.count}. The bands "
                f"{listed(bands)} are needed. If it has them in other places, give --bands."
            )
        return bands

    def _read_values(
        self, window: Bounds, size: tuple[int, int], smooth: bool = False
    ) -> tuple[NDArray, NDArray | None]:
        """Return the raw values at a height and width, and which are data (None if all)."""
        x0, y0, x1, y1 = window
        columns = (self.width - x1, self.width - x0) if self._mirror_x else (x0, x1)
        rows = (self.height - y1, self.height - y0) if self._mirror_y else (y0, y1)
        stored = (columns, rows) if self._transposed else (rows, columns)
        shape = (len(self.bands), *size[:: -1 if self._transposed else 1])

        def as_displayed(planes: NDArray) -> NDArray:
            image = planes.transpose((2, 1, 0) if self._transposed else (1, 2, 0))
            return image[:: -1 if self._mirror_y else 1, :: -1 if self._mirror_x else 1]

        valid, method = None, Resampling.bilinear if smooth else Resampling.nearest
        rows_needed = math.ceil(stored[0][1] - stored[0][0]) if smooth else shape[1]
        settings = _NO_OVERVIEWS if self._file.driver == "JPEG" else {}
        with self._reading(GDAL_CACHEMAX=self._cache_size(rows_needed), **settings):
            planes = self._file.read(self.bands, window=stored, out_shape=shape, resampling=method)
            values = as_displayed(planes)
            flags = self._file.mask_flag_enums[self.bands[0] - 1]
            if MaskFlags.nodata in flags and self._alpha_bands():  # rasterio would warn
                valid = values != self._file.nodata
            elif not {MaskFlags.all_valid, MaskFlags.alpha} & set(flags):
                masks = self._file.read_masks(self.bands, window=stored, out_shape=shape)
                valid = as_displayed(masks) > 0
            # GDAL's masks follow alpha only in 2 or 4 bands of 8 or 16 bits, and without nodata.
            for band in set(self._alpha_bands()) - set(self._all_bands):
                alpha = self._file.read([band], window=stored, out_shape=(1, *shape[1:]))
                valid = (as_displayed(alpha) > 0) & (True if valid is None else valid)
        if values.dtype.kind == "f":
            valid = np.isfinite(values).all(2, keepdims=True) & (True if valid is None else valid)
        return values, valid

    def _cache_size(self, rows: int) -> int:
        """Return the size of GDAL's cache in bytes. By default it fills a twentieth of the memory.

        A file in strips needs a whole row of windows kept, or each would decode the strips again.
        """
        needed = self._row_bytes(rows)
        if needed > _MAX_ROW_IN_MEMORY and not self._transposed:
            return _MIN_CACHE  # `RowCache` keeps it
        # The parts are read in turn, and each block should be decoded for only the first.
        least = min(_MIN_CACHE * (channel_count(self._all_bands) - 2), _MAX_ROW_IN_MEMORY)
        return max(least, min(self.sharing * needed, _MAX_CACHE))

    def _row_bytes(self, rows: int) -> int:
        """Return the bytes that are decoded for a row of windows; 0 for a tiled file."""
        file = self._file
        # A row of windows, as displayed, runs down a transposed file.
        rows = file.height if self._transposed else rows
        row = file.width * (file.count * np.dtype(file.dtypes[0]).itemsize + 1)
        return self._in_strips * rows * row

    def _wants_row_cache(self, window: Window) -> bool:
        large = self._row_bytes(window.height) > _MAX_ROW_IN_MEMORY
        return large and window.width < self.width and not self._transposed

    @cached_property
    def _paletted(self) -> bool:
        return bool(self._file.colorinterp[self.bands[0] - 1] == ColorInterp.palette)

    @cached_property
    def _palette(self) -> Pixels:
        colours = self._file.colormap(self.bands[0])
        table = np.zeros((np.iinfo(self._file.dtypes[0]).max + 1, 3), np.uint8)
        table[list(colours)] = [colour[:3] for colour in colours.values()]
        return table

    def _choose_ranges(self) -> list[ValueRange | None]:
        """Only the first part can tell smaller units, since a height band may be black anyway."""
        first, *others = self.parts
        chosen = first._choose_range(may_be_black=False)
        same_units = chosen == first._given_range
        return [chosen, *(part._choose_range(same_units) for part in others)]

    def _choose_range(self, may_be_black: bool) -> ValueRange | None:
        given = self._given_range
        if not self.deep:
            return given if given and is_for_bytes(given) else None
        if given:
            # The first rows nearly always settle it, which saves a pass over the whole file.
            values, valid = self.sample(64, Window(0, 0, self.width, min(self.height, 8)))
            low, high = given
            if valid.any() and low + (high - low) / 32 < np.median(values[valid]) < high:
                return given
        levels = measure_levels(sample := self.sample())
        if given and (levels.fit(given, may_be_black) or not sample.valid.any()):
            return given
        if given:
            logger.info(
                "%s: its values (%.4g to %.4g) are in other units than the model's value range "
                "(%.4g to %.4g), so it is scaled by its own range.",
                *(self.path, *levels.value_range, *given),
            )
        return levels.value_range


@lru_cache(maxsize=4096)
def _remembered_ranges(
    source: str, bands: tuple[int, ...], given: Ranges | None, _version: str
) -> list[ValueRange | None]:
    """Training opens a scene once per tile, and prediction once per thread."""
    with Raster(source, bands, given) as raster:
        return raster._choose_ranges()


def open_raster(
    source: Any, bands: Sequence[int] = (), value_range: Ranges | None = None
) -> Raster | ArrayRaster:
    """Open a file, a URL, an open rasterio data set or an array of pixels."""
    if isinstance(source, str | PathLike | DatasetReaderBase):
        return Raster(source, bands, value_range)
    return ArrayRaster(np.asarray(source), bands)
