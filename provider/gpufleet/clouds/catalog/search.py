"""Finds a fleet's offers in the catalog, and asks the clouds about reservations, zones, quota and spot."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gpufleet.clouds.catalog.fetch import Catalog
from gpufleet.clouds.errors import AccessDenied, CloudError, OutcomeUnknown
from gpufleet.clouds.protocol import Cloud
from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import Account, Machine
from gpufleet.model.desired import CloudFleet
from gpufleet.model.offers import Offer, Reservation
from gpufleet.parallel import in_parallel
from gpufleet.planning.offers import reservations as rules
from gpufleet.planning.offers.filter import (
    OfferSearch,
    Shortlist,
    capability_step,
    catalog_steps,
    in_accounts,
    in_buying_order,
    near_offers,
    spot_price_step,
    zone_step,
)
from gpufleet.planning.offers.prices import by_zone
from gpufleet.scheduler.matching import Mismatch

Accounts = Mapping[str, Account] | Iterable[Account]

_CLOSED_REGION = Mismatch("region", "are in a region that the account cannot use")


def find_offers(
    fleet: CloudFleet,
    accounts: Accounts,
    catalog: Catalog,
    clouds: Mapping[str, Cloud] | None,
    now: float,
    *,
    freed: Sequence[Machine] = (),
) -> OfferSearch:
    """Returns the offers that the fleet may buy, in buying order, and why the others were rejected.

    With no `clouds`, nothing is asked. The slots and quota that `freed` machines hold count as free.
    """
    accounts = _by_backend(accounts)
    queries = None if clouds is None else _CloudQueries(fleet, accounts, clouds)
    shortlist = in_accounts(catalog.offers, accounts).through(capability_step(fleet))
    ids = fleet.filters.reservations
    warnings: list[str] = []
    notes: list[str] = []
    if ids and queries:
        found = [rules.with_freed(item, freed) for item in queries.reservations()]
        unusable = rules.unusable_reasons(ids, found, shortlist.offers, queries.describe_scope())
        notes = unusable + [rules.describe_slots(item) for item in found if item.state in rules.ON_OFFER]
        later = [rules.describe_slots(item) for item in found if item.state == "not-started"]
        warnings += unusable + later + rules.expiry_warnings(found, now)
        shortlist = rules.reserved_offers(shortlist, found)
    elif ids:
        warnings.append(
            f"Fleet {fleet.name}: reservation {', '.join(ids)} was not looked up. "
            "It is assumed to have room for the cheapest matching offer."
        )
        shortlist = rules.assume_reserved(shortlist, ids)

    near = near_offers(shortlist.offers, fleet, accounts)
    shortlist = shortlist.through(*catalog_steps(fleet, accounts))
    if queries:
        shortlist = queries.availability(shortlist).through(lambda offer: _with_availability(offer, freed))
        warnings += queries.warnings
    shortlist = shortlist.through(zone_step(fleet.filters), spot_price_step(fleet.filters, accounts))
    return OfferSearch(
        offers=in_buying_order(shortlist.offers, fleet.filters),
        explanation=" ".join([*notes, _tally(shortlist, accounts)]),
        warnings=tuple(dict.fromkeys(warnings)),
        near=near,
    )


def find_reservations(
    fleet: CloudFleet, accounts: Accounts, clouds: Mapping[str, Cloud]
) -> list[Reservation]:
    """Returns those of the fleet's reservations that exist, with no need for the catalog."""
    return _CloudQueries(fleet, _by_backend(accounts), clouds).reservations()


def _by_backend(accounts: Accounts) -> dict[str, Account]:
    listed = accounts.values() if isinstance(accounts, Mapping) else accounts
    return {account.backend: account for account in listed}


def _tally(shortlist: Shortlist, accounts: Mapping[str, Account]) -> str:
    if shortlist.offers or any(shortlist.rejected.values()):
        return shortlist.tally()
    if not accounts:
        return "no offers: gpufleet:backends names no cloud"
    scope = "; ".join(_scope(account.backend, account.regions) for account in accounts.values())
    return f"no offers: the catalog has no rows for {scope}. Check `regions` in gpufleet:backends"


def _scope(backend: str, regions: Sequence[str] | None) -> str:
    return backend if regions is None else f"{backend} ({', '.join(regions) or 'no regions'})"


