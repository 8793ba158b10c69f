"""Commands that `torchrun` can start several times, as one job."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from aerodet.cli.console import progress
from aerodet.progress import Progress, quietly


def is_main_process() -> bool:
    """Whether this process shows the job's progress and result. It needs no PyTorch."""
    return not _launched() or os.environ["RANK"] == "0"


@contextmanager
def one_job(device: str | None, overrides: Sequence[str]) -> Iterator[Progress]:
    """Join the other processes of `torchrun`, if there are any, and yield a progress display."""
    with ExitStack() as stack:
        if _launched():
            from aerodet.engine.processes import device_in, torchrun_group

            stack.enter_context(torchrun_group(device_in(overrides) or device))
        yield stack.enter_context(progress()) if is_main_process() else quietly


def _launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ
