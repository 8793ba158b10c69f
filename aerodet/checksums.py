"""Checksums that tell whether aerodet wrote an output, and whether it has changed since.

A checksum is stored inside the file, where other programs ignore it, so it survives copying and
moving. Only a format without room for it, such as CSV, gets a hidden file beside the output. The
checksum also covers the output's kind, since a map and a table of counts can have the same suffix.
"""

import hashlib
import marshal
import os
import re
import sqlite3
import zlib
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Literal, get_args
from urllib.parse import quote

TASK_FILE = re.compile(r"task([12])_(.+)\.txt", re.IGNORECASE)
"""The name of one of DOTA's results files, with the task and the class."""
SIDECAR = ".checksum"
Kind = Literal["", "counts", "labels", "score", "check"]
"""What an output holds. "" is for detections, and for any format that has only one use."""

_KEY = b"aerodet checksum"
_SHAPEFILE = (".dbf", ".shp", ".shx", ".prj", ".cpg")
_BLOCK = 1 << 20
# SQLite, GDAL and QGIS keep these tables up to date by themselves.
_BOOKKEEPING = re.compile(r"sqlite_.*|rtree_.*|gpkg_(ogr_contents|contents|extensions)")


def _png(checksum: bytes) -> bytes:
    chunks = b"tEXt" + _KEY + b"\0" + checksum, b"IEND"
    return b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)


def _onnx(checksum: bytes) -> bytes:
    """One more entry of `metadata_props`. A protobuf message may be continued."""
    entry = b"\x0a%c%s\x12%c%s" % (len(_KEY), _KEY, len(checksum), checksum)
    return b"\x72%c%s" % (len(entry), entry)


def _jpeg(checksum: bytes) -> bytes:
    """A comment, and the end of the image."""
    return b"\xff\xfe" + (len(checksum) + 2).to_bytes(2) + checksum + b"\xff\xd9"


def _white_space(checksum: bytes) -> bytes:
    """JSON has no comments, and a list of COCO results has no room for another key."""
    return f"{int(checksum, 16):064b}\n".encode().translate(bytes.maketrans(b"01", b" \t"))


def _decimals(checksum: bytes) -> bytes:
    """Extra decimal digits of the last coordinate, too small to change its value."""
    return b"%036d\n" % int(checksum, 16)


# By format: how many of the file's last bytes are replaced, and the function that gives the new.
_ENDINGS: dict[str, tuple[int, Callable[[bytes], bytes]]] = {
    ".dbf": (0, lambda checksum: checksum),
    ".geojson": (0, _white_space),
    ".html": (0, lambda checksum: b"<!-- %s %s -->\n" % (_KEY, checksum)),
    ".jpeg": (2, _jpeg),
    ".jpg": (2, _jpeg),
    ".json": (0, _white_space),
    ".onnx": (0, _onnx),
    ".png": (12, _png),
    ".yaml": (0, lambda checksum: b"# %s %s\n" % (_KEY, checksum)),
    ".zip": (2, lambda checksum: len(checksum).to_bytes(2, "little") + checksum),
    "task": (1, _decimals),
}


def format_of(path: Path) -> str:
    """Return the lower-case suffix, or "task" for one of DOTA's results files."""
    return "task" if TASK_FILE.fullmatch(path.name) else path.suffix.lower()


def files_of(path: Path) -> list[Path]:
    """Return all the files of an output. The first one holds the checksum."""
    if format_of(path) == ".shp":
        return [path.with_suffix(suffix) for suffix in _SHAPEFILE]
    if format_of(path) in (".gpkg", *_ENDINGS):
        return [path]
    return [path.with_name(f".{path.name}{SIDECAR}"), path]


def add_checksum(path: Path, kind: Kind = "") -> None:
    """Mark a complete output as aerodet's."""
    holder, *others = files_of(path)
    if format_of(holder) == ".gpkg":
        with closing(sqlite3.connect(path)) as database, database:
            description = _descriptions(database)[kind]
            database.execute("UPDATE gpkg_contents SET description = ?", [description])
    elif format_of(holder) not in _ENDINGS:
        holder.write_bytes(_checksums(path, path.stat().st_size, [])[kind])
    elif size := holder.stat().st_size:
        dropped, ending = _ENDINGS[format_of(holder)]
        checksum = _checksums(holder, size - dropped, others)[kind]
        with holder.open("r+b") as file:
            file.seek(size - dropped)
            file.write(ending(checksum))


def is_unchanged(path: Path) -> bool:
    """Whether aerodet wrote this output and nobody has changed its content since."""
    return kind_of(path) is not None


def kind_of(path: Path) -> Kind | None:
    """Return the kind of an output that `is_unchanged`, and None for any other file."""
    holder, *others = files_of(path)
    stored: object
    expected: Mapping[Kind, object]
    try:
        if format_of(holder) == ".gpkg":
            with closing(open_unchanging(path)) as database:
                query = "SELECT DISTINCT description FROM gpkg_contents"
                stored = database.execute(query).fetchall()
                expected = {kind: [(text,)] for kind, text in _descriptions(database).items()}
        elif format_of(holder) not in _ENDINGS:
            stored, expected = holder.read_bytes(), _checksums(path, path.stat().st_size, [])
        elif format_of(holder) == "task" and not holder.stat().st_size:
            return ""  # a class without detections
        else:
            _, ending = _ENDINGS[format_of(holder)]
            size = holder.stat().st_size - len(ending(b"0" * 16))
            with holder.open("rb") as file:
                file.seek(size)
                stored = file.read()
            expected = {kind: ending(c) for kind, c in _checksums(holder, size, others).items()}
    except (OSError, sqlite3.Error, UnicodeError):
        return None
    return next((kind for kind, mark in expected.items() if mark == stored), None)


def open_unchanging(path: Path) -> sqlite3.Connection:
    """Open a GeoPackage for reading, without creating any file beside it."""
    return sqlite3.connect(f"file:{quote(os.fsencode(path), safe='')}?immutable=1", uri=True)


def _by_kind(digest: "hashlib._Hash") -> dict[Kind, bytes]:
    """Return 16 hexadecimal digits for each kind that the content may be of."""
    checksums = {}
    for kind in get_args(Kind):
        (with_kind := digest.copy()).update(kind.encode())
        checksums[kind] = with_kind.hexdigest()[:16].encode()
    return checksums


def _checksums(path: Path, size: int, others: list[Path]) -> dict[Kind, bytes]:
    """Return the checksums of the first `size` bytes of a file, and all of `others`."""
    digest = hashlib.sha256()
    for part, length in [(path, size), *((other, other.stat().st_size) for other in others)]:
        with part.open("rb") as file:
            for start in range(0, length, _BLOCK):
                digest.update(file.read(min(_BLOCK, length - start)))
    return _by_kind(digest)


def _descriptions(database: sqlite3.Connection) -> dict[Kind, str]:
    """Describe a GeoPackage by its rows, since merely opening it in QGIS changes its bytes."""
    digest = hashlib.sha256()
    query = "SELECT name, sql, rootpage FROM sqlite_master WHERE type IN ('table', 'view')"
    for name, definition, has_rows in sorted(database.execute(query)):
        if _BOOKKEEPING.fullmatch(name):
            continue
        if not name.startswith("gpkg_"):
            digest.update(definition.encode())
        if has_rows:
            rows = database.execute('SELECT * FROM "{}"'.format(name.replace('"', '""')))
            while batch := rows.fetchmany(1000):
                digest.update(marshal.dumps(batch, 2))  # version 2 depends on the values alone
    return {kind: (b"%s %s" % (_KEY, text)).decode() for kind, text in _by_kind(digest).items()}
