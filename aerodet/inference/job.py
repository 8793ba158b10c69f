"""A prediction job, from image files to one output. It skips bad images and can be resumed."""

import logging
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import shapely

from aerodet.conversion.label_output import LabelOutput
from aerodet.errors import AerodetError
from aerodet.formats import maps
from aerodet.formats.detection_set import DEFAULT_THRESHOLD
from aerodet.formats.detections import check_destination, is_folder, is_map, write_detections
from aerodet.geometry.objects import Objects
from aerodet.inference.count_interval import CountInterval
from aerodet.inference.group import SINGLE_PROCESS, Group
from aerodet.inference.journal import Journal
from aerodet.inference.predictor import Predictor, Result
from aerodet.inference.prefetch import ahead
from aerodet.inference.views import AnyArea, View, outside_imagery, pixel_area
from aerodet.progress import Progress, quietly
from aerodet.scenes.footprint import footprint
from aerodet.scenes.georeference import Georeference
from aerodet.scenes.neighbours import group_scenes
from aerodet.scenes.raster import Raster
from aerodet.scenes.scene import Header, Scene

logger = logging.getLogger(__name__)

# Inference may run this many views ahead while a finished scene is merged and written.
_VIEWS_AHEAD = 256


class Outcome(NamedTuple):
    """What was written where, and what went wrong with each image that is left out.

    Attributes:
        path: the output. If images are left out and an earlier output exists, it has another name.
        counts: the detections of each class that reach `min_score`, or else the model's thresholds.
        likely_total: the 95% interval of the true number of objects, if the model has one for
            those thresholds. Its upper end may be infinite.
    """

    path: Path
    detections: int
    failures: dict[str, str]
    counts: dict[str, int]
    likely_total: tuple[float, float] | None

    def __fspath__(self) -> str:
        """Stand for `path`, so that `count` takes what `predict` returns."""
        return str(self.path)


class _IncompleteError(Exception):
    """Stops the writing of an output that must not replace an earlier one."""


def predict_files(
    predictor: Predictor,
    images: Mapping[str, Path | str],
    out: Path,
    min_score: float | None = None,
    progress: Progress = quietly,
    *,
    labels: LabelOutput | None = None,
    area: AnyArea | None = None,
    mosaic: str | None = None,
    overwrite: bool = False,
    group: Group = SINGLE_PROCESS,
) -> Outcome | None:
    """Write the detections in `images`, given by id, in the format that `out` names.

    By default a map gets the confident ones, and a format for scoring gets all. With several
    processes, each takes its share of the batches; the main one writes and returns the outcome.
    `mosaic` is the mode of `group_scenes`: by default `auto` for a map, and otherwise `none`.
    With `labels`, whose path is `out`, the confident ones are written as pre-labels.
    """
    on_map = labels.format == "gpkg" if labels else is_map(out)
    mosaic = mosaic or ("auto" if on_map else "none")
    if labels and not on_map and mosaic != "none":
        raise AerodetError(
            f"In {labels.format} each image needs all of its own boxes, so --mosaic cannot be used."
        )
    job = _Job(predictor, images, out, labels, min_score, progress, area, mosaic, overwrite, group)
    if group.get_rank() == 0:
        return job.run_as_main()
    job.run_as_worker()
    return None


