"""Waiting, repeating and overlapping calls to a cloud."""

import time
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from gpufleet.clouds.errors import AccessDenied, OutcomeUnknown, Throttled

T = TypeVar("T")
R = TypeVar("R")

SILENCE_SECONDS = 25  # how long a cloud may go on not answering
LONGEST_PAUSE = 10
MOST_THREADS = 64


class Clock(Protocol):
    def now(self) -> float:
        """Unix seconds."""

    def sleep(self, seconds: float) -> None: ...


class _SystemClock:
    def now(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


SYSTEM_CLOCK: Clock = _SystemClock()


def patiently(
    call: Callable[[], T], clock: Clock, seconds: float = 120, also: tuple[type[Exception], ...] = ()
) -> T:
    """Repeat `call` through throttling, lost replies and the errors in `also`, then raise the last one.

    Lost replies get less than `seconds`, unless `also` covers them, so that an unreachable cloud fails soon.
    """
    import tenacity

    deadline = clock.now() + seconds
    silent_since: float | None = None

    def worth_repeating(error: BaseException) -> bool:
        nonlocal silent_since
        if isinstance(error, AccessDenied) or clock.now() >= deadline:
            return False
        if isinstance(error, (Throttled, *also)):
            silent_since = None
            return True
        if silent_since is None:
            silent_since = clock.now()
        return isinstance(error, OutcomeUnknown) and clock.now() - silent_since < SILENCE_SECONDS

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(worth_repeating),
        wait=tenacity.wait_exponential(0.25, max=LONGEST_PAUSE) + tenacity.wait_random(0, 0.25),
        sleep=lambda pause: clock.sleep(max(0.0, min(pause, deadline - clock.now()))),
    )(call)


def poll_pause(waited: float) -> float:
    """Grows with the wait, so that a short wait ends on time and a long one makes few calls."""
    return min(max(1.0, waited / 5), LONGEST_PAUSE)


def wait_until(done: Callable[[], bool], clock: Clock, seconds: float) -> bool:
    """Poll, first at once and last at the deadline. False if `done` never held."""
    started = clock.now()
    while not done():
        waited = clock.now() - started
        if waited >= seconds:
            return False
        clock.sleep(min(poll_pause(waited), max(seconds - waited, 0.01)))
    return True


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The results, in order. Calls that have begun always end before an error is raised."""
    items = list(items)
    if len(items) <= 1:
        return [function(item) for item in items]

    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(min(len(items), MOST_THREADS)) as pool:
        futures = [pool.submit(function, item) for item in items]
    return [future.result() for future in futures]
