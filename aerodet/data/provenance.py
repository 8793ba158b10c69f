"""What a model was trained on, so that `evaluate` can tell training data from new data.

The config key TEST.PROVENANCE is JSON. `trained` and `held_out` each map an image's digest to the
part that was used, as WKT in pixels, or to "" for all of it. They hold no file names or map
coordinates.
"""

import json
import logging
from collections.abc import Iterable
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import shapely

from aerodet.data.holdout import fingerprint, hold_out
from aerodet.errors import AerodetError
from aerodet.formats.records import LabelledImage, Split
from aerodet.geometry.regions import centred_in

logger = logging.getLogger(__name__)

# A larger training set is recognised by this many of its images.
_MAX_IMAGES = 500
_CHUNKS, _CHUNK_BYTES = 8, 4096
_LABELS = "labels:"

Parts = dict[str, shapely.Geometry | None]
"""The used part of each image, by its digest; None for all of it."""


def describe(train: Split, held_out: Split | None, earlier: str = "") -> str:
    """Return TEST.PROVENANCE. `held_out` is None unless it was set aside from the same folder.

    `earlier` is the provenance of the weights that training starts from.
    """
    trained, before = _parts(train.images), read(earlier)[0]
    for key, area in before.items():
        both = area, trained.get(key, area)
        trained[key] = None if None in both else shapely.union_all(both)
    parts = (
        sorted(trained.items())[:_MAX_IMAGES],
        _parts(held_out.images if held_out else []).items(),
    )
    texts = ({key: shapely.to_wkt(area, 2) or "" for key, area in part} for part in parts)
    return json.dumps({"trained": next(texts), "held_out": next(texts)}, separators=(",", ":"))


def read(provenance: str) -> tuple[Parts, Parts]:
    """Return what was trained on and what was held out."""
    try:
        record = json.loads(provenance or "{}")
        trained, held = (
            {key: shapely.from_wkt(wkt or None) for key, wkt in record.get(part, {}).items()}
            for part in ("trained", "held_out")
        )
    except (ValueError, AttributeError, TypeError, shapely.errors.ShapelyError):
        raise AerodetError("TEST.PROVENANCE is not what training wrote. Set it to ''.") from None
    return trained, held


def labels_digest(images: Iterable[LabelledImage]) -> str:
    """Return TEST.HELD_OUT_FROM: a digest that changes if other objects are labelled."""
    rows = {
        f"{image_digest(i.path)} {len(i.objects)} {i.objects.corners.mean((0, 1)).round()}"
        for i in images
        if len(i.objects)
    }
    return _LABELS + sha256("\n".join(sorted(rows)).encode()).hexdigest()


def unseen_part(split: Split, provenance: str, held_out_from: str) -> Split:
    """Return what to score: only the held-out part, if a model was trained on this split.

    Any other split is returned whole, with a warning if the model was trained on some of it.
    """
    trained, held = read(provenance)
    digests = [image_digest(image.path) for image in split.images] if trained else []
    by_labels = held_out_from.startswith(_LABELS)
    if held_out_from == (labels_digest if by_labels else fingerprint)(split.images):
        logger.info("The model was trained on this data, so only its held-out part is scored.")
        if not by_labels:
            return hold_out(split)[1] or split
        pairs = zip(split.images, digests, strict=False)
        return replace(
            split, images=[replace(i, area=held[key]) for i, key in pairs if key in held]
        )
    seen = [
        int(
            (
                centred_in(i.objects.corners, i.area) & centred_in(i.objects.corners, trained[key])
            ).sum()
        )
        for i, key in zip(split.images, digests, strict=False)
        if key in trained
    ]
    if any(seen):
        logger.warning(
            "This is training data: the model was trained on the ground of %s%d of these %d "
            "labels. The score is higher than it will be on new data.",
            "at least " if len(trained) == _MAX_IMAGES else "",
            *(sum(seen), sum(len(image.objects) for image in split.images)),
        )
    return split


def _parts(images: Iterable[LabelledImage]) -> Parts:
    return {image_digest(image.path): image.area for image in images}


def image_digest(path: Path) -> str:
    """Recognise a file under any name, from a few pieces of it."""
    size = path.stat().st_size
    digest = sha256(str(size).encode())
    with path.open("rb") as file:
        for number in range(_CHUNKS):
            file.seek(max(0, size - _CHUNK_BYTES) * number // (_CHUNKS - 1))
            digest.update(file.read(_CHUNK_BYTES))
    return digest.hexdigest()[:12]
