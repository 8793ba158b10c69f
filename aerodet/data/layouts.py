"""Finding the splits of a data set in a folder. Nothing here needs Detectron2.

Where a folder holds several sets of labels, `kind` (`oriented` or `horizontal`) says which to
prefer, and `options` can allow only those of one format.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from aerodet.errors import AerodetError
from aerodet.formats import problems
from aerodet.formats.choices import LabelOptions
from aerodet.formats.class_names import name_key
from aerodet.formats.folders import split_folders
from aerodet.formats.records import Split, visible_files
from aerodet.formats.registry import FORMATS, find_sources
from aerodet.formats.sources import HORIZONTAL, ORIENTED, Source, with_classes
from aerodet.geometry.objects import Objects
from aerodet.scenes.raster import is_image

logger = logging.getLogger(__name__)

_SPLIT_ORDER = ("train", "trainval", "all", "val", "test")
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_FILES_LOOKED_AT, _KINDS_SHOWN = 100_000, 15


class NoLabelsError(AerodetError):
    """There are no labels at a path, as opposed to labels that cannot be read."""


def find_splits(
    root: Path,
    *,
    kind: str = ORIENTED,
    options: LabelOptions | None = None,
) -> dict[str, Source]:
    """Return the labelled splits of `root`. A path that is itself one split is called `all`."""
    if kind not in (ORIENTED, HORIZONTAL):
        raise AerodetError(f"The kind of label is {ORIENTED} or {HORIZONTAL}, not '{kind}'.")
    if not root.exists():
        raise AerodetError(f"{root}: no such file or folder, and no registered data set.")
    options = options or LabelOptions()
    formats = [options.format.lower()] if options.format else list(FORMATS)
    candidates = _sources(root, formats, options)
    described = {name for name, source in candidates if source.split != "all"}
    at_root = bool(candidates)
    for split, folder in split_folders(root).items():
        inside = _sources(folder, [name for name in formats if name not in described], options)
        if split != "test" and not inside and not at_root:
            problems.warning(f"{folder}: no labels found, so it is not used.")
        candidates += [(name, replace(source, split=split)) for name, source in inside]
    if not candidates:
        wanted = f" of the format {options.format}" if options.format else ""
        raise NoLabelsError(
            f"{root}: no labels found{wanted}. {_contents(root)}"
            "Expected, for example, images/ and labelTxt/ in it, or in its train/ and val/ folders."
            + (f" Try {root.parent}." if root.name.lower() == "images" else "")
        )
    if any(source.split == "train" for _, source in candidates):
        for path in dict.fromkeys(source.path for _, source in candidates if source.split == "all"):
            if path != root:
                logger.info("%s: belongs to no split, so it is not used.", path)
        candidates = [pair for pair in candidates if pair[1].split not in ("all", "trainval")]
    return _choose(root, candidates, kind)


def _contents(root: Path) -> str:
    """Say which files are at a path, by folder and suffix, and what to do about an archive."""
    groups: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for file in [root] if root.is_file() else islice(visible_files(root), _FILES_LOOKED_AT):
        name = file.relative_to(root.parent if root.is_file() else root)
        # Images are many and alike, but the name of any other file may be the clue.
        single = not is_image(file) and len(name.parts) == 1
        groups[name if single else name.parent, name.suffix.lower()].append(name)
    shown = [
        f"{first}{f' and {len(rest)} more' if rest else ''}"
        for first, *rest in islice(groups.values(), _KINDS_SHOWN)
    ]
    archives = [files[0] for (_, suffix), files in groups.items() if suffix in _ARCHIVES]
    text = f"It has {', '.join(shown) or 'no files'}{', ...' * (len(groups) > len(shown))}. "
    return text + (f"Unpack {archives[0]} first. " if archives else "")


def _sources(path: Path, formats: Sequence[str], options: LabelOptions) -> list[tuple[str, Source]]:
    """Return each format's labels. An unreadable file is an error only if there are none."""
    candidates, errors = [], []
    for name in formats:
        try:
            candidates += [(name, source) for source in find_sources(name, path, options)]
        except AerodetError as error:
            errors.append(error)
    if errors and not candidates:
        raise errors[0]
    for unread in errors:
        problems.warning(f"{unread} It is skipped.")
    return candidates


