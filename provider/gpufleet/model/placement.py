"""The problem that the scheduler is given, and its solution."""

from dataclasses import dataclass, field
from typing import Literal

from gpufleet.model.desired import Job
from gpufleet.model.hardware import HostFacts, Shape
from gpufleet.model.offers import Offer
from gpufleet.model.requirements import Blocks
from gpufleet.model.tasks import Share
from gpufleet.model.workloads import Workload


@dataclass(frozen=True)
class UsedShare:
    """A part of a host that a running task has. It holds every block that it overlaps."""

    job: str  # named in the reasons why other jobs wait
    share: Share
    host_ports: tuple[int, ...] = ()  # those that it has published
    master_port: int | None = None
    endless: bool = False  # it runs until somebody stops it, or is another user's
    kind: Literal["job", "failed", "outside"] = "job"  # or a GPU that has failed, or outside processes hold
    needs_gpus: bool = True  # false where its job is known to ask for none
    has_peers: bool = False  # it is a rank of one of this stack's jobs on several nodes

    @classmethod
    def of(cls, job: Job, share: Share) -> "UsedShare":
        """Returns the share as one of this stack's jobs has it."""
        return cls(
            job.name,
            share,
            job.host_ports,
            endless=job.endless,
            needs_gpus=job.requirements.needs_gpus,
            has_peers=job.nodes > 1,
        )


@dataclass(frozen=True)
class Host:
    """A node that exists, as the scheduler sees it."""

    name: str
    fleet: str
    # Requests are compared with this. A cloud node has its offer's, so a job fits what was bought for it.
    shape: Shape
    blocks: int
    # Device ids and topology come from this where known. It can have fewer CPUs than `shape`, even than
    # `blocks`; jobs are then not pinned to CPUs.
    facts: HostFacts | None = None
    held: tuple[UsedShare, ...] = ()
    closed: str | None = None  # why it takes no new job for now: "unreachable", "unhealthy", "stopped"
    cluster: bool = False
    backend: str = "remote"
    region: str | None = None
    zone: str | None = None
    hostname: str | None = None
    offer: Offer | None = None
    kept_for: int = 0  # its free blocks are kept from jobs of a lower priority than this
    flexible: bool = False  # it has `blocks: flexible`
    kept_by: tuple[str, ...] = ()  # other stacks' queued jobs that it is kept for
    workload: Workload | None = None  # as of its node


@dataclass(frozen=True)
class NodePool:
    """What a cloud fleet may still buy: its offers, and how many nodes."""

    fleet: str
    offers: tuple[Offer, ...]  # cheapest first; unavailable ones only tell pending from unschedulable
    at_least: int = 0
    at_most: int | None = None
    taken_slots: tuple[int, ...] = ()  # new nodes get the lowest others
    blocks: Blocks = 1
    cluster: bool = False  # all purchases share an offer and a zone
    runs_jobs: bool = True
    max_disk_gb: int | None = None  # a purchase's disk grows for its jobs, up to this
    fixed_size: bool = False  # its nodes are never released to make way for another type


@dataclass(frozen=True)
class VolumeState:
    """Where a volume is, and which hosts use it now."""

    name: str
    backend: str
    region: str
    zone: str | None = None  # None until it exists
    type: str | None = None
    multi_attach: bool = False
    readers: tuple[str, ...] = ()  # the hosts where running jobs have it read-only
    writer: str | None = None  # the host where a running job has it writable
    shared: bool = False  # any number of hosts can write to it at once


@dataclass(frozen=True)
class Problem:
    """The waiting jobs, with all that they could be placed on."""

    jobs: tuple[Job, ...]  # waiting ones only; running ones are in `Host.held`
    hosts: tuple[Host, ...] = ()
    pools: tuple[NodePool, ...] = ()
    volumes: tuple[VolumeState, ...] = ()
    budget: float | None = None  # for the purchases alone


@dataclass(frozen=True)
class Placement:
    """Where one rank of a job goes."""

    node: str
    share: Share
    volumes: tuple[str, ...] = ()  # the one chosen for each of the job's VolumeUses


@dataclass(frozen=True)
class Purchase:
    """One node to buy."""

    fleet: str
    slot: int
    offer: Offer  # with `zones` narrowed to those that suit its jobs, and a disk that holds them
    fallbacks: tuple[Offer, ...] = ()  # likewise: the others that hold the same jobs, cheapest first

    @property
    def name(self) -> str:
        """Returns the name that the node will have."""
        return f"{self.fleet}-{self.slot}"


@dataclass(frozen=True)
class Unplaced:
    """Why a job was not placed. A pending job may fit later, and an unschedulable one never will."""

    status: Literal["pending", "unschedulable", "skipped"]
    reason: str
    holders: tuple[str, ...] = ()  # the jobs that `reason` names, which is true only while they run
    blocked: bool = False  # not all of its predecessors are done, so it asks for no room


@dataclass(frozen=True)
class Solution:
    """Where the jobs go and what to buy, with what is proved about that."""

    placements: dict[str, tuple[Placement, ...]] = field(default_factory=dict)  # by job, in rank order
    unplaced: dict[str, Unplaced] = field(default_factory=dict)
    purchases: tuple[Purchase, ...] = ()
    optimal: bool = True
    gpu_bound: int = 0  # no plan that serves priorities as well places more requested GPUs
    cost_bound: float = 0.0  # no plan that places as much, and rents no more, buys for less
