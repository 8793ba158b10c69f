"""The public benchmarks, in their official layouts under $DETECTRON2_DATASETS.

Nothing here needs Detectron2, and nothing is read until a benchmark is used.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from aerodet.errors import AerodetError
from aerodet.formats import coco, dota, problems, voc
from aerodet.formats.class_names import DOTA_V1_CLASSES, DOTA_V2_CLASSES, DOTA_V15_CLASSES
from aerodet.formats.folders import child, read_pairs
from aerodet.formats.image_paths import split_of
from aerodet.formats.records import Split, visible_files
from aerodet.formats.sources import HORIZONTAL, ORIENTED, Source
from aerodet.geometry.objects import Objects
from aerodet.scenes.raster import is_image

DIOR_CLASSES = (
    *("airplane", "airport", "baseballfield", "basketballcourt", "bridge", "chimney"),
    *("expressway-service-area", "expressway-toll-station", "dam", "golffield"),
    *("groundtrackfield", "harbor", "overpass", "ship", "stadium", "storagetank"),
    *("tenniscourt", "trainstation", "vehicle", "windmill"),
)
AI_TOD_CLASSES = (
    *("airplane", "bridge", "storage-tank", "ship", "swimming-pool", "vehicle", "person"),
    "wind-mill",
)

# The name endings of the folders of horizontal labels, which unpack beside the oriented ones.
_TASK_2 = ("_hbb", "_Task2_gt")


@dataclass(frozen=True)
class Benchmark:
    """One split of a benchmark.

    Attributes:
        protocol: the name of the rules that it is scored by.
        scored_on: the split that scores a model trained on this one, if any does.
        locate: finds the files, given the folder of all data sets.
    """

    name: str
    protocol: str
    classes: tuple[str, ...]
    scored_on: str | None
    locate: Callable[[Path], Source]

    def source(self) -> Source:
        """Find the files, without reading them."""
        root = Path(os.environ.get("DETECTRON2_DATASETS") or "datasets").expanduser()
        try:
            return self.locate(root)
        except AerodetError as error:
            raise AerodetError(
                f"{self.name}: {error} DETECTRON2_DATASETS sets the folder of the data sets, and "
                "datasets/README.md shows their layouts."
            ) from None

    def read(self) -> Split:
        return self.source().read(self.classes)

    def read_labels(self) -> dict[str, Objects]:
        """Return the labels by image id. The images need not be present."""
        return self.source().read_labels(self.classes).labels


def get_benchmark(data: str | os.PathLike[str]) -> Benchmark | None:
    """Return the benchmark split that `data` names. A file or folder of that name comes first."""
    return None if Path(data).exists() else BENCHMARKS.get(str(data))


def _first(what: str, candidates: Sequence[Path]) -> Path:
    for path in candidates:
        if path.exists():
            return path
    raise AerodetError(f"no {what} found. Looked for: {', '.join(map(str, candidates))}.")


def _dota(version: str, split: str, root: Path) -> Source:
    versioned, shared = root / f"DOTA-{version}", root / "DOTA"
    if split == "test":
        # Versions 1.0 and 1.5 have the same images.
        folders = (
            [versioned / "test-dev", versioned / "test"]
            if version == "v2.0"
            else [versioned / "test"]
        )
        folders += [shared / "test"] if version != "v2.0" else []
        images = _first("images", [folder / "images" for folder in folders])
        return Source(images, ORIENTED, partial(_read_dota, images, None), split)
    candidates = [versioned / split / f"labelTxt-{version}", versioned / split / "labelTxt"]
    candidates += [shared / split / f"labelTxt-{version}"] if version != "v2.0" else []
    candidates += [shared / split / "labelTxt"] if version == "v1.0" else []
    labels = _first("labels", candidates)
    return Source(labels, ORIENTED, partial(_read_dota, labels.parent / "images", labels), split)


def _read_dota(image_folder: Path, label_folder: Path | None) -> Split:
    images = _by_stem(filter(is_image, visible_files(image_folder)))
    if label_folder is None:
        return read_pairs(images, {}, dota.read_image, image_folder)
    files = _by_stem(
        path
        for path in visible_files(label_folder)
        if path.suffix == ".txt"
        and not any(part.endswith(_TASK_2) for part in path.relative_to(label_folder).parts)
    )
    for name in sorted(images.keys() - files.keys()):
        problems.error(f"{images[name]}: {label_folder} has no {name}.txt.")
    return read_pairs(images, files, dota.read_image, image_folder)


def _by_stem(paths: Iterable[Path]) -> dict[str, Path]:
    """An official id is the file's name, whichever folders the archives unpacked into."""
    files: dict[str, Path] = {}
    for path in paths:
        if files.setdefault(path.stem, path) != path:
            problems.error(f"{files[path.stem]} and {path} have the same id. Keep one.")
    return dict(sorted(files.items()))


