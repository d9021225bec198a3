"""Spaces out the calls that a cloud limits."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from gpufleet.clock import Clock

# By name, since a process may have several adapters and launches for one account.
_LIMITS: WeakKeyDictionary[Clock, dict[str, "_Turns"]] = WeakKeyDictionary()


class _Turns:
    def __init__(self) -> None:
        self.lock, self.next_at = threading.Lock(), 0.0


class RateLimit:
    """The least time between two calls. All of a process's limits of one name count together."""

    def __init__(self, name: str, interval: float, clock: Clock) -> None:
        self._turns = _LIMITS.setdefault(clock, {}).setdefault(name, _Turns())
        self._interval, self._clock = interval, clock

    @property
    def seconds_left(self) -> float:
        """Returns how long the next call must wait, at least."""
        return max(0.0, self._turns.next_at - self._clock.now())

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Waits until a call may be made. No other is made until the interval has passed after this block."""
        with self._turns.lock:
            if seconds := self.seconds_left:
                self._clock.sleep(seconds)
            try:
                yield
            finally:
                self.pause(self._interval)

    def wait(self) -> None:
        """Waits until a call may be made, which may then overlap with the next."""
        with self.turn():
            pass

    def pause(self, seconds: float) -> None:
        """Holds back all calls for this long."""
        self._turns.next_at = max(self._turns.next_at, self._clock.now() + seconds)
