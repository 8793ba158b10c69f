"""Running a model over whole scenes, tile by tile."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aerodet.config_values import fraction
from aerodet.errors import AerodetError
from aerodet.geometry.boxes import Floats, boxes_to_corners, envelopes, envelopes_to_corners
from aerodet.geometry.nms import polygon_nms
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import visible_fractions
from aerodet.geometry.regions import centred_in
from aerodet.inference.backend import Backend, RawDetections
from aerodet.inference.prediction import Origin, Prediction
from aerodet.inference.settings import DEFAULT_THRESHOLD, Settings
from aerodet.inference.views import AnyArea, Image, LoadedView, TileReader, View, moved, pixel_area
from aerodet.progress import Progress, quietly
from aerodet.scenes.merge import CREDIBLE, merge_tiles
from aerodet.scenes.tiles import Window, tile_grid

logger = logging.getLogger(__name__)

# Some queries always go to duplicates and clutter, so a tile is full well before all are confident.
_FULL_SHARE = 0.5
# Four rounds of subdividing make room for 40 times the objects.
_MAX_ROUNDS = 4

Part = tuple[Window, Objects]
"""A window of an image, with the detections in the window's own pixels."""


class Result(NamedTuple):
    """What one view gave: the detections of its window, then of any parts of it, or an error."""

    image_id: Any
    parts: list[Part]
    error: str = ""


_Pending = Callable[[], dict[int, RawDetections]]
"""Waits for a batch's detections, by tile number. A tile without data has none."""


