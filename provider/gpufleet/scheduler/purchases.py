"""What to order for each new node: its offer, narrowed to its jobs, and the offers to fail over to."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import groupby, islice

from gpufleet.model.offers import Offer
from gpufleet.model.placement import NodePool, Purchase
from gpufleet.scheduler.blocks import is_tpu
from gpufleet.scheduler.named_nodes import Node, Tenant
from gpufleet.scheduler.node_classes import OPEN_ZONE, Lot, Site, volume_obstacle
from gpufleet.scheduler.reduction import Market

MOST_FALLBACKS = 200


def purchases_for(market: Market, nodes: list[Node]) -> tuple[Purchase, ...]:
    spread = _spread_volumes(market, nodes)
    purchases = []
    for pool in market.pools:
        new = [node for node in nodes if node.supply.pool is pool]
        shopper = _Shopper(market, pool, spread)
        for together in [new] if pool.cluster and new else [[node] for node in new]:
            offer, fallbacks = shopper.offers(together)
            purchases += [Purchase(pool.fleet, node.slot, offer, fallbacks) for node in together]
    return tuple(purchases)


def _spread_volumes(market: Market, nodes: list[Node]) -> set[str]:
    """Volumes with no zone yet whose users are launched apart. Those must all keep to the planned zone."""
    launches: dict[str, set[Hashable]] = defaultdict(set)
    for node in nodes:
        pool = node.supply.pool
        for name in (name for tenant in node.tenants for name in tenant.volumes):
            launches[name].add(pool.fleet if pool and pool.cluster else node)
    return {name for name in launches if market.volumes[name].zone is None and len(launches[name]) > 1}


class _Shopper:
    def __init__(self, market: Market, pool: NodePool, spread: set[str]) -> None:
        self._volumes = market.volumes
        self._pool = pool
        self._spread = spread
        self._lots = [
            lot
            for lot in market.lots
            if lot.pool is pool and lot.sample.offer and not lot.sample.offer.unavailable
        ]
        self._lists: dict[Hashable, tuple[Offer, tuple[Offer, ...]]] = {}
        self._narrowed: dict[Hashable, Offer] = {}

    def offers(self, nodes: list[Node]) -> tuple[Offer, tuple[Offer, ...]]:
        """For nodes that must share an offer."""
        loads = (
            Counter((t.need, t.rank if t.job.volumes else 0, t.volumes) for t in n.tenants) for n in nodes
        )
        key = (nodes[0].supply, *(frozenset(load.items()) for load in loads))
        if key not in self._lists:
            self._lists[key] = self._find(nodes)
        return self._lists[key]

    def _find(self, nodes: list[Node]) -> tuple[Offer, tuple[Offer, ...]]:
        tenants = [tenant for node in nodes for tenant in node.tenants]
        disk_gb = max((tenant.job.requirements.disk_gb.min or 0 for tenant in tenants), default=0)
        disk_gb = min(disk_gb, self._pool.max_disk_gb or disk_gb)
        lots = [lot for lot in self._lots if self._has_slots(lot, len(nodes))]
        for node in nodes:
            lots = [lot for lot in lots if self._holds(lot, node)]
        position = nodes[0].site.order[0]
        planned = [
            site
            for lot in lots
            if lot.hardware == nodes[0].supply.lot.hardware and all(self._reaches(lot, t) for t in tenants)
            for site in lot.sites
            if site.order[0] == position
        ]
        planned.sort(key=lambda site: site.order)
        others = (
            site
            for site in heapq.merge(*(lot.sites for lot in lots), key=lambda site: site.order)
            if site not in planned
        )
        fallbacks = islice(self._by_offer(others, disk_gb), MOST_FALLBACKS)
        return next(self._by_offer(iter(planned), disk_gb)), tuple(fallbacks)

    def _has_slots(self, lot: Lot, nodes: int) -> bool:
        slots = lot.sample.offer.reservation if lot.sample.offer else None
        return slots is None or slots.free >= nodes

    def _holds(self, lot: Lot, node: Node) -> bool:
        blocks = 0
        for tenant in node.tenants:
            need = tenant.need
            fit = need.fits[tenant.rank if need.tied else 0].get(lot)
            if fit is None:
                return False
            # Another of its alternatives would do for a job that shares none of them.
            if need.tied and not self._reaches(lot, tenant):
                return False
            if self._spread.intersection(tenant.volumes) and lot.shared_zone != node.supply.lot.shared_zone:
                return False
            blocks += fit.blocks
        return blocks <= lot.blocks

    def _reaches(self, lot: Lot, tenant: Tenant) -> bool:
        return not any(volume_obstacle(self._volumes[name], lot.sample) for name in tenant.volumes)

    def _by_offer(self, sites: Iterator[Site], disk_gb: int) -> Iterator[Offer]:
        for position, group in groupby(sites, key=lambda site: site.order[0]):
            alike = list(group)
            zones = tuple(site.zone or "" for site in alike)
            key = (position, zones, disk_gb)
            if key not in self._narrowed and (offer := alike[0].offer):
                if disk_gb > (offer.shape.disk_gb or 0) and not is_tpu(offer.shape):
                    offer = replace(offer, shape=replace(offer.shape, disk_gb=disk_gb))
                self._narrowed[key] = offer if OPEN_ZONE in zones else replace(offer, zones=zones)
            yield self._narrowed[key]
