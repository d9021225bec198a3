"""Which keys a host may show, and the error when it shows another."""

import base64
import hmac
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gpufleet.hosts.errors import HostError, HostKeyChanged
from gpufleet.hosts.ssh.keys import find_public_key, fingerprint
from gpufleet.hosts.ssh.read_config import Settings, config_in_use, has_ssh, look_up
from gpufleet.model.access import Hop

_STATE = "the stack's state"


@dataclass(frozen=True)
class Trust:
    """The keys that a host may show, where they are from, and what to tell the user if it shows another."""

    keys: tuple[str, ...] = ()
    source: str = ""
    fix: str = ""
    revoked: tuple[str, ...] = ()
    authorities: tuple[str, ...] = ()  # the keys of those who may certify others, which only ssh can check
    needs_voucher: bool = False  # with no `keys`, an authority or a KnownHostsCommand must know the host

    @property
    def takes_any(self) -> bool:
        """Returns whether this is a first contact, at which nothing is known to compare the key with."""
        return not self.keys and not self.needs_voucher

    def verify(self, shown: str, name: str) -> None:
        """Raises HostKeyChanged unless the host called `name` may show this key with nobody to vouch."""
        if shown in self.revoked:
            raise HostKeyChanged(f"{name} shows host key {fingerprint(shown)}, which known_hosts revokes.")
        if self.takes_any or shown in self.keys:
            return
        fix = self.fix.replace("SHOWN", shown)
        if not self.keys:
            raise HostKeyChanged(
                f"{name} shows host key {fingerprint(shown)}, for which no @cert-authority or "
                f"KnownHostsCommand vouches. Someone may be intercepting the connection. {fix}"
            )
        known = " or ".join(fingerprint(key) for key in self.keys)
        raise HostKeyChanged(
            f"The host key of {name} has changed: it shows {fingerprint(shown)}, but {self.source} has "
            f"{known}. Someone may be intercepting the connection. {fix}"
        )

    def as_known_hosts(self) -> str:
        """Returns the text of a known_hosts file that is for this host alone."""
        kinds = {"*": self.keys, "@revoked *": self.revoked, "@cert-authority *": self.authorities}
        bare = ((start, find_public_key(key)) for start, keys in kinds.items() for key in keys)
        return "".join(f"{start} {key}\n" for start, key in bare)


def settings_of(hop: Hop) -> Settings:
    """Returns what ssh's configuration says about a hop today."""
    return look_up(hop.name, hop.user, hop.port, config_in_use())


def trust_in(hop: Hop, settings: Settings | None = None) -> Trust:
    """Returns the keys that a hop may show.

    The configuration beats known_hosts, which beats the key pinned at first contact. With `settings`, and for
    a hop that ssh logs in to, known_hosts is all the files that ssh would read.
    """
    fix = 'If the host was reinstalled, check the new key on it, then set its `host_key: "SHOWN"`.'
    if hop.host_key:
        if not (key := find_public_key(hop.host_key)):
            raise HostError(f'The host_key of {hop.hostname} is not a "TYPE BASE64" public key.')
        return Trust((key,), "its `host_key`", fix)
    pinned = (hop.pinned_key,) if hop.pinned_key else ()
    if hop.is_cloud_node:
        # Clouds reuse addresses, so known_hosts speaks of earlier machines.
        fix = "If the node's key was changed on purpose, terminate the node and run `pulumi up --refresh`."
        return Trust(pinned, _STATE, fix)
    if settings is None and hop.client != "built-in" and has_ssh():
        settings = settings_of(hop)
    usual = _usual_file()
    files = settings.known_hosts_files if settings else [usual]
    alias = ((settings and settings.get("HostKeyAlias")) or "").lower()
    name = alias or known_hosts_name(hop.hostname, hop.port)

    def listed(marker: str, *names: str) -> tuple[str, ...]:
        found = (key for file in files for each in {*names} for key in known_keys(file, each, marker))
        return tuple(sorted({*found}))

    trust = Trust(pinned, _STATE, fix, listed("@revoked", name))
    if settings:
        authorities = listed("@cert-authority", name, alias or hop.hostname.lower())
        is_strict = settings.get("StrictHostKeyChecking") in ("true", "yes", "ask")
        has_voucher = bool(authorities or settings.get("KnownHostsCommand"))
        trust = replace(trust, authorities=authorities, needs_voucher=has_voucher and is_strict)
    if keys := listed("", name):
        path = next(file for file in files if any(known_keys(file, name)))
        which = [] if path == usual else ["-f", str(path)]
        fix += f" Also remove the old one with `{shlex.join(['ssh-keygen', *which, '-R', name])}`."
        return replace(trust, keys=keys, source=str(path), fix=fix)
    return trust if pinned else replace(trust, source="a certificate or a KnownHostsCommand")


def ssh_trusts_otherwise(hop: Hop, settings: Settings) -> bool:
    """Returns whether ssh knows other keys for a hop than the plain lines of ~/.ssh/known_hosts give."""
    files = [file for file in settings.known_hosts_files if os.path.exists(file)]
    usual = [file for file in [_usual_file()] if os.path.exists(file)]
    is_plain = files == usual and not any("@cert-authority" in _read(file) for file in files)
    if is_plain and not settings.get("HostKeyAlias"):
        return False  # which spares a large fleet a search of the file for each host
    return trust_in(hop, settings) != trust_in(hop)


def _usual_file() -> Path:
    return Path.home() / ".ssh/known_hosts"


def known_hosts_name(hostname: str, port: int) -> str:
    return hostname.lower() if port == 22 else f"[{hostname.lower()}]:{port}"


def known_keys(path: Path, name: str | None, marker: str = "") -> Iterator[str]:
    """Yields the keys that a known_hosts file lists for a name, or for any. It skips unreadable lines."""
    for line in _read(path).splitlines():
        words = line.split()
        if len(words) < 3 or words[0].startswith("#"):
            continue
        line_marker = words.pop(0) if words[0].startswith("@") else ""
        if (
            line_marker == marker
            and (name is None or _matches(words[0], name))
            and (key := find_public_key(" ".join(words[1:])))
        ):
            yield key


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise HostError(f"Cannot read {path}: {error.strerror}.") from error


def _matches(hosts: str, name: str) -> bool:
    if hosts.startswith("|1|"):
        try:
            salt, hashed = map(base64.b64decode, hosts[3:].split("|"))
        except ValueError:
            return False
        return hmac.digest(salt, name.encode(), "sha1") == hashed
    hits = [pattern for pattern in hosts.lower().split(",") if fits(pattern.removeprefix("!"), name)]
    return bool(hits) and not any(pattern.startswith("!") for pattern in hits)


def fits(pattern: str, name: str) -> bool:
    """Returns whether a name fits one of ssh's patterns, in which only `*` and `?` are special."""
    if "*" not in pattern and "?" not in pattern:
        return pattern == name
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), name))
