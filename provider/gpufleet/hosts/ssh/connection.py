"""One SSH connection: the handshake, the login, and the watch for a peer that has gone silent."""

import logging
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from io import StringIO
from threading import Event, RLock, Thread

import paramiko
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from paramiko.common import (
    MSG_DISCONNECT,
    OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED,
    cMSG_CHANNEL_CLOSE,
    cMSG_CHANNEL_REQUEST,
)
from paramiko.packet import Packetizer

from gpufleet.hosts.errors import HostError, KeyRefused, Unreachable
from gpufleet.hosts.ssh import keys
from gpufleet.hosts.ssh.known_hosts import Trust
from gpufleet.hosts.ssh.timing import alarm

SILENCE_SECONDS = 60.0
AGENT_SECONDS = 30.0  # time for a person to approve a signature
LINK_ERRORS = (paramiko.SSHException, OSError, EOFError)

# paramiko logs a traceback for each failure, and we report them all as errors of our own.
logging.getLogger("paramiko").addHandler(logging.NullHandler())
logging.getLogger("paramiko").propagate = False


class _Listener(Packetizer):
    heard_at = 0.0
    dismissed = False  # the peer ended the connection on purpose

    def read_message(self) -> tuple[int, paramiko.Message]:
        message = super().read_message()
        self.heard_at = time.monotonic()
        self.dismissed = message[0] == MSG_DISCONNECT
        return message


class _ChannelSender:
    """Stands in for the connection in one channel, and lets nothing out after the channel's close.

    paramiko lets one thread's data follow another's close. sshd answers that by dropping the whole
    connection, and at a jump host that is everyone's.
    """

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self._lock = RLock()
        self._closed = False

    def __getattr__(self, name: str) -> object:
        return getattr(self._connection, name)

    def _send_user_message(self, message: paramiko.Message) -> None:
        with self._lock:
            if not self._closed:
                self._closed = message.asbytes().startswith(cMSG_CHANNEL_CLOSE)
                self._connection.send_or_close(message)


class Connection(paramiko.Transport):
    """`label` names the hop in errors."""

    packetizer: _Listener

    def __init__(self, link: socket.socket | paramiko.Channel, label: str) -> None:
        super().__init__(link, packetizer_class=_Listener)
        self.label = label
        self.shown_key = ""
        self._closing = Event()

    def establish(self, user: str, key: str | None, trust: Trust, timeout: float, silence: float) -> None:
        """Verifies the host, then logs in. Closes the connection if either fails."""
        # One alarm bounds all the steps, so paramiko's own limits must not come first.
        self.banner_timeout = self.handshake_timeout = self.auth_timeout = timeout + 1
        try:
            with alarm(timeout, self.close) as late:
                self._prefer(trust.keys)
                self.start_client(timeout=timeout + 1)
                self.shown_key = keys.public_text(self.get_remote_server_key().asbytes())
                trust.verify(self.shown_key, self.label)
                self._log_in(user, key)
        except paramiko.ssh_exception.IncompatiblePeer as error:
            raise HostError(
                f"{self.label} shares no SSH algorithm with us: {error}. Upgrade its sshd."
            ) from error
        except LINK_ERRORS as error:
            why = f"no SSH login within {timeout:g} s" if late.is_set() else "it dropped the SSH handshake"
            raise Unreachable(f"Cannot reach {self.label}: {why}.") from error
        finally:
            if not self.is_authenticated():
                self.close()
        Thread(target=self._watch, args=(silence,), daemon=True).start()

    def _prefer(self, known_keys: Sequence[str]) -> None:
        """A host has keys of several types, and must be asked for one that we know."""
        known = {key.split()[0] for key in known_keys}
        if "ssh-rsa" in known:
            known |= {"rsa-sha2-512", "rsa-sha2-256"}
        options = self.get_security_options()
        options.key_types = sorted(options.key_types, key=lambda kind: kind not in known)

    def _log_in(self, user: str, key: str | None) -> None:
        refused = []
        with _signers(key, self.label) as signers:
            for signer in signers:
                try:
                    if more := self.auth_publickey(user, signer):
                        raise KeyRefused(
                            f"{self.label} wants more than a key from {user}: {', '.join(more)}."
                        )
                    return
                except LINK_ERRORS as error:
                    answered = self.is_active() and isinstance(error, paramiko.AuthenticationException)
                    if not answered and not self.packetizer.dismissed:  # as after too many wrong keys
                        raise
                    refused.append(keys.fingerprint(keys.public_text(signer.asbytes())))
                    if not answered:
                        break
        what = "the key" if key else "the SSH agent's keys"
        raise KeyRefused(
            f"{self.label} refused {what} {', '.join(refused)} for user {user}. "
            "Check `user` and `identity_file`, and that user's authorized_keys."
        )

    def _watch(self, silence: float) -> None:
        """TCP's keepalives cannot see past a jump host, and paramiko's ask for no answer."""
        while not self._closing.wait(silence / 8) and self.is_active():
            quiet = time.monotonic() - self.packetizer.heard_at
            if quiet > silence:
                self.close()
            elif quiet > silence / 4:
                Thread(target=self._ping, daemon=True).start()

    def _ping(self) -> None:
        with suppress(*LINK_ERRORS):
            self.global_request("keepalive@openssh.com")

    def start_command(self, command: bytes, timeout: float | None) -> paramiko.Channel:
        """Saves a round trip on exec_command by not waiting for the answer. A refusal closes the channel."""
        channel = self._open("session", timeout)
        request = paramiko.Message()
        request.add_byte(cMSG_CHANNEL_REQUEST)
        request.add_int(channel.remote_chanid)
        request.add_string("exec")
        request.add_boolean(True)
        request.add_string(command)
        channel.transport._send_user_message(request)  # type: ignore[union-attr]
        return channel

    def forward(self, host: str, port: int, timeout: float) -> paramiko.Channel:
        try:
            return self._open("direct-tcpip", timeout, (host, port))
        except LINK_ERRORS as error:
            why = "" if self.is_active() else ": the SSH connection was lost"
            if getattr(error, "code", None) == OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED:
                why = ": its sshd forbids that. See AllowTcpForwarding and PermitOpen in its sshd_config"
            raise Unreachable(f"Cannot reach {host}:{port} from {self.label}{why}.") from error

    def _open(self, kind: str, timeout: float | None, to: tuple[str, int] | None = None) -> paramiko.Channel:
        channel = self.open_channel(kind, to, ("127.0.0.1", 0), timeout=timeout)
        channel.transport = _ChannelSender(self)  # type: ignore[assignment]
        return channel

    def send_or_close(self, message: paramiko.Message) -> None:
        """Every channel learns of a failure in the same way, by being closed."""
        try:
            self._send_user_message(message)  # type: ignore[attr-defined]
        except LINK_ERRORS:
            self.close()

    def close(self) -> None:
        self._closing.set()
        super().close()
        self.sock.close()


