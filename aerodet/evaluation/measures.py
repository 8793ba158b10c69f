"""The figures of one class, from its detections in order of falling score."""

import numpy as np
from numpy.typing import NDArray

from aerodet.evaluation.protocols import Protocol
from aerodet.geometry.boxes import Floats

OLRP_FIGURES = ("oLRP", "oLRP_localisation", "oLRP_false_positive", "oLRP_false_negative")


def average_precision(hits: NDArray[np.bool_], objects: int, protocol: Protocol) -> float:
    """Return the AP of ranked detections, each a hit or a false alarm."""
    # Precision peaks at hits, so the curve needs no other points.
    places = np.flatnonzero(hits) + 1
    found = np.arange(1, len(places) + 1)
    best_from_here = np.maximum.accumulate((found / places)[::-1])[::-1]
    if not protocol.recall_levels:
        return float(best_from_here.sum() / objects)
    # As in the devkit, 3 * 0.1 is a little more than 0.3, so a recall of 0.3 falls short of it.
    reached = np.searchsorted(found / objects, np.linspace(0, 1, protocol.recall_levels))
    return float(np.append(best_from_here, 0)[reached].mean())


def optimal_lrp(hits: NDArray[np.bool_], iou: Floats, objects: int) -> dict[str, float | None]:
    """Return the lowest LRP error at any score threshold, and its parts, for matches at IoU 0.5."""
    if not hits.any():
        return dict(zip(OLRP_FIGURES, (1.0, None, None, 1.0), strict=True))
    true, false, slack = hits.cumsum(), (~hits).cumsum(), ((1 - iou) * hits).cumsum()
    errors = (slack / 0.5 + false + objects - true) / (false + objects)
    at = np.where(true > 0, errors, np.inf).argmin()
    parts = errors[at], slack[at] / true[at], false[at] / (at + 1), 1 - true[at] / objects
    return dict(zip(OLRP_FIGURES, map(float, parts), strict=True))