def _dior(kind: str, split: str, root: Path) -> Source:
    folders = ("DIOR-R", "DIOR") if kind == ORIENTED else ("DIOR", "DIOR-R")
    labels = _first("labels", [root / f / "Annotations" / voc.DIOR_FOLDERS[kind] for f in folders])
    base = labels.parent.parent
    listing = _first("list of images", [base / "ImageSets" / "Main" / f"{split}.txt"])
    return Source(labels, kind, partial(_read_dior, base, labels, listing), split)


def _read_dior(base: Path, labels: Path, listing: Path) -> Split:
    """As the reference loaders do, ignore the difficult flags and the stated sizes."""
    images = []
    for image in voc.read_listed(base, labels, listing).images:
        objects = replace(image.objects, difficult=np.zeros_like(image.objects.difficult))
        images.append(replace(image, objects=objects, stated_size=None))
    return Split(images)


def _ai_tod(version: str, split: str, root: Path) -> Source:
    versioned, shared = root / f"AI-TOD-{version}", root / "AI-TOD"
    usual = f"aitod_{split}_v1.json" if version == "v1" else f"aitodv2_{split}.json"
    for base in versioned, shared:
        files = [
            file
            for file in sorted(base.glob("annotations/[!.]*.json"))
            if split_of(file) == split
            and (base == versioned or ("v2" in file.name.lower()) == (version == "v2"))
        ]
        files = [file for file in files if file.name == usual] or files
        if len(files) > 1:
            raise AerodetError(f"both {files[0]} and {files[1]} fit. Name the right one {usual}.")
        if files:
            break
    file = _first("labels", files or [base / "annotations" / usual for base in (versioned, shared)])
    images = child(base, "images") or shared / "images"
    parts = {"trainval": ("trainval", "train", "val"), "test": ("test",)}
    folders = [images / part for part in parts.get(split, (split, "trainval"))]
    return Source(file, HORIZONTAL, partial(_read_ai_tod, file, folders), split)


def _read_ai_tod(file: Path, folders: Sequence[Path]) -> Split:
    return coco.read(file, HORIZONTAL, folders)


def _family(
    prefix: str,
    protocol: str,
    classes: tuple[str, ...],
    locate: Callable[[str, Path], Source],
    splits: Sequence[str] = ("train", "val", "test"),
) -> list[Benchmark]:
    scored_on = {"train": f"{prefix}_val", "trainval": f"{prefix}_test"}
    return [
        Benchmark(f"{prefix}_{s}", protocol, classes, scored_on.get(s), partial(locate, s))
        for s in splits
    ]


_AI_TOD_SPLITS = ("train", "val", "trainval", "test")
BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        *_family("dota_v1", "dota-v1.0", DOTA_V1_CLASSES, partial(_dota, "v1.0")),
        *_family("dota_v1.5", "dota-v1.5", DOTA_V15_CLASSES, partial(_dota, "v1.5")),
        *_family("dota_v2", "dota-v2.0", DOTA_V2_CLASSES, partial(_dota, "v2.0")),
        *_family("dior_r", "dior-r", DIOR_CLASSES, partial(_dior, ORIENTED)),
        *_family("dior", "coco", DIOR_CLASSES, partial(_dior, HORIZONTAL)),
        *_family("aitod_v1", "ai-tod", AI_TOD_CLASSES, partial(_ai_tod, "v1"), _AI_TOD_SPLITS),
        *_family("aitod_v2", "ai-tod", AI_TOD_CLASSES, partial(_ai_tod, "v2"), _AI_TOD_SPLITS),
    )
}
