"""Says why a job was not placed, by counting every host and offer under what ruled it out."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, partial, reduce

from gpufleet.model.offers import Offer
from gpufleet.model.placement import NodePool, Unplaced
from gpufleet.scheduler import volumes
from gpufleet.scheduler.expansion import ExpandedPacking
from gpufleet.scheduler.job_classes import JobClass, room_to_leave
from gpufleet.scheduler.matching import Mismatch, describe_tally
from gpufleet.scheduler.node_classes import NodeClass
from gpufleet.scheduler.reduction import MICRO, ReducedProblem
from gpufleet.scheduler.requests import with_flexible_hint
from gpufleet.scheduler.room import Fit, Room, empty_room, held_shares, start_together
from gpufleet.scheduler.workloads import may_make_way
from gpufleet.text import dollars, format_time, natural_key

_NAMES_SHOWN = 3
_HELD = Mismatch("held", "are held")
_UNASKED_GPUS = "a job that asked for no GPU holds one: with `blocks: flexible`, such jobs start with none"
_LEFT_FOR_GPUS = Mismatch("kept", "are kept for a waiting job with GPUs, which needs the CPUs or memory")
_SIZES = ("gpu", "gpu-count", "gpu-memory", "compute-capability", "mig", "cpu", "memory")
_UNAVAILABLE = {
    "no-quota": "have no quota",
    "reservation-full": "are in a full reservation",
    "refused": "are in a reservation where the last `up` got no machine",
    "unhealthy": "are left out until the fleet is edited, since new nodes were unhealthy",
}


def explain(reduced: ReducedProblem, expanded: ExpandedPacking) -> dict[str, Unplaced]:
    """Returns the status and reason of each job that was not placed, by name."""
    unplaced: dict[str, Unplaced] = {}
    explainer = None
    for job_class in reduced.job_classes:
        if waiting := [job.name for job in job_class.jobs if job.name not in expanded.placements]:
            explainer = explainer or _Explainer(reduced, expanded)
            unplaced |= dict.fromkeys(waiting, explainer.explain(job_class))
    return dict(sorted(unplaced.items()))


def _format_list(names: Iterable[str]) -> str:
    ordered = sorted(set(names), key=natural_key)
    shown = [f"`{name}`" for name in ordered[:_NAMES_SHOWN]]
    *first, last = [*shown, "others"] if len(ordered) > _NAMES_SHOWN else shown
    return f"{', '.join(first)} and {last}" if first else last


def _unavailable(offer: Offer) -> Mismatch:
    """Returns why an offer that is unavailable can't be bought."""
    if offer.unavailable == "not-started" and (slots := offer.reservation):
        when = f"starts at {format_time(slots.starts_at)}" if slots.starts_at else "has not started yet"
        return Mismatch("unavailable", f"are in reservation `{slots.id}`, which {when}")
    return Mismatch("unavailable", _UNAVAILABLE[offer.unavailable or ""])


@dataclass
class _HostBucket:
    """A node class's hosts that have the same room once the packing is carried out."""

    hosts: list[str] = field(default_factory=list)
    jobs: list[str] = field(default_factory=list)  # only the first few by name
    unasked_blocks: int = 0  # the most that jobs which ask for no GPU hold on one host, with GPUs in them


