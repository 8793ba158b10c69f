"""The one place that decides whether an output may replace a file.

A file is replaced only if aerodet wrote it as the same `kind` of output and nobody has changed it
since, or with `overwrite`. An input never is. A command calls `check_output` before any work, and
writes through `writing`.
"""

import html
import os
import re
import secrets
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count
from pathlib import Path

from aerodet.checksums import SIDECAR, Kind, add_checksum, files_of, format_of, kind_of
from aerodet.errors import AerodetError

AnyPath = str | os.PathLike[str]
Identity = tuple[int, int] | str | None

# GDAL reads these together with a raster or a Shapefile of the same name.
_SIDECARS = (".prj", ".dbf", ".shx", ".cpg", ".wld", ".tfw", ".pgw", ".jgw", ".j2w", ".rpb")
_ADDED_SIDECARS = (".aux.xml", ".ovr", ".msk", "-wal")
_BINARY = (".dbf", ".gpkg", ".jpeg", ".jpg", ".onnx", ".png", ".shp", ".zip")
_ADVICE = "Choose another name for the output"


def check_output(
    path: AnyPath | None,
    inputs: Iterable[AnyPath | None] = (),
    *,
    overwrite: bool = False,
    kind: Kind = "",
) -> None:
    """Raise unless the file `path` may be written. None stands for an option that is not given.

    `inputs` are the files and folders that the command reads. Any file in such a folder counts as
    an input, except an unchanged output.
    """
    check_outputs([] if path is None else [Path(path)], inputs, overwrite=overwrite, kind=kind)


