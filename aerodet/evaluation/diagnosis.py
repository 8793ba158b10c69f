"""Error analysis: precision-recall curves, the threshold with the best F1, and the errors at it."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from aerodet.evaluation.matching import Flags, Matcher, Outcome, ranks
from aerodet.evaluation.protocols import PROTOCOLS, SizeBand
from aerodet.evaluation.report import Report
from aerodet.evaluation.scoring import figures_at, object_counts
from aerodet.geometry.boxes import Floats, Indices
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import areas

# A false positive whose IoU with every label is below this is on the background.
_BACKGROUND_IOU = 0.1


class Curve(NamedTuple):
    """The precision and recall of the detections that reach each of the descending `scores`."""

    scores: Floats
    precision: Floats
    recall: Floats

    @classmethod
    def of(cls, scores: Floats, hits: Flags, objects: int) -> "Curve":
        order = np.argsort(-scores, kind="stable")
        # No threshold can separate equal scores, so only the last of them is a point.
        ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        true_positives = hits[order].cumsum()[ends]
        return cls(
            scores[order][ends], true_positives / (ends + 1), true_positives / max(objects, 1)
        )

    @property
    def f1(self) -> Floats:
        return 2 * self.precision * self.recall / np.maximum(self.precision + self.recall, 1e-300)

    @property
    def best(self) -> int | None:
        """The point with the highest F1, or None if there is no hit."""
        return int(self.f1.argmax()) if self.recall.any() else None


class Verdicts(NamedTuple):
    """Rows of a matcher's `detections` (hits, false positives) and of its `truth` (misses)."""

    hits: Indices
    false_positives: Indices
    misses: Indices

    @classmethod
    def of(
        cls, matcher: Matcher, outcome: Outcome, min_score: float | Floats = -np.inf
    ) -> "Verdicts":
        """Matching goes by descending confidence, so a threshold changes no match above it."""
        kept = outcome.counted & (matcher.detections.scores >= min_score)
        hits, missed = np.flatnonzero(kept & outcome.hit), matcher.wanted()
        missed[outcome.target[hits]] = False
        return cls(hits, np.flatnonzero(kept & ~outcome.hit), np.flatnonzero(missed))


class SizeScore(NamedTuple):
    """How many objects a size band has, and each class's AP on them."""

    band: SizeBand
    objects: int
    aps: list[float | None]

    @property
    def mean(self) -> float | None:
        values = [ap for ap in self.aps if ap is not None]
        return fmean(values) if values else None


class Mistake(NamedTuple):
    """A miss or a false positive: its image's index, the box itself, and what went wrong."""

    image: int
    box: Objects
    reason: str


