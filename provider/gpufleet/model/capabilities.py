"""The record that says what a cloud can do."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TagRule:
    """Which of a user's tags a cloud takes."""

    name: str  # a pattern
    value_length: int
    advice: str
    count: int | None = None  # how many fit beside gpufleet's own


@dataclass(frozen=True)
class Option:
    """A key that only one cloud's entry of `backends` has. Its value is text, in `Account.options`."""

    description: str
    default: str = ""  # in words, for the manual


@dataclass(frozen=True)
class Capabilities:
    """What a cloud can do. The defaults describe one that only rents VMs on demand."""

    catalog: str  # its prices are in gpuhunt's NAME.csv
    catalog_flags: frozenset[str] = frozenset()  # a row with any other flag is left out
    catalog_zones: bool = False  # the catalog's locations are zones
    catalog_locations: str = ".+"  # a pattern for the locations that the adapter buys in
    aliases: tuple[str, ...] = ()  # other spellings of its name
    zones: bool = False
    spot: bool = False
    fixed_disks: bool = False  # the type decides the size of the root disk
    containers: bool = False  # a machine is a container, bought for one image
    tokens: bool = False  # repeating a launch with its token buys nothing more
    launch_seconds: float = 0  # the least time between two launches
    tags: TagRule | None = None  # None where it has no tags
    volumes: Literal["attached", "at-launch"] | None = None
    clusters: bool = False
    reservations: bool = False
    networks: bool = False  # it takes `network`, `public_ips` and `ssh_cidrs`
    switches_off: bool = False  # a machine can end its own bill
    options: tuple[tuple[str, Option], ...] = ()  # by key
