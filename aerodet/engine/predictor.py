"""Running a model over whole scenes, tile by tile."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby, islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from numpy.typing import NDArray
from torch import nn

from aerodet.config import choice
from aerodet.data.catalog import Record, predicted_objects
from aerodet.data.mapper import raster_options, to_tensor
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import visible_fractions
from aerodet.modeling.detector import padded
from aerodet.scenes.merge import STRATEGIES, merge_tiles
from aerodet.scenes.raster import ArrayRaster, Raster
from aerodet.scenes.tiles import Window, check_tiling, tile_grid

logger = logging.getLogger(__name__)

Image = str | PathLike[str] | NDArray[np.uint8]
"""An image file, or pixels as rows x columns (x RGB)."""
Progress = Callable[[str, int, int], None]
"""Is told what is going on, how many steps are done and how many there are."""

CONFIDENT = 0.3
# Some queries always go to duplicates and clutter, so a tile is full well before all are confident.
_FULL_SHARE = 0.5
_SMALLEST_PART = 64


def quietly(what: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


class Predictor:
    """A model with its config and class names. `aerodet.load` returns one."""

    def __init__(self, cfg: CfgNode, model: nn.Module, classes: Sequence[str]) -> None:
        check_tiling(cfg.TILES.SIZE, cfg.TILES.OVERLAP)
        choice("TILES.MERGE", cfg.TILES.MERGE, STRATEGIES)
        self.cfg, self.model, self.classes = cfg, model, list(classes)
        self._reading = raster_options(cfg)
        self._room = min(cfg.MODEL.NUM_QUERIES, cfg.TEST.DETECTIONS_PER_IMAGE)
        on_cpu = cfg.MODEL.DEVICE == "cpu"
        # A CPU gains from batches only while they fit its cache.
        self.batch = cfg.TEST.BATCH or (max(1, 640**2 // cfg.TILES.SIZE**2) if on_cpu else 8)

    def predict(self, image: Image, min_score: float = CONFIDENT) -> Objects:
        """Return the objects in an image of any size, best first, in the image's own pixels."""
        return next(self.predict_many([image], min_score))

    def predict_many(
        self, images: Sequence[Image], min_score: float = CONFIDENT, progress: Progress = quietly
    ) -> Iterator[Objects]:
        """Yield each image's objects in turn. Tiles of different images share batches."""
        results = self.run_tiles(list(enumerate(images)), progress)
        for _, group in groupby(results, lambda result: result[0]["image_id"]):
            tiles = [
                (tile["window"], predicted_objects(output["instances"], self.classes))
                for tile, output in group
            ]
            found = merge_tiles(tiles, self.cfg.TILES.MERGE, self.cfg.TILES.NMS_IOU)
            yield found[found.scores >= min_score]

    def run_tiles(
        self, images: Sequence[tuple[Any, Image]], progress: Progress = quietly
    ) -> Iterator[tuple[Record, Record]]:
        """Yield each tile's input and output in order, as an evaluator's `process` takes them.

        `images` pairs an id with an image. All are opened first, so that a bad one fails early.
        """
        grids = []
        for _, image in images:
            with self._open(image) as raster:
                size, overlap = self.cfg.TILES.SIZE, self.cfg.TILES.OVERLAP
                grids.append(tile_grid(raster.width, raster.height, size, overlap))
        done, total = 0, sum(map(len, grids))
        progress("Predicting", done, total)
        for batch in self._batches(self._read(images, grids)):
            yield from self._run(batch)
            done += len(batch)
            progress("Predicting", done, total)

    def _open(self, image: Image) -> Any:
        if isinstance(image, str | PathLike):
            return Raster(Path(image), **self._reading)
        return nullcontext(ArrayRaster(np.asarray(image)))

    def _read(
        self, images: Sequence[tuple[Any, Image]], grids: list[list[Window]]
    ) -> Iterator[Record]:
        for (name, image), windows in zip(images, grids, strict=True):
            with self._open(image) as raster:
                for window in windows:
                    pixels = to_tensor(raster.read(window))
                    yield {"image_id": name, "window": window, "image": pixels}

    def _batches(self, tiles: Iterable[Record]) -> Iterator[list[Record]]:
        """Batch only tiles that pad to one shape, so that none depends on its neighbours."""
        for _, alike in groupby(tiles, lambda tile: tuple(map(padded, tile["image"].shape[1:]))):
            while batch := list(islice(alike, self.batch)):
                yield batch

    def _run(self, batch: list[Record]) -> Iterator[tuple[Record, Record]]:
        with torch.no_grad():
            outputs = self.model(batch)
        for tile, output in zip(batch, outputs, strict=True):
            found = output["instances"].to("cpu")
            confident = int((found.scores > CONFIDENT).sum())
            parts = _quarters(tile) if self.cfg.TILES.SUBDIVIDE else [tile]
            if confident >= _FULL_SHARE * self._room and len(parts) > 1:
                for smaller in self._batches(parts):
                    yield from self._run(smaller)
                continue
            if confident >= 0.9 * self._room:
                logger.warning(
                    "The tile at %s of image %s uses %d of the model's %d queries, so objects may "
                    "be missing. TILES.SUBDIVIDE looks at such tiles in parts.",
                    *(tile["window"][:2], tile["image_id"], confident, self._room),
                )
            yield tile, {"instances": self._worth_keeping(found)}

    def _worth_keeping(self, found: Instances) -> Instances:
        """Drop the faintest detections, and those that lie wholly outside the tile."""
        found = found[found.pred_boxes.tensor.isfinite().all(1)]
        found = found[found.scores >= self.cfg.TEST.MIN_SCORE]
        height, width = found.image_size
        corners = predicted_objects(found, self.classes).corners
        return found[torch.from_numpy(visible_fractions(corners, (0, 0, width, height)) > 0)]


def _quarters(tile: Record) -> list[Record]:
    """Return overlapping parts of a tile, each five eighths of its longer side."""
    x0, y0, _, _ = window = tile["window"]
    side = max(window.width, window.height)
    size = max(padded(side * 5 // 8), _SMALLEST_PART)
    return [
        tile
        | {
            "window": Window(x0 + part.x0, y0 + part.y0, x0 + part.x1, y0 + part.y1),
            "image": tile["image"][:, part.y0 : part.y1, part.x0 : part.x1],
        }
        for part in tile_grid(window.width, window.height, size, size // 4)
    ]
