"""Comparing class names: `Storage Tank`, `storage-tank` and `storagetank` are one class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from aerodet.errors import AerodetError
from aerodet.formats import problems

DOTA_V1_CLASSES = (
    *("plane", "baseball-diamond", "bridge", "ground-track-field", "small-vehicle"),
    *("large-vehicle", "ship", "tennis-court", "basketball-court", "storage-tank"),
    *("soccer-ball-field", "roundabout", "harbor", "swimming-pool", "helicopter"),
)
DOTA_V15_CLASSES = (*DOTA_V1_CLASSES, "container-crane")
DOTA_V2_CLASSES = (*DOTA_V15_CLASSES, "airport", "helipad")


@lru_cache(maxsize=1 << 14)
def tidy(name: str) -> str:
    """Return a name with single spaces, composed accents and no control characters."""
    return " ".join(re.sub(r"[\x00-\x1f]", " ", unicodedata.normalize("NFC", name)).split())


@lru_cache(maxsize=1 << 14)
def name_key(name: str) -> str:
    """Return a name without its case, hyphens, underscores and spaces."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def known_name(name: str, classes: Sequence[str]) -> str:
    """Return the one of `classes` that `name` stands for."""
    if name in classes:
        return name
    matches = [known for known in classes if name_key(known) == name_key(name)]
    if not matches:
        raise AerodetError(f"unknown class '{name}'. The known classes are: {', '.join(classes)}.")
    if len(matches) > 1:
        raise AerodetError(
            f"the class '{name}' could be {' or '.join(map(repr, matches))}. Spell it as one."
        )
    return matches[0]


def distinct_names(counts: Counter[str]) -> tuple[str, ...]:
    """Return the classes among the counted names, sorted, each in its commonest spelling."""
    spellings: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        if (usual := spellings.setdefault(name_key(name), name)) != name:
            problems.warning(
                f"The labels say both '{usual}' and '{name}'. Both count as '{usual}'."
            )
    return tuple(sorted(spellings.values()))
