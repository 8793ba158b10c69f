"""Compiling by region: small parts, so that the six stages of a decoder compile once."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import torch

from aerodet.torch_private import compiler_error, compiler_settings

logger = logging.getLogger(__name__)


_backend: ContextVar[Any] = ContextVar("backend", default=None)
_failed: set[Callable[..., Any]] = set()


@contextmanager
def compiled(backend: Any = "inductor") -> Iterator[None]:
    """Within this block, regions run compiled by `backend`, or eagerly if it is None."""
    token = _backend.set(backend)
    try:
        yield
    finally:
        _backend.reset(token)


def region[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Mark a function without side effects as worth compiling. If that fails, it runs eagerly.

    It must not scatter into a tensor: Inductor may move a later read ahead of the write.
    """

    @cache
    def compiled_by(backend: Any) -> Callable[Arguments, Result]:
        return torch.compile(function, backend=backend)

    @wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or not _backend.get() or function in _failed:
            return function(*args, **kwargs)
        try:
            with compiler_settings():
                return compiled_by(_backend.get())(*args, **kwargs)
        except compiler_error() as error:
            cause = str(error).strip().partition("\n")[0]
            logger.warning("%s runs uncompiled: %s", function.__qualname__, cause)
            _failed.add(function)
            return function(*args, **kwargs)

    return run


def backend() -> Any:
    """Return the current `torch.compile` backend, or None."""
    return _backend.get()
