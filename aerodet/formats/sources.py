"""Labels that have been found but not yet read, and what happens to all of them once read."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from aerodet.errors import AerodetError
from aerodet.formats import limits, outlines, problems
from aerodet.formats.class_names import KnownClasses, distinct_names, name_key
from aerodet.formats.exif import with_exif_orientation
from aerodet.formats.records import LabelledImage, Split, renamed
from aerodet.geometry.boxes import envelopes_to_corners
from aerodet.scenes.raster import Raster

ORIENTED, HORIZONTAL = "oriented", "horizontal"
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}
_SIDES_SWAPPED = (
    " The sides are swapped, so the labelling tool may have ignored its EXIF orientation."
)


@dataclass(frozen=True)
class Source:
    """The labels of one split.

    Attributes:
        path: the file or folder that holds them.
        kind: `oriented` or `horizontal`.
        parse: reads them. It names classes as the files do, fills `Split.classes` only if the
            files list their classes, and gives a missing image the path where it should be.
        split: `train`, `val`, `trainval` or `test`; `all` if the files do not say.
    """

    path: Path
    kind: str
    parse: Callable[[], Split]
    split: str = "all"

    def read(self, classes: Sequence[str] | None = None) -> Split:
        """Read the labels, and make sure that they belong to the images."""
        split = with_images(self.read_labels(classes), self.path)
        return replace(split, images=[image for image in split.images if _has_stated_size(image)])

    def read_labels(self, classes: Sequence[str] | None = None) -> Split:
        """Read the labels, whether or not their images are present."""
        split = with_classes(self.parse(), classes)
        return replace(split, images=list(map(with_exif_orientation, split.images)))


def with_classes(split: Split, classes: Sequence[str] | None = None) -> Split:
    """Give a split `classes`; by default those that its files list, or else those that they use."""
    if classes is None:
        classes = split.classes or _used_classes(split)
    known, images = KnownClasses(classes), []
    for image in _horizontal_if_round(split.images):
        objects, locations = renamed(image.objects, image.locations, known)
        images.append(replace(image, objects=objects, locations=locations))
    class_ids = {}
    for name, number in split.class_ids.items():
        with suppress(AerodetError):  # a listed class without objects need not be known
            class_ids[known.spelling(name)] = number
    return replace(split, images=images, classes=tuple(classes), class_ids=class_ids)


def _horizontal_if_round(images: list[LabelledImage]) -> list[LabelledImage]:
    """Give round outlines horizontal boxes, since their minimum-area rectangle has any angle."""
    if not any(image.outlines for image in images):
        return images
    parts = [image.outlines or outlines.of_boxes(image.objects.corners) for image in images]
    shapes = outlines.Outlines(*map(np.concatenate, zip(*parts, strict=True)))
    names = [name_key(name) for image in images for name in image.objects.classes.tolist()]
    ends = np.cumsum([len(image.objects) for image in images])
    flags, result = np.split(outlines.are_round(shapes, np.array(names, str)), ends[:-1]), []
    for image, part, is_round in zip(images, parts, flags, strict=True):
        corners, is_round = image.objects.corners.copy(), is_round & ~image.objects.has_front
        corners[is_round] = envelopes_to_corners(part.bounds[is_round])
        result.append(replace(image, objects=image.objects.with_corners(corners), outlines=None))
    return result


def _used_classes(split: Split) -> tuple[str, ...]:
    counts: Counter[str] = Counter()
    for image in split.images:
        counts.update(image.objects.classes.tolist())
        limits.check(image.origin, len(counts), limits.CLASSES, "classes in one split")
    return distinct_names(counts)


def with_images(split: Split, location: Path) -> Split:
    """Refuse labels whose image is missing, and point out images that have no labels."""
    images = []
    for image in split.images:
        if image.path.is_file():
            images.append(image)
        else:
            problems.error(
                f"{image.origin or location}: the image '{image.path.name}' is missing from "
                f"{image.path.parent}."
            )
    if not split.images:
        problems.error(f"{location}: no images found.")
    without_file = [image for image in images if image.origin is None]
    if 0 < len(without_file) < len(images):
        problems.warning(
            f"{location}: {len(without_file)} of {len(images)} images have no label file, "
            f"such as {without_file[0].path.name}."
        )
    return replace(split, images=images)


def without_unlabelled(split: Split) -> Split:
    """Leave out the images without a label file if they are the majority, for training.

    A few such images are background by convention. Many mean that labelling is unfinished.
    """
    without_file = {image.id: image.path for image in split.images if image.origin is None}
    if not len(split.images) / 2 < len(without_file) < len(split.images):
        return split
    problems.note(
        f"{len(without_file)} of {len(split.images)} images have no label file, so they are "
        "treated as unlabelled and not trained on. An empty label file marks an image as "
        "background."
    )
    images = [image for image in split.images if image.id not in without_file]
    return replace(split, images=images, unlabelled={**split.unlabelled, **without_file})


def _has_stated_size(image: LabelledImage) -> bool:
    """Whether an image can be the one that was labelled, judging by the size its labels state."""
    if not image.stated_size or not len(image.objects):
        return True
    width, height = image.stated_size
    with problems.skippable(), Raster(image.path) as raster:
        if max(abs(raster.width - width), abs(raster.height - height)) > 1:
            raise AerodetError(
                f"{image.origin}: labels for a {width:g}x{height:g} image, but {image.path} "
                f"is {raster.width}x{raster.height}. Use the image that was labelled, or correct "
                "the size."
                + (_SIDES_SWAPPED if (raster.height, raster.width) == (width, height) else "")
            )
        return True
    return False
