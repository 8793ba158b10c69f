"""Fronts in label files and maps: where they are given, and whether they can be learnt."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from aerodet.errors import AerodetError
from aerodet.formats import problems
from aerodet.formats.outlines import are_upright
from aerodet.formats.records import Split
from aerodet.geometry.boxes import Floats
from aerodet.geometry.fronts import angle_between, front_boxes, starting_at
from aerodet.geometry.objects import Objects
from aerodet.scenes.georeference import Georeference

# A box starts sideways if its first side is this many times as long as the next. If more than this
# fraction of a class does, the order of the corners looks random.
_LONG, _MOST_SIDEWAYS = 2, 0.2
# A predicted heading this many degrees from every side's is from before its box was rotated.
_OUTDATED = 15
_OR_WITHOUT = "Or train without headings: leave out --heading, or set MODEL.HEADING False."


class HeadingAttribute:
    """Applies a GIS file's attribute `heading`, which overrides the order of the corners.

    A GIS shows the attribute and lets people edit it, whereas it may reorder a polygon's vertices
    by itself. But rotating a box, or a copy of one, does not update the attribute. A heading that
    fits no side of a model's box is therefore ignored, unless it is a whole number, as typed ones
    are.
    """

    def __init__(self, file: Path) -> None:
        self.file, self._given, self._reordered, self._largest = file, 0, 0, 0.0

    def apply(self, objects: Objects, headings: Floats, georeference: Georeference) -> Objects:
        """Start each box at the side that faces nearest to its heading, unless that is NaN."""
        gaps = angle_between(georeference.side_headings(objects.corners), headings[:, None])
        predicted = objects.model_made & (headings % 1 > 0)
        given = np.isfinite(gaps).all(1) & ~(predicted & (gaps.min(1) > _OUTDATED))
        sides = np.where(given, gaps.argmin(1), 0)
        self._given += int(given.sum())
        self._reordered += int(np.count_nonzero(sides))
        self._largest = np.nanmax(headings % 360, initial=self._largest)
        corners = starting_at(objects.corners, sides)
        return replace(objects, corners=corners, has_front=objects.has_front | given)

    def check(self) -> None:
        """After the last `apply`, refuse headings that give only an axis, and log reorderings."""
        if self._largest < 180 and self._reordered > self._given / 2:
            raise AerodetError(
                f"{self.file}: its headings are all under 180, as from a model that was trained "
                "without --heading, so they give no front. Add 180 where an object faces the other "
                "way, or clear the attribute to use each polygon's first side."
            )
        if self._reordered:
            problems.note(
                f"{self.file}: for {self._reordered} of {self._given} boxes the attribute "
                "'heading' names another front than the first side. The attribute is used."
            )


def refuse_upright(corners: Sequence[Floats], source: object) -> None:
    """Refuse labels, given as (N, 4, 2) corners in parts, that are all horizontal boxes."""
    if all(are_upright(part).all() for part in corners):
        raise AerodetError(
            f"{source}: the labels are horizontal boxes or points, which have no front. Headings "
            f"need oriented boxes whose first side is the front. {_OR_WITHOUT}"
        )


def check_fronts(split: Split, source: object) -> None:
    """Refuse labels without a front, and warn where the first side does not look like one.

    The labels must have been read with the option `heading`.
    """
    refuse_upright([image.objects.corners for image in split.images], source)
    objects = Objects.concatenate(image.objects for image in split.images)
    locations = [location for image in split.images for location in image.locations]
    if missing := np.count_nonzero(~objects.has_front):
        raise AerodetError(
            f"{locations[objects.has_front.argmin()]}: the label has no front, as it is not four "
            f"corners in order ({missing} of {len(objects)} labels are not). Draw it as a box, "
            f"front side first, or in a GIS give it a 'heading'. {_OR_WITHOUT}"
        )
    width, length = front_boxes(objects.corners)[:, 2:4].T
    for name in np.unique(objects.classes).tolist():
        in_class = objects.classes == name
        sideways = in_class & (width > _LONG * length)
        if sideways.sum() > _MOST_SIDEWAYS * in_class.sum():
            problems.warning(
                f"{locations[sideways.argmax()]}: the first side is a long one, as in "
                f"{sideways.sum()} of {in_class.sum()} labels of '{name}'. It is learnt as the "
                "front. Check that with `aerodet visualize --labels ... --heading`."
            )
