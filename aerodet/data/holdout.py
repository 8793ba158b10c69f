"""Holding out whole scenes for validation, where a data set has no val split."""

import logging
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from hashlib import sha256

from aerodet.formats.patches import PATCH_NAME
from aerodet.formats.records import LabelledImage, Split

logger = logging.getLogger(__name__)

_HELD_OUT = 0.15
# What Roboflow appends to each augmented copy of an image.
_COPY = re.compile(r"_[A-Za-z]{3,4}\.rf\.\w+$")


def scene_of(image: LabelledImage) -> str:
    """Return the scene that an image was cut from, or else the image's own id."""
    name = _COPY.sub("", image.id)
    return patch[1] if (patch := PATCH_NAME.fullmatch(name)) else name


def fingerprint(images: Iterable[LabelledImage]) -> str:
    """Return a digest that identifies a set of images in any folder, without revealing them."""
    files = sorted(f"{image.id}:{image.path.stat().st_size}" for image in images)
    return "sha256:" + sha256("\n".join(files).encode()).hexdigest()


def hold_out(split: Split) -> tuple[Split, Split | None]:
    """Return what to train on and what to score on. No scene has images in both."""
    classes_in: dict[str, set[str]] = defaultdict(set)
    for image in split.images:
        classes_in[scene_of(image)].update(image.objects.classes.tolist())
    held = _choose(classes_in)
    if not held:
        logger.warning(
            "There is no val split, and there are too few scenes to hold some out. So all are used "
            "for training, and the model is not scored."
        )
        return split, None
    train = [image for image in split.images if scene_of(image) not in held]
    val = [image for image in split.images if scene_of(image) in held]
    logger.info(
        "No val split: holding out %d of %d whole scenes (%d of %d images).",
        *(len(held), len(classes_in), len(val), len(split.images)),
    )
    return replace(split, images=train), replace(split, images=val)


def _choose(classes_in: dict[str, set[str]]) -> set[str]:
    """Pick scenes by a hash of their names, but never the last one that shows a class."""
    left = Counter(name for names in classes_in.values() for name in names)
    wanted, held, scored = max(1, round(_HELD_OUT * len(classes_in))), set[str](), False
    for scene in sorted(classes_in, key=lambda scene: (zlib.crc32(scene.encode()), scene)):
        names = classes_in[scene]
        # The last slot is kept for a scene with objects, or there would be nothing to score.
        room = wanted - len(held) - (not scored and not names)
        if room > 0 and all(left[name] > 1 for name in names):
            held.add(scene)
            left.subtract(names)
            scored |= bool(names)
    return held if scored else set()
