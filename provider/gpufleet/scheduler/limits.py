"""The limits on what is bought: each pool's least and most nodes, reservations' slots, and the budget."""

from collections import Counter
from collections.abc import Hashable, Mapping

from gpufleet.model.placement import NodePool
from gpufleet.scheduler.reduction import NodeGroup, ReducedProblem

PurchaseCounts = Counter[NodeGroup]  # how many of each offer


def price_of(counts: Mapping[NodeGroup, int]) -> int:
    return sum(group.price * count for group, count in counts.items())


class PurchaseLimits:
    """The limits as they can be met. `least` and `budget` give way where the pools' own cannot both hold."""

    def __init__(self, reduced: ReducedProblem) -> None:
        self._offers = reduced.offer_groups
        # A pool with few reservations to choose from goes first, as others may share them.
        self._pools = sorted(reduced.pools, key=lambda pool: len(self._offers[pool.fleet]))
        self.least = {pool.fleet: pool.at_least for pool in self._pools}
        self.most = {pool.fleet: pool.at_most for pool in self._pools}
        cheapest = self._with_minimums(Counter(), by_price=True)
        self._by_price = (
            reduced.budget is not None and price_of(self._with_minimums(Counter(), False)) > reduced.budget
        )
        floor = self._with_minimums(Counter(), self._by_price)
        for pool in self._pools:
            count = sum(floor[group] for group in self._offers[pool.fleet])
            if count < pool.at_least:
                self.least[pool.fleet] = self.most[pool.fleet] = count
        self.budget = (
            None if reduced.budget is None else max(reduced.budget, min(map(price_of, (cheapest, floor))))
        )

    def complete(self, counts: PurchaseCounts) -> PurchaseCounts | None:
        """Returns the purchases with the idle nodes that the pools' minimums add, or None past a limit."""
        full = self._with_minimums(counts, self._by_price)
        return full if self.allow(full) else None

    def allow(self, counts: PurchaseCounts) -> bool:
        """Returns whether the purchases keep every limit."""
        slots = _slots_used(counts)
        if any(group.limit is not None and slots[group.reservation] > group.limit for group in counts):
            return False
        for pool in self._pools:
            bought = [count for group, count in counts.items() if group.pool is pool and count]
            most = self.most[pool.fleet]
            if sum(bought) < self.least[pool.fleet] or (most is not None and sum(bought) > most):
                return False
            if pool.cluster and len(bought) > 1:
                return False
        return self.budget is None or price_of(counts) <= self.budget

    def _with_minimums(self, counts: PurchaseCounts, by_price: bool) -> PurchaseCounts:
        full = Counter(counts)
        for pool in self._pools:
            if self.least[pool.fleet]:
                self._fill_minimum(pool, full, by_price)
        return full

    def _fill_minimum(self, pool: NodePool, counts: PurchaseCounts, by_price: bool) -> None:
        chosen = [group for group in counts if group.pool is pool]
        missing = self.least[pool.fleet] - sum(counts[group] for group in chosen)
        offers = chosen if pool.cluster and chosen else self._offers[pool.fleet]
        for group in sorted(offers, key=lambda group: group.price) if by_price else offers:
            if missing <= 0:
                return
            room = missing if group.limit is None else group.limit - _slots_used(counts)[group.reservation]
            if room >= (missing if pool.cluster else 1):
                counts[group] += min(room, missing)
                missing -= min(room, missing)


def _slots_used(counts: PurchaseCounts) -> Counter[Hashable]:
    """Returns how many slots the purchases take in each reservation."""
    slots: Counter[Hashable] = Counter()
    for group, count in counts.items():
        slots[group.reservation] += count
    return slots
