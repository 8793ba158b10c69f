"""Finding the splits of a data set in a folder. Nothing here needs Detectron2."""

import logging
import zlib
from collections.abc import Sequence
from pathlib import Path

from aerodet.errors import AerodetError
from aerodet.formats import dota
from aerodet.formats.records import Split
from aerodet.geometry.objects import Objects

logger = logging.getLogger(__name__)

_SPLIT_FOLDERS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}
_HELD_OUT = 0.15


def find_splits(root: Path) -> dict[str, Path]:
    """Return the labelled splits of `root`. A folder that is itself one split is called `all`."""
    if not root.is_dir():
        raise AerodetError(f"{root}: no such folder.")
    if dota.label_folder(root):
        return {"all": root}
    splits = {
        split: folder
        for folder in sorted(root.iterdir())
        for split, names in _SPLIT_FOLDERS.items()
        if folder.name.lower() in names and dota.label_folder(folder)
    }
    if not splits:
        raise AerodetError(
            f"{root}: no labels found. Expected images/ and labelTxt/ in it, or in its train/ "
            "and val/ folders."
        )
    return splits


def training_splits(root: Path) -> tuple[Split, Split | None]:
    """Return what to train on and what to score on, with the same classes."""
    splits = find_splits(root)
    if not (folder := splits.get("train") or splits.get("all")):
        raise AerodetError(f"{root}: has no train split, only {', '.join(splits)}.")
    train = dota.read_split(folder)
    if not train.classes:
        raise AerodetError(f"{folder}: the labels hold no objects to learn from.")
    if "val" in splits:
        return train, dota.read_split(splits["val"], train.classes)
    return _hold_out(train)


def scoring_split(root: Path, classes: Sequence[str] | None = None) -> Split:
    """Return the split to score: val if there is one, else test, else the only one."""
    splits = find_splits(root)
    name = _split_to_score(splits)
    if name != "all":
        logger.info("Using the %s split of %s.", name, root)
    return dota.read_split(splits[name], classes)


def _hold_out(split: Split) -> tuple[Split, Split | None]:
    if len(split.images) < 2:
        logger.warning("There is no val split and only one image, so the model is not scored.")
        return split, None
    images = sorted(split.images, key=lambda image: zlib.crc32(image.id.encode()))
    count = max(1, round(_HELD_OUT * len(images)))
    logger.info("No val split: holding out %d of %d whole images.", count, len(images))
    return Split(images[count:], split.classes), Split(images[:count], split.classes)


def read_labels(path: Path) -> dict[str, Objects]:
    """Return the labels, by image id, in a file, a folder of them, a split or a whole data set."""
    if path.is_file():
        return {path.stem: dota.read_labels(path)}
    try:
        splits = find_splits(path)
        folder = dota.label_folder(splits[_split_to_score(splits)]) or path
    except AerodetError:
        folder = path
    files = dota.find_label_files(folder)
    if not files:
        raise AerodetError(f"{path}: no label files found.")
    return {name: dota.read_labels(file) for name, file in files.items()}


def _split_to_score(splits: dict[str, Path]) -> str:
    return next(name for name in ("val", "test", "all", "train") if name in splits)
