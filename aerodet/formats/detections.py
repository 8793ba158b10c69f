"""Detection files of any format, told apart by their suffix."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from aerodet.errors import AerodetError
from aerodet.formats import coco_results, features, map_reading, maps, submission, task1
from aerodet.formats.choices import LabelOptions
from aerodet.formats.class_names import listing
from aerodet.formats.coco_results import CocoIds, ReadIds
from aerodet.formats.detection_set import Detections
from aerodet.formats.stored_thresholds import read_thresholds, write_thresholds
from aerodet.geometry.objects import Objects
from aerodet.outputs import AnyPath, check_outputs

_CHOICES = (
    "a folder (DOTA's Task files), a .zip (DOTA submission), a .json (COCO results) or, for a map, "
    "a .gpkg, .geojson, .shp or .csv"
)


def _format(path: Path) -> str:
    """Return the suffix, or an empty string for a folder, such as `results` or `dota_v1.5`."""
    suffix = path.suffix.lower()
    if path.is_dir() or not suffix[1:].isalpha():
        return ""
    if suffix not in (".zip", ".json", *maps.SUFFIXES):
        raise AerodetError(f"{path}: {suffix} is not supported for detections. Give {_CHOICES}.")
    return suffix


def is_folder(path: Path) -> bool:
    return not _format(path)


def is_map(path: Path) -> bool:
    return _format(path) in maps.SUFFIXES


def check_destination(
    path: Path,
    images: Iterable[str] = (),
    *,
    on_map: bool = False,
    inputs: Iterable[AnyPath | None] = (),
    overwrite: bool = False,
) -> None:
    """Refuse, before any work is done, what `write_detections` would refuse for these image ids.

    `on_map` says that the images' georeferences will be available. `inputs` and `overwrite`
    are as in `check_output`.
    """
    if is_folder(path) and path.is_file():
        raise AerodetError(f"{path}: is a file. Give {_CHOICES}.")
    if _format(path) == ".zip":
        submission.check_ids(path, images)
    if is_map(path) and not on_map:
        raise AerodetError(f"{path}: only `aerodet predict` has the rasters that a map needs.")
    if _format(path) == ".shp" and path.suffix != ".shp":
        raise AerodetError(f"{path}: a Shapefile's name must end in .shp, in lower case.")
    if _format(path) in (".gpkg", ".shp"):
        features.check_gdal_path(path)
    files = (task1.files_in(path) or [path / task1.file_name("any")]) if is_folder(path) else [path]
    check_outputs(files, inputs, overwrite=overwrite)


def write_detections(
    path: Path,
    detections: Iterable[tuple[str, Objects]],
    classes: Sequence[str],
    *,
    upright: bool = False,
    ids: CocoIds | None = None,
    georeferences: maps.Georeferences | None = None,
    mosaics: Mapping[str, str] | None = None,
    footprints: maps.Footprints = list,
    thresholds: Mapping[str, float] | None = None,
    overwrite: bool = False,
) -> int:
    """Write the format that `path` names and return the number of detections.

    What was at `path` stays until the new output is complete. A map needs `georeferences`, and
    takes `mosaics` and `footprints` as `write_map` does. The other formats store `thresholds`, each
    class's minimum confidence.
    """
    check_destination(path, on_map=georeferences is not None, overwrite=overwrite)
    if is_map(path):
        return maps.write_map(
            path,
            detections,
            classes,
            georeferences or {},
            upright,
            mosaics=mosaics,
            footprints=footprints,
            overwrite=overwrite,
        )
    match _format(path):
        case ".zip":
            count = submission.write_submission(
                path, detections, classes, upright, overwrite=overwrite
            )
        case ".json":
            count = coco_results.write_results(
                path, detections, classes, upright, ids, overwrite=overwrite
            )
        case _:
            count = task1.write_detections(path, detections, classes, upright, overwrite=overwrite)
    write_thresholds(path, thresholds)
    return count


def located(path: Path) -> Path:
    """Return the detections at a path. In a folder without Task files, they are its one map."""
    if not path.exists():
        raise AerodetError(f"{path}: no such file or folder.")
    if not path.is_dir() or task1.files_in(path):
        return path
    map_files = [file for file in sorted(path.glob("[!.]*")) if features.is_vector_file(file)]
    if len(map_files) == 1 and is_map(map_files[0]):
        return map_files[0]
    advice = (
        f"Give one of its maps: {listing((file.name for file in map_files), len(map_files))}."
        if map_files
        else f"If it holds labels or pre-labels, `aerodet check {path}` counts them."
    )
    raise AerodetError(f"{path}: no Task1_<class>.txt or Task2_<class>.txt files found. {advice}")


def read_detections(
    path: Path,
    read_ids: ReadIds | None = None,
    images: Mapping[str, Path] | None = None,
    *,
    ids_as_names: bool = False,
    heading: bool = False,
) -> Detections:
    """Read a folder of Task files or one of them, a zip of them, COCO results or a map.

    A map is read into the pixels of `images`, given by id. `ids_as_names` lets the numbers in
    COCO results stand for classes. With `heading`, each box's first side is its front, unless a
    map's attribute names another.
    """
    read = partial(_read, path, read_ids, images, ids_as_names)
    detections = LabelOptions(heading=heading).apply(read)
    if not heading:
        return detections
    if detections.upright and detections.images:
        raise AerodetError(
            f"{path}: holds horizontal boxes, which have no front. Leave out --heading."
        )
    return detections._replace(
        images={n: part.with_fronts() for n, part in detections.images.items()}
    )


def _read(
    path: Path, read_ids: ReadIds | None, images: Mapping[str, Path] | None, ids_as_names: bool
) -> Detections:
    path = located(path)
    if path.is_file() and path.suffix.lower() == ".txt":
        return task1.read_paths([path], path)._replace(thresholds=read_thresholds(path.parent))
    if is_map(path):
        if images is None:
            raise AerodetError(f"{path}: a map cannot be read without its rasters.")
        return map_reading.read_map(path, images)
    match _format(path):
        case ".zip":
            detections = submission.read_submission(path)
        case ".json":
            detections = coco_results.read_results(path, read_ids, ids_as_names)
        case _:
            detections = task1.read_paths(path.glob("*"), path)
    return detections._replace(thresholds=read_thresholds(path))
