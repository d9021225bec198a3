"""A stack's nodes, their probes and their events."""

from dataclasses import dataclass, field, replace
from typing import Literal

from gpufleet.model.access import Route
from gpufleet.model.billing import Period
from gpufleet.model.cloud import LaunchSettings, Machine, Ref
from gpufleet.model.hardware import HostFacts, Shape
from gpufleet.model.node_settings import NodeSettings
from gpufleet.model.offers import Offer
from gpufleet.model.requirements import Blocks
from gpufleet.model.tasks import Drain, HealthLevel, HostReport
from gpufleet.model.workloads import Workload

NodeStatus = Literal["pending", "provisioning", "idle", "busy", "terminating", "terminated"]


@dataclass(frozen=True)
class Node:
    """A machine or host as a member of a fleet."""

    name: str
    fleet: str
    status: NodeStatus = "pending"
    reason: str = ""
    blocks: Blocks = 1
    cluster: bool = False
    bare: bool = False  # `shim: false`
    route: Route | None = None  # None until it has an address
    machine: Machine | None = None  # None on users' own hosts, and until it is bought
    offer: Offer | None = None  # as bought: only an edit of `prices` changes it
    facts: HostFacts | None = None
    internal_ip: str | None = None
    reachable: bool | None = None  # None where we have not tried
    unreachable_since: float | None = None
    health: HealthLevel | None = None
    health_reason: str = ""
    registered: bool = False  # it answered, and its shim knows this stack
    needs_shim: bool = False  # it answered, and ours is missing, of another version or down
    has_tasks: bool = False  # it answered, and has some owner's task, active or not
    awaits_successor: bool = False  # it is leaving, and still of use until another has been bought
    was_stopped: bool = False  # in the cloud, and its fleet has been over its `max` since it was started
    outdated: tuple[str, ...] = ()  # the settings that act only at launch and have been edited since
    launched_with: LaunchSettings | None = field(default=None, hash=False)  # None until a plan has seen it
    first_name: str = ""  # set while its fleet has another name than it had when the node came
    settings: NodeSettings | None = None  # as its shim last reported them
    power_off_error: str = ""  # likewise
    unread: bool = False  # it went off with all of its tasks ended, and no `up` has read them since
    billed: tuple[Period, ...] = ()  # when its machine was on, as far as plans have seen
    tags: dict[str, str] = field(default_factory=dict, hash=False)  # the user's, on its machine
    is_new: bool = False  # its disk holds no work yet; capacity/failures.py says for how long
    has_login: bool = False  # it answered, and somebody is logged in
    # Of a cloud node that answered: it has no shim yet, its start-up has not ended, or its script has failed.
    startup: Literal["due", "running", "failed"] | None = None
    failed_gpus: tuple[int, ...] = ()  # as in its last health check
    drain: Drain | None = None  # as its shim last reported it
    workload: Workload | None = None  # None on a cloud whose machines can be given anything later

    @property
    def is_starting_up(self) -> bool:
        """Returns whether it answers, and can't run a job until its start-up has ended."""
        return bool(self.reachable) and self.startup in ("due", "running")

    @property
    def goes_once_empty(self) -> bool:
        """Returns whether it is a drained cloud node. Another user of its machine can only close it."""
        return bool(self.machine and self.drain and not self.drain.notice)

    @property
    def holder_name(self) -> str:
        """Returns the name that its shim knows it by, which a rename of its fleet leaves alone."""
        return self.first_name or self.name

    @property
    def uid(self) -> str:
        """Returns what identifies the node, whatever it is called.

        A replacement has its name, but not its uid.
        """
        if self.machine:
            return f"{self.machine.ref.backend}:{self.machine.ref.id}"
        return self.route.identity if self.route and not self.offer else f"planned:{self.name}"

    @property
    def ref(self) -> Ref | None:
        return self.machine.ref if self.machine else None

    @property
    def shape(self) -> Shape | None:
        """Returns the shape of its offer, or else the one that its shim found."""
        if not self.facts:
            return self.offer.shape if self.offer else None
        shape, visible = self.facts.shape, len(self.facts.cpus)
        if self.offer:
            is_sliced = any(gpu.slice_of is not None for gpu in shape.gpus)  # as by its startup script
            return replace(self.offer.shape, gpus=shape.gpus) if is_sliced else self.offer.shape
        # A container's quota is CPU time, which equal blocks can share whatever their number.
        if isinstance(self.blocks, int):
            cpus = shape.cpus + -shape.cpus % self.blocks
        else:
            cpus = len(shape.gpus) if self.blocks == "auto" else 0
        return replace(shape, cpus=min(visible, cpus)) if shape.cpus < min(visible, cpus) else shape

    @property
    def price(self) -> float:
        return self.offer.price if self.offer else 0.0

    @property
    def backend(self) -> str:
        """Returns its cloud, or "remote" for an SSH host, or "local" for this machine."""
        if self.offer:
            return self.offer.backend
        return "local" if self.route == Route() else "remote"

    @property
    def zone(self) -> str | None:
        """Returns its machine's zone, or until it is bought the first of its offer."""
        if self.machine:
            return self.machine.ref.zone
        return self.offer.zones[0] if self.offer and self.offer.zones else None

    @property
    def hostname(self) -> str | None:
        if self.route:
            return self.route.target.hostname if self.route.target else "localhost"
        return None

    @property
    def stopped(self) -> bool:
        return self.machine is not None and self.machine.state == "stopped"

    @property
    def still_billed(self) -> bool:
        """Returns whether it is stopped, and billed in full until it is deallocated."""
        return self.machine is not None and self.stopped and self.machine.still_billed

    @property
    def is_off(self) -> bool:
        """Returns whether it is kept only until it can be read, and so holds no place in its fleet."""
        return self.unread and self.stopped


@dataclass(frozen=True)
class ProbeOk:
    """A probe that the host answered."""

    report: HostReport
    route: Route  # with the host keys that were seen


@dataclass(frozen=True)
class ProbeFailed:
    """A probe that got no report."""

    reason: str
    locked_out: bool = False  # our key was refused, or its host key has changed
    key_changed: bool = False  # it is locked out by a changed host key
    broken: bool = False  # we got in, but the shim didn't run


# By `Node.uid`. A node that was not probed has no entry.
Probes = dict[str, ProbeOk | ProbeFailed]


@dataclass(frozen=True)
class DrainAnswer:
    """What a host says once it has been drained, or opened again."""

    report: HostReport
    had_drain: bool  # this shim had one of its own before the call
    notice_error: str  # why the shims of the machine's other users were not told


@dataclass(frozen=True)
class Event:
    """One line of a node's history."""

    at: float
    node: str
    text: str


def report_of(node: Node, probes: Probes) -> HostReport | None:
    """Returns the node's report, or None if its probe failed or it was not probed."""
    probe = probes.get(node.uid)
    return probe.report if isinstance(probe, ProbeOk) else None


def holder(owner: str, node: str) -> str:
    """Returns the name under which a stack registers with a host's shim."""
    return f"{owner}/{node}"
