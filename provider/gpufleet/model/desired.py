"""The desired state: a stack's configuration, as the planners read it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from gpufleet.model.access import Route
from gpufleet.model.cloud import Account
from gpufleet.model.requirements import Blocks, Filters, Requirements, Retry

OnDrift = Literal["keep", "replace-idle", "replace"]
Ide = Literal["vscode", "cursor", "windsurf", "zed"]


@dataclass(frozen=True)
class CloudFleet:
    """A fleet whose nodes are bought in clouds."""

    name: str
    min: int = 0
    target: int = 0
    max: int | None = None
    requirements: Requirements = Requirements()
    filters: Filters = Filters()  # `spot_policy` is always set
    blocks: Blocks = 1
    cluster: bool = False
    shim: bool = True
    idle_duration: int | None = 3 * 86400  # None is never
    retry: Retry | None = None
    tags: dict[str, str] = field(default_factory=dict)
    max_offers: int = 25
    target_given: bool = False  # only then does lowering it release nodes; a lower `min` just allows that
    on_drift: OnDrift = "keep"
    renamed_from: str | None = None
    node_identities: dict[str, str] = field(default_factory=dict)  # by backend; they beat the accounts'
    images: dict[str, str] = field(default_factory=dict)  # by region, by backend, or "*"; likewise
    startup_script: str | None = None  # in the place of the accounts'


@dataclass(frozen=True)
class OwnHost:
    """A host that the user brings."""

    route: Route
    blocks: Blocks = 1
    internal_ip: str | None = None


@dataclass(frozen=True)
class HostFleet:
    """A fleet of SSH hosts, or of this machine."""

    name: str
    hosts: tuple[OwnHost, ...]
    cluster: bool = False
    network: str | None = None  # a CIDR
    renamed_from: str | None = None


@dataclass(frozen=True)
class Volume:
    """A volume as the user declares it: a disk to make, or with `volume_id` one to register."""

    name: str
    backend: str
    region: str
    zone: str | None = None
    size_gb: int | None = None
    volume_id: str | None = None
    type: str | None = None
    iops: int | None = None
    multi_attach: bool = False
    encrypted: bool = True
    retain: bool | None = None
    force_detach: bool = False
    tags: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class VolumeUse:
    """One entry of a job's `volumes` that names network volumes."""

    path: str
    by_rank: tuple[tuple[str, ...], ...]  # for each rank, the volumes of which one is mounted
    read_only: bool = False


@dataclass(frozen=True)
class DevSettings:
    """What the deployer must know of a job that is a dev environment."""

    ide: Ide | None = None
    folder: str = ""  # its repo, or else its working directory, where the stack file alone tells
    has_limit: bool = False  # a duration or a policy ends it


@dataclass(frozen=True)
class Job:
    """What it takes to place a job. What the job runs is its `Program`.

    A matrix has one for each member, and they all share one program and one fingerprint.
    """

    name: str
    requirements: Requirements = Requirements()
    filters: Filters = Filters()
    nodes: int = 1
    priority: int = 0
    fleets: tuple[str, ...] | None = None
    instances: tuple[str, ...] | None = None  # node names or hostnames, of existing nodes only
    reuse_only: bool = False  # no machine is bought for it
    container: bool = False
    volumes: tuple[VolumeUse, ...] = ()
    retry: Retry | None = None
    stop_criteria: Literal["all-done", "master-done"] = "all-done"
    startup_order: Literal["any", "master-first", "workers-first"] = "any"
    fingerprint: str = ""  # changes exactly when the job must start again
    host_ports: tuple[int, ...] = ()  # the fixed ones that it publishes; two jobs on a host cannot share one
    renamed_from: str | None = None
    # A digest of each key that is in the fingerprint and is set, by the key's name in the stack file.
    # Unlike the fingerprint, they never depend on the job's name.
    key_digests: dict[str, str] = field(default_factory=dict, hash=False)
    # What format 1 had, if that differs: it took references to the environment as text, and had no renames.
    literal_fingerprint: str = ""
    variables: dict[str, str] = field(default_factory=dict, hash=False)  # a member's values of its matrix
    after: tuple[str, ...] = ()  # its predecessors' base names
    restart_always: bool = False
    files_error: str = ""  # why its uploads can't be read, which matters only if it must start
    dev_environment: DevSettings | None = None
    # These two are set only in a stack that has a cloud whose machines are containers.
    container_digest: str = ""  # of the one that it needs, as in a `Workload`
    vm_only: str = ""  # what it asks for that no such container can do, to follow "cannot"

    @property
    def endless(self) -> bool:
        """Returns whether it runs until somebody stops it."""
        return self.restart_always or bool(self.dev_environment and not self.dev_environment.has_limit)

    @property
    def needs(self) -> Hashable:
        """Returns all that decides which empty nodes could run it."""
        where = self.filters, self.fleets, self.instances, self.reuse_only
        image = self.container, self.container_digest, self.vm_only
        return self.requirements, self.nodes, image, self.volumes, where


@dataclass(frozen=True)
class Timeouts:
    """The values of `gpufleet:timeouts`."""

    connect: int = 20  # for each SSH hop
    boot: int = 600
    unreachable: int = 1200
    terminate: int = 900
    detach: int = 300
    startup: int = 1200


@dataclass(frozen=True)
class ArchiveSettings:
    """The value of `gpufleet:archive`."""

    # A bucket's URL, or a folder from the program's own. Empty is the user's state directory.
    location: str = ""
    max_run_mib: int = 10 * 1024
    keep_for: int | None = None  # None is for ever
    stack: str = ""  # the label for its records, which the program adds

    @property
    def is_bucket(self) -> bool:
        return "://" in self.location


@dataclass(frozen=True)
class DesiredState:
    """Everything that a stack declares."""

    accounts: tuple[Account, ...] = ()
    cloud_fleets: tuple[CloudFleet, ...] = ()
    host_fleets: tuple[HostFleet, ...] = ()
    volumes: tuple[Volume, ...] = ()
    jobs: tuple[Job, ...] = ()
    budget: float | None = None
    timeouts: Timeouts = Timeouts()
    jobs_elsewhere: bool = False  # a Scheduler that Offers doesn't know of may use these fleets
    archive: ArchiveSettings | None = ArchiveSettings()  # None is `off`
    default_container: str = ""  # like a job's `container_digest`, for a node that is bought for no job
