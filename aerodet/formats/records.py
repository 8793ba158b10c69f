"""What every label reader returns, and the checks that they all share."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aerodet.errors import AerodetError
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import areas, untangle
from aerodet.scenes.raster import is_image

logger = logging.getLogger(__name__)

_MIN_AREA = 1e-6


@dataclass(frozen=True)
class LabelledImage:
    """One image and its labels. `id` is unique in its split and names it in detection files."""

    id: str
    path: Path
    objects: Objects


@dataclass(frozen=True)
class Split:
    """The images of one split, with the class names in the order that a model would learn."""

    images: list[LabelledImage]
    classes: tuple[str, ...]

    @property
    def labels(self) -> dict[str, Objects]:
        return {image.id: image.objects for image in self.images}


def find_images(folder: Path) -> dict[str, Path]:
    """Return the images in and below `folder` by id: the relative path without its suffix."""
    return _by_id(sorted(filter(is_image, folder.rglob("*"))), folder)


def collect_images(inputs: Sequence[Path]) -> dict[str, Path]:
    """Return the given images and those in the given folders, by id.

    If two would share an id, every id becomes the path from the folder that they all are in.
    """
    found: dict[Path, str] = {}
    for path in inputs:
        if not path.exists():
            raise AerodetError(f"{path}: no such file or folder.")
        images = find_images(path) if path.is_dir() else {path.stem: path}
        if not images:
            raise AerodetError(f"{path}: no images found.")
        found |= {Path(os.path.normpath(file.absolute())): name for name, file in images.items()}
    if len(set(found.values())) == len(found):
        return {name: file for file, name in found.items()}
    return _by_id(found, Path(os.path.commonpath(list(found))))


def _by_id(paths: Iterable[Path], folder: Path) -> dict[str, Path]:
    images: dict[str, Path] = {}
    for path in paths:
        name = path.relative_to(folder).with_suffix("").as_posix()
        if name in images:
            raise AerodetError(
                f"{images[name]} and {path} would share the id '{name}'. Rename one."
            )
        images[name] = path
    return images


def checked(
    objects: Objects, places: Sequence[str], classes: Sequence[str] | None = None
) -> Objects:
    """Refuse unknown classes, reorder crossed corners and drop objects without area.

    `places` says where each object was written, such as `labels/a.txt:3`.
    """
    for row in np.flatnonzero(~np.isfinite(objects.corners).all((1, 2))):
        raise AerodetError(f"{places[row]}: a coordinate is not a finite number.")
    if classes is not None:
        for row in np.flatnonzero(~np.isin(objects.classes, list(classes))):
            raise AerodetError(
                f"{places[row]}: unknown class '{objects.classes[row]}'. "
                f"The known classes are: {', '.join(classes)}."
            )
    corners, crossed = untangle(objects.corners)
    flat = areas(corners) < _MIN_AREA
    for row in np.flatnonzero(crossed & ~flat):
        logger.warning("%s: the sides cross, so the corners were put in order.", places[row])
    for row in np.flatnonzero(flat):
        logger.warning("%s: the box has no area and is left out.", places[row])
    return objects.with_corners(corners)[~flat]
