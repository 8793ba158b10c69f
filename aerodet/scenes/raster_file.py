"""Opening an image file safely, and reading its header."""

import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import rasterio
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile
from rasterio._err import CPLE_BaseError
from rasterio._io import DatasetReaderBase
from rasterio.enums import ColorInterp
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from aerodet.errors import AerodetError
from aerodet.scenes import remote
from aerodet.scenes.georeference import Georeference, read_georeference

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".jp2", ".vrt")

# A suffix is often wrong, so all of these are tried. VRT is not: it could open any file or URL.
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
    # Lifts GDAL's limit of 500 MB for a progressive JPEG. `_check_jpeg_size` has a higher one.
    "JPEGMEM": "8000M",
}
# GDAL finds the EXIF of a JPEG, but not of these.
_EXIF_READERS = {"PNG": PngImageFile, "WEBP": WebPImageFile}
_MAX_PROGRESSIVE_PIXELS = 10**9
_LAST_BYTES = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
# Threads that change the warning filters at once would undo each other.
_OPENING = threading.Lock()
_DATE_TAGS = (
    "ACQUISITIONDATETIME",
    "ACQUISITION_DATE",
    "EXIF_DateTimeOriginal",
    "TIFFTAG_DATETIME",
)
_SAMPLED_RASTERS = 64


def is_image(path: Path) -> bool:
    """Whether `path` is named like an image. Hidden files, such as macOS's `._x.png`, are not."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def spread[Item](items: Sequence[Item], count: int = _SAMPLED_RASTERS) -> list[Item]:
    """Return at most `count` items, evenly spread."""
    count = min(count, len(items))
    return [items[n * len(items) // count] for n in range(count)]


class RasterFile:
    """An open image file with its size, orientation and georeference. `Raster` reads its pixels."""

    def __init__(self, source: Any) -> None:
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
            self._check_jpeg_size()
        self._transposed, self._mirror_x, self._mirror_y = _ORIENTATIONS.get(
            orientation, (False, False, False)
        )
        self.height, self.width = self._file.shape[:: -1 if self._transposed else 1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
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
        """Where the pixels lie, by the file's transform, control points or RPCs."""
        with self._reading():
            return read_georeference(self._file)

    @property
    def resolution(self) -> float | None:
        """The size of a pixel on the ground in metres, if it is known."""
        return self.georeference.resolution(self.width, self.height) if self.georeference else None

    @property
    def day(self) -> str:
        """The day on which the file's tags say it was taken or else made, as YYYYMMDD, or ""."""
        with self._reading():
            tags = self._file.tags() | self._file.tags(ns="IMAGERY")
        stated = next((tags[name] for name in _DATE_TAGS if name in tags), "")
        return re.sub(r"\D", "", stated)[:8]

    @property
    def striped(self) -> bool:
        """Whether threads must share one reader, rather than open one each.

        That holds where a window decodes whole rows, and for a data set that the caller opened.
        """
        return self._borrowed or self._in_strips

    def verify(self) -> None:
        """Raise an AerodetError if the file is cut short. An intact file is hardly read."""
        if self._file.driver == "VRT":
            for name in self._sources():
                with type(self)(name) as source:
                    if source._file.driver != "VRT":
                        source.verify()
        elif not self._ends_properly():
            width, height = self._file.width, self._file.height
            with self._reading():
                for x, y in (0, 0), (width - 1, height - 1):
                    self._file.read(window=((y, y + 1), (x, x + 1)), masked=True)

    def _sources(self) -> list[Path]:
        """Return the local images that a VRT is made of."""
        return [path for path in self.files[1:] if is_image(path)]

    def _ends_properly(self) -> bool:
        if self._borrowed or self._url or not (ending := _LAST_BYTES.get(self._file.driver)):
            return False
        with open(self.path, "rb") as file:  # noqa: PTH123
            file.seek(-len(ending), 2)
            return file.read() == ending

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

    def _check_jpeg_size(self) -> None:
        """A progressive JPEG can only be decoded whole, in up to 6 bytes a pixel."""
        if self._url or self._file.driver != "JPEG":
            return
        if self._file.width * self._file.height > _MAX_PROGRESSIVE_PIXELS:
            with suppress(SyntaxError, OSError), JpegImageFile(self.path) as header:
                if header.info.get("progressive"):
                    raise AerodetError(
                        f"{self.path}: a progressive JPEG may have {_MAX_PROGRESSIVE_PIXELS:,} "
                        "pixels at most. Save it as a baseline JPEG or a tiled GeoTIFF."
                    )

    def _alpha_bands(self) -> list[int]:
        return [n for n, kind in enumerate(self._file.colorinterp, 1) if kind == ColorInterp.alpha]

    @cached_property
    def _in_strips(self) -> bool:
        """Whether reading a window decodes whole rows. For a VRT, some of its sources tell."""
        if self._file.driver != "VRT":
            return bool(self._file.block_shapes[0][1] == self._file.width)
        for name in spread(self._sources(), 4):
            with suppress(AerodetError), type(self)(name) as source:  # reading reports a bad one
                if source._file.driver == "VRT" or source._in_strips:
                    return True
        return False
