"""What reservations let a fleet buy, and what to say about those that don't."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime, timezone

from gpufleet.model.cloud import Machine
from gpufleet.model.offers import Offer, Reservation
from gpufleet.planning.offers.filter import Shortlist
from gpufleet.scheduler.matching import Mismatch

WARN_SECONDS = 86400
ASSUMED_SLOTS = 1_000_000

_OUTSIDE = Mismatch("reservation", "are outside the reservation")


def holds(reservation: Reservation, machine: Machine) -> bool:
    return (
        machine.reservation == reservation.id
        and machine.state in ("pending", "running", "terminating")
        and (machine.ref.region, machine.instance_type) == (reservation.region, reservation.instance_type)
        and reservation.zone in (None, machine.ref.zone)
    )


def with_freed(reservation: Reservation, freed: Iterable[Machine]) -> Reservation:
    ours = sum(holds(reservation, machine) for machine in freed)
    free = max(0, reservation.free)
    returning = max(0, min(ours, reservation.total - free))
    return replace(reservation, free=free + returning, returning=returning)


def reserved(shortlist: Shortlist, reservations: Sequence[Reservation]) -> Shortlist:
    """One offer for each active reservation that the catalog prices, and no other."""
    pairs = [(item, _row_for(item, shortlist.offers)) for item in reservations if item.state == "active"]
    offers = tuple(_inside(row, reservation) for reservation, row in pairs if row)
    outside = len(shortlist.offers) - len({id(row) for _, row in pairs if row})
    return Shortlist(offers, {**shortlist.rejected, _OUTSIDE: outside})


def assumed(shortlist: Shortlist, ids: Sequence[str]) -> Shortlist:
    """With no cloud to ask, any on-demand offer might be what a reservation holds."""

    def step(offer: Offer) -> Offer | Mismatch:
        # Of the clouds' ids, only AWS's start like this, and all of them do.
        name = next(
            (name for name in ids if name.lower().startswith("cr-") == (offer.backend == "aws")), None
        )
        if offer.spot or name is None:
            return _OUTSIDE
        slots = ASSUMED_SLOTS
        made_up = Reservation(
            name, offer.backend, offer.region, None, offer.instance_type, "active", slots, slots
        )
        return replace(offer, reservation=made_up)

    return shortlist.through(step)


def unusable_reasons(
    ids: Sequence[str], reservations: Sequence[Reservation], catalog: Sequence[Offer], searched: str
) -> list[str]:
    """Why reservations give no offer. `searched` says where we looked."""
    known = {reservation.id for reservation in reservations}
    unknown = [
        f"Reservation {name} was not found in {searched}. "
        "Check its id, and that it is shared with this account."
        for name in ids
        if name not in known
    ]
    return unknown + [fault for item in reservations if (fault := _fault(item, catalog))]


def describe_slots(reservation: Reservation) -> str:
    slots = f"{reservation.total} {reservation.instance_type} slots"
    if reservation.free <= 0:
        return f"{_name(reservation)} is full: none of its {slots} is free."
    return f"{_name(reservation)} has {reservation.free} of its {slots} free."


def expiry_warnings(reservations: Iterable[Reservation], now: float) -> list[str]:
    """Warnings about reservations that end within a day, or have ended."""
    warnings = []
    for reservation in reservations:
        if reservation.state == "expired":
            warnings.append(_expired(reservation))
        elif reservation.state == "active" and (end := reservation.ends_at) and end - now <= WARN_SECONDS:
            warnings.append(
                f"{_name(reservation)} ends within a day, at {_time(end)}. "
                "Its nodes are then terminated or billed on demand, depending on its kind."
            )
    return warnings


def _fault(reservation: Reservation, catalog: Sequence[Offer]) -> str | None:
    name = _name(reservation)
    if reservation.state == "not-started":
        when = f": it starts at {_time(reservation.starts_at)}" if reservation.starts_at else ""
        return f"{name} has not started yet{when}."
    if reservation.state == "expired":
        return _expired(reservation)
    if reservation.state == "unusable":
        return f"{name} cannot be used: {reservation.detail.rstrip('.') or 'the cloud gives no reason'}."
    if _row_for(reservation, catalog) is None:
        return (
            f"{name} is for {reservation.instance_type}, which has no on-demand price in the catalog for "
            f"{reservation.region}. Add a row for it to a folder named by gpufleet:catalog."
        )
    return None


def _row_for(reservation: Reservation, catalog: Iterable[Offer]) -> Offer | None:
    rows = [offer for offer in catalog if _is_sold_as(reservation, offer)]
    # The reservation proves that its zone has the type, so another zone's row can give the price.
    return min(
        rows,
        key=lambda row: (reservation.zone not in (row.zones or ()), row.reservation_only, row.price),
        default=None,
    )


def _is_sold_as(reservation: Reservation, offer: Offer) -> bool:
    gpus = offer.shape.gpus
    return (
        offer.instance_type == reservation.instance_type
        and (offer.backend, offer.region, offer.spot) == (reservation.backend, reservation.region, False)
        and reservation.gpu_count in (None, len(gpus))
        and all((reservation.gpu_name or gpu.name).lower() == gpu.name.lower() for gpu in gpus)
    )


def _inside(row: Offer, reservation: Reservation) -> Offer:
    return replace(
        row,
        reservation=reservation,
        zones=(reservation.zone or "",),
        unavailable=None if reservation.free > 0 else "reservation-full",
    )


def _expired(reservation: Reservation) -> str:
    when = f" at {_time(reservation.ends_at)}" if reservation.ends_at else ""
    return f"{_name(reservation)} expired{when}."


def _name(reservation: Reservation) -> str:
    zone = reservation.zone or ""
    place = zone if zone.startswith(reservation.region) else f"{reservation.region} {zone}".strip()
    return f"Reservation {reservation.id} ({place})"


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%d %H:%M UTC")
