"""Why a job was not placed: every host and offer, counted under what ruled it out."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from gpufleet.model.placement import NodePool, Unplaced
from gpufleet.scheduler import volumes
from gpufleet.scheduler.expansion import Answer
from gpufleet.scheduler.job_classes import Need
from gpufleet.scheduler.matching import Mismatch, describe_tally
from gpufleet.scheduler.node_classes import Lot, name_order
from gpufleet.scheduler.reduction import MICRO, Market
from gpufleet.text import dollars

_NAMES_SHOWN = 3
_HELD = Mismatch("held", "are held")
_UNAVAILABLE = {"no-quota": "have no quota", "reservation-full": "are in a full reservation"}


def explain(market: Market, answer: Answer) -> dict[str, Unplaced]:
    unplaced: dict[str, Unplaced] = {}
    explainer = None
    for need in market.needs:
        if waiting := [job.name for job in need.jobs if job.name not in answer.placements]:
            explainer = explainer or _Explainer(market, answer)
            unplaced |= dict.fromkeys(waiting, explainer.explain(need))
    return dict(sorted(unplaced.items()))


def _listing(names: Iterable[str]) -> str:
    ordered = sorted(set(names), key=name_order)
    shown = [f"`{name}`" for name in ordered[:_NAMES_SHOWN]]
    *first, last = [*shown, "others"] if len(ordered) > _NAMES_SHOWN else shown
    return f"{', '.join(first)} and {last}" if first else last


@dataclass
class _Crowd:
    """A lot's hosts that have the same number of blocks free once the plan is carried out."""

    hosts: list[str] = field(default_factory=list)
    jobs: list[str] = field(default_factory=list)  # only the first few by name


