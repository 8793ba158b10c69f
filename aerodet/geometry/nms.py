"""Non-maximum suppression (NMS) of polygons."""

import numpy as np
from numpy.typing import NDArray

from aerodet.geometry.boxes import Floats, Indices, envelopes
from aerodet.geometry.polygons import areas, polygon_iou, touching_pairs

# Up to this many polygons are compared at once, which bounds the number of pairs in a dense
# cluster.
_BLOCK = 1024
# Below this many pairs, computing all their IoUs costs less than another round of pruning.
_FEW_PAIRS = 256
_ROUNDING = 1e-6


def polygon_nms(
    corners: Floats, scores: Floats, threshold: float, groups: NDArray | None = None
) -> Indices:
    """Return the indices that greedy NMS keeps, highest score first.

    A polygon is dropped if its IoU with a kept, higher-scoring one of its group is above
    `threshold`, or if it is not finite. Of two equal scores the earlier one ranks higher.
    """
    finite = np.flatnonzero(np.isfinite(corners).all((1, 2)) & np.isfinite(scores))
    codes = np.zeros(len(scores)) if groups is None else np.unique(groups, return_inverse=True)[1]

    def survivors(rows: Indices) -> Indices:
        if len(rows) <= _BLOCK:
            return rows[_nms_block(corners[rows], codes[rows], threshold)]
        kept, rest = survivors(rows[: len(rows) // 2]), rows[len(rows) // 2 :]
        i, j = touching_pairs(corners[rest], corners[kept], (codes[rest], codes[kept]))
        suppressed = i[polygon_iou(corners[kept[j]], corners[rest[i]]) > threshold]
        return np.concatenate([kept, survivors(np.delete(rest, suppressed))])

    return survivors(finite[np.argsort(-scores[finite], kind="stable")])


def _iou_bounds(corners: Floats, i: Indices, j: Indices) -> Floats:
    """Return upper bounds of the pairs' IoUs, from their areas and their envelopes' overlap."""
    (x0, y0, x1, y1), size = envelopes(corners).T, areas(corners)
    width = np.minimum(x1[i], x1[j]) - np.maximum(x0[i], x0[j])
    height = np.minimum(y1[i], y1[j]) - np.maximum(y0[i], y0[j])
    shared = np.minimum(width * height, np.minimum(size[i], size[j]))
    return shared / np.maximum(size[i] + size[j] - shared, 1e-300)


def _nms_block(ranked: Floats, groups: NDArray, threshold: float) -> NDArray[np.bool_]:
    """Return a mask of the polygons that NMS keeps. They are given highest score first."""
    better, worse = touching_pairs(ranked, ranked, (groups, groups))
    better, worse = better[better < worse], worse[better < worse]
    possible = _iou_bounds(ranked, better, worse) > threshold - _ROUNDING
    better, worse = better[possible], worse[possible]
    kept = np.ones(len(ranked), bool)
    if not len(better):
        return kept
    # A polygon that overlaps no better one is certainly kept. What it suppresses needs no other
    # comparison.
    while len(better) > _FEW_PAIRS:
        safe = ~np.isin(better, worse)
        kept[worse[safe][polygon_iou(ranked[better[safe]], ranked[worse[safe]]) > threshold]] = (
            False
        )
        undecided = ~safe & kept[better] & kept[worse]
        better, worse = better[undecided], worse[undecided]
        if undecided.mean() > 0.8:  # long chains of neighbours would take a round for each link
            break
    close = polygon_iou(ranked[better], ranked[worse]) > threshold
    # The pairs come sorted by `better`, so `kept[winner]` is final when it is read.
    for winner, loser in zip(better[close].tolist(), worse[close].tolist(), strict=True):
        if kept[winner]:
            kept[loser] = False
    return kept
