"""Faults in label files. The first error stops a reader, unless they are being collected."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from aerodet.errors import AerodetError

logger = logging.getLogger(__name__)


class Problem(NamedTuple):
    """An `error` or a `warning`. The message starts with a location such as `labels/a.txt:3`."""

    level: str
    message: str


_collected: ContextVar[list[Problem] | None] = ContextVar("problems", default=None)


@contextmanager
def collecting() -> Iterator[list[Problem]]:
    """Yield a list that collects the block's problems, while readers skip what they cannot read."""
    collected: list[Problem] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


def error(message: str) -> None:
    """Raise an `AerodetError`, or return if problems are being collected."""
    if (collected := _collected.get()) is None:
        raise AerodetError(message) from None
    collected.append(Problem("error", message))


def warning(message: str) -> None:
    if (collected := _collected.get()) is None:
        logger.warning("%s", message)
    else:
        collected.append(Problem("warning", message))


def note(message: str) -> None:
    """Log a remark on how a file was read. It is not a problem."""
    logger.info("%s", message)


@contextmanager
def at(location: object) -> Iterator[None]:
    """Put `location` before the message of the block's error, which ends reading the file."""
    try:
        yield
    except AerodetError as cause:
        raise AerodetError(f"{location}: {cause}") from None


@contextmanager
def skippable(location: str = "") -> Iterator[None]:
    """Mark a block that reads one line, object or file. Its error is reported at `location`."""
    try:
        yield
    except AerodetError as cause:
        error(f"{location}: {cause}" if location else str(cause))
