"""Reading text, JSON and YAML within limits, and replacing files, the same way everywhere."""

import json
import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from aerodet.errors import AerodetError

# The size limit of a file that holds a whole data set's labels or detections.
MAX_BYTES = 10_000_000_000
MAX_YAML_BYTES = 1_000_000
MAX_DEPTH = 100
MAX_PATH_BYTES = 1000

_MAX_NAME_BYTES = 255
# PyYAML reads `1:2:3` in base 60, in time that is quadratic in its length.
_MAX_DIGITS = 400


def check_size(location: object, size: int, limit: float) -> None:
    if size > limit:
        raise AerodetError(f"{location}: has {size:,} bytes, more than the limit of {limit:,}.")


def file_size(path: Path) -> int:
    """Return the size of an ordinary file. A device or a pipe might never end."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise AerodetError(f"{path}: is not a file.")
    return status.st_size


def checked_path(text: str) -> str:
    """Return a path that was read from a file. Refuse one that is too long or invalid."""
    with suppress(UnicodeError):
        data = os.fsencode(text)
        names = data.replace(b"\\", b"/").split(b"/")
        short = len(data) <= MAX_PATH_BYTES and max(map(len, names)) <= _MAX_NAME_BYTES
        if short and b"\0" not in data:
            return text
    raise AerodetError(
        f"{text[:60]!r} is not a path within the limit of {MAX_PATH_BYTES:,} bytes, "
        f"and {_MAX_NAME_BYTES} for a name."
    )


@contextmanager
def reading(path: Path, limit: float = math.inf) -> Iterator[None]:
    """Check a file's size against `limit`, and report errors in reading it as `AerodetError`."""
    try:
        check_size(path, file_size(path), limit)
        yield
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise AerodetError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise AerodetError(f"{path}: {error.strerror}.") from None


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """Return a UTF-8 file's text, without its byte-order mark and with plain line ends."""
    with reading(path, limit):
        return path.read_text(encoding="utf-8-sig")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise AerodetError(f"{path}:{error.lineno}: not JSON: {error.msg}.") from None
    except ValueError:
        raise AerodetError(f"{path}: a number has more digits than Python's limit.") from None
    except RecursionError:
        raise AerodetError(f"{path}: is nested deeper than Python's limit.") from None


def parse_yaml(text: str, location: object, *, typed: bool = True) -> Any:
    """Return a YAML document's plain values; unless `typed`, only text, lists and maps."""
    try:
        loader = yaml.SafeLoader(text) if typed else yaml.BaseLoader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _check_expanded(root, location)
        return loader.construct_document(root)
    except RecursionError:
        raise too_deep(location) from None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        kind = "plain" if isinstance(error, yaml.constructor.ConstructorError) else "valid"
        raise AerodetError(f"{location}{line}: not {kind} YAML: {error.problem!s:.200}.") from None
    # PyYAML passes on whatever its conversions raise, as for the date 2024-13-01 or `!!bool x`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, OverflowError) as e:
        cause = str(e).partition("\n")[0]
        raise AerodetError(f"{location}: not valid YAML: {cause:.200}.") from None


def too_deep(location: object) -> AerodetError:
    return AerodetError(f"{location}: is nested deeper than the limit of {MAX_DEPTH} levels.")


def _check_expanded(root: yaml.Node, location: object) -> None:
    """Measure a document level by level, counting what an alias stands for at each use."""
    level, size = [root], 0
    for _ in range(MAX_DEPTH):
        size += sum(len(node.value) for node in level)
        if size > MAX_YAML_BYTES:
            raise AerodetError(
                f"{location}: with its aliases written out, has more than the limit of "
                f"{MAX_YAML_BYTES:,} bytes."
            )
        below: list[yaml.Node] = []
        for node in level:
            if isinstance(node, yaml.MappingNode):
                below += (part for pair in node.value for part in pair)
            elif isinstance(node, yaml.SequenceNode):
                below += node.value
            elif node.tag.endswith(":int") and len(node.value) > _MAX_DIGITS:
                raise AerodetError(
                    f"{location}: a number is over the limit of {_MAX_DIGITS} digits."
                )
        if not (level := below):
            return
    raise too_deep(location)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only if the block ends without error.

    This is for files in a folder that aerodet manages. Outputs that users name go through
    `aerodet.outputs`.
    """
    path = Path(os.path.realpath(path)) if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.stem}.partial{path.suffix}")
    partial.unlink(missing_ok=True)  # left by a process that was killed
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text. A failed write leaves the earlier file as it was."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
