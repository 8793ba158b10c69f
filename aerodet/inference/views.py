"""Planning and reading an image's views: which windows, at what scale, in which batches."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import compress, groupby, islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.io import DatasetReader

from aerodet.errors import AerodetError
from aerodet.formats.areas import Area
from aerodet.geometry.boxes import Floats, envelopes_to_corners
from aerodet.inference.backend import Backend
from aerodet.inference.prefetch import in_order
from aerodet.inference.settings import Settings
from aerodet.scenes.raster import ArrayRaster, Pixels, Raster, open_raster
from aerodet.scenes.scene import Reader, Scene
from aerodet.scenes.tiles import Window, cheapest_tile, tile_grid

logger = logging.getLogger(__name__)

type Image = str | PathLike[str] | DatasetReader | NDArray[np.uint8]
"""A file, a URL, an open rasterio data set, or pixels as rows x columns (x RGB or RGBA)."""
type AnyArea = str | PathLike[str] | Area | shapely.Geometry
"""A GIS file of polygons, or a Shapely geometry in pixels."""
_IN_PIXELS = (
    "Give a Shapely polygon in the image's pixels, or for map coordinates a .gpkg, .geojson or "
    ".shp file."
)

# A model tolerates this much change of scale, and resampling would only blur.
_SCALE_TOLERANCE = 1.1
# Beyond this factor the objects are too small to be visible, and the time grows with its square.
MAX_ENLARGEMENT = 8
# Nor are they visible in a scene that shrinks to fewer pixels a side than this.
_MIN_SIDE = 16
# A decoder's memory grows with its queries, however small the images are.
_CPU_QUERIES, _GPU_QUERIES = 1600, 16_000


class View(NamedTuple):
    """A window of a scene, in the scene's pixels, that the model sees `scale` times as large."""

    image_id: Any
    scene: Scene
    window: Window
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width that the model sees."""
        return self.window.shape(1 / self.scale)


class LoadedView(NamedTuple):
    """A view's pixels as the model sees them, also in the back end's form; or a failed read.

    In a scene of several rasters, `missing` gives the error of each that could not be read.
    """

    image_id: Any
    window: Window
    pixels: Pixels = np.zeros((0, 0, 3), np.uint8)
    staged: Any = None
    error: str = ""
    missing: Mapping[Any, str] = {}

    @property
    def zoom(self) -> Floats:
        """The model's pixels per pixel of the image, in x and in y."""
        return np.divide(self.pixels.shape[1::-1], (self.window.width, self.window.height))


def pixel_area(area: AnyArea | None) -> Callable[[Image], Any]:
    """Read an area, and return the function that gives it in an image's pixels, or gives None."""
    if isinstance(area, shapely.Geometry) and area.area < 1:  # as one in degrees is
        raise AerodetError(f"The area covers less than one pixel. {_IN_PIXELS}")
    if area is None or isinstance(area, shapely.Geometry):
        return lambda _: area
    if not isinstance(area, str | PathLike | Area):
        raise AerodetError(f"The area cannot be given as {type(area).__name__}. {_IN_PIXELS}")
    polygons = area if isinstance(area, Area) else Area(Path(area))

    def in_pixels(image: Image) -> shapely.Geometry:
        with open_raster(image) as raster:
            return polygons.on(raster)

    return in_pixels


def outside_imagery(area: AnyArea | None) -> AerodetError:
    advice = _IN_PIXELS if isinstance(area, shapely.Geometry) else "Check its coordinate system."
    return AerodetError(f"The area lies outside the imagery. {advice}")


def moved(part: Window, frame: Window) -> Window:
    """Return a window of `frame` as a window of the image that `frame` lies in."""
    return Window(part.x0 + frame.x0, part.y0 + frame.y0, part.x1 + frame.x0, part.y1 + frame.y0)


def _window_in_scene(window: Window, scene: Scene) -> Window:
    """Return the window of a scene that holds a window of its one raster."""
    (raster,), (x0, y0, x1, y1) = scene.members.values(), window
    if not (0 <= x0 < x1 <= raster.width and 0 <= y0 < y1 <= raster.height):
        raise AerodetError(f"{window} is not inside the {raster.width} x {raster.height} image.")
    corners = scene.from_raster(envelopes_to_corners(window)[0])
    edges = np.array([np.floor(corners.min(0)), np.ceil(corners.max(0))])
    return Window(*edges.clip(0, (scene.width, scene.height)).astype(int).ravel().tolist())


