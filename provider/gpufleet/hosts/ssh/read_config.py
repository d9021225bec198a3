"""Reads what ~/.ssh/config says about a host. OpenSSH itself parses it, so Include and Match work."""

import getpass
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.hosts.ssh.known_hosts import known_hosts_name, known_keys
from gpufleet.spec.login import Login

_JUMP = re.compile(r"(?:(?P<user>.+)@)?\[?(?P<hostname>(?<=\[)[^\]]+|[^:\[\]]+)\]?(?::(?P<port>\d+))?")


@dataclass(frozen=True)
class Alias:
    """A host's settings once ~/.ssh/config has been applied."""

    hostname: str
    user: str
    port: int
    identity_files: tuple[Path, ...] = ()
    host_key: str | None = None  # from HostKeyAlias or UserKnownHostsFile
    jump: Login | None = None


def resolve_alias(login: Login) -> Alias:
    """Returns a login's settings with ~/.ssh/config applied. What the login itself gives beats the file."""
    config = Path.home() / ".ssh/config"
    if not config.is_file() or not shutil.which("ssh"):
        return Alias(login.hostname, login.user or getpass.getuser(), login.port or 22, jump=login.jump)
    settings = _effective_settings(config, login)
    first = {name: values[0] for name, values in settings.items() if values}
    _refuse_unsupported(login, first)
    hostname = login.hostname if first["hostname"] == login.hostname.lower() else first["hostname"]
    tokens = {"%": "%", "d": str(Path.home()), "h": hostname, "n": login.hostname}
    tokens |= {"p": first["port"], "r": first["user"], "u": getpass.getuser()}
    files = [_expand(name, tokens) for name in settings["identityfile"] if name != "none"]
    return Alias(
        hostname,
        first["user"],
        int(first["port"]),
        tuple(files),
        _host_key(first, tokens),
        login.jump or _parse_proxy_jump(login, first.get("proxyjump")),
    )


def _effective_settings(config: Path, login: Login) -> dict[str, list[str]]:
    """Returns the values that `ssh -G` prints for each option."""
    # Naming an identity keeps ssh from listing its default ones, which nobody asked us to store in a stack.
    command = ["ssh", "-G", "-T", "-F", str(config), "-o", "IdentityFile=none"]
    command += ["-l", login.user] if login.user else []
    command += ["-p", str(login.port)] if login.port else []
    failed = f"{login.where}: ssh cannot look up {login.hostname} in {config}"
    try:
        done = subprocess.run(
            [*command, "--", login.hostname],
            input="",
            capture_output=True,
            text=True,
            errors="replace",
            timeout=20,
        )
    except subprocess.TimeoutExpired:
        raise GpufleetError(f"{failed} within 20 s. Check its `Match exec` lines.") from None
    if done.returncode:
        raise GpufleetError(f"{failed}: {done.stderr.strip()}")
    settings: dict[str, list[str]] = {"identityfile": []}
    for line in done.stdout.splitlines():
        name, _, value = line.partition(" ")
        settings.setdefault(name, []).append(value)
    return settings


def _refuse_unsupported(login: Login, settings: dict[str, str]) -> None:
    fixes = {}
    if not login.jump:
        fixes["ProxyCommand"] = "Use ProxyJump there, or give `proxy_jump`"
    if not login.identity_file and login.ssh_key is None:
        for option in ("CertificateFile", "PKCS11Provider"):
            fixes[option] = "Give `identity_file`, or load it into the agent and drop that line"
    for option, fix in fixes.items():
        if settings.get(option.lower(), "none") != "none":
            raise GpufleetError(
                f"{login.where}: ~/.ssh/config gives {login.hostname} a {option}, "
                f"which is not supported. {fix}."
            )


def _parse_proxy_jump(login: Login, proxy_jump: str | None) -> Login | None:
    if proxy_jump is None:
        return None
    match = _JUMP.fullmatch(proxy_jump)
    if "," in proxy_jump or not match:
        raise GpufleetError(
            f"{login.where}: ~/.ssh/config gives {login.hostname} the ProxyJump {proxy_jump}, "
            "but only one jump host is supported."
        )
    port = int(match["port"]) if match["port"] else None
    return Login(f"{login.where} (its ProxyJump in ~/.ssh/config)", match["hostname"], match["user"], port)


def _host_key(settings: dict[str, str], tokens: dict[str, str]) -> str | None:
    """Returns a key that ssh knows, and that the usual search of ~/.ssh/known_hosts would miss."""
    alias = settings.get("hostkeyalias")
    name = alias.lower() if alias else known_hosts_name(settings["hostname"], int(settings["port"]))
    files = [_expand(file, tokens) for file in settings.get("userknownhostsfile", "").split()]
    unusual = [file for file in files if alias or not file.match(".ssh/known_hosts")]
    return min((key for file in unusual for key in known_keys(file, name)), default=None)


def _expand(path: str, tokens: dict[str, str]) -> Path:
    path = re.sub(r"%(.)", lambda token: tokens.get(token[1], token[0]), path)
    return Path(os.path.expanduser(os.path.expandvars(path)))
