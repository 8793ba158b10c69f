"""Running out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from aerodet.errors import AerodetError


@contextmanager
def enough_memory(advice: str) -> Iterator[None]:
    """Turn running out of memory, on any device, into a message with `advice`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        on_cpu = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        if not (on_cpu or isinstance(error, torch.OutOfMemoryError)):
            raise
        raise AerodetError(f"Out of memory. {advice}") from None
