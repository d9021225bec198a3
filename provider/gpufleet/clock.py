"""The time, and waiting. Code takes a Clock as an argument, so that tests need not wait."""

import time
from collections.abc import Callable
from typing import Protocol

LONGEST_PAUSE = 10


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
