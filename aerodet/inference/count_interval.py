"""The range in which the true number of objects probably lies."""

import math
from collections.abc import Mapping

from aerodet.geometry.objects import Objects
from aerodet.inference.settings import Settings


class CountInterval:
    """Counts detections at a model's thresholds, and at both ends of their range.

    On imagery like the held-out data, those ends give about the held-out error. On other imagery
    more detections lie near the thresholds, and the interval widens.
    """

    def __init__(self, settings: Settings, thresholds: Mapping[str, float]) -> None:
        self._error, (lowest, highest) = settings.count_error, settings.threshold_range
        self.thresholds = [
            {name: factor * value for name, value in thresholds.items()}
            for factor in (lowest, 1, highest)
        ]
        self._counts = [0, 0, 0]

    def add(self, detections: Objects) -> None:
        """Count detections, which must include all that reach the lowest thresholds."""
        for number, thresholds in enumerate(self.thresholds):
            self._counts[number] += len(detections.confident(thresholds))

    def ends(self) -> tuple[float, float]:
        (most, detected, fewest), (low, high) = self._counts, self._error
        lower = math.floor(detected / (1 + high)) if high > -1 else 0
        upper = math.ceil(detected / (1 + low)) if low > -1 else math.inf
        return min(lower, fewest), max(upper, most)
