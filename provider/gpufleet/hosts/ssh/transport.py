"""The transport to a host behind SSH, with or without a jump host."""

import os
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from threading import Thread
from typing import BinaryIO

from paramiko import Channel

from gpufleet.hosts.errors import HostError, KeyRefused, Unreachable
from gpufleet.hosts.ssh.channels import LINK_ERRORS
from gpufleet.hosts.ssh.connection import SILENCE_SECONDS, Connection, dial
from gpufleet.hosts.ssh.jumps import JumpPool
from gpufleet.hosts.ssh.known_hosts import trust_in
from gpufleet.hosts.ssh.watchdog import watchdog
from gpufleet.hosts.transport import CHUNK_BYTES, Execution, Transport, Tunnel
from gpufleet.model.access import Hop, Keyring, Route

_JUMPS = JumpPool()
_NO_STATUS = -1  # paramiko's word for a channel that closed without one
_KILLED = 255  # what ssh exits with when a signal ended the command


class SshTransport(Transport):
    """The transport over SSH. A peer that sends nothing for `silence` seconds counts as gone."""

    def __init__(
        self, route: Route, keyring: Keyring, timeout: float, silence: float = SILENCE_SECONDS
    ) -> None:
        assert route.target
        self.name = route.label
        self._keyring, self._timeout, self._silence = keyring, timeout, silence
        with ExitStack() as held:
            link, jump = None, route.jump
            if jump:
                link, shown = self._pass_through(jump, route.target, held)
                jump = replace(jump, pinned_key=shown)
            self._connection = self._connect(route.target, self.name, link)
            held.callback(self._connection.close)
            self._held = held.pop_all()
        self.route = Route(replace(route.target, pinned_key=self._connection.host_key), jump)

    def _connect(self, hop: Hop, label: str, link: Channel | None = None) -> Connection:
        trust, key = trust_in(hop), self._key_of(hop)
        connection = Connection(link or dial(hop.hostname, hop.port, label, self._timeout), label)
        connection.establish(hop.user, key, trust, self._timeout, self._silence)
        return connection

    def _key_of(self, hop: Hop) -> str | None:
        if hop.key is not None and hop.key not in self._keyring:
            raise KeyRefused(
                f"{self.name}: the key {hop.key} for {hop.hostname} is not among the stack's keys."
            )
        return hop.key and self._keyring[hop.key]

    def _pass_through(
        self, jump: Hop, target: Hop, held: ExitStack, retry: bool = True
    ) -> tuple[Channel, str]:
        """Returns a channel through the jump host to the target, and the jump host's key."""
        label = f"jump host {Route(jump).label}"
        trust = trust_in(jump)
        # Whoever shares a connection could have made the same login alone.
        login = (jump.hostname, jump.port, jump.user, self._key_of(jump), os.environ.get("SSH_AUTH_SOCK"))
        try:
            connection = held.enter_context(_JUMPS.borrow((login, trust), lambda: self._connect(jump, label)))
        except HostError as error:
            raise type(error)(f"On the way to {Route(target).label}: {error}") from error
        try:
            link = connection.forward(target.hostname, target.port, self._timeout)
        except Unreachable:
            if retry and not connection.is_active():  # it died while it lay in the pool
                return self._pass_through(jump, target, held, retry=False)
            raise
        held.callback(link.close)
        return link, connection.host_key

    def _execute(self, argv: Sequence[str], stdin: BinaryIO, timeout: float | None) -> Execution:
        command = os.fsencode("exec " + shlex.join(argv))
        try:
            channel = self._connection.start_command(command, timeout)
        except LINK_ERRORS as error:
            raise Unreachable(
                f"{self.name} did not start `{argv[0]}`: {str(error) or 'the connection was lost'}."
            ) from error
        stderr: list[bytes] = []
        drain = Thread(target=_drain, args=(channel, stderr), daemon=True)
        try:
            with watchdog(timeout, channel.close) as expired:
                drain.start()
                Thread(target=_feed, args=(stdin, channel), daemon=True).start()
                while chunk := channel.recv(CHUNK_BYTES):
                    yield chunk
                status = channel.recv_exit_status()
                drain.join()
        finally:
            channel.close()
        if expired.is_set():
            raise TimeoutError
        if status == _NO_STATUS and self._connection.was_lost():
            raise Unreachable(f"Lost the connection to {self.name} while `{argv[0]}` ran.")
        return _KILLED if status == _NO_STATUS else status, b"".join(stderr)

    def open_tunnel(self, host: str, port: int) -> Tunnel:
        return self._connection.forward(host, port, self._timeout)

    def close(self) -> None:
        self._held.close()


def _feed(source: BinaryIO, channel: Channel) -> None:
    # A command need not read all of its input, and the caller may then close the source.
    with suppress(*LINK_ERRORS, ValueError):
        try:
            while chunk := source.read(CHUNK_BYTES):
                channel.sendall(chunk)
        finally:
            channel.shutdown_write()


def _drain(channel: Channel, stderr: list[bytes]) -> None:
    while chunk := channel.recv_stderr(CHUNK_BYTES):
        stderr.append(chunk)
