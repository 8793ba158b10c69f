"""Running out of memory, and reusing it."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from aerodet.errors import AerodetError

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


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


def reuse_freed_memory() -> None:
    """Make glibc keep freed blocks for the next tensor, as PyTorch's CUDA allocator does.

    By default it returns each large block to the kernel, and faulting the pages in again takes
    longer than most layers do.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_ARENA_MAX, 1)  # the arenas of other threads ignore the other two
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
