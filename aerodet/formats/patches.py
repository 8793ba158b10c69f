"""Where patches lie in their scenes, as a manifest or as their names tell."""

import json
import re
from collections.abc import Iterable, Mapping
from math import isfinite
from pathlib import Path
from typing import NamedTuple

from aerodet.errors import AerodetError
from aerodet.files import read_json, write_text
from aerodet.geometry.objects import Objects

MANIFEST = "manifest.json"
PATCH_NAME = re.compile(r"(.+)__(\d+(?:\.\d+)?)__(\d+)___(\d+)")
"""Scene, window size (MMRotate) or rate (the devkit), x and y."""

_FORMAT = "aerodet patches 1"
# No devkit rate is this high, and no MMRotate window this small.
_SMALLEST_WINDOW = 32


class Patch(NamedTuple):
    """A point p of the stored patch is the point (p + (x, y)) / zoom of its scene.

    Attributes:
        zoom: how much the scene was enlarged before it was cut. Only the devkit does that.
        scale: how much the patch is meant to be enlarged for a model, as MMRotate does.
    """

    scene: str
    x: int
    y: int
    zoom: float = 1.0
    scale: float = 1.0


class PatchSet(NamedTuple):
    """Patches by id, and the labels of their uncut scenes by id."""

    patches: Mapping[str, Patch]
    labels: Mapping[str, Objects]


def patch_name(scene: str, size: int, x: int, y: int) -> str:
    return f"{scene}__{size}__{x}___{y}"


def patches_from_names(ids: Iterable[str], naming: str) -> dict[str, Patch]:
    """Place patches that the user has declared as cut by `devkit` or by `mmrotate`."""
    if naming not in ("devkit", "mmrotate"):
        raise AerodetError(f"Unknown naming '{naming}'. Choose from: devkit, mmrotate.")
    patches = {}
    for name in ids:
        match = PATCH_NAME.fullmatch(name)
        if not match or not float(match[2]):
            raise AerodetError(f"'{name}' is not named like a patch, such as P0003__1024__824___0.")
        scene, middle, x, y = match.groups()
        is_rate = "." in middle or int(middle) < _SMALLEST_WINDOW
        if is_rate != (naming == "devkit"):
            kind, other = ("a rate", "devkit") if is_rate else ("a window size", "mmrotate")
            raise AerodetError(f"In '{name}', {middle} is {kind}, so the names are {other}'s.")
        patches[name] = Patch(scene, int(x), int(y), float(middle) if is_rate else 1.0)
    return patches


def write_manifest(path: Path, cut: PatchSet) -> None:
    """Write where the patches lie, and their scenes' labels, which they are scored against."""
    patches = {
        name: {"scene": patch.scene, "offset": [patch.x, patch.y], "scale": patch.scale}
        for name, patch in cut.patches.items()
    }
    scenes = {
        name: {
            "corners": labels.corners.reshape(-1, 8).tolist(),
            "classes": labels.classes.tolist(),
            "difficult": labels.difficult.tolist(),
        }
        for name, labels in cut.labels.items()
    }
    content = {"format": _FORMAT, "patches": patches, "scenes": scenes}
    write_text(path, json.dumps(content, ensure_ascii=False) + "\n")


def read_manifest(path: Path) -> PatchSet:
    """Read a manifest, given as the file or as its folder."""
    path = path / MANIFEST if path.is_dir() else path
    if (cut := _read_if_ours(path)) is None:
        raise AerodetError(f"{path}: not a manifest that `aerodet split` wrote.")
    return cut


def find_manifest(image: Path) -> PatchSet | None:
    """Return the manifest beside the `images` folder that holds `image`, if split wrote one."""
    files = (folder.parent / MANIFEST for folder in image.parents if folder.name == "images")
    return next(filter(None, (_read_if_ours(path) for path in files if path.is_file())), None)


def _read_if_ours(path: Path) -> PatchSet | None:
    content = read_json(path)
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        return None
    try:
        labels = {name: Objects.from_corners(**part) for name, part in content["scenes"].items()}
        patches = {}
        for name, entry in content["patches"].items():
            x, y = entry["offset"]
            if entry["scene"] not in labels or not isfinite(x + y + entry["scale"]):
                raise ValueError(f"'{name}' has an unknown scene or a bad offset or scale")
            patches[name] = Patch(entry["scene"], x, y, scale=entry["scale"])
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise AerodetError(f"{path}: the manifest is damaged: {error!r}.") from None
    return PatchSet(patches, labels)
