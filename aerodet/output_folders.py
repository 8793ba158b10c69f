"""The rules of `aerodet.outputs` for an output that is a whole folder, such as a data set.

One hidden file lists the checksums of all the others, since tools that read every file in a folder
of labels would fail on a checksum file beside each.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from aerodet.errors import AerodetError
from aerodet.files import read_json
from aerodet.outputs import AnyPath, check_output, stale_after, unused_name

_LIST = ".aerodet.checksums"
_LINK = "link"
_THUMBNAILS = ("Thumbs.db", "desktop.ini")
_ADVICE = "Choose another folder for the output"


def check_folder(
    folder: Path, inputs: Iterable[AnyPath | None] = (), *, overwrite: bool = False
) -> None:
    """Raise unless the folder is new, empty or an unchanged output, and holds none of `inputs`."""
    check_output(folder / _LIST, overwrite=True)
    if not (present := _visible(folder)):
        return
    real = folder.resolve()
    for source in (Path(source) for source in inputs if source and os.path.lexists(source)):
        if any(path.resolve().is_relative_to(real) for path in (source, source.parent)):
            raise AerodetError(f"{folder}: holds the input {source}. {_ADVICE}.")
    if overwrite:
        return
    listed = _listed(folder)
    for name in sorted(present | listed.keys()):
        if name not in present or name not in listed or listed[name] != _checksum(folder / name):
            fault = "changed" if name in present else "deleted"
            fault = f"was {fault} since aerodet wrote it" if name in listed else "is not aerodet's"
            raise AerodetError(
                f"{folder / name}: {fault}. {_ADVICE}, or write there with --overwrite."
            )


@contextmanager
def writing_folder(folder: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary folder, whose files replace the earlier output if the block succeeds.

    Other files stay, even with `overwrite`, unless a new one has their name. If the earlier output
    is edited while the block runs, the new one is kept in another folder, which the error gives.
    """
    check_folder(folder, overwrite=overwrite)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(prefix=".partial", dir=folder) as temporary:
            (partial := Path(temporary, "new")).mkdir()
            yield partial
            checksums = {name: _checksum(partial / name) for name in sorted(_visible(partial))}
            (partial / _LIST).write_text(json.dumps(checksums, indent=0))
            try:
                check_folder(folder, overwrite=overwrite)
            except AerodetError as error:
                kept = shutil.move(partial, unused_name(folder.resolve()))
                raise AerodetError(f"{error} The new output is in {kept}.") from None
            # A link to a folder would lead the new files elsewhere, perhaps onto an input.
            for inner in {inner for name in checksums for inner in Path(name).parents[:-1]}:
                if (folder / inner).is_symlink() or (folder / inner).is_file():
                    raise AerodetError(f"{folder / inner}: is not a plain folder. {_ADVICE}.")
            _remove_output(folder)
            for name in *checksums, _LIST:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (partial / name).replace(folder / name)
    finally:
        if is_new:
            with suppress(OSError):  # unless it is empty
                folder.rmdir()


def _visible(folder: Path) -> set[str]:
    """Return the relative paths of a folder's files and links, which are not followed."""
    paths = set()
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "."]
        names += [name for name in folders if Path(parent, name).is_symlink()]
        start = Path(parent).relative_to(folder)
        paths |= {(start / n).as_posix() for n in names if n[0] != "." and n not in _THUMBNAILS}
    return paths


def _listed(folder: Path) -> dict[str, str]:
    with suppress(AerodetError):
        if isinstance(checksums := read_json(folder / _LIST), dict):
            return checksums
    return {}


def _checksum(file: Path) -> str:
    """Return a file's checksum. A link needs none, since removing it loses nothing."""
    if file.is_symlink() or file.stat().st_nlink > 1:
        return _LINK
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:16]


def _remove_output(folder: Path) -> None:
    listed = _listed(folder)
    for name in _visible(folder) & listed.keys():
        # A hard link whose original has been deleted is the last copy of that file.
        if listed[name] != _LINK or _checksum(folder / name) == _LINK:
            for file in [folder / name, *stale_after(folder / name)]:
                file.unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):  # unless it is empty
                    (folder / parent).rmdir()
