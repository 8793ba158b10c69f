"""Running a model over whole scenes, tile by tile."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count, groupby
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aerodet.config_values import fraction
from aerodet.errors import AerodetError
from aerodet.geometry.boxes import boxes_to_corners, envelopes, envelopes_to_corners
from aerodet.geometry.nms import polygon_nms
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import visible_fractions
from aerodet.geometry.regions import centred_in
from aerodet.inference.backend import Backend, RawDetections
from aerodet.inference.prediction import Origin, Prediction
from aerodet.inference.settings import DEFAULT_THRESHOLD, Settings
from aerodet.inference.subdivision import (
    Crowd,
    belongs_to_neighbour,
    extents,
    find_crowd,
    is_busy,
    subdivide,
)
from aerodet.inference.tta import start_augmented
from aerodet.inference.views import (
    AnyArea,
    Image,
    LoadedView,
    TileReader,
    View,
    outside_imagery,
    pixel_area,
)
from aerodet.progress import Progress, quietly
from aerodet.scenes.bands import check_channels
from aerodet.scenes.merge import CREDIBLE, merge_tiles
from aerodet.scenes.tiles import Window

logger = logging.getLogger(__name__)

# A crowded tile's parts reach the model in batches of this many.
_PARTS_AT_ONCE = 4
# The margin that is added to a box's bounds to include its surroundings.
_MARGIN = np.array([-4, -4, 5, 5])

Part = tuple[Window, Objects]
"""A window of a scene, with the detections in the window's own pixels."""


