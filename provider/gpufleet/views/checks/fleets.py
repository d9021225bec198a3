"""Judges what each cloud fleet could buy, from the answers of all of its clouds together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpufleet.model.checks import Check, Unanswered
from gpufleet.model.desired import CloudFleet
from gpufleet.model.offers import Reservation
from gpufleet.planning.offers.filter import describe_offer
from gpufleet.planning.offers.reservations import describe_slots
from gpufleet.text import format_names, format_time
from gpufleet.views.checks.samples import Sample


@dataclass(frozen=True)
class Supply:
    """What one cloud has for one fleet."""

    samples: Sequence[Sample]
    explanation: str  # of the search for offers
    reservations: Sequence[Reservation] = ()


Supplies = Mapping[str, Supply | Unanswered]  # by backend


def fleet_scope(fleet: CloudFleet) -> str:
    return f"fleets.{fleet.name}"


def silence(supplies: Supplies) -> Unanswered | None:
    """Returns why not all of the fleet's clouds have answered, or None if they have."""
    silent = {name: each for name, each in supplies.items() if isinstance(each, Unanswered)}
    reason = "; ".join(
        f"{name}: {'not checked, since the search for offers failed' if why.is_fault else why.reason}"
        for name, why in silent.items()
    )
    return Unanswered(reason, next(iter(silent.values())).fix) if silent else None


def samples_by_price(supplies: Supplies) -> list[Sequence[Sample]]:
    """Returns the samples of each cloud that has any, starting with the cloud that would be tried first."""
    found = (each.samples for each in supplies.values() if isinstance(each, Supply) and each.samples)

    def order(samples: Sequence[Sample]) -> tuple[bool, bool, float]:
        first = samples[0].offers[0]
        return bool(first.unavailable), first.sold_out, first.price

    return sorted(found, key=order)


def offers_check(fleet: CloudFleet, supplies: Supplies) -> Check:
    """Returns whether any offer suits the fleet, whatever the quotas."""
    scope = fleet_scope(fleet)
    if by_cloud := samples_by_price(supplies):
        firsts = dict.fromkeys(describe_offer(sample.offers[0]) for sample in by_cloud[0])
        return Check("offers", "", "passed", f"it would first try {format_names(firsts, 3)}", scope=scope)
    if why := silence(supplies):
        return Check("offers", "", "unknown", why.reason, why.fix, scope)
    reasons = [f"{name}: {each.explanation}" for name, each in supplies.items() if isinstance(each, Supply)]
    detail = f"nothing can be bought: {'; '.join(reasons) or 'none of its clouds is in gpufleet:backends'}"
    fix = "Widen its `resources`, `regions` or `max_price`. `gpufleet offers` lists what is sold."
    return Check("offers", "", "failed", detail, fix, scope)


def reservation_checks(fleet: CloudFleet, supplies: Supplies) -> Iterator[Check]:
    """Yields whether each reservation that the fleet names exists, and can or will be of use."""
    scope = fleet_scope(fleet)
    found = [item for each in supplies.values() if isinstance(each, Supply) for item in each.reservations]
    for name in dict.fromkeys(fleet.filters.reservations or ()):
        parts = [item for item in found if item.id == name]
        yield from (_reservation_check(item, scope) for item in parts)
        if not parts and (why := silence(supplies)):
            yield Check("reservation", name, "unknown", why.reason, why.fix, scope)
        elif not parts:
            fix = "Check its id, that its region is among `regions`, and that it is shared with this account."
            yield Check("reservation", name, "failed", "it was not found", fix, scope)


def _reservation_check(item: Reservation, scope: str) -> Check:
    if item.state == "active":
        return Check("reservation", "", "passed", describe_slots(item), scope=scope)
    if item.state == "not-started":
        when = f"at {format_time(item.starts_at)}" if item.starts_at else "later"
        return Check("reservation", item.id, "passed", f"it starts {when}, and the fleet waits", scope=scope)
    detail = "it has ended" if item.state == "expired" else f"it cannot be used: {item.detail}"
    return Check(
        "reservation", item.id, "failed", detail, "Name another, or take it out of the fleet.", scope
    )
