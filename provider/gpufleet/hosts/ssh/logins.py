"""Turns what the configuration says about a host into a route and its keys. No host is contacted."""

import getpass
import os
import re
import stat
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.hosts.errors import HostError
from gpufleet.hosts.ssh import keys
from gpufleet.hosts.ssh.known_hosts import ssh_trusts_otherwise
from gpufleet.hosts.ssh.lookups import Lookups
from gpufleet.hosts.ssh.read_config import HOSTNAME, Settings, config_in_use, has_ssh, user_config
from gpufleet.model.access import Hop, Keyring, Route
from gpufleet.spec import UNKNOWN, is_unknown
from gpufleet.spec.login import Login

MAX_KEY_BYTES = 64 * 1024
MAX_JUMPS = 8

_JUMP = re.compile(
    r"(?:ssh://)?(?:(?P<user>.+)@)?\[?(?P<hostname>(?<=\[)[^\]]+|[^:\[\]]+)\]?(?::(?P<port>\d+))?"
)
# How a ProxyJump was written before there was one. Taken as that, its host key is verified like any other.
_JUMP_AS_COMMAND = re.compile(
    r"(?:exec )?ssh(?: -q)?(?: -W %h:%p (\w[\w.@-]*)| (\w[\w.@-]*) -W %h:%p)(?: -q)?"
)
# The options that change where a connection goes or whom it trusts, and which only ssh can follow.
_ONLY_SSH = ("BindAddress", "BindInterface", "CertificateFile", "KnownHostsCommand", "RevokedHostKeys")


class Logins:
    """A resolver of logins into routes, which gathers their keys in `keyring`.

    Keys are named by fingerprint, so routes are the same wherever the key files lie. For a key that only the
    agent can use, the keyring holds the public key.
    """

    def __init__(self) -> None:
        self.keyring: Keyring = {}
        self._lookups = Lookups()

    def route(self, login: Login) -> Route:
        """Returns the route for a login. Raises a GpufleetError that names the host and the field."""
        config = config_in_use()
        hops = [self._with_keys(*step) for step in self._way(login, config)]
        if config is None:
            hops = _with_former(hops, [hop for _, hop, _ in self._way(login, user_config())])
        return _route_of(hops)

    def _way(self, login: Login, config: str | None) -> list[tuple[Login, Hop, Settings | None]]:
        """Returns the host and then its jump hosts, each with its address and ssh's settings for it."""
        way: list[tuple[Login, Hop, Settings | None]] = []
        step: Login | None = login
        while step:
            if len(way) > MAX_JUMPS:
                raise GpufleetError(
                    f"{login.where}: {login.hostname} lies behind more than {MAX_JUMPS} jump hosts. "
                    f"Check that the ProxyJump in ~/.ssh/config doesn't apply to {step.hostname} itself."
                )
            settings = self._look_up(step, config)
            jump: Login | None = step.jump or (_configured_jump(login.where, settings) if settings else None)
            way.append((step, _address(step, settings, jump is not None), settings))
            step = jump
        return way

    def _look_up(self, login: Login, config: str | None) -> Settings | None:
        if is_unknown(login.hostname) or is_unknown(login.user):
            return None
        if not HOSTNAME.fullmatch(login.hostname):
            raise GpufleetError(
                f"{login.where}: {login.hostname!r} is not a host name or an address. "
                "Give the user and the port as `user` and `port`."
            )
        if not has_ssh():
            return None
        try:
            return self._lookups.settings(login.hostname, login.user, login.port, config)
        except HostError as error:
            raise GpufleetError(f"{login.where}: {error}") from None

    def _with_keys(self, login: Login, hop: Hop, settings: Settings | None) -> Hop:
        """Returns the hop with its keys, and with the client that is to log in."""
        host_key = login.host_key
        if host_key and not is_unknown(host_key) and not (host_key := keys.find_public_key(host_key)):
            raise GpufleetError(
                f"{login.where}: the host_key of {login.hostname} is not a public key. "
                "Give the line in the host's /etc/ssh/ssh_host_ed25519_key.pub."
            )
        hop = replace(hop, host_key=host_key)
        if is_unknown(login.ssh_key) or is_unknown(str(login.identity_file)):
            return replace(hop, key=UNKNOWN)
        if login.ssh_key is not None:
            hop = replace(hop, key=self._add_key(login, "ssh_key", login.ssh_key))
        elif login.identity_file:
            hop = self._with_key_file(login, login.identity_file, hop, settings)
        elif settings:
            return replace(hop, key=self._configured_key(login, settings), client="openssh")
        elif not (self._agent_keys or is_unknown(login.hostname) or is_unknown(login.user)):
            raise GpufleetError(
                f"{login.where}: there is no key for {login.hostname}. Give `identity_file` or `ssh_key`, "
                "add one to the SSH agent with `ssh-add`, or install OpenSSH's client."
            )
        return replace(hop, client="openssh") if settings and _needs_ssh(hop, settings) else hop

    def _with_key_file(self, login: Login, path: Path, hop: Hop, settings: Settings | None) -> Hop:
        """Returns the hop with an `identity_file`. Its path is kept only if ssh must read more there."""
        home = Path.home()
        kept = f"~/{path.relative_to(home)}" if path.is_relative_to(home) else str(path)
        try:
            key = self._add_key(login, f"identity_file {path}", path)
        except GpufleetError as error:
            if settings and _ssh_can_sign(error.__cause__, settings):
                return replace(hop, key_file=kept)
            raise
        has_certificate = settings and os.path.exists(f"{path}-cert.pub")
        return replace(hop, key=key, key_file=kept if has_certificate else None)

    def _configured_key(self, login: Login, settings: Settings) -> str | None:
        """Returns the first IdentityFile that exists, if we can use it. `destroy` then needs no file."""
        try:
            path = next(path for path in settings.identity_files if os.path.exists(path))
            return self._add_key(login, "IdentityFile", path)
        except (StopIteration, GpufleetError):
            return None

    def _add_key(self, login: Login, field: str, source: str | Path) -> str:
        """Adds a key to the keyring, and returns its name there."""
        try:
            public, text = self._load_key(source)
        except keys.UnusableKey as error:
            raise GpufleetError(f"{login.where}: the {field} of {login.hostname} {error}.") from error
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


