"""Linking images into an output folder, instead of copying them."""

import logging
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

import rasterio.shutil

from aerodet.errors import AerodetError
from aerodet.formats.folders import IMAGE_FOLDERS, folded
from aerodet.formats.sources import SPLIT_NAMES
from aerodet.scenes.raster import Raster

logger = logging.getLogger(__name__)

_IMAGE_FOLDERS = set(map(folded, IMAGE_FOLDERS))
_LAYOUT_FOLDERS = {*SPLIT_NAMES, "labels", "labeltxt", "annotations"}


def output_names(ids: Iterable[str]) -> dict[str, str]:
    """Return each image's path in the output, by id, without folders such as `images`."""
    names: dict[str, str] = {}
    taken: dict[str, str] = {}
    for image in ids:
        *folders, stem = PurePosixPath(image).parts
        folders = [name for name in folders if folded(name) not in _IMAGE_FOLDERS]
        flat = any(folded(name) in _LAYOUT_FOLDERS or name[0] in "./" for name in folders)
        name = ("_" if flat else "/").join([*folders, stem]).lstrip("./") or "_"
        if re.search(r"[\x00-\x1f\ud800-\udfff]", name):
            raise AerodetError(f"The image name {image!r} is not plain text. Rename the file.")
        if (other := taken.setdefault(folded(name), image)) != image:
            raise AerodetError(
                f"The images '{other}' and '{image}' would share a name. Rename one."
            )
        names[image] = name
    return names


class ImageLinker:
    """Makes hard links; symbolic ones across drives; and copies where neither is possible.

    Args:
        reads_vrt: the tool can open a VRT. If not, it gets a GeoTIFF of it.
        progress: is called with the number of each image that is added.
    """

    def __init__(self, reads_vrt: bool, progress: Callable[[int], None]) -> None:
        self._reads_vrt, self._progress = reads_vrt, progress
        self._made: Counter[str] = Counter()

    def add(self, source: Path, stem: Path) -> Path:
        """Link an image and its sidecars as `stem` plus their suffixes. Return the image."""
        self._progress(self._made.total() + 1)
        stem.parent.mkdir(parents=True, exist_ok=True)
        if source.suffix.lower() == ".vrt":
            self._made["vrt"] += 1
            return self._add_vrt(source.resolve(), stem)
        with Raster(source) as raster:
            files = {*raster.files, *filter(Path.is_file, [source.with_suffix(".prj")])}
        for file in files:
            if file != source and file.name.startswith(f"{source.stem}."):
                _link(file.resolve(), Path(f"{stem}{file.name.removeprefix(source.stem)}"))
        self._made[_link(source.resolve(), target := Path(f"{stem}{source.suffix}"))] += 1
        return target

    def _add_vrt(self, source: Path, stem: Path) -> Path:
        with Raster(source) as raster:
            raster.verify()
        # A link would not do, as a VRT names its sources relative to itself.
        if self._reads_vrt:
            rasterio.shutil.copy(source, target := Path(f"{stem}.vrt"), driver="VRT")
        else:
            options = {"compress": "deflate", "bigtiff": "if_safer"}
            rasterio.shutil.copy(source, target := Path(f"{stem}.tif"), driver="GTiff", **options)
        return target

    def report(self) -> None:
        if count := self._made["symbolic"]:
            logger.info(
                "%d images are symbolic links, so they need their originals. To take the folder "
                "to another computer or into a container, copy it with `cp -rL`.",
                count,
            )
        if count := self._made["copy"]:
            logger.info("%d images were copied, as this drive cannot link to them.", count)


def _link(source: Path, target: Path) -> str:
    """Link or copy `source` to `target`, and return which it was."""
    with suppress(OSError):
        target.hardlink_to(source)
        return "hard"
    with suppress(OSError):
        target.symlink_to(source)
        return "symbolic"
    shutil.copyfile(source, target)
    return "copy"
