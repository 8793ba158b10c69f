"""Average precision and angle error, by the matching rules of DOTA's devkit."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from aerodet.errors import AerodetError
from aerodet.evaluation.protocols import Protocol
from aerodet.evaluation.report import ClassScore, Report
from aerodet.geometry.boxes import Floats, Indices, angle_error, boxes_to_corners
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import overlapping_pairs


def score(
    labels: Mapping[str, Objects],
    detections: Mapping[str, Objects],
    classes: Sequence[str],
    protocol: Protocol,
    iou: float = 0.5,
) -> Report:
    """Score whole images, given by id. Each overlap is computed once for all thresholds."""
    for image in sorted(detections.keys() - labels.keys()):
        raise AerodetError(f"There are detections for '{image}', which is not among the images.")
    if protocol.fit_rectangles:
        labels = {
            image: part.with_corners(boxes_to_corners(part.boxes)) for image, part in labels.items()
        }
    parts = [detections.get(image, Objects.empty()) for image in labels]
    truth, found = Objects.concatenate(labels.values()), Objects.concatenate(parts)
    target, overlap = _best_overlaps(list(labels.values()), parts)
    ignored = (truth.difficult > 0) & protocol.ignore_difficult
    ranking = np.argsort(-found.scores, kind="stable")

    def score_class(name: str) -> ClassScore:
        rows = ranking[(found.classes == name)[ranking]]
        wanted = int((~ignored & (truth.classes == name)).sum())
        if not wanted:
            ap = 0.0 if protocol.count_empty_classes else None
            return ClassScore(0, len(rows), ap, ap, ap, None)

        def match(threshold: float) -> tuple[Indices, NDArray[np.bool_]]:
            close = overlap[rows] > threshold if protocol.strict else overlap[rows] >= threshold
            hits, counted = _match(np.where(close, target[rows], -1), ignored)
            return rows[hits], hits[counted]

        matches = {threshold: match(threshold) for threshold in {iou, 0.5, 0.75}}
        aps = [average_precision(matches[t][1], wanted, protocol) for t in (iou, 0.5, 0.75)]
        hits = matches[0.5][0]
        errors = angle_error(found.corners[hits], truth.corners[target[hits]])
        median = float(np.median(errors)) if len(errors) else None
        return ClassScore(wanted, len(rows), aps[0], aps[1], aps[2], median)

    return Report(protocol, iou, len(labels), {name: score_class(name) for name in classes})


def _best_overlaps(labels: list[Objects], detections: list[Objects]) -> tuple[Indices, Floats]:
    """For each detection, the object of its image and class that it overlaps most, and the IoU.

    Objects are numbered through all images; -1 stands for none.
    """
    targets, overlaps, first = [np.zeros(0, np.intp)], [np.zeros(0)], 0
    for truth, found in zip(labels, detections, strict=True):
        i, j, iou = overlapping_pairs(found.corners, truth.corners, (found.classes, truth.classes))
        order = np.lexsort((j, -iou, i))  # of equal overlaps, the first in the file wins
        best = order[np.unique(i[order], return_index=True)[1]]
        targets.append(np.full(len(found), -1))
        overlaps.append(np.zeros(len(found)))
        targets[-1][i[best]], overlaps[-1][i[best]] = first + j[best], iou[best]
        first += len(truth)
    return np.concatenate(targets), np.concatenate(overlaps)


def _match(
    targets: Indices, ignored: NDArray[np.bool_]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Say which ranked detections are hits, and which count at all.

    The first to claim an object takes it. Later ones are false alarms and get no second choice.
    """
    counted = (targets < 0) | ~ignored[targets]
    first = np.zeros(len(targets), bool)
    first[np.unique(targets, return_index=True)[1]] = True
    return first & (targets >= 0) & counted, counted


def average_precision(hits: NDArray[np.bool_], objects: int, protocol: Protocol) -> float:
    """Return the AP of ranked detections, each a hit or a false alarm."""
    found = hits.cumsum()
    precision = found / np.arange(1, len(hits) + 1)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    if not protocol.eleven_point:
        return float(best_from_here[hits].sum() / objects)
    # As in the devkit, 3 * 0.1 is a little more than 0.3, so a recall of 0.3 falls short of it.
    reached = np.searchsorted(found / objects, np.arange(11) * 0.1)
    return float(np.append(best_from_here, 0)[reached].mean())
