"""Scoring any detector's files against labels."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from aerodet.data.benchmarks import get_benchmark
from aerodet.data.layouts import scoring_source
from aerodet.errors import AerodetError
from aerodet.evaluation.protocols import get_protocol
from aerodet.evaluation.report import Report
from aerodet.evaluation.scoring import score
from aerodet.formats.areas import Area, known_part
from aerodet.formats.choices import LabelOptions
from aerodet.formats.class_names import name_key
from aerodet.formats.coco_results import CocoIds
from aerodet.formats.detection_set import Detections
from aerodet.formats.detections import is_map, located, read_detections
from aerodet.formats.patches import PATCH_NAME, Patch
from aerodet.formats.records import Split
from aerodet.formats.sources import HORIZONTAL, ORIENTED
from aerodet.geometry.objects import Objects
from aerodet.geometry.regions import centred_in

logger = logging.getLogger(__name__)


class LabelFiles:
    """A path of labels, or a benchmark's name, read once the kind of box is known.

    Which labels to use depends on the detections, and COCO results depend on the labels' ids.
    """

    def __init__(self, path: Path, options: LabelOptions | None = None) -> None:
        self.path, self.options = path, options or LabelOptions()
        self._splits: dict[bool, Split] = {}

    def split(self, upright: bool) -> Split:
        if upright not in self._splits:
            self._splits[upright] = self._read(HORIZONTAL if upright else ORIENTED)
        return self._splits[upright]

    def ids(self, upright: bool) -> CocoIds:
        return CocoIds(self.split(upright).image_ids, self.split(upright).class_ids)

    def read_detections(self, path: Path) -> Detections:
        """Read detections, with each image under the id that the labels give it."""
        rasters = _paths(self.split(False)) if is_map(path := located(path)) else None
        results = read_detections(path, self.ids, rasters, heading=self.options.heading)
        split = self.split(results.upright)
        if rasters and results.classes and not results.images:
            raise AerodetError(f"{path}: none of its boxes lies on the rasters of {self.path}.")
        aliases = {} if results.images.keys() <= split.labels.keys() else _aliases(split)
        parts = defaultdict(list)
        for name, objects in results.images.items():
            if (image := aliases.get(name, name)) not in split.unlabelled:
                parts[image].append(objects)
        return results._replace(images={i: Objects.concatenate(part) for i, part in parts.items()})

    def _read(self, kind: str) -> Split:
        if benchmark := get_benchmark(self.path):
            return self.options.apply(lambda: benchmark.source().read_labels(benchmark.classes))
        return scoring_source(self.path, kind=kind, options=self.options).read_labels()


def _paths(split: Split) -> dict[str, Path]:
    return {image.id: image.path for image in split.images} | dict(split.unlabelled)


def _aliases(split: Split) -> dict[str, str]:
    """Return the images' ids by each unambiguous name that `predict` may have given them.

    That name is an image's path from whichever folder was predicted, such as `images/a`.
    """
    owners = defaultdict(set)
    for image, path in _paths(split).items():
        parts = [*Path(os.path.normpath(path.absolute())).parent.parts[1:], image.split("/")[-1]]
        for name in f"images/{image}", *("/".join(parts[n:]) for n in range(len(parts))):
            owners[name].add(image)
    unique = {name: images.pop() for name, images in owners.items() if len(images) == 1}
    return unique | {image: image for image in _paths(split)}


def score_files(
    labels: Path,
    detections: Path,
    protocol: str | None = None,
    iou: float | None = None,
    *,
    options: LabelOptions | None = None,
) -> Report:
    """Score a file or folder of detections against a path of labels, or a benchmark's name.

    The classes are those of the labels and any others that the detections name. Only what is
    centred in `options.area`, and in the footprint of a map, is scored.
    """
    benchmark = get_benchmark(labels)
    rules = get_protocol(protocol or (benchmark.protocol if benchmark else "default"))

    source = LabelFiles(labels, options)
    results = source.read_detections(detections)
    split = source.split(results.upright)
    truth = source.ids(results.upright).in_order(split.labels)
    if not any(truth.values()):
        raise AerodetError(f"{labels} has no labelled objects to score against.")
    for image in sorted(results.images.keys() - truth.keys()):
        hint = "An image without objects needs an empty label file."
        raise AerodetError(
            f"{detections} has detections for '{image}', which is not among the labelled images, "
            f"such as '{next(iter(truth))}'. "
            + ("Join patches with `aerodet merge` first." if PATCH_NAME.fullmatch(image) else hint)
        )
    spelling = spelling_of(results.classes, split.classes)
    _check_classes(spelling, split.classes, detections)
    images = {
        image: with_class_spelling(part, split.classes) for image, part in results.images.items()
    }
    classes = list(dict.fromkeys([*split.classes, *spelling.values()]))
    area = Area(options.area) if options and options.area else None
    if area or results.footprint:
        parts = {i.id: known_part(i.path, area, results.footprint) for i in split.images}
        total, (truth, images) = (
            sum(map(len, truth.values())),
            (_within(x, parts) for x in (truth, images)),
        )
        grounds = [f"the ground that {detections} covers"] * bool(results.footprint)
        where = " and ".join([*grounds, *([f"the area {area.path}"] if area else [])])
        if not (inside := sum(map(len, truth.values()))):
            raise AerodetError(f"{labels}: none of the {total} labels lies in {where}.")
        if inside < total:
            logger.info("Scoring the %d of %d labels that lie in %s.", inside, total, where)
    report = score(truth, images, classes, rules, iou, upright=results.upright)
    return report.with_files((i.path, Patch(i.id, 0, 0)) for i in split.images if i.id in truth)


def _within(images: Mapping[str, Objects], parts: Mapping[str, Any]) -> dict[str, Objects]:
    """Keep what is centred in each image's part, and leave out the images whose part is empty."""
    return {
        image: objects[centred_in(objects.corners, parts[image])]
        for image, objects in images.items()
        if parts[image] is None or parts[image].area
    }


def with_class_spelling(objects: Objects, classes: Sequence[str]) -> Objects:
    """Spell the objects' classes as in `classes`. Any other class keeps its name."""
    names = objects.classes.tolist()
    spelling = spelling_of(set(names), classes)
    return replace(objects, classes=np.array([spelling[name] for name in names], str))


def spelling_of(names: Iterable[str], classes: Sequence[str]) -> dict[str, str]:
    """Return what the labels call each of the detections' classes; its own name if they lack it."""
    known = {name_key(name): name for name in classes}
    return {name: name if name in classes else known.get(name_key(name), name) for name in names}


def _check_classes(spelling: dict[str, str], classes: Sequence[str], path: Path) -> None:
    if extra := [name for name in spelling.values() if name not in classes]:
        if len(extra) == len(spelling):
            raise AerodetError(
                f"{path} has the classes {', '.join(extra)}, but the labels have only "
                f"{', '.join(classes)}."
            )
        logger.warning("The labels have no objects of %s.", ", ".join(extra))
