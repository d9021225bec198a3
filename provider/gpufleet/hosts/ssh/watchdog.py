"""A time limit for calls that block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread


@contextmanager
def watchdog(seconds: float | None, interrupt: Callable[[], object]) -> Iterator[Event]:
    """Calls `interrupt` from another thread if the block outlasts its time. The event says if it did."""
    finished, expired = Event(), Event()

    def wait() -> None:
        if not finished.wait(seconds):
            expired.set()
            interrupt()

    if seconds is not None:
        Thread(target=wait, daemon=True).start()
    try:
        yield expired
    finally:
        finished.set()
