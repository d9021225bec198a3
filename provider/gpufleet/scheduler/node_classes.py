"""Puts hosts and offers in one form, and sorts them into classes that no waiting job can tell apart."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from gpufleet.model.hardware import Shape
from gpufleet.model.offers import Offer
from gpufleet.model.placement import Host, NodePool, Problem, VolumeState
from gpufleet.model.requirements import Filters
from gpufleet.model.workloads import blocks_on, sells_containers
from gpufleet.scheduler.blocks import divisible, has_fixed_disk
from gpufleet.scheduler.hardware import Hardware, host_hardware, offer_hardware
from gpufleet.scheduler.matching import Mismatch, filters_mismatch
from gpufleet.scheduler.room import Room, empty_room, has_rank, has_tasks, host_room, is_uneven
from gpufleet.scheduler.topology import host_layout
from gpufleet.shim.rules import Json
from gpufleet.spec.unknown import is_unknown
from gpufleet.text import natural_key

# An offer's zone while it makes no difference: any zone that no job or volume names.
OPEN_ZONE = "*"


@dataclass(eq=False, slots=True)
class Candidate:
    """Somewhere that a job could go: a host, or an offer in one of its zones."""

    fleet: str
    backend: str
    region: str | None
    zone: str | None
    offer: Offer | None
    hardware: Hardware
    room: Room
    host: Host | None = None
    reservation_index: int = 0  # in its fleet's list of reservations
    position: tuple[int, int] = (0, 0)  # of its offer in the pool, and of its zone in the offer
    is_container: bool = False


@dataclass(eq=False)
class NodeClass:
    """Candidates that suit the same jobs, and differ only in name, price or how busy they are."""

    cluster: bool
    pool: NodePool | None  # None for hosts
    kind: int  # equal where every job would take the same
    is_uneven: bool  # it is one host, whose free blocks are not interchangeable
    shared_zone: str | None  # set where a multi-attach volume that has no zone yet could be made
    candidates: list[Candidate] = field(default_factory=list)  # hosts by name, offers in the order to buy

    @property
    def sample(self) -> Candidate:
        """Returns a candidate that stands for all of them."""
        return self.candidates[0]

    @property
    def hardware(self) -> Hardware:
        return self.sample.hardware

    @property
    def picks_gpus(self) -> bool:
        """Returns whether a job's share is anything but some free blocks with all that is in them."""
        return self.is_uneven or self.hardware.flexible or self.hardware.has_slices

    @cached_property
    def layout(self) -> Json:
        """Returns the layout of its first candidate."""
        return host_layout(self.sample.host).as_json() if self.sample.host else self.hardware.layout


def candidate_mismatch(filters: Filters, candidate: Candidate) -> Mismatch | None:
    """Returns why the filters rule the candidate out, or None."""
    offer = candidate.offer
    return filters_mismatch(
        filters,
        backend=candidate.backend,
        region=candidate.region,
        zones=None if candidate.zone is None else (candidate.zone,),
        instance_type=offer.instance_type if offer else None,
        spot=bool(offer and offer.spot),
        price=offer.price if offer else None,
        reservation=offer.reservation.id if offer and offer.reservation else None,
    )


def volume_obstacle(volume: VolumeState, candidate: Candidate) -> str | None:
    """Returns what keeps a volume from ever attaching here: "backend", "region", "zone", "type" or None."""
    if volume.backend != candidate.backend and not is_unknown(volume.backend):
        return "backend"
    if volume.region != candidate.region and not is_unknown(volume.region):
        return "region"
    if volume.zone and candidate.zone not in (None, volume.zone):
        return "zone"
    types = candidate.offer.disk_types if candidate.offer else None
    if types is not None and (not types or volume.type not in (None, *types)):
        return "type"
    return None


def node_classes_of(problem: Problem) -> list[NodeClass]:
    """Returns the classes of the problem's hosts, and then those of its offers."""
    classifier = _NodeClassifier(problem)
    for host in sorted(problem.hosts, key=lambda host: natural_key(host.name)):
        classifier.add_host(host)
    for pool in sorted(problem.pools, key=lambda pool: pool.fleet):
        classifier.add_pool(pool)
    return list(classifier.node_classes.values())


