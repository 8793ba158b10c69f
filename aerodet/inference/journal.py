"""The progress of a prediction job, so that a stopped one need not begin again.

It is an SQLite file whose `user_version` is the format version. `settings` holds one JSON object.
`views` holds, by a key that names a view and its files' state, a NumPy `.npy` table with a row per
detection: its window (4 columns), corners (8), score and class number. The CRC-32 of the table's
values may follow it.
"""

import io
import json
import logging
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256
from itertools import groupby
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from aerodet.errors import AerodetError
from aerodet.geometry.boxes import Floats
from aerodet.geometry.objects import Objects
from aerodet.inference.predictor import Result
from aerodet.inference.views import View
from aerodet.scenes.tiles import Window

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class _DamagedError(AerodetError):
    """The file is not a valid progress file."""


class Journal:
    """The results of views. Those made with other `settings`, or damaged, are dropped.

    `versions` gives each image's `Raster.version`, by id.
    """

    def __init__(
        self,
        path: Path,
        settings: Mapping[str, Any],
        classes: Sequence[str],
        versions: Mapping[Any, Any],
    ) -> None:
        self.path, self.classes = path, list(classes)
        self._numbers = {name: number for number, name in enumerate(classes)}
        self._states = {k: sha256(json.dumps(v).encode()).hexdigest() for k, v in versions.items()}
        self._partial: dict[str, Result] = {}  # of views that lack a raster; these are not stored
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._open(settings)
        except (_DamagedError, ValueError, TypeError):
            logger.warning("%s is damaged, so the job starts from the beginning.", path)
            self.close(keep=False)
            self._open(settings)

    def has(self, view: View) -> bool:
        return self._fetch(view) is not None

    def get(self, view: View) -> Result:
        if self._partial and (result := self._partial.get(self._key(view))):
            return result
        if (table := self._fetch(view)) is None:
            raise AerodetError(f"{self.path} was damaged during the job. Run the command again.")
        names = np.array(self.classes)[table[:, 13].astype(int)]
        detections = Objects.from_corners(table[:, 4:12], names, table[:, 12])
        windows = [Window(*edges) for edges in table[:, :4].astype(int).tolist()]
        runs = groupby(range(len(table)), windows.__getitem__)
        parts = [(window, detections[list(rows)]) for window, rows in runs]
        return Result(view.image_id, [(view.window, Objects.empty()), *parts])

    def put(self, views: Sequence[View], results: Sequence[Result]) -> None:
        """Store a batch's results, all or none."""
        rows = []
        for view, result in zip(views, results, strict=True):
            if result.missing:
                self._partial[self._key(view)] = result
            elif not result.error:
                rows.append((self._key(view), self._encoded(result)))
        with self._clear_errors(), self._file:
            self._file.executemany("INSERT OR REPLACE INTO views VALUES (?, ?)", rows)

    def forget(self, views: Iterable[View]) -> None:
        keys = ([self._key(view)] for view in views)
        with self._clear_errors(), self._file:
            self._file.executemany("DELETE FROM views WHERE key = ?", keys)

    def close(self, *, keep: bool) -> None:
        self._file.close()
        if not keep:
            for ending in "", "-wal":
                Path(f"{self.path}{ending}").unlink(missing_ok=True)

    def _open(self, settings: Mapping[str, Any]) -> None:
        with self._clear_errors():
            self._file = sqlite3.connect(self.path, timeout=0, check_same_thread=False)
            # The lock keeps a second job off the same output until this one ends or is killed.
            self._file.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;"
                "PRAGMA synchronous = NORMAL"
            )
            (version,) = self._file.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                self._file.close()
                raise AerodetError(
                    f"{self.path} is from a newer aerodet. Upgrade, or delete the file."
                )
            if self._file.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
                raise _DamagedError
            self._file.executescript(
                f"PRAGMA user_version = {FORMAT_VERSION};"
                "CREATE TABLE IF NOT EXISTS settings (json TEXT);"
                "CREATE TABLE IF NOT EXISTS views (key TEXT PRIMARY KEY, found BLOB)"
            )
            self._store_settings(settings)

    def _store_settings(self, settings: Mapping[str, Any]) -> None:
        for (text,) in self._file.execute("SELECT json FROM settings").fetchall():
            before = dict(json.loads(text))
            if changed := [key for key in before if settings.get(key, before[key]) != before[key]]:
                logger.info("%s changed since the stopped job, so it starts again.", changed[0])
                self._file.execute("DELETE FROM views")
        with self._file:
            self._file.execute("DELETE FROM settings")
            self._file.execute("INSERT INTO settings VALUES (?)", [json.dumps(settings)])

    def _key(self, view: View) -> str:
        state = self._states[view.image_id]
        if not view.scene.as_stored:
            names = view.scene.members_in(view.window) if len(view.scene.members) > 1 else []
            states = [self._states[name] for name in names] or [state]
            state = sha256(json.dumps([view.scene.grid, states]).encode()).hexdigest()
        return json.dumps([view.image_id, state, *view.window, *view.shape])

    def _fetch(self, view: View) -> Floats | None:
        """Return a view's table, unless it is missing or damaged."""
        with self._clear_errors():
            query = self._file.execute("SELECT found FROM views WHERE key = ?", [self._key(view)])
            row = query.fetchone()
        if row is None:
            return None
        try:
            table = np.lib.format.read_array(buffer := io.BytesIO(row[0]))
        except (ValueError, TypeError, SyntaxError, TokenError, MemoryError):
            return None
        valid = table.shape[1:] == (14,) and buffer.read() in (b"", _checksum(table))
        return table if valid else None

    def _encoded(self, result: Result) -> bytes:
        tables = [
            np.column_stack(
                [
                    np.tile(window, (len(detections), 1)),
                    detections.corners.reshape(-1, 8),
                    detections.scores,
                    [self._numbers[name] for name in detections.classes.tolist()],
                ]
            )
            for window, detections in result.parts
        ]
        np.save(buffer := io.BytesIO(), table := np.concatenate(tables))
        return buffer.getvalue() + _checksum(table)

    @contextmanager
    def _clear_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            cause = "another job is writing this output" if code == sqlite3.SQLITE_BUSY else error
            damaged = code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
            kind = _DamagedError if damaged else AerodetError
            raise kind(f"{self.path}, which records the job's progress: {cause}.") from None


def _checksum(table: Floats) -> bytes:
    return zlib.crc32(table.tobytes()).to_bytes(4)
