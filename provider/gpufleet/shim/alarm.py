"""A sleep that signals cut short."""

from __future__ import annotations

import os
import select
import signal


class Alarm:
    """A sleep that these signals end. `received` collects those that have come."""

    def __init__(self, *numbers: int) -> None:
        self.received: set[int] = set()
        self._wakeups, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda received, _: self.received.add(received))

    def sleep(self, seconds: float, *files: int) -> list[int]:
        """Sleeps until the time is up, a signal comes or a file can be read. Returns the readable files."""
        ready = select.select([self._wakeups, *files], [], [], max(0, seconds))[0]
        if self._wakeups in ready:
            os.read(self._wakeups, 4096)
        return [file for file in ready if file in files]
