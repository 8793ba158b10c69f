"""What the commands show while they work: notes, warnings, errors and progress."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import click

from aerodet.errors import AerodetError, missing_extra
from aerodet.progress import Progress

# Seconds between two lines of progress where the output is a file and cannot hold a bar.
_LINE_INTERVAL = 30
# Seconds over which the speed is measured. A step that takes longer gets no time remaining.
_SPEED_PERIOD = 300


class _Notes(logging.Handler):
    """Prints aerodet's log records on standard error, as plain text."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


@contextmanager
def reporting() -> Iterator[None]:
    """Show aerodet's notes, and turn the errors that a user can fix into one-line messages."""
    logger, notes = logging.getLogger("aerodet"), _Notes(logging.INFO)
    warnings.filterwarnings("ignore", "`torch.jit.script` is")  # importing Detectron2 calls it
    logger.setLevel(logging.INFO)
    logger.addHandler(notes)
    try:
        yield
    except AerodetError as error:
        raise click.ClickException(str(error)) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        location = f"{error.filename2 or error.filename}: " if error.filename else ""
        raise click.ClickException(f"{location}{error.strerror or error}") from None
    except ImportError as error:
        if (advice := missing_extra(error)) is None:
            raise
        raise click.ClickException(advice) from None
    finally:
        logger.removeHandler(notes)


@contextmanager
def progress() -> Iterator[Progress]:
    """Yield a `Progress` that displays how far a job is and the time remaining."""
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        speed_estimate_period=_SPEED_PERIOD,
    )
    bar.add_task("", visible=False)
    (task,), printed = bar.tasks, time.monotonic()

    def show(what: str, done: int, total: int) -> None:
        nonlocal printed
        if done < task.completed:  # another job has begun; rich itself notices a new total
            bar.reset(task.id)
        bar.update(task.id, description=what, completed=done, total=total, visible=done < total)
        due = not console.is_terminal and time.monotonic() - printed > _LINE_INTERVAL
        if due and (seconds := task.time_remaining):
            left = timedelta(seconds=seconds)
            print(f"{what}: {done}/{total}, {left} left", file=sys.stderr, flush=True)
            printed = time.monotonic()

    with bar if console.is_terminal else nullcontext():
        yield show
