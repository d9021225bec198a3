"""One connection of the built-in client: its login, its commands, and keepalives that detect a dead peer."""

import logging
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from threading import Event, Thread
from typing import BinaryIO, cast

import paramiko

# paramiko exports these, but its type stubs do not.
from paramiko import (  # type: ignore[attr-defined]
    OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED,
    IncompatiblePeer,
    Packetizer,
)

from gpufleet.hosts.errors import KeyRefused, NoCommonAlgorithm, NoSession, Unreachable
from gpufleet.hosts.ssh import keys
from gpufleet.hosts.ssh.channels import LINK_ERRORS, open_channel, request_exec
from gpufleet.hosts.ssh.control_socket import Forwarded
from gpufleet.hosts.ssh.known_hosts import Trust
from gpufleet.hosts.ssh.signers import open_signers
from gpufleet.hosts.ssh.watchdog import watchdog
from gpufleet.hosts.ssh.wording import cannot_forward, lost_connection
from gpufleet.hosts.transport import CHUNK_BYTES, Execution, Interruptible

Stream = socket.socket | paramiko.Channel | Forwarded

_NO_STATUS = -1  # paramiko's word for a channel that closed without one
_KILLED = 255  # what ssh exits with when a signal ended the command
_DISCONNECT = 1  # a message number, from RFC 4253

# paramiko logs a traceback for each failure, and we report them all as errors of our own. Its own loggers
# stay as they are, since a user's dynamic providers run in this process and may use paramiko too.
_LOG = logging.getLogger(__name__)
_LOG.addHandler(logging.NullHandler())
_LOG.propagate = False


class _Packetizer(Packetizer):
    """A packet reader that notes when the peer last sent a message, and whether that was a disconnect."""

    received_at = 0.0
    disconnected = False

    def read_message(self) -> tuple[int, paramiko.Message]:
        message = super().read_message()
        self.received_at = time.monotonic()
        self.disconnected = message[0] == _DISCONNECT
        return message


