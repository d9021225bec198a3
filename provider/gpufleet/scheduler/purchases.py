"""Finds what to order for each new node: its offer, narrowed to its jobs, and the offers to fail over to."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import groupby, islice

from gpufleet.model.offers import Offer
from gpufleet.model.placement import NodePool, Purchase
from gpufleet.scheduler.blocks import has_fixed_disk
from gpufleet.scheduler.named_nodes import NamedNode, PlacedRank
from gpufleet.scheduler.node_classes import OPEN_ZONE, Candidate, NodeClass, volume_obstacle
from gpufleet.scheduler.reduction import ReducedProblem

MAX_FALLBACKS = 200


def purchases_for(reduced: ReducedProblem, nodes: list[NamedNode]) -> tuple[Purchase, ...]:
    """Returns a purchase for each of the nodes that is not a host."""
    spread = _spread_volumes(reduced, nodes)
    purchases = []
    for pool in reduced.pools:
        new = [node for node in nodes if node.node_group.pool is pool]
        finder = _OfferFinder(reduced, pool, spread)
        for together in [new] if pool.cluster and new else [[node] for node in new]:
            offer, fallbacks = finder.offers(together)
            purchases += [Purchase(pool.fleet, node.slot, offer, fallbacks) for node in together]
    return tuple(purchases)


def _spread_volumes(reduced: ReducedProblem, nodes: list[NamedNode]) -> set[str]:
    """Returns the volumes with no zone yet whose users are launched apart.

    Those must all keep to the planned zone.
    """
    launches: dict[str, set[Hashable]] = defaultdict(set)
    for node in nodes:
        pool = node.node_group.pool
        for name in (name for placed in node.placed_ranks for name in placed.volumes):
            launches[name].add(pool.fleet if pool and pool.cluster else node)
    return {name for name in launches if reduced.volumes[name].zone is None and len(launches[name]) > 1}


class _OfferFinder:
    """Finds the offers of one pool that hold a node's ranks. Nodes with the same load share the result."""

    def __init__(self, reduced: ReducedProblem, pool: NodePool, spread: set[str]) -> None:
        self._volumes = reduced.volumes
        self._pool = pool
        self._spread = spread
        self._node_classes = [
            node_class
            for node_class in reduced.node_classes
            if node_class.pool is pool and node_class.sample.offer and not node_class.sample.offer.unavailable
        ]
        self._cache: dict[Hashable, tuple[Offer, tuple[Offer, ...]]] = {}
        self._narrowed: dict[Hashable, Offer] = {}

    def offers(self, nodes: list[NamedNode]) -> tuple[Offer, tuple[Offer, ...]]:
        """Returns the planned offer and the fallbacks of nodes that must share an offer."""
        loads = (
            Counter(
                (placed.job_class, placed.rank if placed.job.volumes else 0, placed.volumes)
                for placed in n.placed_ranks
            )
            for n in nodes
        )
        key = (nodes[0].node_group, *(frozenset(load.items()) for load in loads))
        if key not in self._cache:
            self._cache[key] = self._find(nodes)
        return self._cache[key]

    def _find(self, nodes: list[NamedNode]) -> tuple[Offer, tuple[Offer, ...]]:
        placed_ranks = [placed for node in nodes for placed in node.placed_ranks]
        disk_gb = max((placed.job.requirements.disk_gb.min or 0 for placed in placed_ranks), default=0)
        disk_gb = min(disk_gb, self._pool.max_disk_gb or disk_gb)
        node_classes = [
            node_class for node_class in self._node_classes if self._has_slots(node_class, len(nodes))
        ]
        for node in nodes:
            node_classes = [node_class for node_class in node_classes if self._holds(node_class, node)]
        position = nodes[0].candidate.position[0]
        planned = [
            candidate
            for node_class in node_classes
            if node_class.kind == nodes[0].node_group.node_class.kind
            and all(self._reaches(node_class, placed) for placed in placed_ranks)
            for candidate in node_class.candidates
            if candidate.position[0] == position
        ]
        planned.sort(key=lambda candidate: candidate.position)
        merged = heapq.merge(*(c.candidates for c in node_classes), key=lambda candidate: candidate.position)
        others = (candidate for candidate in merged if candidate not in planned)
        fallbacks = islice(self._by_offer(others, disk_gb), MAX_FALLBACKS)
        return next(self._by_offer(iter(planned), disk_gb)), tuple(fallbacks)

    def _has_slots(self, node_class: NodeClass, nodes: int) -> bool:
        slots = node_class.sample.offer.reservation if node_class.sample.offer else None
        return slots is None or slots.free >= nodes

    def _holds(self, node_class: NodeClass, node: NamedNode) -> bool:
        """Returns whether a node of this class could take all the ranks of `node`."""
        fits = []
        for placed in node.placed_ranks:
            job_class = placed.job_class
            fit = job_class.fits[placed.rank if job_class.tied else 0].get(node_class)
            if fit is None:
                return False
            # Another of its alternatives would do for a job that shares none of them.
            if job_class.tied and not self._reaches(node_class, placed):
                return False
            if (
                self._spread.intersection(placed.volumes)
                and node_class.shared_zone != node.node_group.shared_zone
            ):
                return False
            fits.append(fit)
        return node_class.sample.room.times(*fits) > 0

    def _reaches(self, node_class: NodeClass, placed: PlacedRank) -> bool:
        """Returns whether the volumes chosen for the rank attach to this class."""
        return not any(volume_obstacle(self._volumes[name], node_class.sample) for name in placed.volumes)

    def _by_offer(self, candidates: Iterator[Candidate], disk_gb: int) -> Iterator[Offer]:
        """Yields each offer once, narrowed to its candidates' zones and with a disk of at least `disk_gb`."""
        for position, same_offer in groupby(candidates, key=lambda candidate: candidate.position[0]):
            alike = list(same_offer)
            zones = tuple(candidate.zone or "" for candidate in alike)
            key = (position, zones, disk_gb)
            if key not in self._narrowed and (offer := alike[0].offer):
                if disk_gb > (offer.shape.disk_gb or 0) and not has_fixed_disk(offer):
                    offer = replace(offer, shape=replace(offer.shape, disk_gb=disk_gb))
                self._narrowed[key] = offer if OPEN_ZONE in zones else replace(offer, zones=zones)
            yield self._narrowed[key]