class _NodeClassifier:
    """Classifies candidates by only those traits that some waiting job or volume looks at."""

    def __init__(self, problem: Problem) -> None:
        jobs, volumes = problem.jobs, problem.volumes
        self.node_classes: dict[Hashable, NodeClass] = {}
        self._kinds: dict[Hashable, int] = {}
        self._hardware: dict[Hardware, tuple[Hardware, int]] = {}
        memories = {job.requirements.memory_mib for job in jobs}
        self._edges = {span.min for span in memories if span.min}
        self._edges |= {span.max + 1 for span in memories if span.max is not None}
        self._steps: dict[int, list[int]] = {}
        self._disk_steps = sorted({job.requirements.disk_gb.min or 0 for job in jobs})
        self._filters = list({job.filters for job in jobs} - {Filters()})
        self._locations = list({VolumeState("", v.backend, v.region, v.zone, v.type) for v in volumes})
        self._ports = {port for job in jobs for port in job.host_ports}
        self._names = {name for job in jobs for name in job.instances or ()}
        self._names |= {name for volume in volumes for name in (*volume.readers, volume.writer) if name}
        self._zoneless_regions = {(v.backend, v.region) for v in volumes if v.zone is None and v.multi_attach}
        self._wanted_zones = {zone for filters in self._filters for zone in filters.zones or ()}
        self._known_zones: dict[tuple[str, str | None], set[str]] = defaultdict(set)
        located: list[VolumeState | Host] = [*volumes, *(problem.hosts if self._zoneless_regions else ())]
        for item in located:
            self._known_zones[item.backend, item.region].update([item.zone] if item.zone else [])

    def add_host(self, host: Host) -> None:
        hardware, kind = self._intern(host_hardware(host))
        room, uneven = host_room(host, hardware), is_uneven(host, hardware)
        candidate = Candidate(
            host.fleet, host.backend, host.region, host.zone, host.offer, hardware, room, host
        )
        candidate.is_container = sells_containers(host.backend)
        state = (
            host.workload,
            host.closed,
            host.kept_for,
            host.facts is not None and host.facts.container_runtime is None,
            host.name if uneven or self._names & {host.name, host.hostname} else None,
            (room, has_tasks(host), has_rank(host)) if host.flexible else None,
            frozenset(self._ports.intersection(port for held in host.held for port in held.host_ports)),
        )
        self._classify(candidate, kind, host.cluster, None, state, uneven)

    def add_pool(self, pool: NodePool) -> None:
        reservation_ids = list(
            dict.fromkeys(offer.reservation and offer.reservation.id for offer in pool.offers)
        )
        regions = {offer.region for offer in pool.offers}
        containers = set(filter(sells_containers, {offer.backend for offer in pool.offers}))
        hardware: dict[tuple[str, Shape], tuple[Hardware, int] | None] = {}
        indexed = [(reservation_ids.index(o.reservation and o.reservation.id), o) for o in pool.offers]
        indexed.sort(key=lambda pair: (pair[0], pair[1].sold_out, pair[1].price))
        for position, (reservation_index, offer) in enumerate(indexed):
            if (key := (offer.backend, offer.shape)) not in hardware:
                hardware[key] = self._intern_offer(offer, pool)
            if (found := hardware[key]) is None:
                continue
            machine, kind = found
            room, is_container = empty_room(machine), offer.backend in containers
            state = offer.unavailable, offer.reservation, offer.sold_out, is_container
            for nth, zone in enumerate(self._zones(offer, regions)):
                candidate = Candidate(pool.fleet, offer.backend, offer.region, zone, offer, machine, room)
                candidate.reservation_index, candidate.position = reservation_index, (position, nth)
                candidate.is_container = is_container
                self._classify(candidate, kind, pool.cluster, pool, state)

    def _zones(self, offer: Offer, regions: set[str]) -> Iterator[str]:
        """Yields the zones in which the offer is a separate candidate."""
        known = self._known_zones.get((offer.backend, offer.region))
        if known is None and not self._wanted_zones:
            yield OPEN_ZONE
        elif offer.zones is not None:
            yield from offer.zones
        else:
            # Nobody has asked the cloud, so it may have any zone that is not named after another region.
            yield OPEN_ZONE
            for zone in sorted(self._wanted_zones.union(known or ())):
                if zone.startswith(offer.region) or not zone.startswith(tuple(regions)):
                    yield zone

    def _intern_offer(self, offer: Offer, pool: NodePool) -> tuple[Hardware, int] | None:
        """Returns `_intern` of an offer with its largest disk, or None if the pool's blocks don't suit."""
        shape, blocks = offer.shape, blocks_on(offer.backend, pool.blocks)
        if not divisible(shape, blocks):
            return None
        largest = pool.max_disk_gb and max(pool.max_disk_gb, shape.disk_gb or 0)
        if has_fixed_disk(offer):
            largest = shape.disk_gb
        return self._intern(offer_hardware(replace(shape, disk_gb=largest), blocks))

    def _intern(self, hardware: Hardware) -> tuple[Hardware, int]:
        """Returns the first hardware that is equal to this, and its `NodeClass.kind`."""
        if (known := self._hardware.get(hardware)) is None:
            kind = self._kinds.setdefault(self._traits(hardware), len(self._kinds))
            known = self._hardware[hardware] = hardware, kind
        return known

    def _traits(self, hardware: Hardware) -> Hashable:
        # Like hosts report slightly different sizes, which matter only where they cross what a job asks.
        shape, blocks = hardware.shape, hardware.blocks
        memory: Hashable = bisect(self._memory_steps(blocks), shape.memory_mib // blocks)
        if hardware.flexible:
            memory = shape.memory_mib, hardware.usable_memory_mib, hardware.for_sale
        sizes = shape.disk_gb, hardware.container_disk_gb
        disks = (None if size is None else bisect(self._disk_steps, size) for size in sizes)
        return shape.gpus, shape.cpus, shape.arch, memory, blocks, *disks

    def _memory_steps(self, blocks: int) -> list[int]:
        """Returns the sizes of a block at which some number of them starts or stops meeting a `memory`."""
        if blocks not in self._steps:
            self._steps[blocks] = sorted(
                {-(-edge // k) for edge in self._edges for k in range(1, blocks + 1)}
            )
        return self._steps[blocks]

    def _classify(
        self,
        candidate: Candidate,
        kind: int,
        cluster: bool,
        pool: NodePool | None,
        state: Hashable,
        uneven: bool = False,
    ) -> None:
        zoneless = (candidate.backend, candidate.region) in self._zoneless_regions
        shared_zone = f"{candidate.region}/{candidate.zone}" if zoneless else None
        mismatches = (
            *(candidate_mismatch(filters, candidate) for filters in self._filters),
            *(volume_obstacle(location, candidate) for location in self._locations),
        )
        key = (candidate.fleet, kind, cluster, state, shared_zone, mismatches)
        if key not in self.node_classes:
            self.node_classes[key] = NodeClass(cluster, pool, kind, uneven, shared_zone)
        self.node_classes[key].candidates.append(candidate)
