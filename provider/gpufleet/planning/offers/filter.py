"""Narrows catalog rows to the offers that a fleet may buy, and puts them in buying order.

Every rejection is counted, to explain why too little is left. The buying order (`in_buying_order`) is:

1. Available offers come before those that are over quota, or in a reservation that is full or yet to start.
2. Reservations come in the order in which the fleet lists them.
3. Offers that their cloud says are sold out come after the others. Stock that is not told counts as there.
4. Cheaper offers come first. At one price, a lower list price comes first, and on-demand before spot.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import Account, Machine
from gpufleet.model.desired import CloudFleet
from gpufleet.model.hardware import Shape
from gpufleet.model.offers import Offer
from gpufleet.model.requirements import Filters
from gpufleet.model.workloads import blocks_on
from gpufleet.planning.offers.images import default_image
from gpufleet.planning.offers.prices import priced
from gpufleet.scheduler.blocks import divisible
from gpufleet.scheduler.gpu_names import near_name_hint
from gpufleet.scheduler.matching import (
    Mismatch,
    allowed_zones,
    describe_tally,
    filters_mismatch,
    shape_mismatch,
)
from gpufleet.text import dollars

DEFAULT_DISK_GB = 100
MUCH_CHEAPER = 0.5  # the part of a price at which a variant of a named GPU is worth a warning

# Returns the offer, perhaps changed, or the reason to drop it.
Step = Callable[[Offer], Offer | Mismatch]

_UNAVAILABLE = {
    "no-quota": Mismatch("quota", "are over the account's quota"),
    "reservation-full": Mismatch("reservation-full", "are in a full reservation"),
    "not-started": Mismatch("not-started", "are in a reservation that has not started"),
}
_OTHER_ZONE = Mismatch("zone", "are in another availability zone")
_NO_SUBNET = Mismatch("subnet", "are in a region where the backend's `network` has no subnet")
_RESERVATION_ONLY = Mismatch("reservation", "are sold only in a reservation")


@dataclass(frozen=True)
class OfferSearch:
    """The result of searching for one fleet's offers."""

    offers: tuple[Offer, ...]  # in buying order
    explanation: str  # never empty; show it when the offers are not enough
    warnings: tuple[str, ...] = ()
    near: tuple[Offer, ...] = ()  # as in `near_offers`


# Returns the offers for a fleet, given the machines whose reservation slots are about to be free.
SearchOffers = Callable[[CloudFleet, Sequence[Machine]], OfferSearch]


@dataclass(frozen=True)
class Shortlist:
    """The offers that are left, and how many were rejected for each reason."""

    offers: tuple[Offer, ...]
    rejected: Mapping[Mismatch, int] = field(default_factory=dict)

    def through(self, *steps: Step) -> "Shortlist":
        """Returns the offers that pass every step. A rejected one counts under its first mismatch."""
        kept, reasons = [], []
        for offer in self.offers:
            for step in steps:
                result = step(offer)
                if isinstance(result, Mismatch):
                    reasons.append(result)
                    break
                offer = result
            else:
                kept.append(offer)
        return Shortlist(tuple(kept), Counter(self.rejected) + Counter(reasons))

    def tally(self) -> str:
        """Returns a sentence that counts the offers, and the rejected or unavailable ones by reason."""
        counts = Counter(self.rejected)
        counts.update(_UNAVAILABLE[offer.unavailable] for offer in self.offers if offer.unavailable)
        return describe_tally(len(self.offers) + sum(self.rejected.values()), "offers", counts)


def in_accounts(offers: Iterable[Offer], accounts: Mapping[str, Account]) -> Shortlist:
    """Returns the offers in the accounts' backends and regions.

    Rows outside those were never candidates, so they are not counted as rejected.
    """
    regions = {name: account.regions for name, account in accounts.items()}
    return Shortlist(
        tuple(
            offer
            for offer in offers
            if (allowed := regions.get(offer.backend, ())) is None or offer.region in allowed
        )
    )


def capability_step(fleet: CloudFleet) -> Step:
    """Returns the step that rejects the offers of a cloud which can't do what the fleet asks."""
    filters = fleet.filters

    @cache
    def lack(backend: str, spot: bool) -> Mismatch | None:
        if filters.backends is not None and backend not in filters.backends:
            return None  # a later step has the plainer reason
        can = capabilities(backend)
        lacks = {
            "clusters": fleet.cluster and not can.clusters,
            "reservations": filters.reservations and not can.reservations,
            "availability zones": filters.zones and not can.zones,
            "tags": fleet.tags and not can.tags,
            "machines for `shim: false`": can.containers and not fleet.shim,
            "spot machines": (spot or filters.spot_policy == "spot") and not can.spot,
        }
        thing = next((thing for thing, is_lacking in lacks.items() if is_lacking), None)
        return _lacking(backend, thing) if thing else None

    return lambda offer: lack(offer.backend, offer.spot) or offer


