"""Class names: DOTA's own, and when two spellings mean one class."""

import re

_V1 = (
    *("plane", "baseball-diamond", "bridge", "ground-track-field", "small-vehicle"),
    *("large-vehicle", "ship", "tennis-court", "basketball-court", "storage-tank"),
    *("soccer-ball-field", "roundabout", "harbor", "swimming-pool", "helicopter"),
)
DOTA_CLASSES = {
    "v1.0": _V1,
    "v1.5": (*_V1, "container-crane"),
    "v2.0": (*_V1, "container-crane", "airport", "helipad"),
}


def name_key(name: str) -> str:
    return re.sub(r"[-_\s]", "", name).casefold()
