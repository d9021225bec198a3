"""Cloud accounts, and the resources that we make in them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from gpufleet.model.access import Hop
from gpufleet.model.backends import region_name
from gpufleet.model.offers import Offer, PriceRule

OWNER_TAG = "gpufleet-owner"  # the Claim's id, on everything from the call that creates it
STACK_TAG = "gpufleet-stack"  # project and stack, for people
FLEET_TAG = "gpufleet-fleet"
VOLUME_TAG = "gpufleet-volume"
RETAIN_TAG = "gpufleet-retain"  # "true" on a volume that no sweep may delete

# The settings that act only at launch and are set, by the names that users write.
LaunchSettings = dict[str, str]


@dataclass(frozen=True)
class Network:
    """Existing network parts in one region, by the cloud's own ids."""

    subnets: tuple[str, ...] = ()
    security_groups: tuple[str, ...] = ()  # with none, we make one that opens only SSH
    cluster_subnets: tuple[str, ...] = ()  # for the extra interfaces of cluster nodes


@dataclass(frozen=True)
class Account:
    """One entry of `gpufleet:backends`."""

    backend: str
    regions: tuple[str, ...] | None = None
    options: dict[str, str] = field(default_factory=dict)  # project, subscription_id and the like
    images: dict[str, str] = field(default_factory=dict)  # by region, or "*"
    user: str | None = None  # the login, where not the adapter's default
    networks: dict[str, Network] | None = None  # by region; None is the account's default network
    managed_network: bool = False  # `networks` is filled from our network component
    tags: dict[str, str] = field(default_factory=dict)
    public_ips: bool = True
    jump: Hop | None = None
    identity: str = ""  # the account, project or subscription that the credentials were found to be for
    unknown_keys: tuple[str, ...] = ()  # those whose values this preview does not know yet
    node_identity: str = ""  # for the nodes of the fleets that name none
    ssh_cidrs: tuple[str, ...] | None = None  # who may reach port 22 from outside; None is anyone
    kms_keys: dict[str, str] = field(default_factory=dict)  # by region, or "*"
    startup_script: str = ""  # for the nodes of the fleets that have none
    prices: tuple[PriceRule, ...] = ()

    def kms_key(self, region: str) -> str:
        """Returns the key for new disks in the region, or "" for the cloud's own."""
        return self.kms_keys.get(region) or self.kms_keys.get("*", "")

    def has_own_firewall(self, region: str) -> bool:
        """Returns whether new machines in the region get the user's own `security_groups`."""
        return not self.managed_network and bool((self.networks or {}).get(region, Network()).security_groups)

    def script(self, fleet_script: str | None) -> str:
        """Returns the startup script of a fleet's nodes, or "" if they have none."""
        return self.startup_script if fleet_script is None else fleet_script

    def image(self, region: str, fleet_images: Mapping[str, str]) -> str:
        """Returns the image of a fleet's machines in the region, or "" for the default one."""
        by_region = {region_name(self.backend, place): image for place, image in fleet_images.items()}
        own = by_region.get(region) or fleet_images.get(self.backend) or fleet_images.get("*")
        return own or self.images.get(region) or self.images.get("*", "")


@dataclass(frozen=True)
class Ref:
    """A reference to one resource in a cloud, with enough to find it again."""

    backend: str
    region: str
    zone: str  # "" where it has none
    id: str

    @property
    def key(self) -> str:
        """Returns the id in the form in which ids are compared. Azure varies the letter case of one id."""
        return self.id.lower()


@dataclass(frozen=True)
class Container:
    """The container that a cloud is to run as a machine."""

    image: str
    username: str = ""  # with `password`, the login to its registry
    password: str = field(default="", repr=False)
    ports: tuple[int, ...] = ()  # those to open to the outside, besides SSH's


@dataclass(frozen=True)
class LaunchRequest:
    """A request for machines of one offer in one zone."""

    owner: str  # 12 hexadecimal digits
    fleet: str
    slots: tuple[int, ...]  # one machine for each; node names are FLEET-SLOT
    token: str  # 32 hexadecimal digits
    offer: Offer  # with its disk size and its reservation
    zone: str
    public_key: str  # an OpenSSH line, RSA
    tags: dict[str, str] = field(default_factory=dict)  # the user's, and STACK_TAG
    cluster: bool = False  # all or none, with the type's fast networking
    group: Ref | None = None
    member: Ref | None = None  # a machine of the cluster that these join
    node_identity: str = ""  # as the user wrote it
    image: str = ""  # likewise; "" is the default one for the offer
    max_price: float | None = None  # the most that the cloud may charge for one spot machine, before `prices`
    startup_script: str = ""  # for the cloud to run as root at boot, on machines that get no shim
    container: Container | None = None  # on a cloud whose machines are containers
    disks: tuple[Ref, ...] = ()  # on a cloud that takes volumes only in a launch
    workload: str = ""  # up to 16 hexadecimal digits that stand for `container` and `disks`


