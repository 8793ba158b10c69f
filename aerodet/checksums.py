"""The checksum by which aerodet knows an output as its own and unchanged.

It is stored inside the file, where other programs ignore it, so it survives copying and moving.
Only a format without room for it, such as CSV, gets a hidden file beside the output.
"""

import hashlib
import marshal
import os
import re
import sqlite3
import zlib
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

TASK_FILE = re.compile(r"task([12])_(.+)\.txt", re.IGNORECASE)
"""The name of one of DOTA's results files, with the task and the class."""
SIDECAR = ".checksum"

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


def _white_space(checksum: bytes) -> bytes:
    """JSON has no comments, and a list of COCO results has no place for another key."""
    return f"{int(checksum, 16):064b}\n".encode().translate(bytes.maketrans(b"01", b" \t"))


def _decimals(checksum: bytes) -> bytes:
    """More decimals of the last coordinate, too far down to change its value."""
    return b"%036d\n" % int(checksum, 16)


# By format: how many of the file's last bytes give way, and to what.
_ENDINGS: dict[str, tuple[int, Callable[[bytes], bytes]]] = {
    ".dbf": (0, lambda checksum: checksum),
    ".geojson": (0, _white_space),
    ".html": (0, lambda checksum: b"<!-- %s %s -->\n" % (_KEY, checksum)),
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


def add_checksum(path: Path) -> None:
    """Mark a complete output as aerodet's."""
    holder, *others = files_of(path)
    if format_of(holder) == ".gpkg":
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE gpkg_contents SET description = ?", [_description(database)])
    elif format_of(holder) not in _ENDINGS:
        holder.write_bytes(_checksum(path, path.stat().st_size, []))
    elif size := holder.stat().st_size:
        dropped, ending = _ENDINGS[format_of(holder)]
        checksum = _checksum(holder, size - dropped, others)
        with holder.open("r+b") as file:
            file.seek(size - dropped)
            file.write(ending(checksum))


def is_unchanged(path: Path) -> bool:
    """Whether aerodet wrote this output and nobody has changed its content since."""
    holder, *others = files_of(path)
    try:
        if format_of(holder) == ".gpkg":
            with closing(open_unchanging(path)) as database:
                stored = database.execute("SELECT DISTINCT description FROM gpkg_contents")
                return stored.fetchall() == [(_description(database),)]
        if format_of(holder) not in _ENDINGS:
            return holder.read_bytes() == _checksum(path, path.stat().st_size, [])
        if format_of(holder) == "task" and not holder.stat().st_size:
            return True  # a class without detections
        _, ending = _ENDINGS[format_of(holder)]
        size = holder.stat().st_size - len(ending(b"0" * 16))
        with holder.open("rb") as file:
            file.seek(size)
            return file.read() == ending(_checksum(holder, size, others))
    except (OSError, sqlite3.Error, UnicodeError):
        return False


def open_unchanging(path: Path) -> sqlite3.Connection:
    """Open a GeoPackage for reading, without creating any file beside it."""
    return sqlite3.connect(f"file:{quote(os.fsencode(path), safe='')}?immutable=1", uri=True)


def _checksum(path: Path, size: int, others: list[Path]) -> bytes:
    """Return 16 hexadecimal digits for the first `size` bytes of a file, and all of `others`."""
    digest = hashlib.sha256()
    for part, length in [(path, size), *((other, other.stat().st_size) for other in others)]:
        with part.open("rb") as file:
            for start in range(0, length, _BLOCK):
                digest.update(file.read(min(_BLOCK, length - start)))
    return digest.hexdigest()[:16].encode()


def _description(database: sqlite3.Connection) -> str:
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
    return f"{_KEY.decode()} {digest.hexdigest()[:16]}"
