"""Turns reservations into offers, and explains those that give none."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from gpufleet.model.backends import CLOUDS, capabilities
from gpufleet.model.cloud import Machine
from gpufleet.model.nodes import Node
from gpufleet.model.offers import Offer, Reservation
from gpufleet.planning.offers.filter import Shortlist
from gpufleet.scheduler.matching import Mismatch
from gpufleet.text import format_time

WARN_SECONDS = 86400
ASSUMED_SLOTS = 1_000_000
ON_OFFER = ("active", "not-started")  # the states in which a reservation gives an offer

_OUTSIDE = Mismatch("reservation", "are outside the reservation")

ReservationKey = tuple[str, str, str | None, str]  # a reservation's id, region, zone and type


def slots_key(reservation: Reservation) -> ReservationKey:
    """Returns what is equal for two readings of the same slots."""
    return reservation.id, reservation.region, reservation.zone, reservation.instance_type


def holds_slot(reservation: Reservation, machine: Machine) -> bool:
    """Returns whether the machine takes up a slot of the reservation."""
    return (
        machine.reservation == reservation.id
        and machine.state in ("pending", "running", "terminating")
        and (machine.ref.region, machine.instance_type) == (reservation.region, reservation.instance_type)
        and reservation.zone in (None, machine.ref.zone)
    )


def with_freed(reservation: Reservation, freed: Iterable[Machine]) -> Reservation:
    """Returns the reservation with the slots that our leaving machines hold counted as free."""
    ours = sum(holds_slot(reservation, machine) for machine in freed)
    free = max(0, reservation.free)
    returning = max(0, min(ours, reservation.total - free))
    return replace(reservation, free=free + returning, returning=returning)


def with_image(reservation: Reservation, image: str) -> Reservation:
    """Returns the reservation as it is for machines that boot this image, or with "" the default one."""
    if image or not reservation.platform or reservation.state == "unusable":
        return reservation
    detail = f"it is for {reservation.platform}, which no default image is. Set `image` to such an image"
    return replace(reservation, state="unusable", detail=detail)


def after_plan(reservation: Reservation, freed: Iterable[Machine], planned: Iterable[Node]) -> Reservation:
    """Returns the reservation as it is once these machines have left it, and these nodes are bought."""
    wanted = (node.offer.reservation for node in planned if node.offer and node.offer.reservation)
    taken = sum(slots_key(each) == slots_key(reservation) for each in wanted)
    return replace(reservation, free=max(0, with_freed(reservation, freed).free - taken))


def price_of_slot(reservation: Reservation, offers: Iterable[Offer]) -> float | None:
    """Returns the price of the reservation's offer, if that is among these."""
    key = slots_key(reservation)
    return next((o.price for o in offers if o.reservation and slots_key(o.reservation) == key), None)


def slots_to_have(reservation: Reservation) -> int:
    """Returns the slots that are free, or will be at the start. A cloud may count none until then."""
    return (reservation.total or ASSUMED_SLOTS) if reservation.state == "not-started" else reservation.free


def room_in(offers: Iterable[Offer], cluster: bool) -> int:
    """Returns how many new nodes the offers' reservations can take. A cluster's all come from one."""
    slots = [slots_to_have(offer.reservation) for offer in offers if offer.reservation]
    return max(slots, default=0) if cluster else sum(slots)


def first_to_start(offers: Iterable[Offer]) -> Offer | None:
    """Returns the offer whose reservation is the next to start, if any has yet to."""
    later = (offer for offer in offers if offer.unavailable == "not-started")
    return min(
        later, key=lambda offer: (offer.reservation and offer.reservation.starts_at) or 0, default=None
    )


def why_unavailable(reservation: Reservation) -> Literal["not-started", "reservation-full"] | None:
    """Returns why nothing can be launched in a reservation now, or None if something can."""
    if reservation.state == "not-started":
        return "not-started"
    return None if reservation.free > 0 else "reservation-full"


def reserved_offers(shortlist: Shortlist, reservations: Sequence[Reservation]) -> Shortlist:
    """Returns one offer for each reservation that is active or will be, if the catalog prices it."""
    pairs = [(item, _row_for(item, shortlist.offers)) for item in reservations if item.state in ON_OFFER]
    offers = tuple(_reserved_offer(row, reservation) for reservation, row in pairs if row)
    outside = len(shortlist.offers) - len({id(row) for _, row in pairs if row})
    return Shortlist(offers, {**shortlist.rejected, _OUTSIDE: outside})


def clouds_that_may_have(reservation_id: str) -> list[str]:
    """Returns the clouds whose reservations can have this id."""
    prefixes = {name: can.reservation_prefix for name in CLOUDS if (can := capabilities(name)).reservations}
    by_prefix = [
        name for name, start in prefixes.items() if start and reservation_id.lower().startswith(start)
    ]
    return by_prefix or [name for name, start in prefixes.items() if not start]


