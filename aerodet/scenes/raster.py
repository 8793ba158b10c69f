"""The one image reader, for training, prediction and drawing alike."""

import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import rasterio
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile
from rasterio._err import CPLE_BaseError
from rasterio._io import DatasetReaderBase
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from aerodet.errors import AerodetError
from aerodet.scenes import remote
from aerodet.scenes.georeference import Georeference, read_georeference
from aerodet.scenes.tiles import Window

Pixels = NDArray[np.uint8]
"""Rows x columns x (red, green, blue)."""

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".jp2", ".vrt")

# Images often have each other's suffix. But one that held a VRT's text could open any file or URL.
_PLAIN_DRIVERS = ["GTiff", "PNG", "JPEG", "BMP", "WEBP", "JP2OpenJPEG", "GIF"]

# For each EXIF orientation: whether the stored image is transposed, then mirrored in x and in y.
_ORIENTATIONS = {
    "2": (False, True, False),
    "3": (False, True, True),
    "4": (False, False, True),
    "5": (True, False, False),
    "6": (True, True, False),
    "7": (True, True, True),
    "8": (True, False, True),
}
_GDAL_SETTINGS = {
    # Listing a folder of thousands of images would cost more than decoding one of them.
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
    # This shortcut returns stale memory, and no error, for a file that was cut short.
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",
}
# Or GDAL would shrink a JPEG by decoding less of it, which filters and shifts it in another way.
_NO_OVERVIEWS = {"GDAL_OVERVIEW_OVERSAMPLING_THRESHOLD": 0}
# GDAL finds the EXIF of a JPEG, but not of these.
_EXIF_READERS = {"PNG": PngImageFile, "WEBP": WebPImageFile}
_MIN_CACHE, _MAX_CACHE = 32 << 20, 2 << 30
# Threads that change the warning filters at once would undo each other.
_OPENING = threading.Lock()
_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)


def is_image(path: Path) -> bool:
    """Whether `path` is named like an image. Hidden files, such as macOS's `._x.png`, are not."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


class Raster:
    """An image, read window by window as upright 8-bit RGB. Use it in a `with` block.

    Args:
        source: a file, an http(s) URL, or an open rasterio data set, which is left open.
        bands: the one or three bands to show as red, green and blue, counted from 1.
        value_range: the values that become 0 and 255. By default 8-bit data stays as it is, and
            deeper data is stretched between the 0.5th and 99.5th percentiles of the whole scene.
    """

    def __init__(
        self,
        source: "PathLike[str] | str | DatasetReader",
        bands: Sequence[int] = (),
        value_range: tuple[float, float] | None = None,
    ) -> None:
        self._borrowed = isinstance(source, DatasetReaderBase)
        self._url = str(source) if remote.is_url(source) else ""
        self.path: Path | str
        """What messages call the raster."""
        if self._borrowed:
            self._file: DatasetReader = source
            name = self._file.name
            self.path, orientation = remote.public_url(name) if remote.is_url(name) else name, "1"
            if self._file.closed:
                raise AerodetError(f"{self.path}: this rasterio data set has been closed.")
        else:
            self.path = remote.public_url(self._url) if self._url else Path(source)
            if not (self._url or Path(source).is_file()):
                raise AerodetError(f"{self.path}: no such image file.")
            with _OPENING, self._reading(), warnings.catch_warnings():
                warnings.simplefilter("ignore", NotGeoreferencedWarning)
                suffix = Path(self.path).suffix.lower()
                plain = suffix != ".vrt" and (self._url or suffix in IMAGE_SUFFIXES)
                location = f"/vsicurl/{self._url}" if self._url else self.path
                self._file = DatasetReader(location, driver=_PLAIN_DRIVERS if plain else None)
                orientation = self._exif_orientation()
        self._transposed, self._mirror_x, self._mirror_y = _ORIENTATIONS.get(
            orientation, (False, False, False)
        )
        self.height, self.width = self._file.shape[:: -1 if self._transposed else 1]
        self._bands = self._choose_bands(list(bands))
        self._given_range = value_range

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._borrowed:
            self._file.close()

    @property
    def files(self) -> list[Path]:
        """The file with its sidecars and, for a VRT, its sources."""
        with self._reading():
            return [path for name in self._file.files if (path := Path(name)).is_file()]

    @property
    def version(self) -> list[Any]:
        """What changes when the raster does: each file's name, size and time, or a URL's ETag."""
        if self._url:
            return [self.path, *remote.url_version(self._url)]
        statuses = ((path.name, path.stat()) for path in self.files)
        return sorted([name, status.st_size, status.st_mtime_ns] for name, status in statuses)

    @cached_property
    def georeference(self) -> Georeference | None:
        """Where the pixels lie, by the file's transform or else by its control points."""
        with self._reading():
            return read_georeference(self._file)

    @property
    def resolution(self) -> float | None:
        """The size of a pixel on the ground in metres, if it is known."""
        return self.georeference.resolution(self.width, self.height) if self.georeference else None

    @property
    def striped(self) -> bool:
        """Whether threads must take turns with one reader, rather than open one each.

        That holds where a window decodes whole rows, and for a data set that the caller opened.
        """
        file = self._file
        return self._borrowed or file.block_shapes[0][1] == file.width or file.driver == "VRT"

    def read(self, window: Window | None = None, shrink: float = 1) -> Pixels:
        """Return a window, by default the whole image, `shrink` times smaller.

        Pixels without data are black.
        """
        window = window or Window(0, 0, self.width, self.height)
        shape = window.shape(shrink)
        paletted = self._file.colorinterp[self._bands[0] - 1] == ColorInterp.palette
        values, valid = self._read_values(window, shape, smooth=not paletted)
        if shrink != 1 and values.dtype.kind == "f" and not np.isfinite(values).all():
            # Smoothing spreads each NaN over all the pixels that it is averaged into.
            nearest, valid = self._read_values(window, shape)
            values = np.where(np.isfinite(values), values, nearest)
        if paletted:
            values = self._palette[values[..., 0]]
        elif self._value_range:
            low, high = self._value_range
            scaled = (values.astype(np.float32).clip(low, high) - low) * (255 / (high - low))
            values = np.nan_to_num(scaled).round().astype(np.uint8)
        if valid is not None:
            values = values * valid.any(2, keepdims=True)
        # OpenCV interleaves the bands several times as fast as NumPy does.
        return np.asarray(cv2.merge([values[..., n % values.shape[2]] for n in range(3)]), np.uint8)

    @contextmanager
    def _reading(self, **settings: int) -> Iterator[None]:
        with rasterio.Env(
            **_GDAL_SETTINGS | (remote.GDAL_SETTINGS if self._url else {}) | settings
        ):
            try:
                yield
            except (RasterioError, CPLE_BaseError, ValueError) as error:
                cause = str(error.__cause__ or error)
                if self._url:
                    cause = re.sub(r"\?\S+|(?<=//)\S+@", "", cause)  # tokens and passwords
                    raise AerodetError(
                        f"{self.path}: could not be fetched as an image. Check the URL and the "
                        f"connection, and try again. ({cause})"
                    ) from None
                raise AerodetError(f"{self.path}: cannot be read as an image: {cause}") from None

    def _exif_orientation(self) -> str:
        """As in a GIS, a TIFF or a georeferenced image stays as it is stored."""
        orientation = self._file.tags().get("EXIF_Orientation", "1").strip()
        if not self._url and (reader := _EXIF_READERS.get(self._file.driver)):
            exif = Image.Exif()
            with suppress(ValueError, SyntaxError, OSError), reader(self.path) as header:
                exif.load(header.info.get("exif", b""))
            orientation = str(exif.get(ExifTags.Base.Orientation, 1))
        return "1" if orientation != "1" and self.georeference else orientation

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
            return [1, 2, 3] if file.count >= 3 else [1]
        if len(bands) not in (1, 3) or not all(1 <= band <= file.count for band in bands):
            raise AerodetError(
                f"{self.path}: give one or three of its bands 1 to {file.count}, not {bands}."
            )
        return bands

    def _read_values(
        self, window: Window, size: tuple[int, int], smooth: bool = False
    ) -> tuple[NDArray, NDArray | None]:
        """Return the upright values at a height and width, and which are data (None if all)."""
        x0, y0, x1, y1 = window
        columns = (self.width - x1, self.width - x0) if self._mirror_x else (x0, x1)
        rows = (self.height - y1, self.height - y0) if self._mirror_y else (y0, y1)
        stored = (columns, rows) if self._transposed else (rows, columns)
        shape = (len(self._bands), *size[:: -1 if self._transposed else 1])

        def upright(planes: NDArray) -> NDArray:
            image = planes.transpose((2, 1, 0) if self._transposed else (1, 2, 0))
            return image[:: -1 if self._mirror_y else 1, :: -1 if self._mirror_x else 1]

        valid, method = None, Resampling.bilinear if smooth else Resampling.nearest
        rows_needed = stored[0][1] - stored[0][0] if smooth else shape[1]
        settings = _NO_OVERVIEWS if self._file.driver == "JPEG" else {}
        with self._reading(GDAL_CACHEMAX=self._cache_size(rows_needed), **settings):
            planes = self._file.read(self._bands, window=stored, out_shape=shape, resampling=method)
            values = upright(planes)
            if MaskFlags.all_valid not in self._file.mask_flag_enums[self._bands[0] - 1]:
                masks = self._file.read_masks(self._bands, window=stored, out_shape=shape)
                valid = upright(masks) > 0
        if values.dtype.kind == "f":
            valid = np.isfinite(values).all(2, keepdims=True) & (True if valid is None else valid)
        return values, valid

    def _cache_size(self, rows: int) -> int:
        """Return the bytes that GDAL may keep. Left alone, it fills a twentieth of the memory.

        A file in strips needs a whole row of windows kept, or each would decode the strips again.
        """
        file = self._file
        # A row of upright windows runs down a turned file.
        rows = file.height if self._transposed else rows
        row = file.width * (file.count * np.dtype(file.dtypes[0]).itemsize + 1)
        return max(_MIN_CACHE, min(self.striped * rows * row, _MAX_CACHE))

    @cached_property
    def _palette(self) -> Pixels:
        colours = self._file.colormap(self._bands[0])
        table = np.zeros((np.iinfo(self._file.dtypes[0]).max + 1, 3), np.uint8)
        table[list(colours)] = [colour[:3] for colour in colours.values()]
        return table

    @cached_property
    def _value_range(self) -> tuple[float, float] | None:
        if self._given_range or self._file.dtypes[0] == "uint8":
            return self._given_range
        if self._borrowed or self._url:
            return _percentiles(self.sample())
        path = Path(self.path)
        return _stretch(path.resolve(), tuple(self._bands), path.stat().st_mtime_ns)

    def sample(self) -> NDArray:
        """Return up to a million of the scene's values that hold data, evenly spread."""
        size = min(self.height, 1024), min(self.width, 1024)
        values, valid = self._read_values(Window(0, 0, self.width, self.height), size)
        return values if valid is None else values[valid.all(2)]


@lru_cache(maxsize=4096)
def _stretch(path: Path, bands: tuple[int, ...], _version: int) -> tuple[float, float]:
    """Return a scene's value range. Training opens a scene once per tile, so it is remembered."""
    with Raster(path, bands) as raster:
        return _percentiles(raster.sample())


def _percentiles(sample: NDArray) -> tuple[float, float]:
    low, high = np.percentile(sample, [0.5, 99.5]).tolist() if sample.size else (0, 0)
    if high <= low and sample.size:  # nearly all of one value, such as a calm sea
        low, high = float(sample.min()), float(sample.max())
    return low, high if high > low else low + 1


class ArrayRaster:
    """An image in memory, with the interface of `Raster`."""

    striped = False
    path, georeference, resolution = "The array", None, None

    def __init__(self, pixels: NDArray) -> None:
        if pixels.ndim == 2:
            pixels = pixels[..., None]
        if (
            pixels.dtype != np.uint8
            or pixels.shape[2:] not in ((1,), (3,), (4,))
            or not pixels.size
        ):
            raise AerodetError(
                "An image array must be uint8, rows x columns (grey), rows x columns x 3 (RGB) "
                f"or rows x columns x 4 (RGBA). Got {pixels.dtype} {pixels.shape}."
            )
        self.height, self.width = pixels.shape[:2]
        self._pixels = np.broadcast_to(pixels[..., :3], (self.height, self.width, 3))
        self._alpha = pixels[..., 3:]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def read(self, window: Window | None = None, shrink: float = 1) -> Pixels:
        window = window or Window(0, 0, self.width, self.height)
        part = np.s_[window.y0 : window.y1, window.x0 : window.x1]
        pixels = self._pixels[part].copy()
        if self._alpha.size:
            pixels *= self._alpha[part] > 0
        if shrink == 1:
            return pixels
        # Pillow's bilinear filter is GDAL's, so an array looks as its file would.
        size = window.shape(shrink)[::-1]
        return np.array(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))


def open_raster(
    source: Any, bands: Sequence[int] = (), value_range: tuple[float, float] | None = None
) -> Raster | ArrayRaster:
    """Open a file, a URL, an open rasterio data set or an array of pixels."""
    if isinstance(source, str | PathLike | DatasetReaderBase):
        return Raster(source, bands, value_range)
    return ArrayRaster(np.asarray(source))
