"""A model as `visualize` draws it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aerodet.errors import AerodetError
from aerodet.geometry.objects import Objects

DETECTIONS = "detections"


class ModelView:
    """A `Predictor` of any back end, with the requested figures; by default all that it has."""

    def __init__(
        self, predictor: Any, title: str, asked: Sequence[str] = (), offered: Sequence[str] = ()
    ) -> None:
        names = [DETECTIONS, *offered]
        for name in sorted(set(asked) - set(names)):
            raise AerodetError(f"{title} has no figure '{name}'. It has: {', '.join(names)}.")
        self.title, self.classes, self.predict = title, predictor.classes, predictor.predict
        self.raster_options = predictor.settings.raster_options
        self.upright = predictor.settings.upright
        self.path = predictor.backend.path
        self.figures = [name for name in offered if not asked or name in asked]
        self.draws_detections = not asked or DETECTIONS in asked

    def write_figures(
        self,
        image: Path,
        stem: Path,
        labels: Objects | None,
        detections: Objects,
        *,
        overwrite: bool = False,
    ) -> list[Path]:
        """Write the figures of intermediate results. Only PyTorch models have any."""
        return []
