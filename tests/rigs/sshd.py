"""A real sshd on loopback, with a home, a PATH and a host key of its own."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from gpufleet.model.access import Hop, Route
from tests.rigs.host_python import SYSTEM_PATH, host_python
from tests.rigs.processes import end, families, wait_until

NO_DOCKER_DAEMON = {"DOCKER_HOST": "unix:///nonexistent/docker.sock"}  # keeps a host off this machine's own
BASIC_TOOLS = ("sh", "bash", "cat", "chmod", "env", "id", "ls", "mkdir", "mv", "rm", "sleep", "true", "uname")
PLAIN_USER, PLAIN_UID = "plain", 61234


def new_key(path, passphrase=None):
    """Writes an Ed25519 key and its .pub file, and returns the public key."""
    path = Path(path)
    key = Ed25519PrivateKey.generate()
    form = serialization.PrivateFormat.OpenSSH
    lock = serialization.NoEncryption()
    if passphrase:
        lock = form.encryption_builder().kdf_rounds(1).build(passphrase.encode())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    path.write_bytes(key.private_bytes(serialization.Encoding.PEM, form, lock))
    public = key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    Path(f"{path}.pub").write_bytes(public + b"\n")
    return public.decode()


def free_port(address="127.0.0.1"):
    with socket.create_server((address, 0)) as listener:
        return listener.getsockname()[1]


def write_tunnel(path):
    """Writes a ProxyCommand that takes a loopback port. Like a vendor's, it starts a process of its own."""
    lines = ['exec 3<>"/dev/tcp/127.0.0.1/$1" 4<&0 || exit', "cat <&4 >&3 2>/dev/null &", "exec cat <&3"]
    path.write_text("\n".join(["#!/bin/bash", *lines, ""]))
    path.chmod(0o755)
    return path


class Reachable:
    """The ways to name a test host that has an address, a port, a user and a key_file."""

    def config(self, **overrides):
        """Returns the host as a stack file lists it."""
        login = {"user": self.user, "identity_file": str(self.key_file)}
        return {"hostname": self.address, "port": self.port, **login, **overrides}

    def hop(self, **overrides):
        login = {"user": self.user, "key": str(self.key_file)}
        return Hop(**{"hostname": self.address, "port": self.port, **login, **overrides})

    @property
    def route(self):
        return Route(self.hop())

    @property
    def keyring(self):
        return {str(self.key_file): self.key_file.read_text()}


