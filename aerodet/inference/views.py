"""What a model gets to see of an image: which windows, at what scale, in which batches."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import groupby, islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from numpy.typing import NDArray

from aerodet.config import positive
from aerodet.data.catalog import Record
from aerodet.data.mapper import raster_options, to_tensor
from aerodet.errors import AerodetError
from aerodet.inference.prefetch import in_order
from aerodet.modeling.detector import padded
from aerodet.scenes.raster import ArrayRaster, Pixels, Raster
from aerodet.scenes.tiles import Window, check_tiling, tile_grid

logger = logging.getLogger(__name__)

Image = str | PathLike[str] | NDArray[np.uint8]
"""An image file, or pixels as rows x columns (x RGB)."""

# A model copes with this much change of scale, and resampling would only blur.
_NEAR_ENOUGH = 1.1
# Beyond this the objects are not in the pixels, and the time grows with the factor's square.
MAX_ENLARGEMENT = 8
# Nor are they in a scene that shrinks to fewer pixels a side than this.
_MIN_SIDE = 16
# A decoder's memory follows its queries, however small the images are.
_CPU_QUERIES, _GPU_QUERIES = 1600, 16_000


class View(NamedTuple):
    """A window of an image, in the image's pixels, that the model sees `scale` times as large."""

    image_id: Any
    image: Image
    window: Window
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width that the model sees."""
        return self.window.shape(1 / self.scale)


class Viewer:
    """Plans and reads the views of images, as a config asks for them."""

    def __init__(self, cfg: CfgNode) -> None:
        check_tiling(cfg.TILES.SIZE, cfg.TILES.OVERLAP)
        self.size, self.overlap = cfg.TILES.SIZE, cfg.TILES.OVERLAP
        self.scales = sorted({positive("Each of TEST.SCALES", s) for s in cfg.TEST.SCALES or [1]})
        self.resolutions = [positive("INPUT.RESOLUTION", float(r)) for r in cfg.INPUT.RESOLUTION]
        self.reading = raster_options(cfg)
        on_cpu = cfg.MODEL.DEVICE == "cpu"
        # A CPU gains from batches only while they fit its cache.
        self.batch = cfg.TEST.BATCH or (max(1, 640**2 // self.size**2) if on_cpu else 8)
        positive("TEST.BATCH", self.batch)
        queries = _CPU_QUERIES if on_cpu else _GPU_QUERIES
        self._largest_batch = cfg.TEST.BATCH or queries // max(1, cfg.MODEL.NUM_QUERIES)
        self.threads = max(1, cfg.DATALOADER.NUM_WORKERS)
        self.gpu = None if on_cpu else torch.cuda.current_device()
        self._announced: set[int] = set()

    def open(self, image: Image) -> Raster | ArrayRaster:
        if isinstance(image, str | PathLike):
            return Raster(Path(image), **self.reading)
        return ArrayRaster(np.asarray(image))

    def stage(self, pixels: Pixels) -> torch.Tensor:
        """Return a model's image, in memory that a GPU can copy from without the host's help."""
        if self.gpu is None:
            return to_tensor(pixels)
        with torch.cuda.device(self.gpu):
            return to_tensor(pixels).pin_memory()

    def plan(self, image_id: Any, image: Image) -> list[View]:
        """Return the views of an image, scale by scale and row by row. No pixel is read."""
        with self.open(image) as raster:
            width, height, enlargement = raster.width, raster.height, self._enlargement(raster)
        views = []
        for scale in (enlargement * scale for scale in self.scales):
            size = max(2, round(self.size / scale))
            overlap = min(round(self.overlap / scale), size - 1)
            grid = tile_grid(width, height, size, overlap, image_id)
            views += [View(image_id, image, window, self.size / size) for window in grid]
        return views

    def batches(self, views: Iterable[View]) -> list[list[View]]:
        """Batch only views that pad to one shape, so that none depends on its neighbours.

        Views that are smaller than a tile share the room of a batch of tiles.
        """
        batches: list[list[View]] = []
        for (height, width), run in groupby(views, lambda view: tuple(map(padded, view.shape))):
            fitting = self.batch * self.size**2 // (height * width)
            count = max(self.batch, min(fitting, self._largest_batch))
            while batch := list(islice(run, count)):
                batches.append(batch)
        return batches

    def read(self, batches: Sequence[Sequence[View]]) -> Iterator[list[Record]]:
        """Yield the batches as a model's inputs. A failed read has `error`, not `image`."""
        runs = groupby((view for batch in batches for view in batch), lambda view: view.image_id)
        jobs = (job for _, views in runs for job in _Source(self, list(views)).jobs())
        lead = 2 * max([self.threads, *map(len, batches)])
        with closing(in_order(jobs, self.threads, lead)) as tiles:
            for batch in batches:
                yield list(islice(tiles, len(batch)))

    def _enlargement(self, raster: Raster | ArrayRaster) -> float:
        """Return the factor that brings a raster to a resolution that the model has learnt."""
        if not (self.resolutions and isinstance(raster, Raster) and (own := raster.resolution)):
            return 1
        learnt = min(max(own, min(self.resolutions)), max(self.resolutions))
        factor = own / learnt
        if 1 / _NEAR_ENOUGH <= factor <= _NEAR_ENOUGH:
            return 1
        facts = f"{raster.path} has pixels of {own:.3g} m, and the model learnt from {learnt:.3g} m"
        if factor > MAX_ENLARGEMENT or factor * max(raster.width, raster.height) < _MIN_SIDE:
            raise AerodetError(
                f"{facts}: no object would show. If the georeference is wrong, take the pixels as "
                "they are, with `--set INPUT.RESOLUTION []`."
            )
        if (rough := round(np.log2(factor))) not in self._announced:
            logger.info("%s. Such scenes are resized %.2g times.", facts, factor)
            self._announced.add(rough)
        return factor


class _Source:
    """An image that several threads read views from. It is open from the first to the last."""

    def __init__(self, viewer: Viewer, views: Sequence[View]) -> None:
        self.viewer, self.views = viewer, views
        self._idle: list[Raster | ArrayRaster] = []
        self._files, self._lock = ExitStack(), threading.Lock()
        self._left, self._error = len(views), ""

    def jobs(self) -> list[Callable[[], Record]]:
        return [partial(self._read, view) for view in self.views]

    def _read(self, view: View) -> Record:
        try:
            if not self._error:
                return describe(view) | {"image": self.viewer.stage(self._pixels(view))}
        except AerodetError as error:
            self._error = str(error)
        finally:
            with self._lock:
                self._left -= 1
                if not self._left:
                    self._files.close()
        return describe(view) | {"error": self._error}

    def _pixels(self, view: View) -> Pixels:
        with self._lock:
            if not self._idle:
                self._idle.append(self.viewer.open(view.image))
                self._files.push(self._idle[-1])
            if self._idle[-1].striped:  # readers take turns, or each would decode the same strips
                return self._idle[-1].read(view.window, 1 / view.scale)
            raster = self._idle.pop()
        pixels = raster.read(view.window, 1 / view.scale)
        self._idle.append(raster)
        return pixels


def describe(view: View) -> Record:
    """Return a view's input, less the pixels. Detections come back in the window's own pixels."""
    window = view.window
    return {
        "image_id": view.image_id,
        "window": window,
        "height": window.height,
        "width": window.width,
    }
