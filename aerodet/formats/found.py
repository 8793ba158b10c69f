"""What every reader of detection files returns."""

from collections import defaultdict
from collections.abc import Sequence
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
    rows_of = defaultdict(list)
    for row, image in enumerate(ids):
        rows_of[image].append(row)
    return {image: found[np.array(rows)] for image, rows in rows_of.items()}
