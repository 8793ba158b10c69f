"""The confidence thresholds that go with detections in a pixel format.

Those formats hold low-confidence detections too, and have no room for anything else. So the
thresholds are in a hidden JSON file beside the output, with a digest that ties them to its content.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from aerodet.errors import AerodetError
from aerodet.files import read_json, write_text
from aerodet.formats import task1, values


def write_thresholds(output: Path, thresholds: Mapping[str, float] | None) -> None:
    """Store the thresholds of a finished output. Without any, remove those of an earlier one."""
    with suppress(OSError):  # a folder may be writable while the one above it is not
        if thresholds:
            record = {"sha256": _digest(output), "thresholds": dict(thresholds)}
            write_text(_sidecar(output), json.dumps(record))
        else:
            _sidecar(output).unlink(missing_ok=True)


def read_thresholds(output: Path) -> dict[str, float]:
    """Return each class's threshold, or nothing if none were stored for these detections."""
    with suppress(AerodetError):
        match read_json(_sidecar(output)):
            case {"sha256": digest, "thresholds": dict(stored)} if digest == _digest(output):
                return {name: values.number(value) for name, value in stored.items()}
    return {}


def _sidecar(output: Path) -> Path:
    real = output.resolve()
    return real.parent / f".{real.name}.thresholds"


def _digest(output: Path) -> str:
    digest = hashlib.sha256()
    for path in task1.files_in(output) if output.is_dir() else [output]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
