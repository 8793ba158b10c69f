"""Pairing images with label files, for the formats that have one file per image."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from aerodet.errors import AerodetError
from aerodet.formats import problems
from aerodet.formats.records import LabelledImage, Split, by_id, find_images, visible_files
from aerodet.formats.sources import ORIENTED, SPLIT_NAMES, Source
from aerodet.geometry.objects import Objects
from aerodet.scenes.raster import is_image

IMAGE_FOLDERS = ("images", "JPEGImages", "AllImages", "imgs", "img")

Parser = Callable[[str, Path, Path], LabelledImage]
"""Takes an image's id, the image's path and its label file."""

# Files that lie among labels without being any: class lists, notes and GDAL's sidecar files.
_NOT_LABELS = {"classes", "labels", "predefined_classes", "readme", "license", *SPLIT_NAMES}
_SIDECARS = (".aux", ".tif", ".shp")
_SAMPLE_FILES, _SAMPLE_LENGTH = 30, 1 << 20


def folded(name: str) -> str:
    """Return a file name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def child(folder: Path, *names: str) -> Path | None:
    """Return the first of `names` that is a folder in `folder`, in any letter case.

    Unpacking an archive often doubles a folder, so `x/x` stands for `x`.
    """
    present = {folded(path.name): path for path in folder.glob("*/")}
    for name in map(folded, names):
        if path := present.get(name):
            return path / path.name if (path / path.name).is_dir() else path
    return None


def split_folders(folder: Path) -> dict[str, Path]:
    """Return the subfolders that are named after a split, by that split."""
    folders: dict[str, Path] = {}
    for path in sorted(folder.glob("*/")):
        split = SPLIT_NAMES.get(path.name.lower())
        if split and folders.setdefault(split, path) != path:
            raise AerodetError(f"Both {folders[split]} and {path} are a {split} split. Rename one.")
    return folders


class Pairing(NamedTuple):
    """A label file or a folder of them, and the folder whose images they belong to."""

    labels: Path
    suffix: str
    images: Path
    split: str = "all"

    def files(self) -> Iterator[Path]:
        if self.labels.is_file():
            return iter([self.labels])
        return (
            path
            for path in visible_files(self.labels, self.suffix)
            if not (self.suffix == ".xml" and path.stem.lower().endswith(_SIDECARS))
        )

    def samples(self) -> Iterator[str]:
        return samples(self.files())

    def read(self, parse: Parser) -> Split:
        if self.labels.is_file():
            name = self.labels.stem
            near = {folded(key): path for key, path in find_images(self.images, False).items()}
            images = {name: near[folded(name)]} if folded(name) in near else {}
            return read_pairs(images, {name: self.labels}, parse, self.images)
        files = by_id(self.files(), self.labels)
        split = read_pairs(find_images(self.images), files, parse, self.images)
        name = self.labels.name.lower()
        if name in SPLIT_NAMES and name not in map(str.lower, self.images.parts[-2:]):
            # The splits share one folder, so an image without a file here is another split's.
            return Split([image for image in split.images if image.origin])
        return split


def samples(files: Iterable[Path]) -> Iterator[str]:
    """Yield the start of the first few files that hold text, to recognise their format by."""
    filled = (path for path in files if path.is_file() and path.stat().st_size)
    for path in islice(filled, _SAMPLE_FILES):
        # Reading the labels reports these errors, and any text that is not UTF-8.
        with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
            if "\0" not in (text := file.read(_SAMPLE_LENGTH)):
                yield text


def read_pairs(
    images: Mapping[str, Path], files: Mapping[str, Path], parse: Parser, image_folder: Path
) -> Split:
    """Read the label files, given by id like the images. An image without one has no objects."""
    spare = {folded(name): name for name in images if name not in files}
    nothing = Objects.empty()
    items = {name: LabelledImage(name, path, nothing) for name, path in images.items()}
    for name, file in files.items():
        name = name if name in images else spare.pop(folded(name), name)
        if name in images or file.name.lower().partition(".")[0] not in _NOT_LABELS:
            path = images.get(name) or image_folder / name
            items[name] = LabelledImage(name, path, nothing, file)
            with problems.skippable():
                items[name] = parse(name, path, file)
    return Split(list(items.values()))


def find_pairings(path: Path, label_folders: Sequence[str], suffix: str) -> list[Pairing]:
    """Return where `path` keeps `suffix` files: in one of `label_folders`, or by the images."""
    if path.is_file():
        images = images_beside(path.parent, label_folders)
        return [Pairing(path, suffix, images)] if path.suffix.lower() == suffix else []
    for labels in filter(None, (child(path, name) for name in (*label_folders, *IMAGE_FOLDERS))):
        if pairings := _pairings_in(labels, label_folders, suffix):
            return pairings
    if pairings := _pairings_by_names(path, suffix):
        return pairings
    if split_folders(path) and folded(path.name) not in map(folded, label_folders):
        return []  # each of these is a data set of its own, with its own folders
    return _pairings_in(path, label_folders, suffix)


def find_marked(
    path: Path, label_folders: Sequence[str], suffix: str, marks: Sequence[str], parse: Parser
) -> list[Source]:
    """Return the oriented labels of a format whose files contain all the texts in `marks`."""
    return [
        Source(pairing.labels, ORIENTED, partial(pairing.read, parse), pairing.split)
        for pairing in find_pairings(path, label_folders, suffix)
        if any(all(mark in text for mark in marks) for text in pairing.samples())
    ]


def _pairings_in(labels: Path, label_folders: Sequence[str], suffix: str) -> list[Pairing]:
    pairings = [
        Pairing(folder, suffix, images_beside(folder, label_folders), split)
        for split, folder in (split_folders(labels) or {"all": labels}).items()
    ]
    return [pairing for pairing in pairings if any(pairing.files())]


def _pairings_by_names(path: Path, suffix: str) -> list[Pairing]:
    """Return the folders beside `images/`, of any name, whose files are named after its images."""
    if not (images := child(path, *IMAGE_FOLDERS)):
        return []
    pairings = [
        pairing
        for folder in sorted(path.glob("[!.]*/"))
        if folder.name.lower() not in SPLIT_NAMES and not images.is_relative_to(folder)
        for pairing in _pairings_in(folder, [folder.name], suffix)
    ]
    stems = {folded(file.stem) for file in visible_files(images)} if pairings else set()
    return [p for p in pairings if any(folded(file.stem) in stems for file in p.files())]


def images_beside(labels: Path, label_folders: Sequence[str]) -> Path:
    """Return the folder of images that mirrors a folder of labels, or else that folder itself."""
    names = set(map(folded, label_folders))
    # The labels may be in the working folder, whose path has no names.
    full = Path(os.path.normpath(labels.absolute()))
    for folder in (full, *full.parents[:2]):
        if folded(folder.name) in names and (images := child(folder.parent, *IMAGE_FOLDERS)):
            return (folder != full and child(images, full.name)) or images
    if images := child(labels, *IMAGE_FOLDERS):
        return images
    beside = child(full.parent, *IMAGE_FOLDERS)
    return beside if beside and not any(map(is_image, visible_files(labels))) else labels
