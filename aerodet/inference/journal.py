"""The progress of a prediction job, so that a stopped one need not begin again.

It is an SQLite file whose `user_version` is the format version. `settings` holds one JSON object.
`views` holds, by a key that names a view and its files' state, a NumPy `.npy` table with a row per
detection: its window (4 columns), corners (8), score and class number.
"""

import io
import json
import logging
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from aerodet.errors import AerodetError
from aerodet.geometry.objects import Objects
from aerodet.inference.backend import file_state
from aerodet.inference.predictor import Result
from aerodet.inference.views import View
from aerodet.scenes.raster import Raster
from aerodet.scenes.tiles import Window

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Journal:
    """The results of views. What was found under other `settings` is dropped."""

    def __init__(self, path: Path, settings: Mapping[str, Any], classes: Sequence[str]) -> None:
        self.path, self.classes = path, list(classes)
        self._numbers = {name: number for number, name in enumerate(classes)}
        self._states: dict[Any, str] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._explained():
            self._file = sqlite3.connect(path, timeout=0, check_same_thread=False)
            # The lock keeps a second job off the same output until this one ends or is killed.
            self._file.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;"
                "PRAGMA synchronous = NORMAL"
            )
            (version,) = self._file.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                self._file.close()
                raise AerodetError(f"{path} is from a newer aerodet. Upgrade, or delete the file.")
            self._file.executescript(
                f"PRAGMA user_version = {FORMAT_VERSION};"
                "CREATE TABLE IF NOT EXISTS settings (json TEXT);"
                "CREATE TABLE IF NOT EXISTS views (key TEXT PRIMARY KEY, found BLOB)"
            )
            self._adopt(settings)

    def has(self, view: View) -> bool:
        return self._fetch(view) is not None

    def get(self, view: View) -> Result:
        table = np.load(io.BytesIO(self._fetch(view) or b""))
        names = np.array(self.classes)[table[:, 13].astype(int)]
        found = Objects.from_corners(table[:, 4:12], names, table[:, 12])
        windows = [Window(*edges) for edges in table[:, :4].astype(int).tolist()]
        runs = groupby(range(len(table)), windows.__getitem__)
        parts = [(window, found[list(rows)]) for window, rows in runs]
        return Result(view.image_id, [(view.window, Objects.empty()), *parts])

    def put(self, views: Sequence[View], results: Sequence[Result]) -> None:
        """Store a batch's results, all or none."""
        rows = [
            (self._key(view), self._encoded(result))
            for view, result in zip(views, results, strict=True)
            if not result.error
        ]
        with self._explained(), self._file:
            self._file.executemany("INSERT OR REPLACE INTO views VALUES (?, ?)", rows)

    def close(self, *, keep: bool) -> None:
        self._file.close()
        if not keep:
            self.path.unlink()

    def _adopt(self, settings: Mapping[str, Any]) -> None:
        for (text,) in self._file.execute("SELECT json FROM settings").fetchall():
            before = json.loads(text)
            if changed := [key for key in before if settings.get(key, before[key]) != before[key]]:
                logger.info("%s changed since the stopped job, so it starts again.", changed[0])
                self._file.execute("DELETE FROM views")
        with self._file:
            self._file.execute("DELETE FROM settings")
            self._file.execute("INSERT INTO settings VALUES (?)", [json.dumps(settings)])

    def _key(self, view: View) -> str:
        if view.image_id not in self._states:
            with Raster(str(view.image)) as raster:
                states = json.dumps(sorted(map(file_state, raster.files)))
            self._states[view.image_id] = sha256(states.encode()).hexdigest()
        return json.dumps([view.image_id, self._states[view.image_id], *view.window, *view.shape])

    def _fetch(self, view: View) -> bytes | None:
        with self._explained():
            query = self._file.execute("SELECT found FROM views WHERE key = ?", [self._key(view)])
            return next((found for (found,) in query), None)

    def _encoded(self, result: Result) -> bytes:
        tables = [
            np.column_stack(
                [
                    np.tile(window, (len(found), 1)),
                    found.corners.reshape(-1, 8),
                    found.scores,
                    [self._numbers[name] for name in found.classes.tolist()],
                ]
            )
            for window, found in result.parts
        ]
        np.save(buffer := io.BytesIO(), np.concatenate(tables))
        return buffer.getvalue()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            cause = "another job is writing this output" if busy else f"{error}"
            raise AerodetError(f"{self.path}, which records the job's progress: {cause}.") from None
