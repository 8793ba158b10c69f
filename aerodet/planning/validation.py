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
from aerodet.planning.model_made import TOLERATED_SHARE, hand_drawn_plots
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

Images = list[LabelledImage]


def used_labels(images: Sequence[LabelledImage]) -> Objects:
    """Return the labels that lie in their image's area."""
    return Objects.concatenate(i.objects[centred_in(i.objects.corners, i.area)] for i in images)


def is_large(split: Split) -> bool:
    labels = sum(len(image.objects) for image in split.images)
    return labels >= _MANY_LABELS and len(split.images) >= _MANY_SCENES


def set_aside(split: Split, earlier: str = "") -> tuple[Split, Split | None]:
    """Return what to train on and what to validate on, and say which that is.

    The fairest test is on hand-drawn labels that the starting weights never saw. `earlier` is the
    provenance of those weights.
    """
    trained, held = provenance.read(earlier)
    known = bool(trained) and any(provenance.image_digest(i.path) in trained for i in split.images)
    drawn = _hand_drawn(split.images)
    val = [] if drawn is None else _unseen(drawn, trained, held)
    if len(used_labels(val)) >= MIN_LABELS:
        train, val = _divided(split.images, val)
        what = "hand-drawn labels" + " that the starting weights never saw" * known
    elif known and len(used_labels(val := _unseen(split.images, trained, held))):
        train, val = _divided(split.images, val)
        what = "areas that the starting weights never saw"
    else:
        train, val, what = _hold_out_a_fifth(split.images)
        if not val:
            logger.warning("No labels can be held out, so the model is not scored.")
            return split, None
        if known:
            logger.warning(
                "The starting weights were trained on nearly all this imagery, so the held-out "
                "score will be too high and the thresholds less exact. Label some new imagery too."
            )
    counts = len(used_labels(val)), len(used_labels(split.images))
    logger.info("No val split: holding out %s, with %d of %d labels.", what, *counts)
    if (model_made := used_labels(val).model_made.sum()) > TOLERATED_SHARE * counts[0]:
        logger.warning(
            "A model drew %d of the held-out labels, so they can measure agreement with it, but "
            "not accuracy. For that, check all the boxes of a plot and clear their `score`.",
            model_made,
        )
    return replace(split, images=train), replace(split, images=val)


def _hold_out_a_fifth(images: Images) -> tuple[Images, Images, str]:
    """Hold out whole scenes, or else blocks of them. Return both parts, and which it was."""
    scenes = sorted(_scenes(images), key=lambda s: zlib.crc32(s[0].id.encode()))
    classes = [used_labels(scene).classes.tolist() for scene in scenes]
    derived = _are_derived(images)
    held = _representative(classes) if derived or len(scenes) >= _MIN_SCENES else set()
    share = sum(len(classes[number]) for number in held) / max(1, sum(map(len, classes)))
    if held and (derived or _USABLE_SHARES[0] <= share <= _USABLE_SHARES[1]):
        ids = {image.id for number in held for image in scenes[number]}
        train = [image for image in images if image.id not in ids]
        val = [image for image in images if image.id in ids]
        return train, val, f"{len(held)} of {len(scenes)} whole scenes"
    cut = [] if derived else map(cut_blocks, scenes)
    blocks = [(number, *block) for number, scene_blocks in enumerate(cut) for block in scene_blocks]
    held, train, val = _representative([names for _, _, names in blocks]), [], []
    for number, scene in enumerate(scenes):
        parts = split_at(scene, [blocks[row][1] for row in held if blocks[row][0] == number])
        train, val = train + parts[0], val + parts[1]
    return train, val, f"{len(held)} of {len(blocks)} blocks of the imagery"


def _are_derived(images: Images) -> bool:
    """Patches and augmented copies have no common coordinates in which to cut blocks."""
    return any(scene_of(image) != image.id for image in images)


