"""What the steps of one launch share."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from gpufleet.clock import Clock
from gpufleet.clouds.protocol import Cloud
from gpufleet.clouds.retry import with_retries
from gpufleet.model.access import Route
from gpufleet.model.cloud import Account, Machine, Ref
from gpufleet.model.desired import Timeouts
from gpufleet.model.hardware import HostFacts
from gpufleet.model.nodes import ProbeFailed
from gpufleet.model.orders import Order
from gpufleet.model.requirements import RetryEvent
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.failover import LaunchCandidate, LaunchProgress, ReservationKey

Contact = tuple[Route, HostFacts]
Probe = Callable[[Machine, Account], Contact | ProbeFailed]  # one attempt at SSH
CloudRegion = tuple[str, str]  # backend and region

VISIBLE_SECONDS = 30  # how long a new machine may be missing from listings


def cloud_region(ref: Ref) -> CloudRegion:
    return ref.backend, ref.region


@dataclass
class PendingNode:
    machine: Machine
    place: LaunchCandidate
    since: float
    seen_at: float | None = None
    finished: bool = False  # the adapter has done its part of the boot
    ready: bool = False
    contact: Contact | None = None
    silence: str = "it has no address"  # why the last attempt at SSH failed


@dataclass
class LaunchState:
    order: Order
    owner: str
    public_key: str
    accounts: Mapping[str, Account]
    clouds: Mapping[str, Cloud]
    timeouts: Timeouts
    probe: Probe
    clock: Clock
    progress: Callable[[str], None]

    nodes: dict[int, PendingNode] = field(default_factory=dict)  # by slot
    tried: set[LaunchCandidate] = field(default_factory=set)
    last_resorts: dict[LaunchCandidate, bool] = field(default_factory=dict)  # False once used
    reserved_slots: dict[ReservationKey, int] = field(default_factory=dict)
    failures: Counter[str] = field(default_factory=Counter)
    events: set[RetryEvent] = field(default_factory=set)
    touched: set[CloudRegion] = field(default_factory=set)  # where something may have been made
    unconfirmed_tokens: dict[str, CloudRegion] = field(
        default_factory=dict
    )  # by token: launches with no known outcome
    emptied: set[CloudRegion] = field(default_factory=set)  # where machines were ended
    stuck: set[str] = field(default_factory=set)  # ids of machines that would not end
    group_sites: set[CloudRegion] = field(
        default_factory=set
    )  # where an interrupted run may have left a group
    groups: set[Ref] = field(default_factory=set)
    kept_groups: set[str] = field(default_factory=set)  # ids of those that older machines are in
    unanswered: Counter[int] = field(default_factory=Counter)  # by slot: machines that never accepted SSH
    answered: bool = False  # one of the run's machines did
    told: set[str] = field(default_factory=set)

    def standing(self) -> LaunchProgress:
        held = {slot: node.place for slot, node in self.nodes.items()}
        last_resorts = {place for place, unused in self.last_resorts.items() if unused}
        return LaunchProgress(held, self.tried, last_resorts, self.reserved_slots)

    def hold(self, machine: Machine, place: LaunchCandidate, seen: bool = False) -> None:
        now = self.clock.now()
        self.nodes[machine.slot] = PendingNode(machine, place, now, now if seen else None)

    def pass_over(self, places: Iterable[LaunchCandidate]) -> None:
        """Skip the other zones of their offers."""
        self.tried |= {
            LaunchCandidate(p.batch, p.offer, zone) for p in places for zone in p.offer.zones or ()
        }

    def fail(self, place: LaunchCandidate, cause: str, event: RetryEvent) -> None:
        self.failures[f"{place}: {cause}"] += 1
        self.events.add(event)
        self.tell_once(f"{place}: {cause}")

    def tell_once(self, text: str) -> None:
        """Pulumi repeats every line at the end, and a long `retry` would say the same thousands of times."""
        if text not in self.told:
            self.told.add(text)
            self.progress(text)

    def look(self, sites: Iterable[CloudRegion]) -> list[Machine]:
        """The fleet's machines, in any state, with one listing for each site."""

        def ask(site: CloudRegion) -> list[Machine]:
            backend, region = site
            return with_retries(lambda: self.clouds[backend].machines(region, self.owner), self.clock)

        return [
            machine
            for listed in in_parallel(ask, sorted(set(sites)))
            for machine in listed
            if (machine.owner, machine.fleet) == (self.owner, self.order.fleet)
        ]

    def unclaimed(self, machines: Iterable[Machine]) -> list[Machine]:
        """The live ones that are neither in the stack's state nor held by this run."""
        refs = [*self.order.existing, *(node.machine.ref for node in list(self.nodes.values()))]
        claimed = {(*cloud_region(ref), ref.id) for ref in refs}
        return [
            machine
            for machine in machines
            if machine.state not in ("terminating", "terminated")
            and (*cloud_region(machine.ref), machine.ref.id) not in claimed
        ]

    def strays(self, machines: Iterable[Machine]) -> list[Machine]:
        """The unclaimed ones in this order's slots, which only this order can have bought."""
        slots = {slot for batch in self.order.batches for slot in batch.slots}
        return [machine for machine in self.unclaimed(machines) if machine.slot in slots]
