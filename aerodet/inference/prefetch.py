"""Prefetching: running one step of a pipeline in other threads, ahead of the next step."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice, repeat
from typing import Any

_END: Any = object()


def in_order[Item](jobs: Iterable[Callable[[], Item]], threads: int, count: int) -> Generator[Item]:
    """Yield what the jobs return, while other threads do up to `count` of them in advance."""
    jobs, workers = iter(jobs), ThreadPoolExecutor(threads)
    try:
        coming = deque(map(workers.submit, islice(jobs, count)))
        while coming:
            item = coming.popleft().result()
            coming.extend(map(workers.submit, islice(jobs, 1)))
            yield item
    finally:
        workers.shutdown(cancel_futures=True)


def ahead[Item](items: Iterator[Item], count: int) -> Generator[Item]:
    """Yield `items`, of which another thread makes up to `count` in advance."""
    coming = in_order(repeat(partial(next, items, _END)), 1, count)
    with closing(coming):
        while (item := next(coming)) is not _END:
            yield item
