"""Turns what the configuration says about a host into a route and its keys. No host is contacted."""

import getpass
import os
import re
import stat
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.hosts.ssh import keys
from gpufleet.hosts.ssh.read_config import Alias, resolve_alias
from gpufleet.model.access import Hop, Keyring, Route
from gpufleet.spec import UNKNOWN, is_unknown
from gpufleet.spec.login import Login

MAX_KEY_BYTES = 64 * 1024
HOSTNAME = re.compile(r"[\w:][\w.:%-]*")


class Logins:
    """A resolver of logins into routes, which gathers their keys in `keyring`.

    Keys are named by fingerprint, so routes are the same wherever the key files lie. For a key that only the
    agent can use, the keyring holds the public key.
    """

    def __init__(self) -> None:
        self.keyring: Keyring = {}
        self._aliases: dict[Login, Alias] = {}

    def route(self, login: Login) -> Route:
        """Returns the route for a login. Raises a GpufleetError that names the host and the field."""
        alias = self._alias(login)
        target = self._hop(login, alias)
        if not alias.jump:
            return Route(target)
        jump_alias = self._alias(alias.jump)
        if jump_alias.jump:
            raise GpufleetError(
                f"{alias.jump.where}: the jump host {alias.jump.hostname} lies behind "
                f"{jump_alias.jump.hostname}, but only one jump host is supported."
            )
        return Route(target, self._hop(alias.jump, jump_alias))

    def _alias(self, login: Login) -> Alias:
        if is_unknown(login.hostname) or is_unknown(login.user):
            return Alias(login.hostname, login.user or getpass.getuser(), login.port or 22, jump=login.jump)
        if not HOSTNAME.fullmatch(login.hostname):
            raise GpufleetError(
                f"{login.where}: {login.hostname!r} is not a host name or an address. "
                "Give the user and the port as `user` and `port`."
            )
        if login not in self._aliases:
            self._aliases[login] = resolve_alias(login)
        return self._aliases[login]

    def _hop(self, login: Login, alias: Alias) -> Hop:
        key, host_key = self._key(login, alias), login.host_key or alias.host_key
        written = login.hostname if login.hostname.lower() != alias.hostname.lower() else None
        hop = Hop(alias.hostname, alias.user, alias.port, key, host_key, alias=written)
        if not hop.host_key or is_unknown(hop.host_key):
            return hop
        if not (host_key := keys.find_public_key(hop.host_key)):
            raise GpufleetError(
                f"{login.where}: the host_key of {login.hostname} is not a public key. "
                "Give the line in the host's /etc/ssh/ssh_host_ed25519_key.pub."
            )
        return replace(hop, host_key=host_key)

    def _key(self, login: Login, alias: Alias) -> str | None:
        """Returns the name of the login's key in the keyring, or None to try all of the agent's."""
        if is_unknown(login.ssh_key) or is_unknown(str(login.identity_file)):
            return UNKNOWN
        if login.ssh_key is not None:
            return self._add_key(login, "ssh_key", login.ssh_key)
        if login.identity_file:
            return self._add_key(login, f"identity_file {login.identity_file}", login.identity_file)
        present = [path for path in alias.identity_files if os.path.exists(path)]
        if not present and (self._agent_keys or is_unknown(login.hostname)):
            return None  # an unknown name may yet turn out to be an alias
        if files := present or alias.identity_files:
            return self._add_key(login, f"IdentityFile {files[0]} (from ~/.ssh/config)", files[0])
        raise GpufleetError(
            f"{login.where}: there is no key for {login.hostname}. Give `identity_file` or `ssh_key`, "
            "or add one to the SSH agent at SSH_AUTH_SOCK with `ssh-add`."
        )

    def _add_key(self, login: Login, field: str, source: str | Path) -> str:
        """Adds a key to the keyring, and returns its name there."""
        try:
            public, text = self._load_key(source)
        except keys.UnusableKey as error:
            raise GpufleetError(f"{login.where}: the {field} of {login.hostname} {error}.") from None
        name = keys.fingerprint(public)
        if "PRIVATE KEY" not in self.keyring.get(name, ""):
            self.keyring[name] = text
        return name

    def _load_key(self, source: str | Path) -> tuple[str, str]:
        """Returns the public key, and the text for the keyring."""
        try:
            text = keys.normalize_private_key(_read_key_file(source) if isinstance(source, Path) else source)
            return keys.public_key(text), text
        except keys.LockedKey as locked:
            public = locked.public
            if not public and isinstance(source, Path) and (beside := Path(f"{source}.pub")).is_file():
                public = keys.find_public_key(_read_key_file(beside))
            if public and public in self._agent_keys:
                return public, public
            raise

    @cached_property
    def _agent_keys(self) -> list[str]:
        if not os.environ.get("SSH_AUTH_SOCK"):
            return []
        from gpufleet.hosts.ssh.signers import agent_keys

        return agent_keys()


def _read_key_file(path: Path) -> str:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe would block
            raise keys.UnusableKey("is not a file")
        with path.open(errors="replace") as file:
            text = file.read(MAX_KEY_BYTES + 1)
    except FileNotFoundError:
        raise keys.UnusableKey("does not exist") from None
    except OSError as error:
        raise keys.UnusableKey(f"cannot be read: {error.strerror}") from None
    if len(text) > MAX_KEY_BYTES:
        raise keys.UnusableKey(f"is over {MAX_KEY_BYTES // 1024} KiB, too large for a key")
    return text
