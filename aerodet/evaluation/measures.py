"""The metrics of one class, from its detections in order of descending confidence."""

import numpy as np
from numpy.typing import NDArray

from aerodet.evaluation.protocols import Protocol
from aerodet.geometry.boxes import Floats

OLRP_FIGURES = ("oLRP", "oLRP_localisation", "oLRP_false_positive", "oLRP_false_negative")


def average_precision(hits: NDArray[np.bool_], objects: int, protocol: Protocol) -> float:
    """Return the AP of ranked detections, each a hit or a false positive."""
    # Precision peaks at hits, so the curve needs no other points.
    ranks = np.flatnonzero(hits) + 1
    true_positives = np.arange(1, len(ranks) + 1)
    best_from_here = np.maximum.accumulate((true_positives / ranks)[::-1])[::-1]
    if not protocol.recall_levels:
        return float(best_from_here.sum() / objects)
    # As in the devkit, 3 * 0.1 is a little more than 0.3, so a recall of 0.3 falls short of it.
    reached = np.searchsorted(true_positives / objects, np.linspace(0, 1, protocol.recall_levels))
    return float(np.append(best_from_here, 0)[reached].mean())


def optimal_lrp(hits: NDArray[np.bool_], iou: Floats, objects: int) -> dict[str, float | None]:
    """Return the lowest LRP error at any threshold, and its parts, for matches at IoU 0.5."""
    if not hits.any():
        return dict(zip(OLRP_FIGURES, (1.0, None, None, 1.0), strict=True))
    true, false, localisation = hits.cumsum(), (~hits).cumsum(), ((1 - iou) * hits).cumsum()
    errors = (localisation / 0.5 + false + objects - true) / (false + objects)
    at = np.where(true > 0, errors, np.inf).argmin()
    parts = errors[at], localisation[at] / true[at], false[at] / (at + 1), 1 - true[at] / objects
    return dict(zip(OLRP_FIGURES, map(float, parts), strict=True))
