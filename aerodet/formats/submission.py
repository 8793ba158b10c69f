"""A submission to DOTA's server: a zip with one results file per class at its root."""

import logging
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from aerodet.errors import AerodetError
from aerodet.formats import task1
from aerodet.formats.class_names import DOTA_V1_CLASSES, DOTA_V2_CLASSES, DOTA_V15_CLASSES, name_key
from aerodet.formats.detection_set import Detections
from aerodet.formats.patches import PATCH_NAME
from aerodet.geometry.objects import Objects
from aerodet.outputs import writing

logger = logging.getLogger(__name__)

# The server fails on an empty file. This box, with the lowest score and outside every image,
# matches nothing, so its class still gets an AP of 0.
_FILLER = Objects.from_corners([-9, -9, -8, -9, -8, -8, -9, -8], "", 0.0)
# What `zipfile` raises for a damaged archive.
_DAMAGE = (zipfile.BadZipFile, zlib.error, RuntimeError, ValueError, EOFError, OSError, UserWarning)


def check_ids(path: Path, ids: Iterable[str]) -> None:
    """Refuse image ids that the server cannot parse or cannot know."""
    for image in ids:
        if re.search(r"[\s/]", image):
            raise AerodetError(
                f"{path}: a submission cannot hold the image id '{image}', with its space or "
                "folder. Rename the image, or write a folder or a .json file."
            )
        if PATCH_NAME.fullmatch(image):
            raise AerodetError(
                f"{path}: '{image}' is named like a patch, and the server scores whole scenes. "
                "Write a folder, then make the zip with `aerodet merge`."
            )


def write_submission(
    path: Path,
    detections: Iterable[tuple[str, Objects]],
    classes: Sequence[str],
    upright: bool,
    *,
    overwrite: bool = False,
) -> int:
    """Check the detections, write the zip and return their number.

    DOTA's classes get the server's spelling, and a file for every class of the first version of
    DOTA that has them all.
    """
    with writing(path, overwrite=overwrite) as unfinished:
        texts, count = _texts(path, detections, classes, upright)
        with zipfile.ZipFile(unfinished, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, text in texts.items():
                archive.writestr(task1.file_name(name, upright), text)
    return count


def _texts(
    path: Path, detections: Iterable[tuple[str, Objects]], classes: Sequence[str], upright: bool
) -> tuple[dict[str, bytearray | bytes], int]:
    """Return the content of each class's file, and the number of detections."""
    spelling, required = _server_classes(classes)
    texts = {name: bytearray() for name in required}
    count, image = 0, None
    for image, objects in detections:
        check_ids(path, [image])
        if not (np.isfinite(objects.corners).all() and np.isfinite(objects.scores).all()):
            raise AerodetError(f"{path}: a detection in '{image}' is not finite.")
        count += len(objects)
        for name, line in task1.format_lines(image, objects, upright):
            texts[spelling[name]] += line.encode()
    if image is None:
        raise AerodetError(f"{path}: there are no detections to submit.")
    if empty := [name for name, text in texts.items() if not text]:
        logger.warning(
            "No detections of %s. The server fails on an empty file, so each gets one box of score "
            "0 outside the image.",
            ", ".join(empty),
        )
    [(_, filler)] = task1.format_lines(image, _FILLER, upright)
    return {name: text or filler.encode() for name, text in texts.items()}, count


def _server_classes(classes: Sequence[str]) -> tuple[dict[str, str], Sequence[str]]:
    """Return what each class is called in the zip, and the classes that need a file."""
    for version in DOTA_V1_CLASSES, DOTA_V15_CLASSES, DOTA_V2_CLASSES:
        official = {name_key(name): name for name in version}
        if all(name_key(name) in official for name in classes):
            return {name: official[name_key(name)] for name in classes}, version
    unknown = [name for name in classes if name_key(name) not in official]
    logger.warning("DOTA's own server does not know the classes %s.", ", ".join(unknown))
    return {name: name for name in classes}, classes


def _open(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    # Only with these methods does `zipfile` stop unpacking at the size that the zip states.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile("it is not packed by the usual method, Deflate.")
    with warnings.catch_warnings(action="error"):  # of some files that overlap, it only warns
        return archive.open(member)


def read_submission(path: Path) -> Detections:
    """Read the results files anywhere in a zip, without the boxes that only fill an empty class."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = (
                task1.File(path / m.filename.lstrip("/"), m.file_size, partial(_open, archive, m))
                for m in archive.infolist()
                if not m.filename.endswith("/")
            )
            read = task1.read_files(members, path)
    except _DAMAGE as error:
        raise AerodetError(f"{path}: cannot be read as a zip: {error!s:.200}") from None
    real = {
        image: objects[(objects.scores != 0) | (objects.corners != _FILLER.corners).any((1, 2))]
        for image, objects in read.images.items()
    }
    return read._replace(images={image: objects for image, objects in real.items() if objects})
