"""Comparing class names: `Storage Tank`, `storage-tank` and `storagetank` are one class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice

from aerodet.errors import AerodetError
from aerodet.formats import limits, problems

DOTA_V1_CLASSES = (
    *("plane", "baseball-diamond", "bridge", "ground-track-field", "small-vehicle"),
    *("large-vehicle", "ship", "tennis-court", "basketball-court", "storage-tank"),
    *("soccer-ball-field", "roundabout", "harbor", "swimming-pool", "helicopter"),
)
DOTA_V15_CLASSES = (*DOTA_V1_CLASSES, "container-crane")
DOTA_V2_CLASSES = (*DOTA_V15_CLASSES, "airport", "helipad")


# A message may come once for each object, so it does not list more names than this.
_LISTED = 100


@lru_cache(maxsize=1 << 14)
def checked_name(name: str) -> str:
    """Return a class name as it is, if it is valid text within the length limit."""
    if not name:
        raise AerodetError("the class is empty.")
    if len(name) > limits.NAME_LENGTH:
        raise AerodetError(
            f"the class {name[:30]!r}... has more than the limit of {limits.NAME_LENGTH} "
            "characters."
        )
    if re.search(r"[\x00\ud800-\udfff]", name):
        raise AerodetError(f"the class {name!r} is not text.")
    return name


@lru_cache(maxsize=1 << 14)
def tidy(name: str) -> str:
    """Return a checked name with single spaces, composed accents and no control characters."""
    spaced = " ".join(re.sub(r"[\x00-\x1f]", " ", name).split())
    # Checked before as well, because composing a run of accents takes quadratic time.
    return checked_name(unicodedata.normalize("NFC", checked_name(spaced)))


@lru_cache(maxsize=1 << 14)
def name_key(name: str) -> str:
    """Return a name without its case, hyphens, underscores and spaces."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def listing(names: Iterable[str], count: int) -> str:
    """Return `count` names for a message, the first ones only if they are many."""
    more = f" and {count - _LISTED} more" if count > _LISTED else ""
    return ", ".join(islice(names, _LISTED)) + more


class KnownClasses:
    """A list of classes, in which a name is looked up by its `name_key`."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.names = dict.fromkeys(classes).keys()
        self._by_key: dict[str, list[str]] = defaultdict(list)
        for name in self.names:
            self._by_key[name_key(name)].append(name)

    def spelling(self, name: str) -> str:
        """Return the class that `name` stands for."""
        match [name] if name in self.names else self._by_key.get(name_key(name), []):
            case [known]:
                return known
            case [one, other, *_]:
                raise AerodetError(
                    f"the class '{name}' could be {one!r} or {other!r}. Spell it as one."
                )
        classes = listing(self.names, len(self.names))
        raise AerodetError(f"unknown class '{name}'. The known classes are: {classes}.")


def distinct_names(counts: Counter[str]) -> tuple[str, ...]:
    """Return the classes among the counted names, sorted, each in its commonest spelling."""
    spellings: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        if (usual := spellings.setdefault(name_key(name), name)) != name:
            problems.warning(
                f"The labels say both '{usual}' and '{name}'. Both count as '{usual}'."
            )
    return tuple(sorted(spellings.values()))
