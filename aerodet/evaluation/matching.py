"""Matching detections to labels, by DOTA's rules or by COCO's, over all images at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aerodet.evaluation.protocols import Protocol, SizeBand
from aerodet.geometry.boxes import Floats, Indices, boxes_to_corners, envelopes, upright_corners
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import areas, intersection_areas, touching_pairs

Flags = NDArray[np.bool_]

_BATCH = 8192


class Outcome(NamedTuple):
    """What became of each ranked detection.

    Attributes:
        hit: it is a true positive, matched to a label that counts.
        counted: it is a hit or a false positive, and not one that the protocol ignores.
        target, iou: the label that it was matched to, or -1, and their IoU.
    """

    hit: Flags
    counted: Flags
    target: Indices
    iou: Floats


class Matcher:
    """Computes each IoU once, then matches at any IoU threshold and for any size band.

    Attributes:
        truth, truth_classes: the labels of all images, and each one's index in `classes`.
        detections: sorted by class and then by descending confidence. Ties keep their given order.
        detection_classes: each detection's index in `classes`.
        truth_images, detection_images: the index of the image that each is in.
        rows: for each class, its slice of `detections`.
        rank: each detection's position, from 0, among those of its image and class.
    """

    def __init__(
        self,
        labels: Sequence[Objects],
        detections: Sequence[Objects],
        classes: Sequence[str],
        protocol: Protocol,
        upright: bool,
    ) -> None:
        self.protocol = protocol
        self.truth, self.truth_classes, truth_groups = _pool(labels, classes)
        pooled, detection_classes, groups = _pool(detections, classes)
        order = np.lexsort((-pooled.scores, detection_classes))
        self.detections, groups = pooled[order], groups[order]
        self.detection_classes = detection_classes[order]
        self.truth_images = truth_groups // len(classes)
        self.detection_images = groups // len(classes)
        starts = np.searchsorted(self.detection_classes, np.arange(len(classes) + 1)).tolist()
        self.rows = list(map(slice, starts, starts[1:]))
        self.rank = ranks(groups)
        self._under_cap = self.rank < (protocol.cap or np.inf)
        self._difficult = (self.truth.difficult > 0) & protocol.ignore_difficult
        self._truth_areas, self._detection_areas = (
            _areas(objects, upright) for objects in (self.truth, self.detections)
        )

        a, b = self._outlines(upright)
        entered = np.flatnonzero(self._under_cap)
        i, j = _candidates(a[entered], b, groups[entered], truth_groups)
        i = entered[i]
        intersection = (_envelope_intersections if upright else intersection_areas)(a[i], b[j])
        detection_areas = areas(a)
        if protocol.coco and upright:
            # Width times height as a file gives them can differ in the last bit from the corners'.
            stated = self.detections.stated_areas
            detection_areas = np.where(
                np.isclose(stated, detection_areas, rtol=1e-9), stated, detection_areas
            )
        self._crowd = self._difficult & protocol.coco
        union = np.where(
            self._crowd[j], detection_areas[i], detection_areas[i] + areas(b)[j] - intersection
        )
        iou = intersection / np.maximum(union, 1e-300)
        # Of equal IoUs, COCO takes the last object in the file and DOTA the first.
        order = np.lexsort((-j if protocol.coco else j, -iou, i))
        if not protocol.coco:
            order = order[_firsts(i[order])]
        self._pairs = i[order], j[order], iou[order]

    def wanted(self, band: SizeBand | None = None) -> Flags:
        """Return a mask of the labels that count: those that a detector has to find."""
        return ~self._difficult & self._within(self._truth_areas, band)

    def match(self, threshold: float, band: SizeBand | None = None) -> Outcome:
        """Match at one IoU. Labels and false positives outside `band` do not count."""
        wanted, (i, j, overlaps) = self.wanted(band), self._pairs
        close = overlaps > threshold if self.protocol.strict else overlaps >= threshold
        i, j, overlaps = i[close], j[close], overlaps[close]
        if self.protocol.coco:
            order = np.lexsort((~wanted[j], i))
            chosen = order[_greedy_matches(i[order], j[order], self._crowd)]
        else:
            # The first to claim an object takes it. Later ones get no second choice.
            chosen = np.flatnonzero(_first_claims(i, j, len(wanted)) | ~wanted[j])
        i, j = i[chosen], j[chosen]
        count = len(self.detections)
        hit, target, iou = np.zeros(count, bool), np.full(count, -1), np.zeros(count)
        hit[i], target[i], iou[i] = wanted[j], j, overlaps[chosen]
        false_positive = (target < 0) & self._under_cap & self._within(self._detection_areas, band)
        return Outcome(hit, hit | false_positive, target, iou)

    def _outlines(self, upright: bool) -> tuple[Floats, Floats]:
        """Return the corners of the detections and of the labels as the protocol compares them."""
        detections, truth = self.detections.corners, self.truth.corners
        if upright:
            task2 = self.protocol.dota_server
            truth = np.trunc(truth) if task2 else truth
            return upright_corners(detections, task2), upright_corners(truth, task2)
        return detections, boxes_to_corners(
            self.truth.boxes
        ) if self.protocol.fit_rectangles else truth

    def _within(self, area: Floats, band: SizeBand | None) -> Flags:
        if band is None:
            return np.ones(len(area), bool)
        below = area <= band.high**2 if self.protocol.coco else area < band.high**2
        return (area >= band.low**2) & below


def _pool(images: Sequence[Objects], classes: Sequence[str]) -> tuple[Objects, Indices, Indices]:
    """Join images. Also return each object's class index, and a number for its image and class.

    Classes that are not in `classes` are left out.
    """
    objects = Objects.concatenate(images)
    index = {name: number for number, name in enumerate(classes)}
    codes = np.array([index.get(name, -1) for name in objects.classes.tolist()], np.intp)
    image = np.repeat(np.arange(len(images)), [len(part) for part in images])
    known = codes >= 0
    objects = objects if known.all() else objects[known]
    return objects, codes[known], (image * len(classes) + codes)[known]


def _candidates(
    a: Floats, b: Floats, a_groups: Indices, b_groups: Indices
) -> tuple[Indices, Indices]:
    """Return the touching pairs within groups, a few groups at a time to bound the R-tree."""
    a_order, b_order = np.argsort(a_groups, kind="stable"), np.argsort(b_groups, kind="stable")
    a_sorted, b_sorted = a_groups[a_order], b_groups[b_order]
    cuts = np.unique(a_sorted[_BATCH::_BATCH])
    a_parts = np.split(a_order, np.searchsorted(a_sorted, cuts))
    b_parts = np.split(b_order, np.searchsorted(b_sorted, cuts))
    pairs = []
    for rows, others in zip(a_parts, b_parts, strict=True):
        i, j = touching_pairs(a[rows], b[others], (a_groups[rows], b_groups[others]))
        pairs.append((rows[i], others[j]))
    i, j = np.hstack(pairs)
    return i, j


def _areas(objects: Objects, upright: bool) -> Floats:
    return np.where(
        np.isnan(objects.stated_areas),
        areas(upright_corners(objects.corners) if upright else objects.corners),
        objects.stated_areas,
    )


def _envelope_intersections(a: Floats, b: Floats) -> Floats:
    first, second = envelopes(a), envelopes(b)
    sides = np.minimum(first, second)[:, 2:] - np.maximum(first, second)[:, :2]
    return np.maximum(sides, 0).prod(1)


def _firsts(values: Indices) -> Flags:
    """Return a mask of the sorted, non-negative values that start a run of equal ones."""
    return np.diff(values, prepend=-1) != 0


def ranks(groups: Indices) -> Indices:
    """Count, for each entry, the earlier entries of its group."""
    order = np.argsort(groups, kind="stable")
    positions = np.arange(len(groups))
    earlier = np.empty_like(positions)
    earlier[order] = positions - np.maximum.accumulate(positions * _firsts(groups[order]))
    return earlier


def _first_claims(i: Indices, j: Indices, objects: int) -> Flags:
    """Return a mask of the pairs whose detection i is the best one that claims the object j."""
    best = np.full(objects, np.iinfo(np.intp).max)
    np.minimum.at(best, j, i)
    return best[j] == i


def _greedy_matches(i: Indices, j: Indices, crowd: Flags) -> Indices:
    """Return the pairs that result if each detection in turn takes its first free object.

    The pairs come by detection, in its order of preference. A crowd is never used up. Each round
    settles every detection whose first choice no better detection could still take.
    """
    chosen, left = [np.zeros(0, np.intp)], np.arange(len(i))
    while len(left):
        claimant, claimed = i[left], j[left]
        free = _first_claims(claimant, claimed, len(crowd)) | crowd[claimed]
        settled = left[_firsts(claimant) & free]
        chosen.append(settled)
        taken = np.isin(claimed, j[settled]) & ~crowd[claimed]
        left = left[~taken & ~np.isin(claimant, i[settled])]
    return np.concatenate(chosen)
