"""Asks the clouds about the fleets' reservations, for what a plan says of them whether or not it buys."""

from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress

from gpufleet.clouds.catalog.search import find_reservations
from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.protocol import Cloud
from gpufleet.errors import GpufleetError
from gpufleet.model.capacity import CapacityPlan, ReservationUse
from gpufleet.model.desired import DesiredState
from gpufleet.planning.capacity.termination import freed_machines
from gpufleet.planning.offers.filter import SearchOffers
from gpufleet.planning.offers.reservations import after_plan, expiry_warnings, price_of_slot, slots_key


def read_reservations(
    desired: DesiredState,
    plan: CapacityPlan,
    known: Iterable[ReservationUse],
    clouds: Mapping[str, Cloud],
    search: SearchOffers,
    now: float,
) -> tuple[tuple[ReservationUse, ...], list[str]]:
    """Returns the active reservations as the plan leaves them, and warnings of those that end.

    Nothing that fails here stops a plan. Only empty slots need a price, and the catalog if `known` has none.
    """
    uses: dict[Hashable, ReservationUse] = {}
    prices = {slots_key(use.reservation): use.price for use in known}
    warnings, freed = [], freed_machines(plan.leaving)
    for fleet in (fleet for fleet in desired.cloud_fleets if fleet.filters.reservations):
        try:
            found = find_reservations(fleet, desired.accounts, clouds)
        except CloudError as error:
            warnings.append(f"Fleet {fleet.name}: could not check when its reservation ends: {error}")
            continue
        warnings += expiry_warnings(found, now)
        for left in (after_plan(each, freed, plan.planned) for each in found if each.state == "active"):
            use = uses.setdefault(slots_key(left), ReservationUse(left, prices.get(slots_key(left))))
            if left.free and use.price is None:
                with suppress(GpufleetError):
                    uses[slots_key(left)] = ReservationUse(
                        left, price_of_slot(left, search(fleet, freed).offers)
                    )
    return tuple(uses.values()), warnings
