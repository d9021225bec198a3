"""One connection to each jump host, shared by all the hosts behind it.

By default sshd starts to drop connections once ten are logging in at the same time.
"""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock, Timer

from gpufleet.hosts.ssh.connection import Connection

# A deploy visits its hosts in rounds, and a new login to the jump host costs six round trips.
LINGER_SECONDS = 15.0


@dataclass
class _Share:
    connection: Future[Connection] = field(default_factory=Future)
    users: int = 0
    closer: Timer | None = None

    @property
    def broken(self) -> bool:
        future = self.connection
        return future.done() and (future.exception() is not None or not future.result().is_active())


class JumpPool:
    def __init__(self, linger: float = LINGER_SECONDS) -> None:
        self._linger = linger
        self._lock = Lock()
        self._shares: dict[Hashable, _Share] = {}

    @contextmanager
    def borrow(self, key: Hashable, connect: Callable[[], Connection]) -> Iterator[Connection]:
        """Those who ask while a connection is being made share its outcome, a failure too."""
        with self._lock:
            share = self._shares.get(key)
            first = share is None or share.broken
            if share is None or first:
                share = self._shares[key] = _Share()
            share.users += 1
            if share.closer:
                share.closer.cancel()
        try:
            if first:
                try:
                    share.connection.set_result(connect())
                except BaseException as error:
                    share.connection.set_exception(error)
            yield share.connection.result()
        finally:
            self._give_back(key, share)

    def _give_back(self, key: Hashable, share: _Share) -> None:
        with self._lock:
            share.users -= 1
            if not share.users:
                share.closer = Timer(self._linger, self._close_unused, (key, share))
                share.closer.daemon = True
                share.closer.start()

    def _close_unused(self, key: Hashable, share: _Share) -> None:
        with self._lock:
            if share.users:
                return
            if self._shares.get(key) is share:
                del self._shares[key]
        if not share.broken:
            share.connection.result().close()
