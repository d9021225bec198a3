"""The transport to a host behind SSH."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from threading import RLock
from typing import BinaryIO

from gpufleet.hosts.errors import NoSession
from gpufleet.hosts.ssh.dialing import SILENCE_SECONDS, Dialer, Link
from gpufleet.hosts.ssh.wording import lost_connection
from gpufleet.hosts.transport import Execution, Transport, Tunnel
from gpufleet.model.access import Keyring, Route


class SshTransport(Transport):
    """The transport over SSH. A peer that sends nothing for `silence` seconds counts as gone."""

    def __init__(
        self, route: Route, keyring: Keyring, timeout: float, silence: float = SILENCE_SECONDS
    ) -> None:
        self.name = route.label
        self._dialer = Dialer(keyring, timeout, silence)
        self._lock, self._closed = RLock(), False
        self._running: list[Callable[[], None]] = []
        with ExitStack() as held:
            self._link = self._reach(route, held)
            self._held = held.pop_all()
        self.route = route.with_hops(Route(self._link.hop).hops)

    def _reach(self, route: Route, held: ExitStack) -> Link:
        hop = route.as_jump
        assert hop
        return self._dialer.reach(hop, self.name, held)

    def _execute(self, argv: Sequence[str], stdin: BinaryIO, timeout: float | None) -> Execution:
        if self._closed:
            raise lost_connection(self.name, argv[0])
        call = "exec " + shlex.join(argv), argv[0], stdin, timeout, self._interruptible
        try:
            outcome = yield from self._link.client.execute(*call)
        except NoSession:
            with ExitStack() as held:
                outcome = yield from self._reach(self.route, held).client.execute(*call)
        if self._closed and outcome[0]:
            raise lost_connection(self.name, argv[0])
        return outcome

    @contextmanager
    def _interruptible(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Has `close` end a running command, since the login under it may be shared, and stay open."""
        with self._lock:
            self._running.append(interrupt)
            if self._closed:
                interrupt()
        try:
            yield
        finally:
            with self._lock:
                self._running.remove(interrupt)

    def open_tunnel(self, host: str, port: int) -> Tunnel:
        return self._link.client.forward(host, port, self._dialer.timeout)

    def is_open(self) -> bool:
        return not self._closed and self._link.is_active()

    def close(self) -> None:
        self._held.close()
        with self._lock:
            self._closed = True
            for interrupt in list(self._running):
                interrupt()