class _Explainer:
    """Explains waiting jobs against the hosts, purchases and volumes as the packing leaves them."""

    def __init__(self, reduced: ReducedProblem, expanded: ExpandedPacking) -> None:
        self._reduced = reduced
        self._usage = expanded.usage
        self._bought = Counter(purchase.fleet for purchase in expanded.purchases)
        self._spent = sum(purchase.offer.price for purchase in expanded.purchases)
        self._slots = Counter(purchase.offer.reservation for purchase in expanded.purchases)
        self._cluster_classes = {
            node.candidate.fleet: node.node_group.node_class
            for node in expanded.nodes
            if node.node_group.pool
        }
        self._ports: dict[str, dict[int, str]] = defaultdict(dict)
        self._buckets: dict[NodeClass, dict[Room, _HostBucket]] = defaultdict(
            lambda: defaultdict(_HostBucket)
        )
        self._existing: Counter[str] = Counter()
        self._kept_by: dict[str, tuple[str, ...]] = {}
        self._placed_ranks = {node.name: node.placed_ranks for node in expanded.nodes}
        self._waiting = [
            job_class
            for job_class in reduced.job_classes
            if any(job.name not in expanded.placements for job in job_class.jobs)
        ]
        self._to_leave = cache(partial(room_to_leave, self._waiting))
        self._fill_buckets(expanded)

    def _fill_buckets(self, expanded: ExpandedPacking) -> None:
        members = [
            (node_class, candidate, candidate.host.name)
            for node_class in self._reduced.node_classes
            for candidate in node_class.candidates
            if candidate.host
        ]
        self._existing.update(candidate.fleet for _, candidate, _ in members)
        members += [
            (node.node_group.node_class, node.candidate, node.name)
            for node in expanded.nodes
            if node.node_group.pool
        ]
        for node_class, candidate, name in members:
            new, held = self._placed_ranks.get(name, []), candidate.host.held if candidate.host else ()
            jobs = [*((p.job.name, p.job.host_ports) for p in new), *((h.job, h.host_ports) for h in held)]
            unasked = sum(p.fit.blocks for p in new if not p.job.requirements.needs_gpus)
            unasked += sum(len(h.share.blocks) for h in held if not h.needs_gpus)
            bucket = self._buckets[node_class][reduce(Room.less, (p.fit for p in new), candidate.room)]
            bucket.hosts.append(name)
            bucket.unasked_blocks = max(bucket.unasked_blocks, unasked)
            names = {*bucket.jobs, *(job for job, _ in jobs)}
            bucket.jobs = sorted(names, key=natural_key)[: _NAMES_SHOWN + 1]
            self._kept_by[name] = candidate.host.kept_by if candidate.host else ()
            self._ports[name] = {port: job for job, ports in jobs for port in ports}

    def explain(self, job_class: JobClass) -> Unplaced:
        job = job_class.job
        if conflict := volumes.contradiction(job, self._reduced.volumes):
            return Unplaced("unschedulable", conflict)
        sizes = {node_class: self._size(job_class, node_class) for node_class in job_class.node_classes}
        largest = max(self._potential_nodes(job_class, sizes).values(), default=0)
        host_tally, holders = self._host_tally(job_class, sizes)
        tallies = [host_tally, self._offer_tally(job_class, sizes)]
        reason = (
            "; ".join(tally for tally in tallies if tally)
            or "the stack has no host, and no offer that it may use"
        )
        if job.nodes > 1:
            room = f", and none can have more than {largest} that fit" if 0 < largest < job.nodes else ""
            with_gpus = (size for node_class, size in sizes.items() if node_class.hardware.shape.gpus)
            whole = "" if any(isinstance(size, Fit) and not size.blocks for size in with_gpus) else " whole"
            reason = f"it needs {job.nodes}{whole} hosts of one cluster fleet{room}; {reason}"
        return Unplaced("pending" if largest >= job.nodes else "unschedulable", reason, holders)

    def _size(self, job_class: JobClass, node_class: NodeClass) -> Fit | Mismatch:
        sizes = [job_class.size(node_class, rank) for rank in range(len(job_class.fits))]
        return next((size for size in sizes if isinstance(size, Mismatch)), sizes[0])

    def _potential_nodes(self, job_class: JobClass, sizes: dict[NodeClass, Fit | Mismatch]) -> Counter[str]:
        """Returns how many nodes that fit each fleet could have, if nothing ran and money were no object."""
        fitting: Counter[str] = Counter()
        pools = {}
        for node_class, size in sizes.items():
            offer = node_class.sample.offer
            if not (isinstance(size, Mismatch) or (offer and offer.unavailable == "unhealthy")):
                fitting[node_class.sample.fleet] += 0 if node_class.pool else len(node_class.candidates)
                pools.update({node_class.pool.fleet: node_class.pool} if node_class.pool else {})
        if job_class.job.reuse_only:
            for node_class in (c for c in job_class.fits[0] if c.pool and c in self._buckets):
                fitting[node_class.sample.fleet] += sum(
                    len(bucket.hosts) for bucket in self._buckets[node_class].values()
                )
            # The nodes that a fleet must have will come, though it can't buy them yet.
            fitting.update({name: max(0, pool.at_least - self._bought[name]) for name, pool in pools.items()})
            return fitting
        for fleet, pool in pools.items():
            # Nodes that don't fit make way in time, unless the fleet always keeps them.
            kept = self._existing[fleet]
            if pool.fixed_size:
                kept = min(kept, fitting[fleet] + self._making_way(job_class, fleet))
            fitting[fleet] = job_class.job.nodes if pool.at_most is None else kept + pool.at_most
        return fitting

    def _making_way(self, job_class: JobClass, fleet: str) -> int:
        """Returns how many of the fleet's nodes may be replaced for the job, whatever the fleet's size."""
        return sum(
            len(each.candidates)
            for each in self._reduced.node_classes
            if (host := each.sample.host) and host.fleet == fleet
            if may_make_way(host.workload, job_class.job, self._reduced.volumes, host.backend)
        )

    def _host_tally(
        self, job_class: JobClass, sizes: dict[NodeClass, Fit | Mismatch]
    ) -> tuple[str, tuple[str, ...]]:
        """Returns the count of hosts under what ruled each out, and the jobs that it names."""
        counts: Counter[Mismatch] = Counter()
        holders: list[str] = []
        priority, needs_gpus, hint = job_class.job.priority, job_class.job.requirements.needs_gpus, ""
        for node_class, size in sizes.items():
            if isinstance(size, Mismatch) and size.kind in _SIZES and node_class in self._buckets:
                size = with_flexible_hint(size, job_class.job, node_class.hardware)
            for room, bucket in self._buckets.get(node_class, {}).items():
                host = node_class.sample.host
                if isinstance(size, Mismatch):
                    counts[size] += len(bucket.hosts)
                elif host and host.closed:
                    counts[Mismatch("closed", f"are {host.closed}")] += len(bucket.hosts)
                elif not room.holds(size) or self._has_no_share(job_class, node_class, bucket):
                    counts[_HELD] += len(bucket.hosts)
                    holders += bucket.jobs
                    if needs_gpus and room.blocks < size.blocks <= room.blocks + bucket.unasked_blocks:
                        hint = _UNASKED_GPUS
                elif not (size.blocks or room.less(size).outlasts(self._to_leave(node_class, priority))):
                    counts[_LEFT_FOR_GPUS] += len(bucket.hosts)
                else:
                    counts.update(
                        self._why_room_is_unused(job_class, node_class, name) for name in bucket.hosts
                    )
        if holders:
            counts[Mismatch("held", f"are held by {_format_list(holders)}", hint)] = counts.pop(_HELD)
        total = self._existing.total() + self._bought.total()
        counts[Mismatch("instances", "are not in `instances`")] = total - counts.total()
        named = tuple(sorted(set(holders), key=natural_key)[:_NAMES_SHOWN])
        return describe_tally(total, "host", counts) if total else "", named

    def _has_no_share(self, job_class: JobClass, node_class: NodeClass, bucket: _HostBucket) -> bool:
        """Returns whether hosts that have the amounts free have another job's rank, or lack the very GPUs."""
        host = node_class.sample.host
        ranks = (any(p.job.nodes > 1 for p in self._placed_ranks.get(name, ())) for name in bucket.hosts)
        if job_class.is_shut_out(node_class) or (job_class.job.nodes > 1 and all(ranks)):
            return True
        if host is None or not node_class.is_uneven:
            return False
        job_classes = (*(placed.job_class for placed in self._placed_ranks.get(host.name, ())), job_class)
        requests = [each.request(node_class) for each in job_classes]
        return not all(start_together(node_class.layout, requests, held_shares(host)))

    def _why_room_is_unused(self, job_class: JobClass, node_class: NodeClass, name: str) -> Mismatch:
        """Returns why the job is not on a host that has enough blocks free."""
        if node_class.sample.host and job_class.job.priority < node_class.sample.host.kept_for:
            if jobs := self._kept_by[name]:
                verb = "go" if len(set(jobs)) > 1 else "goes"
                return Mismatch("kept", f"are kept for {_format_list(jobs)}, which {verb} first")
            return Mismatch("kept", "are kept for a job that goes first")
        for port in job_class.job.host_ports:
            if port in self._ports[name]:
                return Mismatch("port", f"have port {port} taken")
        return self._volume_in_use(job_class, node_class, name) or Mismatch("free", "are free")

    def _volume_in_use(
        self, job_class: JobClass, node_class: NodeClass, node_name: str | None
    ) -> Mismatch | None:
        job, known = job_class.job, self._reduced.volumes
        for rank in range(job.nodes if job.volumes else 0):
            choices = volumes.choices(job, rank, node_class.sample, known)
            for use, names in zip(job.volumes, choices, strict=True):
                if any(self._usage.allows(name, use, node_name, node_class.shared_zone) for name in names):
                    continue
                wanted = names or volumes.alternatives(use, rank)
                users = [
                    u for n in wanted for u in (*known[n].readers, known[n].writer, *self._usage.nodes(n))
                ]
                hosts = _format_list(str(user) for user in users if user)
                return Mismatch(
                    "volume", f"cannot have volume {_format_list(wanted)} while it is in use on {hosts}"
                )
        return None

    def _offer_tally(self, job_class: JobClass, sizes: dict[NodeClass, Fit | Mismatch]) -> str:
        counts: Counter[Mismatch] = Counter()
        for node_class, size in sizes.items():
            if pool := node_class.pool:
                why = (
                    size if isinstance(size, Mismatch) else self._why_not_bought(job_class, node_class, pool)
                )
                counts[why] += len(node_class.candidates)
        return describe_tally(counts.total(), "offer", counts) if counts else ""

    def _why_not_bought(self, job_class: JobClass, node_class: NodeClass, pool: NodePool) -> Mismatch:
        offer, nodes = node_class.sample.offer, job_class.job.nodes
        assert offer
        if job_class.job.reuse_only and pool.at_least <= self._bought[pool.fleet]:
            return Mismatch("reuse", "are ruled out by `creation_policy: reuse`")
        if offer.unavailable:
            return _unavailable(offer)
        if in_use := self._volume_in_use(job_class, node_class, None):
            return in_use
        missing = max(1, nodes - self._idle_hosts(job_class, pool.fleet)) if nodes > 1 else 1
        if pool.at_most is not None and self._bought[pool.fleet] + missing > pool.at_most:
            return Mismatch("nodes", f"would take fleet `{pool.fleet}` past its most `nodes`")
        if offer.reservation and self._slots[offer.reservation] + missing > offer.reservation.free:
            return Mismatch("unavailable", f"have too few free slots in reservation `{offer.reservation.id}`")
        if pool.cluster and self._cluster_classes.get(pool.fleet, node_class) is not node_class:
            return Mismatch("cluster", f"differ from the other nodes of cluster `{pool.fleet}`")
        budget = self._reduced.budget
        if budget is not None and (self._spent + missing * offer.price) * MICRO > budget:
            left = max(0.0, budget / MICRO - self._spent)
            return Mismatch("budget", f"cost more than the {dollars(left)} left of the budget")
        return Mismatch("nodes", f"cannot be added to what fleet `{pool.fleet}` must have")

    def _idle_hosts(self, job_class: JobClass, fleet: str) -> int:
        """Returns how many of the fleet's nodes fit the job, are open and stay empty."""
        in_fleet = (c for c in job_class.fits[0] if c.sample.fleet == fleet and c in self._buckets)
        usable = (c for c in in_fleet if not (c.sample.host and c.sample.host.closed))
        return sum(len(self._buckets[c].get(empty_room(c.hardware), _HostBucket()).hosts) for c in usable)
