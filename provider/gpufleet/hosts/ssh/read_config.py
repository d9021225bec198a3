"""Reads what ssh's configuration says about a host. OpenSSH itself parses it, so Include and Match work."""

import getpass
import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gpufleet.hosts.errors import HostError

# ssh hands these to a shell, as a ProxyCommand's %h and %r, so quoting is not enough.
HOSTNAME = re.compile(r"[\w:][\w.:%+-]*")
USER = re.compile(r"[\w.](?:[\w.@\\ +-]|\$(?![\w@-]))*")

_DEFAULT_KEYS = ("id_rsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk", "id_xmss", "id_dsa")
_LOOK_UP_SECONDS = 20


@dataclass(frozen=True)
class Settings:
    """The options that ssh would use for `name`, as `ssh -G` prints them."""

    name: str
    options: Mapping[str, Sequence[str]]

    def get(self, option: str) -> str | None:
        """Returns an option's value, or None if it is unset, switched off with `none`, or unknown to ssh."""
        value = next(iter(self.options.get(option.lower(), ())), "none")
        return None if value == "none" else value

    def __getitem__(self, option: str) -> str:
        return self.options[option.lower()][0]

    @property
    def identity_files(self) -> list[Path]:
        """Returns the key files that the configuration names, which leaves out ssh's default ones."""
        return [self.path(name) for name in self.options.get("identityfile", ()) if name != "none"]

    @property
    def known_hosts_files(self) -> list[Path]:
        """Returns the user's files, and then those of the system's that the user may read."""
        home = _account_home()
        own = [
            Path.home() / ".ssh" / path.name if home and path.parent == home / ".ssh" else path
            for path in self._paths("UserKnownHostsFile")
        ]
        return own + [path for path in self._paths("GlobalKnownHostsFile") if os.access(path, os.R_OK)]

    def _paths(self, option: str) -> list[Path]:
        # Spaces part the paths, and may be in them too.
        return [self.path(path) for path in re.split(r" (?=[/~%$])", self.get(option) or "") if path]

    def path(self, text: str) -> Path:
        return Path(os.path.expanduser(os.path.expandvars(self.expand(text))))

    def expand(self, text: str) -> str:
        tokens = {"%": "%", "d": str(Path.home()), "h": self["HostName"], "n": self.name, "p": self["Port"]}
        tokens |= {"r": self["User"], "u": getpass.getuser(), "i": str(os.getuid())}
        return re.sub(r"%(.)", lambda token: tokens.get(token[1], token[0]), text)


def has_ssh() -> bool:
    """Returns whether ssh can run. It refuses to for a user with no account, as in some containers."""
    return bool(shutil.which("ssh") and _account_home())


def user_config() -> str:
    """Returns the path of the user's own configuration, or that of an empty one."""
    path = Path.home() / ".ssh/config"
    return str(path) if path.is_file() else os.devnull


def config_in_use() -> str | None:
    """Returns the one file that ssh must read, or None to let it find the user's and the system's itself.

    ssh takes the home from the account and not from $HOME, which everything else here goes by.
    """
    return None if Path.home() == _account_home() else user_config()


def default_keys() -> list[Path]:
    return [path for name in _DEFAULT_KEYS if (path := Path.home() / ".ssh" / name).exists()]


def look_up(name: str, user: str | None, port: int | None, config: str | None) -> Settings:
    """Returns ssh's options for a host. `config` is as `config_in_use` returns it. Raises a HostError."""
    for form, text in ((HOSTNAME, name), (USER, user)):
        if text is not None and not form.fullmatch(text):
            raise HostError(f"{text!r} has characters that are not safe to give to ssh.")
    if config != os.devnull:
        return Settings(name, _ask_ssh(name, user, port, config))
    own = {"hostname": [name.lower()], "user": [user or getpass.getuser()], "port": [str(port or 22)]}
    return Settings(name, _defaults() | own)


@cache
def _defaults() -> dict[str, list[str]]:
    return _ask_ssh("any", None, None, os.devnull)


def files_read(name: str, config: str | None) -> list[Path]:
    """Returns the files that ssh reads to look up a name, the included ones too. Raises a HostError."""
    log = _run_ssh(name, config, ["-v"]).stderr
    return [Path(path) for path in re.findall(r"^debug1: Reading configuration data (.+)", log, re.MULTILINE)]


def _ask_ssh(name: str, user: str | None, port: int | None, config: str | None) -> dict[str, list[str]]:
    flags = [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]
    options: dict[str, list[str]] = {}
    for line in _run_ssh(name, config, flags).stdout.splitlines():
        option, _, value = line.partition(" ")
        options.setdefault(option.lower(), []).append(value)
    return options


def _run_ssh(name: str, config: str | None, flags: list[str]) -> subprocess.CompletedProcess[str]:
    # Naming an identity keeps ssh from listing its default ones, which nobody asked us to store in a stack.
    command = ["ssh", "-G", "-T", "-o", "IdentityFile=none", *(["-F", config] if config else []), *flags]
    failed = f"ssh cannot look up {name} in {config or 'its configuration'}"
    try:
        done = subprocess.run(
            [*command, "--", name],
            input="",
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LOOK_UP_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise HostError(f"{failed} within {_LOOK_UP_SECONDS} s. Check its `Match exec` lines.") from None
    if done.returncode:
        raise HostError(f"{failed}: {done.stderr.strip()}")
    return done


def quote(text: object) -> str:
    """Returns text as one value of an option in which ssh expands %-tokens."""
    return '"' + str(text).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _account_home() -> Path | None:
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        return None
