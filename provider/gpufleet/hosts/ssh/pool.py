"""Shares logins, such as the one to a jump host among all the hosts behind it.

By default sshd starts to drop connections once ten are logging in at the same time.
"""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock, Timer
from typing import Generic, Protocol, TypeVar

# An operation visits its hosts in rounds, and a new login costs at least six round trips.
LINGER_SECONDS = 15.0


class Closable(Protocol):
    def is_active(self) -> bool: ...
    def close(self) -> None: ...


C = TypeVar("C", bound=Closable)


@dataclass
class _Entry(Generic[C]):
    """One connection in the pool, and how many are using it."""

    connection: Future[C] = field(default_factory=Future)
    users: int = 0
    closer: Timer | None = None

    @property
    def broken(self) -> bool:
        future = self.connection
        return future.done() and (future.exception() is not None or not future.result().is_active())


class LoginPool(Generic[C]):
    """A pool of connections, each of which closes once it has been unused for `linger` seconds."""

    def __init__(self, linger: float = LINGER_SECONDS) -> None:
        self._linger = linger
        self._lock = Lock()
        self._entries: dict[Hashable, _Entry[C]] = {}

    @contextmanager
    def borrow(self, key: Hashable, connect: Callable[[], C]) -> Iterator[C]:
        """Yields the connection for `key`, and calls `connect` if there is no live one.

        Callers that arrive while it is being made share its outcome, a failure too.
        """
        with self._lock:
            entry = self._entries.get(key)
            first = entry is None or entry.broken
            if entry is None or first:
                entry = self._entries[key] = _Entry()
            entry.users += 1
            if entry.closer:
                entry.closer.cancel()
        try:
            if first:
                try:
                    entry.connection.set_result(connect())
                except BaseException as error:
                    entry.connection.set_exception(error)
            yield entry.connection.result()
        finally:
            self._give_back(key, entry)

    def _give_back(self, key: Hashable, entry: _Entry[C]) -> None:
        with self._lock:
            entry.users -= 1
            if not entry.users:
                entry.closer = Timer(self._linger, self._close_unused, (key, entry))
                entry.closer.daemon = True
                entry.closer.start()

    def _close_unused(self, key: Hashable, entry: _Entry[C]) -> None:
        with self._lock:
            if entry.users:
                return
            if self._entries.get(key) is entry:
                del self._entries[key]
        if entry.connection.exception() is None:
            entry.connection.result().close()
