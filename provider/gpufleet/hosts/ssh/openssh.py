"""One login that the user's own `ssh` makes and keeps open. Commands and tunnels go through its socket."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import count
from pathlib import Path
from threading import BoundedSemaphore, Lock, Thread
from typing import BinaryIO

from gpufleet.hosts.errors import HostError, HostKeyChanged, KeyRefused, Unreachable
from gpufleet.hosts.ssh import control_socket, keys, leash
from gpufleet.hosts.ssh.control_socket import Forwarded
from gpufleet.hosts.ssh.known_hosts import Trust, known_keys
from gpufleet.hosts.ssh.read_config import Settings, quote
from gpufleet.hosts.ssh.ssh_log import SshLog
from gpufleet.hosts.ssh.ssh_options import as_flags, forward_command, key_files, login_flags, sshd_command
from gpufleet.hosts.ssh.watchdog import watchdog
from gpufleet.hosts.ssh.wording import cannot_forward, lost_connection
from gpufleet.hosts.transport import CHUNK_BYTES, Execution, Interruptible, feed
from gpufleet.model.access import Client, Hop

_FAILED = 255  # ssh's status for a failure of its own, and for a command that a signal ended
_POLL_SECONDS = 0.01
# A ProxyCommand may well log in to a gateway, whose sshd drops connections once ten are logging in.
_MOST_AT_ONCE = 8
_TURNS: dict[str, BoundedSemaphore] = {}


class OpenSsh:
    """A login to one hop, directly or through `jump`. `label` names the hop in errors."""

    def __init__(
        self, hop: Hop, settings: Settings, trust: Trust, label: str, jump: "OpenSsh | None"
    ) -> None:
        self.label = label
        self.host_key = ""  # the key that the host showed
        self.client: Client = "openssh"
        self._hop, self._settings, self._trust, self._jump = hop, settings, trust, jump
        self._folder, self._numbers = _private_folder(), count()
        self._socket, self._log = self._folder / "socket", self._folder / "log"
        self._known_hosts = self._folder / "known_hosts"
        self._master: subprocess.Popen[bytes] | None = None
        self._lock = Lock()

    def establish(self, key: str | None, timeout: float, silence: float) -> None:
        """Verifies the host, then logs in. Closes if either fails."""
        with self._starting(timeout):
            files = key_files(self._hop, self._settings, key, self._folder)
            hop, jump = self._hop, self._jump
            relay = forward_command(jump._socket, hop.hostname, hop.port) if jump else None
            self._flags = login_flags(hop, self._settings, files, relay, silence)
            with self._turn():
                self._log_in()

    def join_users_login(self, is_jump: bool, timeout: float, silence: float) -> None:
        """Goes by the user's ControlMaster alone, where only a person can pass what lies before the host.

        The host is verified by a connection through that login to its own sshd. A jump host may run no
        command, and any other may forward nothing.
        """
        with self._starting(timeout):
            socket = self._settings.path(self._settings["ControlPath"])
            relay = forward_command(socket, "127.0.0.1", self._hop.port) if is_jump else sshd_command(socket)
            flags = login_flags(self._hop, self._settings, [], relay, silence)
            self._flags = [*as_flags("PreferredAuthentications=none"), *flags]
            self._log_in()

    @contextmanager
    def _starting(self, timeout: float) -> Iterator[None]:
        self._timeout = timeout
        try:
            self._known_hosts.write_text(self._trust.as_known_hosts())
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise HostError(f"Cannot run ssh for {self.label}: {error.strerror}.") from error
            raise

    def _turn(self) -> AbstractContextManager[object]:
        if not self._hop.proxied:
            return nullcontext()
        return _TURNS.setdefault(self._settings["ProxyCommand"], BoundedSemaphore(_MOST_AT_ONCE))

    def _log_in(self) -> None:
        errors = self._folder / "errors"  # a ProxyCommand's, and the host's banner
        strictness = "accept-new" if self._trust.takes_any else "yes"
        argv = self._argv(
            self._log, self._known_hosts, "ControlMaster=yes", "LogLevel=DEBUG1", strict=strictness
        )
        with errors.open("wb") as file:
            self._master = master = self._start([argv[0], "-N", *argv[1:]], stderr=file)
        if not self._wait_for(master, self._socket.exists):  # ssh makes its socket once it has logged in
            late = master.poll() is None
            leash.interrupt(master)  # and no more, so that its leash still deletes the folder if we die
            log = SshLog.read(self._log)
            if not (log.verified and self._borrow_users_login()):
                if late and log.verified:
                    raise Unreachable(
                        f"Cannot reach {self.label}: no SSH login within {self._timeout:g} s. "
                        "A security key or an agent may be waiting for you to confirm it."
                    )
                raise self._failure(log) or self._unreachable(log, SshLog.read(errors), late)
        self.host_key = self._shown_key(SshLog.read(self._log))

    def _borrow_users_login(self) -> bool:
        """Goes on through the user's ControlMaster, if one is open. Returns whether one is.

        It comes second since its name may stand for another host, as private addresses repeat behind jumps.
        """
        if not (socket := users_socket(self._settings)):
            return False
        self._socket, self.client = socket, "control-master"
        return True

    def _argv(self, log: Path, known_hosts: Path, *options: str, strict: str = "yes") -> list[str]:
        """Returns ssh's command line up to the host's name. Of two values for an option, the first counts."""
        own = (f"UserKnownHostsFile={quote(known_hosts)}", f"StrictHostKeyChecking={strict}")
        flags = as_flags(*options, *own, f"ControlPath={quote(self._socket)}")
        return ["ssh", "-E", str(log), *flags, *self._flags]

    def _start(self, argv: list[str], **streams: object) -> subprocess.Popen[bytes]:
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        return leash.start(argv, self._folder, **(quiet | streams))

    def _failure(self, log: SshLog) -> HostError | None:
        """Returns the error for a login that the host, or we, turned down."""
        if log.distrusted:
            self._trust.verify(self._shown_key(log), self.label)
            return HostKeyChanged(
                f"ssh does not trust the host key {log.shown_fingerprint} of {self.label}: {log.last_words}."
            )
        if log.refusal:
            return KeyRefused(
                f"{self.label} refused the login of user {self._hop.user}: {log.refusal}. Make "
                f"`ssh -o BatchMode=yes {self._hop.name}` work, or give `user` and `identity_file`."
            )
        if log.no_algorithm:
            return HostError(f"{self.label} shares no SSH algorithm with ssh: {log.last_words}.")
        return None

    def _unreachable(self, log: SshLog, errors: SshLog, late: bool) -> Unreachable:
        if self._jump and not late and "forwarding request failed" in errors.text:
            return self._jump._cannot_forward(self._hop.hostname, self._hop.port)
        why = f"no SSH login within {self._timeout:g} s" if late else log.last_words or errors.last_words
        if self._hop.proxied and errors.last_words and not log.shown_fingerprint:
            why += f". Its ProxyCommand said: {errors.last_words}"
        return Unreachable(f"Cannot reach {self.label}: {why}.")

    def _shown_key(self, log: SshLog) -> str:
        """Returns the key whose fingerprint is in the log. Raises Unreachable if that can't be learnt."""
        if key := _find_key(self._known_hosts, log) or self._ask_for_key(log):
            return key
        kind = HostKeyChanged if log.distrusted else Unreachable
        raise kind(f"{self.label} showed the host key {log.shown_fingerprint} once, and then not again.")

    def _ask_for_key(self, log: SshLog) -> str | None:
        """Connects again, and offers no login. ssh tells a key only by writing it to an empty known_hosts."""
        file = self._folder / f"shown-{next(self._numbers)}"
        unset = [
            f"{name}=none" for name in ("KnownHostsCommand", "RevokedHostKeys") if self._settings.get(name)
        ]
        options = ["ControlPath=none", "PreferredAuthentications=none", *unset]
        options.append(f"HostKeyAlgorithms={log.key_algorithm}")
        process = self._start(self._argv(file.with_suffix(".log"), file, *options, strict="accept-new"))
        try:
            self._wait_for(process, lambda: _find_key(file, log))
        finally:
            leash.end(process)
        return _find_key(file, log)

    def _wait_for(self, process: subprocess.Popen[bytes], is_done: Callable[[], object]) -> bool:
        """Returns whether it was done before the process ended or a login's time was up."""
        deadline = time.monotonic() + self._timeout
        while not is_done():
            if process.poll() is not None or time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def execute(
        self, command: str, name: str, stdin: BinaryIO, timeout: float | None, interruptible: Interruptible
    ) -> Execution:
        """Runs a command, which errors call `name`.

        Where the host allows no more sessions on this login, ssh makes another, and checks it as strictly.
        """
        log = self._folder / f"log-{next(self._numbers)}"
        argv = [*self._argv(log, self._known_hosts, "ControlMaster=no", "LogLevel=ERROR"), command]
        pipe = subprocess.PIPE
        with tempfile.TemporaryFile() as errors:
            process = self._start(argv, stdin=pipe, stdout=pipe, stderr=errors)
            assert process.stdin and process.stdout
            try:
                with (
                    interruptible(lambda: leash.interrupt(process)),
                    watchdog(timeout, lambda: leash.interrupt(process)) as expired,
                ):
                    Thread(target=feed, args=(stdin, process.stdin), daemon=True).start()
                    while chunk := os.read(process.stdout.fileno(), CHUNK_BYTES):
                        yield chunk
                    status = process.wait()
            finally:
                leash.end(process)
                process.stdout.close()
                said = SshLog.read(log)
                log.unlink(missing_ok=True)
            if expired.is_set():
                raise TimeoutError
            if status < 0 or (status == _FAILED and (said.last_words or self._was_lost())):
                raise self._command_failure(said, name)
            errors.seek(0)
            return status, errors.read()

    def _command_failure(self, log: SshLog, name: str) -> HostError:
        if log.distrusted:
            return HostKeyChanged(f"The host key of {self.label} has changed since we logged in.")
        return self._failure(log) or lost_connection(self.label, name)

    def _was_lost(self) -> bool:
        time.sleep(0.1)  # a dying ssh ends its sessions before it takes its socket away
        return not self.is_active()

    def forward(self, host: str, port: int, timeout: float) -> Forwarded:
        """Returns a TCP connection that the peer makes. Raises Unreachable."""
        try:
            return control_socket.forward(self._socket, host, port, timeout)
        except OSError as error:
            raise self._cannot_forward(host, port) from error

    def _cannot_forward(self, host: str, port: int) -> Unreachable:
        forbidden = SshLog.read(self._log).forwarding_forbidden
        return cannot_forward(self.label, host, port, lost=not self.is_active(), forbidden=forbidden)

    def is_active(self) -> bool:
        master = self._master
        if self.client == "control-master":
            return control_socket.is_live(self._socket)
        return master is not None and master.poll() is None

    def close(self) -> None:
        with self._lock:
            master, self._master = self._master, None
        if master:
            leash.end(master)
        shutil.rmtree(self._folder, ignore_errors=True)


def users_socket(settings: Settings) -> Path | None:
    """Returns the socket of the user's ControlMaster for a hop, if one is open."""
    path = settings.get("ControlPath")
    return socket if path and control_socket.is_live(socket := settings.path(path)) else None


def _find_key(known_hosts: Path, log: SshLog) -> str | None:
    return next(
        (k for k in known_keys(known_hosts, None) if keys.fingerprint(k) == log.shown_fingerprint), None
    )


def _private_folder() -> Path:
    """Returns a new folder whose path is short enough for a socket's, and plain enough for ssh's options."""
    is_fit = re.fullmatch(r"[\w/.-]{1,50}", tempfile.gettempdir())
    return Path(tempfile.mkdtemp(prefix="gpufleet-ssh-", dir=None if is_fit else "/tmp"))
