"""Where patches lie in their scenes, as a manifest or as their names tell."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from aerodet.errors import AerodetError
from aerodet.files import read_json, write_text
from aerodet.formats import values
from aerodet.formats.class_names import checked_name
from aerodet.geometry.objects import Objects

MANIFEST = "manifest.json"
PATCH_NAME = re.compile(r"(.+)__(\d{1,20}(?:\.\d{1,20})?)__(\d{1,15})___(\d{1,15})")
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
    """Read patches' positions from their names, as written by `devkit` or by `mmrotate`."""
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
        labels = {name: _labels(part) for name, part in content["scenes"].items()}
        patches = {name: _patch(entry, labels) for name, entry in content["patches"].items()}
    except AerodetError as error:
        raise AerodetError(f"{path}: the manifest is damaged: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise AerodetError(f"{path}: the manifest is damaged: {error!r:.200}.") from None
    return PatchSet(patches, labels)


def _labels(scene: dict[str, Any]) -> Objects:
    corners = [values.numbers(row) for row in scene["corners"]]
    classes = [checked_name(name) for name in scene["classes"]]
    difficult = [values.difficulty(flag) for flag in scene["difficult"]]
    if any(len(row) != 8 for row in corners) or not len(corners) == len(classes) == len(difficult):
        raise AerodetError("each object needs 8 coordinates, a class and a difficulty.")
    return Objects.from_corners(corners, classes, difficult=difficult)


def _patch(entry: dict[str, Any], labels: Mapping[str, Objects]) -> Patch:
    (x, y), scale = values.numbers(entry["offset"]), values.number(entry["scale"])
    if entry["scene"] not in labels or not (x.is_integer() and y.is_integer() and scale > 0):
        raise AerodetError("a patch has an unknown scene or a bad offset or scale.")
    return Patch(entry["scene"], int(x), int(y), scale=scale)