def assume_reserved(shortlist: Shortlist, ids: Sequence[str]) -> Shortlist:
    """Returns the on-demand offers, each in a reservation that is assumed to have room.

    With no cloud to ask, any on-demand offer might be what a reservation holds.
    """
    firsts = {backend: name for name in reversed(ids) for backend in clouds_that_may_have(name)}

    def step(offer: Offer) -> Offer | Mismatch:
        name = firsts.get(offer.backend)
        if offer.spot or name is None:
            return _OUTSIDE
        slots = ASSUMED_SLOTS
        reservation = Reservation(
            name, offer.backend, offer.region, None, offer.instance_type, "active", slots, slots
        )
        return replace(offer, reservation=reservation)

    return shortlist.through(step)


def unusable_reasons(
    ids: Sequence[str], reservations: Sequence[Reservation], catalog: Sequence[Offer], searched: str
) -> list[str]:
    """Returns why some of the reservations in `ids` give no offer. `searched` says where we looked."""
    known = {reservation.id for reservation in reservations}
    unknown = [
        f"Reservation {name} was not found in {searched}. "
        "Check its id, and that it is shared with this account."
        for name in ids
        if name not in known
    ]
    return unknown + [reason for item in reservations if (reason := _why_unusable(item, catalog))]


def describe_slots(reservation: Reservation) -> str:
    """Returns a sentence that says how many of the reservation's slots are free, or when they will be."""
    slots = f"{reservation.total} {reservation.instance_type} slots"
    if reservation.state == "not-started":
        when = f": it starts at {format_time(reservation.starts_at)}" if reservation.starts_at else ""
        return f"{describe(reservation)} has not started yet{when}."
    if reservation.free <= 0:
        return f"{describe(reservation)} is full: none of its {slots} is free."
    return f"{describe(reservation)} has {reservation.free} of its {slots} free."


def describe_start(reservation: Reservation) -> str:
    """Returns words such as "reservation cr-1 (us-east-1a), which starts at 2027-01-16 08:00 UTC"."""
    when = (
        f"starts at {format_time(reservation.starts_at)}" if reservation.starts_at else "has not started yet"
    )
    return f"reservation {_name_and_place(reservation)}, which {when}"


def expiry_warnings(reservations: Iterable[Reservation], now: float) -> list[str]:
    """Returns warnings about the reservations that end within a day, or have ended."""
    warnings = []
    for reservation in reservations:
        if reservation.state == "expired":
            warnings.append(_expiry_message(reservation))
        elif reservation.state == "active" and (end := reservation.ends_at) and end - now <= WARN_SECONDS:
            warnings.append(
                f"{describe(reservation)} ends within a day, at {format_time(end)}. "
                "Its nodes are then terminated or billed on demand, depending on its kind."
            )
    return warnings


def _why_unusable(reservation: Reservation, catalog: Sequence[Offer]) -> str | None:
    name = describe(reservation)
    if reservation.state == "expired":
        return _expiry_message(reservation)
    if reservation.state == "unusable":
        return f"{name} cannot be used: {reservation.detail.rstrip('.') or 'the cloud gives no reason'}."
    if _row_for(reservation, catalog) is None:
        return (
            f"{name} is for {reservation.instance_type}, which has no on-demand price in the catalog for "
            f"{reservation.region}. Add a row for it to a folder named by gpufleet:catalog."
        )
    return None


def _row_for(reservation: Reservation, catalog: Iterable[Offer]) -> Offer | None:
    """Returns the catalog row that gives the reservation's shape and price, if there is one."""
    rows = [offer for offer in catalog if _matches(reservation, offer)]
    # The reservation proves that its zone has the type, so another zone's row can give the price.
    return min(
        rows,
        key=lambda row: (reservation.zone not in (row.zones or ()), row.reservation_only, row.price),
        default=None,
    )


def _matches(reservation: Reservation, offer: Offer) -> bool:
    gpus = offer.shape.gpus
    return (
        offer.instance_type == reservation.instance_type
        and (offer.backend, offer.region, offer.spot) == (reservation.backend, reservation.region, False)
        and reservation.gpu_count in (None, len(gpus))
        and all((reservation.gpu_name or gpu.name).lower() == gpu.name.lower() for gpu in gpus)
    )


def _reserved_offer(row: Offer, reservation: Reservation) -> Offer:
    return replace(
        row,
        reservation=reservation,
        zones=(reservation.zone or "",),
        unavailable=why_unavailable(reservation),
    )


def _expiry_message(reservation: Reservation) -> str:
    when = f" at {format_time(reservation.ends_at)}" if reservation.ends_at else ""
    return f"{describe(reservation)} expired{when}."


def describe(reservation: Reservation) -> str:
    """Returns the reservation's name and place, to begin a sentence with."""
    return f"Reservation {_name_and_place(reservation)}"


def _name_and_place(reservation: Reservation) -> str:
    zone = reservation.zone or ""
    where = zone if zone.startswith(reservation.region) else f"{reservation.region} {zone}".strip()
    return f"{reservation.id} ({where})"
