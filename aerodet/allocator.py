"""Tuning the C allocator. It affects the whole process, so the process's owner must allow it."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8

_allowed = False


def allow_tuning() -> None:
    """Let PyTorch models on the CPU keep freed memory. The command line and the tools call this."""
    global _allowed
    _allowed = True


def reuse_freed_memory() -> None:
    """If allowed, make glibc keep freed blocks for the next tensor, as CUDA's allocator does.

    By default it returns each large block to the kernel, and faulting the pages in again takes
    longer than most layers do.
    """
    if _allowed and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_ARENA_MAX, 1)  # the arenas of other threads ignore the other two
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
