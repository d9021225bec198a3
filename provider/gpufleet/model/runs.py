"""The job plan: which job runs where, and what must happen on the hosts to make it so."""

from dataclasses import dataclass, field
from typing import Literal

from gpufleet.model.desired import Volume
from gpufleet.model.nodes import Node
from gpufleet.model.placement import Unplaced
from gpufleet.model.tasks import Port, Share

AllocationState = Literal["assigned", "running", "done", "failed", "stopped", "lost"]


@dataclass(frozen=True)
class Allocation:
    """One rank of a run on its node."""

    node: str
    place: str  # the node's uid
    share: Share
    volumes: tuple[str, ...] = ()  # one for each of the job's mounts
    address: str | None = None
    fleet_env: str = ""  # the fingerprint of what its fleet adds to `env`
    state: AllocationState = "assigned"  # as last seen
    reason: str = ""
    exit_code: int | None = None
    ports: tuple[Port, ...] = ()

    @property
    def active(self) -> bool:
        return self.state in ("assigned", "running")


@dataclass(frozen=True)
class Run:
    """One start of a job."""

    job: str
    fingerprint: str
    ranks: tuple[Allocation, ...]  # in rank order
    # Counts up through the stack's life, so no two runs of a job share task ids.
    serial: int = 0
    # Offers places jobs only to know what to buy. Such a run has the serial of the one before it.
    forecast: bool = False
    status: Literal["assigned", "running", "done", "failed"] = "assigned"
    reason: str = ""
    first_failed_at: float | None = None  # of the chain of retries that this run belongs to

    @property
    def finished(self) -> bool:
        return self.status in ("done", "failed")

    def task_id(self, rank: int) -> str:
        """Returns the id under which the shim knows one rank of this run."""
        return f"{self.job}-{self.serial}-{rank}"


@dataclass(frozen=True)
class Mount:
    """One volume on one node."""

    volume: str
    node: str
    place: str  # the node's uid
    read_only: bool = False
    ready: bool = False  # nothing says that it still has to be attached and mounted


@dataclass(frozen=True)
class DiskLocation:
    """Where a volume's disk is, or is to be made."""

    zone: str
    type: str | None = None
    region: str = ""


@dataclass(frozen=True)
class JobPlan:
    """Which jobs run where, and what to stop and release for that.

    Schedule stores it for the next operation.
    """

    nodes: tuple[Node, ...] = ()
    runs: dict[str, Run] = field(default_factory=dict)  # by job
    unplaced: dict[str, Unplaced] = field(default_factory=dict)
    mounts: tuple[Mount, ...] = ()
    disks: dict[str, DiskLocation] = field(default_factory=dict)  # by volume
    busy_blocks: dict[str, int] = field(default_factory=dict)  # by node, other stacks' included
    serial: int = 0
    departed: tuple[Node, ...] = ()  # no longer the stack's, but with something still to release
    stops: dict[str, tuple[str, ...]] = field(default_factory=dict)  # task ids by uid
    releases: tuple[Mount, ...] = ()
    volumes: tuple[Volume, ...] = ()  # also the dropped ones that a node still holds
    notes: tuple[str, ...] = ()
