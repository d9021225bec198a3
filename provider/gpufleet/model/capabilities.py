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
    tolerated: str = ""  # a pattern for each NAME=VALUE that a release took, which gets only a warning


@dataclass(frozen=True)
class Option:
    """A key that only one cloud's entry of `backends` has. Its value is text, in `Account.options`."""

    description: str
    default: str = ""  # in words, for the manual


@dataclass(frozen=True)
class IdentityRule:
    """How a backend or a fleet names the identity that a cloud gives its nodes."""

    key: str
    description: str  # of its value, for the manual
    pattern: str
    advice: str  # follows a value that doesn't match


@dataclass(frozen=True)
class KmsKeyRule:
    """How a cloud writes a `kms_key`."""

    pattern: str  # its group `region` matches where the key serves only that one
    example: str


@dataclass(frozen=True)
class VolumeRule:
    """Which volumes a cloud can make. Whether they have zones is up to `Capabilities.zones`."""

    min_gb: int = 1
    max_gb: int | None = None
    types: tuple[str, ...] | None = ()  # those that `type` may name; with None, the cloud itself judges
    iops: bool = False
    multi_attach: bool = False
    encryption: bool = False  # `encrypted` chooses it
    tags: bool = False
    known_by_size: bool = False  # a guest can tell its volumes apart by nothing else


@dataclass(frozen=True)
class Capabilities:
    """What a cloud can do. The defaults describe one that only rents VMs on demand."""

    catalog: str  # its prices are in gpuhunt's NAME.csv
    catalog_flags: frozenset[str] = frozenset()  # a row with any other flag is left out
    catalog_zones: bool = False  # the catalog's locations are zones
    catalog_locations: str = ".+"  # a pattern for the locations that the adapter buys in
    catalog_gb_per_gib: float = 1  # what the catalog multiplies the GiB of memory and disks by

    # What users write and read.
    title: str = ""  # its name in a sentence
    aliases: tuple[str, ...] = ()  # other spellings of its name
    options: tuple[tuple[str, Option], ...] = ()  # by key
    credentials: str = "the cloud SDK's usual chain"  # the variables and files that they come from
    sdk: str = ""  # a module that the extra of its name installs, if it needs one
    # How it spells its regions, which users may then write in any case. With None they write lower case.
    region_case: Literal["lower", "upper"] | None = None

    # What it sells.
    zones: bool = False
    numbered_zones: bool = False  # each region has zones 1, 2 and so on, and not zones named after it
    spot: bool = False
    spot_caps: bool = False  # it takes the most that a spot machine may cost
    clusters: bool = False
    reservations: bool = False
    reservation_prefix: str = ""  # how all of its reservations' ids start, and no other cloud's
    fixed_disks: bool = False  # the type decides the size of the root disk
    containers: bool = False  # a machine is a container, bought for one image
    volumes: Literal["attached", "at-launch"] | None = None
    volume_rule: VolumeRule = VolumeRule()  # with `volumes`
    live_stock: bool = False  # `availability` tells what is sold out
    tells_quotas: bool = False  # its adapter has `limits`

    # How it launches.
    tokens: bool = False  # repeating a launch with its token buys nothing more
    launch_seconds: float = 0  # the least time between two launches
    extra_boot_seconds: int = 0  # what its machines get on top of `timeouts.boot`
    host_keys: float = 0  # it tells new machines' host keys, and is asked in launches of up to this many
    default_images: bool = False  # its module `default_images` says which image drives which GPU
    tags: TagRule | None = None  # None where it has no tags
    identity: IdentityRule | None = None  # None where nodes can have none
    kms_key: KmsKeyRule | None = None  # None where disks can't have the user's key
    networks: bool = False  # it takes `network`, `public_ips` and `ssh_cidrs`
    default_network: bool = True  # with `networks`: an account has one from the start
    public_route: bool = False  # a managed network has a public route only while it gives public addresses

    # What a machine can do by itself.
    switches_off: bool = False  # it can end its own bill
    deallocates: bool = False  # to do that, it needs an identity with which to ask its cloud
    stops_spot: bool = True  # a spot machine that switches off keeps its disk
    bucket_scheme: str = ""  # how the URLs start of the buckets that its identity can reach