def _route_of(hops: list[Hop]) -> Route:
    return Route(*hops[:2]).with_hops(hops)


def _with_former(hops: list[Hop], former: list[Hop]) -> list[Hop]:
    """Returns the hops with a note of what they are without the system's file, as for the first release."""
    users = {hop.name: hop.user for hop in former}
    hops = [
        hop if users.get(hop.name, hop.user) == hop.user else replace(hop, former_user=users[hop.name])
        for hop in hops
    ]
    identity = _route_of(former).identity
    return hops if identity == _route_of(hops).identity else [replace(hops[0], known_as=identity), *hops[1:]]


def _address(login: Login, settings: Settings | None, has_jump: bool) -> Hop:
    """Returns where a login goes, and as whom. What the login itself gives beats ssh's configuration."""
    if settings is None:
        return Hop(login.hostname, login.user or getpass.getuser(), login.port or 22)
    is_alias = settings["HostName"].lower() != login.hostname.lower()
    return Hop(
        login.hostname if settings["HostName"] == login.hostname.lower() else settings["HostName"],
        settings["User"],
        int(settings["Port"]),
        alias=login.hostname if is_alias else None,
        proxied=bool(settings.get("ProxyCommand")) and not has_jump,
    )


def _configured_jump(where: str, settings: Settings) -> Login | None:
    """Returns the last jump host that ssh's configuration gives, with those before it."""
    as_command = _JUMP_AS_COMMAND.fullmatch(settings.get("ProxyCommand") or "")
    written = (as_command[1] or as_command[2]) if as_command else settings.get("ProxyJump")
    jump = None
    for part in settings.expand(written).split(",") if written else ():
        if not (match := _JUMP.fullmatch(part)):
            raise GpufleetError(
                f"{where}: ~/.ssh/config gives {settings.name} the jump host {part!r}. "
                "Write it as [user@]hostname[:port]."
            )
        port = int(match["port"]) if match["port"] else None
        jump = Login(
            f"{where} (its ProxyJump in ~/.ssh/config)", match["hostname"], match["user"], port, jump=jump
        )
    return jump


def _needs_ssh(hop: Hop, settings: Settings) -> bool:
    """Returns whether ssh knows more about a hop than the built-in client would."""
    if hop.proxied or hop.key_file or any(map(settings.get, _ONLY_SSH)):
        return True
    return not hop.host_key and ssh_trusts_otherwise(hop, settings)


def _ssh_can_sign(failure: BaseException | None, settings: Settings) -> bool:
    """Returns whether ssh may get in with a key that we can't use, as by a token or an open login."""
    if not isinstance(failure, keys.LockedKey):
        return False
    others = ("IdentityAgent", "PKCS11Provider", "ControlPath")
    return (failure.public or "").startswith("sk-") or any(map(settings.get, others))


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
