"""From held-out detections to confidence thresholds, and to the error of a count made with them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from aerodet.evaluation.diagnosis import Verdicts
from aerodet.evaluation.matching import Flags, Matcher
from aerodet.evaluation.report import Report
from aerodet.geometry.boxes import Floats
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import polygon_iou, touching_pairs
from aerodet.inference.settings import DEFAULT_THRESHOLD
from aerodet.scenes.merge import CREDIBLE

_DUPLICATE_IOUS = (0.7, 0.5, 0.4, 0.3, 0.2)
# The threshold of all classes together weighs as much as this many labels of one class.
_POOLED_LABELS = 10
# A prior: precision usually equals recall near this confidence. It weighs as this many labels.
_PRIOR_THRESHOLD, _PRIOR_LABELS = 0.35, 25
_STEP = 0.001  # thresholds are stored to three decimals
_Z_95 = 1.96
_USABLE_RECALL = 0.1


@dataclass(frozen=True)
class Calibration:
    """The thresholds that make the count right on held-out data, and the result there.

    Attributes:
        thresholds: the minimum confidence of each class.
        count_error: the 95% interval of (detected - true) / true on new data of the same kind.
            It is empty if it is unknown.
        threshold_range: the lowest and highest factor on the thresholds under which the held-out
            count stays in that interval. The held-out labels cannot tell those thresholds apart.
        model_made: whether a model drew the held-out labels.
    """

    thresholds: dict[str, float]
    duplicate_iou: float
    hits: int
    false_positives: int
    misses: int
    count_error: tuple[float, ...]
    difficult: int = 0
    threshold_range: tuple[float, float] = (1.0, 1.0)
    model_made: bool = False

    @property
    def objects(self) -> int:
        return self.hits + self.misses

    @property
    def is_usable(self) -> bool:
        return self.hits > _USABLE_RECALL * self.objects

    def settings(self) -> list[object]:
        """Return it as config overrides. A model that has learnt nothing gets no thresholds."""
        if not self.is_usable:
            return ["TEST.DUPLICATE_IOU", self.duplicate_iou]
        return [
            *("TEST.THRESHOLDS", tuple(self.thresholds.values())),
            *("TEST.DUPLICATE_IOU", self.duplicate_iou),
            *("TEST.COUNT_ERROR", self.count_error),
            *("TEST.THRESHOLD_RANGE", self.threshold_range),
        ]

    def __str__(self) -> str:
        true, detected = self.objects, self.hits + self.false_positives
        if not self.is_usable:
            return f"The model finds only {self.hits} of the {true} held-out objects."
        aside = f", leaving {self.difficult} difficult ones aside" if self.difficult else ""
        thresholds = ", ".join(f"{name} {value:.2f}" for name, value in self.thresholds.items())
        fitted = (
            f"Minimum confidence: {thresholds}. Boxes that overlap by more than IoU "
            f"{self.duplicate_iou:g} are duplicates.\n"
        )
        error = "The error of its count is unknown."
        if self.count_error:
            low, high = self.count_error
            error = (
                f"On similar imagery, expect the total count to be off by {low:+.0%} to "
                f"{high:+.0%} (95% interval)."
            )
        if self.model_made:
            return fitted + (
                "The held-out labels are a model's own boxes, so they cannot measure accuracy. The "
                f"model counts {detected} objects where they have {true}. {error}\n"
                "To measure it, check every box in a plot of 100 objects or more that the starting "
                "weights were not trained on, clear their `score`, and train again."
            )
        return fitted + (
            f"On held-out data it finds {self.hits} of {true} objects (recall "
            f"{self.hits / true:.0%}), and {self.hits} of its {detected} detections are right "
            f"(precision {self.hits / detected:.0%}).\n"
            f"It counts {detected} where there are {true}{aside}. {error}"
        )


def duplicate_ious(labels: Sequence[Objects]) -> list[float]:
    """Return the NMS thresholds worth trying: those under which 99% of the labels would survive."""
    overlaps = [np.zeros(0)]
    for objects in labels:
        corners, codes = objects.corners, np.unique(objects.classes, return_inverse=True)[1]
        i, j = touching_pairs(corners, corners, (codes, codes))
        i, j, highest = i[i < j], j[i < j], np.zeros(len(objects))
        np.maximum.at(highest, j, polygon_iou(corners[i], corners[j]))
        overlaps.append(highest)
    overlap_99 = np.percentile(np.concatenate([*overlaps, [0]]), 99)
    return [iou for iou in _DUPLICATE_IOUS if iou > overlap_99] or [_DUPLICATE_IOUS[0]]


def calibrate(
    score: Callable[[float], Report], ious: Sequence[float], given: Sequence[float] = ()
) -> Calibration:
    """Choose the NMS threshold among `ious`, and fit the confidence thresholds unless `given`.

    `score` returns the held-out report under an NMS threshold.
    """
    reports = {iou: score(iou) for iou in ious}
    aps = {iou: report.mean("ap50") or 0 for iou, report in reports.items()}
    # A few labels often cannot tell the candidates apart. The strictest NMS then counts best.
    iou = min(iou for iou, ap in aps.items() if ap >= max(aps.values()) - 0.002)
    matcher = reports[iou].matcher
    outcome, scores = matcher.match(0.5), matcher.detections.scores
    counts = np.bincount(matcher.truth_classes[matcher.wanted()], minlength=len(matcher.rows))
    total = int(counts.sum())
    pooled = _break_even(scores[outcome.counted], total)
    per_class = [
        _break_even(scores[rows][outcome.counted[rows]], count)
        for rows, count in zip(matcher.rows, counts.tolist(), strict=True)
    ]
    thresholds = (counts * per_class + _POOLED_LABELS * pooled) / (counts + _POOLED_LABELS)
    thresholds += _towards_prior(
        pooled, scores[outcome.counted], outcome.hit[outcome.counted], total
    )
    thresholds = (thresholds - pooled).clip(_STEP, 1)
    thresholds = (
        np.array(given) if given else (np.floor(thresholds / _STEP + 1e-9) * _STEP).round(3)
    )
    verdicts = Verdicts.of(matcher, outcome, thresholds[matcher.detection_classes])
    count_error = _count_error(matcher, verdicts)
    margins = (scores / thresholds.clip(_STEP)[matcher.detection_classes])[outcome.counted]
    return Calibration(
        dict(zip(reports[iou].classes, thresholds.tolist(), strict=True)),
        iou,
        len(verdicts.hits),
        len(verdicts.false_positives),
        len(verdicts.misses),
        count_error,
        int((~matcher.wanted()).sum()),
        _threshold_range(margins, *count_error),
    )


def _break_even(scores: Floats, objects: int) -> float:
    """Return the confidence at which there are as many detections as objects.

    Precision then equals recall, and false positives make up for misses. The mean over a few ranks
    varies less than one score, and lies in the middle of a gap between hits and false positives.
    """
    if not len(scores) or not objects:
        return DEFAULT_THRESHOLD
    half_width = max(1, round(np.sqrt(objects) / 2))
    ranked = np.append(np.sort(scores)[::-1], np.zeros(objects + half_width))
    # If the model has found all that it will, a far lower threshold would add only false positives.
    floor = ranked[min(objects // 2, len(scores) - 1)] / 3
    return float(max(ranked[objects - half_width : objects + half_width].mean(), floor))


def _towards_prior(threshold: float, scores: Floats, is_hit: Flags, objects: int) -> float:
    """Move a threshold fitted to few labels towards the prior, as far as those labels allow.

    The held-out count may change by two standard errors of its misses and false positives. So a
    model that is accurate keeps its count, however unusual its confidences are.
    """
    moved = (objects * threshold + _PRIOR_LABELS * _PRIOR_THRESHOLD) / (objects + _PRIOR_LABELS)
    kept = scores >= threshold
    errors = objects - (kept & is_hit).sum() + (kept & ~is_hit).sum()
    slack, ranked = round(2 * np.sqrt(errors)), np.append(np.sort(scores)[::-1], 0)
    ranks = np.clip([kept.sum() + slack, kept.sum() - slack - 1], 0, len(scores))
    lowest, highest = ranked[ranks] + [_STEP, 0]
    return float(np.clip(moved, min(lowest, threshold), max(highest, threshold)))


def _threshold_range(margins: Floats, low: float, high: float) -> tuple[float, float]:
    """Return `Calibration.threshold_range`, from each confidence over its class's threshold."""
    if not (detected := (margins >= 1).sum()):
        return 1.0, 1.0
    ranked = np.append(np.sort(margins)[::-1], 0)
    most, fewest = np.floor(detected / max(1 + low, _STEP)), np.ceil(detected / (1 + high))
    lowest, highest = ranked[np.clip([most, fewest - 1], 0, len(margins)).astype(int)]
    # Prediction keeps no detection under CREDIBLE times its threshold.
    lowest, highest = np.clip(lowest + _STEP, CREDIBLE, 1), max(1.0, highest - _STEP)
    return round(float(lowest), 3), round(float(highest), 3)


def _count_error(matcher: Matcher, verdicts: Verdicts) -> tuple[float, float]:
    """Return the 95% interval of the count's relative error.

    False positives and misses are taken as Poisson counts, with one of each added so that a perfect
    score on few labels still has an interval. Where they cluster by image, that spread is used.
    """
    hits, false_positives, misses = verdicts
    true = max(len(hits) + len(misses), 1)
    images = 1 + max(matcher.truth_images.max(initial=0), matcher.detection_images.max(initial=0))
    extra = np.bincount(matcher.detection_images[false_positives], minlength=images)
    extra -= np.bincount(matcher.truth_images[misses], minlength=images)
    error = extra.sum() / true
    objects = np.bincount(matcher.truth_images[matcher.wanted()], minlength=images)
    clustered = np.square(extra - error * objects).sum() * images / max(images - 1, 1)
    half_width = _Z_95 * np.sqrt(max(len(false_positives) + len(misses) + 2, clustered)) / true
    # On a log scale, so that the lower end stays above -100%.
    low, high = (1 + error) * np.exp([-half_width, half_width]) - 1
    return round(float(low), 3), round(float(high), 3)
