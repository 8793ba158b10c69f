"""The one record type for labels and detections."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aerodet.geometry.boxes import Floats, boxes_to_corners, corners_to_boxes
from aerodet.geometry.fronts import front_angles


@dataclass(frozen=True, eq=False)
class Objects:
    """The labels or the detections of one image. Index it as you would an array.

    Attributes:
        corners: (N, 4, 2) pixel coordinates.
        classes: (N,) class names. Names, because tools disagree about the classes' order.
        scores: (N,) confidences; 1 for labels, unless a model made them.
        difficult: (N,) DOTA's flag: 0 ordinary, 1 difficult, 2 cut by a patch.
        stated_areas: (N,) the area that a COCO file gives, often a mask's; NaN if there is none.
        has_front: (N,) whether the first side, from corner 1 to corner 2, is known to be the front.
    """

    corners: Floats
    classes: NDArray[np.str_]
    scores: Floats
    difficult: NDArray[np.uint8]
    stated_areas: Floats
    has_front: NDArray[np.bool_]

    @classmethod
    def from_corners(
        cls,
        corners: ArrayLike,
        classes: ArrayLike,
        scores: ArrayLike = 1.0,
        difficult: ArrayLike = 0,
        stated_areas: ArrayLike = np.nan,
        has_front: ArrayLike = False,
    ) -> "Objects":
        """Build from (N, 4, 2) or (N, 8) corners. The other values are given once or per row."""
        points = np.asarray(corners, np.float64).reshape(-1, 4, 2)

        def column(values: ArrayLike, dtype: type) -> NDArray[Any]:
            return np.broadcast_to(np.asarray(values, dtype), len(points)).copy()

        names, flags = column(classes, str), column(difficult, np.uint8)
        sizes, fronts = column(stated_areas, float), column(has_front, bool)
        return cls(points, names, column(scores, float), flags, sizes, fronts)

    @classmethod
    def from_boxes(
        cls,
        boxes: ArrayLike,
        classes: ArrayLike,
        scores: ArrayLike = 1.0,
        difficult: ArrayLike = 0,
    ) -> "Objects":
        """Build from (N, 5) boxes: cx, cy, w, h, degrees counter-clockwise."""
        return cls.from_corners(boxes_to_corners(boxes), classes, scores, difficult)

    @classmethod
    def empty(cls) -> "Objects":
        return cls.from_corners([], [])

    @classmethod
    def concatenate(cls, parts: Iterable["Objects"]) -> "Objects":
        columns = zip(*(_columns(part) for part in [cls.empty(), *parts]), strict=True)
        return cls(*map(np.concatenate, columns))

    @property
    def boxes(self) -> Floats:
        """The (N, 5) minimum-area rectangles, with w >= h and an angle in [-90, 90)."""
        return corners_to_boxes(self.corners)

    @property
    def headings(self) -> Floats:
        """Each one's direction, in degrees clockwise from the image's top; NaN without a front."""
        return np.where(self.has_front, -front_angles(self.corners).round(9) % 360, np.nan)

    def with_fronts(self) -> "Objects":
        """Declare every first side to be a front."""
        return replace(self, has_front=np.ones(len(self), bool))

    def with_corners(self, corners: Floats) -> "Objects":
        return replace(self, corners=corners)

    @property
    def model_made(self) -> NDArray[np.bool_]:
        """Which of them a model drew. A person's label has a confidence of 1."""
        return self.scores < 1

    def confident(self, thresholds: Mapping[str, float]) -> "Objects":
        """Return those whose confidence reaches their class's threshold."""
        names, which = np.unique(self.classes, return_inverse=True)
        return self[self.scores >= np.array([thresholds[name] for name in names.tolist()])[which]]

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, rows: Any) -> "Objects":
        rows = [rows] if isinstance(rows, int | np.integer) else rows
        return Objects(*(column[rows] for column in _columns(self)))


# A subclass may have other fields besides.
_columns = attrgetter(*(column.name for column in fields(Objects)))
