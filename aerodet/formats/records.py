"""What every label reader returns, and the checks that they all share."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from aerodet.errors import AerodetError
from aerodet.formats import limits, problems
from aerodet.formats.choices import current_options
from aerodet.formats.class_names import KnownClasses, tidy
from aerodet.formats.mosaics import repeated_images
from aerodet.formats.outlines import Outlines, fit, is_quadrilateral
from aerodet.geometry.boxes import Floats
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import areas, untangle
from aerodet.scenes.raster import is_image
from aerodet.scenes.remote import is_url, public_url

_MIN_AREA = 1e-6


@dataclass(frozen=True)
class LabelledImage:
    """One image and its labels.

    Attributes:
        id: unique in its split; it names the image in detection files.
        origin: the file that labels the image, if any does.
        locations: where each object was written, such as `labels/a.txt:3`.
        stated_size: the image's width and height according to its labels.
        area: where its labels are complete, in pixels; None for the whole image.
        outlines: the shapes behind its boxes, until `with_classes` has picked out the round ones.
    """

    id: str
    path: Path
    objects: Objects
    origin: Path | None = None
    locations: Sequence[str] = ()
    stated_size: tuple[float, float] | None = None
    area: shapely.Geometry | None = None
    outlines: Outlines | None = None


@dataclass(frozen=True)
class Split:
    """The images of one split, with the class names in the order that a model would learn.

    `image_ids` and `class_ids` give the ids in a COCO file, by our image id and class name.
    `unlabelled` has, by id, the rasters that were left out because no label lies on them.
    """

    images: list[LabelledImage]
    classes: tuple[str, ...] = ()
    image_ids: Mapping[str, int | str] = field(default_factory=dict)
    class_ids: Mapping[str, int | str] = field(default_factory=dict)
    unlabelled: Mapping[str, Path] = field(default_factory=dict)

    @property
    def labels(self) -> dict[str, Objects]:
        return {image.id: image.objects for image in self.images}


class Row(NamedTuple):
    """One object as it was read: where it is written, its corners and its class.

    The corners are x1 y1 x2 y2 ..., of a box or of any outline. A score below 1 says that a model
    made it.
    """

    location: str
    corners: Sequence[float]
    name: str
    difficult: int = 0
    stated_area: float = np.nan
    score: float = 1.0


def labelled(
    name: str,
    path: Path,
    origin: Path,
    rows: Sequence[Row],
    stated_size: tuple[float, float] | None = None,
    squaring: Floats | None = None,
) -> LabelledImage:
    """Build an image's record from its rows, with tidy class names and `checked` boxes."""
    limits.check(origin, len(rows), limits.OBJECTS, "objects in one image")
    names = _spellings(((row.location, row.name) for row in rows), tidy)
    if not names:
        return LabelledImage(name, path, Objects.empty(), origin, (), stated_size)
    locations, shapes, written, difficult, stated_areas, scores = zip(
        *(row for row in rows if row.name in names), strict=True
    )
    classes = [names[name] for name in written]
    corners, outlines = fit(shapes, squaring)
    fronts = current_options().heading and list(map(is_quadrilateral, shapes))
    objects = Objects.from_corners(corners, classes, scores, difficult, stated_areas, fronts)
    objects, kept = _with_area(objects, locations)
    locations, outlines = tuple(compress(locations, kept)), outlines and outlines.take(kept)
    return LabelledImage(name, path, objects, origin, locations, stated_size, outlines=outlines)


def visible_files(folder: Path, suffix: str = "") -> Iterator[Path]:
    """Yield the files in and below `folder`, through links too, except for hidden ones.

    With a lower-case `suffix`, yield only those that have it.
    """
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        above = {path.resolve() for path in (here, *here.parents)} if folders else set()
        folders[:] = sorted(
            name for name in folders if name[0] != "." and (here / name).resolve() not in above
        )
        names = [name for name in names if name.lower().endswith(suffix)] if suffix else names
        yield from (here / name for name in sorted(names) if name[0] != ".")


def find_images(folder: Path, below: bool = True) -> dict[str, Path]:
    """Return the images in and below `folder` by id: the relative path without its suffix."""
    files = visible_files(folder) if below else sorted(folder.glob("*"))
    return by_id(filter(is_image, files), folder)


