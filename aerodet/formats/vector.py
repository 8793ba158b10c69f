"""GIS labels: polygons or points in any CRS, and the rasters that they belong to."""

import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from aerodet.checksums import open_unchanging
from aerodet.errors import AerodetError
from aerodet.formats import problems
from aerodet.formats.areas import Area
from aerodet.formats.choices import current_options
from aerodet.formats.features import is_vector_file
from aerodet.formats.folders import child, folded, images_beside, read_pairs, split_folders
from aerodet.formats.layers import label_files
from aerodet.formats.mosaics import repeated_images
from aerodet.formats.overlay import lay_over
from aerodet.formats.records import LabelledImage, Split, find_images
from aerodet.formats.sources import ORIENTED, SPLIT_NAMES, Source
from aerodet.scenes.raster import Raster, is_image

BACKGROUND = "background"
"""A GeoPackage's table of the rasters that were checked and have no objects."""

_LABEL_FOLDERS = ("labels", "annotations")


def find(path: Path) -> list[Source]:
    if path.is_file() and is_vector_file(path):
        return [Source(path, ORIENTED, partial(_read_file, path))]
    one_image = path.is_file() and is_image(path)
    folder = path.parent if one_image else path
    if not (files := _vector_files(folder)):
        return []
    images = images_beside(files[0].parent, _LABEL_FOLDERS)
    rasters = {path.stem: path} if one_image else _rasters(images)
    files = label_files(files, rasters)
    if one_image:
        files = [file for file in files if folded(file.stem) == folded(path.stem)] or files
    read = partial(_read_folder, files, rasters, images)
    parts = {} if one_image else split_folders(images)
    if "train" in parts and not any(map(_vector_files, parts.values())):
        return _by_split(read(), files[0].parent)
    return [Source(files[0].parent, ORIENTED, read)]


def _vector_files(folder: Path) -> list[Path]:
    folders = filter(None, (folder, child(folder, *_LABEL_FOLDERS)))
    return [file for part in folders for file in sorted(part.glob("[!.]*")) if is_vector_file(file)]


def _rasters(folder: Path, below: bool = True) -> dict[str, Path]:
    rasters = find_images(folder, below)
    repeated = repeated_images(rasters.values())
    return {name: path for name, path in rasters.items() if path not in repeated}


def _by_split(whole: Split, folder: Path) -> list[Source]:
    """Assign the rasters in train/ and val/ to their splits, where they share one label file."""
    splits: dict[str, list[LabelledImage]] = {}
    for image in whole.images:
        top, _, rest = image.id.partition("/")
        split = SPLIT_NAMES.get(top.lower()) if rest else None
        splits.setdefault(split or "train", []).append(replace(image, id=rest) if split else image)
    return [Source(folder, ORIENTED, partial(Split, part), name) for name, part in splits.items()]


def _read_file(file: Path) -> Split:
    """Read a file over the raster of its name, or else over those beside it or below."""
    folder = images_beside(file.parent, _LABEL_FOLDERS)
    near = find_images(folder, below=False)
    same_name = {name: path for name, path in near.items() if folded(name) == folded(file.stem)}
    return _over_all(file, same_name or _rasters(folder, below=not near or folder != file.parent))


def _read_folder(files: Sequence[Path], rasters: Mapping[str, Path], images: Path) -> Split:
    """Read one file over all the rasters, or several, each over the raster of its name."""
    unmatched = {folded(file.stem) for file in files} - set(map(folded, rasters))
    if len(files) == 1 and unmatched:
        return _over_all(files[0], rasters)
    if unmatched:
        raise AerodetError(
            f"{files[0].parent}: of its {len(files)} vector files, '{min(unmatched)}' is not named "
            "after a raster. Give the path of the right one or its name as --layer, or name each "
            "after its raster."
        )
    named = {file.stem: file for file in files}
    if len(named) < len(files):
        raise AerodetError(f"{files[0].parent}: two vector files share a name. Keep one.")
    split = read_pairs(rasters, named, lambda n, path, file: lay_over(file, {n: path})[0], images)
    return _without_empty(split.images, [i for i in split.images if not i.origin], files[0].parent)


def _over_all(file: Path, rasters: Mapping[str, Path]) -> Split:
    images = lay_over(file, rasters)
    empty = [image for image in images if not len(image.objects)]
    background = _background(file) if empty else set()
    unlabelled = [image for image in empty if image.id not in background]
    return _without_empty(images, unlabelled if len(empty) < len(images) else [], file)


def _background(file: Path) -> set[str]:
    with suppress(sqlite3.Error), closing(open_unchanging(file)) as database:
        # A view could run any query.
        tables = database.execute("SELECT name FROM sqlite_master WHERE rootpage > 0").fetchall()
        if (BACKGROUND,) in tables:
            return {name for (name,) in database.execute(f"SELECT image FROM {BACKGROUND}")}
    return set()


def _without_empty(images: list[LabelledImage], empty: list[LabelledImage], source: Path) -> Split:
    """Leave out rasters without labels, unless the area covers them: they may be unchecked."""
    if empty and (path := current_options().area):
        area = Area(path)
        empty = [image for image in empty if not _is_in(area, image)]
    if empty:
        problems.note(
            f"{source}: {len(empty)} of {len(images)} rasters have no label and are left out, such "
            f"as {empty[0].path.name}. To use them as background, cover them with --area."
        )
    ids = {image.id: image.path for image in empty}
    return Split([image for image in images if image.id not in ids], unlabelled=ids)


def _is_in(area: Area, image: LabelledImage) -> bool:
    with Raster(image.path) as raster:
        return raster.georeference is not None and not area.on(raster).is_empty
