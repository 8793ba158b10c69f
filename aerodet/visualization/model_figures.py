"""Running a model for its pictures. The figures themselves are in the papers' packages."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.structures import Instances
from matplotlib.figure import Figure
from torch import nn

from aerodet.data.catalog import to_instances
from aerodet.data.cutting import cut_scene
from aerodet.data.mapper import to_tensor
from aerodet.errors import AerodetError
from aerodet.evaluation.file_scoring import with_class_spelling
from aerodet.geometry.objects import Objects
from aerodet.modeling.detector import QueryDetector
from aerodet.modeling.structures import Predictions
from aerodet.outputs import writing
from aerodet.scenes.raster import Pixels
from aerodet.visualization.model_view import ModelView
from aerodet.visualization.plotting import plain_style

logger = logging.getLogger(__name__)


class Sample(NamedTuple):
    """One tile with at least one object.

    Attributes:
        objects: its labels if it is `labelled`, and otherwise the model's detections.
        instances: the same objects as the model is trained on them, on its device.
    """

    name: str
    pixels: Pixels
    objects: Objects
    instances: Instances
    labelled: bool

    @property
    def outline(self) -> str:
        """What a caption calls the objects' boxes."""
        return "label" if self.labelled else "final detection"

    def run(self, model: QueryDetector) -> Predictions:
        """Return every stage's predictions, (S, 1, N, ...)."""
        stages = model.all_stages(*model.preprocess([to_tensor(self.pixels)]))
        if not all(part.isfinite().all() for part in stages):
            raise AerodetError(f"{self.name}: the model's predictions are not finite numbers.")
        return stages


class Drawer(NamedTuple):
    """One figure of one model."""

    draw: Callable[[Sample], Figure]
    needs_labels: bool = False


@contextmanager
def inputs_of(module: nn.Module) -> Iterator[list[Any]]:
    """Yield a list that holds the arguments of the module's latest call."""
    arguments: list[Any] = []

    def keep(_: nn.Module, given: tuple[Any, ...]) -> None:
        arguments[:] = given

    with module.register_forward_pre_hook(keep):
        yield arguments


class FigureView(ModelView):
    """A PyTorch model, with the figures of its intermediate results."""

    def __init__(
        self, predictor: Any, title: str, offered: Mapping[str, Drawer], asked: Sequence[str] = ()
    ) -> None:
        super().__init__(predictor, title, asked, list(offered))
        self._drawers = {name: offered[name] for name in self.figures}
        self._reader, self._backend = predictor.reader, predictor.backend

    def write_figures(
        self,
        image: Path,
        stem: Path,
        labels: Objects | None,
        detections: Objects,
        *,
        overwrite: bool = False,
    ) -> list[Path]:
        """Write `<stem>.<figure>.png` for the tile with the most labels, or else detections."""
        labelled = labels is not None
        drawers = {n: d for n, d in self._drawers.items() if labelled or not d.needs_labels}
        if not drawers:
            return []
        sample = self._busiest_tile(image, detections if labels is None else labels, labelled)
        if sample is None:
            lacking = "labels of the model's classes" if labelled else "detection at --min-score"
            logger.warning(
                "%s has no %s, so no figure of %s.", image, lacking, " or ".join(drawers)
            )
            return []
        written = []
        for name, drawer in drawers.items():
            written.append(stem.with_name(f"{stem.name}.{name}.png"))
            with (
                torch.no_grad(),
                plain_style(),
                writing(written[-1], overwrite=overwrite) as partial,
            ):
                drawer.draw(sample).savefig(partial)
        return written

    def _busiest_tile(self, image: Path, objects: Objects, labelled: bool) -> Sample | None:
        objects = with_class_spelling(objects, self.classes)
        objects, tiles = objects[np.isin(objects.classes, self.classes)], self._backend.cfg.TILES
        with self._reader.open(image) as raster:
            scale = self._reader.scale(raster)
            side = max(2, round(tiles.SIZE / scale))
            overlap, size = (
                min(round(tiles.OVERLAP / scale), side - 1),
                (raster.width, raster.height),
            )
            cut = cut_scene(image.name, size, objects, side, overlap, tiles.CUT_OBJECTS)
            tile = max(cut, key=lambda tile: len(tile.objects))
            if not len(tile.objects):
                return None
            name, window = image.name, tile.window
            pixels = raster.read(window, side / tiles.SIZE)
        zoom = np.divide(pixels.shape[1::-1], (window.width, window.height))
        objects = tile.objects.with_corners(tile.objects.corners * zoom)
        name += f", tile at {window.x0}, {window.y0}" if len(cut) > 1 else ""
        shape = pixels.shape[0], pixels.shape[1]
        instances = to_instances(objects, self.classes, shape, not self.upright)
        return Sample(name, pixels, objects, instances.to(self._backend.model.device), labelled)