def _with_availability(offer: Offer, freed: Sequence[Machine]) -> Offer:
    if offer.reservation:
        # Reserved capacity was counted against the quota when it was reserved.
        return replace(offer, unavailable=rules.why_unavailable(offer.reservation))
    if offer.unavailable and any(
        (m.ref.backend, m.ref.region) == (offer.backend, offer.region) for m in freed
    ):
        return replace(offer, unavailable=None)
    return offer


class _CloudQueries:
    """One fleet's questions to the clouds."""

    def __init__(
        self, fleet: CloudFleet, accounts: Mapping[str, Account], clouds: Mapping[str, Cloud]
    ) -> None:
        self._fleet = fleet
        self._clouds = clouds
        backends = fleet.filters.backends
        self._accounts = {
            name: item for name, item in accounts.items() if backends is None or name in backends
        }
        self._known_regions: dict[str, list[str]] = {}
        self.warnings: list[str] = []

    def reservations(self) -> list[Reservation]:
        ids = list(dict.fromkeys(self._fleet.filters.reservations or ()))

        def ask(backend: str) -> list[Reservation]:
            account, cloud = self._accounts[backend], self._clouds[backend]
            return [
                rules.with_image(item, account.image(item.region, self._fleet.images))
                for item in cloud.reservations(ids, self._regions(backend))
            ]

        backends = [
            name for name in self._accounts if capabilities(name).reservations and self._regions(name)
        ]
        return [reservation for found in in_parallel(ask, backends) for reservation in found]

    def describe_scope(self) -> str:
        scopes = [
            _scope(backend, regions if len(regions := self._regions(backend)) <= 6 else None)
            for backend in self._accounts
        ]
        return " or ".join(scopes) or "any backend, since the fleet has none"

    def availability(self, shortlist: Shortlist) -> Shortlist:
        in_parallel(self._regions, {offer.backend for offer in shortlist.offers})
        usable = shortlist.through(
            lambda offer: offer if offer.region in self._regions(offer.backend) else _CLOSED_REGION
        )
        by_region: dict[tuple[str, str], list[Offer]] = {}
        for offer in usable.offers:
            by_region.setdefault((offer.backend, offer.region), []).append(offer)
        answers = dict(zip(by_region, in_parallel(self._ask_region, by_region.values()), strict=True))

        offers: list[Offer] = []
        closed = usable.rejected.get(_CLOSED_REGION, 0)
        for (backend, region), answer in answers.items():
            if not isinstance(answer, CloudError):
                offers += answer
                continue
            others = [other for (name, _), other in answers.items() if name == backend]
            if all(isinstance(other, CloudError) for other in others):
                raise answer
            closed += len(by_region[backend, region])
            if isinstance(answer, OutcomeUnknown):
                self.warnings.append(f"Left out {backend} {region}, which did not answer: {answer}")
        return Shortlist(tuple(offers), {**usable.rejected, _CLOSED_REGION: closed})

    def _ask_region(self, offers: list[Offer]) -> list[Offer] | CloudError:
        """Returns one region's offers with their availability, or the error if the user never named it."""
        backend, region = offers[0].backend, offers[0].region
        try:
            answer = self._clouds[backend].availability(region, offers)
        except (AccessDenied, OutcomeUnknown) as error:
            if self._accounts[backend].regions is None and self._fleet.filters.regions is None:
                return error
            raise
        prices = self._spot_prices(backend, region, {o.instance_type for o in answer if o.spot and o.zones})
        return [
            each
            for offer in answer
            for each in by_zone(_in_reserved_zone(offer), prices.get(offer.instance_type, {}))
        ]

    def _spot_prices(self, backend: str, region: str, types: set[str]) -> dict[str, dict[str, float]]:
        try:
            return self._clouds[backend].spot_prices(region, sorted(types)) if types else {}
        except CloudError as error:
            self.warnings.append(
                f"Spot in {backend} {region} goes by the catalog, and not by its zones' own prices: {error}"
            )
            return {}

    def _regions(self, backend: str) -> list[str]:
        if backend not in self._known_regions:
            listed, wanted = self._accounts[backend].regions, self._fleet.filters.regions
            regions = self._clouds[backend].regions() if listed is None else listed
            wanted = wanted and tuple(region.lower() for region in wanted)
            self._known_regions[backend] = [r for r in regions if wanted is None or r.lower() in wanted]
        return self._known_regions[backend]


def _in_reserved_zone(offer: Offer) -> Offer:
    if offer.reservation is None:
        return offer
    # A regional reservation takes only machines with no zone, whichever zones sell the type.
    zone = offer.reservation.zone
    return replace(offer, zones=("",) if zone is None else (zone,) if zone in (offer.zones or ()) else ())
