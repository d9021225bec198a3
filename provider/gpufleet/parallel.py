"""Runs calls that wait on a network side by side."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_THREADS = 64


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The results, in order. Calls that have begun always end before an error is raised."""
    items = list(items)
    if len(items) <= 1:
        return [function(item) for item in items]

    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(min(len(items), MOST_THREADS)) as pool:
        futures = [pool.submit(function, item) for item in items]
    return [future.result() for future in futures]
