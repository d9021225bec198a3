"""Prices an offer by its zone and by its backend's `prices`, and caps what spot may come to cost."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import Account
from gpufleet.model.offers import Offer, PriceRule

_DECIMALS = 5  # of a cap, since Azure takes no more


def priced(offer: Offer, account: Account, reservation: str | None = None) -> Offer:
    """Returns the offer at the price of the first rule that matches it, or else at its list price.

    `reservation` is that of a machine, whose offer may name none.
    """
    listed = price = offer.listed
    reservation = offer.reservation.id if offer.reservation else reservation
    for rule in account.prices:
        if _matches(rule, offer, reservation):
            price = round(listed * (1 - rule.discount), 6) if rule.price is None else rule.price
            break
    if price == offer.price:
        return offer
    return offer.changed(price=price, list_price=None if price == listed else listed)


def by_zone(offer: Offer, prices: Mapping[str, float]) -> list[Offer]:
    """Returns a spot offer once for each list price that its zones have, or as it is if none has one.

    A zone with no price counts as the dearest, since the catalog's price is the cheapest zone's.
    """
    known = [prices[zone] for zone in offer.zones or () if zone in prices]
    if not (offer.spot and known):
        return [offer]
    zones: dict[float, list[str]] = {}
    for zone in offer.zones or ():
        zones.setdefault(prices.get(zone, max(known)), []).append(zone)
    return [replace(offer, price=price, list_price=None, zones=tuple(zones[price])) for price in zones]


def takes_cap(offer: Offer) -> bool:
    """Returns whether the cloud can cap the offer's machines, and a cap would limit what they cost."""
    return offer.spot and capabilities(offer.backend).spot_caps and offer.price > 0 and offer.listed > 0


def capped(offer: Offer, limit: float) -> Offer:
    """Returns the offer with a cap at which it costs at most `limit`, if it can have one. None is raised."""
    if not takes_cap(offer) or limit == math.inf:
        return offer
    steps = math.floor(round(limit * offer.listed / offer.price * 10**_DECIMALS, 3))
    return replace(offer, cap=min(max(steps / 10**_DECIMALS, offer.listed), offer.cap or math.inf))


def highest_price(offer: Offer, max_price: float | None) -> float:
    """Returns the most that a new machine may come to cost, as far as that is known."""
    most = capped(offer, max_price or math.inf).ceiling if takes_cap(offer) else math.inf
    return offer.price if most == math.inf else round(most, 6)


def rule_warnings(account: Account, catalog: Iterable[Offer]) -> Iterator[str]:
    """Yields a warning for each rule that prices nothing in the catalog, or unlike machines alike."""
    if "prices" in account.unknown_keys:
        yield f"backends.{account.backend}.prices: some values are not known yet, so the prices may be off."
        return
    if not account.prices:
        return
    offers = (offer for offer in catalog if offer.backend == account.backend)
    rows = {(o.instance_type, len(o.shape.gpus), o.region, o.spot): o for o in offers}.values()
    for index, rule in enumerate(account.prices):
        key, winners = f"backends.{account.backend}.prices[{index}]", _winners(account, rule, rows)
        if not winners:
            yield (
                f"{key}: matches nothing that the catalog has in the backend's regions. "
                "Check its conditions against `gpufleet offers`."
            )
        elif index not in winners:
            earlier = " or ".join(f"prices[{winner}]" for winner in sorted(winners))
            yield f"{key}: never counts, since {earlier} matches first. Move it up, or remove it."
        elif rule.price and not rule.reservations and (name := _type_of_several_sizes(rule, rows)):
            yield (
                f"{key}: gives {name} one `price`, however many GPUs it comes with. "
                "Write a `discount`, or the budget may count too little."
            )


def _type_of_several_sizes(rule: PriceRule, rows: Collection[Offer]) -> str | None:
    """Returns an instance type that the rule matches with more than one number of GPUs, if there is one."""
    sizes = {(row.instance_type, len(row.shape.gpus)) for row in rows if _matches(rule, row, None)}
    return min(
        (name for name, count in Counter(name for name, _ in sizes).items() if count > 1), default=None
    )


def _winners(account: Account, rule: PriceRule, rows: Collection[Offer]) -> set[int]:
    """Returns the positions of the rules that come first for the rows which `rule` matches."""
    return {
        next(index for index, each in enumerate(account.prices) if _matches(each, row, reservation))
        for reservation in rule.reservations or (None,)
        for row in rows
        if _matches(rule, row, reservation)
    }


def _matches(rule: PriceRule, offer: Offer, reservation: str | None) -> bool:
    return (
        rule.spot in (None, offer.spot)
        and _is_among(offer.instance_type, rule.instance_types)
        and _is_among(offer.region, rule.regions)
        and _is_among(reservation, rule.reservations)
    )


def _is_among(name: str | None, names: tuple[str, ...] | None) -> bool:
    return names is None or (name is not None and name.lower() in map(str.lower, names))
