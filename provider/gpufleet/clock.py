"""The time, and waiting. Code takes a Clock as an argument, so that tests need not wait."""

import time
from collections.abc import Callable, Iterator
from typing import Protocol

LONGEST_PAUSE = 10

# Returns the pause before the next poll, given the seconds waited so far and the last pause (0 at first).
PauseSchedule = Callable[[float, float], float]


class Clock(Protocol):
    def now(self) -> float:
        """Returns the time in seconds. It is Unix time on every clock but MONOTONIC_CLOCK."""

    def sleep(self, seconds: float) -> None: ...


class _SystemClock:
    def now(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class _MonotonicClock(_SystemClock):
    def now(self) -> float:
        return time.monotonic()


SYSTEM_CLOCK: Clock = _SystemClock()
MONOTONIC_CLOCK: Clock = _MonotonicClock()  # for durations, which setting the system's time must not change


def poll_pause(waited: float, shortest: float = 1.0) -> float:
    """Returns a pause that grows with the wait, so that a short wait ends on time and a long one is cheap."""
    return min(max(shortest, waited / 5), LONGEST_PAUSE)


def backoff(first: float, factor: float, longest: float) -> PauseSchedule:
    """Returns the schedule in which each pause is `factor` times the last, up to `longest`."""
    return lambda _, last: min(last * factor, longest) if last else first


def polls(clock: Clock, seconds: float, schedule: PauseSchedule, *, last_poll: bool = True) -> Iterator[None]:
    """Yields once for each poll, first at once, until `seconds` have passed.

    With `last_poll`, a pause that reaches the deadline is still followed by a poll.
    """
    started, pause = clock.now(), 0.0
    while True:
        yield
        waited = clock.now() - started
        if waited >= seconds:
            return
        pause = schedule(waited, pause)
        clock.sleep(pause)
        if not last_poll and clock.now() - started >= seconds:
            return


def wait_until(done: Callable[[], bool], clock: Clock, seconds: float) -> bool:
    """Returns whether `done` held within `seconds`. It polls first at once and last at the deadline."""

    def schedule(waited: float, _: float) -> float:
        return min(poll_pause(waited), max(seconds - waited, 0.01))

    return any(done() for _ in polls(clock, seconds, schedule))