def catalog_steps(fleet: CloudFleet, accounts: Mapping[str, Account]) -> tuple[Step, ...]:
    """Returns the steps that check an offer against its fleet with no cloud. Reservations come first.

    Spot is not yet held to `max_price`, since its cloud may know a lower price than the catalog.
    """
    any_price = replace(fleet.filters, max_price=None)
    return (
        _reject_reservation_only,
        _resources_step(fleet),
        lambda offer: priced(offer, accounts[offer.backend]),
        lambda offer: _filter_mismatch(any_price if offer.spot else fleet.filters, offer) or offer,
        lambda offer: _reject_other_regions(fleet.filters, offer),
        lambda offer: _reject_without_subnet(accounts[offer.backend], offer),
        lambda offer: _reject_without_image(accounts[offer.backend], fleet, offer),
        _disk_step(fleet),
    )


def near_offers(
    offers: Iterable[Offer], fleet: CloudFleet, accounts: Mapping[str, Account]
) -> tuple[Offer, ...]:
    """Returns the offers that the catalog would give the fleet if it named the variants of its GPUs too."""
    if not (names := fleet.requirements.gpu_names):
        return ()
    near = tuple(o for o in offers if o.shape.gpus and near_name_hint(o.shape.gpus[0].name, names))
    any_name = replace(fleet, requirements=replace(fleet.requirements, gpu_names=None))
    later = zone_step(fleet.filters), spot_price_step(fleet.filters, accounts)
    return in_buying_order(
        Shortlist(near).through(*catalog_steps(any_name, accounts), *later).offers, fleet.filters
    )


def cheaper_variant(found: OfferSearch, names: tuple[str, ...] | None) -> str | None:
    """Returns a warning if a variant of the named GPUs comes in a machine far cheaper than any found."""
    if not (names and found.offers and found.near):
        return None
    near = min(found.near, key=lambda offer: offer.price)
    if near.price > min(offer.price for offer in found.offers) * MUCH_CHEAPER:
        return None
    return f"{near_name_hint(near.shape.gpus[0].name, names)}. The cheapest is {describe_offer(near)}."


def zone_step(filters: Filters) -> Step:
    """Returns the step that narrows an offer's zones to the fleet's. It runs after the cloud's answer."""

    def step(offer: Offer) -> Offer | Mismatch:
        if offer.zones == ():
            return Mismatch("zone", "are sold in no zone that the network reaches")
        if filters.zones is None:
            return offer
        zones = allowed_zones(offer.zones, _zones_of_region(filters.zones, offer))
        return replace(offer, zones=zones) if zones else _OTHER_ZONE

    return step


def spot_price_step(filters: Filters, accounts: Mapping[str, Account]) -> Step:
    """Returns the step that prices spot and holds it to `max_price`. It runs after the cloud's answer."""

    def step(offer: Offer) -> Offer | Mismatch:
        if not offer.spot:
            return offer
        offer = priced(offer, accounts[offer.backend])
        return _filter_mismatch(filters, offer) or offer

    return step


def first_offers(offers: Sequence[Offer], count: int) -> tuple[Offer, ...]:
    """Returns the first `count` offers, where all the zones of one count once, whatever their prices."""
    numbers: dict[object, int] = {}
    return tuple(offer for offer in offers if numbers.setdefault(offer.in_any_zone, len(numbers)) < count)


def in_buying_order(offers: Iterable[Offer], filters: Filters) -> tuple[Offer, ...]:
    """Returns the offers in the order in which they are preferred."""
    position = {name: index for index, name in reversed(list(enumerate(filters.reservations or ())))}

    def sort_key(offer: Offer) -> tuple[object, ...]:
        reserved = position.get(offer.reservation.id, 0) if offer.reservation else 0
        # What follows `spot` only makes the order independent of the catalog's.
        return (
            bool(offer.unavailable), reserved, offer.sold_out, offer.price, offer.listed, offer.spot,
            offer.backend, offer.region, offer.instance_type,
            offer.shape.gpus[0].name if offer.shape.gpus else "", len(offer.shape.gpus), offer.zones or (),
        )  # fmt: skip

    return tuple(sorted(offers, key=sort_key))


def spec_mismatch(fleet: CloudFleet, offer: Offer, machine: Machine) -> str | None:
    """Returns why a node, bought as `offer`, no longer meets its fleet's spec, or None if it still does.

    The spec is the fleet's resources, blocks and filters, and a cluster's need for a placement group. Today's
    prices play no part, and so that no edit of `prices` does, the node counts at the lowest that it has had.
    """
    offer = offer.changed(price=min([offer.price, *(earlier.price for earlier in offer.earlier_prices)]))
    shape = offer.shape
    # An image can force a larger disk than was ordered, and a new node would get the same.
    if machine.disk_gb and (shape.disk_gb is None or shape.disk_gb not in fleet.requirements.disk_gb):
        shape = replace(shape, disk_gb=machine.disk_gb)
    mismatch = _shape_mismatch(fleet, shape, offer.backend) or _filter_mismatch(fleet.filters, offer, machine)
    if mismatch is None:
        ungrouped = fleet.cluster and machine.group is None and takes_group(offer)
        return "it is in no placement group, and cannot join one" if ungrouped else None
    reason = f"it {mismatch.describe(1).removeprefix('1 ')}"
    return f"{reason} ({mismatch.hint})" if mismatch.hint else reason


