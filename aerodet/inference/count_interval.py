"""The range in which the true number of objects probably lies."""

import math
from collections.abc import Mapping

from aerodet.geometry.objects import Objects
from aerodet.inference.settings import Settings


class CountInterval:
    """Counts detections at both ends of the range of a model's thresholds.

    On imagery like the held-out data, those ends give about the held-out error. On other imagery
    more detections lie near the thresholds, and the interval widens.
    """

    def __init__(self, settings: Settings, thresholds: Mapping[str, float]) -> None:
        self._error = settings.count_error
        self.lowest, self._highest = (
            {name: factor * value for name, value in thresholds.items()}
            for factor in settings.threshold_range
        )
        self.clear()

    def clear(self) -> None:
        self._most = self._fewest = 0

    def add(self, detections: Objects) -> None:
        """Count detections, which must include all that reach the `lowest` thresholds."""
        self._most += len(detections.confident(self.lowest))
        self._fewest += len(detections.confident(self._highest))

    def around(self, detected: int) -> tuple[float, float]:
        """Return the interval, given the count at the thresholds themselves."""
        low, high = self._error
        lower = math.floor(detected / (1 + high)) if high > -1 else 0
        upper = math.ceil(detected / (1 + low)) if low > -1 else math.inf
        return min(lower, self._fewest), max(upper, self._most)