class _Explainer:
    def __init__(self, market: Market, answer: Answer) -> None:
        self._market = market
        self._ledger = answer.ledger
        self._bought = Counter(purchase.fleet for purchase in answer.purchases)
        self._spent = sum(purchase.offer.price for purchase in answer.purchases)
        self._slots = Counter(purchase.offer.reservation for purchase in answer.purchases)
        self._cluster_lots = {node.site.fleet: node.supply.lot for node in answer.nodes if node.supply.pool}
        self._ports: dict[str, dict[int, str]] = defaultdict(dict)
        self._crowds: dict[Lot, dict[int, _Crowd]] = defaultdict(lambda: defaultdict(_Crowd))
        self._existing: Counter[str] = Counter()
        self._take_stock(answer)

    def _take_stock(self, answer: Answer) -> None:
        tenants = {node.name: node.tenants for node in answer.nodes}
        machines = [
            (lot, site, site.host.name) for lot in self._market.lots for site in lot.sites if site.host
        ]
        self._existing.update(site.fleet for _, site, _ in machines)
        machines += [(node.supply.lot, node.site, node.name) for node in answer.nodes if node.supply.pool]
        for lot, site, name in machines:
            new, held = tenants.get(name, []), site.host.held if site.host else ()
            jobs = [*((t.job.name, t.job.host_ports) for t in new), *((h.job, h.host_ports) for h in held)]
            crowd = self._crowds[lot][lot.blocks - len(site.busy) - sum(tenant.blocks for tenant in new)]
            crowd.hosts.append(name)
            crowd.jobs = sorted({*crowd.jobs, *(job for job, _ in jobs)}, key=name_order)[: _NAMES_SHOWN + 1]
            self._ports[name] = {port: job for job, ports in jobs for port in ports}

    def explain(self, need: Need) -> Unplaced:
        job = need.job
        if conflict := volumes.contradiction(job, self._market.volumes):
            return Unplaced("unschedulable", conflict)
        sizes = {lot: self._size(need, lot) for lot in need.lots}
        largest = max(self._potential(need, sizes).values(), default=0)
        tallies = [self._hosts(need, sizes), self._offers(need, sizes)]
        reason = (
            "; ".join(tally for tally in tallies if tally)
            or "the stack has no host, and no offer that it may use"
        )
        if job.nodes > 1:
            room = f", and none can have more than {largest} that fit" if 0 < largest < job.nodes else ""
            reason = f"it needs {job.nodes} whole hosts of one cluster fleet{room}; {reason}"
        return Unplaced("pending" if largest >= job.nodes else "unschedulable", reason)

    def _size(self, need: Need, lot: Lot) -> int | Mismatch:
        sizes = [need.size(lot, rank) for rank in range(len(need.fits))]
        return next((size for size in sizes if isinstance(size, Mismatch)), sizes[0])

    def _potential(self, need: Need, sizes: dict[Lot, int | Mismatch]) -> Counter[str]:
        """How many machines that fit each fleet could have, if nothing ran and money were no object."""
        fitting: Counter[str] = Counter()
        pools = {}
        for lot, size in sizes.items():
            if not isinstance(size, Mismatch):
                fitting[lot.sample.fleet] += 0 if lot.pool else len(lot.sites)
                pools.update({lot.pool.fleet: lot.pool} if lot.pool else {})
        if need.job.reuse_only:
            for lot in (lot for lot in need.fits[0] if lot.pool and lot in self._crowds):
                fitting[lot.sample.fleet] += sum(len(crowd.hosts) for crowd in self._crowds[lot].values())
            return fitting
        for fleet, pool in pools.items():
            # Nodes that don't fit make way in time, unless the fleet always keeps them.
            kept = fitting[fleet] if pool.fixed_size else self._existing[fleet]
            fitting[fleet] = need.job.nodes if pool.at_most is None else kept + pool.at_most
        return fitting

    def _hosts(self, need: Need, sizes: dict[Lot, int | Mismatch]) -> str:
        counts: Counter[Mismatch] = Counter()
        holders: list[str] = []
        for lot, size in sizes.items():
            for free, crowd in self._crowds.get(lot, {}).items():
                host = lot.sample.host
                if isinstance(size, Mismatch):
                    counts[size] += len(crowd.hosts)
                elif host and host.closed:
                    counts[Mismatch("closed", f"are {host.closed}")] += len(crowd.hosts)
                elif free < size:
                    counts[_HELD] += len(crowd.hosts)
                    holders += crowd.jobs
                else:
                    counts.update(self._with_room(need, lot, name) for name in crowd.hosts)
        if holders:
            counts[Mismatch("held", f"are held by {_listing(holders)}")] = counts.pop(_HELD)
        total = self._existing.total() + self._bought.total()
        counts[Mismatch("instances", "are not in `instances`")] = total - counts.total()
        return describe_tally(total, "host", counts) if total else ""

    def _with_room(self, need: Need, lot: Lot, name: str) -> Mismatch:
        for port in need.job.host_ports:
            if port in self._ports[name]:
                return Mismatch("port", f"have port {port} taken")
        return self._volume_in_use(need, lot, name) or Mismatch("free", "are free")

    def _volume_in_use(self, need: Need, lot: Lot, machine: str | None) -> Mismatch | None:
        job, known = need.job, self._market.volumes
        for rank in range(job.nodes if job.volumes else 0):
            for use, names in zip(job.volumes, volumes.choices(job, rank, lot.sample, known), strict=True):
                if any(self._ledger.allows(name, use, machine, lot.shared_zone) for name in names):
                    continue
                wanted = names or volumes.alternatives(use, rank)
                users = [
                    u for n in wanted for u in (*known[n].readers, known[n].writer, *self._ledger.machines(n))
                ]
                hosts = _listing(str(user) for user in users if user)
                return Mismatch(
                    "volume", f"cannot have volume {_listing(wanted)} while it is in use on {hosts}"
                )
        return None

    def _offers(self, need: Need, sizes: dict[Lot, int | Mismatch]) -> str:
        counts: Counter[Mismatch] = Counter()
        for lot, size in sizes.items():
            if lot.pool:
                counts[size if isinstance(size, Mismatch) else self._not_bought(need, lot, lot.pool)] += len(
                    lot.sites
                )
        return describe_tally(counts.total(), "offer", counts) if counts else ""

    def _not_bought(self, need: Need, lot: Lot, pool: NodePool) -> Mismatch:
        offer, nodes = lot.sample.offer, need.job.nodes
        assert offer
        if need.job.reuse_only:
            return Mismatch("reuse", "are ruled out by `creation_policy: reuse`")
        if offer.unavailable:
            return Mismatch("unavailable", _UNAVAILABLE[offer.unavailable])
        if in_use := self._volume_in_use(need, lot, None):
            return in_use
        missing = max(1, nodes - self._idle(need, pool.fleet)) if nodes > 1 else 1
        if pool.at_most is not None and self._bought[pool.fleet] + missing > pool.at_most:
            return Mismatch("nodes", f"would take fleet `{pool.fleet}` past its most `nodes`")
        if offer.reservation and self._slots[offer.reservation] + missing > offer.reservation.free:
            return Mismatch("unavailable", f"have too few free slots in reservation `{offer.reservation.id}`")
        if pool.cluster and self._cluster_lots.get(pool.fleet, lot) is not lot:
            return Mismatch("cluster", f"differ from the other nodes of cluster `{pool.fleet}`")
        budget = self._market.budget
        if budget is not None and (self._spent + missing * offer.price) * MICRO > budget:
            left = max(0.0, budget / MICRO - self._spent)
            return Mismatch("budget", f"cost more than the {dollars(left)} left of the budget")
        return Mismatch("nodes", f"cannot be added to what fleet `{pool.fleet}` must have")

    def _idle(self, need: Need, fleet: str) -> int:
        lots = (lot for lot in need.fits[0] if lot.sample.fleet == fleet and lot in self._crowds)
        usable = (lot for lot in lots if not (lot.sample.host and lot.sample.host.closed))
        return sum(len(self._crowds[lot].get(lot.blocks, _Crowd()).hosts) for lot in usable)
