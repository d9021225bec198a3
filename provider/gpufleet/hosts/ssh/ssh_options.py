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
# It runs on the host, and is one line since an option can hold no more.
_TO_OWN_SSHD = (
    "import os, socket, threading; "
    's = socket.create_connection(tuple(os.environ["SSH_CONNECTION"].split()[2:])); '
    "copy = lambda read, write: ([write(data) for data in iter(read, bytes())], os._exit(0)); "
    "threading.Thread(target=copy, args=(lambda: os.read(0, 4096), s.sendall)).start(); "
    "copy(lambda: s.recv(4096), lambda data: os.write(1, data))"
)


def as_flags(*options: str) -> list[str]:
    return [word for option in options for word in ("-o", option)]


def login_flags(
    hop: Hop, settings: Settings, key_files: list[Path], relay: str | None, silence: float
) -> list[str]:
    """Returns the end of ssh's command line, up to the host's name. Options before it beat these.

    `relay` is a command that connects to the hop's sshd, for a hop that is reached through another login.
    """
    options = [*_ALWAYS, f"ServerAliveInterval={max(1, round(silence / 4))}", "ServerAliveCountMax=3"]
    options += [f"{name}={value}" for name, value in _IF_LISTED.items() if name.lower() in settings.options]
    options += [f"IdentityFile={quote(path)}" for path in key_files]
    options += _way(hop, settings, relay)
    if hop.host_key and settings.get("KnownHostsCommand"):
        options.append("KnownHostsCommand=none")
    config = config_in_use()
    login = ["-l", hop.user, "-p", str(hop.port), "--", hop.name]
    return [*(["-F", config] if config else []), *as_flags(*options), *login]


def _way(hop: Hop, settings: Settings, relay: str | None) -> Iterator[str]:
    """Yields the options that make ssh go by the stored route, whatever its configuration says today."""
    if not HOSTNAME.fullmatch(hop.hostname):
        raise HostError(f"{hop.hostname!r} has characters that are not safe to give to ssh.")
    if settings["HostName"].lower() != hop.hostname.lower():
        yield f"HostName={quote(hop.hostname)}"
    if relay:
        yield from ("ProxyCommand=" + relay.replace("%", "%%"), "ProxyUseFdpass=no")
    else:
        yield f"ProxyCommand={proxy_command(hop, settings) if hop.proxied else 'none'}"


def forward_command(socket: Path, host: str, port: int) -> str:
    """Returns a command that connects to a port, from the far end of the login at `socket`."""
    return _through(socket, "-W", f"[{host}]:{port}", "jump")


def sshd_command(socket: Path) -> str:
    """Returns a command that connects to the very sshd that took the login at `socket`."""
    return _through(socket, "-T", "host", shlex.join(["exec", "python3", "-c", _TO_OWN_SSHD]))


def _through(socket: Path, *words: str) -> str:
    # Its own ProxyCommand keeps it from dialling anything if the socket has gone.
    flags = as_flags(f"ControlPath={quote(socket)}", "ProxyCommand=false")
    return shlex.join(["ssh", "-F", os.devnull, *flags, *words])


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
