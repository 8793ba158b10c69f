"""How a long job reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""A callback that gets the job's name, the number of steps done and the total number."""


def quietly(what: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""
