"""The records that say how to reach a host."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

# Who makes a login: our own client, the user's `ssh`, or a connection that the user's `ssh` has open already.
Client = Literal["built-in", "openssh", "control-master"]


@dataclass(frozen=True)
class Hop:
    """One SSH connection: where it goes, as whom, and with which keys."""

    hostname: str
    user: str
    port: int = 22
    key: str | None = None  # names a private key in a Keyring; None leaves the choice to the client
    host_key: str | None = None  # "TYPE BASE64" from the configuration, which beats known_hosts
    pinned_key: str | None = None  # "TYPE BASE64" seen at first contact, which known_hosts beats
    alias: str | None = field(default=None, compare=False)  # the ~/.ssh/config name that led to `hostname`
    verified: bool = field(default=False, compare=False)  # the machine's cloud has confirmed `pinned_key`
    client: Client = field(default="built-in", compare=False)
    key_file: str | None = field(default=None, compare=False)  # an `identity_file` that ssh must read itself
    proxied: bool = False  # ssh's configuration has a ProxyCommand for it. The command is never stored.
    via: "Hop | None" = None  # a jump host's own jump host
    known_as: str | None = None  # its identity, where the system's ssh_config leads to another address
    former_user: str | None = field(default=None, compare=False)  # its user, but for the system's ssh_config

    @property
    def name(self) -> str:
        """Returns what the user would call it on ssh's command line."""
        return self.alias or self.hostname

    @property
    def is_cloud_node(self) -> bool:
        return (self.key or "").startswith(STACK_KEY_PREFIX)


@dataclass(frozen=True)
class Route:
    """The way to a host: directly, through jump hosts, or with no SSH at all."""

    target: Hop | None = None  # None is this machine, with no SSH
    jump: Hop | None = None  # the one next to the target

    @property
    def hops(self) -> tuple[Hop, ...]:
        """Returns the target and then its jump hosts, back to the one that this machine dials."""
        hops, hop = [], self.as_jump
        while hop:
            hops.append(hop)
            hop = hop.via
        return tuple(hops)

    @property
    def as_jump(self) -> Hop | None:
        """Returns the whole route as one hop, through which others can go."""
        return replace(self.target, via=self.jump) if self.target and self.jump else self.target

    def with_hops(self, hops: Sequence[Hop]) -> "Route":
        """Returns the route with these in place of its `hops`."""
        chain = None
        for hop in reversed(hops):
            chain = replace(hop, via=chain)
        return Route(replace(chain, via=None), chain.via) if chain and self.jump else Route(chain)

    @property
    def identity(self) -> str:
        """Returns the addresses and ports on the way. Two routes with the same ones lead to one host.

        A ProxyCommand counts by the name that it is configured for, since its text differs between users.
        """
        if not (hops := self.hops):
            return "this machine"
        places = [f"{hop.hostname.lower()}:{hop.port}" for hop in hops]
        if hops[-1].proxied:
            places.append(f"the ProxyCommand of {hops[-1].name.lower()}")
        return hops[0].known_as or " via ".join(places)

    @property
    def label(self) -> str:
        """Returns what messages call the host: its identity, after any alias that the user wrote."""
        return (
            f"{self.target.alias} ({self.identity})" if self.target and self.target.alias else self.identity
        )


# Private keys by name. They travel apart from routes, so that only they are Pulumi secrets.
Keyring = dict[str, str]

STACK_KEY_PREFIX = "stack-"


def stack_key(owner: str) -> str:
    """Returns the name of a Claim's own key, which opens its cloud nodes."""
    return STACK_KEY_PREFIX + owner
