"""The command line that has ssh make one hop's login, and nothing else that its configuration asks for."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpufleet.hosts.errors import HostError
from gpufleet.hosts.ssh import keys
from gpufleet.hosts.ssh.read_config import HOSTNAME, Settings, config_in_use, default_keys, quote
from gpufleet.model.access import Hop

_ALWAYS = (
    # Nothing prompts, and nothing is done beside the command.
    "BatchMode=yes",
    "ClearAllForwardings=yes",
    "ControlPersist=no",
    "ForwardAgent=no",
    "ForwardX11=no",
    "PermitLocalCommand=no",
    "RequestTTY=no",
    "Tunnel=no",
    "AddKeysToAgent=no",
    # The host key is judged by the one file that we write, and nothing lets a host past that.
    "CheckHostIP=no",
    "FingerprintHash=sha256",
    f"GlobalKnownHostsFile={os.devnull}",
    "HashKnownHosts=no",
    "NoHostAuthenticationForLocalhost=no",
    "UpdateHostKeys=no",
    "VerifyHostKeyDNS=no",
    "VisualHostKey=no",
)
# An ssh that is too old for one of these would refuse it, and then doesn't list it either.
_IF_LISTED = {
    "ForkAfterAuthentication": "no",
    "GSSAPIKeyExchange": "no",
    "RemoteCommand": "none",
    "SessionType": "default",
    "StdinNull": "no",
}


def as_flags(*options: str) -> list[str]:
    return [word for option in options for word in ("-o", option)]


def login_flags(
    hop: Hop, settings: Settings, key_files: list[Path], jump_socket: Path | None, silence: float
) -> list[str]:
    """Returns the end of ssh's command line, up to the host's name. Options before it beat these."""
    options = [*_ALWAYS, f"ServerAliveInterval={max(1, round(silence / 4))}", "ServerAliveCountMax=3"]
    options += [f"{name}={value}" for name, value in _IF_LISTED.items() if name.lower() in settings.options]
    options += [f"IdentityFile={quote(path)}" for path in key_files]
    options += _way(hop, settings, jump_socket)
    if hop.host_key and settings.get("KnownHostsCommand"):
        options.append("KnownHostsCommand=none")
    config = config_in_use()
    login = ["-l", hop.user, "-p", str(hop.port), "--", hop.name]
    return [*(["-F", config] if config else []), *as_flags(*options), *login]


def _way(hop: Hop, settings: Settings, jump_socket: Path | None) -> Iterator[str]:
    """Yields the options that make ssh go by the stored route, whatever its configuration says today."""
    if not HOSTNAME.fullmatch(hop.hostname):
        raise HostError(f"{hop.hostname!r} has characters that are not safe to give to ssh.")
    if settings["HostName"].lower() != hop.hostname.lower():
        yield f"HostName={quote(hop.hostname)}"
    if jump_socket:
        # Its own ProxyCommand keeps it from dialling anything if the socket has gone.
        relay = [
            "ssh",
            "-F",
            os.devnull,
            *as_flags(f"ControlPath={quote(jump_socket)}", "ProxyCommand=false"),
        ]
        relay += ["-W", f"[{hop.hostname}]:{hop.port}", "jump"]
        yield from ("ProxyCommand=" + shlex.join(relay).replace("%", "%%"), "ProxyUseFdpass=no")
    else:
        yield f"ProxyCommand={proxy_command(hop, settings) if hop.proxied else 'none'}"


def proxy_command(hop: Hop, settings: Settings) -> str:
    """Returns a hop's ProxyCommand. Without it, the hop's address might lead to another host."""
    if command := settings.get("ProxyCommand"):
        return command
    raise HostError(
        f"{hop.name} was deployed through a ProxyCommand, and ssh's configuration has none for it here. "
        "Add it to ~/.ssh/config."
    )


def key_files(hop: Hop, settings: Settings, key: str | None, folder: Path) -> list[Path]:
    """Returns the key files that ssh would not find by itself. It writes the state's key into `folder`."""
    named = [Path(hop.key_file).expanduser()] if hop.key_file else []
    # A key that is offered twice uses up two of the few tries that sshd allows.
    if key and not any(_holds(path, key) for path in (*named, *settings.identity_files)):
        named.append(folder / "key")
        named[-1].touch(0o600)
        named[-1].write_text(keys.file_text(key))
    if not config_in_use():
        return named
    # ssh would look in the account's home, and not in $HOME. Any file that it is given keeps it from that.
    at_home = [name for name in settings.options["identityfile"] if name.startswith(("~", "%d"))]
    named += map(settings.path, at_home)
    return named if named or settings.identity_files else default_keys() or [folder / "no-key"]


def _holds(path: Path, key: str) -> bool:
    """Returns whether ssh can read the key from this file."""
    with suppress(OSError, UnicodeError):
        return path.is_file() and not path.stat().st_mode & 0o077 and _same(path.read_bytes().decode(), key)
    return False


def _same(text: str, key: str) -> bool:
    return "\r" not in text and text.endswith("\n") and text.replace("\n", "") == key.replace("\n", "")
