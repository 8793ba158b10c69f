"""Active learning: which images, or areas of a map, to label next, by the model's uncertainty."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aerodet.formats.layers import LABEL_NEXT
from aerodet.formats.spreadsheets import writing_rows
from aerodet.geometry.boxes import Floats
from aerodet.geometry.objects import Objects
from aerodet.scenes.tiles import Window

LENGTH = 20
LOWEST = 0.5
"""The lowest confidence that counts, as a share of the class's threshold."""


class Candidate(NamedTuple):
    """A part of an image, in its pixels, with the summed uncertainty of each class there."""

    image: str
    window: Window
    uncertainty: Floats


def uncertainty(scores: Floats, thresholds: Floats) -> Floats:
    """Return 1 at the threshold, falling linearly to 0 at half of it and at a confidence of 1."""
    rising = (scores - LOWEST * thresholds) / np.maximum((1 - LOWEST) * thresholds, 1e-9)
    return np.minimum(rising, (1 - scores) / np.maximum(1 - thresholds, 1e-9)).clip(0, 1)


def candidates(
    image: str,
    size: tuple[int, int],
    detections: Objects,
    thresholds: Mapping[str, float],
    side: float = np.inf,
) -> list[Candidate]:
    """Cut an image into equal areas of about `side` pixels, and return the uncertain ones."""
    numbers = {name: number for number, name in enumerate(thresholds)}
    classes = np.array([numbers[name] for name in detections.classes.tolist()], int)
    uncertainties = uncertainty(detections.scores, np.array([*thresholds.values()])[classes])
    grid = np.maximum(1, np.round(np.divide(size, side)))
    cells = (detections.corners.mean(1) * grid // size).clip(0, grid - 1)
    cells, owners = np.unique(cells, axis=0, return_inverse=True)
    sums = np.zeros((len(cells), len(thresholds)))
    np.add.at(sums, (owners.ravel(), classes), uncertainties)
    windows = np.hstack([cells * size / grid, (cells + 1) * size / grid]).round().astype(int)
    rows = np.flatnonzero(sums.any(1))
    return [Candidate(image, Window(*windows[row].tolist()), sums[row]) for row in rows]


def shortlist(pool: Sequence[Candidate], length: int = LENGTH) -> list[Candidate]:
    """Return the most uncertain first. A class weighs less the more of it is listed already."""
    sums, chosen = np.array([candidate.uncertainty for candidate in pool]), list[int]()
    for _ in range(min(length, len(pool))):
        gains = np.log1p(sums / (1 + sums[chosen].sum(0))).sum(1)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
    return [pool[row] for row in chosen]


def columns(
    ranked: Sequence[Candidate], names: Mapping[str, str], classes: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return the list as a table. `names` has each image's name in the output."""
    return {
        "rank": np.arange(1, len(ranked) + 1, dtype=np.int32),
        "image": np.array([names[entry.image] for entry in ranked], object),
        "uncertainty": np.array([entry.uncertainty.sum() for entry in ranked]).round(2),
        "main_class": np.array(
            [classes[int(entry.uncertainty.argmax())] for entry in ranked], object
        ),
    }


def write_table(folder: Path, table: Mapping[str, np.ndarray]) -> None:
    texts = [*table["image"], *table["main_class"]]
    with writing_rows(folder / f"{LABEL_NEXT}.csv", list(table), texts) as write:
        write(zip(*(column.tolist() for column in table.values()), strict=True))
