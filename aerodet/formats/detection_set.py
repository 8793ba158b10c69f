"""What every reader of detection files returns."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from aerodet.formats.areas import Area
from aerodet.formats.class_names import name_key
from aerodet.geometry.objects import Objects

DEFAULT_THRESHOLD = 0.3
"""The minimum confidence for a model that has no thresholds of its own."""


class Detections(NamedTuple):
    """A detector's results.

    Attributes:
        images: the detections by image id. Images without any are absent.
        classes: the classes that the files name, with or without detections.
        upright: the files hold horizontal boxes.
        thresholds: each class's minimum confidence, if that is known. For a map it is -inf, since a
            map holds only the detections that reached the thresholds.
        footprint: the ground that was predicted, if that is known.
    """

    images: dict[str, Objects]
    classes: tuple[str, ...]
    upright: bool
    thresholds: Mapping[str, float] = {}
    footprint: Area | None = None

    def minimum_scores(self, min_score: float | None = None) -> dict[str, float]:
        """Return each class's minimum confidence: `min_score`, or else its threshold, or 0.3."""
        if min_score is not None:
            return dict.fromkeys(self.classes, min_score)
        known = {name_key(name): value for name, value in self.thresholds.items()}
        return {name: known.get(name_key(name), DEFAULT_THRESHOLD) for name in self.classes}


def by_image(ids: Sequence[str], detections: Objects) -> dict[str, Objects]:
    """Group detections by image, given each one's image id. Their order is kept."""
    number = {image: n for n, image in enumerate(dict.fromkeys(ids))}
    codes = np.fromiter(map(number.get, ids), np.intp, len(ids))
    ordered, ends = (
        detections[np.argsort(codes, kind="stable")],
        np.bincount(codes).cumsum().tolist(),
    )
    return {image: ordered[a:b] for image, (a, b) in zip(number, pairwise([0, *ends]), strict=True)}


def describe_thresholds(thresholds: Mapping[str, float]) -> str:
    """Return the one value that all classes have, or else each class's."""
    if len(shared := set(thresholds.values())) == 1:
        return f"{shared.pop():g}"
    return ", ".join(f"{value:g} for {name}" for name, value in thresholds.items())
