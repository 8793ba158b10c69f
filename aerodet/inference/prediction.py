"""The result of `Predictor.predict`."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from aerodet.geometry.objects import Objects
from aerodet.inference.settings import Settings
from aerodet.inference.views import Image


class Origin(NamedTuple):
    """The image that a prediction was made on, and the settings and classes of its model."""

    image: Image
    settings: Settings
    classes: list[str]


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Objects):
    """The detections in one image, best first, in its pixels. Index it as you would an array."""

    origin: Origin

    @classmethod
    def of(cls, detections: Objects, origin: Origin) -> "Prediction":
        return cls(**vars(detections), origin=origin)

    @property
    def counts(self) -> dict[str, int]:
        """The number of detections of each class that has any, largest first."""
        return dict(Counter(self.classes.tolist()).most_common())

    def __getitem__(self, rows: Any) -> "Prediction":
        return self.of(super().__getitem__(rows), self.origin)
