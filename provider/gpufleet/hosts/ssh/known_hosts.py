"""Which keys a host may show, and the error when it shows another."""

import base64
import hmac
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpufleet.hosts.errors import HostError, HostKeyChanged
from gpufleet.hosts.ssh.keys import find_public_key, fingerprint
from gpufleet.model.access import STACK_KEY_PREFIX, Hop


@dataclass(frozen=True)
class Trust:
    """The keys that a host may show, where they are from, and what to tell the user if it shows another."""

    keys: tuple[str, ...] = ()  # none at first contact
    source: str = ""
    fix: str = ""
    revoked: tuple[str, ...] = ()

    def verify(self, shown: str, name: str) -> None:
        """Raises HostKeyChanged unless the host called `name` may show this key."""
        if shown in self.revoked:
            raise HostKeyChanged(f"{name} shows host key {fingerprint(shown)}, which known_hosts revokes.")
        if self.keys and shown not in self.keys:
            known = " or ".join(fingerprint(key) for key in self.keys)
            raise HostKeyChanged(
                f"The host key of {name} has changed: it shows {fingerprint(shown)}, but {self.source} has "
                f"{known}. Someone may be intercepting the connection. {self.fix.replace('SHOWN', shown)}"
            )


def trust_in(hop: Hop) -> Trust:
    """Returns the keys that a hop may show.

    The configuration beats known_hosts, which beats the key pinned at first contact.
    """
    fix = 'If the host was reinstalled, check the new key on it, then set its `host_key: "SHOWN"`.'
    if hop.host_key:
        if not (key := find_public_key(hop.host_key)):
            raise HostError(f'The host_key of {hop.hostname} is not a "TYPE BASE64" public key.')
        return Trust((key,), "its `host_key`", fix)
    pinned = (hop.pinned_key,) if hop.pinned_key else ()
    if (hop.key or "").startswith(STACK_KEY_PREFIX):
        # Clouds reuse addresses, so known_hosts speaks of earlier machines.
        fix = "If the node's key was changed on purpose, terminate the node and run `pulumi up --refresh`."
        return Trust(pinned, "the stack's state", fix)
    path, name = Path.home() / ".ssh/known_hosts", known_hosts_name(hop.hostname, hop.port)
    revoked = tuple(known_keys(path, name, "@revoked"))
    if keys := tuple(known_keys(path, name)):
        fix += f" Also remove the old one with `ssh-keygen -R {shlex.quote(name)}`."
        return Trust(keys, str(path), fix, revoked)
    return Trust(pinned, "the stack's state", fix, revoked)


def known_hosts_name(hostname: str, port: int) -> str:
    return hostname.lower() if port == 22 else f"[{hostname.lower()}]:{port}"


def known_keys(path: Path, name: str, marker: str = "") -> Iterator[str]:
    """Yields the keys that a known_hosts file lists for a name. Like ssh, it skips unreadable lines."""
    try:
        lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise HostError(f"Cannot read {path}: {error.strerror}.") from error
    for line in lines:
        words = line.split()
        if len(words) < 3 or words[0].startswith("#"):
            continue
        line_marker = words.pop(0) if words[0].startswith("@") else ""
        if (
            line_marker == marker
            and _matches(words[0], name)
            and (key := find_public_key(" ".join(words[1:])))
        ):
            yield key


def _matches(hosts: str, name: str) -> bool:
    if hosts.startswith("|1|"):
        try:
            salt, hashed = map(base64.b64decode, hosts[3:].split("|"))
        except ValueError:
            return False
        return hmac.digest(salt, name.encode(), "sha1") == hashed
    hits = [pattern for pattern in hosts.lower().split(",") if _glob(pattern.removeprefix("!"), name)]
    return bool(hits) and not any(pattern.startswith("!") for pattern in hits)


def _glob(pattern: str, name: str) -> bool:
    if "*" not in pattern and "?" not in pattern:
        return pattern == name
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), name))
