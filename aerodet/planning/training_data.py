"""From a path to what is trained on and what is validated on."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely

from aerodet.data import provenance
from aerodet.data.holdout import fingerprint, hold_out
from aerodet.errors import AerodetError
from aerodet.formats.areas import Area
from aerodet.formats.features import is_vector_file
from aerodet.formats.records import LabelledImage, Split
from aerodet.planning.coverage import around_labels
from aerodet.planning.validation import (
    MIN_LABELS,
    is_large,
    set_aside,
    used_labels,
    without_val_areas,
)
from aerodet.scenes.raster import Raster

logger = logging.getLogger(__name__)

# Labels within a square of this many object lengths are in one spot.
_ONE_SPOT = 3
# Labelling tools go image by image, so only a few large scenes may be labelled in part.
_FEW_IMAGES, _LARGE_SIDE = 3, 1000

Background = Mapping[str, Mapping[str, str]]
"""Areas without objects, for `train` and `val`: by image id, as WKT in the image's pixels."""


@dataclass(frozen=True)
class TrainingData:
    """The two splits, whose images may be limited to areas.

    Attributes:
        presumed: the images whose labelled area is a guess, with all of that area.
        held_out_from: the value of TEST.HELD_OUT_FROM.
        recorded: whether the provenance must say what was held out, as names alone do not.
        whole_val: the user's val split, of which `val` is only the presumed part.
        earlier: the provenance of the weights that training starts from.
    """

    train: Split
    val: Split | None
    presumed: tuple[LabelledImage, ...] = ()
    held_out_from: str = ""
    recorded: bool = False
    whole_val: Split | None = None
    earlier: str = ""

    @property
    def provenance(self) -> str:
        return provenance.describe(self.train, self.val if self.recorded else None, self.earlier)

    def with_background(self, background: Background) -> "TrainingData":
        """Return the data with the areas that were found empty, if there are any."""
        if not background:
            return self
        sources = {image.id: image for image in self.presumed}

        def widened(split: Split, areas: Mapping[str, str]) -> Split:
            images = {image.id: image for image in split.images}
            for name, text in areas.items():
                existing = [images[name].area] if name in images else []
                area = shapely.union_all([*existing, shapely.from_wkt(text)])
                images[name] = replace(sources[name], area=area)
            return replace(split, images=list(images.values()))

        train, val = widened(self.train, background["train"]), self.whole_val or self.val
        return replace(self, train=train, val=val and widened(val, background["val"]))

    def obstacle(self) -> str | None:
        """Say why the labels cannot give a model with a score, if they cannot."""
        images = [*self.train.images, *(self.val.images if self.val else [])]
        if (count := len(used_labels(images))) < MIN_LABELS:
            return (
                f"Too few labels: {count}. Training and scoring need at least {MIN_LABELS}, and "
                "about 100 give a useful model."
            )
        labelled = {image.path: image.objects for image in images if len(image.objects)}
        if len(labelled) == 1:
            boxes = used_labels(images).boxes
            if np.ptp(boxes[:, :2], axis=0).max() < _ONE_SPOT * np.median(boxes[:, 2]):
                return (
                    f"All {count} labels are in one spot, so none can be held out for a fair "
                    "score. Label objects in other parts of the imagery too."
                )
        return None


def prepare(
    train: Split,
    val: Split | None,
    area: Path | None = None,
    *,
    planned: bool = True,
    earlier: str = "",
) -> TrainingData:
    """Limit the splits to where their labels are complete, and hold some out if `val` is None.

    Unless the run is `planned`, only GIS labels are taken to be incomplete.
    """
    whole, whole_val, presumed = train, None, tuple[LabelledImage, ...]()
    georeferenced = any(map(_is_georeferenced, train.images[:_FEW_IMAGES]))
    if area:
        train = _within(train, marked := Area(area))
        # An area without any of the val split's labels says nothing about that split.
        if val and len(used_labels((part := _within(val, marked, required=False)).images)):
            val = part
    if val and georeferenced:
        train = without_val_areas(train, val)
    if not area and _may_be_partly_labelled(train, planned):
        images = list(map(around_labels, train.images))
        presumed = tuple(
            new for new, old in zip(images, train.images, strict=True) if new is not old
        )
        train = replace(train, images=images)
    if presumed:
        logger.info(
            "You gave no --area, so training starts with the area around the labels. The rest is "
            "added as background only if the model finds it empty."
        )
        if val:
            whole_val, val = val, replace(val, images=list(map(around_labels, val.images)))
    if val:
        return TrainingData(train, val, presumed, whole_val=whole_val, earlier=earlier)
    if not georeferenced and is_large(train):
        return replace(as_whole_scenes(train, None), earlier=earlier)
    train, val = set_aside(train, earlier)
    digest = provenance.labels_digest(whole.images) if val else ""
    return TrainingData(train, val, presumed, digest, recorded=True, earlier=earlier)


def as_whole_scenes(train: Split, val: Split | None) -> TrainingData:
    """Use every image whole, and hold out scenes by their names if `val` is None."""
    train, val = (train, val) if val else hold_out(train)
    return TrainingData(train, val, (), fingerprint(train.images + val.images) if val else "")


def _within(split: Split, area: Area, required: bool = True) -> Split:
    images = []
    for image in split.images:
        with Raster(image.path) as raster:
            if (part := area.on(raster)).area >= 1:
                images.append(replace(image, area=part))
    inside, total = len(used_labels(images)), sum(len(image.objects) for image in split.images)
    if required and not images:
        raise AerodetError(
            f"{area.path}: the area lies outside the imagery, such as {split.images[0].path}. "
            "Check its coordinate system."
        )
    if required and not inside:
        raise AerodetError(f"{area.path}: none of the {total} labels lies in the area.")
    if 0 < inside < total:
        logger.warning(
            "%d of %d labels lie outside the area and are not used.", total - inside, total
        )
    return replace(split, images=images)


def _is_georeferenced(image: LabelledImage) -> bool:
    with Raster(image.path) as raster:
        return raster.georeference is not None


def _may_be_partly_labelled(split: Split, planned: bool) -> bool:
    if any(image.origin and is_vector_file(image.origin) for image in split.images[:_FEW_IMAGES]):
        return True
    if not planned or len(split.images) > _FEW_IMAGES:
        return False
    sides = []
    for image in split.images:
        with Raster(image.path) as raster:
            sides += [raster.width, raster.height]
    return max(sides) >= _LARGE_SIDE