class Result(NamedTuple):
    """One view's result: the detections of its window, then of any parts of it, or an error.

    `missing` is that of `LoadedView`.
    """

    image_id: Any
    parts: list[Part]
    error: str = ""
    missing: Mapping[Any, str] = {}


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
        check_channels(settings.bands, getattr(backend, "channels", None))
        self.backend, self.settings, self.classes = backend, settings, list(classes)
        self.reader = TileReader(settings, backend)
        self._names = np.array(self.classes, str)
        # For a model with low confidences, a tile counts as crowded at lower confidences too.
        self._confident = np.clip([*self.thresholds().values()], 0.15, DEFAULT_THRESHOLD)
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
        """Return the detections in an image of any size, most confident first, in its pixels.

        Args:
            min_score: the minimum confidence; by default the model's own for each class, or 0.3.
            area: a GIS file of polygons, or a Shapely geometry in pixels. Only the tiles
                that touch it are read, and only detections centred in it are kept.
        """
        if isinstance(image, list | tuple):
            raise AerodetError("predict takes one image. For several, use predict_many(images).")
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
        """Yield each image's detections in order. Tiles of different images share batches."""
        images = [images] if isinstance(images, str | PathLike) else list(images)
        thresholds, area_on = self.thresholds(min_score), pixel_area(area)
        # All images are opened first, so that a bad one fails early.
        regions = [area_on(image) for image in images]
        plans = [self.reader.plan(n, image, regions[n]) for n, image in enumerate(images)]
        if images and not any(plans):
            raise outside_imagery(area)
        groups = self._by_image(plans, min(thresholds.values()), progress)
        for image, pixels, plan, results in zip(images, regions, plans, groups, strict=True):
            detections = in_stored_pixels(self.merge(results, thresholds), plan)
            origin = Origin(image, self.settings, self.classes, pixels)
            yield Prediction.of(detections[centred_in(detections.corners, pixels)], origin)

    def predict_windows(
        self, image: Image, windows: Iterable[Window], min_score: float | None = None
    ) -> Iterator[Objects]:
        """Yield the detections in each window, in the image's pixels. A large window is tiled."""
        thresholds = self.thresholds(min_score)
        plans = [self.reader.plan(n, image, within=window) for n, window in enumerate(windows)]
        groups = self._by_image(plans, min(thresholds.values()), quietly)
        for plan, results in zip(plans, groups, strict=True):
            yield in_stored_pixels(self.merge(results, thresholds), plan)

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
        # A low-confidence box can still give the outline of an object that another tile detects.
        min_confidence = max(self.settings.min_score, CREDIBLE * min_score)
        self._warned.clear()
        self.backend.expect(sum(map(len, batches)))
        reading = self.reader.read(batches)
        tiles = next(reading, [])
        pending = self._start(tiles)
        while tiles:
            # The next batch is queued first, so a GPU stays busy while this one is postprocessed.
            following = next(reading, [])
            current, pending = pending, self._start(following)
            parts = self._postprocess(tiles, current, min_confidence)
            yield [
                Result(t.image_id, p, t.error, t.missing) for t, p in zip(tiles, parts, strict=True)
            ]
            tiles = following

    def merge(
        self, results: Iterable[Result], thresholds: Mapping[str, float], area: Any = None
    ) -> Objects:
        """Join one scene's results, in its pixels. Keep the confident ones centred in `area`."""
        parts, settings = (part for result in results for part in result.parts), self.settings
        if settings.heading:  # a resumed job's progress file holds only the corners
            parts = ((window, detections.with_fronts()) for window, detections in parts)
        merged = merge_tiles(parts, settings.merge, settings.nms_iou, upright=settings.upright)
        merged = merged.confident(thresholds)
        return merged[centred_in(merged.corners, area)]

    def _by_image(
        self, plans: Sequence[Sequence[View]], min_score: float, progress: Progress
    ) -> Iterator[Iterable[Result]]:
        """Yield the results of each plan, whose views must have a unique image id."""
        results = self.predict_tiles(chain.from_iterable(plans), min_score, progress)
        groups = groupby(results, lambda result: result.image_id)
        for plan in plans:
            yield next(groups)[1] if plan else ()

    def _start(self, tiles: Sequence[LoadedView]) -> _Pending:
        with_data = [n for n, tile in enumerate(tiles) if _has_data(tile)]
        if not with_data:
            return dict
        if self.settings.tta:
            wait = start_augmented(
                self.backend, [tiles[n].pixels for n in with_data], self.settings
            )
        else:
            wait = self.backend.start([tiles[n].staged for n in with_data])
        return lambda: dict(zip(with_data, wait(), strict=True))

    def _postprocess(
        self, tiles: Sequence[LoadedView], pending: _Pending, min_confidence: float
    ) -> list[list[Part]]:
        """Return each tile's detections: of the whole tile and, if it is crowded, of its parts."""
        results: list[list[Part]] = [[] for _ in tiles]
        # By tile: the views of this round, each with its output if it has data.
        outputs, overlaps = pending(), [0] * len(tiles)
        round_views = {n: [(tile, outputs.get(n))] for n, tile in enumerate(tiles)}
        for round_number in count(1):
            started = {}  # all are started before any is waited for
            for n, views in round_views.items():
                parts, smaller, overlaps[n] = self._refine(
                    tiles[n], views, overlaps[n], min_confidence, round_number
                )
                results[n] += parts
                if smaller:
                    steps = range(0, len(smaller), _PARTS_AT_ONCE)
                    batches = (smaller[start : start + _PARTS_AT_ONCE] for start in steps)
                    started[n] = [(batch, self._start(batch)) for batch in batches]
            if not started:
                break
            round_views = {n: [] for n in started}
            for n, running in started.items():
                for batch, wait in running:
                    outputs = wait()
                    round_views[n] += [(view, outputs.get(k)) for k, view in enumerate(batch)]
        return results

    def _refine(
        self,
        tile: LoadedView,
        views: Sequence[tuple[LoadedView, RawDetections | None]],
        overlap: int,
        min_confidence: float,
        round_number: int,
    ) -> tuple[list[Part], list[LoadedView], int]:
        """Return the detections in views of a tile, which overlap by `overlap`.

        Also return the smaller views that the crowded ones need, and the overlap of those.
        """
        parts, crowded = [], {}
        for n, (view, raw) in enumerate(views):
            detections = _NO_DETECTIONS
            if raw is not None:
                detections = self._objects(raw, raw.scores >= np.float64(min_confidence), view)
                detections = _on_valid_pixels(detections, view)
                if overlap:
                    pieces = belongs_to_neighbour(
                        detections.corners, view.window, tile.window, overlap
                    )
                    detections = detections[~pieces]
                if crowd := self._crowd(raw, view):
                    crowded[n] = crowd
            parts.append((view.window, without_duplicates(detections, self.settings.duplicate_iou)))
        windows: list[Window] = []
        if crowded and self.settings.subdivide:
            corners, full = zip(*crowded.values(), strict=True)
            extent = float(np.median(extents(np.concatenate(corners))))
            covered = [parts[n][0] for n in crowded]
            # Above TEST.QUERY_TILE a smaller part gets no more queries per pixel.
            side = (self.settings.query_tile or np.inf) / tile.zoom.max()
            windows, overlap = subdivide(
                tile.window, covered, extent, round_number, any(full), side
            )
        for n in crowded:
            window, detections = parts[n]
            if windows:  # only what may be cut in every smaller view is kept from this one
                parts[n] = window, detections[extents(detections.corners) > overlap]
            elif crowded[n].full:
                self._warn_full(views[n][0])
        return parts, [self._crop(tile, window) for window in windows], overlap

    def _crowd(self, raw: RawDetections, view: LoadedView) -> Crowd | None:
        relative_scores, capacity = raw.scores / self._confident[raw.classes], self._capacity(view)
        if not is_busy(relative_scores, capacity):  # decides most tiles, without any geometry
            return None
        busy = self._objects(raw._replace(scores=relative_scores), relative_scores > 0.5, view)
        return find_crowd(busy.corners, busy.scores, view.window, capacity)

    def _capacity(self, view: LoadedView) -> int:
        return self.settings.capacity(*view.pixels.shape[:2])

    def _crop(self, tile: LoadedView, window: Window) -> LoadedView:
        """Return a part of a tile at the same scale."""
        edges = np.tile(tile.zoom, 2) * np.subtract(window, tile.window[:2] * 2)
        x0, y0, x1, y1 = edges.round().astype(int)
        pixels = tile.pixels[y0 : max(y1, y0 + 1), x0 : max(x1, x0 + 1)]
        return LoadedView(tile.image_id, window, pixels, self.backend.stage(pixels))

    def _objects(self, raw: RawDetections, rows: NDArray[np.bool_], tile: LoadedView) -> Objects:
        """Return the finite detections among `rows`, in the pixels of the tile's window."""
        rows = rows & np.isfinite(raw.boxes).all(1) & np.isfinite(raw.scores)
        to_corners = boxes_to_corners if raw.boxes.shape[1] == 5 else envelopes_to_corners
        boxes = raw.boxes[rows]
        if self.settings.upright_boxes:
            boxes[:, 4:] = (boxes[:, 4:] / 90).round() * 90
        corners = to_corners(boxes) / tile.zoom
        names, scores = self._names[raw.classes[rows]], raw.scores[rows]
        return Objects.from_corners(corners, names, scores, has_front=self.settings.heading)

    def _warn_full(self, tile: LoadedView) -> None:
        if tile.image_id not in self._warned:
            self._warned.add(tile.image_id)
            logger.warning(
                "Image %s: the tile at %s reaches the model's limit of %d detections, so objects "
                "may be missing.%s",
                *(tile.image_id, tile.window[:2], self._capacity(tile)),
                "" if self.settings.subdivide else " TILES.SUBDIVIDE splits such tiles into parts.",
            )