class _Job:
    def __init__(
        self,
        predictor: Predictor,
        images: Mapping[str, Path | str],
        out: Path,
        labels: LabelOutput | None,
        min_score: float | None,
        progress: Progress,
        area: AnyArea | None,
        mosaic: str,
        overwrite: bool,
        group: Group,
    ) -> None:
        self.predictor, self.images, self.out = predictor, images, out
        self.labels, self.is_folder = labels, not labels.is_file if labels else is_folder(out)
        self.progress, self.group, self.overwrite = progress, group, overwrite
        self.area, self.area_on, self.mosaic = area, pixel_area(area), mosaic
        area_file = area if isinstance(area, str | PathLike) else getattr(area, "path", None)
        self.inputs = [predictor.backend.path, area_file, *images.values()]
        self.versions: dict[str, Any] = {}
        # A scene has the id of its first raster.
        self.scenes: dict[str, Scene] = {}
        self.last_views: dict[str, View] = {}
        self.changed: set[str] = set()
        self.counted = predictor.thresholds(min_score)
        everything = min_score is None and not (labels or is_map(out))
        self.written = predictor.thresholds(0) if everything else self.counted
        self.min_score = min(self.written.values())
        settings = predictor.settings
        calibrated = min_score is None and settings.thresholds and settings.count_error
        self.interval = CountInterval(settings, self.counted) if calibrated else None
        self.counts: Counter[str] = Counter()
        # The area in each raster's pixels, and in each scene's.
        self.raster_areas: dict[str, Any] = {}
        self.areas: dict[str, Any] = {}
        self.outside: set[str] = set()
        self._check_destination(out)
        self.failures: dict[str, str] = {}
        self.georeferences: dict[str, Georeference] = {}

    def run_as_main(self) -> Outcome:
        batches = self.predictor.reader.batches(self._plan())
        self._stop_if_all_failed()
        self._check_destination(self.out)  # now that the sources of mosaics are known
        classes = self.predictor.classes
        journal = Journal(self._journal_path(), self._settings(), classes, self.versions)
        finished = False
        try:
            # A batch is run whole or not at all, since its size can change the last digits.
            done = [all(map(journal.has, batch)) for batch in batches]
            if any(done):
                logger.info(
                    "Continuing a stopped job: %d of %d steps are done.", sum(done), len(done)
                )
            with closing(ahead(self._results(batches, done, journal), _VIEWS_AHEAD)) as results:
                outcome = self._write(self.out, results)
            finished = not self.failures
        except KeyboardInterrupt:
            logger.info("The same command continues from here.")
            raise
        except _IncompleteError:
            views = (v for batch in batches for v in batch if self._has_usable_rasters(v.image_id))
            out = self.out.resolve()
            beside = (
                f"{out.name}_incomplete" if self.is_folder else f"{out.stem}_incomplete{out.suffix}"
            )
            self._check_destination(out.with_name(beside))
            outcome = self._write(out.with_name(beside), map(journal.get, views))
        finally:
            if self.changed:
                views = (view for batch in batches for view in batch)
                journal.forget(v for v in views if self.changed & {*v.scene.members_in(v.window)})
            journal.close(keep=not finished)
        return outcome

    def _check_destination(self, path: Path) -> None:
        if self.labels:
            replace(self.labels, path=path).check(self.inputs, self.images, self.predictor.classes)
        else:
            check_destination(
                path, self.images, on_map=True, inputs=self.inputs, overwrite=self.overwrite
            )

    def _write(self, path: Path, results: Iterator[Result]) -> Outcome:
        files = "[!.]*" if self.labels else "Task[12]_*"
        occupied = any(path.glob(files)) if self.is_folder else path.exists()
        scenes = self._scenes(results, whole_or_nothing=occupied and path == self.out)
        classes, upright = self.predictor.classes, self.predictor.settings.upright
        if self.labels:
            headers = {m: h for scene in self.scenes.values() for m, h in scene.members.items()}
            images = {name: (headers[name], detections) for name, detections in scenes}
            output = replace(self.labels, path=path)
            count = output.write({"all": images}, classes, not upright, self.progress)
        else:
            joined = {name: scene for name, scene in self.scenes.items() if len(scene.members) > 1}
            count = write_detections(
                path,
                scenes,
                classes,
                upright=upright,
                georeferences=self.georeferences,
                mosaics={
                    member: name for name, scene in joined.items() for member in scene.members
                },
                footprints=self._footprints,
                thresholds=None
                if {*self.counted.values()} == {DEFAULT_THRESHOLD}
                else self.counted,
                overwrite=self.overwrite,
            )
        counts = {name: self.counts[name] for name in classes}
        likely = self.interval.around(self.counts.total()) if self.interval else None
        return Outcome(path, count, self.failures, counts, likely)

    def _footprints(self) -> Iterator[shapely.Geometry]:
        bands = self.predictor.settings.bands
        for scene in self.scenes.values():
            for name, header in scene.members.items():
                if name not in self.failures:
                    yield footprint(header, bands, self.raster_areas[name])

    def run_as_worker(self) -> None:
        for _ in self._run_distributed([]):
            pass

    def _headers(self) -> dict[str, Header]:
        headers = {}
        for name, path in self.images.items():
            try:
                with Raster(path, self.predictor.settings.bands) as raster:
                    self.versions[name] = raster.version
                    self.inputs += raster.files
                    header = Header.of(path, raster)
                    if self.labels:
                        self.labels.check_image(header)
                    elif is_map(self.out):
                        self.georeferences[name] = maps.check_georeference(self.out, raster)
                self.raster_areas[name] = self.area_on(path)
                headers[name] = header
            except AerodetError as error:
                self._fail(name, str(error))
        return headers

    def _plan(self) -> Iterator[View]:
        for scene in group_scenes(self._headers(), self.mosaic, self.predictor.settings.bands):
            self.scenes[name := next(iter(scene.members))] = scene
            self.areas[name] = None
            if self.raster_areas[name] is not None:
                parts = [scene.area_from_raster(self.raster_areas[m], m) for m in scene.members]
                self.areas[name] = shapely.union_all(shapely.make_valid(parts))
            try:
                views = self.predictor.reader.plan(name, scene, self.areas[name])
            except AerodetError as error:
                for member in scene.members:
                    self._fail(member, str(error))
                continue
            if views:
                self.last_views[name] = views[-1]
            else:
                self.outside.update(scene.members)
            yield from views
        if len(self.outside) == len(self.images):
            raise outside_imagery(self.area)
        if self.outside:
            logger.info("Images outside the area are skipped: %d.", len(self.outside))

    def _run_distributed(self, batches: list[list[View]]) -> Iterator[list[Result]]:
        """Run the main process's batches on all processes, and yield the results in order."""
        batches, processes = self.group.all_gather(batches)[0], self.group.get_world_size()
        local = self.predictor.run(batches[self.group.get_rank() :: processes], self.min_score)
        for _ in range(0, len(batches), processes):
            yield from (results for results in self.group.gather(next(local, None)) if results)

    def _results(
        self, batches: list[list[View]], done: list[bool], journal: Journal
    ) -> Iterator[Result]:
        todo = [batch for batch, known in zip(batches, done, strict=True) if not known]
        fresh, count, total = self._run_distributed(todo), 0, sum(map(len, todo))
        self.progress("Predicting", count, total)
        for batch, known in zip(batches, done, strict=True):
            if known:
                results = list(map(journal.get, batch))
            else:
                journal.put(batch, results := next(fresh))
                count += len(batch)
                self.progress("Predicting", count, total)
            for view, result in zip(batch, results, strict=True):
                if view is self.last_views[view.image_id] and (
                    changed := self._changes(view.scene)
                ):
                    self.changed.update(changed)
                    result = result._replace(missing={**result.missing, **changed})
                yield result
        deque(fresh, 0)  # even with nothing to do, the other processes wait for the batches

    def _changes(self, scene: Scene) -> dict[str, str]:
        """Return an error for each raster whose file has changed since the job was planned."""
        errors = {}
        for name in scene.members:
            with suppress(AerodetError), Raster(self.images[name]) as raster:
                if raster.version != self.versions[name]:
                    errors[name] = f"{raster.path}: was changed while it was being read."
        return errors

    def _has_usable_rasters(self, scene: str) -> bool:
        return any(name not in self.failures for name in self.scenes[scene].members)

    def _scenes(
        self, results: Iterator[Result], whole_or_nothing: bool
    ) -> Iterator[tuple[str, Objects]]:
        self.counts.clear()
        lowest = self.written
        if self.interval:
            self.interval.clear()
            lowest = {name: min(low, lowest[name]) for name, low in self.interval.lowest.items()}
        for name, group in groupby(results, lambda result: result.image_id):
            merged = self.predictor.merge(self._recording_failures(group), lowest, self.areas[name])
            for member, detections in self.scenes[name].split(merged).items():
                if member not in self.failures:
                    self.counts.update(detections.confident(self.counted).classes.tolist())
                    if self.interval:
                        self.interval.add(detections)
                    yield member, detections.confident(self.written)
        self._stop_if_all_failed()
        if self.failures and whole_or_nothing:
            raise _IncompleteError

    def _recording_failures(self, results: Iterator[Result]) -> Iterator[Result]:
        for result in results:
            members = self.scenes[result.image_id].members
            errors = dict.fromkeys(members, result.error) if result.error else result.missing
            for member in errors.keys() - self.failures.keys():
                self._fail(member, errors[member])
            yield result

    def _fail(self, name: str, error: str) -> None:
        self.failures[name] = error
        if len(self.images) > 1:
            logger.warning("%s It is left out.", error.rstrip(".") + ".")

    def _stop_if_all_failed(self) -> None:
        if len(self.failures) + len(self.outside) == len(self.images):
            only = len(self.images) == 1
            raise AerodetError(min(self.failures.values()) if only else "No image could be used.")

    def _journal_path(self) -> Path:
        out = self.out
        return out / ".progress" if self.is_folder else out.with_name(f".{out.name}.progress")

    def _settings(self) -> dict[str, Any]:
        predictor, threshold = self.predictor, {"The least score": self.min_score}
        return predictor.backend.identity() | predictor.settings.stored() | threshold
