"""What every reader of detection files returns."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from aerodet.geometry.objects import Objects


class Detections(NamedTuple):
    """A detector's results.

    Attributes:
        images: the detections by image id. Images without any are absent.
        classes: the classes that the files name, with or without detections.
        upright: the files hold upright boxes.
    """

    images: dict[str, Objects]
    classes: tuple[str, ...]
    upright: bool


def by_image(ids: Sequence[str], found: Objects) -> dict[str, Objects]:
    """Sort detections, each with the id of its image, into their images. Their order stays."""
    number = {image: n for n, image in enumerate(dict.fromkeys(ids))}
    codes = np.fromiter(map(number.get, ids), np.intp, len(ids))
    ordered, ends = found[np.argsort(codes, kind="stable")], np.bincount(codes).cumsum().tolist()
    return {image: ordered[a:b] for image, (a, b) in zip(number, pairwise([0, *ends]), strict=True)}