_NO_DETECTIONS = Objects.empty()


def in_stored_pixels(detections: Objects, plan: Sequence[View]) -> Objects:
    """Convert detections from the scene that `plan` shows to the pixels of its one raster."""
    if not plan or plan[0].scene.as_stored:
        return detections
    return detections.with_corners(plan[0].scene.to_raster(detections.corners))


def without_duplicates(detections: Objects, iou: float) -> Objects:
    """Apply NMS to one tile's detections, class by class. An `iou` of 1 keeps all."""
    if iou >= 1 or len(detections) < 2:
        return detections
    return detections[polygon_nms(detections.corners, detections.scores, iou, detections.classes)]


def _has_data(tile: LoadedView) -> bool:
    return not tile.error and bool(tile.pixels[::64, ::64].any() or tile.pixels.max())


def _on_valid_pixels(detections: Objects, tile: LoadedView) -> Objects:
    """Drop the boxes in the padding, wholly on black (nodata) or well inside a white border."""
    if not len(detections):
        return _NO_DETECTIONS
    pixels, frame = tile.pixels, (0, 0, tile.window.width, tile.window.height)
    detections = detections[visible_fractions(detections.corners, frame) > 0]
    boxes = envelopes(detections.corners * tile.zoom).clip(0, 1e6).astype(int)
    # Nearly always one pixel decides it.
    x, y = np.minimum(boxes[:, :2], np.array(pixels.shape[1::-1]) - 1).T
    valid = pixels[y, x].any(1)
    for row in np.flatnonzero(~valid):
        x0, y0, x1, y1 = boxes[row]
        valid[row] = pixels[y0 : y1 + 1, x0 : x1 + 1].any()
    # A white object has something darker around it.
    for row in np.flatnonzero(pixels[y, x].min(1) == 255):
        x0, y0, x1, y1 = (boxes[row] + _MARGIN).clip(0)
        valid[row] = (pixels[y0:y1, x0:x1] < 255).any()
    return detections[valid]
