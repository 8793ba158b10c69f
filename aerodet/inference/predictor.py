"""Running a model over whole scenes, tile by tile."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from numpy.typing import NDArray
from torch import nn

from aerodet.compiling import compiled
from aerodet.config import choice, fraction
from aerodet.data.catalog import Record, predicted_objects
from aerodet.engine.devices import compiler_for
from aerodet.engine.memory import enough_memory
from aerodet.errors import AerodetError
from aerodet.geometry.boxes import Floats, envelopes
from aerodet.geometry.nms import polygon_nms
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import visible_fractions
from aerodet.inference.views import Image, View, Viewer
from aerodet.progress import Progress, quietly
from aerodet.scenes.merge import CREDIBLE, STRATEGIES, merge_tiles
from aerodet.scenes.tiles import Window, tile_grid

logger = logging.getLogger(__name__)

CONFIDENT = 0.3
# Some queries always go to duplicates and clutter, so a tile is full well before all are confident.
_FULL_SHARE = 0.5
# Four rounds of subdividing make room for 40 times the objects.
_MAX_ROUNDS = 4


class Result(NamedTuple):
    """What one view gave: the detections of its window, then of any parts of it, or an error."""

    image_id: Any
    parts: list[tuple[Window, Objects]]
    error: str = ""


class _Started(NamedTuple):
    """The model's outputs by tile number, none for a tile without data, and when a GPU has them."""

    outputs: dict[int, Record]
    done: Any


class Predictor:
    """A model with its config and class names. `aerodet.load` returns one."""

    def __init__(self, cfg: CfgNode, model: nn.Module, classes: Sequence[str]) -> None:
        choice("TILES.MERGE", cfg.TILES.MERGE, STRATEGIES)
        self.cfg, self.model, self.classes = cfg, model, list(classes)
        self.viewer = Viewer(cfg)
        self._room = min(cfg.MODEL.NUM_QUERIES, cfg.TEST.DETECTIONS_PER_IMAGE)
        self._warned: set[Any] = set()
        self._tiles_asked = 0

    def predict(self, image: Image, min_score: float = CONFIDENT) -> Objects:
        """Return the objects in an image of any size, best first, in the image's own pixels."""
        (found,) = self.predict_many([image], min_score)
        return found

    def predict_many(
        self, images: Iterable[Image], min_score: float = CONFIDENT, progress: Progress = quietly
    ) -> Iterator[Objects]:
        """Yield each image's objects in turn. Tiles of different images share batches."""
        images = [images] if isinstance(images, str) else images
        results = self.look(enumerate(images), fraction("min_score", min_score), progress)
        for _, group in groupby(results, lambda result: result.image_id):
            yield self.merge(group, min_score)

    def look(
        self, images: Iterable[tuple[Any, Image]], min_score: float, progress: Progress = quietly
    ) -> Iterator[Result]:
        """Yield the result of every view of the images, each given with an id, in order.

        All images are opened first, so that a bad one fails early.
        """
        views = [view for name, image in images for view in self.viewer.plan(name, image)]
        done = 0
        progress("Predicting", done, len(views))
        for results in self.run(self.viewer.batches(views), min_score):
            for result in results:
                if result.error:
                    raise AerodetError(result.error)
                yield result
            done += len(results)
            progress("Predicting", done, len(views))

    def run(self, batches: Sequence[Sequence[View]], min_score: float) -> Iterator[list[Result]]:
        """Yield the results batch by batch, while other threads read the next ones."""
        # A fainter box can still supply the outline of an object that another tile is surer of.
        floor = max(self.cfg.TEST.MIN_SCORE, CREDIBLE * min_score)
        self._warned.clear()
        # Many short jobs repay compiling as one long job does.
        self._tiles_asked += sum(map(len, batches))
        reading = self.viewer.read(batches)
        tiles = next(reading, [])
        started = self._start(tiles)
        while tiles:
            # A GPU has the next batch before it ends this one, which the host then sorts out.
            following = next(reading, [])
            current, started = started, self._start(following)
            parts = self._sort_out(tiles, current, floor)
            yield [
                Result(tile["image_id"], own, tile.get("error", ""))
                for tile, own in zip(tiles, parts, strict=True)
            ]
            tiles = following

    def merge(self, results: Iterable[Result], min_score: float) -> Objects:
        """Join the results of all views of one image."""
        parts, tiles = [part for result in results for part in result.parts], self.cfg.TILES
        found = merge_tiles(parts, tiles.MERGE, tiles.NMS_IOU, upright=not self.cfg.MODEL.ORIENTED)
        return found[found.scores >= min_score]

    def _start(self, tiles: list[Record]) -> _Started:
        shown = [n for n, tile in enumerate(tiles) if "image" in tile and _has_data(tile)]
        advice = f"Lower --batch or TEST.BATCH (now {len(tiles)}), or the tile size."
        backend = compiler_for(self.cfg, self._tiles_asked)
        with torch.no_grad(), compiled(backend), enough_memory(advice):
            outputs = self.model([tiles[n] for n in shown]) if shown else []
        gpu = self.viewer.gpu
        done = None if gpu is None else torch.cuda.current_stream(gpu).record_event()
        return _Started(dict(zip(shown, outputs, strict=True)), done)

    def _fetch(self, started: _Started, floor: float) -> dict[int, Objects]:
        """Wait for one batch, but not for those behind it."""
        aside = None
        if started.done is not None:
            (aside := torch.cuda.Stream(self.viewer.gpu)).wait_event(started.done)
        with torch.cuda.stream(aside) if aside else nullcontext():
            return {
                n: predicted_objects(own["instances"], self.classes, floor)
                for n, own in started.outputs.items()
            }

    def _sort_out(
        self, tiles: list[Record], started: _Started, floor: float, rounds: int = 0
    ) -> list[list[tuple[Window, Objects]]]:
        """Return each tile's parts: its own window's and, if it is full, its quarters'."""
        results = [[(tile["window"], Objects.empty())] for tile in tiles]
        closer = {}  # all are started before any is waited for
        for n, found in self._fetch(started, min(floor, CONFIDENT)).items():
            tile = tiles[n]
            window, confident = tile["window"], found[found.scores > CONFIDENT]
            found = self._worth_keeping(found[found.scores >= floor], tile)
            results[n] = [(window, found)]
            if len(confident) < _FULL_SHARE * self._room:
                continue
            quarters, overlap = _quarters(tile)
            # Quarters help only if most objects fit well inside their overlap, and so are not cut.
            helps = rounds < _MAX_ROUNDS and np.median(_extents(confident)) <= 0.75 * overlap
            if self.cfg.TILES.SUBDIVIDE and helps:
                results[n] = [(window, found[_extents(found) > overlap])]
                quarters = [q | {"image": self.viewer.stage(q["image"])} for q in quarters]
                closer[n] = quarters, self._start(quarters)
            elif len(confident) >= 0.9 * self._room:
                self._warn_full(tile)
        for n, (quarters, own) in closer.items():
            results[n] += chain(*self._sort_out(quarters, own, floor, rounds + 1))
        return results

    def _worth_keeping(self, found: Objects, tile: Record) -> Objects:
        """Drop what lies where there is no data, and what a briefly trained model says twice."""
        window = tile["window"]
        found = found[visible_fractions(found.corners, (0, 0, window.width, window.height)) > 0]
        found = found[_on_data(found, tile)]
        if (limit := self.cfg.TEST.DUPLICATE_IOU) >= 1:
            return found
        return found[polygon_nms(found.corners, found.scores, limit, found.classes)]

    def _warn_full(self, tile: Record) -> None:
        if tile["image_id"] not in self._warned:
            self._warned.add(tile["image_id"])
            logger.warning(
                "Image %s: the tile at %s uses up the model's %d queries, so objects may be "
                "missing.%s",
                *(tile["image_id"], tile["window"][:2], self._room),
                ""
                if self.cfg.TILES.SUBDIVIDE
                else " TILES.SUBDIVIDE looks at such tiles in parts.",
            )


