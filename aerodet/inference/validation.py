"""Predicting labelled images once, to merge and score the detections under several settings."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby

from aerodet.evaluation.ground_truth import GroundTruth, TileDetections
from aerodet.evaluation.protocols import Protocol, get_protocol
from aerodet.evaluation.report import Report
from aerodet.formats.records import LabelledImage, Split
from aerodet.geometry.objects import Objects
from aerodet.inference.group import SINGLE_PROCESS, Group
from aerodet.inference.predictor import Predictor, in_stored_pixels, without_duplicates
from aerodet.progress import Progress, quietly
from aerodet.scenes.tiles import Window


def tile_detections(
    predictor: Predictor, images: Iterable[LabelledImage], progress: Progress = quietly
) -> Iterator[TileDetections]:
    """Yield all detections of each tile that touches an image's labelled area."""
    plans = {image.id: predictor.reader.plan(image.id, image.path, image.area) for image in images}
    results = predictor.predict_tiles(chain.from_iterable(plans.values()), 0, progress)
    for name, group in groupby(results, lambda result: result.image_id):
        if (scene := plans[name][0].scene).as_stored:
            yield from ((name, *part) for result in group for part in result.parts)
        else:  # its tiles are not windows of the stored image, so it counts as one tile
            (raster,) = scene.members.values()
            merged = predictor.merge(group, predictor.thresholds(0))
            whole = Window(0, 0, raster.width, raster.height)
            yield name, whole, in_stored_pixels(merged, plans[name])


@dataclass(frozen=True)
class SplitPredictions:
    """The detections of each tile of a split, before duplicates are dropped."""

    predictor: Predictor
    truth: GroundTruth
    tiles: list[TileDetections]

    def merged(self, duplicate_iou: float | None = None) -> dict[str, Objects]:
        """Return each scene's detections. `duplicate_iou` overrides TEST.DUPLICATE_IOU."""
        settings = self.predictor.settings
        iou = settings.duplicate_iou if duplicate_iou is None else duplicate_iou
        tiles = ((image, window, without_duplicates(d, iou)) for image, window, d in self.tiles)
        strategy = self._protocol.merge or settings.merge
        return self.truth.merge(tiles, strategy, settings.nms_iou, settings.upright)

    def score(self, duplicate_iou: float | None = None, iou: float | None = None) -> Report:
        """Merge and score under TEST.PROTOCOL. `iou` is the threshold of mAP."""
        upright, thresholds = self.predictor.settings.upright, self.predictor.thresholds()
        return self.truth.score(
            self.merged(duplicate_iou), self._protocol, iou, upright=upright, thresholds=thresholds
        )

    @property
    def _protocol(self) -> Protocol:
        return get_protocol(self.predictor.settings.protocol or "default")


def predict_split(
    predictor: Predictor,
    split: Split | GroundTruth,
    progress: Progress = quietly,
    group: Group = SINGLE_PROCESS,
) -> SplitPredictions:
    """Run the network over the labelled parts of a split's images.

    Each process of `group` predicts a share of the images, and gets all the detections.
    """
    get_protocol(predictor.settings.protocol or "default")  # a wrong name fails before the work
    truth = GroundTruth(split, predictor.classes) if isinstance(split, Split) else split
    share = truth.images[group.get_rank() :: group.get_world_size()]
    local = list(tile_detections(predictor.with_settings(duplicate_iou=1.0), share, progress))
    rows = {image.id: row for row, image in enumerate(truth.images)}
    tiles = sorted(chain.from_iterable(group.all_gather(local)), key=lambda tile: rows[tile[0]])
    return SplitPredictions(predictor, truth, tiles)
