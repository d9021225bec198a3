"""The models of `ssh_config`: hosts of the user's own, and the way to them."""

import ipaddress
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from gpufleet.spec import parsers
from gpufleet.spec.base import Section, key
from gpufleet.spec.diagnostics import Diagnostic, format_value
from gpufleet.spec.parsers import MANY, OR_ONE, Blocks, LocalPath, PortNumber, form
from gpufleet.spec.unknown import is_unknown
from gpufleet.spec.variables import references, template

_PUBLIC_KEY = re.compile(r"(?:^|\s)((?:ssh|ecdsa|sk)-[\w@.-]{1,60})\s+(AAAA[A-Za-z0-9+/]+=*)(?:\s|$)")
_ADDRESS = re.compile(r"(?:([^@:]+)@)?(?:\[([^\]]+)\]|([^@:]+))(?::([^:@]+))?")


def bare_host_key(line: str) -> str | None:
    """Returns `TYPE BASE64` from a line of a .pub file, of known_hosts or of ssh-keyscan."""
    found = _PUBLIC_KEY.search(line)
    return f"{found[1]} {found[2]}" if found else None


def _is_deferred(value: str) -> bool:
    """Returns whether the value can be checked only later, since it is unknown or refers to a secret."""
    return is_unknown(value) or any(references(value))


def _host_key(value: Any) -> str:
    line = template(value, ("secrets",))
    if not _is_deferred(line) and not bare_host_key(line):
        raise ValueError(
            "is not a host's public key. Write a line of `ssh-keyscan HOST`: ssh-ed25519 AAAA..."
        )
    return line


def _private_key(value: Any) -> str:
    if isinstance(value, Mapping) and "private" in value:  # dstack's form
        value = value["private"]
    material = template(value, ("secrets",))
    if not _is_deferred(material) and "PRIVATE KEY" not in material:
        raise ValueError("is not a private key. Write ${{ secrets.NAME }}, or use identity_file for a path.")
    return material


def _ip(value: Any) -> str:
    try:
        return str(ipaddress.ip_address(parsers.text(value).strip()))
    except ValueError:
        raise ValueError("is not an IP address. Write one such as 10.0.0.5.") from None


def _cidr(value: Any) -> str:
    try:
        return str(ipaddress.ip_network(parsers.text(value).strip(), strict=False))
    except ValueError:
        raise ValueError("is not a network. Write one such as 10.0.0.0/24.") from None


_hostname = parsers.pattern_parser(
    r"[\w:][\w.:%+-]{0,252}",
    "is not a host. Write a name, an address or an ssh alias, alone.",
    may_be_unknown=True,
)
_user = parsers.pattern_parser(
    r"[\w.][\w.@\\$+-]{0,255}", "is not a login name. Write one such as ubuntu.", may_be_unknown=True
)
User = Annotated[str, form(_user, parsers.NUMERIC)]


class Credentials(Section):
    """The keys that `ssh_config`, a host and a jump host all have."""

    user: User | None = key("The login.", written="from `~/.ssh/config`")
    port: PortNumber | None = key("The SSH port.", written=22)
    identity_file: LocalPath | None = key("A private key's file.", written="the keys that `ssh` would use")
    ssh_key: Annotated[str, form(_private_key, {"type": ["string", "object"]})] | None = key(
        "The private key itself, in place of `identity_file`: `${{ secrets.NAME }}`."
    )

    def key_diagnostics(self) -> Iterator[Diagnostic]:
        if self.identity_file and self.ssh_key:
            yield Diagnostic("ssh_key", "is given together with identity_file. Keep one.")


class JumpSpec(Credentials):
    """The value of `proxy_jump`."""

    short_forms = ("string",)

    hostname: Annotated[str, form(_hostname, parsers.NUMERIC)] = key(
        "A name, an address or a `~/.ssh/config` alias.", ...
    )
    host_key: Annotated[str, form(_host_key)] | None = key(
        "The host's public key: `ssh-ed25519 AAAA...`.", written="`known_hosts`, else pinned at first contact"
    )

    @classmethod
    def expand(cls, value: Any) -> Mapping[str, Any]:
        found = _ADDRESS.fullmatch(value.strip()) if isinstance(value, str) else None
        if not found:
            return {"hostname": "" if value is None else value}
        return {"user": found[1], "hostname": found[2] or found[3], "port": found[4]}


class HostSpec(JumpSpec):
    """One entry of `ssh_config.hosts`."""

    proxy_jump: JumpSpec | None = key("The jump host on the way to this host.", written="the fleet's")
    blocks: Blocks | None = key(
        "How many equal parts this host is split into, or `auto` or `flexible`.", written="the fleet's"
    )
    internal_ip: Annotated[str, form(_ip)] | None = key(
        "The address that other nodes use. Give it on all hosts or none.", written="detected"
    )


class SshConfig(Credentials):
    """A fleet's `ssh_config`."""

    hosts: Annotated[tuple[HostSpec, ...], OR_ONE, MANY] = key(
        "Each is `[user@]hostname[:port]` or a map. A host's own keys beat the ones here.", ...
    )
    proxy_jump: JumpSpec | None = key("The last jump host on the way: `[user@]hostname[:port]` or a map.")
    network: Annotated[str, form(_cidr)] | None = key(
        "The CIDR in which each host's `internal_ip` is found.", written="detected"
    )

    def logins(self) -> Iterator[tuple[str, Credentials]]:
        """Yields every section that can name a key, with its path."""
        yield "", self
        if self.proxy_jump:
            yield "proxy_jump", self.proxy_jump
        for index, host in enumerate(self.hosts):
            yield f"hosts[{index}]", host
            if host.proxy_jump:
                yield f"hosts[{index}].proxy_jump", host.proxy_jump

    def host_diagnostics(self, *, all_known: bool) -> Iterator[Diagnostic]:
        for path, login in self.logins():
            yield from (diagnostic.under(path) for diagnostic in login.key_diagnostics())
        addressed: dict[str, int] = {}
        for index, host in enumerate(self.hosts):
            if host.internal_ip and (first := addressed.setdefault(host.internal_ip, index)) != index:
                address = format_value(host.internal_ip)
                text = f"{address} is also that of hosts[{first}]. Give each host its own."
                yield Diagnostic(f"hosts[{index}].internal_ip", text)
        if addressed and self.network:
            yield Diagnostic(
                "network", f"{format_value(self.network)} is given together with internal_ip. Keep one."
            )
        elif addressed and all_known:
            for index, host in enumerate(self.hosts):
                if not host.internal_ip:
                    yield Diagnostic(
                        f"hosts[{index}].internal_ip", "is missing. Give it on all hosts or none."
                    )
