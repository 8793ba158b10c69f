"""Faults in label files. The first error stops a reader, unless they are being collected."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from aerodet.errors import AerodetError

logger = logging.getLogger(__name__)


class Problem(NamedTuple):
    """An `error` or a `warning`. The message starts with the place, such as `labels/a.txt:3`."""

    level: str
    message: str


_collected: ContextVar[list[Problem] | None] = ContextVar("problems", default=None)


@contextmanager
def collecting() -> Iterator[list[Problem]]:
    """Yield a list that takes the block's problems, while readers skip what they cannot read."""
    found: list[Problem] = []
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)


def error(message: str) -> None:
    """Raise an `AerodetError`, or return if problems are being collected."""
    if (found := _collected.get()) is None:
        raise AerodetError(message) from None
    found.append(Problem("error", message))


def warning(message: str) -> None:
    if (found := _collected.get()) is None:
        logger.warning("%s", message)
    else:
        found.append(Problem("warning", message))


def note(message: str) -> None:
    """Say how something was read that is not a fault."""
    logger.info("%s", message)


@contextmanager
def at(place: object) -> Iterator[None]:
    """Put `place` before the message of the block's error, which ends the reading of the file."""
    try:
        yield
    except AerodetError as cause:
        raise AerodetError(f"{place}: {cause}") from None


@contextmanager
def skippable(place: str = "") -> Iterator[None]:
    """Mark a block that reads one line, object or file. Its error is reported at `place`."""
    try:
        yield
    except AerodetError as cause:
        error(f"{place}: {cause}" if place else str(cause))
