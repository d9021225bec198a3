"""From counts back to names: which job has which blocks of which node."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from gpufleet.model.hardware import HostFacts, Shape
from gpufleet.model.placement import NodePool, Placement
from gpufleet.model.tasks import Share
from gpufleet.scheduler import volumes
from gpufleet.scheduler.named_nodes import Node, Tenant
from gpufleet.scheduler.node_classes import name_order
from gpufleet.scheduler.packing import Plan, Seat
from gpufleet.scheduler.purchases import purchases_for
from gpufleet.scheduler.reduction import Demand, Market, Part, Supply
from gpufleet.scheduler.topology import Layout, choose_blocks, lay_out


@dataclass
class _Cutter:
    """Cuts shares from one kind of hardware, and remembers them: a large stack repeats a few cuts."""

    layout: Layout
    known: dict[tuple[frozenset[int], int], Share] = field(default_factory=dict)

    def cut(self, free: frozenset[int], blocks: int) -> Share:
        if (free, blocks) not in self.known:
            self.known[free, blocks] = self.layout.share(choose_blocks(self.layout, free, blocks))
        return self.known[free, blocks]


class Answer:
    def __init__(self, market: Market, plan: Plan) -> None:
        self._market = market
        self._needs = {job.name: need for need in market.needs for job in need.jobs}
        self._cutters: dict[tuple[Shape, HostFacts | None, int], _Cutter] = {}
        self.ledger = volumes.Ledger(market.volumes)
        named = sorted(self._name(plan), key=lambda pair: name_order(pair[0].name))
        self.nodes = [node for node, _ in named]
        self._move_in(named)
        ranks: dict[str, dict[int, Placement]] = defaultdict(dict)
        for node in self.nodes:
            for tenant, share in self._shares(node):
                ranks[tenant.job.name][tenant.rank] = Placement(node.name, share, tenant.volumes)
        self.placements = {job: tuple(p for _, p in sorted(ranks[job].items())) for job in sorted(ranks)}
        self.purchases = purchases_for(market, self.nodes)

    def _name(self, plan: Plan) -> Iterator[tuple[Node, list[Seat]]]:
        hosts = {supply: iter(supply.sites) for supply in self._market.hosts}
        slots = {pool.fleet: self._free_slots(pool) for pool in self._market.pools}
        for machine in sorted(plan, key=lambda m: (not m.seats, m.supply.sites[0].order, m.free)):
            supply: Supply = machine.supply
            site = supply.sites[0] if supply.pool else next(hosts[supply])
            slot = next(slots[site.fleet]) if supply.pool else 0
            yield (
                Node(site.host.name if site.host else f"{site.fleet}-{slot}", slot, site, supply),
                machine.seats,
            )

    def _free_slots(self, pool: NodePool) -> Iterator[int]:
        taken = set(pool.taken_slots)
        return (slot for slot in count() if slot not in taken)

    def _move_in(self, named: list[tuple[Node, list[Seat]]]) -> None:
        """Gives seats to jobs, both in name order. A multi-node job's seats are all in one fleet."""
        seats: dict[tuple[Demand, str], dict[Part, list[tuple[Node, Seat]]]] = {}
        for node, taken in named:
            for seat in taken:
                demand = seat.part.demand
                parts = seats.setdefault((demand, node.site.fleet if demand.nodes > 1 else ""), {})
                parts.setdefault(seat.part, []).append((node, seat))
        jobs = {demand: iter(demand.jobs) for demand in self._market.demands}
        for (demand, _), parts in seats.items():
            width = demand.parts[0].width
            for start in range(0, len(parts[demand.parts[0]]), width):
                job = next(jobs[demand])
                ranks = [pair for part in demand.parts for pair in parts[part][start : start + width]]
                if (
                    len({tuple(volumes.alternatives(u, r) for u in job.volumes) for r in range(job.nodes)})
                    == 1
                ):
                    ranks.sort(key=lambda pair: name_order(pair[0].name))
                for rank, (node, seat) in enumerate(ranks):
                    options = volumes.choices(job, rank, node.site, self._market.volumes)
                    chosen = seat.volumes or tuple(names[0] for names in options)
                    blocks = seat.part.fits[node.supply].blocks
                    node.tenants.append(Tenant(job, self._needs[job.name], rank, blocks, chosen))
                    self.ledger.record(job, chosen, node.name, node.supply.lot.shared_zone)

    def _shares(self, node: Node) -> Iterator[tuple[Tenant, Share]]:
        host, offer, blocks = node.site.host, node.site.offer, node.supply.lot.blocks
        shape = host.shape if host else offer.shape if offer else node.supply.lot.shape
        hardware = (shape, host.facts if host else None, blocks)
        cutter = self._cutters.get(hardware) or self._cutters.setdefault(
            hardware, _Cutter(lay_out(*hardware))
        )
        free = frozenset(range(blocks)) - node.site.busy
        for tenant in sorted(node.tenants, key=lambda tenant: (-tenant.blocks, name_order(tenant.job.name))):
            share = cutter.cut(free, tenant.blocks)
            free = free.difference(share.blocks)
            yield tenant, share
