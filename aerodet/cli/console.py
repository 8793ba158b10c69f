"""What the commands show while they work: notes, warnings, errors and progress."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import click

from aerodet.errors import AerodetError, missing_extra

# Seconds between two lines of progress where the output is a file and cannot hold a bar.
_LINE_INTERVAL = 30


class _Notes(logging.Handler):
    """Prints aerodet's log records on standard error, as plain text."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


@contextmanager
def reporting() -> Iterator[None]:
    """Show aerodet's notes, and turn the errors that a user can fix into one-line messages."""
    logger, notes = logging.getLogger("aerodet"), _Notes(logging.INFO)
    logger.setLevel(logging.INFO)
    logger.addHandler(notes)
    try:
        yield
    except AerodetError as error:
        raise click.ClickException(str(error)) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        place = f"{error.filename2 or error.filename}: " if error.filename else ""
        raise click.ClickException(f"{place}{error.strerror or error}") from None
    except ImportError as error:
        if (advice := missing_extra(error)) is None:
            raise
        raise click.ClickException(advice) from None
    finally:
        logger.removeHandler(notes)


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield `show(what, done, total)`, which displays how far a job is and the time left.

    `what` may end in a detail after a comma, such as "Training, loss 1.2", which can change.
    """
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console = Console(stderr=True)
    text, left = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[left]}")
    bar = Progress(text, BarColumn(), MofNCompleteColumn(), left, console=console, transient=True)
    task = bar.add_task("", visible=False, left="")
    began: dict[str, tuple[float, int]] = {}
    printed = time.monotonic()

    def show(what: str, done: int, total: int) -> None:
        nonlocal printed
        now, job = time.monotonic(), what.partition(",")[0]
        start, first = began.setdefault(job, (now, done))
        seconds = (now - start) * (total - done) / max(done - first, 1)
        left = f"{timedelta(seconds=round(seconds))} left" if done > first else ""
        if done == total:
            del began[job]
        bar.update(
            task, description=what, completed=done, total=total, left=left, visible=done < total
        )
        if not console.is_terminal and left and now - printed > _LINE_INTERVAL:
            print(f"{what}: {done}/{total}, {left}", file=sys.stderr, flush=True)
            printed = now

    if console.is_terminal:
        with bar:
            yield show
    else:
        yield show