def dial(hostname: str, port: int, label: str, timeout: float) -> socket.socket:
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


def agent_keys() -> list[str]:
    """The public keys that the SSH agent holds."""
    with closing(_Agent()) as agent:
        return [keys.public_text(key.asbytes()) for key in agent.get_keys()]


class _Agent(paramiko.agent.AgentSSH):
    """paramiko's own Agent waits for ever on one that was forwarded over a dead connection."""

    def __init__(self) -> None:
        super().__init__()
        self._link = socket.socket(socket.AF_UNIX)
        self._link.settimeout(AGENT_SECONDS)
        path = os.environ.get("SSH_AUTH_SOCK")
        try:
            if (
                path and self._link.connect_ex(path) == 0
            ):  # a stale variable means no agent, as it does to ssh
                self._connect(self._link)  # type: ignore[attr-defined]
        except LINK_ERRORS as error:
            self.close()
            raise HostError(f"The SSH agent at SSH_AUTH_SOCK ({path}) does not work: {error}.") from error

    def close(self) -> None:
        self._link.close()


@contextmanager
def _signers(key: str | None, label: str) -> Iterator[Sequence[paramiko.PKey]]:
    """A private key signs for itself. The agent signs for a public key, or with all its keys for None."""
    public = key and keys.find_public_key(key)
    if key and not public:
        yield [_signer(key)]
        return
    with closing(_Agent()) as agent:
        held = [each for each in agent.get_keys() if public in (None, keys.public_text(each.asbytes()))]
        if not held:
            wanted = f"key {keys.fingerprint(public)}" if public else "a key"
            raise KeyRefused(f"{label} needs {wanted} from the SSH agent. Add it with `ssh-add`.")
        yield held


@lru_cache(maxsize=256)
def _signer(text: str) -> paramiko.PKey:
    key = keys.load_private_key(text)
    if isinstance(key, rsa.RSAPrivateKey):
        return paramiko.RSAKey(key=key)
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return paramiko.ECDSAKey(vals=(key, key.public_key()))
    return paramiko.Ed25519Key(file_obj=StringIO(keys.openssh_text(key)))
