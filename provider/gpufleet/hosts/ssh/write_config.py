"""The stack's hosts as OpenSSH configuration, for ssh, rsync and editors."""

import hashlib
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.hosts.ssh import keys
from gpufleet.hosts.ssh.known_hosts import trust_in
from gpufleet.hosts.ssh.logins import HOSTNAME
from gpufleet.model.access import Hop, Keyring, Route

# ssh hands some of these to a shell, so quoting is not enough.
_ALIAS = re.compile(r"\w[\w.-]*")
_USER = re.compile(r"\w[\w.@\\ -]*")
_PATH = re.compile(r"(?!.*\$\{)[^\x00-\x1f]+")

_STRICT = (
    "StrictHostKeyChecking yes",
    "GlobalKnownHostsFile /dev/null",
    "UpdateHostKeys no",
    "CheckHostIP no",
    "PreferredAuthentications publickey",
    "ControlPath none",  # private addresses repeat behind different jump hosts
    "ServerAliveInterval 15",
)


def write_ssh_config(folder: Path, hosts: Mapping[str, Route], keyring: Keyring) -> str:
    """Writes key files and known_hosts into a private folder, and returns the text that refers to them.

    Text from an earlier call stays valid. This machine gets no entry, and ssh refuses a host whose key
    was never seen.
    """
    folder = Path(_require_safe(_PATH, os.path.abspath(folder), "folder"))
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        files = _Files(folder, keyring)
        blocks = {}
        for alias, route in hosts.items():
            if not route.target:
                continue
            jump = "none"
            if route.jump:
                settings = [*files.settings(route.jump), "ProxyJump none"]
                jump = _content_name("gpufleet-jump", *settings)
                blocks[jump] = settings
            blocks[_require_safe(_ALIAS, alias, "name")] = [
                *files.settings(route.target),
                f"ProxyJump {jump}",
            ]
        files.write_known_hosts()
    except OSError as error:
        raise GpufleetError(f"Cannot write SSH keys to {folder}: {error.strerror}.") from error
    return "\n".join("\n    ".join([f"Host {alias}", *lines]) + "\n" for alias, lines in blocks.items())


class _Files:
    """The key files and known_hosts in one folder.

    Key files and host key aliases are named after their keys, so calls never overwrite each other's.
    """

    def __init__(self, folder: Path, keyring: Keyring) -> None:
        self._folder, self._keyring = folder, keyring
        self._known_hosts = folder / "known_hosts"
        self._known_lines: set[str] = set()

    def settings(self, hop: Hop) -> list[str]:
        """Returns the configuration lines for a hop, and writes its key file."""
        trust = trust_in(hop)
        trusted = sorted(set(trust.keys) - set(trust.revoked))
        key_alias = _content_name("gpufleet", *trusted)
        self._known_lines.update(f"{key_alias} {key}" for key in map(keys.find_public_key, trusted) if key)
        lines = [
            f"HostName {_require_safe(HOSTNAME, hop.hostname, 'address').replace('%', '%%')}",
            f"Port {hop.port:d}",
            f"User {_quote(_require_safe(_USER, hop.user, 'user'))}",
            f"HostKeyAlias {key_alias}",
            f"UserKnownHostsFile {_quote(str(self._known_hosts))}",
        ]
        if hop.key is not None:
            lines += [f"IdentityFile {_quote(str(self._key_file(hop.key)))}", "IdentitiesOnly yes"]
        return [*lines, *_STRICT]

    def _key_file(self, name: str) -> Path:
        if (text := self._keyring.get(name)) is None:
            raise GpufleetError(f"The SSH key {name} is not among the stack's keys.")
        path = self._folder / _content_name("key", text)
        if not path.exists():
            # Given a public key, ssh asks the agent. It cannot read every key in PEM form.
            _write_private(path, keys.find_public_key(text) or keys.openssh_text(keys.load_private_key(text)))
        return path

    def write_known_hosts(self) -> None:
        earlier = self._known_hosts.read_text().splitlines() if self._known_hosts.exists() else []
        _write_private(
            self._known_hosts, "".join(f"{line}\n" for line in sorted({*earlier, *self._known_lines}))
        )


def _write_private(path: Path, text: str) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(text)
    os.replace(file.name, path)


def _content_name(prefix: str, *content: str) -> str:
    return f"{prefix}-{hashlib.sha256(repr(content).encode()).hexdigest()[:24]}"


def _require_safe(form: re.Pattern[str], text: str, what: str) -> str:
    """Returns the text, or raises if it does not have the form."""
    if not form.fullmatch(text):
        raise GpufleetError(
            f"The {what} {text!r} has characters that OpenSSH's configuration cannot hold safely."
        )
    return text


def _quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