def check_outputs(
    paths: Iterable[Path],
    inputs: Iterable[AnyPath | None] = (),
    *,
    overwrite: bool = False,
    kind: Kind = "",
) -> None:
    """Like `check_output`, for many files at once. The inputs are scanned only once."""
    replaced: set[Identity] = set()
    foreign: set[Identity] = set()
    objections: list[str] = []
    for target in map(_target, paths):
        folder = next(folder for folder in _real(target).parents if folder.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise AerodetError(f"{target}: cannot be written, as {folder} is no writable folder.")
        present = [file for file in files_of(target) if file.exists()]
        if not all(file.is_file() for file in present):
            raise AerodetError(f"{target}: is not a file. Choose another name.")
        replaced.update(map(_identity, present))
        if present and (objection := _objection(target, kind)) is not None:
            foreign.update(map(_identity, present))
            objections += filter(None, [objection])
    for source in (Path(source) for source in inputs if replaced and source is not None):
        if _identity(source) in replaced:
            raise AerodetError(f"{source}: is an input, which is never replaced. {_ADVICE}.")
        for file in _input_files(source) if foreign else ():
            if _identity(file) in foreign:
                raise AerodetError(
                    f"{file}: belongs to the input {source}, so it is never replaced. {_ADVICE}."
                )
    if objections and not overwrite:
        raise AerodetError(f"{objections[0]} {_ADVICE}, or replace it with --overwrite.")


@contextmanager
def writing(path: AnyPath, *, overwrite: bool = False, kind: Kind = "") -> Iterator[Path]:
    """Yield a temporary path, whose file becomes `path` if the block ends without error."""
    with writing_all([Path(path)], overwrite=overwrite, kind=kind) as [partial]:
        yield partial


def write_output(path: AnyPath, text: str, *, overwrite: bool = False, kind: Kind = "") -> None:
    """Write UTF-8 text as an output."""
    if format_of(Path(path)) in _BINARY:
        raise AerodetError(f"{path}: this output is text. {_ADVICE}, with another suffix.")
    with writing(path, overwrite=overwrite, kind=kind) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


@contextmanager
def writing_all(
    paths: Sequence[Path], *, overwrite: bool = False, kind: Kind = ""
) -> Iterator[list[Path]]:
    """Like `writing`, for several files that belong together.

    If an earlier file is edited while the block runs, it stays. The new ones are then kept in
    another folder, which the error gives.
    """
    check_outputs(paths, overwrite=overwrite, kind=kind)
    targets = list(map(_target, paths))
    with ExitStack() as stack:
        neighbours = {real.parent: real for real in map(_real, targets)}
        staging = {key: stack.enter_context(_staging(real)) for key, real in neighbours.items()}
        partials = [staging[_real(target).parent] / target.name for target in targets]
        yield partials
        for partial in partials:
            add_checksum(partial, kind)
        try:
            check_outputs(paths, overwrite=overwrite, kind=kind)
            for partial, target in zip(partials, targets, strict=True):
                _move(partial, target)
        # Windows does not let a file be replaced while another program has it open.
        except (AerodetError, OSError) as error:
            kept = _move_aside(partials, targets[0])
            raise AerodetError(f"{str(error).rstrip('.')}. The new output is in {kept}.") from None


@contextmanager
def _staging(file: Path) -> Iterator[Path]:
    """Yield a temporary folder beside a file, in which it can have its final name and sidecars."""
    outer = file.with_name(f".{file.name}.partial")
    shutil.rmtree(outer, ignore_errors=True)  # left by a process that was killed
    # If that process is still running, it fails instead of taking this one's half-written file.
    (folder := outer / secrets.token_hex(4)).mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            outer.rmdir()


def _real(path: Path) -> Path:
    """Return where a path leads through symbolic links. Without any, it stays as it was given."""
    real = Path(os.path.realpath(path))
    if real.is_symlink():
        raise AerodetError(f"{path}: is a link that leads back to itself.")
    return path if real == path.absolute() else real


def _target(path: Path) -> Path:
    """Return a link's target, which the sidecars are named after, if it has the same format."""
    real = _real(path)
    return real if format_of(real) == format_of(path) else path


def _objection(target: Path, kind: Kind) -> str | None:
    """Return why a file must stay; None for an unchanged output of `kind`, "" if it is empty."""
    if format_of(target) == ".gpkg" and _is_being_edited(target):
        return f"{target}: is open for editing in another program, or has edits that are pending."
    if (present := kind_of(target)) is not None:
        return None if present == kind else f"{target}: holds another kind of aerodet's output."
    files = [target, *(file for file in files_of(target) if file.suffix != SIDECAR)]
    if filled := [file for file in files if file.exists() and file.stat().st_size]:
        return f"{filled[0]}: was changed since aerodet wrote it, or is not aerodet's."
    return ""


def _is_being_edited(geopackage: Path) -> bool:
    wal, _, journal = stale_after(geopackage)
    if any(file.exists() and file.stat().st_size for file in (wal, journal)):
        return True
    if not wal.exists():
        return False
    # A program that only read the file may have left an empty log. One that has it open locks it.
    try:
        with closing(sqlite3.connect(geopackage, timeout=0)) as database:
            database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK")
    except sqlite3.Error:
        return True
    return False


def stale_after(target: Path) -> list[Path]:
    """Return the journals and indexes that would corrupt a new file of this name."""
    match format_of(target):
        case ".gpkg":
            return [Path(f"{_real(target)}{ending}") for ending in ("-wal", "-shm", "-journal")]
        case ".shp":
            return [target.with_suffix(suffix) for suffix in (".qix", ".sbn", ".sbx", ".qpj")]
    return []


def _identity(path: Path) -> Identity:
    """Return a key that is equal for all names of a file, such as links or another letter case."""
    try:
        status = path.stat()
    except (OSError, ValueError):  # a benchmark's name, or a URL
        return None
    # Some network drives on Windows give every file the number 0.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.normcase(path.resolve())


def _input_files(source: Path) -> Iterator[Path]:
    """Yield a file's sidecars, a VRT's sources, or all that is in a folder, following links."""
    if os.path.isfile(source):  # noqa: PTH113  (a URL may be too long for a name)
        yield from map(source.with_suffix, _SIDECARS)
        yield from (Path(f"{source}{ending}") for ending in _ADDED_SIDECARS)
        if source.suffix.lower() == ".vrt":
            for name in re.findall(rb"<SourceFilename[^>]*>([^<]+)", source.read_bytes()):
                file = source.parent / html.unescape(os.fsdecode(name))
                yield from (file, *map(file.with_suffix, _SIDECARS))
    seen = set()
    for folder, below, names in os.walk(source, followlinks=True):
        if (identity := _identity(Path(folder))) in seen:
            below.clear()
        else:
            seen.add(identity)
            yield from (Path(folder, name) for name in names)


def _move(partial: Path, target: Path) -> None:
    for stale in stale_after(target):
        stale.unlink(missing_ok=True)
    for new, old in zip(files_of(partial), files_of(target), strict=True):
        new.replace(_real(old))


def _move_aside(partials: Sequence[Path], target: Path) -> Path:
    """Move finished files into a new folder beside their target, and return it."""
    (folder := unused_name(target)).mkdir()
    for file in (file for partial in partials for file in files_of(partial) if file.exists()):
        shutil.move(file, folder)
    return folder


def unused_name(target: Path) -> Path:
    """Return an unused folder name beside an output, for new files that could not replace it."""
    names = (f"{target.stem}_new{n if n > 1 else ''}" for n in count(1))
    return next(path for path in map(target.with_name, names) if not os.path.lexists(path))