class SshHost(Reachable):
    """A host that `key_file` opens. Programs in `bin` come first on its PATH.

    `options` are more sshd_config lines. For root, `names` is the text of its /etc/hosts.

    Logins are the current user's. For root there is also `unprivileged`, and `user` to name that account.
    """

    def __init__(
        self,
        folder,
        address="127.0.0.1",
        port=None,
        *,
        env=None,
        python=True,
        unprivileged=False,
        user=None,
        options=(),
        names=None,
    ):
        self.folder = Path(folder).resolve()
        self.address, self.port = address, port
        self._unprivileged = unprivileged and os.geteuid() == 0
        self.user = user or (PLAIN_USER if self._unprivileged else getpass.getuser())
        self._own_account = self.user != getpass.getuser()
        self._options, self._names, self._server = options, names, None
        self.folder.mkdir(parents=True, exist_ok=True)
        # Other users cannot enter pytest's folders.
        self._files = (
            Path(tempfile.mkdtemp(prefix="host-", dir="/tmp")) if self._unprivileged else self.folder
        )
        self.home, self.bin = self._files / "home", self._files / "bin"
        self.authorized_keys = self.home / ".ssh/authorized_keys"
        self.key_file, self.log = self.folder / "client_key", self.folder / "sshd.log"
        self.host_key = new_key(self.folder / "host_key")
        path = f"{self.bin}:{host_python().parent}:{SYSTEM_PATH}" if python else str(self.bin)
        self.env = {"HOME": str(self.home), "PATH": path, **NO_DOCKER_DAEMON, **(env or {})}
        self._populate(python)

    def _populate(self, python):
        self.bin.mkdir(exist_ok=True)
        self.add_tool(
            "poweroff", "echo 'this test host cannot be powered off' >&2; exit 1"
        )  # hides the real one
        self.authorized_keys.parent.mkdir(parents=True, exist_ok=True)
        self.authorize(new_key(self.key_file))
        if not python:
            for tool in BASIC_TOOLS:
                (self.bin / tool).symlink_to(shutil.which(tool, path=SYSTEM_PATH))
        if self._unprivileged:
            self._files.chmod(0o755)
            for path in (self.home, *self.home.rglob("*")):
                os.chown(path, PLAIN_UID, PLAIN_UID)

    def authorize(self, public_key):
        with self.authorized_keys.open("a") as file:
            file.write(public_key.strip() + "\n")

    def add_tool(self, name, script):
        """Puts a shell script on the host's PATH."""
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def logins(self):
        """Returns how many logins it has accepted since it last started."""
        return self.log.read_text().count("Accepted publickey")

    def start(self):
        if self._server:
            return
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        # Another test may take a free port before sshd does.
        for port in [self.port] if self.port else (free_port(self.address) for _ in range(5)):
            if self._listen(port):
                self.port = port
                return
        raise RuntimeError(f"sshd did not start: {self.log.read_text()}")

    def _listen(self, port):
        config = self.folder / "sshd_config"
        config.write_text(self._sshd_config(port))
        with self.log.open("w") as log:
            command = [*self._namespace(), "/usr/sbin/sshd", "-D", "-e", "-f", config]
            server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        wait_until(lambda: server.poll() is not None or "Server listening" in self.log.read_text(), "sshd")
        self._server = server if server.poll() is None else None
        return self._server

    def _sshd_config(self, port):
        variables = (
            f"{name}={value}".replace("\\", "\\\\").replace('"', '\\"') for name, value in self.env.items()
        )
        lines = [
            *self._options,  # the first value wins
            f"ListenAddress {self.address}:{port}",
            f'HostKey "{self.folder}/host_key"',
            f'AuthorizedKeysFile "{self.authorized_keys}"',
            "SetEnv " + " ".join(f'"{variable}"' for variable in variables),
            # sshd starts commands in the account's real home.
            'ForceCommand cd && eval "${SSH_ORIGINAL_COMMAND:-exec sh}"',
            "AuthenticationMethods publickey",
            "KexAlgorithms curve25519-sha256@libssh.org",  # ssh's first choice takes longer than all the rest
            "PermitUserRC no",
            "PidFile none",
            "PrintLastLog no",
            "PrintMotd no",
            "StrictModes no",
            "UsePAM no",
        ]
        return "\n".join(lines) + "\n"

    def _namespace(self):
        """Returns the prefix that gives sshd its mounts, if it needs any."""
        mounts = self._mounts()
        return ["unshare", "--mount", "sh", "-c", " && ".join([*mounts, 'exec "$@"']), "sh"] if mounts else []

    def _mounts(self):
        """Returns the commands that add an account or names, or keep a shim off this machine's systemd."""
        mounts = []
        if self._own_account:
            uid = PLAIN_UID if self._unprivileged else 0
            passwd = self.folder / "passwd"
            passwd.write_text(
                f"{self.user}:*:{uid}:{uid}::{self.home}:/bin/sh\n{Path('/etc/passwd').read_text()}"
            )
            passwd.chmod(0o644)
            mounts.append(f"mount --bind {shlex.quote(str(passwd))} /etc/passwd")
        if self._names is not None:
            (self.folder / "hosts").write_text(self._names)
            mounts.append(f"mount --bind {shlex.quote(str(self.folder / 'hosts'))} /etc/hosts")
        if os.geteuid() == 0 and os.path.isdir("/run/systemd/system"):
            mounts.append("mount -t tmpfs none /run/systemd")
        if mounts:  # then it may be another user's, or be drained, and shims tell of drains there
            mounts.append("mount -t tmpfs none /var/tmp")
        return mounts

    def stop(self):
        """Stops listening and drops every connection. The shim and its jobs go on."""
        if server := self._server:
            end([p for p in families(lambda p: p.pid == server.pid) if p.name.startswith("sshd")])
            server.wait()
            self._server = None

    def change_host_key(self):
        self.stop()
        self.host_key = new_key(self.folder / "host_key")
        self.start()

    def end_processes(self):
        """Kills all that was started on this host, as a power cut would."""
        while processes := families(self._started_here):
            end(processes)

    def _started_here(self, process):
        if f"HOME={self.home}" in process.words("environ"):
            return True
        return process.name.startswith("python") and any(
            word.startswith(f"{self.home}/") for word in process.words("cmdline")
        )

    def close(self):
        self.stop()
        self.end_processes()
        if self._unprivileged:
            shutil.rmtree(self._files)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.close()