def _choose(root: Path, candidates: list[tuple[str, Source]], kind: str) -> dict[str, Source]:
    def rank(pair: tuple[str, Source]) -> tuple[bool, int]:
        return pair[1].kind != kind, FORMATS.index(pair[0])

    candidates = sorted(candidates, key=rank)
    chosen: dict[str, tuple[str, Source]] = {}
    for pair in candidates:
        best = chosen.setdefault(pair[1].split, pair)
        if best is not pair and rank(best) == rank(pair):
            raise AerodetError(
                f"Both {best[1].path} and {pair[1].path} could be the labels. Give the path of "
                "one, or move the other away."
            )
    taken = dict.fromkeys(f"{source.kind} {name}" for name, source in chosen.values())
    others = dict.fromkeys(
        f"{s.kind} {name}" for name, s in candidates if f"{s.kind} {name}" not in taken
    )
    if others:
        logger.info(
            "%s: using the %s labels, not the %s ones. --format chooses a format.",
            *(root, " and ".join(taken), " or ".join(others)),
        )
    return {split: chosen[split][1] for split in _SPLIT_ORDER if split in chosen}


def share_classes(splits: Mapping[str, Split]) -> dict[str, Split]:
    """Give all splits the same classes: the first one's, then any that only later ones have."""
    first, *later = splits
    classes, learnt = list(splits[first].classes), set(map(name_key, _used(splits[first])))
    for split in later:
        unseen = [name for name in _used(splits[split]) if name_key(name) not in learnt]
        if unseen and learnt:
            problems.warning(
                f"The {split} split has objects of {', '.join(unseen)}, but the {first} split has "
                "none. A model cannot learn such a class, and scores 0 on it."
            )
        known = set(map(name_key, classes))
        classes += [name for name in unseen if name_key(name) not in known]
    return {name: with_classes(split, classes) for name, split in splits.items()}


def _used(split: Split) -> list[str]:
    return sorted({name for image in split.images for name in image.objects.classes.tolist()})


def training_splits(
    root: Path,
    *,
    kind: str = ORIENTED,
    options: LabelOptions | None = None,
) -> tuple[Split, Split | None]:
    """Return the train split and any val split, with the same classes."""
    sources = find_splits(root, kind=kind, options=options)
    source = next(iter(sources.values()))
    if source.split in ("val", "test"):
        raise AerodetError(f"{root}: has no train split, only {', '.join(sources)}.")
    train = source.read()
    if not any(train.labels.values()):
        raise AerodetError(f"{source.path}: the labels hold no objects to learn from.")
    if "val" not in sources:
        return train, None
    return without_leak(*share_classes({"train": train, "val": sources["val"].read()}).values())


def without_leak(train: Split, val: Split) -> tuple[Split, Split | None]:
    """Take the val split's images out of train. If that would leave none, drop the val split."""
    scored = {image.path.resolve() for image in val.images}
    unseen = [image for image in train.images if image.path.resolve() not in scored]
    if not unseen:
        logger.warning("The val split has all the training images, so it is not used.")
        return train, None
    if shared := len(train.images) - len(unseen):
        logger.warning("%d images are in both train and val. They are not trained on.", shared)
    return replace(train, images=unseen), val


def scoring_split(
    root: Path,
    classes: Sequence[str] | None = None,
    *,
    kind: str = ORIENTED,
    options: LabelOptions | None = None,
) -> Split:
    """Return the split to score: val if there is one, else test, else the only one."""
    return scoring_source(root, kind=kind, options=options).read(classes)


def read_labels(
    path: Path,
    *,
    kind: str = ORIENTED,
    options: LabelOptions | None = None,
) -> dict[str, Objects]:
    """Return the labels, by image id, in a file, a folder of them, a split or a whole data set.

    Only YOLO and vector labels need their images, for the size and the georeference.
    """
    return scoring_source(path, kind=kind, options=options).read_labels().labels


def scoring_source(
    root: Path,
    *,
    kind: str = ORIENTED,
    options: LabelOptions | None = None,
) -> Source:
    """Return the labels of the split to score, unread."""
    sources = find_splits(root, kind=kind, options=options)
    source = sources.get("val") or sources.get("test") or next(iter(sources.values()))
    if source.split != "all":
        logger.info("Using the %s split of %s.", source.split, root)
    return source
