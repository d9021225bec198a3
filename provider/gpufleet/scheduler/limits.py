"""What may be bought: each pool's least and most nodes, reservations' slots, and the budget."""

from collections import Counter
from collections.abc import Hashable, Mapping

from gpufleet.model.placement import NodePool
from gpufleet.scheduler.reduction import Market, Supply

Cart = Counter[Supply]  # how many of each offer


def price_of(cart: Mapping[Supply, int]) -> int:
    return sum(supply.price * count for supply, count in cart.items())


class Limits:
    """The limits as they can be met. `least` and `budget` give way where the pools' own cannot both hold."""

    def __init__(self, market: Market) -> None:
        self._offers = market.offers
        # A pool with few reservations to choose from goes first, as others may share them.
        self._pools = sorted(market.pools, key=lambda pool: len(self._offers[pool.fleet]))
        self.least = {pool.fleet: pool.at_least for pool in self._pools}
        self.most = {pool.fleet: pool.at_most for pool in self._pools}
        cheapest = self._pad(Counter(), by_price=True)
        self._by_price = market.budget is not None and price_of(self._pad(Counter(), False)) > market.budget
        floor = self._pad(Counter(), self._by_price)
        for pool in self._pools:
            count = sum(floor[supply] for supply in self._offers[pool.fleet])
            if count < pool.at_least:
                self.least[pool.fleet] = self.most[pool.fleet] = count
        self.budget = (
            None if market.budget is None else max(market.budget, min(map(price_of, (cheapest, floor))))
        )

    def complete(self, cart: Cart) -> Cart | None:
        """The cart with the idle nodes that the pools' minimums add, or None if it breaks a limit."""
        full = self._pad(cart, self._by_price)
        return full if self.allow(full) else None

    def allow(self, cart: Cart) -> bool:
        slots = _slots(cart)
        if any(s.limit is not None and slots[s.reservation] > s.limit for s in cart):
            return False
        for pool in self._pools:
            counts = [count for supply, count in cart.items() if supply.pool is pool and count]
            most = self.most[pool.fleet]
            if sum(counts) < self.least[pool.fleet] or (most is not None and sum(counts) > most):
                return False
            if pool.cluster and len(counts) > 1:
                return False
        return self.budget is None or price_of(cart) <= self.budget

    def _pad(self, cart: Cart, by_price: bool) -> Cart:
        full = Counter(cart)
        for pool in self._pools:
            if self.least[pool.fleet]:
                self._pad_pool(pool, full, by_price)
        return full

    def _pad_pool(self, pool: NodePool, cart: Cart, by_price: bool) -> None:
        chosen = [supply for supply in cart if supply.pool is pool]
        missing = self.least[pool.fleet] - sum(cart[supply] for supply in chosen)
        offers = chosen if pool.cluster and chosen else self._offers[pool.fleet]
        for supply in sorted(offers, key=lambda supply: supply.price) if by_price else offers:
            if missing <= 0:
                return
            room = missing if supply.limit is None else supply.limit - _slots(cart)[supply.reservation]
            if room >= (missing if pool.cluster else 1):
                cart[supply] += min(room, missing)
                missing -= min(room, missing)


def _slots(cart: Cart) -> Counter[Hashable]:
    slots: Counter[Hashable] = Counter()
    for supply, count in cart.items():
        slots[supply.reservation] += count
    return slots
