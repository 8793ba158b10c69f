"""Checking a data set for everything that would stop training or spoil a score."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from aerodet.data import layouts
from aerodet.data.benchmarks import get_benchmark
from aerodet.data.check_report import Findings, Tiling
from aerodet.data.holdout import scene_of
from aerodet.errors import AerodetError
from aerodet.formats import problems
from aerodet.formats.choices import LabelOptions
from aerodet.formats.headings import check_fronts
from aerodet.formats.records import LabelledImage, Split
from aerodet.formats.sources import ORIENTED
from aerodet.geometry.boxes import envelopes_to_corners
from aerodet.geometry.polygons import touching_pairs, visible_fractions
from aerodet.progress import Progress, quietly
from aerodet.scenes.raster import Raster

# The corner of an oriented box often leaves the image, so only a larger loss gets a warning.
_MOSTLY_INSIDE = 0.75


def check(
    data: str | Path,
    tiling: Tiling | Callable[[dict[str, Split]], Tiling] | None = None,
    *,
    kind: str = ORIENTED,
    options: LabelOptions | None = None,
    bands: Sequence[int] = (),
    progress: Progress = quietly,
) -> Findings:
    """Check a path or a benchmark. An *error* is a problem that training would stop at.

    `tiling` may be a function that chooses the tiles for the splits.
    """
    splits, fullest = {}, (0, "")
    with problems.collecting() as collected:
        if benchmark := get_benchmark(data):
            source = benchmark.source()
            sources, classes = {source.split: source}, benchmark.classes
        else:
            sources, classes = layouts.find_splits(Path(data), kind=kind, options=options), None
        for name, source in sources.items():
            with problems.skippable():
                splits[name] = source.read(classes)
        if splits:
            splits = layouts.share_classes(splits)
        for name, split in splits.items():
            if name != "test" and not any(split.labels.values()):
                report = problems.warning if name == "val" else problems.error
                report(f"{sources[name].path}: the labels hold no objects.")
            elif options and options.heading and name != "test" and not benchmark:
                with problems.skippable():
                    check_fronts(split, sources[name].path)
            splits[name] = _readable(split, bands, f"Checking {name}", progress)
        choose, tiling = tiling, tiling if isinstance(tiling, Tiling) else Tiling()
        if callable(choose):
            with problems.skippable():
                tiling = choose(splits)
        for split in splits.values():
            for image in split.images:
                with problems.skippable():
                    fullest = max(fullest, (_check_image(image, tiling), str(image.path)))
        _check_leaks(splits)
        if fullest[0] > tiling.queries:
            problems.warning(
                f"{fullest[1]}: a tile has {fullest[0]} objects, but the model has only "
                f"{tiling.queries} queries. Lower TILES.SIZE or raise MODEL.NUM_QUERIES."
            )
    return Findings(splits, tiling, fullest, list(dict.fromkeys(collected)))


def _readable(split: Split, bands: Sequence[int], job: str, progress: Progress) -> Split:
    """Report the images that cannot be opened, lack a band or are cut short. Return the others."""
    images = []
    for done, image in enumerate(split.images, 1):
        with problems.skippable(), Raster(image.path, bands) as raster:
            try:
                raster.verify()
            except AerodetError:
                raise AerodetError(
                    f"{image.path}: is cut short or damaged. Copy it again."
                ) from None
            raster.check_alpha()
            images.append(image)
        progress(job, done, len(split.images))
    return replace(split, images=images)


def _check_image(image: LabelledImage, tiling: Tiling) -> int:
    """Report misplaced and repeated labels, and return the most objects that show in one tile."""
    with Raster(image.path) as raster:
        width, height = raster.width, raster.height
    corners = image.objects.corners
    if not len(corners):
        return 0
    shown = visible_fractions(corners, (0, 0, width, height))
    for row in np.flatnonzero(shown < _MOSTLY_INSIDE).tolist():
        share = f"{1 - shown[row]:.0%} of the box" if shown[row] else "the whole box"
        problems.warning(f"{image.locations[row]}: {share} is outside the {width}x{height} image.")
    first: dict[tuple[bytes, str], str] = {}
    for location, points, name in zip(image.locations, corners, image.objects.classes, strict=True):
        if (earlier := first.setdefault((points.tobytes(), name), location)) != location:
            problems.warning(f"{location}: repeats the object at {earlier}.")

    if max(width, height) <= tiling.size:
        return int((shown > 0).sum())
    # Only the tiles near labels are considered, however large the raster is.
    step, last = tiling.size - tiling.overlap, np.subtract((width, height), tiling.size).clip(0)
    cells = np.unique(corners.mean(1) // step, axis=0)
    origins = np.unique(
        (np.concatenate([cells, cells - 1, cells - (0, 1), cells - (1, 0)]) * step).clip(0, last),
        axis=0,
    )
    windows = np.hstack([origins, np.minimum(origins + tiling.size, (width, height))])
    tiles, rows = touching_pairs(envelopes_to_corners(windows), corners)
    inside = visible_fractions(corners[rows], windows[tiles]) > 0
    return int(np.bincount(tiles[inside]).max(initial=0))


def _check_leaks(splits: Mapping[str, Split]) -> None:
    """Report files with the same bytes, and patches of one scene, that are in two splits."""
    same_size: dict[int, list[tuple[str, Path]]] = defaultdict(list)
    scenes: dict[str, dict[str, Path]] = defaultdict(dict)
    for name, split in splits.items():
        for image in split.images:
            same_size[image.path.stat().st_size].append((name, image.path))
            if scene_of(image) != image.id:
                scenes[scene_of(image)].setdefault(name, image.path)
    copies: dict[bytes, dict[str, Path]] = defaultdict(dict)
    for files in same_size.values():
        if len({name for name, _ in files}) > 1:
            for name, path in files:
                with path.open("rb") as stream:
                    copies[hashlib.file_digest(stream, "sha1").digest()].setdefault(name, path)
    for what, groups in ("the same image", copies), ("parts of one scene", scenes):
        for group in groups.values():
            if len(group) > 1:
                problems.warning(
                    f"{' and '.join(map(str, group.values()))}: {what} in {' and '.join(group)}, "
                    "which inflates the score."
                )
