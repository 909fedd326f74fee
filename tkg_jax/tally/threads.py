"""Counting on all cores. The compiled code releases Python's lock, so threads are enough."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_threads(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Yield the results in order. Unlike `Executor.map`, this works only a few items ahead of the caller."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ahead: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(cores, "tkg-jax-count") as threads:
        for item in items:
            ahead.append(threads.submit(work, item))
            if len(ahead) > cores:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)