class Predictor:
    """A back end with its settings and class names. `aerodet.load` returns one."""

    def __init__(self, backend: Backend, settings: Settings, classes: Sequence[str]) -> None:
        if settings.thresholds and len(settings.thresholds) != len(classes):
            raise AerodetError(
                f"TEST.THRESHOLDS has {len(settings.thresholds)} values, but needs one for each of "
                f"the model's {len(classes)} classes."
            )
        self.backend, self.settings, self.classes = backend, settings, list(classes)
        self.reader = TileReader(settings, backend)
        self._names = np.array(self.classes, str)
        # A model whose scores run low fills its tiles at lower scores too.
        self._confident = np.minimum([*self.thresholds().values()], DEFAULT_THRESHOLD)
        self._warned: set[Any] = set()

    def with_settings(self, **changes: Any) -> "Predictor":
        """Return a predictor with the same back end, and with some fields of `Settings` changed."""
        return Predictor(self.backend, replace(self.settings, **changes), self.classes)

    def thresholds(self, min_score: float | None = None) -> dict[str, float]:
        """Return each class's minimum confidence: `min_score`, or else the model's own, or 0.3."""
        if min_score is None and self.settings.thresholds:
            return dict(zip(self.classes, self.settings.thresholds, strict=True))
        shared = DEFAULT_THRESHOLD if min_score is None else fraction("min_score", min_score)
        return dict.fromkeys(self.classes, shared)

    def predict(
        self, image: Image, min_score: float | None = None, *, area: AnyArea | None = None
    ) -> Prediction:
        """Return the objects in an image of any size, best first, in the image's own pixels.

        Args:
            min_score: the minimum confidence; by default the model's own for each class, or 0.3.
            area: a file of polygons on the ground, or a Shapely geometry in pixels. Only the tiles
                that touch it are read, and only detections centred in it are kept.
        """
        (prediction,) = self.predict_many([image], min_score, area=area)
        return prediction

    def predict_many(
        self,
        images: Iterable[Image],
        min_score: float | None = None,
        progress: Progress = quietly,
        *,
        area: AnyArea | None = None,
    ) -> Iterator[Prediction]:
        """Yield each image's objects in turn. Tiles of different images share batches."""
        images = [images] if isinstance(images, str) else list(images)
        thresholds, on = self.thresholds(min_score), pixel_area(area)
        # All images are opened first, so that a bad one fails early.
        areas = [on(image) for image in images]
        plans = [self.reader.plan(n, image, areas[n]) for n, image in enumerate(images)]
        if images and not any(plans):
            raise AerodetError("The area lies outside the imagery.")
        groups = self._by_image(plans, min(thresholds.values()), progress)
        for image, pixels, results in zip(images, areas, groups, strict=True):
            origin = Origin(image, self.settings, self.classes)
            yield Prediction.of(self.merge(results, thresholds, pixels), origin)

    def predict_windows(
        self, image: Image, windows: Iterable[Window], min_score: float | None = None
    ) -> Iterator[Objects]:
        """Yield the objects in each window, in the image's pixels. A large window is tiled."""
        thresholds = self.thresholds(min_score)
        plans = [self.reader.plan(n, image, within=window) for n, window in enumerate(windows)]
        for results in self._by_image(plans, min(thresholds.values()), quietly):
            yield self.merge(results, thresholds)

    def predict_tiles(
        self, views: Iterable[View], min_score: float, progress: Progress = quietly
    ) -> Iterator[Result]:
        """Yield the result of every view, in order. A failed read is raised."""
        batches = self.reader.batches(views)
        done, total = 0, sum(map(len, batches))
        progress("Predicting", done, total)
        for results in self.run(batches, min_score):
            done += len(results)
            progress("Predicting", done, total)
            for result in results:
                if result.error:
                    raise AerodetError(result.error)
                yield result

    def run(self, batches: Sequence[Sequence[View]], min_score: float) -> Iterator[list[Result]]:
        """Yield the results batch by batch, while other threads read the next ones."""
        # A fainter box can still supply the outline of an object that another tile is surer of.
        floor = max(self.settings.min_score, CREDIBLE * min_score)
        self._warned.clear()
        self.backend.expect(sum(map(len, batches)))
        reading = self.reader.read(batches)
        tiles = next(reading, [])
        pending = self._start(tiles)
        while tiles:
            # A GPU has the next batch before it ends this one, which the host then postprocesses.
            following = next(reading, [])
            current, pending = pending, self._start(following)
            parts = self._postprocess(tiles, current, floor)
            yield [Result(t.image_id, p, t.error) for t, p in zip(tiles, parts, strict=True)]
            tiles = following

    def merge(
        self, results: Iterable[Result], thresholds: Mapping[str, float], area: Any = None
    ) -> Objects:
        """Join the results of one image's views. Keep the confident ones centred in `area`."""
        parts, settings = [part for result in results for part in result.parts], self.settings
        merged = merge_tiles(parts, settings.merge, settings.nms_iou, upright=not settings.oriented)
        merged = merged.confident(thresholds)
        return merged[centred_in(merged.corners, area)]

    def _by_image(
        self, plans: Sequence[Sequence[View]], min_score: float, progress: Progress
    ) -> Iterator[Iterable[Result]]:
        """Yield the results of each plan, whose views have an image id of their own."""
        results = self.predict_tiles(chain.from_iterable(plans), min_score, progress)
        groups = groupby(results, lambda result: result.image_id)
        for plan in plans:
            yield next(groups)[1] if plan else ()

    def _start(self, tiles: Sequence[LoadedView]) -> _Pending:
        shown = [n for n, tile in enumerate(tiles) if _has_data(tile)]
        if not shown:
            return dict
        wait = self.backend.start([tiles[n].staged for n in shown])
        return lambda: dict(zip(shown, wait(), strict=True))

    def _postprocess(
        self, tiles: Sequence[LoadedView], pending: _Pending, floor: float, rounds: int = 0
    ) -> list[list[Part]]:
        """Return each tile's parts: its own window's and, if it is full, its quarters'."""
        results = [[(tile.window, _NOTHING)] for tile in tiles]
        closer, capacity = {}, self.settings.capacity  # all are started before any is waited for
        for n, raw in pending().items():
            tile = tiles[n]
            detections = self._objects(raw, raw.scores >= np.float64(floor), tile)
            detections = _on_the_image(detections, tile)
            sure = raw.scores > self._confident[raw.classes]
            if sure.sum() >= _FULL_SHARE * capacity:
                quarters, overlap = _quarters(tile)
                # Quarters help only if most objects fit well inside their overlap, and are not cut.
                small = np.median(_extents(self._objects(raw, sure, tile))) <= 0.75 * overlap
                if self.settings.subdivide and small and rounds < _MAX_ROUNDS:
                    detections = detections[_extents(detections) > overlap]
                    quarters = [q._replace(staged=self.backend.stage(q.pixels)) for q in quarters]
                    closer[n] = quarters, self._start(quarters)
                elif sure.sum() >= 0.9 * capacity:
                    self._warn_full(tile)
            results[n] = [
                (tile.window, without_duplicates(detections, self.settings.duplicate_iou))
            ]
        for n, (quarters, started) in closer.items():
            results[n] += chain(*self._postprocess(quarters, started, floor, rounds + 1))
        return results

    def _objects(self, raw: RawDetections, rows: NDArray[np.bool_], tile: LoadedView) -> Objects:
        """Return the finite detections among `rows`, in the pixels of the tile's window."""
        rows = rows & np.isfinite(raw.boxes).all(1) & np.isfinite(raw.scores)
        to_corners = boxes_to_corners if raw.boxes.shape[1] == 5 else envelopes_to_corners
        corners = to_corners(raw.boxes[rows]) / tile.zoom
        return Objects.from_corners(corners, self._names[raw.classes[rows]], raw.scores[rows])

    def _warn_full(self, tile: LoadedView) -> None:
        if tile.image_id not in self._warned:
            self._warned.add(tile.image_id)
            logger.warning(
                "Image %s: the tile at %s reaches the model's limit of %d detections, so objects "
                "may be missing.%s",
                *(tile.image_id, tile.window[:2], self.settings.capacity),
                "" if self.settings.subdivide else " TILES.SUBDIVIDE looks at such tiles in parts.",
            )


