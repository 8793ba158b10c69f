"""Detection files of any format, told apart by their suffix."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from aerodet.errors import AerodetError
from aerodet.formats import coco_results, submission, task1
from aerodet.formats.coco_results import CocoIds, ReadIds
from aerodet.formats.found import Detections
from aerodet.geometry.objects import Objects

_MAP_SUFFIXES = (".gpkg", ".geojson", ".shp")
_CHOICES = "a folder (DOTA's Task files), a .zip (DOTA submission) or a .json (COCO results)"


def _format(path: Path) -> str:
    """Return `.zip`, `.json`, or an empty string for a folder, such as `found` or `found_v1.5`."""
    suffix = path.suffix.lower()
    if path.is_dir() or not suffix[1:].isalpha():
        return ""
    if suffix not in (".zip", ".json"):
        kind = "map formats are" if suffix in _MAP_SUFFIXES else f"{suffix} is"
        raise AerodetError(f"{path}: {kind} not supported for detections. Give {_CHOICES}.")
    return suffix


def check_destination(path: Path, images: Iterable[str] = ()) -> None:
    """Refuse, before any work is done, what `write_detections` would refuse for these image ids."""
    kind = _format(path)
    if not kind and path.is_file():
        raise AerodetError(f"{path}: is a file. Give {_CHOICES}.")
    if kind == ".zip":
        submission.check_ids(path, images)


def write_detections(
    path: Path,
    detections: Iterable[tuple[str, Objects]],
    classes: Sequence[str],
    *,
    upright: bool = False,
    ids: CocoIds | None = None,
) -> int:
    """Write the format that `path` names and return the number of detections.

    What was at `path` stays until the new output is complete.
    """
    check_destination(path)
    match _format(path):
        case ".zip":
            return submission.write_submission(path, detections, classes, upright)
        case ".json":
            return coco_results.write_results(path, detections, classes, upright, ids)
    return task1.write_detections(path, detections, classes, upright)


def read_detections(path: Path, read_ids: ReadIds | None = None) -> Detections:
    """Read a folder of Task files or one of them, a zip of them, or COCO results."""
    if not path.exists():
        raise AerodetError(f"{path}: no such file or folder.")
    if path.is_file() and path.suffix.lower() == ".txt":
        return task1.read_files([path], path)
    match _format(path):
        case ".zip":
            return submission.read_submission(path)
        case ".json":
            return coco_results.read_results(path, read_ids)
    return task1.read_files(path.glob("*"), path)