def _has_data(tile: Record) -> bool:
    pixels = tile["image"].numpy()
    return bool(pixels[:, ::64, ::64].any() or pixels.max())


def _on_data(found: Objects, tile: Record) -> NDArray[np.bool_]:
    """Say which boxes' envelopes are not all black, as pixels without data are."""
    pixels = tile["image"].numpy()
    bounds = (envelopes(found.corners) * (pixels.shape[2] / tile["window"].width)).clip(0, 1e6)
    boxes = bounds.astype(int)
    # Nearly always one pixel settles it.
    x, y = np.minimum(boxes[:, :2], np.array(pixels.shape[:0:-1]) - 1).T
    shown = pixels[:, y, x].any(0)
    for row in np.flatnonzero(~shown):
        x0, y0, x1, y1 = boxes[row]
        shown[row] = pixels[:, y0 : y1 + 1, x0 : x1 + 1].any()
    return shown


def _extents(found: Objects) -> Floats:
    bounds = envelopes(found.corners)
    return (bounds[:, 2:] - bounds[:, :2]).max(1)


def _quarters(tile: Record) -> tuple[list[Record], int]:
    """Return parts of a tile at the same scale, each 5/8 of its longer side, and their overlap.

    Their images are views of the tile's pixels, for `Viewer.stage`.
    """
    window, pixels = tile["window"], tile["image"].permute(1, 2, 0).numpy()
    side, zoom = max(window.width, window.height), pixels.shape[1] / window.width
    size = -(-side * 5 // 8)
    overlap, parts = min(2 * size - side, size - 1), []
    for part in tile_grid(window.width, window.height, size, overlap):
        x0, y0, x1, y1 = (round(edge * zoom) for edge in part)
        moved = Window(*(edge + start for edge, start in zip(part, window[:2] * 2, strict=True)))
        own = {"window": moved, "height": part.height, "width": part.width}
        parts.append(tile | own | {"image": pixels[y0:y1, x0:x1]})
    return parts, overlap
