"""What a model gets to see of an image: which windows, at what scale, in which batches."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from detectron2.config import CfgNode
from numpy.typing import NDArray

from aerodet.config import positive
from aerodet.data.catalog import Record
from aerodet.data.mapper import raster_options, to_tensor
from aerodet.errors import AerodetError
from aerodet.modeling.detector import padded
from aerodet.scenes.raster import ArrayRaster, Raster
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
MAX_TILES = 1_000_000


class View(NamedTuple):
    """A window of an image, in the image's pixels, that the model sees `scale` times as large."""

    image_id: Any
    image: Image
    window: Window
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width that the model sees."""
        height, width = (
            max(1, round(n * self.scale)) for n in (self.window.height, self.window.width)
        )
        return height, width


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
        self._announced: set[int] = set()

    def open(self, image: Image) -> Raster | ArrayRaster:
        if isinstance(image, str | PathLike):
            return Raster(Path(image), **self.reading)
        return ArrayRaster(np.asarray(image))

    def plan(self, image_id: Any, image: Image) -> list[View]:
        """Return the views of an image, scale by scale and row by row. No pixel is read."""
        with self.open(image) as raster:
            width, height, enlargement = raster.width, raster.height, self._enlargement(raster)
        views = []
        for scale in (enlargement * scale for scale in self.scales):
            size = max(2, round(self.size / scale))
            overlap = min(round(self.overlap / scale), size - 1)
            if max(1, width / (size - overlap)) * max(1, height / (size - overlap)) > MAX_TILES:
                raise AerodetError(
                    f"{image_id}: {width} x {height} pixels make more than {MAX_TILES:,} tiles, "
                    "the limit for one scene. Predict it in parts, or use a smaller overlap."
                )
            grid = tile_grid(width, height, size, overlap)
            views += [View(image_id, image, window, self.size / size) for window in grid]
        return views

    def batches(self, views: Iterable[View]) -> list[list[View]]:
        """Batch only views that pad to one shape, so that none depends on its neighbours."""
        runs = (list(run) for _, run in groupby(views, lambda view: tuple(map(padded, view.shape))))
        return [run[n : n + self.batch] for run in runs for n in range(0, len(run), self.batch)]

    def read(self, batches: Sequence[Sequence[View]]) -> Iterator[list[Record]]:
        """Yield the batches as a model's inputs. A failed read has `error`, not `image`."""
        tiles = self._tiles(view for batch in batches for view in batch)
        for batch in batches:
            yield list(islice(tiles, len(batch)))

    def _tiles(self, views: Iterable[View]) -> Iterator[Record]:
        for _, group in groupby(views, lambda view: view.image_id):
            left = list(group)[::-1]
            try:
                with self.open(left[0].image) as raster:
                    while left:
                        pixels = raster.read(left[-1].window, 1 / left[-1].scale)
                        yield describe(left.pop()) | {"image": to_tensor(pixels)}
            except AerodetError as error:
                yield from (describe(view) | {"error": str(error)} for view in reversed(left))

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


def describe(view: View) -> Record:
    """Return a view's input, less the pixels. Detections come back in the window's own pixels."""
    window = view.window
    return {
        "image_id": view.image_id,
        "window": window,
        "height": window.height,
        "width": window.width,
    }