class Connection:
    """An SSH connection over a socket or a jump host's channel. `label` names the hop in errors."""

    def __init__(self, link: Stream, label: str) -> None:
        self.label = label
        self.host_key = ""  # the key that the host showed
        self._link = link
        self._transport = paramiko.Transport(cast(socket.socket, link), packetizer_class=_Packetizer)
        self._transport.set_log_channel(_LOG.name)
        self._packets = cast(_Packetizer, self._transport.packetizer)
        self._closing = Event()

    def establish(self, user: str, key: str | None, trust: Trust, timeout: float, silence: float) -> None:
        """Verifies the host, then logs in. Closes the connection if either fails."""
        transport = self._transport
        # One limit bounds all the steps, so paramiko's own must not come first.
        transport.banner_timeout = transport.handshake_timeout = transport.auth_timeout = timeout + 1
        try:
            with watchdog(timeout, self.close) as expired:
                self._prefer_key_types(trust.keys)
                transport.start_client(timeout=timeout + 1)
                self.host_key = keys.public_text(transport.get_remote_server_key().asbytes())
                trust.verify(self.host_key, self.label)
                self._log_in(user, key)
        except IncompatiblePeer as error:
            raise NoCommonAlgorithm(
                f"{self.label} shares no SSH algorithm with us: {error}. Install OpenSSH's client."
            ) from error
        except LINK_ERRORS as error:
            why = f"no SSH login within {timeout:g} s" if expired.is_set() else "it dropped the SSH handshake"
            raise Unreachable(f"Cannot reach {self.label}: {why}.") from error
        finally:
            if not transport.is_authenticated():
                self.close()
        Thread(target=self._keep_alive, args=(silence,), daemon=True).start()

    def _prefer_key_types(self, known_keys: Sequence[str]) -> None:
        """Asks first for the types of the known keys, since a host has keys of several types."""
        known = {key.split()[0] for key in known_keys}
        if "ssh-rsa" in known:
            known |= {"rsa-sha2-512", "rsa-sha2-256"}
        options = self._transport.get_security_options()
        options.key_types = sorted(options.key_types, key=lambda kind: kind not in known)

    def _log_in(self, user: str, key: str | None) -> None:
        refused = []
        with open_signers(key, self.label) as signers:
            for signer in signers:
                try:
                    if more := self._transport.auth_publickey(user, signer):
                        raise KeyRefused(
                            f"{self.label} wants more than a key from {user}: {', '.join(more)}."
                        )
                    return
                except LINK_ERRORS as error:
                    answered = self.is_active() and isinstance(error, paramiko.AuthenticationException)
                    if not answered and not self._packets.disconnected:  # as after too many wrong keys
                        raise
                    refused.append(keys.fingerprint(keys.public_text(signer.asbytes())))
                    if not answered:
                        break
        what = "the key" if key else "the SSH agent's keys"
        raise KeyRefused(
            f"{self.label} refused {what} {', '.join(refused)} for user {user}. "
            "Check `user` and `identity_file`, and that user's authorized_keys."
        )

    def _keep_alive(self, silence: float) -> None:
        """Pings a quiet peer, and closes the connection after `silence` seconds with no message.

        TCP's keepalives cannot see past a jump host, and paramiko's ask for no answer.
        """
        while not self._closing.wait(silence / 8) and self.is_active():
            quiet = time.monotonic() - self._packets.received_at
            if quiet > silence:
                self.close()
            elif quiet > silence / 4:
                Thread(target=self._ping, daemon=True).start()

    def _ping(self) -> None:
        with suppress(*LINK_ERRORS):
            self._transport.global_request("keepalive@openssh.com")

    def execute(
        self, command: str, name: str, stdin: BinaryIO, timeout: float | None, interruptible: Interruptible
    ) -> Execution:
        """Runs a command, which errors call `name`."""
        channel = self._open_session(name, timeout)
        request_exec(channel, os.fsencode(command))  # any failure from here on shows as the channel's close
        stderr: list[bytes] = []
        drain = Thread(target=_drain, args=(channel, stderr), daemon=True)
        try:
            with interruptible(channel.close), watchdog(timeout, channel.close) as expired:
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
        if status == _NO_STATUS and self._was_lost():
            raise lost_connection(self.label, name)
        return _KILLED if status == _NO_STATUS else status, b"".join(stderr)

    def _open_session(self, name: str, timeout: float | None, retry: bool = True) -> paramiko.Channel:
        try:
            return open_channel(self._transport, self.close, timeout)
        except LINK_ERRORS as error:
            # paramiko keeps one cause for all threads, so another's refusal can take ours away.
            is_refusal = self.is_active() and "Timeout" not in str(error)
            if is_refusal and retry:  # sshd counts a session for a moment after it has ended
                return self._open_session(name, timeout, retry=False)
            if is_refusal:
                raise NoSession(
                    f"{self.label} allows no session. See MaxSessions in its sshd_config."
                ) from error
            raise Unreachable(
                f"{self.label} did not start `{name}`: {str(error) or 'the connection was lost'}."
            ) from error

    def forward(self, host: str, port: int, timeout: float) -> paramiko.Channel:
        """Returns a TCP connection that the peer makes. Raises Unreachable."""
        try:
            return open_channel(self._transport, self.close, timeout, (host, port))
        except LINK_ERRORS as error:
            forbidden = getattr(error, "code", None) == OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED
            raise cannot_forward(
                self.label, host, port, lost=not self.is_active(), forbidden=forbidden
            ) from error

    def is_active(self) -> bool:
        return self._transport.is_active()

    def _was_lost(self) -> bool:
        """Returns whether a channel closed because the connection did.

        It waits briefly, since a dying connection closes its channels before it reads as inactive.
        """
        self._transport.join(0.5)
        return not self.is_active()

    def close(self) -> None:
        self._closing.set()
        self._transport.close()
        self._link.close()


def _feed(source: BinaryIO, channel: paramiko.Channel) -> None:
    # A command need not read all of its input, and the caller may then close the source.
    with suppress(*LINK_ERRORS, ValueError):
        try:
            while chunk := source.read(CHUNK_BYTES):
                channel.sendall(chunk)
        finally:
            channel.shutdown_write()


def _drain(channel: paramiko.Channel, stderr: list[bytes]) -> None:
    while chunk := channel.recv_stderr(CHUNK_BYTES):
        stderr.append(chunk)


def dial(hostname: str, port: int, label: str, timeout: float) -> socket.socket:
    """Returns a TCP connection from this machine. Raises Unreachable."""
    try:
        link = socket.create_connection((hostname, port), timeout)
    except (OSError, UnicodeError) as error:
        why = (
            f"no answer within {timeout:g} s"
            if isinstance(error, TimeoutError)
            else getattr(error, "strerror", error)
        )
        raise Unreachable(f"Cannot reach {label}: {why}.") from error
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link