class TileReader:
    """Plans and reads the views of images."""

    def __init__(self, settings: Settings, backend: Backend) -> None:
        self.settings, self.backend = settings, backend
        # A CPU gains from batches only while they fit its cache.
        self.batch = settings.batch or (max(1, 640**2 // settings.tile**2) if backend.on_cpu else 8)
        queries = _CPU_QUERIES if backend.on_cpu else _GPU_QUERIES
        self._largest_batch = settings.batch or queries // max(1, settings.queries)
        self.threads = max(1, settings.workers)
        self._announced: set[int] = set()

    def open(self, image: Image) -> Raster | ArrayRaster:
        return open_raster(image, **self.settings.raster_options)

    def scene(self, image: Image) -> Scene:
        return Scene.of(image, bands=self.settings.bands)

    def scale(self, raster: Raster | ArrayRaster | Scene) -> float:
        """Return how many times as large the model sees a raster, before TEST.SCALES."""
        return self.settings.scale * self._enlargement(raster)

    def plan(
        self,
        image_id: Any,
        image: Image | Scene,
        area: shapely.Geometry | None = None,
        within: Window | None = None,
    ) -> list[View]:
        """Return the views of an image, scale by scale and row by row. No pixel is read.

        Only those that touch `area` are kept. `within` is tiled in place of the image. Both are in
        the pixels of `image`: a raster's stored ones, or a scene's.
        """
        scene = image if isinstance(image, Scene) else self.scene(image)
        if scene is not image:
            area = scene.area_from_raster(area)
            within = within and _window_in_scene(Window(*within), scene)
        base = self.scale(scene)
        views, extent = [], within or scene
        for scale in sorted({base * scale for scale in self.settings.test_scales or [1]}):
            tile = self._tile(extent.width * scale, extent.height * scale)
            size = max(2, round(tile / scale))
            overlap = min(round(self.settings.overlap / scale), size - 1)
            if within is None:
                grid = scene.windows(size, overlap)
            else:
                grid = tile_grid(within.width, within.height, size, overlap, scene.path)
                grid = [moved(window, within) for window in grid]
            if area is not None:
                shapely.prepare(area)
                grid = list(
                    compress(grid, shapely.intersects(area, shapely.box(*np.array(grid).T)))
                )
            zoom = tile / size
            views += [View(image_id, scene, window, zoom) for window in grid]
        return views

    def batches(self, views: Iterable[View]) -> list[list[View]]:
        """Batch only views that pad to one shape, so that no result depends on its batch.

        A batch of views that are smaller or larger than a tile has about the usual pixel count.
        """
        batches: list[list[View]] = []
        for (height, width), run in groupby(views, lambda v: self.backend.input_shape(*v.shape)):
            fitting = self.batch * self.settings.tile**2 // (height * width)
            count = max(self.batch, min(fitting, self._largest_batch))
            if self.settings.max_tile and not self.settings.batch:
                count = max(1, min(count, fitting))
            while batch := list(islice(run, count)):
                batches.append(batch)
        return batches

    def read(self, batches: Sequence[Sequence[View]]) -> Iterator[list[LoadedView]]:
        """Yield the batches with their pixels."""
        runs = groupby((view for batch in batches for view in batch), lambda view: view.image_id)
        jobs = (job for _, views in runs for job in _Source(self, list(views)).jobs())
        prefetched = 2 * max([self.threads, *map(len, batches)])
        with closing(in_order(jobs, self.threads, prefetched)) as tiles:
            for batch in batches:
                yield list(islice(tiles, len(batch)))

    def _tile(self, width: float, height: float) -> int:
        """Return the tile size for a scene of this size, both in the model's pixels."""
        settings = self.settings
        return cheapest_tile(width, height, settings.tile, settings.max_tile, settings.overlap)

    def _enlargement(self, raster: Raster | ArrayRaster | Scene) -> float:
        """Return the factor that brings a raster to a resolution that the model was trained on."""
        resolutions = self.settings.resolution
        if not (resolutions and (actual := raster.resolution)):
            return 1
        trained = min(max(actual, min(resolutions)), max(resolutions))
        factor = actual / trained
        if 1 / _SCALE_TOLERANCE <= factor <= _SCALE_TOLERANCE:
            return 1
        mismatch = (
            f"{raster.path} has pixels of {actual:.3g} m, and the model learnt from {trained:.3g} m"
        )
        if factor > MAX_ENLARGEMENT or factor * max(raster.width, raster.height) < _MIN_SIDE:
            raise AerodetError(
                f"{mismatch}: no object would show. If the georeference is wrong, take the pixels "
                "as they are, with `--set INPUT.RESOLUTION []`."
            )
        if (rough := round(np.log2(factor))) not in self._announced:
            logger.info("%s. Such scenes are resized %.2g times.", mismatch, factor)
            self._announced.add(rough)
        return factor


class _Source:
    """An image that several threads read views from. It is open from the first to the last."""

    def __init__(self, reader: TileReader, views: Sequence[View]) -> None:
        self.reader, self.views = reader, views
        self._idle: list[Reader] = []
        self._files, self._lock = ExitStack(), threading.Lock()
        self._left, self._error = len(views), ""

    def jobs(self) -> Iterator[Callable[[], LoadedView]]:
        return (partial(self._read, view) for view in self.views)

    def _read(self, view: View) -> LoadedView:
        try:
            if not self._error:
                pixels, missing = self._pixels(view)
                staged = self.reader.backend.stage(pixels)
                return LoadedView(view.image_id, view.window, pixels, staged, missing=missing)
        except AerodetError as error:
            self._error = str(error)
        finally:
            with self._lock:
                self._left -= 1
                if not self._left:
                    self._files.close()
        return LoadedView(view.image_id, view.window, error=self._error)

    def _pixels(self, view: View) -> tuple[Pixels, dict[Any, str]]:
        def read(source: Reader) -> tuple[Pixels, dict[Any, str]]:
            pixels, failures = source.read(view.window, 1 / view.scale), source.failures
            names = view.scene.members_in(view.window) if failures else []
            return pixels, {name: failures[name] for name in names if name in failures}

        with self._lock:
            if not self._idle:
                self._idle.append(view.scene.open(**self.reader.settings.raster_options))
                self._files.push(self._idle[-1])
            if view.scene.striped:  # one shared reader, or each would decode the same strips
                return read(self._idle[-1])
            source = self._idle.pop()
        loaded = read(source)
        self._idle.append(source)
        return loaded
