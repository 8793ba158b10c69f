"""Non-maximum suppression of polygons."""

import numpy as np
from numpy.typing import NDArray

from aerodet.geometry.boxes import Floats, Indices
from aerodet.geometry.polygons import polygon_iou, touching_pairs


def polygon_nms(
    corners: Floats, scores: Floats, threshold: float, groups: NDArray | None = None
) -> Indices:
    """Return the indices that greedy suppression keeps, best score first.

    A polygon is dropped if its IoU with a better, kept one of its group is above `threshold`, or
    if it is not finite. Of two equal scores the earlier one is the better.
    """
    finite = np.flatnonzero(np.isfinite(corners).all((1, 2)) & np.isfinite(scores))
    order = finite[np.argsort(-scores[finite], kind="stable")]
    ranked = corners[order]
    better, worse = touching_pairs(ranked, ranked)
    rivals = better < worse
    if groups is not None:
        codes = np.unique(groups[order], return_inverse=True)[1]
        rivals &= codes[better] == codes[worse]
    better, worse = better[rivals], worse[rivals]
    close = polygon_iou(ranked[better], ranked[worse]) > threshold

    kept = [True] * len(order)
    # The pairs come sorted by `better`, so its own fate is settled before it suppresses.
    for winner, loser in zip(better[close].tolist(), worse[close].tolist(), strict=True):
        if kept[winner]:
            kept[loser] = False
    return order[np.array(kept, bool)]