class Diagnosis:
    """Explains a report from its own matching, at its IoU, or at 0.5 if it averages several.

    Attributes:
        curves, overall: for each class, and for all classes' detections together.
        threshold: the confidence at which `overall` has its best F1; -inf if there is no hit.
        verdicts: of the detections that reach `threshold`.
    """

    def __init__(self, report: Report) -> None:
        self.report, self.matcher, self.iou = report, report.matcher, report.iou or 0.5
        self._outcome = self.matcher.match(self.iou)
        scores, (hit, counted, _, _) = self.matcher.detections.scores, self._outcome

        def curve(rows: slice, objects: int) -> Curve:
            return Curve.of(scores[rows][counted[rows]], hit[rows][counted[rows]], objects)

        objects = object_counts(self.matcher)
        self.curves = dict(zip(report.classes, map(curve, self.matcher.rows, objects), strict=True))
        self.overall = curve(slice(None), sum(objects))
        best = self.overall.best
        self.threshold = -np.inf if best is None else float(self.overall.scores[best])
        self.verdicts = Verdicts.of(self.matcher, self._outcome, self.threshold)

    def confusions(self) -> Indices:
        """Count by true class (rows) and detected class (columns); the background comes last.

        The diagonal holds the hits. The false positives are then matched to the misses, whatever
        their classes, and what is left of either goes to the background.
        """
        matcher, (hits, false_positives, misses) = self.matcher, self.verdicts
        background = len(matcher.rows)
        # The order in which a matcher ranks them when they all have one class.
        false_positives = false_positives[
            np.lexsort(
                (
                    matcher.detection_images[false_positives],
                    -matcher.detections.scores[false_positives],
                )
            )
        ]
        target = self._match_across_classes(
            self._by_image(matcher.truth, matcher.truth_images, misses),
            self._by_image(matcher.detections, matcher.detection_images, false_positives),
            self.iou,
        ).target
        true = np.append(matcher.truth_classes[misses], background)[target]
        detected = matcher.detection_classes[false_positives]
        # The protocol has already refused these pairs; a second chance would make them hits.
        true[true == detected] = background
        unexplained = np.delete(misses, target[true != background])
        table = np.zeros((background + 1, background + 1), np.intp)
        np.add.at(table, (matcher.detection_classes[hits],) * 2, 1)
        np.add.at(table, (true, detected), 1)
        np.add.at(table[:, background], matcher.truth_classes[unexplained], 1)
        return table

    def sizes(self) -> list[SizeScore]:
        """Return the report's AP by size. A protocol without bands borrows those of `default`."""
        protocol_bands, scores = self.report.protocol.sizes, []
        for band in protocol_bands or PROTOCOLS["default"].sizes:
            counts = object_counts(self.matcher, band)
            if protocol_bands:
                aps = [row.more[f"AP_{band.name}"] for row in self.report.classes.values()]
            else:
                aps = figures_at(self.matcher, self.iou, band)["AP"]
            aps = [ap if count else None for ap, count in zip(aps, counts, strict=True)]
            scores.append(SizeScore(band, sum(counts), aps))
        return scores

    def worst_false_positives(self, among: Flags, count: int) -> list[Mistake]:
        """Return the most confident ones in the images that `among` marks."""
        matcher, rows, mistakes = self.matcher, self.verdicts.false_positives, []
        rows = rows[np.argsort(-matcher.detections.scores[rows], kind="stable")]
        for row in _varied(rows, matcher.detection_classes, matcher.detection_images, among, count):
            image, box = int(matcher.detection_images[row]), matcher.detections[row]
            labels = matcher.truth[matcher.truth_images == image]
            _, _, (target,), (iou,) = self._match_across_classes([labels], [box], _BACKGROUND_IOU)
            if target < 0:
                reason = "nothing is labelled here"
            elif labels.classes[target] != box.classes[0]:
                reason = f"on a label of {labels.classes[target]}, IoU {iou:.2f}"
            else:
                reason = "a duplicate" if iou > self.iou else f"badly placed, IoU {iou:.2f}"
            mistakes.append(Mistake(image, box, reason))
        return mistakes

    def worst_misses(self, among: Flags, count: int) -> list[Mistake]:
        """Return those missed at any threshold, largest first, then the least confident others."""
        matcher, rows, (hit, _, target, _) = self.matcher, self.verdicts.misses, self._outcome
        hit_scores = np.full(len(matcher.truth), -np.inf)
        hit_scores[target[hit]] = matcher.detections.scores[hit]
        rows = rows[np.lexsort((-areas(matcher.truth.corners[rows]), hit_scores[rows]))]
        return [
            Mistake(
                int(matcher.truth_images[row]),
                matcher.truth[row],
                f"detected only at confidence {hit_scores[row]:.2g}"
                if np.isfinite(hit_scores[row])
                else "missed at any threshold",
            )
            for row in _varied(rows, matcher.truth_classes, matcher.truth_images, among, count)
        ]

    def _by_image(self, objects: Objects, images: Indices, rows: Indices) -> list[Objects]:
        rows = rows[np.argsort(images[rows], kind="stable")]
        cuts = np.searchsorted(images[rows], np.arange(1, self.report.images))
        return [objects[part] for part in np.split(rows, cuts)]

    def _match_across_classes(
        self, labels: Sequence[Objects], detections: Sequence[Objects], iou: float
    ) -> Outcome:
        def nameless(parts: Sequence[Objects]) -> list[Objects]:
            return [replace(part, classes=np.full(len(part), "")) for part in parts]

        rules = replace(self.report.protocol, caps=())
        matcher = Matcher(nameless(labels), nameless(detections), [""], rules, self.report.upright)
        return matcher.match(iou)


def _varied(rows: Indices, classes: Indices, images: Indices, among: Flags, count: int) -> Indices:
    """Take the top `count` ranked rows, alternating between classes and images."""
    rows, groups = rows[among[images[rows]]], images * (classes.max(initial=0) + 1) + classes
    rows = rows[np.argsort(ranks(groups[rows]), kind="stable")]
    return rows[np.argsort(ranks(classes[rows]), kind="stable")][:count]
