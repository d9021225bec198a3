"""Runs calls that wait on a network side by side."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 64


def in_parallel(function: Callable[[T], R], items: Iterable[T], max_threads: int = MAX_THREADS) -> list[R]:
    """Returns `function` of each item, in order. Every call ends before the first error is raised."""
    items = list(items)
    if len(items) <= 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(min(len(items), max_threads)) as pool:
        futures = [pool.submit(function, item) for item in items]
    return [future.result() for future in futures]