@dataclass(frozen=True)
class Limit:
    """A quota or a subnet that launches draw on, with what is left of it."""

    name: str  # such as "the quota of Elastic IP addresses in us-east-1"; equal names are one limit
    unit: str  # in the plural, such as "vCPUs"
    free: float
    per_machine: float
    fix: str  # a sentence
    of_machines: bool = False  # it counts the type's vCPUs, GPUs or TPUs; without one, the others say little


@dataclass(frozen=True)
class Machine:
    """A cloud's VM, as the cloud reports it."""

    ref: Ref
    owner: str
    fleet: str
    slot: int
    token: str
    instance_type: str
    offer_key: str
    state: Literal["pending", "running", "stopped", "terminating", "terminated"]
    user: str
    launched_at: float
    spot: bool = False
    public_ip: str | None = None
    private_ip: str | None = None
    disk_gb: int | None = None
    reservation: str | None = None  # the id in the request
    group: Ref | None = None  # ours only
    reason: str = ""  # the cloud's word on why it stopped or ended
    preempted: bool = False  # taken back by the cloud, whatever state that left it in
    stack: str = ""  # STACK_TAG
    subnet: str | None = None  # only where a launch may take another than the first that is configured
    node_identity: str = ""  # the profile, service account or managed identity that it has
    switched_off: bool = False  # it stopped or ended itself, or is doing so
    stopped_at: float | None = None  # when it last stopped or ended, if it is not running and the cloud tells
    still_billed: bool = False  # it is stopped, and billed in full until `stop` is called on it
    misconfigured: bool = False  # a setting ended it that would end any machine here, and `reason` says which
    ssh_port: int = 22  # at `public_ip`, with which it comes
    # Where the cloud maps a container's ports: the one at `public_ip`, by the container's own as text.
    ports: dict[str, int] = field(default_factory=dict, hash=False)
    workload: str = ""  # as in its request

    @property
    def is_billed(self) -> bool:
        """Returns whether its cloud charges for more than its disks and address."""
        return self.state in ("pending", "running") or (self.state == "stopped" and self.still_billed)

    @property
    def name(self) -> str:
        """Returns the name that it was bought under. Its node has another once its fleet is renamed."""
        return f"{self.fleet}-{self.slot}"


@dataclass(frozen=True)
class Group:
    """A placement group of ours."""

    ref: Ref
    owner: str
    fleet: str


@dataclass(frozen=True)
class AuxResource:
    """What a launch makes beside its machines, such as an address, a security group or an SSH key."""

    ref: Ref
    owner: str
    kind: str
    in_use: bool = False


@dataclass(frozen=True)
class DiskRequest:
    """A request for the disk of one volume."""

    owner: str
    name: str
    region: str
    zone: str
    size_gb: int
    type: str | None = None  # None is the adapter's default
    iops: int | None = None
    multi_attach: bool = False
    encrypted: bool = True
    tags: dict[str, str] = field(default_factory=dict)  # the user's, STACK_TAG and RETAIN_TAG


@dataclass(frozen=True)
class Device:
    """The serial number and links by which a guest recognises an attached disk.

    Either will do, but a kernel name never does.
    """

    serial: str | None = None
    links: tuple[str, ...] = ()  # under /dev/disk/
    folder: str | None = None  # where the cloud has mounted it, in a container that sees no device
    size_gb: int | None = None  # where the cloud tells nothing else: it is the guest's only disk of this size


@dataclass(frozen=True)
class Attachment:
    """A disk's attachment to one machine."""

    machine: Ref
    name: str  # the cloud's name for it: /dev/sdf, a device name or lun0
    state: Literal["attaching", "attached", "detaching"]
    device: Device


@dataclass(frozen=True)
class Disk:
    """A cloud's disk, as the cloud reports it."""

    ref: Ref
    size_gb: int
    type: str
    owner: str | None = None  # with `name`, only on disks that gpufleet made
    name: str | None = None
    multi_attach: bool = False
    encrypted: bool = True
    retained: bool = False
    attachments: tuple[Attachment, ...] = ()
    # Adapters leave these empty; Offers fills them in.
    strangers: tuple[str, ...] = ()  # foreign attachments: ids of machines with no shim of the stack's
    writers: tuple[str, ...] = ()  # the nodes that have it mounted writable