def _hand_drawn(images: Images) -> Images | None:
    """Return the areas without model-made labels, or None if no label is model-made."""

    def by_model(part: Images) -> bool:
        return bool(used_labels(part).model_made.any())

    if not by_model(images):
        return None
    scenes = (s for s in _scenes(images) if not (_are_derived(s) and by_model(s)))
    plots = (hand_drawn_plots(scene, MIN_LABELS) if by_model(scene) else scene for scene in scenes)
    return [image for part in plots for image in part]


def _unseen(images: Images, trained: provenance.Parts, held: provenance.Parts) -> Images:
    """Return what was held out for the starting weights, and a fifth of what is new to them."""
    new, val = list[LabelledImage](), list[LabelledImage]()
    for image in images:
        whole, key = outline(image), provenance.image_digest(image.path)
        seen, kept = (p.get(key, shapely.Polygon()) for p in (trained, held))
        seen, kept = (whole if part is None else shapely.make_valid(part) for part in (seen, kept))
        val += _limited(image, whole.intersection(kept))
        new += _limited(image, whole.difference(seen).difference(kept))
    return val + (_hold_out_a_fifth(new)[1] if len(used_labels(new)) >= MIN_LABELS else [])


def _divided(images: Images, val: Images) -> tuple[Images, Images]:
    """Return the images outside the areas of `val`, which may repeat an image, and inside them."""
    areas, parts = defaultdict(list), (list[LabelledImage](), list[LabelledImage]())
    for image in val:
        areas[image.id].append(outline(image))
    for image in images:
        area = shapely.union_all(areas[image.id])
        parts[0].extend(_limited(image, outline(image).difference(area)))
        parts[1].extend(_limited(image, area))
    return parts


def without_val_areas(train: Split, val: Split) -> Split:
    """Remove from the train split the areas that val rasters also show."""
    images = dict(enumerate([*train.images, *val.images]))
    kept, count = dict(enumerate(train.images)), len(train.images)
    for group in shared_ground({number: image.path for number, image in images.items()}):
        for index, other in product(group, group):
            if index in kept and other >= count:
                (area,) = moved(np.array([outline(images[other])]), images[other], kept[index])
                if (whole := outline(kept[index])).intersection(area).area > _SLIVER * whole.area:
                    kept[index] = replace(kept[index], area=whole.difference(area).buffer(0))
    before, after = len(used_labels(train.images)), len(used_labels(list(kept.values())))
    if after == before:
        return train
    if 2 * after < before:  # probably the same site on another date, which the user intends
        problems.warning(
            "The val and train rasters show the same area, so the score will be too high."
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
    """Group rasters that touch or overlap, and patches or copies of one image."""
    by_id = {image.id: image for image in images}
    scenes: dict[str, list[LabelledImage]] = defaultdict(list)
    for names in shared_ground({image.id: image.path for image in images}):
        scenes[scene_of(by_id[names[0]])] += map(by_id.__getitem__, names)
    return list(scenes.values())


def _representative(units: Sequence[Sequence[str]]) -> set[int]:
    """Choose a fifth of the units, given by their labels' classes, with a fifth of each class.

    The best of some seeded random draws wins. No class is held out completely.
    """
    if len(units) < 2:
        return set()
    column = {name: n for n, name in enumerate(sorted({name for unit in units for name in unit}))}
    counts = np.zeros((len(units), len(column)))
    for row, unit in enumerate(units):
        for name, count in Counter(unit).items():
            counts[row, column[name]] = count
    random, totals = np.random.default_rng(0), counts.sum(0)
    size, best, best_error = max(1, round(HELD_OUT_SHARE * len(units))), set[int](), np.inf
    for _ in range(_TRIES):
        rows = random.choice(len(units), size, replace=False)
        shares = counts[rows].sum(0) / totals
        error = np.square(shares - HELD_OUT_SHARE).sum()
        if shares.any() and shares.max() < 1 and error < best_error:
            best, best_error = set(rows.tolist()), error
    return best