_NOTHING = Objects.empty()


def without_duplicates(detections: Objects, iou: float) -> Objects:
    """Apply NMS to one tile's detections, class by class. An `iou` of 1 keeps all."""
    if iou >= 1 or len(detections) < 2:
        return detections
    return detections[polygon_nms(detections.corners, detections.scores, iou, detections.classes)]


def _has_data(tile: LoadedView) -> bool:
    return not tile.error and bool(tile.pixels[::64, ::64].any() or tile.pixels.max())


def _on_the_image(detections: Objects, tile: LoadedView) -> Objects:
    """Drop the boxes in the padding, and those on black alone, as pixels without data are."""
    if not len(detections):
        return _NOTHING
    pixels, frame = tile.pixels, (0, 0, tile.window.width, tile.window.height)
    detections = detections[visible_fractions(detections.corners, frame) > 0]
    boxes = envelopes(detections.corners * tile.zoom).clip(0, 1e6).astype(int)
    # Nearly always one pixel settles it.
    x, y = np.minimum(boxes[:, :2], np.array(pixels.shape[1::-1]) - 1).T
    shown = pixels[y, x].any(1)
    for row in np.flatnonzero(~shown):
        x0, y0, x1, y1 = boxes[row]
        shown[row] = pixels[y0 : y1 + 1, x0 : x1 + 1].any()
    return detections[shown]


def _extents(detections: Objects) -> Floats:
    bounds = envelopes(detections.corners)
    return (bounds[:, 2:] - bounds[:, :2]).max(1)


def _quarters(tile: LoadedView) -> tuple[list[LoadedView], int]:
    """Return parts of a tile at the same scale, each 5/8 of its longer side, and their overlap."""
    window = tile.window
    side = max(window.width, window.height)
    size = -(-side * 5 // 8)
    overlap, parts = min(2 * size - side, size - 1), []
    for part in tile_grid(window.width, window.height, size, overlap):
        x0, y0, x1, y1 = (np.tile(tile.zoom, 2) * part).round().astype(int)
        pixels = tile.pixels[y0:y1, x0:x1]
        parts.append(LoadedView(tile.image_id, moved(part, window), pixels))
    return parts, overlap
