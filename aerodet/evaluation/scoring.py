"""From labels and detections to a report."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from statistics import fmean

import numpy as np

from aerodet.errors import AerodetError
from aerodet.evaluation.matching import Matcher, Outcome
from aerodet.evaluation.measures import OLRP_FIGURES, average_precision, optimal_lrp
from aerodet.evaluation.protocols import Protocol, SizeBand
from aerodet.evaluation.report import HEADING_TOLERANCE, ClassScore, Report
from aerodet.formats.outlines import are_upright
from aerodet.geometry.boxes import angle_error
from aerodet.geometry.fronts import angle_between, front_angles
from aerodet.geometry.objects import Objects

# COCO's ninth threshold is just under 0.9. With a strict rule that would let 0.9 itself pass.
_COCO_IOUS = np.linspace(0.5, 0.95, 10)
_STRICT_IOUS = _COCO_IOUS.round(2)

_Column = list[float | None]
"""One figure for each class."""


def score(
    labels: Mapping[str, Objects],
    detections: Mapping[str, Objects],
    classes: Sequence[str],
    protocol: Protocol,
    iou: float | None = None,
    *,
    upright: bool = False,
) -> Report:
    """Score whole images, given by id. Equal scores rank in the order of `labels`.

    If the detections have fronts, they are compared with the first sides of oriented labels.

    Args:
        iou: the threshold of mAP. By default 0.5, or under COCO's rules the mean over 0.50 to 0.95.
        upright: compare the envelopes of labels and detections, and give no angle error.
    """
    for image in sorted(detections.keys() - labels.keys()):
        raise AerodetError(f"There are detections for '{image}', which is not among the images.")
    nothing = Objects.empty()
    parts = [detections.get(image, nothing) for image in labels]
    matcher = Matcher(list(labels.values()), parts, classes, protocol, upright)
    iou = 0.5 if iou is None and not protocol.coco else iou
    all_ious = (_STRICT_IOUS if protocol.strict else _COCO_IOUS).tolist()
    chosen = all_ious if iou is None else [iou]

    figures = cache(partial(figures_at, matcher))

    def mean(figure: str, thresholds: list[float], band: SizeBand | None = None) -> _Column:
        columns = (figures(threshold, band)[figure] for threshold in thresholds)
        return [None if None in row else fmean(row) for row in zip(*columns, strict=True)]

    aps = [mean("AP", thresholds) for thresholds in (chosen, [0.5], [0.75], all_ious)]
    more = {f"AP_{band.name}": mean("AP", chosen, band) for band in protocol.sizes}
    if protocol.caps:
        more |= {f"AR{cap}": mean(f"AR{cap}", chosen) for cap in protocol.caps}
        more |= {f"AR_{b.name}": mean(f"AR{protocol.cap}", chosen, b) for b in protocol.sizes}

    at_half, objects, scores = matcher.match(0.5), object_counts(matcher), {}
    heading = matcher.detections.has_front.any() and not are_upright(matcher.truth.corners).all()
    for n, (name, rows) in enumerate(zip(classes, matcher.rows, strict=True)):
        extra = {figure: column[n] for figure, column in more.items()}
        if protocol.olrp:
            counted = at_half.counted[rows]
            hits, overlaps = at_half.hit[rows][counted], at_half.iou[rows][counted]
            undefined = dict.fromkeys(OLRP_FIGURES)
            extra |= optimal_lrp(hits, overlaps, objects[n]) if objects[n] else undefined
        ap, ap50, ap75, ap50_95 = (column[n] for column in aps)
        angle = None if upright else _median_angle_error(matcher, at_half, rows)
        detected = rows.stop - rows.start
        fronts = _heading_scores(matcher, at_half, rows) if heading else (None, None)
        scores[name] = ClassScore(
            objects[n], detected, ap, ap50, ap75, ap50_95, angle, extra, *fronts
        )
    return Report(
        protocol, iou, len(labels), scores, upright, matcher, {image: [] for image in labels}
    )


def object_counts(matcher: Matcher, band: SizeBand | None = None) -> list[int]:
    classes = matcher.truth_classes[matcher.wanted(band)]
    return np.bincount(classes, minlength=len(matcher.rows)).tolist()


def figures_at(matcher: Matcher, threshold: float, band: SizeBand | None) -> dict[str, _Column]:
    """Return AP, and the recall under each of the protocol's caps, at one IoU."""
    protocol, (hit, counted, _, _) = matcher.protocol, matcher.match(threshold, band)
    objects = object_counts(matcher, band)
    undefined = 0.0 if protocol.count_empty_classes else None

    def column(measure: Callable[[slice, int], float]) -> _Column:
        classes = zip(matcher.rows, objects, strict=True)
        return [measure(rows, count) if count else undefined for rows, count in classes]

    def precision(rows: slice, count: int) -> float:
        return average_precision(hit[rows][counted[rows]], count, protocol)

    def recall(cap: int, rows: slice, count: int) -> float:
        return float(np.count_nonzero(matcher.rank[rows][hit[rows]] < cap) / count)

    recalls = {f"AR{cap}": column(partial(recall, cap)) for cap in protocol.caps}
    return {"AP": column(precision), **recalls}


def _heading_scores(
    matcher: Matcher, outcome: Outcome, rows: slice
) -> tuple[float, float] | tuple[None, None]:
    """Return the hits' median heading error, and the fraction of them within the tolerance."""
    hits = rows.start + np.flatnonzero(outcome.hit[rows])
    if matcher.truth.has_front.any():  # then the other labels are known to have none
        hits = hits[matcher.truth.has_front[outcome.target[hits]]]
    if not len(hits):
        return None, None
    pairs = matcher.detections.corners[hits], matcher.truth.corners[outcome.target[hits]]
    errors = angle_between(*map(front_angles, pairs))
    return float(np.median(errors)), float(np.mean(errors <= HEADING_TOLERANCE))


def _median_angle_error(matcher: Matcher, outcome: Outcome, rows: slice) -> float | None:
    hits = rows.start + np.flatnonzero(outcome.hit[rows])
    errors = angle_error(
        matcher.detections.corners[hits], matcher.truth.corners[outcome.target[hits]]
    )
    return float(np.median(errors)) if len(errors) else None
