"""Letting one step of a pipeline work while the next one does."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")

_END: Any = object()


def ahead(items: Iterator[Item], count: int) -> Generator[Item, None, None]:
    """Yield `items`, of which another thread makes up to `count` in advance."""
    worker = ThreadPoolExecutor(1)
    try:
        coming = deque(worker.submit(next, items, _END) for _ in range(count))
        while (item := coming.popleft().result()) is not _END:
            coming.append(worker.submit(next, items, _END))
            yield item
    finally:
        worker.shutdown(cancel_futures=True)
