"""Scoring any detector's files against labels."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from aerodet.errors import AerodetError
from aerodet.evaluation.protocols import Protocol
from aerodet.evaluation.report import Report
from aerodet.evaluation.scoring import score
from aerodet.formats.coco_results import CocoIds
from aerodet.formats.detections import read_detections
from aerodet.formats.names import name_key
from aerodet.formats.patches import PATCH_NAME
from aerodet.geometry.objects import Objects

logger = logging.getLogger(__name__)


def score_file(
    labels: Mapping[str, Objects],
    classes: Sequence[str],
    path: Path,
    protocol: Protocol,
    iou: float | None = None,
    ids: CocoIds | None = None,
) -> Report:
    """Score the detections at `path`, over the labels' classes and any others that they name."""
    found = read_detections(path, ids)
    for image in sorted(found.images.keys() - labels.keys()):
        hint = "Join patches with `aerodet merge` first. " if PATCH_NAME.fullmatch(image) else ""
        raise AerodetError(
            f"{path} has detections for '{image}', which is not among the labelled images, such as "
            f"'{next(iter(labels))}'. {hint}An image without objects needs an empty label file."
        )
    known = {name_key(name): name for name in classes}
    spelling = {n: n if n in classes else known.get(name_key(n), n) for n in found.classes}
    if extra := [name for name in spelling.values() if name not in classes]:
        if len(extra) == len(spelling):
            raise AerodetError(
                f"{path} has the classes {', '.join(extra)}, but the labels have only "
                f"{', '.join(classes)}."
            )
        logger.info("The labels have no objects of %s.", ", ".join(extra))
    detections = {
        image: replace(part, classes=np.array([spelling[name] for name in part.classes.tolist()]))
        for image, part in found.images.items()
    }
    return score(labels, detections, [*classes, *extra], protocol, iou, upright=found.upright)
