"""The one place that decides whether an output may replace a file.

A file is replaced only if aerodet wrote it and nobody has changed it since, or with `overwrite`.
An input never is. A command calls `check_output` before any work, and writes through `writing`.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from aerodet.checksums import add_checksum, files_of, is_unchanged
from aerodet.errors import AerodetError

AnyPath = str | os.PathLike[str]

# GDAL reads these together with a raster or a Shapefile of the same name.
_SIDECARS = (".prj", ".dbf", ".shx", ".cpg", ".wld", ".tfw", ".pgw", ".jgw", ".j2w", ".rpb")
_ADDED_SIDECARS = (".aux.xml", ".ovr", ".msk", "-wal")


def check_output(
    path: AnyPath | None, inputs: Iterable[AnyPath | None] = (), *, overwrite: bool = False
) -> None:
    """Raise unless the file `path` may be written. None stands for an option that is not given.

    `inputs` are the files and folders that the command reads. Any file in such a folder counts as
    an input, except an unchanged output.
    """
    if path is None:
        return
    target = _target(Path(path))
    folder = next(folder for folder in target.parents if folder.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise AerodetError(f"{path}: cannot be written, as {folder} is not a writable folder.")
    if not (present := [file for file in files_of(target) if file.exists()]):
        return
    if not all(file.is_file() for file in present):
        raise AerodetError(f"{path}: is not a file. Choose another name.")
    sources = [Path(source) for source in inputs if source is not None]
    objection = _objection(target)
    identities = set(map(_identity, present))
    for source in _with_contents(sources) if objection else sources:
        if _identity(source) in identities:
            raise AerodetError(
                f"{source}: is an input and is never replaced. Choose another name for the output."
            )
    if objection and not overwrite:
        raise AerodetError(f"{objection} Choose another name, or replace it with --overwrite.")


@contextmanager
def writing(path: AnyPath, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path, whose file becomes `path` if the block ends without error."""
    with writing_all([Path(path)], overwrite=overwrite) as [partial]:
        yield partial


def write_output(path: AnyPath, text: str, *, overwrite: bool = False) -> None:
    """Write UTF-8 text as an output."""
    with writing(path, overwrite=overwrite) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


@contextmanager
def writing_all(paths: Sequence[Path], *, overwrite: bool = False) -> Iterator[list[Path]]:
    """Like `writing`, for several files that belong together.

    If an earlier file is edited while the block runs, it stays. The new ones are then kept under
    another name, which the error gives.
    """
    for path in paths:
        check_output(path, overwrite=overwrite)
    targets = list(map(_target, paths))
    # Inside a temporary folder the files have their final names, which a Shapefile needs.
    staging = {target.parent: target.with_name(f".{target.name}.partial") for target in targets}
    with ExitStack() as stack:
        for folder in staging.values():
            shutil.rmtree(folder, ignore_errors=True)  # left by a process that was killed
            folder.mkdir(parents=True)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        partials = [staging[target.parent] / target.name for target in targets]
        yield partials
        for partial in partials:
            add_checksum(partial)
        try:
            for path in paths:
                check_output(path, overwrite=overwrite)
            for partial, target in zip(partials, targets, strict=True):
                _move(partial, target)
        # Windows does not let a file be replaced while another program has it open.
        except (AerodetError, PermissionError) as error:
            kept = _keep(partials, targets[0])
            raise AerodetError(f"{error} The new output is kept as {kept}.") from None


def _target(path: Path) -> Path:
    """Return the file that a symbolic link points to, so that the link stays."""
    target = Path(os.path.realpath(path)) if path.is_symlink() else path.absolute()
    if target.is_symlink():
        raise AerodetError(f"{path}: is a link that leads back to itself.")
    if target.suffix.lower() != path.suffix.lower():
        raise AerodetError(f"{path}: is a link to {target}, which has another suffix.")
    return target


def _objection(target: Path) -> str | None:
    """Say what would be lost by replacing an output, if anything."""
    if target.suffix.lower() == ".gpkg" and any(map(Path.exists, _stale_after(target))):
        return f"{target}: is open for editing in another program, or has edits that are pending."
    content = [file for file in files_of(target) if file.suffix != ".checksum"]
    present = [file for file in content if file.exists() and file.stat().st_size]
    if not present or is_unchanged(target):
        return None
    name = target if target in present else present[0]
    return f"{name}: already exists, and was changed since aerodet wrote it or is not aerodet's."


def _stale_after(target: Path) -> list[Path]:
    """Return the journals and indexes that would corrupt a new file of this name."""
    match target.suffix.lower():
        case ".gpkg":
            return [Path(f"{target}{ending}") for ending in ("-wal", "-shm", "-journal")]
        case ".shp":
            return [target.with_suffix(suffix) for suffix in (".qix", ".sbn", ".sbx", ".qpj")]
    return []


def _identity(path: Path) -> tuple[int, int] | None:
    """Equal for all the names of a file: links, and other spellings where case does not matter."""
    try:
        status = path.stat()
    except (OSError, ValueError):  # a benchmark's name, or an address
        return None
    return status.st_dev, status.st_ino


def _with_contents(sources: Iterable[Path]) -> Iterator[Path]:
    """Yield files with their sidecars, and all that is in folders, following links."""
    seen = set()
    for source in sources:
        if source.is_file():
            yield source
            yield from map(source.with_suffix, _SIDECARS)
            yield from (Path(f"{source}{ending}") for ending in _ADDED_SIDECARS)
        for folder, below, names in os.walk(source, followlinks=True):
            if (identity := _identity(Path(folder))) in seen:
                below.clear()
            else:
                seen.add(identity)
                yield from (Path(folder, name) for name in names)


def _move(partial: Path, target: Path) -> None:
    for stale in _stale_after(target):
        stale.unlink(missing_ok=True)
    for new, old in zip(files_of(partial), files_of(target), strict=True):
        new.replace(old)


def _keep(partials: Sequence[Path], target: Path) -> Path:
    """Move finished files into a new folder beside their target, and return where they are."""
    names = (f"{target.stem}_new{n if n > 1 else ''}" for n in count(1))
    folder = next(path for path in map(target.with_name, names) if not os.path.lexists(path))
    folder.mkdir()
    for file in (file for partial in partials for file in files_of(partial) if file.exists()):
        shutil.move(file, folder)
    return folder / target.name if len(partials) == 1 else folder
