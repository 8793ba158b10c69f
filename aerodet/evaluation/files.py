"""Scoring any detector's files against labels."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from aerodet.data.benchmarks import get_benchmark
from aerodet.data.layouts import scoring_source
from aerodet.errors import AerodetError
from aerodet.evaluation.protocols import get_protocol
from aerodet.evaluation.report import Report
from aerodet.evaluation.scoring import score
from aerodet.formats.class_names import name_key
from aerodet.formats.coco_results import CocoIds
from aerodet.formats.detections import read_detections
from aerodet.formats.patches import PATCH_NAME
from aerodet.formats.records import Split
from aerodet.formats.sources import HORIZONTAL, ORIENTED, with_classes

logger = logging.getLogger(__name__)


def score_files(
    labels: Path,
    detections: Path,
    protocol: str | None = None,
    iou: float | None = None,
    *,
    format: str | None = None,
) -> Report:
    """Score a file or folder of detections against a path of labels, or a benchmark's name.

    The classes are those of the labels and any others that the detections name.
    """
    benchmark = get_benchmark(labels)
    rules = get_protocol(protocol or (benchmark.protocol if benchmark else "default"))

    # Which labels suit depends on the detections, and COCO results depend on the labels' ids.
    @cache
    def read_split(upright: bool) -> Split:
        if benchmark:
            return with_classes(benchmark.source().parse(), benchmark.classes)
        kind = HORIZONTAL if upright else ORIENTED
        return with_classes(scoring_source(labels, kind=kind, format=format).parse())

    def read_ids(upright: bool) -> CocoIds:
        return CocoIds(read_split(upright).image_ids, read_split(upright).class_ids)

    found = read_detections(detections, read_ids)
    split = read_split(found.upright)
    truth = read_ids(found.upright).in_order(split.labels)
    if not any(truth.values()):
        raise AerodetError(f"{labels} has no labelled objects to score against.")
    for image in sorted(found.images.keys() - truth.keys()):
        hint = "An image without objects needs an empty label file."
        raise AerodetError(
            f"{detections} has detections for '{image}', which is not among the labelled images, "
            f"such as '{next(iter(truth))}'. "
            + ("Join patches with `aerodet merge` first." if PATCH_NAME.fullmatch(image) else hint)
        )
    spelling = _spelling(found.classes, split.classes, detections)
    images = {
        image: replace(part, classes=np.array([spelling[name] for name in part.classes.tolist()]))
        for image, part in found.images.items()
    }
    classes = list(dict.fromkeys([*split.classes, *spelling.values()]))
    return score(truth, images, classes, rules, iou, upright=found.upright)


def _spelling(names: Sequence[str], classes: Sequence[str], path: Path) -> dict[str, str]:
    """Return what the labels call each of the detections' classes; its own name if they lack it."""
    known = {name_key(name): name for name in classes}
    spelling = {
        name: name if name in classes else known.get(name_key(name), name) for name in names
    }
    if extra := [name for name in spelling.values() if name not in classes]:
        if len(extra) == len(spelling):
            raise AerodetError(
                f"{path} has the classes {', '.join(extra)}, but the labels have only "
                f"{', '.join(classes)}."
            )
        logger.warning("The labels have no objects of %s.", ", ".join(extra))
    return spelling
