"""The state that the steps of one launch share."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from gpufleet.clock import Clock
from gpufleet.clouds.launch.host_keys import Contact, HostKeyChecks
from gpufleet.clouds.retry import RetryingCloud
from gpufleet.model.cloud import Account, LaunchRequest, Machine, Ref
from gpufleet.model.desired import Timeouts
from gpufleet.model.nodes import ProbeFailed
from gpufleet.model.orders import Order
from gpufleet.model.requirements import RetryEvent
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.failover import (
    LaunchCandidate,
    LaunchProgress,
    in_all_zones,
    launch_candidates,
)
from gpufleet.planning.offers.reservations import ReservationKey

# One attempt at SSH, with the host key that the machine must show, if any.
Probe = Callable[[Machine, Account, str | None], Contact | ProbeFailed]
CloudRegion = tuple[str, str]  # backend and region

VISIBLE_SECONDS = 30  # how long a new machine may be missing from listings
THROTTLE_SECONDS = 300  # how long a launch call is repeated for


def cloud_region(ref: Ref) -> CloudRegion:
    return ref.backend, ref.region


@dataclass
class PendingNode:
    """A machine that the launch holds, and how far its boot has got."""

    machine: Machine
    candidate: LaunchCandidate
    since: float
    was_listed: bool = False
    missed_since: float | None = None  # when the listings began to lack it
    finished: bool = False  # the adapter has done its part of the boot
    answered_at: float | None = None  # when it first accepted SSH
    ready: bool = False
    contact: Contact | None = None
    probe_error: str = "it has no address"  # why the last attempt at SSH failed


@dataclass
class LaunchState:
    """One launch's inputs, followed by what it holds, what it has tried and what it must clean up."""

    order: Order
    owner: str
    public_key: str
    accounts: Mapping[str, Account]
    clouds: Mapping[str, RetryingCloud]
    timeouts: Timeouts
    probe: Probe
    clock: Clock
    log: Callable[[str], None]
    host_keys: HostKeyChecks

    nodes: dict[int, PendingNode] = field(default_factory=dict)  # by slot
    tried: set[LaunchCandidate] = field(default_factory=set)
    last_resorts: dict[LaunchCandidate, bool] = field(default_factory=dict)  # False once used
    reserved_slots: dict[ReservationKey, int] = field(default_factory=dict)
    failures: Counter[str] = field(default_factory=Counter)
    events: set[RetryEvent] = field(default_factory=set)
    touched: set[CloudRegion] = field(default_factory=set)  # where something may have been made
    unconfirmed_tokens: dict[str, CloudRegion] = field(default_factory=dict)  # of calls with no known outcome
    asked_twice: set[int] = field(default_factory=set)  # slots whose call with no token has had its repeat
    unknown_outcomes: list[str] = field(default_factory=list)  # the backend of each that showed no machine
    emptied: set[CloudRegion] = field(default_factory=set)  # where machines were terminated
    stuck: set[str] = field(default_factory=set)  # ids of machines that would not terminate
    regions: set[CloudRegion] = field(default_factory=set)  # where an interrupted `up` may have bought
    groups: set[Ref] = field(default_factory=set)
    kept_groups: set[str] = field(default_factory=set)  # ids of those that older machines are in
    unanswered: Counter[int] = field(default_factory=Counter)  # by slot: machines that never accepted SSH
    answered: bool = False  # one of the launch's machines did
    failed_containers: Counter[int] = field(default_factory=Counter)  # by slot
    bad_images: dict[tuple[int, str], str] = field(default_factory=dict)  # why, by batch and backend
    logged: set[str] = field(default_factory=set)  # the lines that `log_once` has shown

    def progress(self) -> LaunchProgress:
        """Returns what failover needs to know to choose the next attempts."""
        held = {slot: node.candidate for slot, node in self.nodes.items()}
        last_resorts = {candidate for candidate, unused in self.last_resorts.items() if unused}
        candidates = launch_candidates(self.order) if self.bad_images else ()
        hopeless = {each for each in candidates if (each.batch, each.offer.backend) in self.bad_images}
        return LaunchProgress(held, self.tried | hopeless, last_resorts - hopeless, self.reserved_slots)

    def hold(self, machine: Machine, candidate: LaunchCandidate, seen: bool = False) -> None:
        """Counts the machine as one of the order's nodes. `seen` says that a listing has shown it."""
        now = self.clock.now()
        self.nodes[machine.slot] = PendingNode(machine, candidate, now, seen)

    def skip_offers(self, candidates: Iterable[LaunchCandidate]) -> None:
        """Skips the other zones of their offers."""
        self.tried |= in_all_zones(self.order, candidates)

    def skip_backend(self, backend: str) -> None:
        """Skips all of a cloud's offers."""
        self.tried |= {each for each in launch_candidates(self.order) if each.offer.backend == backend}

    def fail(self, candidate: LaunchCandidate, cause: str, event: RetryEvent, nodes: str = "") -> None:
        """Records why a candidate failed, and tells the user. `nodes` names those that it was tried for."""
        self.failures[f"{candidate}: {cause}"] += 1
        self.events.add(event)
        self.log_once(f"Tried {candidate} for {nodes}: {cause}" if nodes else f"{candidate}: {cause}")

    def log_once(self, text: str) -> None:
        """Shows a line the first time only, since a long `retry` would repeat it thousands of times."""
        if text not in self.logged:
            self.logged.add(text)
            self.log(text)

    def list_machines(self, regions: Iterable[CloudRegion]) -> list[Machine]:
        """Returns the fleet's machines, in any state, with one listing for each region."""
        listings = in_parallel(
            lambda pair: self.clouds[pair[0]].machines(pair[1], self.owner), sorted(set(regions))
        )
        ours = self.owner, self.order.fleet
        return [
            machine for listed in listings for machine in listed if (machine.owner, machine.fleet) == ours
        ]

    def made_by(self, request: LaunchRequest) -> list[Machine]:
        """Returns the listed machines that the request made, but for those that are held."""
        listed = self.list_machines([(request.offer.backend, request.offer.region)])
        return [machine for machine in self.untracked(listed) if machine.token == request.token]

    def unclaimed(self, machines: Iterable[Machine]) -> list[Machine]:
        """Returns the live machines that are neither in the stack's state nor held by this launch."""
        refs = [*self.order.existing, *(node.machine.ref for node in list(self.nodes.values()))]
        claimed = {(*cloud_region(ref), ref.id) for ref in refs}
        return [
            machine
            for machine in machines
            if machine.state not in ("terminating", "terminated")
            and (*cloud_region(machine.ref), machine.ref.id) not in claimed
        ]

    def untracked(self, machines: Iterable[Machine]) -> list[Machine]:
        """Returns the unclaimed machines in this order's slots, which only it can have bought."""
        slots = {slot for batch in self.order.batches for slot in batch.slots}
        return [machine for machine in self.unclaimed(machines) if machine.slot in slots]
