"""Choosing what to hold out for validation, where the data has no val split."""

import logging
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import shapely

from aerodet.data import provenance
from aerodet.data.holdout import scene_of
from aerodet.formats import problems
from aerodet.formats.records import LabelledImage, Split
from aerodet.geometry.objects import Objects
from aerodet.geometry.regions import centred_in
from aerodet.planning.blocks import cut_blocks, moved, outline, split_at
from aerodet.scenes.neighbours import shared_ground

logger = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.2
# Enough for two blocks.
MIN_LABELS = 12
# From this many labels and scenes on, any random choice of scenes is representative.
_MANY_LABELS, _MANY_SCENES = 1000, 40
# Whole scenes are the better test, if they come this close to the share, in this many scenes.
_USABLE_SHARES, _MIN_SCENES = (0.1, 0.35), 4
_TRIES, _SLIVER = 200, 1e-6


def used_labels(images: Sequence[LabelledImage]) -> Objects:
    """Return the labels that lie in their image's area."""
    return Objects.concatenate(i.objects[centred_in(i.objects.corners, i.area)] for i in images)


def is_large(split: Split) -> bool:
    labels = sum(len(image.objects) for image in split.images)
    return labels >= _MANY_LABELS and len(split.images) >= _MANY_SCENES


def set_aside(split: Split) -> tuple[Split, Split | None]:
    """Return what to train on and what to validate on: whole scenes, or else blocks of ground."""
    scenes = sorted(_scenes(split.images), key=lambda s: zlib.crc32(s[0].id.encode()))
    classes = [used_labels(scene).classes.tolist() for scene in scenes]
    total = sum(map(len, classes))
    # Patches and augmented copies have no common ground to cut into blocks.
    derived = any(scene_of(image) != image.id for image in split.images)
    held = _representative(classes) if derived or len(scenes) >= _MIN_SCENES else set()
    count = sum(len(classes[number]) for number in held)
    if held and (derived or _USABLE_SHARES[0] <= count / total <= _USABLE_SHARES[1]):
        ids = {image.id for number in held for image in scenes[number]}
        train = [image for image in split.images if image.id not in ids]
        val = [image for image in split.images if image.id in ids]
        what = f"{len(held)} of {len(scenes)} whole scenes"
    else:
        cut = [] if derived else map(cut_blocks, scenes)
        blocks = [(number, *block) for number, own in enumerate(cut) for block in own]
        if not (held := _representative([names for _, _, names in blocks])):
            logger.warning("No labels can be held out, so the model is not scored.")
            return split, None
        train, val, count = [], [], sum(len(blocks[row][2]) for row in held)
        for number, scene in enumerate(scenes):
            parts = split_at(scene, [blocks[row][1] for row in held if blocks[row][0] == number])
            train, val = train + parts[0], val + parts[1]
        what = f"{len(held)} of {len(blocks)} blocks of ground"
    logger.info("No val split: holding out %s, with %d of %d labels.", what, count, total)
    return replace(split, images=train), replace(split, images=val)


def set_aside_unseen(split: Split, earlier: str) -> tuple[Split, Split | None]:
    """Like `set_aside`, but hold out nothing that weights of this provenance were trained on.

    What was held out for them stays held out, and a fifth of any new ground joins it.
    """
    trained, held = provenance.read(earlier)
    digests = [provenance.image_digest(image.path) for image in split.images] if trained else []
    if trained.keys().isdisjoint(digests):
        return set_aside(split)
    new, val = list[LabelledImage](), list[LabelledImage]()
    for image, key in zip(split.images, digests, strict=True):
        whole = outline(image)
        seen, kept = (p.get(key, shapely.Polygon()) for p in (trained, held))
        seen, kept = (whole if part is None else shapely.make_valid(part) for part in (seen, kept))
        val += _limited(image, whole.intersection(kept))
        new += _limited(image, whole.difference(seen).difference(kept))
    if len(used_labels(new)) >= MIN_LABELS and (more := set_aside(replace(split, images=new))[1]):
        val += more.images
    if not len(used_labels(val)):
        logger.warning(
            "The starting weights were trained on all this ground, so the held-out score will be "
            "too high and the thresholds less exact. Label some new ground too."
        )
        return set_aside(split)
    logger.info("Held out: %d labels that the starting weights never saw.", len(used_labels(val)))
    areas, parts = defaultdict(list), (list[LabelledImage](), list[LabelledImage]())
    for image in val:
        areas[image.id].append(outline(image))
    for image in split.images:
        area = shapely.union_all(areas[image.id])
        parts[0].extend(_limited(image, outline(image).difference(area)))
        parts[1].extend(_limited(image, area))
    return replace(split, images=parts[0]), replace(split, images=parts[1])


def off_validation_ground(train: Split, val: Split) -> Split:
    """Take the ground that val rasters also show out of the train split."""
    images = dict(enumerate([*train.images, *val.images]))
    kept, count = dict(enumerate(train.images)), len(train.images)
    for group in shared_ground({number: image.path for number, image in images.items()}):
        for own, other in product(group, group):
            if own in kept and other >= count:
                (area,) = moved(np.array([outline(images[other])]), images[other], kept[own])
                if (whole := outline(kept[own])).intersection(area).area > _SLIVER * whole.area:
                    kept[own] = replace(kept[own], area=whole.difference(area).buffer(0))
    before, after = len(used_labels(train.images)), len(used_labels(list(kept.values())))
    if after == before:
        return train
    if 2 * after < before:  # probably the same site on another date, which the user intends
        problems.warning(
            "The val rasters show the train rasters' ground, which flatters the score."
        )
        return train
    problems.warning(f"{before - after} train labels lie on val rasters and are not trained on.")
    return replace(train, images=[i for i in kept.values() if i.area is None or i.area.area >= 1])


def _limited(image: LabelledImage, area: shapely.Geometry) -> list[LabelledImage]:
    """Return the image with this area, or nothing if that is empty."""
    if area.area < 1:
        return []
    return [image if area.equals(outline(image)) else replace(image, area=area.buffer(0))]


def _scenes(images: Sequence[LabelledImage]) -> list[list[LabelledImage]]:
    """Group rasters that share ground, and patches or copies of one image."""
    by_id = {image.id: image for image in images}
    scenes: dict[str, list[LabelledImage]] = defaultdict(list)
    for names in shared_ground({image.id: image.path for image in images}):
        scenes[scene_of(by_id[names[0]])] += map(by_id.__getitem__, names)
    return list(scenes.values())


def _representative(units: Sequence[Sequence[str]]) -> set[int]:
    """Choose a fifth of the units, given by their labels' classes, with a fifth of each class.

    The best of some seeded random draws wins. No class is held out altogether.
    """
    if len(units) < 2:
        return set()
    column = {name: n for n, name in enumerate(sorted({name for unit in units for name in unit}))}
    counts = np.zeros((len(units), len(column)))
    for row, unit in enumerate(units):
        for name, count in Counter(unit).items():
            counts[row, column[name]] = count
    random, totals = np.random.default_rng(0), counts.sum(0)
    size, best, least = max(1, round(HELD_OUT_SHARE * len(units))), set[int](), np.inf
    for _ in range(_TRIES):
        rows = random.choice(len(units), size, replace=False)
        shares = counts[rows].sum(0) / totals
        error = np.square(shares - HELD_OUT_SHARE).sum()
        if shares.any() and shares.max() < 1 and error < least:
            best, least = set(rows.tolist()), error
    return best
