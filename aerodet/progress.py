"""How a long job reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Is told what is going on, how many steps are done and how many there are."""


def quietly(what: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""