def takes_group(offer: Offer) -> bool:
    """Returns whether a cluster of this offer goes in a placement group of ours."""
    return offer.clusterable and not (offer.reservation and offer.reservation.own_placement)


def describe_offer(offer: Offer, zone: str = "") -> str:
    """Returns a description such as "aws us-east-1a p5.48xlarge (H100:8, spot, $21.50/h)"."""
    gpus = offer.shape.gpus
    details = (
        f"{gpus[0].name}:{len(gpus)}" if gpus else "",
        "spot" if offer.spot else "",
        f"reservation {offer.reservation.id}" if offer.reservation else "",
        dollars(offer.price),
    )
    where = zone if zone.startswith(offer.region) else f"{offer.region} zone {zone}" if zone else offer.region
    return f"{offer.backend} {where} {offer.instance_type} ({', '.join(filter(None, details))})"


def _lacking(backend: str, thing: str) -> Mismatch:
    return Mismatch("backend", f"are on a cloud that has no {thing}", found=backend)


def _reject_reservation_only(offer: Offer) -> Offer | Mismatch:
    return _RESERVATION_ONLY if offer.reservation_only and not offer.reservation else offer


def _shape_mismatch(fleet: CloudFleet, shape: Shape, backend: str) -> Mismatch | None:
    mismatch = shape_mismatch(fleet.requirements, shape)
    if mismatch or divisible(shape, blocks_on(backend, fleet.blocks)):
        return mismatch
    return Mismatch("blocks", f"cannot be split into {fleet.blocks} equal blocks")


def _resources_step(fleet: CloudFleet) -> Step:
    """Returns the step that rejects shapes which don't suit the fleet's resources or blocks."""
    # A catalog's rows share a few hundred shapes, and hashing one costs as much as checking it.
    verdicts: dict[tuple[int, str], tuple[Shape, Mismatch | None]] = {}

    def step(offer: Offer) -> Offer | Mismatch:
        if (key := (id(offer.shape), offer.backend)) not in verdicts:
            verdicts[key] = offer.shape, _shape_mismatch(fleet, offer.shape, offer.backend)
        return verdicts[key][1] or offer

    return step


def _filter_mismatch(filters: Filters, offer: Offer, machine: Machine | None = None) -> Mismatch | None:
    """Returns the filter that excludes the offer, or the machine that was bought as it, if any does."""
    # The offer of a machine that no stored order accounts for is a catalog row, and names no reservation.
    reservation = offer.reservation.id if offer.reservation else machine.reservation if machine else None
    return filters_mismatch(
        filters,
        backend=offer.backend,
        region=offer.region,
        zones=(machine.ref.zone,) if machine else offer.zones,
        instance_type=offer.instance_type,
        spot=offer.spot,
        price=offer.price,
        reservation=reservation,
    )


def _zones_of_region(zones: tuple[str, ...], offer: Offer) -> tuple[str, ...]:
    """Returns those of `zones` that may be in the offer's region.

    A zone's name starts with its region's, unless its cloud numbers each region's zones.
    """
    if offer.zones is not None:
        return zones
    numbered = capabilities(offer.backend).numbered_zones
    return tuple(zone for zone in zones if zone.startswith(offer.region) or (numbered and zone.isdecimal()))


def _reject_other_regions(filters: Filters, offer: Offer) -> Offer | Mismatch:
    """Rejects an offer whose region has none of the fleet's zones."""
    return offer if filters.zones is None or _zones_of_region(filters.zones, offer) else _OTHER_ZONE


def _reject_without_subnet(account: Account, offer: Offer) -> Offer | Mismatch:
    # A managed network has no ids until it is made, and then has a subnet in every region.
    if account.networks is None or account.managed_network:
        return offer
    network = account.networks.get(offer.region)
    return offer if network and network.subnets else _NO_SUBNET


def _reject_without_image(account: Account, fleet: CloudFleet, offer: Offer) -> Offer | Mismatch:
    """Rejects an offer whose GPUs no default image can drive, unless the user names a usable image."""
    named = account.image(offer.region, fleet.images)
    if named and capabilities(offer.backend).containers:
        return _lacking(offer.backend, "machine images")
    found = named or default_image(offer)
    return found if isinstance(found, Mismatch) else offer


def _disk_step(fleet: CloudFleet) -> Step:
    """Returns the step that gives the fleet's disk size to an offer whose disk is not fixed."""
    wanted = fleet.requirements.disk_gb
    size = wanted.min or min(DEFAULT_DISK_GB, wanted.max or DEFAULT_DISK_GB)
    sized: dict[int, tuple[Shape, Shape]] = {}

    def step(offer: Offer) -> Offer:
        if offer.shape.disk_gb is not None or capabilities(offer.backend).fixed_disks:
            return offer
        if id(offer.shape) not in sized:
            sized[id(offer.shape)] = offer.shape, replace(offer.shape, disk_gb=size)
        return offer.changed(shape=sized[id(offer.shape)][1])

    return step
