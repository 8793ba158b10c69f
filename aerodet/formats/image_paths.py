"""Finding the images that one label file names, often by their paths on another computer."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from aerodet.files import checked_path
from aerodet.formats.folders import IMAGE_FOLDERS, child, folded
from aerodet.formats.sources import SPLIT_NAMES

# How many parts of an image's path are compared, counted from its end.
_PATH_DEPTH = 32


class ImageFinder:
    """Looks for images in a list of folders, in order."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders, self._listing = folders, cache(_listing)

    def locate(self, written: str) -> tuple[str, Path]:
        """Return an image's id and its path, or where it should be if it is missing."""
        names = re.split(r"[\\/]", checked_path(written))
        parts = [name for name in names if name not in ("", ".", "..")] or ["?"]
        # The path is shortened until it names a file here.
        for start in range(len(parts))[-_PATH_DEPTH:]:
            for folder in self._folders:
                present = self._listing(folder.joinpath(*parts[start:-1]))
                if path := present.get(parts[-1]) or present.get(folded(parts[-1])):
                    return _id([*parts[start:-1], path.name]), path
        return _id(parts), self._folders[0].joinpath(*parts)


def _listing(folder: Path) -> dict[str, Path]:
    paths = list(folder.glob("*"))
    return {folded(path.name): path for path in paths} | {path.name: path for path in paths}


def _id(parts: Sequence[str]) -> str:
    return "/".join([*parts[:-1], PurePosixPath(parts[-1]).stem]).removeprefix("images/")


def files_near(path: Path, suffix: str) -> list[Path]:
    """Return the files that `path` is or holds, also in its annotations/ and labels/."""
    folders = [path, child(path, "annotations"), child(path, "labels")]
    files = [path] if path.is_file() else [f for d in folders if d for f in sorted(d.glob("*"))]
    return [f for f in files if f.suffix.lower() == suffix and f.name[0] != "." and f.is_file()]


def split_of(file: Path) -> str:
    """Return the split that a name such as `instances_val2017.json` mentions, or `all`."""
    words = re.findall("[a-z]+", file.stem.lower())
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "all")


def image_folders(file: Path, subset: str = "") -> list[Path]:
    """Return where a file's images may be, those of its own split first."""
    split, file = SPLIT_NAMES.get(subset.lower()) or split_of(file), file.absolute()
    roots = [file.parent]
    if file.parent.name.lower() in ("annotations", "labels"):
        roots.append(file.parent.parent)
    names = [
        subset or file.stem.rpartition("_")[2],
        *(n for n, s in SPLIT_NAMES.items() if s == split),
    ]
    shared = [folder for root in roots for folder in (child(root, *IMAGE_FOLDERS), root) if folder]
    of_split = [child(folder, *names) for folder in shared]
    of_split = [child(folder, *IMAGE_FOLDERS) or folder for folder in of_split if folder]
    return [folder for folder in (*of_split, *shared, child(file.parent, "data")) if folder]
