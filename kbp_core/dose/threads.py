"""The thread pool that all dose algorithms share. Unlike Numba's threads, its threads sleep when idle."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numba

Item = TypeVar("Item")
Result = TypeVar("Result")


def _get_thread_count() -> int:
    return numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return this process's pool. A forked process cannot use its parent's."""
    return ThreadPoolExecutor(_get_thread_count(), thread_name_prefix="kbp-dose")


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Apply `function` on `NUMBA_NUM_THREADS` threads, and yield the results in the order of `items`."""
    if _get_thread_count() == 1 or len(items) == 1:
        return map(function, items)
    return _get_thread_pool(os.getpid()).map(function, items)