def collect_images[Input: Path | str](inputs: Sequence[Input]) -> dict[str, Path | Input]:
    """Return the given images and URLs, and the images in the given folders, by id.

    A URL's id is its file's name or, if that is taken, its host and path.
    """
    images: dict[str, Path | Input] = {}
    images |= _collect_files([Path(source) for source in inputs if not is_url(source)])
    urls = {url: public_url(str(url)).partition("://")[2] for url in inputs if is_url(url)}
    stems = Counter([*images, *(PurePosixPath(path).stem for path in urls.values())])
    for url, path in urls.items():
        stem = PurePosixPath(path).stem
        name = (
            stem
            if stems[stem] == 1
            else path.removesuffix(PurePosixPath(path).suffix).replace(":", "_")
        )
        if images.setdefault(name, url) != url:
            raise AerodetError(f"Two inputs would share the id '{name}'. Predict them separately.")
    return images


def _collect_files(inputs: Sequence[Path]) -> dict[str, Path]:
    """Return the given images and those in the given folders, by id.

    If two would share an id, every id becomes the path from the folder that they all are in.
    """
    ids: dict[Path, str] = {}
    for path in inputs:
        if not path.exists():
            raise AerodetError(f"{path}: no such file or folder.")
        images = find_images(path) if path.is_dir() else {path.stem: path}
        if not images:
            raise AerodetError(f"{path}: no images found.")
        ids |= {Path(os.path.normpath(file.absolute())): name for name, file in images.items()}
    repeated = repeated_images(ids)
    ids = {path: name for path, name in ids.items() if path not in repeated}
    if len(set(ids.values())) == len(ids):
        return {name: file for file, name in ids.items()}
    return by_id(ids, Path(os.path.commonpath(list(ids))))


def by_id(paths: Iterable[Path], folder: Path) -> dict[str, Path]:
    """Return files below `folder` by their relative paths without suffix."""
    files: dict[str, Path] = {}
    depth = len(folder.parts)
    for path in paths:
        name = "/".join((*path.parts[depth:-1], path.stem))
        if files.setdefault(name, path) != path:
            problems.error(f"{files[name]} and {path} would share the id '{name}'. Rename one.")
    return files


def checked(objects: Objects, locations: Sequence[str]) -> Objects:
    """Refuse corners that are not finite, reorder crossed ones and drop objects without area.

    `locations` says where each object was written, such as `labels/a.txt:3`.
    """
    return _with_area(objects, locations)[0]


def renamed(
    objects: Objects, locations: Sequence[str], classes: Sequence[str] | KnownClasses
) -> tuple[Objects, Sequence[str]]:
    """Spell the objects' classes as in `classes`. Any other class is an error."""
    known = classes if isinstance(classes, KnownClasses) else KnownClasses(classes)
    written = objects.classes.tolist()
    if set(written) <= known.names:
        return objects, locations
    spelling = _spellings(zip(locations, written, strict=True), known.spelling)
    kept = np.array([name in spelling for name in written])
    names = np.array([spelling[name] for name in compress(written, kept)], str)
    return replace(objects[kept], classes=names), tuple(compress(locations, kept))


def _spellings(written: Iterable[tuple[str, str]], spell: Callable[[str], str]) -> dict[str, str]:
    """Return `spell` of each name. One that it refuses is reported at each of its locations."""
    spelling: dict[str, str] = {}
    for location, name in written:
        if name not in spelling:
            with problems.skippable(location):
                spelling[name] = spell(name)
    return spelling


def _with_area(objects: Objects, locations: Sequence[str]) -> tuple[Objects, NDArray[np.bool_]]:
    if not (finite := np.isfinite(objects.corners).all((1, 2))).all():
        raise AerodetError(
            f"{locations[int(finite.argmin())]}: a coordinate is not a finite number."
        )
    corners, crossed = untangle(objects.corners)
    flat = areas(corners) < _MIN_AREA
    for row in np.flatnonzero(crossed | flat).tolist():
        problems.warning(
            f"{locations[row]}: the box has no area and is left out."
            if flat[row]
            else f"{locations[row]}: the sides cross, so the corners were put in order."
        )
    return replace(objects, corners=corners, has_front=objects.has_front & ~crossed)[~flat], ~flat
